// Mamba-2's scan. A head's state is [value / STRIP][cell][value % STRIP]: a lane is one dimension of x, and a strip
// stays in the L1 cache while the rows pass. Cell n of a result goes to sum n % SUMS, whatever the vector width.
#include "backend/cpu/simd/kernels/set.h"

enum { SUMS = 4 };

ALWAYS_INLINE void advance(const Scan *head, ptrdiff_t row, ptrdiff_t first_value) {
    const float *x = head->x + row * head->input_stride + first_value;
    const float *b = head->b + row * head->input_stride, *c = head->c + row * head->input_stride;
    float *cells = head->state + first_value * head->state_size;
    ptrdiff_t cell_count = head->state_size;
    Vec decay = vec_all(head->decays[row]), change[STRIP_VECTORS], sums[SUMS][STRIP_VECTORS] = {0};
    UNROLLED for (ptrdiff_t v = 0; v < STRIP_VECTORS; v++) change[v] = vec_load(x + v * LANES) * head->steps[row];
    for (ptrdiff_t first = 0; first < cell_count; first += SUMS) {
        UNROLLED for (ptrdiff_t i = 0; i < SUMS; i++, cells += STRIP) {
            Vec this_b = vec_all(b[first + i]), this_c = vec_all(c[first + i]);
            UNROLLED for (ptrdiff_t v = 0; v < STRIP_VECTORS; v++) {
                Vec cell = vec_fma(change[v], this_b, vec_load(cells + v * LANES) * decay);
                vec_store(cells + v * LANES, cell);
                sums[i][v] = vec_fma(cell, this_c, sums[i][v]);
            }
        }
    }
    float *output = head->output + row * head->output_stride + first_value;
    UNROLLED for (ptrdiff_t v = 0; v < STRIP_VECTORS; v++) {
        Vec total = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
        vec_store(output + v * LANES, vec_fma(vec_load(x + v * LANES), vec_all(head->skip), total));
    }
}

void KERNEL(scan)(const Scan *scan) {
    for (ptrdiff_t first_value = 0; first_value < scan->head_size; first_value += STRIP)
        for (ptrdiff_t row = 0; row < scan->row_count; row++) advance(scan, row, first_value);
}
