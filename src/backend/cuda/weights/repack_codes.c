#include "backend/cuda/weights/repack_codes.h"

enum { PLANE_BYTES = 32 * 16, STEPS = QUARTER_COLUMNS / STEP_COLUMNS };

// A quarter's codes, a byte each, as [step][t]. The fixed counts below let the compiler use vectors.
typedef struct {
    uint32_t even[STEPS][4], odd[STEPS][4];
} PairCodes;

static void flip_signs(const Output *output, Packing packing, int column, uint8_t codes[QUARTER_COLUMNS]) {
    for (int i = 0; i < MIN(QUARTER_COLUMNS, output->columns - column); i++)
        if (float_format_read(output->format, output->scales, (column + i) / packing.group) < 0)
            codes[i] ^= (uint8_t)(1 << (packing.bits - 1));
}

static inline void gather_codes(const Output *output, Packing packing, int column, uint32_t words[STEPS][4]) {
    uint8_t codes[QUARTER_COLUMNS] = {0}, ordered[QUARTER_COLUMNS];
    int count = output->columns - column;
    if (output->entries)
        codebook_spell(output->codebook, output->entries + column / codebook_table(output->codebook)->entry_codes,
                       output->signs + column / 8, QUARTER_COLUMNS, codes);
    else if (count >= QUARTER_COLUMNS)
        memcpy(codes, output->codes + column, QUARTER_COLUMNS);
    else if (count > 0)
        memcpy(codes, output->codes + column, (size_t)count);
    if (output->flips_signs) flip_signs(output, packing, column, codes);
    for (size_t first = 0; first < QUARTER_COLUMNS; first += STEP_COLUMNS) {
        for (size_t i = 0; i < 8; i++) {
            ordered[first + 2 * i] = codes[first + i];
            ordered[first + 2 * i + 1] = codes[first + 8 + i];
        }
    }
    memcpy(words, ordered, sizeof ordered);
}

static inline uint32_t e4m3_word(uint32_t codes) {
    return (codes & 0x00800080) << 8 | (codes & 0x80008000) >> 1 | (codes & 0x007f007f) << 7 |
           (codes >> 8 & 0x007f007f);
}

static inline uint32_t e2m1_word(uint32_t even, uint32_t odd) {
    uint32_t signs =
        (even & 0x00080008) << 12 | (even & 0x08000800) << 3 | (odd & 0x08000800) << 2 | (odd & 0x00080008) << 9;
    return signs | (even & 0x00070007) << 9 | (odd & 0x00070007) << 6 | (even & 0x07000700) >> 5 |
           (odd & 0x07000700) >> 8;
}

// In the order of the columns, which is how nibbles pick bytes.
static inline uint32_t choices_word(uint32_t even, uint32_t odd) {
    uint32_t word = even | odd << 4;
    return (word & 0xff0000ff) | (word & 0x0000ff00) << 8 | (word >> 8 & 0x0000ff00);
}

// With the signs moved down to bit 2.
static inline uint32_t few_choices_word(uint32_t even, uint32_t odd) {
    uint32_t word = choices_word(even, odd);
    return (word & 0x33333333) | (word >> 1 & 0x44444444);
}

static inline uint32_t odd_numbers_word(uint32_t even, uint32_t odd) {
    uint32_t codes = even | odd << 4, sizes = codes & 0x77777777, signs = codes & 0x88888888;
    return (sizes << 4 | sizes >> 28) | (signs << 12 | signs >> 20);
}

FOLDED uint32_t nibbles_word(Codebook codebook, int extra, uint32_t even, uint32_t odd) {
    switch (codebook) {
    case CODEBOOK_E2M1: return e2m1_word(even, odd);
    case CODEBOOK_IQ4: return choices_word(even, odd);
    case CODEBOOK_IQ3_S: return odd_numbers_word(even, odd);
    case CODEBOOK_IQ2_S: return few_choices_word(even, odd);
    default: return (even & 0x0f0f0f0f) | (odd << (4 - extra) & 0xf0f0f0f0);
    }
}

// A lane's word of each of four arrays.
static inline void store_plane(const uint32_t *restrict a, const uint32_t *restrict b, const uint32_t *restrict c,
                               const uint32_t *restrict d, uint8_t *to) {
    uint32_t words[4][4];
    for (int t = 0; t < 4; t++) words[t][0] = a[t], words[t][1] = b[t], words[t][2] = c[t], words[t][3] = d[t];
    memcpy(to, words, sizeof words);
}

static void pack_bytes(PairCodes *codes, Codebook codebook, size_t lane, uint8_t *quarter) {
    for (int step = 0; codebook == CODEBOOK_E4M3 && step < STEPS; step++) {
        for (int t = 0; t < 4; t++) {
            codes->even[step][t] = e4m3_word(codes->even[step][t]);
            codes->odd[step][t] = e4m3_word(codes->odd[step][t]);
        }
    }
    for (size_t step = 0; step < STEPS; step += 2)
        store_plane(codes->even[step], codes->odd[step], codes->even[step + 1], codes->odd[step + 1],
                    quarter + step / 2 * PLANE_BYTES + lane * 16);
}

FOLDED void pack_nibbles(const PairCodes *codes, Codebook codebook, int extra, size_t lane, uint8_t *quarter) {
    uint32_t words[STEPS][4];
    for (int step = 0; step < STEPS; step++)
        for (int t = 0; t < 4; t++)
            words[step][t] = nibbles_word(codebook, extra, codes->even[step][t], codes->odd[step][t]);
    store_plane(words[0], words[1], words[2], words[3], quarter + lane * 16);
}

// Each step's bits sit around the middle of their bytes once its word is rotated right by 2 * extra bits a step.
FOLDED void pack_extra_bits(const PairCodes *codes, int extra, size_t lane, uint8_t *plane) {
    uint32_t words[2][4] = {0}, twos[4][2];
#pragma GCC unroll 4
    for (int step = 0; step < STEPS; step++) {
        int word = step * extra / 4, rotation = step * extra * 2 % 8;
        for (int t = 0; t < 4; t++) {
            uint32_t bits = (codes->even[step][t] & 0xf0f0f0f0) | (codes->odd[step][t] << (4 - extra) & 0x0f0f0f0f);
            words[word][t] |= bits << rotation | bits >> (-rotation & 31);
        }
    }
    for (int t = 0; t < 4; t++) twos[t][0] = words[0][t], twos[t][1] = words[1][t];
    memcpy(plane + lane * 4 * (size_t)extra, extra == 1 ? words[0] : twos[0], 16 * (size_t)extra);
}

FOLDED void pack_narrow_fields(const PairCodes *codes, int bits, size_t lane, uint8_t *quarter) {
    uint32_t steps[STEPS][4], twos[4][2], thirds[4];
    for (int step = 0; step < STEPS; step++)
        for (int t = 0; t < 4; t++) steps[step][t] = codes->even[step][t] | codes->odd[step][t] << bits;
    for (int t = 0; t < 4; t++) {
        twos[t][0] = steps[0][t] | (bits == 2 ? steps[1][t] << 4 : steps[3][t] << 6 & 0xc0c0c0c0);
        twos[t][1] = bits == 2 ? steps[2][t] | steps[3][t] << 4 : steps[1][t] | (steps[3][t] << 4 & 0xc0c0c0c0);
        thirds[t] = steps[2][t] | (steps[3][t] << 2 & 0xc0c0c0c0);
    }
    memcpy(quarter + lane * 8, twos, sizeof twos);
    if (bits == 3) memcpy(quarter + PLANE_BYTES / 2 + lane * 4, thirds, sizeof thirds);
}

static void pack_floats(const Output pair[2], int column, size_t lane, uint8_t *quarter) {
    for (int step = 0; step < STEPS; step++) {
        uint16_t halves[4][2][2][2] = {0}; // [t][columns 0-7 or 8-15][even or odd][column]
        for (int odd = 0; odd < 2; odd++) {
            const Output *output = &pair[odd];
            int first = column + step * STEP_COLUMNS, count = MIN(STEP_COLUMNS, output->columns - first);
            for (int i = 0; i < count; i++)
                halves[i % 8 / 2][i / 8][odd][i % 2] =
                    f16_from_float(float_format_read(output->format, output->floats, first + i) * output->scale_factor);
        }
        memcpy(quarter + (size_t)step * PLANE_BYTES + lane * 16, halves, sizeof halves);
    }
}

static void pack_quarter(const Output pair[2], Packing packing, int column, size_t lane, uint8_t *quarter) {
    PairCodes codes;
    gather_codes(&pair[0], packing, column, codes.even);
    gather_codes(&pair[1], packing, column, codes.odd);
    switch (packing.bits) {
    case 2: pack_narrow_fields(&codes, 2, lane, quarter); break;
    case 3: pack_narrow_fields(&codes, 3, lane, quarter); break;
    case 4:
        if (packing.codebook == CODEBOOK_E2M1)
            pack_nibbles(&codes, CODEBOOK_E2M1, 0, lane, quarter);
        else if (packing.codebook == CODEBOOK_IQ4 || packing.codebook == CODEBOOK_IQ3_XXS)
            pack_nibbles(&codes, CODEBOOK_IQ4, 0, lane, quarter);
        else if (packing.codebook == CODEBOOK_IQ3_S)
            pack_nibbles(&codes, CODEBOOK_IQ3_S, 0, lane, quarter);
        else if (packing.codebook >= CODEBOOK_IQ2_S)
            pack_nibbles(&codes, CODEBOOK_IQ2_S, 0, lane, quarter);
        else
            pack_nibbles(&codes, CODEBOOK_NONE, 0, lane, quarter);
        break;
    case 5:
        pack_nibbles(&codes, CODEBOOK_NONE, 1, lane, quarter);
        pack_extra_bits(&codes, 1, lane, quarter + PLANE_BYTES);
        break;
    case 6:
        pack_nibbles(&codes, CODEBOOK_NONE, 2, lane, quarter);
        pack_extra_bits(&codes, 2, lane, quarter + PLANE_BYTES);
        break;
    default: pack_bytes(&codes, packing.codebook, lane, quarter);
    }
}

// Bit j of byte i becomes bit i of byte j.
static inline uint64_t transpose_bits(uint64_t bits) {
    static const uint64_t masks[3] = {0x00aa00aa00aa00aa, 0x0000cccc0000cccc, 0x00000000f0f0f0f0};
#pragma GCC unroll 3
    for (int i = 0; i < 3; i++) {
        uint64_t differing = (bits ^ bits >> (7 << i)) & masks[i];
        bits ^= differing | differing << (7 << i);
    }
    return bits;
}

static void pack_signs(const Output pair[2], int planes, int column, uint8_t *to) {
    uint8_t runs[2][16] = {0}, words[8][4];
    for (int odd = 0; odd < 2 && pair[odd].columns; odd++) {
#pragma GCC unroll 16
        for (int run = 0; run < 16; run++) runs[odd][packing_sign_bit(run)] = pair[odd].signs[column / 8 + run];
    }
    for (size_t byte = 0; byte < 4; byte++) {
        uint64_t bits;
        memcpy(&bits, runs[byte / 2] + byte % 2 * 8, sizeof bits);
        bits = transpose_bits(bits);
        for (int distance = 8; planes == 7 && distance < 64; distance *= 2) bits ^= bits << distance;
#pragma GCC unroll 8
        for (int plane = 0; plane < 8; plane++) words[plane][byte] = (uint8_t)(bits >> 8 * plane);
    }
    memcpy(to, words, 4 * (size_t)planes);
}

// Each half of a lane's word of low bytes has an entry of each output, from a run of four entries of its own.
FOLDED void pack_entries(const Output pair[2], Packing packing, int bits, int column, size_t lane, uint8_t *unit) {
    static const uint16_t none[RECORD_COLUMNS / 4];
    const uint16_t *even = pair[0].columns ? pair[0].entries + column * bits / 8 : none;
    const uint16_t *odd = pair[1].columns ? pair[1].entries + column * bits / 8 : none;
    int narrow_bits = packing.high_bits * bits % 2, wide_bits = packing.high_bits - narrow_bits;
    uint32_t low[8][4], wide[4] = {0}, narrow[4] = {0}, wide_mask = ((1U << wide_bits) - 1) * 0x01010101;
    for (int word = 0; word < 4 * bits; word++, even += 8, odd += 8) {
        for (int i = 0; i < 4; i++) {
            uint32_t evens = even[i] | (uint32_t)even[i + 4] << 16, odds = odd[i] | (uint32_t)odd[i + 4] << 16;
            uint32_t high = (evens >> 8 & 0x00ff00ff) | (odds & 0xff00ff00);
            low[word][i] = (evens & 0x00ff00ff) | (odds << 8 & 0xff00ff00);
            wide[i] |= (high & wide_mask) << word * wide_bits;
            narrow[i] |= (high >> wide_bits & 0x01010101) << word;
        }
    }
    uint8_t *high = unit + packing_high_start(packing), *codes = unit + packing_codes_start(packing);
    uint32_t wides[4] = {wide[0], wide[2], wide[1], wide[3]}; // lanes 1 and 2 take each other's place in the run
    uint32_t narrows[2] = {narrow[0] | narrow[2] << 4, narrow[1] | narrow[3] << 4};
    if (wide_bits) memcpy(high + lane * 4, wides, sizeof wides);
    if (narrow_bits) memcpy(high + (wide_bits ? 128 : 0) + lane * 2, narrows, sizeof narrows);
#pragma GCC unroll 32
    for (size_t i = 0; i < 16 * (size_t)bits; i++) {
        size_t word = i / 4, t = i % 4, place = (word / bits * 32 + lane + t) * bits + word % bits;
        memcpy(codes + 4 * place, &low[word][t % 2 * 2 + t / 2], sizeof(uint32_t));
    }
}

static void pack_grid(const Output pair[2], Packing packing, int column, size_t pair_index, uint8_t *unit) {
    uint8_t *signs = unit + packing_signs_start(packing);
    for (int half = 0; packing.sign_planes && half < 2; half++)
        pack_signs(pair, packing.sign_planes, column + half * RECORD_COLUMNS / 2,
                   signs + ((size_t)half * TILE_OUTPUTS / 2 + pair_index) * 4 * (size_t)packing.sign_planes);
    if (packing.bits == 1)
        pack_entries(pair, packing, 1, column, 4 * pair_index, unit);
    else
        pack_entries(pair, packing, 2, column, 4 * pair_index, unit);
}

void repack_codes(const Output outputs[TILE_OUTPUTS], Packing packing, int column, uint8_t *unit) {
    if (packing_has_grid(packing)) {
        for (size_t pair = 0; pair < TILE_OUTPUTS / 2; pair++)
            pack_grid(&outputs[2 * pair], packing, column, pair, unit);
        return;
    }
    uint8_t *quarter = unit + packing_codes_start(packing);
    for (int end = column + packing_unit_columns(packing); column < end; column += QUARTER_COLUMNS) {
        for (size_t row = 0; row < TILE_OUTPUTS; row += 2) {
            if (packing.scaling == SCALING_NONE)
                pack_floats(&outputs[row], column, 2 * row, quarter);
            else
                pack_quarter(&outputs[row], packing, column, 2 * row, quarter);
        }
        quarter += packing_quarter_bytes(packing);
    }
}
