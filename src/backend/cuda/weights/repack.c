#include "backend/cuda/weights/repack.h"

#include "backend/cuda/weights/repack_codes.h"

#include <math.h>

static bool packing_holds(Packing packing, const WeightLayout *layout) {
    if (!layout->code_bits || packing.scaling == SCALING_NONE)
        return !layout->code_bits && packing.scaling == SCALING_NONE;
    bool same_codes =
        layout->codebook == packing.codebook &&
        (layout->codebook || (layout->code_bits == packing.bits && layout->code_zero == packing_zero(packing)));
    return same_codes && layout->group == packing.group && layout->has_offset == packing_has_offsets(packing) &&
           layout->block == (packing_is_nested(packing) ? RECORD_COLUMNS : packing.group) &&
           layout->subscale_bits == packing.subscale_bits &&
           (float_format_size(layout->floats) == 1) == (packing.scaling == SCALING_BYTE);
}

Packing packing_numbered(int index) {
#define ENTRY(index, ...) [index] = {__VA_ARGS__},
    static const Packing packings[PACKING_COUNT] = {PACKINGS(ENTRY)};
#undef ENTRY
    return packings[index];
}

int packing_find(const WeightLayout *layout, Packing *packing) {
    for (int index = 0; index < FIRST_WIDE_PACKING; index++) {
        *packing = packing_numbered(index);
        if (packing_holds(*packing, layout)) return index;
    }
    return -1;
}

// Codebooks with the same levels follow each other, and share the wide packing of the first.
int packing_widen(int index) {
    Codebook codebook = packing_numbered(index).codebook;
    for (int wide = PACKING_COUNT - 1; wide >= FIRST_WIDE_PACKING; wide--)
        if (packing_numbered(wide).codebook <= codebook) return wide;
    return index;
}

size_t packing_tile_bytes(Packing packing, int columns) {
    return (size_t)CEIL_DIV(columns, packing_unit_columns(packing)) * (size_t)packing_unit_bytes(packing);
}

// Floats without their signs are in the order of their bits.
static float largest_finite_half(const uint16_t *halves, FloatFormat format, int count) {
    enum { RUN = 8 }; // a fixed count lets the compiler use vectors
    int16_t infinity = format == FLOAT_F16 ? 0x7c00 : 0x7f80, largest[RUN] = {0};
    for (int first = 0; first < count; first += RUN) {
        uint16_t run[RUN] = {0};
        if (first + RUN <= count)
            memcpy(run, halves + first, sizeof run);
        else
            memcpy(run, halves + first, (size_t)(count - first) * sizeof *run);
        for (int i = 0; i < RUN; i++) {
            int16_t size = (int16_t)(run[i] & 0x7fff), finite = (int16_t)(size < infinity ? size : 0);
            largest[i] = (int16_t)MAX(largest[i], finite);
        }
    }
    for (int i = 1; i < RUN; i++) largest[0] = (int16_t)MAX(largest[0], largest[i]);
    return float_format_read(format, largest, 0);
}

static float largest_finite(const void *values, FloatFormat format, int count) {
    if (values && float_format_size(format) == 2) return largest_finite_half(values, format, count);
    float largest = 0;
    for (int i = 0; values && i < count; i++) { // a row that only pads its tile has none
        float size = fabsf(float_format_read(format, values, i));
        if (size > largest && size < INFINITY) largest = size;
    }
    return largest;
}

static bool has_negative_bytes(const uint8_t *bytes, size_t count) {
    uint8_t any = 0;
    for (size_t i = 0; i < count; i++) any |= bytes[i];
    return any >> 7;
}

static Output output_at(const Tensor *tensor, const TensorRows *rows, size_t row) {
    const WeightLayout *layout = &tensor->layout;
    size_t columns = (size_t)tensor->columns, float_size = float_format_size(layout->floats);
    Output output = {
        .format = layout->floats, .codebook = layout->codebook, .group = layout->group, .columns = (int)columns};
    if (!layout->code_bits) {
        output.floats = (const char *)rows->floats + row * columns * float_size;
        return output;
    }
    size_t blocks = columns / (size_t)layout->block, groups = columns / (size_t)layout->group;
    if (codebook_has_grid(layout->codebook)) {
        output.entries = rows->entries + row * columns / (size_t)codebook_table(layout->codebook)->entry_codes;
        output.signs = rows->signs + row * columns / 8;
    } else {
        output.codes = rows->codes + row * columns;
    }
    output.scales = (const char *)rows->scales + row * blocks * float_size;
    output.flips_signs = layout->floats == FLOAT_E4M3 && has_negative_bytes(output.scales, blocks);
    if (layout->has_offset) output.offsets = (const char *)rows->offsets + row * blocks * float_size;
    if (layout->subscale_bits) output.subscales = rows->subscales + row * groups;
    if (layout->subscale_bits && layout->has_offset) output.suboffsets = rows->suboffsets + row * groups;
    return output;
}

// What a level of 1 unpacks to before it is scaled.
static float level_unit(const WeightLayout *layout, int code_factor) {
    switch (layout->codebook) {
    case CODEBOOK_NONE: return layout->code_bits ? (float)code_factor * 0x1p-24F : 1;
    case CODEBOOK_E4M3: return 0x1p-8F;
    case CODEBOOK_E2M1: return 0x1p-14F;
    default: return 0x1p-24F / codebook_table(layout->codebook)->unit;
    }
}

// Brings the largest f16 that the kernels will form to just under 2^15. Returns the factor that undoes this.
static float choose_factors(Output *output, const WeightLayout *layout, int code_factor) {
    float code_unit = level_unit(layout, code_factor);
    float nested_offset_unit = code_unit * (1 << SUBOFFSET_SHIFT), peak;
    if (!layout->code_bits) {
        peak = largest_finite(output->floats, output->format, output->columns);
    } else {
        int blocks = output->columns / layout->block;
        peak = largest_finite(output->scales, output->format, blocks);
        if (output->subscales) peak *= layout->subscale_bits < 8 ? 64 : 128;
        if (output->offsets)
            peak = fmaxf(peak, largest_finite(output->offsets, output->format, blocks) * nested_offset_unit);
    }
    int exponent = 0;
    (void)frexpf(peak, &exponent);
    output->scale_factor = ldexpf(1, 15 - MAX(exponent, -64));
    output->offset_factor = output->scale_factor * (output->suboffsets ? nested_offset_unit : code_unit);
    return 1 / (output->scale_factor * code_unit);
}

static inline uint32_t stored_scale(const Output *output, int block) {
    return f16_from_float(float_format_read(output->format, output->scales, block) * output->scale_factor);
}

static inline uint32_t stored_offset(const Output *output, int block) {
    return f16_from_float(float_format_read(output->format, output->offsets, block) * output->offset_factor);
}

static void six_bit_affine_fields(const Output *output, int first, uint32_t halves[6]) {
    const uint8_t *subscales = (const uint8_t *)output->subscales + first, *suboffsets = output->suboffsets + first;
    for (int i = 0; i < 6; i++) halves[i] = (uint32_t)subscales[i] << 4 | (uint32_t)suboffsets[i] << 10;
    for (size_t i = 0; i < 2; i++) {
        halves[3 * i] |= subscales[6 + i] & 15U;
        halves[3 * i + 1] |= suboffsets[6 + i] & 15U;
        halves[3 * i + 2] |= (uint32_t)(subscales[6 + i] >> 4 | suboffsets[6 + i] >> 4 << 2);
    }
}

// The stream of `count` groups' subscales from `first` on, with their suboffsets or their signs if they have such.
static void stream_fields(const Output *output, Packing packing, int first, int count, uint32_t *halves) {
    int bits = packing.subscale_bits, width = output->suboffsets ? 2 * bits : bits, filled = 0;
    int halved = output->group > packing.group;
    uint32_t pending = 0;
    for (int group = first; group < first + count; group++) {
        int subscale = (int)output->subscales[group >> halved];
        int field = output->suboffsets ? subscale | output->suboffsets[group] << bits
                    : output->entries  ? subscale / 2
                                       : subscale + (1 << (bits - 1));
        pending |= (uint32_t)field << filled;
        filled += width;
        if (filled < 16) continue;
        *halves++ = pending & 0xffff;
        pending >>= 16;
        filled -= 16;
    }
    for (int i = 0; packing_has_grid(packing) && !packing.sign_planes && i < count; i++)
        pending |= (output->signs[(first + i) * packing.group / 8] & 1U) << filled++;
    if (filled) *halves = pending;
}

// One output's halves of the `words` header words of the unit that starts with group `first`, and has `count`.
FOLDED void header_halves(const Output *output, Packing packing, int first, int count, int words, uint32_t *halves) {
    switch (packing.scaling) {
    case SCALING_NONE: break;
    case SCALING_HALF:
        for (int i = 0; i < count; i++) halves[i] = stored_scale(output, first + i);
        break;
    case SCALING_BYTE:
        for (int i = 0; i < count; i++) halves[i / 2] |= (stored_scale(output, first + i) >> 7 & 0xff) << i % 2 * 8;
        break;
    case SCALING_AFFINE:
        for (int i = 0; i < 2 * count; i += 2) {
            halves[i] = stored_scale(output, first + i / 2);
            halves[i + 1] = stored_offset(output, first + i / 2);
        }
        break;
    case SCALING_NESTED:
        stream_fields(output, packing, first, count, halves);
        halves[words - 1] = stored_scale(output, first / count);
        break;
    case SCALING_NESTED_AFFINE:
        if (packing.subscale_bits == 6)
            six_bit_affine_fields(output, first, halves);
        else
            stream_fields(output, packing, first, count, halves);
        halves[words - 2] = stored_scale(output, first / count);
        halves[words - 1] = stored_offset(output, first / count);
        break;
    }
}

// A header of `count` words.
static void pack_header(const Output pair[2], Packing packing, int first_group, int groups, int count,
                        size_t pair_index, uint8_t *header) {
    uint32_t words[HEADER_WORDS_MAX] = {0}, odd[HEADER_WORDS_MAX] = {0};
    if (pair[0].columns) header_halves(&pair[0], packing, first_group, groups, count, words);
    if (pair[1].columns) header_halves(&pair[1], packing, first_group, groups, count, odd);
    size_t together = (size_t)(count & ~1);
    for (size_t i = 0; i < (size_t)count; i++) {
        uint32_t word = words[i] | odd[i] << 16;
        memcpy(header + 4 * (i < together ? pair_index * together + i : 8 * together + pair_index), &word, sizeof word);
    }
}

void repack_tile(const Tensor *tensor, Packing packing, const TensorRows *rows, int row_count, uint8_t *tile,
                 float output_scales[TILE_OUTPUTS]) {
    Output outputs[TILE_OUTPUTS] = {0};
    for (int row = 0; row < TILE_OUTPUTS; row++) {
        output_scales[row] = 0;
        if (row >= row_count) continue;
        outputs[row] = output_at(tensor, rows, (size_t)row);
        output_scales[row] = choose_factors(&outputs[row], &tensor->layout, row % 2 ? packing_odd_factor(packing) : 1);
        outputs[row].scale_factor /= (float)packing_level_factor(packing);
        if (rows->factors) output_scales[row] *= rows->factors[row];
    }
    int unit_columns = packing_unit_columns(packing), unit_bytes = packing_unit_bytes(packing);
    int words = packing_header_words(packing), columns = (int)tensor->columns;
    for (int column = 0; column < columns; column += unit_columns, tile += unit_bytes) {
        int first_group = column / packing.group, groups = MIN(unit_columns, columns - column) / packing.group;
        for (size_t pair = 0; pair < TILE_OUTPUTS / 2; pair++)
            pack_header(&outputs[2 * pair], packing, first_group, groups, words, pair, tile);
        repack_codes(outputs, packing, column, tile);
    }
}
