#pragma once

#include "backend/cuda/device.h"

// Bytes a second that a copy within the device's memory reads and writes, together.
bool copy_rate_measure(Device *device, double *rate, Error *error);
