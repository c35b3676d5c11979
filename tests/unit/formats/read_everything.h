// What the fuzzers of model files check: a checkpoint that opens can be read, and one that does not says where.
#pragma once

#include "formats/checkpoint.h"
#include "formats/tensor_view.h"
#include "support/fuzz_folder.h"

#include <math.h>

static inline void read_everything(const Tensor *tensor) {
    Error error;
    TensorRows rows;
    float *values = calloc((size_t)(tensor->rows * tensor->columns), sizeof *values);
    if (!values || !tensor_read_floats(tensor, 0, tensor->rows, values, &error)) abort();
    if (!tensor_rows_create(&rows, tensor, 1, &error)) abort();
    if (!tensor_read_rows(tensor, tensor->rows - 1, 1, &rows, &error)) abort();
    tensor_rows_destroy(&rows);
    float *last_row = values + (tensor->rows - 1) * tensor->columns;
    Tensor view = tensor_view_rows(tensor, tensor->rows - 1, 1);
    if (!tensor_read_floats(&view, 0, 1, values, &error)) abort();
    for (int64_t i = 0; i < tensor->columns; i++)
        if (values[i] != last_row[i] && !isnan(last_row[i])) abort();
    free(values);
}

static inline Checkpoint *open_and_read_everything(const char *name) {
    Error error;
    Checkpoint *checkpoint = checkpoint_open(path_in(fuzz_folder(), name), &error);
    if (!checkpoint && !strstr(error.message, fuzz_folder()->path)) abort();
    for (size_t i = 0; checkpoint && i < checkpoint_tensor_count(checkpoint); i++) {
        const Tensor *tensor = checkpoint_tensor_at(checkpoint, i);
        if (checkpoint_tensor(checkpoint, tensor->name) != tensor) abort();
        read_everything(tensor);
    }
    return checkpoint;
}
