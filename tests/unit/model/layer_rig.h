// For tests that record a few ops with random weights, and compare the rows that they leave.
#pragma once

#include "reference_backend.h"
#include "rig.h"
#include "support/backend_parts.h"
#include "support/random_tensor.h"
#include "support/testing.h"

// The same calls give the same weights on any back end.
typedef struct {
    Backend *backend;
    Random random;
    Pass passes[PROGRAM_COUNT];
    Workload workload;
    float *results; // where the rows of the next step go; it moves on past them
    int result_width, row_count;
} Layer;

// A list of devices has no say in where encoders and towers run, so it skips the test.
static inline Backend *layer_test_backend(void) {
    BackendOptions options = rig_test_options();
    if (strchr(options.device, ',')) skip();
    return rig_backend(options);
}

static inline Rows *layer_rows(Layer *layer, RowsRole role, int width) {
    return add_rows(layer->backend, role, width);
}

// It keeps the size of its input, times `gain`.
static inline const Matrix *layer_matrix(Layer *layer, int outputs, int columns, float gain) {
    Tensor tensor = random_tensor(&layer->random, WEIGHT_F32, outputs, columns, gain / sqrtf((float)columns));
    const Matrix *made = add_matrix(layer->backend, &tensor);
    random_tensor_free(&tensor);
    return made;
}

static inline const Vector *layer_vector(Layer *layer, int count, float centre, float spread) {
    float *values = rig_floats((size_t)count);
    for (int i = 0; i < count; i++) values[i] = centre + spread * random_signed(&layer->random);
    const Vector *made = add_vector(layer->backend, values, count);
    free(values);
    return made;
}

static inline Rows *layer_add_part(Layer *layer, Projection *projection, RowsRole role, int outputs, int columns) {
    projection->parts[projection->part_count].matrix = layer_matrix(layer, outputs, columns, 1);
    projection->parts[projection->part_count].bias = layer_vector(layer, outputs, 0, 0.5F);
    return projection->parts[projection->part_count++].output = layer_rows(layer, role, outputs);
}

// Gives the attention its rows, and records the projection that fills them.
static inline void layer_project_heads(Layer *layer, Pass *pass, const Rows *input, Attention *attention) {
    int width = rows_width(input), queries = attention->query_heads * attention->head_size;
    Projection qkv = {0};
    attention->queries = layer_add_part(layer, &qkv, ROWS_PROJECTED, queries, width);
    attention->keys = layer_add_part(layer, &qkv, ROWS_PROJECTED, attention->kv_heads * attention->head_size, width);
    attention->values = layer_add_part(layer, &qkv, ROWS_PROJECTED, attention->kv_heads * attention->head_size, width);
    attention->output = layer_rows(layer, ROWS_OPERAND, queries);
    op_project(pass, input, &qkv);
}

// NOLINTNEXTLINE(readability-non-const-parameter)
static inline bool layer_take_results(void *context, float *values, __attribute__((unused)) Error *error) {
    Layer *layer = context;
    size_t count = (size_t)layer->row_count * (size_t)layer->result_width;
    memcpy(layer->results, values, count * sizeof *values);
    layer->results += count;
    return true;
}

// Ends the pass with a call that takes these rows as the results, and prepares the back end for all passes.
static inline void layer_prepare(Layer *layer, Pass *pass, Rows *results, Workload limits) {
    op_call_host(pass, &(HostCall){results, .reads = true, .function = layer_take_results, .context = layer});
    layer->result_width = rows_width(results);
    layer->workload = limits;
    Error error;
    for (ProgramKind kind = 0; kind < PROGRAM_COUNT; kind++) {
        const Buffer *ops = &layer->passes[kind].ops;
        if (ops->size)
            assert_ok(workload_add(&layer->workload, kind, BUFFER_ITEMS(ops, Op), (int)BUFFER_COUNT(ops, Op), &error),
                      error);
    }
    assert_ok(layer->backend->table->prepare(layer->backend, &layer->workload, &error), error);
}

static inline void layer_step(Layer *layer, ProgramKind program, const Span *spans, int span_count) {
    Step step = {.spans = spans, .span_count = span_count, .program = program};
    for (int i = 0; i < span_count; i++) step.row_count += spans[i].row_count;
    layer->row_count = step.row_count;
    Error error;
    assert_ok(backend_run(layer->backend, &step, &error), error);
}

static inline void layer_close(Layer *layer) {
    layer->backend->table->destroy(layer->backend);
    for (size_t i = 0; i < COUNT_OF(layer->passes); i++) buffer_free(&layer->passes[i].ops);
}

static inline void assert_rows_close(const float *actual, const float *expected, int row_count, int width,
                                     double tolerance) {
    for (size_t row = 0; row < (size_t)row_count; row++) {
        double error = rig_relative_error(actual + row * width, expected + row * width, (size_t)width);
        if (!(error < tolerance)) fail_msg("row %zu of %d differs by %g", row, row_count, error);
    }
}
