// Runs CUDA launchers directly, without a model. A failed call ends the program.
#pragma once

#include "backend/cuda/launch.h"
#include "support/testing.h"

#define CUDA_OK(call) cuda_ok(call, #call)
void cuda_ok(cudaError_t status, const char *call);

// Exits as skipped where there is no GPU.
Launch kernel_launch_open(bool portable);

// Device memory lives until device_free_all. Work on the launch's stream is ordered with these.
void *device_filled(size_t size, int byte);
void *device_copy(const void *host, size_t size);
void device_free_all(void);

void *host_zeroed(size_t size);
float *random_floats(Random *random, size_t count, float centre, float spread); // the caller frees them
Vector device_vector(const float *values, size_t count);
Rows device_rows(RowsRole role, int width, int capacity);

enum { STEP_SPANS_MAX = 64, STEP_ROWS_MAX = 2048 };

// Fills in the spans' first rows and uploads the tables, which stay valid until the next call.
DeviceStep device_step(DeviceSpan *spans, int span_count);

// Endless inputs for a ROWS_PROJECTED: position p has row p % POOL_ROWS.
enum { POOL_ROWS = 1021 };
typedef struct {
    Rows rows;
    float *host;
    const float *device;
} InputPool;

InputPool input_pool(float *values, int width); // takes over POOL_ROWS rows of values
const float *input_row(const InputPool *pool, int position);

// An operation with a memory. Every sequence is given the same inputs, so all must give the same outputs.
typedef struct {
    InputPool *inputs;
    int input_count;
    const Rows *output;
    int length;                                      // of a sequence
    DeviceSpan (*start_sequence)(const void *owner); // with pages or a state
    void (*launch)(const void *owner, const DeviceStep *step);
    const void *owner;
    int longest_span; // 0 for no limit
} SequenceOperation;

// Runs one sequence in the largest steps, and returns its f16 outputs, [length][width], for the caller to free.
uint16_t *run_in_large_steps(const SequenceOperation *operation);

// Runs several sequences side by side, in spans and batches of many sizes, and requires those same bits. Where
// they have a journal, spans end in tentative rows, of which only some are kept.
void assert_same_in_any_steps(const SequenceOperation *operation, const uint16_t *expected, Random *random);

// Takes inline snapshots in spans of several sizes, and requires those same bits of the rows that resume from each.
void assert_same_from_snapshots(const SequenceOperation *operation, const uint16_t *expected);

// |output - expected| / |expected|, for one row of outputs.
double relative_error(const uint16_t *output, const double *expected, int width);
