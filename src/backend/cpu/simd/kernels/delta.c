// The delta rule. A head's state is [value / SLICE][key][value % SLICE]: a lane is one value dimension, so sums over
// the keys run in order, and a slice stays in the L1 cache while the rows pass.
#include "backend/cpu/simd/kernels/set.h"

enum {
    SLICE = 32,
    SLICE_VECTORS = SLICE / LANES,
    SLICE_FLOATS = SLICE * DELTA_HEAD_SIZE,
    HISTORY = DELTA_CONV_WIDTH - 1,
    HEAD_BYTES = DELTA_HEAD_SIZE * sizeof(float),
    ROWS_AHEAD = 4, // rows lie too far apart for the processor to foresee
};

#define LENGTH_EPSILON 1e-6F

ALWAYS_INLINE void fetch_row_ahead(const float *row, ptrdiff_t stride, ptrdiff_t bytes) {
    fetch((uintptr_t)row + (uintptr_t)stride * ROWS_AHEAD * sizeof *row, bytes);
}

void KERNEL(convolve)(const Convolution *convolution) {
    const Convolution c = *convolution;
    float *row = c.rows;
    for (int left = c.row_count; left > 0; left--, row += c.row_stride) {
        fetch_row_ahead(row, c.row_stride, HEAD_BYTES);
        for (ptrdiff_t i = 0; i < DELTA_HEAD_SIZE; i += LANES) {
            Vec sum = vec_load(c.history + i) * vec_load(c.taps + i);
            UNROLLED for (ptrdiff_t tap = 1; tap <= HISTORY; tap++) {
                Vec x = vec_load(tap < HISTORY ? c.history + tap * DELTA_HEAD_SIZE + i : row + i);
                sum = vec_fma(x, vec_load(c.taps + tap * c.tap_stride + i), sum);
                vec_store(c.history + (tap - 1) * DELTA_HEAD_SIZE + i, x);
            }
            if (c.bias) sum += vec_load(c.bias + i);
            vec_store(row + i, sum);
        }
        KERNEL(silu)(row, DELTA_HEAD_SIZE);
        if (c.length == 0) continue;
        float factor = c.length / sqrtf(sum_of_squares(row, DELTA_HEAD_SIZE) + LENGTH_EPSILON);
        for (ptrdiff_t i = 0; i < DELTA_HEAD_SIZE; i += LANES) vec_store(row + i, vec_load(row + i) * factor);
    }
}

#define EACH_VECTOR(v) UNROLLED for (ptrdiff_t v = 0; v < SLICE_VECTORS; v++)

// recalled = S key
ALWAYS_INLINE void recall(const float *slice, const float *key, Vec *recalled) {
    EACH_VECTOR(v) recalled[v] = vec_all(0);
    for (ptrdiff_t k = 0; k < DELTA_HEAD_SIZE; k++) {
        EACH_VECTOR(v) recalled[v] = vec_fma(vec_load(slice + k * SLICE + v * LANES), vec_all(key[k]), recalled[v]);
    }
}

// Takes one row into the slice. The same sweep recalls the next row's key, with the bits that `recall` would give; the
// last row fetches the next slice instead.
ALWAYS_INLINE void advance(const Recurrence *head, ptrdiff_t row, ptrdiff_t first_value, bool is_last, Vec *recalled) {
    float *slice = head->state + first_value * DELTA_HEAD_SIZE;
    ptrdiff_t stride = head->input_stride;
    const float *query = head->queries + row * stride, *key = head->keys + row * stride;
    const float *value = head->values + row * stride + first_value;
    float *output = head->output + row * head->output_stride + first_value;
    Lookahead ahead = {(uintptr_t)(slice + SLICE_FLOATS), SLICE * sizeof *slice};
    if (!is_last) {
        fetch_row_ahead(query, stride, HEAD_BYTES);
        fetch_row_ahead(key, stride, HEAD_BYTES);
        fetch_row_ahead(value, stride, SLICE * sizeof *value);
        fetch_row_ahead(output, head->output_stride, SLICE * sizeof *output);
        fetch((uintptr_t)(head->output_gates + row * head->gate_stride + first_value), SLICE * sizeof *output);
    }
    Vec decay = vec_all(head->decays[row]), change[SLICE_VECTORS], sums[SLICE_VECTORS];
    EACH_VECTOR(v) {
        change[v] = vec_fma(-decay, recalled[v], vec_load(value + v * LANES)) * head->strengths[row];
        sums[v] = recalled[v] = vec_all(0);
    }
    for (ptrdiff_t k = 0; k < DELTA_HEAD_SIZE; k++, slice += SLICE) {
        if (is_last) look_ahead(&ahead, SLICE * sizeof *slice);
        Vec this_key = vec_all(key[k]), this_query = vec_all(query[k]),
            next_key = vec_all(is_last ? 0 : key[stride + k]);
        EACH_VECTOR(v) {
            Vec cell = vec_fma(change[v], this_key, vec_load(slice + v * LANES) * decay);
            vec_store(slice + v * LANES, cell);
            sums[v] = vec_fma(cell, this_query, sums[v]);
            if (!is_last) recalled[v] = vec_fma(cell, next_key, recalled[v]);
        }
    }
    EACH_VECTOR(v) vec_store(output + v * LANES, sums[v]);
}

void KERNEL(recur)(const Recurrence *recurrence) {
    for (ptrdiff_t first_value = 0; first_value < DELTA_HEAD_SIZE; first_value += SLICE) {
        Vec recalled[SLICE_VECTORS];
        recall(recurrence->state + first_value * DELTA_HEAD_SIZE, recurrence->keys, recalled);
        for (int row = 0; row < recurrence->row_count - 1; row++)
            advance(recurrence, row, first_value, false, recalled);
        advance(recurrence, recurrence->row_count - 1, first_value, true, recalled);
    }
}
