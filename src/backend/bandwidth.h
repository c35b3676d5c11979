// How fast a back end's memory can be read, which bounds decode.
#pragma once

#include "backend/backend.h"

#define BANDWIDTH_BYTES (512 * MIB) // more than any processor's caches hold
enum { BANDWIDTH_TRIALS = 5 };

// In bytes a second, the best of a few trials. Takes at most `host_bytes` of the host's memory meanwhile.
bool bandwidth_measure(const BackendOptions *options, size_t host_bytes, double *bandwidth, Error *error);
