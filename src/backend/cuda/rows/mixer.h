// Kernels that each do several ops of a mixer of streams whose matrices are floats, with the bits of those ops' own.
#pragma once

#include "backend/cuda/rows/streams.h"

typedef struct {
    const StreamWrite *write; // the one just before the mixer, or NULL
    const StreamNorm *norm;
    const Matmul *down, *up; // with a SiLU between them. Their outputs' rows serve as scratch
    const StreamRead *read;
    const Staging *staging; // as for streams_read_and_stage
} Mixer;

#ifdef __cplusplus
extern "C" {
#endif
bool mixer_fits(const Launch *launch, const Mixer *mixer, int row_count);
bool mixer_gates_fit(const Launch *launch, const Matmul *up, const StreamRead *read, int row_count);
#ifdef __cplusplus
}
#endif

// All of it in two kernels, for a few rows.
LAUNCHER mixer_launch(const Launch *launch, const DeviceStep *step, const Mixer *mixer);

// Its last two ops in one kernel, for many rows. The gates are not stored.
LAUNCHER mixer_gates_launch(const Launch *launch, const DeviceStep *step, const Matmul *up, const StreamRead *read,
                            const Staging *staging);
