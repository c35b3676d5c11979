#include "kernel_rig.h"

#include "base/half.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void *allocations[1024];
static size_t allocation_count;

void cuda_ok(cudaError_t status, const char *call) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "%s: %s\n", call, cudaGetErrorString(status));
    exit(EXIT_FAILURE);
}

Launch kernel_launch_open(bool portable) {
    struct cudaDeviceProp device;
    if (cudaGetDeviceProperties(&device, 0) != cudaSuccess) {
        puts("skipped: no GPU");
        exit(EXIT_SKIPPED);
    }
    bool hopper = device.major == 9 && !portable;
    Launch launch = {.multiprocessors = device.multiProcessorCount,
                     .shared_bytes_max = hopper ? (int)device.sharedMemPerBlockOptin : 99 * (int)KIB,
                     .hopper = hopper,
                     .dependent_launch = hopper};
    CUDA_OK(cudaStreamCreate(&launch.stream));
    printf("%s, %s kernels\n", device.name, hopper ? "Hopper" : "portable");
    return launch;
}

void *device_filled(size_t size, int byte) {
    void *memory = NULL;
    assert_true(allocation_count < COUNT_OF(allocations));
    CUDA_OK(cudaMalloc(&memory, size));
    CUDA_OK(cudaMemset(memory, byte, size));
    return allocations[allocation_count++] = memory;
}

void *device_copy(const void *host, size_t size) {
    void *memory = device_filled(size, 0);
    CUDA_OK(cudaMemcpy(memory, host, size, cudaMemcpyHostToDevice));
    return memory;
}

void device_free_all(void) {
    while (allocation_count > 0) CUDA_OK(cudaFree(allocations[--allocation_count]));
}

void *host_zeroed(size_t size) {
    void *memory = calloc(size, 1);
    if (!memory) abort();
    return memory;
}

float *random_floats(Random *random, size_t count, float centre, float spread) {
    float *values = host_zeroed(count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = centre + spread * random_signed(random);
    return values;
}

Vector device_vector(const float *values, size_t count) {
    return (Vector){count, device_copy(values, count * sizeof *values)};
}

Rows device_rows(RowsRole role, int width, int capacity) {
    size_t size = (size_t)width * capacity * (role == ROWS_OPERAND ? sizeof(uint16_t) : sizeof(float));
    return (Rows){role, width, device_filled(size, 0xff), .capacity = capacity};
}

DeviceStep device_step(DeviceSpan *spans, int span_count) {
    static struct Tables {
        DeviceSpan spans[STEP_SPANS_MAX];
        DeviceRow rows[STEP_ROWS_MAX];
    } host, *device;
    if (!device) CUDA_OK(cudaMalloc((void **)&device, sizeof host));
    StepShape shape = {.span_count = span_count, .shortest_span = STEP_ROWS_MAX};
    for (int i = 0; i < span_count; i++) {
        DeviceSpan *span = &spans[i];
        span->first_row = shape.row_count;
        host.spans[i] = *span;
        for (int row = 0; row < span->row_count; row++) {
            int sample = row >= span->row_count - span->sample_count ? shape.sample_count++ : -1;
            host.rows[shape.row_count++] =
                (DeviceRow){.position = span->first_position + row, .span = i, .sample = sample};
        }
        shape.longest_span = MAX(shape.longest_span, span->row_count);
        shape.shortest_span = MIN(shape.shortest_span, span->row_count);
    }
    CUDA_OK(cudaMemcpy(device, &host, sizeof host, cudaMemcpyHostToDevice));
    return (DeviceStep){.shape = shape, .rows = device->rows, .spans = device->spans};
}

InputPool input_pool(float *values, int width) {
    return (InputPool){device_rows(ROWS_PROJECTED, width, STEP_ROWS_MAX), values,
                       device_copy(values, (size_t)POOL_ROWS * width * sizeof *values)};
}

const float *input_row(const InputPool *pool, int position) {
    return pool->host + (size_t)(position % POOL_ROWS) * pool->rows.width;
}

static void fill_inputs(const InputPool *pool, const DeviceSpan *span) {
    size_t width = pool->rows.width;
    for (int done = 0, count = 0; done < span->row_count; done += count) {
        int from = (span->first_position + done) % POOL_ROWS;
        count = MIN(span->row_count - done, POOL_ROWS - from);
        CUDA_OK(cudaMemcpy((float *)pool->rows.data + (span->first_row + done) * width, pool->device + from * width,
                           count * width * sizeof(float), cudaMemcpyDeviceToDevice));
    }
}

// Leaves the step's outputs in `outputs`, as plain rows.
static void run_step(const SequenceOperation *operation, DeviceSpan *spans, int span_count, uint16_t *outputs) {
    enum { LINE = 64, PIECE = 8 };
    DeviceStep step = device_step(spans, span_count);
    for (int i = 0; i < operation->input_count; i++)
        for (int j = 0; j < span_count; j++) fill_inputs(&operation->inputs[i], &spans[j]);
    operation->launch(operation->owner, &step);

    const Rows *output = operation->output;
    size_t rows = step.shape.row_count, width = output->width, line_bytes = LINE * sizeof *outputs;
    uint16_t *tiled = host_zeroed(rows * width * sizeof *tiled);
    CUDA_OK(cudaMemcpy2D(tiled, rows * line_bytes, output->data, output->capacity * line_bytes, rows * line_bytes,
                         width / LINE, cudaMemcpyDeviceToHost));
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < width; column += PIECE)
            memcpy(outputs + row * width + column,
                   tiled + (column / LINE * rows + row) * LINE + (column % LINE ^ row % 8 * PIECE),
                   PIECE * sizeof *tiled);
    free(tiled);
}

static int longest_span(const SequenceOperation *operation, int otherwise) {
    return operation->longest_span ? MIN(operation->longest_span, otherwise) : otherwise;
}

// Cuts the sequence's next span, and moves the sequence past the rows that are kept.
static DeviceSpan next_span(DeviceSpan *sequence, int rows, Random *random) {
    DeviceSpan span = *sequence;
    span.row_count = rows;
    if (span.journal && random_below(random, 3) > 0) {
        int wanted = random_below(random, 2 * TENTATIVE_ROWS_MAX);
        span.tentative_count = MIN(wanted, MIN(rows - 1, TENTATIVE_ROWS_MAX));
    }
    sequence->unfolded_count = random_below(random, span.tentative_count + 1);
    sequence->first_position += rows - span.tentative_count + sequence->unfolded_count;
    return span;
}

uint16_t *run_in_large_steps(const SequenceOperation *operation) {
    size_t width = operation->output->width;
    uint16_t *outputs = host_zeroed(operation->length * width * sizeof *outputs);
    DeviceSpan span = operation->start_sequence(operation->owner);
    for (; span.first_position < operation->length; span.first_position += span.row_count) {
        span.row_count = MIN(longest_span(operation, STEP_ROWS_MAX), operation->length - span.first_position);
        run_step(operation, &span, 1, outputs + span.first_position * width);
    }
    return outputs;
}

static void assert_step_gives(const SequenceOperation *operation, DeviceSpan *spans, int count,
                              const uint16_t *expected) {
    size_t width = operation->output->width;
    uint16_t *outputs = host_zeroed(STEP_ROWS_MAX * width * sizeof *outputs);
    run_step(operation, spans, count, outputs);
    for (const DeviceSpan *span = spans; span < spans + count; span++)
        for (int row = 0; row < span->row_count; row++)
            if (memcmp(outputs + (span->first_row + row) * width, expected + (span->first_position + row) * width,
                       width * sizeof *outputs) != 0)
                fail_msg("other bits in row %d of %d from position %d, among %d spans", row, span->row_count,
                         span->first_position, count);
    free(outputs);
}

void assert_same_in_any_steps(const SequenceOperation *operation, const uint16_t *expected, Random *random) {
    enum { SEQUENCES = 3, LARGEST = STEP_ROWS_MAX / SEQUENCES };
    static const int size_bounds[] = {1, 1, 1, 3, 8, 20, 40, 150, LARGEST};
    DeviceSpan sequences[SEQUENCES];
    for (int i = 0; i < SEQUENCES; i++) sequences[i] = operation->start_sequence(operation->owner);

    // The first sequence runs ahead of the others, so that a step's depths differ.
    while (sequences[0].first_position < operation->length) {
        DeviceSpan spans[SEQUENCES];
        int count = 0, start = random_below(random, SEQUENCES);
        for (int turn = 0; turn < SEQUENCES; turn++) {
            int i = (start + turn) % SEQUENCES, bound = size_bounds[random_below(random, COUNT_OF(size_bounds))];
            int rows = 1 + random_below(random, bound), left = operation->length - sequences[i].first_position;
            if (left == 0 || random_below(random, 1 + i) > 0) continue;
            spans[count++] = next_span(&sequences[i], MIN(longest_span(operation, rows), left), random);
        }
        assert_step_gives(operation, spans, count, expected);
    }
}

void assert_same_from_snapshots(const SequenceOperation *operation, const uint16_t *expected) {
    static const int row_counts[] = {43, 64, 117}, stops[] = {INLINE_SNAPSHOT_ROWS_MIN, 37, 38, 53, 96};
    DeviceSpan span = operation->start_sequence(operation->owner);
    InlineSnapshot snapshots[COUNT_OF(stops)];
    for (size_t i = 0; i < COUNT_OF(stops); i++)
        snapshots[i] = (InlineSnapshot){stops[i], operation->start_sequence(operation->owner).state};
    span.snapshots = device_copy(snapshots, sizeof snapshots);
    for (size_t i = 0; i < COUNT_OF(row_counts); span.first_position += row_counts[i++]) {
        span.row_count = row_counts[i], span.snapshot_count = 0;
        for (size_t k = 0; k < COUNT_OF(stops); k++) span.snapshot_count += stops[k] < span.row_count;
        assert_step_gives(operation, &span, 1, expected);
        for (int k = 0; k < span.snapshot_count; k++) {
            DeviceSpan resumed = {
                .state = snapshots[k].state, .first_position = span.first_position + stops[k], .row_count = 20};
            assert_step_gives(operation, &resumed, 1, expected);
        }
    }
}

double relative_error(const uint16_t *output, const double *expected, int width) {
    const double operand_scale = 1.0 / 16;
    double error = 0, size = 0;
    for (int i = 0; i < width; i++) {
        error += pow(float_from_f16(output[i]) / operand_scale - expected[i], 2);
        size += pow(expected[i], 2);
    }
    return sqrt(error / size);
}
