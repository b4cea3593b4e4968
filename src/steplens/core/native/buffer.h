/* A growable byte buffer. After a failed allocation it ignores writes and stays `failed`. */
#ifndef STEPLENS_BUFFER_H
#define STEPLENS_BUFFER_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char *data;
    size_t size;
    size_t capacity;
    bool failed;
} Buffer;

static inline bool buffer_grow(Buffer *buffer, size_t extra) {
    size_t capacity = 2 * (buffer->size + extra) + 4096;
    char *data = buffer->failed ? NULL : realloc(buffer->data, capacity);
    if (!data) {
        buffer->failed = true;
        return false;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

static inline bool buffer_reserve(Buffer *buffer, size_t extra) {
    return extra < buffer->capacity - buffer->size || buffer_grow(buffer, extra);
}

static inline void buffer_append(Buffer *buffer, const void *data, size_t size) {
    if (!buffer_reserve(buffer, size)) return;
    memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
}

static inline void buffer_put(Buffer *buffer, char byte) { buffer_append(buffer, &byte, 1); }

/* For text that `end` bounds. Copying a fixed 32 bytes is far cheaper than calling memcpy. */
static inline void buffer_append_text(Buffer *buffer, const char *text, size_t size,
                                      const char *end) {
    if (size > 32 || end - text < 32) {
        buffer_append(buffer, text, size);
    } else if (buffer_reserve(buffer, 32)) {
        memcpy(buffer->data + buffer->size, text, 32);
        buffer->size += size;
    }
}

static inline uint64_t word_at(const char *text) {
    uint64_t word;
    memcpy(&word, text, sizeof word);
    return word;
}

#endif
