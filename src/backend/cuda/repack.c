#include "backend/cuda/repack.h"

#include "base/half.h"

#include <math.h>

enum { PLANE_BYTES = 32 * 16, STEP_COLUMNS = 16, STEPS = QUARTER_COLUMNS / STEP_COLUMNS };

// One row of TensorRows, and the powers of two that its scales and offsets are stored times.
typedef struct {
    const void *floats;
    const uint8_t *codes, *suboffsets;
    const int8_t *subscales;
    const uint16_t *scales, *offsets;
    FloatFormat format;
    int columns;
    float scale_factor, offset_factor;
} Output;

static bool packing_holds(Packing packing, const WeightLayout *layout) {
    if (!layout->code_bits || packing.scaling == SCALING_NONE)
        return !layout->code_bits && packing.scaling == SCALING_NONE;
    if (layout->codebook || float_format_size(layout->floats) != 2) return false;
    bool nested = packing.scaling >= SCALING_NESTED_AFFINE;
    bool affine = packing.scaling == SCALING_AFFINE || packing.scaling == SCALING_NESTED_AFFINE;
    int subscale_bits = affine ? 6 : 8;
    return layout->code_bits == packing.bits && layout->group == packing.group && layout->has_offset == affine &&
           layout->code_zero == (affine ? 0 : 1 << (packing.bits - 1)) &&
           layout->block == (nested ? RECORD_COLUMNS : packing.group) &&
           layout->subscale_bits == (nested ? subscale_bits : 0);
}

int packing_find(const WeightLayout *layout, Packing *packing) {
#define ENTRY(index, bits, group, scaling) [index] = {bits, group, scaling},
    static const Packing packings[] = {PACKINGS(ENTRY)};
#undef ENTRY
    for (int index = 0; index < (int)COUNT_OF(packings); index++) {
        *packing = packings[index];
        if (packing_holds(*packing, layout)) return index;
    }
    return -1;
}

size_t packing_tile_bytes(Packing packing, int columns) {
    return (size_t)CEIL_DIV(columns, packing_unit_columns(packing)) * (size_t)packing_unit_bytes(packing);
}

static inline float float_at(const void *values, FloatFormat format, int index) {
    if (format == FLOAT_F32) return ((const float *)values)[index];
    uint16_t bits = ((const uint16_t *)values)[index];
    return format == FLOAT_F16 ? float_from_f16(bits) : float_from_bf16(bits);
}

static float largest_finite(const void *values, FloatFormat format, int count) {
    float largest = 0;
    for (int i = 0; values && i < count; i++) { // a row that only pads its tile has none
        float size = fabsf(float_at(values, format, i));
        if (size > largest && size < INFINITY) largest = size;
    }
    return largest;
}

static Output output_at(const Tensor *tensor, const TensorRows *rows, size_t row) {
    const WeightLayout *layout = &tensor->layout;
    size_t columns = (size_t)tensor->columns;
    Output output = {.format = layout->floats, .columns = (int)columns};
    if (!layout->code_bits) {
        output.floats = (const char *)rows->floats + row * columns * (layout->floats == FLOAT_F32 ? 4 : 2);
        return output;
    }
    size_t blocks = columns / (size_t)layout->block, groups = columns / (size_t)layout->group;
    output.codes = rows->codes + row * columns;
    output.scales = (const uint16_t *)rows->scales + row * blocks;
    if (layout->has_offset) output.offsets = (const uint16_t *)rows->offsets + row * blocks;
    if (layout->subscale_bits) output.subscales = rows->subscales + row * groups;
    if (layout->subscale_bits && layout->has_offset) output.suboffsets = rows->suboffsets + row * groups;
    return output;
}

// Brings the largest f16 that the kernels will form to just under 2^15. Returns the factor that undoes this.
static float choose_factors(Output *output, const WeightLayout *layout, int code_factor) {
    float code_unit = layout->code_bits ? (float)code_factor * 0x1p-24F : 1;
    float nested_offset_unit = code_unit * (1 << SUBOFFSET_SHIFT), peak;
    if (!layout->code_bits) {
        peak = largest_finite(output->floats, output->format, output->columns);
    } else {
        int blocks = output->columns / layout->block;
        peak = largest_finite(output->scales, output->format, blocks);
        if (output->subscales) peak *= output->offsets ? 64 : 128;
        if (output->offsets)
            peak = fmaxf(peak, largest_finite(output->offsets, output->format, blocks) * nested_offset_unit);
    }
    int exponent = 0;
    (void)frexpf(peak, &exponent);
    output->scale_factor = ldexpf(1, 15 - MAX(exponent, -64));
    output->offset_factor = output->scale_factor * (output->suboffsets ? nested_offset_unit : code_unit);
    return 1 / (output->scale_factor * code_unit);
}

static uint32_t stored_scale(const Output *output, int block) {
    return f16_from_float(float_at(output->scales, output->format, block) * output->scale_factor);
}

static uint32_t stored_offset(const Output *output, int block) {
    return f16_from_float(float_at(output->offsets, output->format, block) * output->offset_factor);
}

static void nested_affine_header(const Output *output, int block, uint32_t halves[8]) {
    const uint8_t *subscales = (const uint8_t *)output->subscales + (size_t)block * 8;
    const uint8_t *suboffsets = output->suboffsets + (size_t)block * 8;
    for (int i = 0; i < 6; i++) halves[i] = (uint32_t)subscales[i] << 4 | (uint32_t)suboffsets[i] << 10;
    for (size_t i = 0; i < 2; i++) {
        halves[3 * i] |= subscales[6 + i] & 15U;
        halves[3 * i + 1] |= suboffsets[6 + i] & 15U;
        halves[3 * i + 2] |= (uint32_t)(subscales[6 + i] >> 4 | suboffsets[6 + i] >> 4 << 2);
    }
    halves[6] = stored_scale(output, block);
    halves[7] = stored_offset(output, block);
}

// One output's halves of the header words of the unit that starts at `column`.
static void header_halves(const Output *output, Packing packing, int column, uint32_t halves[9]) {
    int first = column / packing.group, block = column / RECORD_COLUMNS;
    int count = MIN(packing_unit_columns(packing), output->columns - column) / packing.group;
    switch (packing.scaling) {
    case SCALING_NONE: break;
    case SCALING_CENTRED:
        for (int i = 0; i < count; i++) halves[i] = stored_scale(output, first + i);
        break;
    case SCALING_AFFINE:
        for (int i = 0; i < 2 * count; i += 2) {
            halves[i] = stored_scale(output, first + i / 2);
            halves[i + 1] = stored_offset(output, first + i / 2);
        }
        break;
    case SCALING_NESTED_AFFINE: nested_affine_header(output, block, halves); break;
    case SCALING_NESTED_CENTRED:
        for (int i = 0; i < count; i++) halves[i / 2] |= (uint32_t)(output->subscales[first + i] + 128) << (i % 2 * 8);
        halves[8] = stored_scale(output, block);
        break;
    }
}

static void pack_header(const Output pair[2], Packing packing, int column, size_t pair_index, uint8_t *header) {
    uint32_t words[9] = {0}, odd[9] = {0};
    if (pair[0].columns) header_halves(&pair[0], packing, column, words);
    if (pair[1].columns) header_halves(&pair[1], packing, column, odd);
    for (int i = 0; i < 9; i++) words[i] |= odd[i] << 16;
    size_t count = (size_t)packing_header_words(packing), together = MIN(count, 8) * 4;
    memcpy(header + pair_index * together, words, together);
    if (count == 9) memcpy(header + 8 * together + pair_index * 4, &words[8], 4);
}

// A quarter's codes of one output, as words[step][t]. The fixed counts let the compiler use vectors.
static inline void gather_codes(const Output *output, int column, uint32_t words[STEPS][4]) {
    uint8_t codes[QUARTER_COLUMNS] = {0}, ordered[QUARTER_COLUMNS];
    int count = output->columns - column;
    if (count >= QUARTER_COLUMNS)
        memcpy(codes, output->codes + column, QUARTER_COLUMNS);
    else if (count > 0)
        memcpy(codes, output->codes + column, (size_t)count);
    for (size_t first = 0; first < QUARTER_COLUMNS; first += STEP_COLUMNS) {
        for (size_t i = 0; i < 8; i++) {
            ordered[first + 2 * i] = codes[first + i];
            ordered[first + 2 * i + 1] = codes[first + 8 + i];
        }
    }
    memcpy(words, ordered, sizeof ordered);
}

static void pack_bytes(uint32_t even[STEPS][4], uint32_t odd[STEPS][4], size_t lane, uint8_t *quarter) {
    for (size_t t = 0; t < 4; t++) {
        for (size_t step = 0; step < STEPS; step += 2) {
            uint32_t words[4] = {even[step][t], odd[step][t], even[step + 1][t], odd[step + 1][t]};
            memcpy(quarter + step / 2 * PLANE_BYTES + (lane + t) * 16, words, sizeof words);
        }
    }
}

static void pack_nibbles(uint32_t even[STEPS][4], uint32_t odd[STEPS][4], int extra, size_t lane, uint8_t *quarter) {
    uint32_t words[4][STEPS];
    for (int step = 0; step < STEPS; step++)
        for (int t = 0; t < 4; t++)
            words[t][step] = (even[step][t] & 0x0f0f0f0f) | (odd[step][t] << (4 - extra) & 0xf0f0f0f0);
    memcpy(quarter + lane * 16, words, sizeof words);
}

// Each step's bits sit around the middle of their bytes once its word is turned right by 2 * extra bits a step.
static void pack_extra_bits(uint32_t even[STEPS][4], uint32_t odd[STEPS][4], int extra, size_t lane, uint8_t *plane) {
    uint32_t words[8] = {0};
    for (int step = 0; step < STEPS; step++) {
        int word = step * extra / 4, turn = step * extra * 2 % 8;
        for (int t = 0; t < 4; t++) {
            uint32_t bits = (even[step][t] & 0xf0f0f0f0) | (odd[step][t] << (4 - extra) & 0x0f0f0f0f);
            words[t * extra + word] |= bits << turn | bits >> (-turn & 31);
        }
    }
    memcpy(plane + lane * 4 * (size_t)extra, words, 16 * (size_t)extra);
}

static void pack_floats(const Output pair[2], int column, size_t lane, uint8_t *quarter) {
    for (int step = 0; step < STEPS; step++) {
        uint16_t halves[4][2][2][2] = {0}; // [t][columns 0-7 or 8-15][even or odd][column]
        for (int odd = 0; odd < 2; odd++) {
            const Output *output = &pair[odd];
            int first = column + step * STEP_COLUMNS, count = MIN(STEP_COLUMNS, output->columns - first);
            for (int i = 0; i < count; i++)
                halves[i % 8 / 2][i / 8][odd][i % 2] =
                    f16_from_float(float_at(output->floats, output->format, first + i) * output->scale_factor);
        }
        memcpy(quarter + (size_t)step * PLANE_BYTES + lane * 16, halves, sizeof halves);
    }
}

static void pack_quarter(const Output pair[2], int bits, int column, size_t lane, uint8_t *quarter) {
    if (bits == 16) {
        pack_floats(pair, column, lane, quarter);
        return;
    }
    uint32_t even[STEPS][4], odd[STEPS][4];
    gather_codes(&pair[0], column, even);
    gather_codes(&pair[1], column, odd);
    if (bits == 8)
        pack_bytes(even, odd, lane, quarter);
    else
        pack_nibbles(even, odd, bits - 4, lane, quarter);
    if (bits == 5 || bits == 6) pack_extra_bits(even, odd, bits - 4, lane, quarter + PLANE_BYTES);
}

void repack_tile(const Tensor *tensor, Packing packing, const TensorRows *rows, int row_count, uint8_t *tile,
                 float output_scales[TILE_OUTPUTS]) {
    Output outputs[TILE_OUTPUTS] = {0};
    for (int row = 0; row < TILE_OUTPUTS; row++) {
        output_scales[row] = 0;
        if (row >= row_count) continue;
        outputs[row] = output_at(tensor, rows, (size_t)row);
        output_scales[row] = choose_factors(&outputs[row], &tensor->layout, row % 2 ? packing_odd_factor(packing) : 1);
    }
    int unit_columns = packing_unit_columns(packing);
    for (int unit = 0; unit < tensor->columns; unit += unit_columns) {
        for (size_t row = 0; row < TILE_OUTPUTS; row += 2) pack_header(&outputs[row], packing, unit, row / 2, tile);
        tile += packing_header_bytes(packing);
        for (int column = unit; column < unit + unit_columns; column += QUARTER_COLUMNS) {
            for (size_t row = 0; row < TILE_OUTPUTS; row += 2)
                pack_quarter(&outputs[row], packing.bits, column, row * 2, tile);
            tile += packing_quarter_bytes(packing);
        }
    }
}
