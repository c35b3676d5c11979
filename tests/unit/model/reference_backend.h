// The back-end table as plain loops in double precision: the meaning of each operation, for tests to compare with.
// It gives raw logits only, and draws nothing.
#pragma once

#include "backend/backend.h"

Backend *reference_backend_open(void);
