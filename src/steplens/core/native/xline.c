#include "xline.h"

enum { VARINT = 0, FIXED64 = 1, BYTES = 2, FIXED32 = 5 };
#define TAG(number, kind) ((number) << 3 | (kind))

typedef struct {
    uint64_t tag;
    uint64_t value; /* a varint, or the size of the payload */
    const uint8_t *start, *payload, *end;
} Field;

static inline const uint8_t *read_varint(const uint8_t *at, const uint8_t *end, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 70 && at < end; shift += 7) {
        *value |= (uint64_t)(*at & 0x7f) << shift;
        if (*at++ < 0x80) return at;
    }
    return NULL;
}

static inline bool read_field(const uint8_t *at, const uint8_t *end, Field *field) {
    field->start = at;
    if (!(at = read_varint(at, end, &field->tag)) || (int64_t)field->tag < 8) return false;
    int kind = field->tag & 7;
    if (kind == VARINT || kind == BYTES) {
        if (!(at = read_varint(at, end, &field->value))) return false;
    } else if (kind == FIXED64 || kind == FIXED32) {
        field->value = kind == FIXED64 ? 8 : 4;
    } else {
        return false;
    }
    uint64_t size = kind == VARINT ? 0 : field->value;
    if (size > (uint64_t)(end - at)) return false;
    field->payload = at;
    field->end = at + size;
    return true;
}

/* Lifts a statistic that is just a wanted id and an integer, leaving its id in the case. */
static bool lift(XLine *line, const Field *stat) {
    Field id, value;
    if (!read_field(stat->payload, stat->end, &id) || id.tag != TAG(1, VARINT)) return false;
    if (!read_field(id.end, stat->end, &value) || value.end != stat->end) return false;
    if (value.tag != TAG(3, VARINT) && value.tag != TAG(4, VARINT)) return false;
    for (size_t key = 0; key < line->lifted_count; key++) {
        if ((uint64_t)line->lifted[key] != id.value) continue;
        buffer_append(&line->columns[X_VALUE_ROW], &line->rows, sizeof line->rows);
        buffer_put(&line->columns[X_VALUE_KEY], (char)key);
        buffer_append(&line->columns[X_VALUE], &value.value, sizeof value.value);
        buffer_put(&line->scratch, TAG(4, BYTES));
        buffer_put(&line->scratch, (char)(id.end - id.start));
        buffer_append(&line->scratch, id.start, (size_t)(id.end - id.start));
        return true;
    }
    return false;
}

static bool scan_event(XLine *line, const uint8_t *at, const uint8_t *end) {
    uint64_t offset = 0, duration = 0;
    size_t values_before = line->columns[X_VALUE_KEY].size;
    line->scratch.size = 0;
    if (!buffer_reserve(&line->scratch, 1)) return false;
    for (Field field; at < end; at = field.end) {
        if (!read_field(at, end, &field)) {
            line->columns[X_VALUE_KEY].size = values_before;
            line->columns[X_VALUE_ROW].size = values_before * sizeof(int32_t);
            line->columns[X_VALUE].size = values_before * sizeof(int64_t);
            return false;
        }
        if (field.tag == TAG(2, VARINT)) {
            offset = field.value;
        } else if (field.tag == TAG(3, VARINT)) {
            duration = field.value;
        } else if (field.tag != TAG(4, BYTES) || !lift(line, &field)) {
            buffer_append(&line->scratch, field.start, (size_t)(field.end - field.start));
        }
    }
    int32_t code = intern(&line->cases, line->scratch.data, line->scratch.size);
    buffer_append(&line->columns[X_OFFSET], &offset, sizeof offset);
    buffer_append(&line->columns[X_DURATION], &duration, sizeof duration);
    buffer_append(&line->columns[X_CASE], &code, sizeof code);
    line->rows++;
    return true;
}

bool xline_scan(XLine *line, const uint8_t *at, const uint8_t *end) {
    for (Field field; at < end; at = field.end) {
        if (!read_field(at, end, &field)) return false;
        if (field.tag != TAG(4, BYTES)) {
            buffer_append(&line->header, field.start, (size_t)(field.end - field.start));
        } else if (!scan_event(line, field.payload, field.end)) {
            return false;
        }
    }
    return true;
}

bool xline_failed(const XLine *line) {
    bool failed = line->cases.failed || line->header.failed || line->scratch.failed;
    for (int i = 0; i < X_COLUMN_COUNT; i++) failed |= line->columns[i].failed;
    return failed;
}

void xline_free(XLine *line) {
    for (int i = 0; i < X_COLUMN_COUNT; i++) free(line->columns[i].data);
    interner_free(&line->cases);
    free(line->header.data);
    free(line->scratch.data);
}
