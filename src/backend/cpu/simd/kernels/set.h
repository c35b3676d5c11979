// The kernels of the instruction set that is being compiled. backend/cpu/simd/kernels.h says what they do.
#pragma once

#include "backend/cpu/simd/kernels/vector.h"

void KERNEL(normalize)(const float *input, const float *weight, float epsilon, int count, float *output);
void KERNEL(layer_norm)(float *values, const float *weight, const float *bias, float epsilon, int count);
void KERNEL(silu)(float *values, int count);
void KERNEL(gate_by_silu)(float *values, const float *gates, int count);
void KERNEL(clamp)(const float *input, const float *gates, RowClamp bounds, int count, float *output);
void KERNEL(gate_by_sigmoid)(float *values, const float *gates, int count);
float KERNEL(dot)(const float *a, const float *b, int count);
void KERNEL(add_scaled)(float *total, const float *values, float scale, int count);

void KERNEL(read_row)(const Matrix *matrix, int row, float *values);
void KERNEL(make_operand)(const Matrix *matrix, const float *values, int row, uint8_t *operand);
void KERNEL(multiply)(const PanelMatmul *matmul, int panel, int first_row, int row_count);
void KERNEL(multiply_streams)(const PanelMatmul *matmul, int first, int stride, int row_count, int ahead_bytes);

// The parts of `multiply`, for a set that finds the sums, [row][PANEL], in a way of its own.
typedef void PanelSummer(const Matrix *matrix, int panel, const uint8_t *operand, int first_row, int row_count,
                         float *sums);
PanelSummer KERNEL(sum_panel);
void KERNEL(multiply_by)(PanelSummer *sum_panel, const PanelMatmul *matmul, int panel, int first_row, int row_count);

void KERNEL(store_token)(const float *key, const float *value, int head_size, int token, uint16_t *page_head);
void KERNEL(attend_page)(const Queries *queries, const uint16_t *page_head, int page_position, const uint16_t *next,
                         Partial *partials);
void KERNEL(score_page)(const float *query, float scale, const uint16_t *page_head, int head_size, float *scores);
void KERNEL(score_blocks)(const float *queries, const uint16_t *keys, float *scores);
void KERNEL(merge_partial)(Partial *total, const Partial *part, int head_size);
void KERNEL(finish_partial)(const Partial *total, const float *gates, int head_size, float *output);

void KERNEL(hadamard)(float *head, int head_size, bool is_value);
void KERNEL(hadamard_back)(float *values, int head_size);
void KERNEL(code_token)(KvType type, float *key, float *value, int head_size, int token, void *page_head);
void KERNEL(decode_page)(KvType type, const void *page_head, const void *next, int head_size, uint16_t *halves);

void KERNEL(convolve)(const Convolution *convolution);
void KERNEL(recur)(const Recurrence *recurrence);
void KERNEL(scan)(const Scan *scan);

bool KERNEL(all_finite)(const float *logits, int count);
float KERNEL(greatest)(const float *logits, int count);
double KERNEL(sum_of_exps)(const float *logits, int count, float greatest, float temperature);
int KERNEL(find_at_least)(const float *logits, int from, int count, float floor);

// Where a row's block is in an operand, whose operand_row_bytes are `row_bytes`. Floats have no summary.
typedef struct {
    ptrdiff_t codes, summary;
} OperandPlace;

ALWAYS_INLINE OperandPlace operand_place(WeightLayout layout, ptrdiff_t row_bytes, ptrdiff_t row, ptrdiff_t block) {
    ptrdiff_t together = is_integer(layout) ? BUNDLE_ROWS : TILE_ROWS, within = row & (together - 1);
    ptrdiff_t start = (row - within) * row_bytes;
    if (!is_integer(layout))
        return (OperandPlace){.codes = start + (block * block_columns(layout) * TILE_ROWS + within) * 4};
    start += block * BUNDLE_ROWS * operand_record_bytes(layout);
    return (OperandPlace){start + within * layout.block,
                          start + (ptrdiff_t)BUNDLE_ROWS * layout.block + within * summary_bytes(layout)};
}

// What is taken off a code so that it fits dot_step.
ALWAYS_INLINE int code_bias(WeightLayout layout) {
    return SIGNED_DOTS && layout.code_bits == 8 ? 128 : 0;
}
