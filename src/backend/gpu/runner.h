// Runs steps: sends a step's tables, has each section of its program encoded or replayed, makes the host calls and the
// plain copies between the sections, and fetches the results.
//
// Invariants:
// 1. The device's lock is held from a submit that succeeds until its wait, but not during a host call.
// 2. Outside that stretch no step's work is running, even after a failure. So the pinned buffers are the host's to use.
// 3. Replayed commands hold the addresses of `device_tables`, and are forgotten when it moves.
#pragma once

#include "backend/gpu/gpu.h"
#include "backend/gpu/replays.h"
#include "backend/gpu/step_tables.h"

// How a back end's kernels are encoded. These only record, since the commands may be ones that replay, and they keep a
// failure in the commands. They put the barriers that they need between their own kernels, and none at either end.
typedef struct {
    // Encodes the ops from `first_op` to before `end_op` of the step's program. None of them is a host call or a
    // fold, and OP_PLACE_IMAGES is among them only where it has nothing to do.
    void (*ops)(void *context, GpuEncoder *encoder, const DeviceStep *step, int first_op, int end_op);
    // Encodes only the sampling of OP_SAMPLE, for a step of one sample, from a row of the runner's `logits`.
    void (*resample)(void *context, GpuEncoder *encoder, const DeviceStep *step, GpuMemory logits);
    // The memory of the first rows of ROWS_RESIDUAL or ROWS_PROJECTED rows, which must be f32 [row][width].
    GpuMemory (*rows_memory)(const Rows *rows, int row_count);
} GpuEncoding;

typedef struct {
    Gpu *gpu;
    int device_index; // for device_lock
    const GpuEncoding *encoding;
    void *context;

    const Workload *workload;
    ProgramFacts facts[PROGRAM_COUNT];
    GpuMemory logits;      // f32 [sample][vocabulary], which OP_SAMPLE must leave as the raw logits
    GpuMemory key_weights; // as in DeviceStep
    GpuMemory host_tables, device_tables;
    GpuMemory sampled, features, host_rows, image_rows; // pinned
    size_t kept_bytes;                                  // on the device, beside the tables
    Replays replays;
    bool forbids_replays; // the back end sets it if its encoding waits for the device
    bool brings_weights;  // large steps do, on another queue

    GpuEncoder encoder; // its commands are NULL unless some are open
    const Step *step;   // between submit and wait
} Runner;

// The first four fields are set. The workload stays in place. After a failure too, runner_destroy frees what there is.
bool runner_prepare(Runner *runner, const Workload *workload, Error *error);
void runner_destroy(Runner *runner);

// As in backend.h.
bool runner_submit(Runner *runner, const Step *step, Error *error);
bool runner_wait(Runner *runner, Error *error);
bool runner_resample(Runner *runner, const Step *step, int index, Error *error);
