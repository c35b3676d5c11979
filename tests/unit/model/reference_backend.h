// The back-end table as plain loops in double precision: the meaning of each operation, for tests to compare with.
// It gives raw logits only, and samples nothing. It has no journal.
#pragma once

#include "backend/backend.h"

enum { REFERENCE_ROWS_MAX = 64 };

Backend *reference_backend_open_for(int max_rows); // of a step

static inline Backend *reference_backend_open(void) {
    return reference_backend_open_for(REFERENCE_ROWS_MAX);
}
