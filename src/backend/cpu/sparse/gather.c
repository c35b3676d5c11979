#include "backend/cpu/sparse/gather.h"

// A line has one item for each token of a strip. Returns the size of all the keys.
static inline size_t copy_keys(size_t item_bytes, size_t lines, const char *from, size_t from_token, char *to,
                               size_t to_token) {
    from += (from_token / STRIP * lines * STRIP + from_token % STRIP) * item_bytes;
    to += (to_token / STRIP * lines * STRIP + to_token % STRIP) * item_bytes;
    for (size_t line = 0; line < lines; line++)
        memcpy(to + line * STRIP * item_bytes, from + line * STRIP * item_bytes, INDEX_BLOCK * item_bytes);
    return PAGE_TOKENS * lines * item_bytes;
}

// A strip of a block's values is so many bytes in a row, in f16 and with 8 bits.
static inline void copy_values(size_t block_bytes, int head_size, const char *from, size_t from_block, char *to,
                               size_t to_block) {
    size_t stride = PAGE_TOKENS / INDEX_BLOCK * block_bytes;
    for (size_t strip = 0; strip < (size_t)head_size / STRIP; strip++)
        memcpy(to + strip * stride + to_block * block_bytes, from + strip * stride + from_block * block_bytes,
               block_bytes);
}

// With 4 bits, two blocks share their bytes, and the first has the low halves.
static void copy_nibbles(int head_size, const uint8_t *from, int from_block, uint8_t *to, int to_block) {
    enum { PAIR_BYTES = STRIP * INDEX_BLOCK, STRIDE = PAGE_TOKENS / INDEX_BLOCK / 2 * PAIR_BYTES };
    int from_shift = from_block % 2 * 4, to_shift = to_block % 2 * 4;
    from += from_block / 2 * PAIR_BYTES;
    to += to_block / 2 * PAIR_BYTES;
    for (int strip = 0; strip < head_size / STRIP; strip++, from += STRIDE, to += STRIDE)
        for (int i = 0; i < PAIR_BYTES; i++)
            to[i] = (uint8_t)((to[i] & 0xf0 >> to_shift) | (from[i] >> from_shift & 15) << to_shift);
}

void cpu_gather_block(KvType type, int head_size, const void *from_head, int from_block, void *to_head, int to_block) {
    const char *from = from_head;
    char *to = to_head;
    size_t from_token = (size_t)from_block * INDEX_BLOCK, to_token = (size_t)to_block * INDEX_BLOCK;
    if (type == KV_F16) {
        size_t part = copy_keys(sizeof(uint16_t), (size_t)head_size, from, from_token, to, to_token);
        copy_values(sizeof(uint16_t) * STRIP * INDEX_BLOCK, head_size, from + part, (size_t)from_block, to + part,
                    (size_t)to_block);
        return;
    }
    size_t lines = (size_t)head_size * (size_t)kv_code_bits(type) / 32;
    size_t part = copy_keys(sizeof(uint32_t), lines, from, from_token, to, to_token);
    if (type == KV_Q8)
        copy_values((size_t)STRIP * INDEX_BLOCK, head_size, from + part, (size_t)from_block, to + part,
                    (size_t)to_block);
    else
        copy_nibbles(head_size, (const uint8_t *)from + part, from_block, (uint8_t *)to + part, to_block);
    for (size_t first = 0; first <= PAGE_TOKENS; first += PAGE_TOKENS) // the keys' scales, and then the values'
        memcpy(to + 2 * part + (first + to_token) * sizeof(uint16_t),
               from + 2 * part + (first + from_token) * sizeof(uint16_t), INDEX_BLOCK * sizeof(uint16_t));
}
