#include "glue.h"

#include "intern.h"

static Role role_of(Slice key) {
    if (IS(key, "\"ph\"")) return PH;
    if (IS(key, "\"cat\"")) return CAT;
    if (IS(key, "\"pid\"")) return PID;
    if (IS(key, "\"tid\"")) return TID;
    if (IS(key, "\"name\"")) return NAME_KEY;
    if (IS(key, "\"id\"") || IS(key, "\"id2\"")) return ID;
    if (IS(key, "\"ts\"")) return TS;
    if (IS(key, "\"dur\"")) return DUR;
    if (IS(key, "\"args\"")) return ARGS_KEY;
    return memchr(key.text, '\\', key.size) ? ESCAPED : OTHER;
}

static int lifted_place(const GlueTable *table, Slice key) {
    for (size_t i = 0; i < table->key_count; i++)
        if (table->keys[i].size == key.size && !memcmp(table->keys[i].text, key.text, key.size))
            return (int)i;
    return -1;
}

const char *learn_glue(GlueTable *table, Glue **glue, const char *at, const char *end, bool first) {
    const char *next = first ? first_element(at, end) : next_element(at, end, '}');
    if (!next) return NULL;
    Slice key = {at, 0};
    if (!(next = *next == '}' ? next + 1 : read_key(next, end, &key))) return NULL;

    /* A collision takes the slot over. That is safe: a guess is always compared before use. */
    size_t size = (size_t)(next - at);
    Glue *found = &table->slots[hash_of(at, size) % GLUE_SLOTS];
    if (found->size != size || memcmp(found->text, at, size)) {
        found->size = size <= GLUE_BYTES ? size : 0;
        memcpy(found->text, at, found->size);
        found->key_offset = (size_t)(key.text - at);
        found->role = key.size ? role_of(key) : CLOSE;
        found->lifted = lifted_place(table, key);
    }
    Glue **guesses = (*glue)->guesses;
    if (guesses[0] != found) {
        memmove(guesses + 1, guesses, (GUESSES - 1) * sizeof *guesses);
        guesses[0] = found;
    }
    *glue = found;
    return next;
}
