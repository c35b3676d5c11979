// The CPU back end. Every instruction set and thread count gives the same bits.
#pragma once

#include "backend/backend.h"

Backend *cpu_backend_open(const BackendOptions *options, Error *error);
