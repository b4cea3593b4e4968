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

static inline bool buffer_reserve(Buffer *buffer, size_t extra) {
    if (buffer->data && extra <= buffer->capacity - buffer->size) return true;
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

static inline void buffer_append(Buffer *buffer, const void *data, size_t size) {
    if (!buffer_reserve(buffer, size)) return;
    memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
}

static inline void buffer_put(Buffer *buffer, char byte) { buffer_append(buffer, &byte, 1); }

#endif
