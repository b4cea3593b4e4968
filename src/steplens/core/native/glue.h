/* Glue is the text from the end of one value to the start of the next, such as `, "dur": `.
 * A profiler writes the same few over and over, in the same order. Each remembers which came
 * after it, so one comparison usually replaces skipping space, reading a key and looking it up. */
#ifndef STEPLENS_GLUE_H
#define STEPLENS_GLUE_H

#include "syntax.h"

#define GLUE_BYTES 48
#define GLUE_SLOTS 1024
#define GUESSES 4

/* What a key means in an event. The first four make up its head. */
typedef enum { PH, CAT, PID, TID, NAME_KEY, ID, TS, DUR, ARGS_KEY, OTHER, ESCAPED, CLOSE } Role;

typedef struct Glue {
    char text[GLUE_BYTES];
    size_t size; /* 0 if too long to keep, or the slot is free */
    size_t key_offset;
    Role role;
    int lifted; /* the key's place among the integer arguments to lift, or -1 */
    struct Glue *guesses[GUESSES];
} Glue;

typedef struct {
    Glue slots[GLUE_SLOTS];
    const Slice *keys; /* quoted */
    size_t key_count;
} GlueTable;

/* Reads glue the slow way, and teaches it to `*glue`. */
const char *learn_glue(GlueTable *table, Glue **glue, const char *at, const char *end, bool first);

static inline bool glue_matches(const Glue *glue, const char *at) {
#ifdef HAVE_SSE2
    uint64_t same = 0;
    for (int i = 0; i < GLUE_BYTES; i += 16) {
        __m128i equal = _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)(at + i)),
                                       _mm_loadu_si128((const __m128i *)(glue->text + i)));
        same |= (uint64_t)_mm_movemask_epi8(equal) << i;
    }
    return (size_t)__builtin_ctzll(~same) >= glue->size;
#else
    return memcmp(glue->text, at, glue->size) == 0;
#endif
}

/* Moves `*glue` on. `at` is on an opening brace if `first`, and else just after a value.
 * Returns the start of the next value, or the end of the object if the role is CLOSE. */
HOT const char *next_glue(GlueTable *table, Glue **glue, const char *at, const char *end,
                          bool first) {
    if (end - at > GLUE_BYTES && (first || *at != '{')) {
        for (int i = 0; i < GUESSES; i++) {
            Glue *guess = (*glue)->guesses[i];
            if (!guess || !guess->size || !glue_matches(guess, at)) continue;
            if (guess->role != CLOSE && is_space(at[guess->size])) continue;
            *glue = guess;
            return at + guess->size;
        }
    }
    return learn_glue(table, glue, at, end, first);
}

#endif
