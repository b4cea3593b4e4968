/* Scans the events of an XLine message into columns. xplane/lines.py describes the output. */
#ifndef STEPLENS_XLINE_H
#define STEPLENS_XLINE_H

#include "intern.h"

enum { X_OFFSET, X_DURATION, X_CASE, X_VALUE_ROW, X_VALUE_KEY, X_VALUE, X_COLUMN_COUNT };

typedef struct {
    const int64_t *lifted; /* the ids of the statistics to lift out; at most 255 */
    size_t lifted_count;

    Buffer columns[X_COLUMN_COUNT];
    Interner cases;
    Buffer header;  /* the line's fields that are no events */
    Buffer scratch; /* the case of the event being read */
    int32_t rows;
} XLine;

/* False if it stopped at bytes that are no whole field. */
bool xline_scan(XLine *line, const uint8_t *at, const uint8_t *end);
bool xline_failed(const XLine *line);
void xline_free(XLine *line);

#endif
