// Rows, vectors and matrices of a back end, for tests in which making them must succeed.
#pragma once

#include "backend/backend.h"
#include "support/testing.h"

static inline Rows *add_rows(Backend *backend, RowsRole role, int width) {
    Error error;
    Rows *rows = backend->table->rows_create(backend, role, width, &error);
    assert_ok(rows, error);
    return rows;
}

static inline const Vector *add_vector(Backend *backend, const float *values, int count) {
    Error error;
    const Vector *vector = backend->table->vector_create(backend, values, (size_t)count, &error);
    assert_ok(vector, error);
    return vector;
}

static inline const Matrix *add_matrix(Backend *backend, const Tensor *tensor) {
    Error error;
    const Matrix *matrix = backend->table->matrix_create(backend, tensor, &error);
    assert_ok(matrix, error);
    return matrix;
}
