#include "nest.h"

#include "buffer.h"

typedef struct {
    int64_t end;
    int32_t row;
} Open;

bool nest(size_t count, const int32_t *track, const int64_t *start, const int64_t *end,
          int64_t slack, int32_t *parent) {
    Buffer stack = {0};
    for (size_t row = 0; row < count && !stack.failed; row++) {
        if (row && track[row] != track[row - 1]) stack.size = 0;
        Open span = {end[row], (int32_t)row};
        parent[row] = -1;
        for (; stack.size; stack.size -= sizeof(Open)) {
            const Open *top = (const Open *)(stack.data + stack.size) - 1;
            if (span.end <= top->end || (start[row] < top->end && span.end - slack <= top->end)) {
                parent[row] = top->row;
                if (span.end > top->end) span.end = top->end;
                break;
            }
        }
        buffer_append(&stack, &span, sizeof span);
    }
    free(stack.data);
    return !stack.failed;
}
