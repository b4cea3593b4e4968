/* Walks a pickle. unpickling.py says why, and makes the table. */
#ifndef STEPLENS_OPCODES_H
#define STEPLENS_OPCODES_H

#include <stddef.h>
#include <stdint.h>

#define OPCODE_TABLE_BYTES (3 * 256)

enum { PICKLE_DAMAGED = -1, PICKLE_TANGLED = -2, PICKLE_NO_MEMORY = -3 };

/* The length of the first pickle in `data`, or one of the above. */
int64_t pickle_length(const uint8_t *data, size_t size, const uint8_t *table, uint64_t heaviest);

#endif
