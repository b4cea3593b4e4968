/* JSON's structure. What lies inside a string or a bare word is checked in Python, once per
 * distinct text. Functions that return a position return NULL for input that they do not take. */
#ifndef STEPLENS_SYNTAX_H
#define STEPLENS_SYNTAX_H

#include "buffer.h"

#if defined(__SSE2__) && defined(__GNUC__)
#include <emmintrin.h>
#define HAVE_SSE2 1
#endif

#ifdef __GNUC__
#define HOT static inline __attribute__((always_inline))
#else
#define HOT static inline
#endif

typedef struct {
    const char *text;
    size_t size;
} Slice;

#define IS(slice, literal) \
    ((slice).size == sizeof(literal) - 1 && memcmp((slice).text, literal, sizeof(literal) - 1) == 0)

static inline bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }
static inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

static inline bool is_bare(char c) {
    char lower = c | 0x20;
    return is_digit(c) || c == '.' || c == '-' || c == '+' || c == '_' ||
           (lower >= 'a' && lower <= 'z');
}

static inline const char *skip_space(const char *at, const char *end) {
    while (at < end && is_space(*at)) at++;
    return at;
}

static inline const char *find_quote(const char *at, const char *end) {
#ifdef HAVE_SSE2
    /* Most strings end within 16 bytes, where a call would cost more than the search. */
    if (end - at >= 16) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)at);
        int quotes = _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')));
        if (quotes) return at + __builtin_ctz((unsigned)quotes);
        at += 16;
    }
#endif
    /* The C library picks the widest vector instructions of this processor at run time. */
    return memchr(at, '"', (size_t)(end - at));
}

/* `at` is on the opening quote, which also stops the walk back over backslashes. */
HOT const char *skip_string(const char *at, const char *end) {
    while ((at = find_quote(at + 1, end))) {
        const char *escapes = at;
        while (escapes[-1] == '\\') escapes--;
        if ((at - escapes) % 2 == 0) return at + 1;
    }
    return NULL;
}

/* Reads `"key" :` and stops on the value. */
static inline const char *read_key(const char *at, const char *end, Slice *key) {
    if (at == end || *at != '"') return NULL;
    key->text = at;
    if (!(at = skip_string(at, end))) return NULL;
    key->size = (size_t)(at - key->text);
    at = skip_space(at, end);
    if (at == end || *at != ':') return NULL;
    at = skip_space(at + 1, end);
    return at == end ? NULL : at;
}

/* After an element: stops on the next one, or on the closing bracket. */
static inline const char *next_element(const char *at, const char *end, char closer) {
    at = skip_space(at, end);
    if (at == end) return NULL;
    if (*at == closer) return at;
    if (*at != ',') return NULL;
    at = skip_space(at + 1, end);
    return at == end || *at == closer ? NULL : at;
}

/* After an opening bracket: stops on the first element, or on the closing bracket. */
static inline const char *first_element(const char *at, const char *end) {
    at = skip_space(at + 1, end);
    return at == end ? NULL : at;
}

HOT const char *skip_bare_word(const char *at, const char *end) {
    const char *word = at;
#ifdef HAVE_SSE2
    /* Most words are numbers: pass over digits and points 16 at a time. */
    while (end - at >= 16) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)at);
        __m128i digits = _mm_and_si128(_mm_cmpgt_epi8(bytes, _mm_set1_epi8('0' - 1)),
                                       _mm_cmplt_epi8(bytes, _mm_set1_epi8('9' + 1)));
        __m128i points = _mm_cmpeq_epi8(bytes, _mm_set1_epi8('.'));
        int run = __builtin_ctz(~(unsigned)_mm_movemask_epi8(_mm_or_si128(digits, points)));
        at += run;
        if (run < 16) break;
    }
#endif
    while (at < end && is_bare(*at)) at++;
    return at == word ? NULL : at;
}

static inline const char *skip_container(const char *at, const char *end, int depth_left);

HOT const char *skip_value(const char *at, const char *end, int depth_left) {
    if (*at == '"') return skip_string(at, end);
    if (*at == '[' || *at == '{') return skip_container(at, end, depth_left);
    return skip_bare_word(at, end);
}

static inline const char *skip_container(const char *at, const char *end, int depth_left) {
    if (depth_left <= 0) return NULL;
    char closer = *at == '[' ? ']' : '}';
    Slice key;
    for (at = first_element(at, end); at && *at != closer; at = next_element(at, end, closer)) {
        if (closer == '}' && !(at = read_key(at, end, &key))) return NULL;
        if (!(at = skip_value(at, end, depth_left - 1))) return NULL;
    }
    return at ? at + 1 : NULL;
}

#endif
