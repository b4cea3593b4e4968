/* Checks structure only. What lies inside a string or a bare word is checked in Python, once per
 * distinct text. Functions that return a position return NULL for input that they do not take. */
#include "scan.h"

#if defined(__SSE2__) && defined(__GNUC__)
#include <emmintrin.h>
#define HAVE_SSE2 1
#endif

#define MISSING INT64_MIN
#define MAX_MICROSECONDS INT64_C(4000000000000000)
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
static inline const char *skip_string(const char *at, const char *end) {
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

static const char *skip_container(const char *at, const char *end, int depth_left);

static inline const char *skip_value(const char *at, const char *end, int depth_left) {
    if (*at == '"') return skip_string(at, end);
    if (*at == '[' || *at == '{') return skip_container(at, end, depth_left);
    const char *word = at;
    while (at < end && is_bare(*at)) at++;
    return at == word ? NULL : at;
}

static const char *skip_container(const char *at, const char *end, int depth_left) {
    if (depth_left <= 0) return NULL;
    char closer = *at == '[' ? ']' : '}';
    Slice key;
    for (at = first_element(at, end); at && *at != closer; at = next_element(at, end, closer)) {
        if (closer == '}' && !(at = read_key(at, end, &key))) return NULL;
        if (!(at = skip_value(at, end, depth_left - 1))) return NULL;
    }
    return at ? at + 1 : NULL;
}

static inline bool parse_integer(Slice word, int64_t *result) {
    bool negative = word.text[0] == '-';
    if (word.size == negative || word.size - negative > 19) return false;
    uint64_t value = 0;
    for (size_t i = negative; i < word.size; i++) {
        if (!is_digit(word.text[i])) return false;
        value = 10 * value + (uint64_t)(word.text[i] - '0');
    }
    if (value > INT64_MAX) return false;
    *result = negative ? -(int64_t)value : (int64_t)value;
    return true;
}

/* Microseconds in plain decimals, as nanoseconds rounded half to even. */
static inline bool parse_time(Slice word, int64_t *result) {
    const char *at = word.text, *end = at + word.size;
    if (IS(word, "null")) {
        *result = MISSING;
        return true;
    }
    if (*at == '"') at++, end--;
    bool negative = at < end && *at == '-';
    at += negative;
    if (at == end || !is_digit(*at)) return false;
    int64_t value = 0;
    for (; at < end && is_digit(*at); at++)
        if ((value = 10 * value + (*at - '0')) >= MAX_MICROSECONDS) return false;
    if (at < end && *at++ != '.') return false;
    for (int place = 0; place < 3; place++)
        value = 10 * value + (at < end && is_digit(*at) ? *at++ - '0' : 0);
    if (at < end) {
        char next = *at;
        bool beyond = false;
        for (const char *digit = at; digit < end; digit++) {
            if (!is_digit(*digit)) return false;
            beyond |= digit > at && *digit != '0';
        }
        value += next > '5' || (next == '5' && (beyond || value % 2));
    }
    *result = negative ? -value : value;
    return true;
}

/* An integer id stands for itself, and any other for the FNV-1a hash of its text. */
static int64_t id_of(Slice text) {
    int64_t id;
    if (parse_integer(text, &id)) return id;
    uint64_t hash = UINT64_C(0xCBF29CE484222325);
    for (size_t i = 0; i < text.size; i++)
        hash = (hash ^ (unsigned char)text.text[i]) * UINT64_C(0x100000001B3);
    return (int64_t)(hash >> 1);
}

static inline void add_value(Scan *scan, uint8_t key, int64_t value) {
    buffer_append(&scan->columns[VALUE_ROW], &scan->rows, sizeof scan->rows);
    buffer_append(&scan->columns[VALUE_KEY], &key, sizeof key);
    buffer_append(&scan->columns[VALUE], &value, sizeof value);
}

static inline void keep_values(Scan *scan, size_t count) {
    if (count == scan->columns[VALUE_KEY].size || scan_failed(scan)) return;
    scan->columns[VALUE_ROW].size = count * sizeof(int32_t);
    scan->columns[VALUE_KEY].size = count;
    scan->columns[VALUE].size = count * sizeof(int64_t);
}

static inline bool lift(Scan *scan, Slice key, Slice word) {
    int64_t value;
    if (!is_digit(word.text[word.size - 1])) return false;
    for (size_t i = 0; i < scan->key_count; i++) {
        if (scan->keys[i].size != key.size || scan->keys[i].text[1] != key.text[1] ||
            memcmp(scan->keys[i].text, key.text, key.size))
            continue;
        if (!parse_integer(word, &value)) return false;
        add_value(scan, (uint8_t)i, value);
        return true;
    }
    return false;
}

/* Lifts out the listed integers, and leaves the other members in `args_text`. */
static const char *read_args(Scan *scan, const char *at, const char *end) {
    Buffer *text = &scan->args_text;
    Slice key, value;
    for (at = first_element(at, end); at && *at != '}'; at = next_element(at, end, '}')) {
        if (!(value.text = read_key(at, end, &key))) return NULL;
        if (!(at = skip_value(value.text, end, scan->max_depth - 2))) return NULL;
        value.size = (size_t)(at - value.text);
        if (lift(scan, key, value)) continue;
        buffer_put(text, text->size ? ',' : '{');
        buffer_append(text, key.text, (size_t)(at - key.text));
    }
    if (text->size) buffer_put(text, '}');
    return at ? at + 1 : NULL;
}

typedef struct {
    Slice head[4]; /* ph, cat, pid, tid */
    Slice name, id;
    int64_t start, duration;
} Fields;

static inline bool set_field(Fields *fields, Slice key, Slice value) {
    if (IS(key, "\"ph\"")) fields->head[0] = value;
    else if (IS(key, "\"cat\"")) fields->head[1] = value;
    else if (IS(key, "\"pid\"")) fields->head[2] = value;
    else if (IS(key, "\"tid\"")) fields->head[3] = value;
    else if (IS(key, "\"name\"")) fields->name = value;
    else if (IS(key, "\"ts\"")) return parse_time(value, &fields->start);
    else if (IS(key, "\"dur\"")) return parse_time(value, &fields->duration);
    else if (IS(key, "\"id\"") || IS(key, "\"id2\"")) fields->id = value;
    else if (IS(key, "\"args\"")) return IS(value, "null");
    else if (IS(key, "\"bp\"")) return true;
    else return !memchr(key.text, '\\', key.size);
    return true;
}

static int32_t intern_buffer(Interner *interner, const Buffer *text) {
    return text->size ? intern(interner, text->data, text->size) : -1;
}

static void add_row(Scan *scan, const Fields *fields) {
    scan->head_text.size = 0;
    for (int i = 0; i < 4; i++) {
        buffer_put(&scan->head_text, i ? ',' : '[');
        buffer_append(&scan->head_text, fields->head[i].text, fields->head[i].size);
    }
    buffer_put(&scan->head_text, ']');
    int32_t head = intern_buffer(&scan->interners[HEADS], &scan->head_text);
    int32_t name = intern(&scan->interners[NAMES], fields->name.text, fields->name.size);
    int32_t args = intern_buffer(&scan->interners[ARG_TEXTS], &scan->args_text);
    if (fields->id.size) add_value(scan, ID_KEY, id_of(fields->id));
    buffer_append(&scan->columns[START], &fields->start, sizeof fields->start);
    buffer_append(&scan->columns[DURATION], &fields->duration, sizeof fields->duration);
    buffer_append(&scan->columns[HEAD], &head, sizeof head);
    buffer_append(&scan->columns[NAME], &name, sizeof name);
    buffer_append(&scan->columns[ARGS], &args, sizeof args);
    scan->rows++;
}

static const char *read_object(Scan *scan, const char *at, const char *end) {
    const Slice null = {"null", 4};
    Fields fields = {{null, null, null, null}, null, {NULL, 0}, MISSING, MISSING};
    Slice key, value;
    bool has_args = false;
    scan->args_text.size = 0;
    for (at = first_element(at, end); at && *at != '}'; at = next_element(at, end, '}')) {
        if (!(value.text = read_key(at, end, &key))) return NULL;
        if (*value.text == '{' && IS(key, "\"args\"")) {
            if (has_args || !(at = read_args(scan, value.text, end))) return NULL;
            has_args = true;
            continue;
        }
        if (!(at = skip_value(value.text, end, scan->max_depth - 1))) return NULL;
        value.size = (size_t)(at - value.text);
        if (!set_field(&fields, key, value)) return NULL;
    }
    if (!at) return NULL;
    add_row(scan, &fields);
    return at + 1;
}

const char *scan_objects(Scan *scan, const char *at, const char *end) {
    for (;;) {
        while (at < end && (is_space(*at) || *at == ',')) at++;
        if (at == end || *at != '{') return at;
        size_t values = scan->columns[VALUE_KEY].size;
        const char *after = read_object(scan, at, end);
        if (!after) {
            keep_values(scan, values);
            return at;
        }
        at = after;
    }
}

bool scan_failed(const Scan *scan) {
    bool failed = scan->head_text.failed || scan->args_text.failed;
    for (int i = 0; i < COLUMN_COUNT; i++) failed |= scan->columns[i].failed;
    for (int i = 0; i < INTERNER_COUNT; i++) failed |= scan->interners[i].failed;
    return failed;
}

void scan_free(Scan *scan) {
    free(scan->head_text.data);
    free(scan->args_text.data);
    for (int i = 0; i < COLUMN_COUNT; i++) free(scan->columns[i].data);
    for (int i = 0; i < INTERNER_COUNT; i++) interner_free(&scan->interners[i]);
}
