#include "opcodes.h"

#include "buffer.h"

enum { COUNTED = 0x10, LINES = 0x20, TO_MARK = 0xFF };
enum { REFUSE, NOTHING, PUSH, TUPLE, MARK, POP, DUP, PUT, MEMOIZE, GET, FRAME, STOP };

/* Each holds 64-bit numbers. A weight is never 0, which in the memo stands for unset. */
typedef struct {
    Buffer weights, marks, memo;
    size_t memo_count;
} Machine;

static size_t count(const Buffer *buffer) { return buffer->size / sizeof(uint64_t); }

static uint64_t *item(const Buffer *buffer, size_t at) { return (uint64_t *)buffer->data + at; }

static bool push(Buffer *buffer, uint64_t value) {
    buffer_append(buffer, &value, sizeof value);
    return !buffer->failed;
}

static uint64_t pop(Buffer *buffer) {
    buffer->size -= sizeof(uint64_t);
    return *item(buffer, count(buffer));
}

static uint64_t number(const uint8_t *data, size_t size) {
    uint64_t value = 0;
    while (size--) value = value << 8 | data[size];
    return value;
}

/* Past `size` if the data ends first. */
static size_t argument_end(const uint8_t *data, size_t size, size_t at, size_t kind) {
    if (kind < COUNTED) return at + kind;
    if (kind & COUNTED) {
        size_t end = at + kind - COUNTED;
        uint64_t length = end <= size ? number(data + at, end - at) : 0;
        return length <= size ? end + (size_t)length : size + 1;
    }
    for (size_t lines = kind - LINES; lines; lines--) {
        const uint8_t *newline = memchr(data + at, '\n', size - at);
        if (!newline) return size + 1;
        at = (size_t)(newline - data) + 1;
    }
    return at;
}

static bool remember(Machine *m, size_t index, uint64_t weight) {
    while (count(&m->memo) <= index)
        if (!push(&m->memo, 0)) return false;
    m->memo_count += !*item(&m->memo, index);
    *item(&m->memo, index) = weight;
    return true;
}

static int64_t walk(Machine *m, const uint8_t *data, size_t size, const uint8_t *table,
                    uint64_t heaviest) {
    for (size_t at = 0, frame_end = 0; at < size;) {
        const uint8_t *entry = table + 3 * data[at];
        size_t start = at + 1, pops = entry[1];
        at = argument_end(data, size, start, entry[0]);
        if (at > size || (start <= frame_end && frame_end < at)) break;
        if (pops == TO_MARK) {
            if (!count(&m->marks)) break;
            pops = count(&m->weights) - (size_t)pop(&m->marks);
        }
        if (pops > count(&m->weights)) break;
        uint64_t held = 0;
        while (pops--) {
            held += pop(&m->weights);
            if (held > heaviest) held = heaviest;
        }
        size_t depth = count(&m->weights), marks = count(&m->marks);
        uint64_t top = depth ? *item(&m->weights, depth - 1) : 0;
        uint64_t index = entry[0] < COUNTED ? number(data + start, at - start) : 0;
        bool is_sound = true;
        switch (entry[2]) {
        case NOTHING: break;
        case PUSH: is_sound = push(&m->weights, 1); break;
        case TUPLE:
            if (2 * held >= heaviest) return PICKLE_TANGLED;
            is_sound = push(&m->weights, 2 * held + 1);
            break;
        case MARK: is_sound = push(&m->marks, depth); break;
        case POP:
            if (marks && *item(&m->marks, marks - 1) == depth) pop(&m->marks);
            else if ((is_sound = depth > 0)) pop(&m->weights);
            break;
        case DUP: is_sound = top && push(&m->weights, top); break;
        case PUT:
        case MEMOIZE:
            if (entry[2] == MEMOIZE) index = m->memo_count;
            is_sound = top && index <= size + 255 && remember(m, (size_t)index, top);
            break;
        case GET:
            top = index < count(&m->memo) ? *item(&m->memo, (size_t)index) : 0;
            is_sound = top && push(&m->weights, top);
            break;
        case FRAME:
            is_sound = start > frame_end && index <= size - at;
            frame_end = at + (size_t)index;
            break;
        case STOP: return (int64_t)at;
        default: is_sound = false;
        }
        if (!is_sound) break;
    }
    return PICKLE_DAMAGED;
}

int64_t pickle_length(const uint8_t *data, size_t size, const uint8_t *table, uint64_t heaviest) {
    Machine m = {0};
    int64_t length = walk(&m, data, size, table, heaviest);
    free(m.weights.data);
    free(m.marks.data);
    free(m.memo.data);
    return m.weights.failed || m.marks.failed || m.memo.failed ? PICKLE_NO_MEMORY : length;
}
