#include "backend/cpu/simd/kernels/set.h"

void KERNEL(score_page)(const float *query, float scale, const uint16_t *page_head, int head_size, float *scores) {
    Vec sums[PAGE_TOKENS / LANES];
    UNROLLED for (int v = 0; v < PAGE_TOKENS / LANES; v++) sums[v] = vec_all(0);
    for (ptrdiff_t i = 0; i < head_size; i++) {
        UNROLLED for (ptrdiff_t v = 0; v < PAGE_TOKENS / LANES; v++) {
            const uint16_t *keys = page_head + (v / STRIP_VECTORS * head_size + i) * STRIP + v % STRIP_VECTORS * LANES;
            sums[v] = vec_fma(vec_load_f16(keys), vec_all(query[i]), sums[v]);
        }
    }
    UNROLLED for (ptrdiff_t v = 0; v < PAGE_TOKENS / LANES; v++) vec_store(scores + v * LANES, sums[v] * scale);
}

// A dot product is two chains, over the even and the odd dimensions. One that is not a number counts as 0.
void KERNEL(score_blocks)(const float *queries, const uint16_t *keys, float *scores) {
    for (ptrdiff_t first = 0; first < STRIP; first += LANES) {
        Vec sums[2 * INDEX_HEADS];
        UNROLLED for (int k = 0; k < 2 * INDEX_HEADS; k++) sums[k] = vec_all(0);
        for (ptrdiff_t i = 0; i < INDEX_HEAD_SIZE; i += 2) {
            UNROLLED for (ptrdiff_t k = 0; k < (ptrdiff_t)2 * INDEX_HEADS; k++) {
                Vec key = vec_load_f16(keys + (i + k % 2) * STRIP + first);
                sums[k] = vec_fma(key, vec_all(queries[k / 2 * INDEX_HEAD_SIZE + i + k % 2]), sums[k]);
            }
        }
        Vec total = vec_all(0);
        UNROLLED for (ptrdiff_t head = 0; head < INDEX_HEADS; head++) {
            total += vec_max(sums[2 * head] + sums[2 * head + 1], vec_all(0));
        }
        vec_store(scores + first, total);
    }
}
