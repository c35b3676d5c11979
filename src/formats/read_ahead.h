// Brings tensors into the system's page cache in the background, so that the disk does not idle while a device starts
// or a matrix is repacked. It is only a hint: whoever reads the tensors afterwards meets any fault.
#pragma once

#include "formats/tensor.h"

typedef struct ReadAhead ReadAhead;

// Reads in the order given. Gives NULL, and reads nothing, if the tensors take more than `bytes_max`: their pages would
// be dropped before their use. The checkpoint must stay open until the stop.
ReadAhead *read_ahead_start(const Tensor *const *tensors, size_t count, size_t bytes_max);
void read_ahead_stop(ReadAhead *ahead); // takes NULL; leaves the rest unread
