#include "scan.h"

#include "numbers.h"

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

/* Lifts out the listed integers, and leaves the other members in `args_text`. */
static inline const char *read_args(Scan *scan, const char *at, const char *end) {
    Buffer *text = &scan->args_text;
    for (bool first = true;; first = false) {
        const char *glue = at, *value = next_glue(&scan->glues, &scan->glue, at, end, first);
        if (!value || scan->glue->role == CLOSE) {
            if (text->size) buffer_put(text, '}');
            return value;
        }
        if (!(at = skip_value(value, end, scan->max_depth - 2))) return NULL;
        int64_t number;
        if (scan->glue->lifted >= 0 && parse_integer((Slice){value, (size_t)(at - value)}, &number)) {
            add_value(scan, (uint8_t)scan->glue->lifted, number);
        } else {
            const char *key = glue + scan->glue->key_offset;
            buffer_put(text, text->size ? ',' : '{');
            buffer_append_text(text, key, (size_t)(at - key), end);
        }
    }
}

typedef struct {
    Slice texts[ID + 1]; /* by role; empty if absent */
    int64_t start, duration;
} Fields;

static inline int32_t intern_buffer(Interner *interner, const Buffer *text) {
    return text->size ? intern(interner, text->data, text->size) : -1;
}

static inline void add_row(Scan *scan, const Fields *fields, const char *end) {
    const Slice *texts = fields->texts, null = {"null", 4};
    scan->head_text.size = 0;
    for (Role role = PH; role <= TID; role++) {
        buffer_put(&scan->head_text, role == PH ? '[' : ',');
        if (texts[role].size)
            buffer_append_text(&scan->head_text, texts[role].text, texts[role].size, end);
        else
            buffer_append(&scan->head_text, null.text, null.size);
    }
    buffer_put(&scan->head_text, ']');
    Slice name_text = texts[NAME_KEY].size ? texts[NAME_KEY] : null;
    int32_t name = intern(&scan->interners[NAMES], name_text.text, name_text.size);
    int32_t args = intern_buffer(&scan->interners[ARG_TEXTS], &scan->args_text);
    int32_t head = intern_buffer(&scan->interners[HEADS], &scan->head_text);
    if (texts[ID].size) add_value(scan, ID_KEY, id_of(texts[ID]));
    buffer_append(&scan->columns[START], &fields->start, sizeof fields->start);
    buffer_append(&scan->columns[DURATION], &fields->duration, sizeof fields->duration);
    buffer_append(&scan->columns[HEAD], &head, sizeof head);
    buffer_append(&scan->columns[NAME], &name, sizeof name);
    buffer_append(&scan->columns[ARGS], &args, sizeof args);
    scan->rows++;
}

static const char *read_object(Scan *scan, const char *at, const char *end) {
    Fields fields = {.start = MISSING, .duration = MISSING};
    bool has_args = false;
    scan->args_text.size = 0;
    for (bool first = true;; first = false) {
        const char *start = next_glue(&scan->glues, &scan->glue, at, end, first);
        if (!start) return NULL;
        Role role = scan->glue->role;
        if (role == CLOSE) {
            add_row(scan, &fields, end);
            return start;
        }
        if (role == ARGS_KEY && *start == '{') {
            if (has_args || !(at = read_args(scan, start, end))) return NULL;
            has_args = true;
            continue;
        }
        if (!(at = skip_value(start, end, scan->max_depth - 1))) return NULL;
        Slice value = {start, (size_t)(at - start)};
        if (role <= ID) {
            fields.texts[role] = value;
        } else if (role == TS || role == DUR) {
            if (!parse_time(value, role == TS ? &fields.start : &fields.duration)) return NULL;
        } else if (role == ESCAPED || (role == ARGS_KEY && !IS(value, "null"))) {
            return NULL;
        }
    }
}

const char *scan_objects(Scan *scan, const char *at, const char *end) {
    scan->glue = scan->glues.slots;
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
