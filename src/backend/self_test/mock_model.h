// Programs with seeded random weights, which check and time a back end without a model's files.
// The same calls give the same weights on any back end. The first failure is kept, and makes later calls do nothing.
#pragma once

#include "backend/backend.h"

typedef struct {
    Backend *backend;
    Error *error;
    bool failed;
    uint64_t draws; // of random numbers so far
    Pass pass;      // in which the caller records the ops

    // Once it is prepared, with one sequence:
    Workload workload;
    Slab **pages, *state;
    int page_count;
} MockModel;

enum { MOCK_VOCABULARY = 256 };

// Gives uniform values of this mean that lie at most `reach` from it.
float mock_random(uint64_t *draws, float mean, float reach);

// Matrices are Q4_K or MLX's 4 bits, scaled so that they keep the size of their input.
const Matrix *mock_matrix(MockModel *model, WeightType type, int outputs, int columns);
size_t mock_matrix_bytes(WeightType type, int outputs, int columns);
Rows *mock_rows(MockModel *model, RowsRole role, int width);
Norm mock_norm(MockModel *model, int width);

// Each makes its op's weights and rows, and the projection that fills those from rows of `width`.
Attention mock_attention(MockModel *model, int query_heads, int kv_heads, int head_size, bool gated, WeightType type,
                         int width, Projection *projection);
DeltaRule mock_delta_rule(MockModel *model, int key_heads, int value_heads, WeightType type, int width,
                          Projection *projection);
Moe mock_moe(MockModel *model, int width, int expert_width, int count, int chosen); // of Q4_K; it has no output yet

// Prepares the back end for the recorded ops, and makes the sequence's slabs.
bool mock_prepare(MockModel *model, int max_rows, int max_samples, int max_positions);

// Runs these positions of the sequence, of which the last `sample_count` sample.
bool mock_step(MockModel *model, int first_position, int row_count, const Sample *samples, Sampled *sampled,
               int sample_count);

void mock_close(MockModel *model); // destroys the back end too
