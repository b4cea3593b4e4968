#ifndef STEPLENS_NEST_H
#define STEPLENS_NEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The same as `portable_parents` in store/nesting.py. False if memory ran out. */
bool nest(size_t count, const int32_t *track, const int64_t *start, const int64_t *end,
          int64_t slack, int32_t *parent);

#endif
