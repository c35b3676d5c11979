// The filter is separable. Each axis is one pass in fixed point, whose result is rounded to 8 bits, so the order of the
// passes is part of the arithmetic. Both passes weigh whole lines of bytes, which vectorizes: the pass along the rows
// first transposes a strip of them, so that each of the strip's columns is one line.
#include "image/resize.h"

#include "base/os/parallel.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum {
    WEIGHT_BITS = 22, // leaves a sum of bytes room for the filters' overshoot in 32 bits
    HALF = 1 << (WEIGHT_BITS - 1),
    LINE = RASTER_SLACK,
    STRIP_ROWS = LINE / RGB,
    SUPPORT_MAX = 3,
};

static double bicubic(double x) {
    const double a = -0.5;
    x = fabs(x);
    if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

static double sinc(double x) {
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double lanczos(double x) {
    return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
}

// What makes one pixel of the result: the weights of `count` pixels from `first` on.
typedef struct {
    int first, count;
    int32_t *weights;
} Taps;

static size_t taps_max(int from, int to) {
    return 2 * (size_t)CEIL_DIV(SUPPORT_MAX * (int64_t)MAX(from, to), to) + 1;
}

static size_t taps_bytes(int from, int to) {
    return (size_t)to * (sizeof(Taps) + taps_max(from, to) * sizeof(int32_t));
}

// One allocation of `to` items and their weights. A filter is stretched by the factor by which it shrinks.
static Taps *make_taps(int from, int to, ResizeFilter filter) {
    Taps *all = calloc(1, taps_bytes(from, to));
    if (!all) return NULL;
    double (*shape)(double) = filter == RESIZE_BICUBIC ? bicubic : lanczos;
    double scale = (double)from / to, stretch = fmax(scale, 1), step = 1 / stretch;
    double support = (filter == RESIZE_BICUBIC ? 2 : 3) * stretch;
    for (int i = 0; i < to; i++) {
        double center = (i + 0.5) * scale, sum = 0;
        int first = MAX((int)(center - support + 0.5), 0), end = MIN((int)(center + support + 0.5), from);
        all[i] = (Taps){first, end - first, (int32_t *)(all + to) + (size_t)i * taps_max(from, to)};
        for (int x = first; x < end; x++) sum += shape((x - center + 0.5) * step);
        for (int x = first; x < end; x++) {
            double weight = shape((x - center + 0.5) * step) / sum * (1 << WEIGHT_BITS);
            all[i].weights[x - first] = (int32_t)(weight < 0 ? weight - 0.5 : weight + 0.5);
        }
    }
    return all;
}

// Makes LINE bytes from those at `line` and at the same place in the next lines, which are `stride` apart.
typedef void WeighLine(uint8_t *to, const uint8_t *line, size_t stride, const Taps *taps);

static void weigh_line(uint8_t *restrict to, const uint8_t *restrict line, size_t stride, const Taps *taps) {
    int32_t sums[LINE];
    for (int i = 0; i < LINE; i++) sums[i] = HALF;
    for (int tap = 0; tap < taps->count; tap++, line += stride)
        for (int i = 0; i < LINE; i++) sums[i] += line[i] * taps->weights[tap];
    for (int i = 0; i < LINE; i++) to[i] = (uint8_t)MIN(MAX(sums[i] >> WEIGHT_BITS, 0), UINT8_MAX);
}

#ifdef __x86_64__
// The x86-64 baseline has no multiplication of 32-bit lanes.
__attribute__((target("avx2"))) static void weigh_line_avx2(uint8_t *to, const uint8_t *line, size_t stride,
                                                            const Taps *taps) {
    enum { LANES = 8, VECTORS = LINE / LANES };
    __m256i sums[VECTORS];
    for (int i = 0; i < VECTORS; i++) sums[i] = _mm256_set1_epi32(HALF);
    for (int tap = 0; tap < taps->count; tap++, line += stride) {
        __m256i weight = _mm256_set1_epi32(taps->weights[tap]);
        for (int i = 0; i < VECTORS; i++) {
            __m256i values = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(line + i * LANES)));
            sums[i] = _mm256_add_epi32(sums[i], _mm256_mullo_epi32(values, weight));
        }
    }
    for (int i = 0; i < VECTORS; i++) sums[i] = _mm256_srai_epi32(sums[i], WEIGHT_BITS);
    // Packing clamps, and works on each half of a vector alone, so the groups of four bytes are then put in order.
    for (int i = 0; i < VECTORS; i += 4) {
        __m256i bytes =
            _mm256_packus_epi16(_mm256_packs_epi32(sums[i], sums[i + 1]), _mm256_packs_epi32(sums[i + 2], sums[i + 3]));
        _mm256_storeu_si256((__m256i *)(to + i * LANES),
                            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
}
#endif

// Makes `count` lines of `size` bytes, each from its taps of the lines of `from`.
static void weigh(uint8_t *to, const uint8_t *from, size_t size, const Taps *taps, size_t count) {
    WeighLine *kernel = weigh_line;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) kernel = weigh_line_avx2;
#endif
    for (; count > 0; count--, taps++, to += size) {
        const uint8_t *first = from + (size_t)taps->first * size;
        size_t at = 0;
        for (; at + LINE <= size; at += LINE) kernel(to + at, first + at, size, taps);
        if (at == size) continue;
        uint8_t rest[LINE];
        kernel(rest, first + at, size, taps);
        memcpy(to + at, rest, size - at);
    }
}

// One pass. Each of its bands makes a run of the result's rows.
typedef struct {
    const Raster *from, *to;
    const Taps *taps;
    size_t band_count;
} Pass;

static int band_top(const Pass *pass, size_t band) {
    return (int)((size_t)pass->to->height * band / pass->band_count);
}

static bool weigh_columns(void *context, size_t band, Error *error) {
    (void)error;
    const Pass *pass = context;
    int top = band_top(pass, band);
    weigh(raster_row(pass->to, top), pass->from->pixels, (size_t)pass->to->width * RGB, pass->taps + top,
          (size_t)(band_top(pass, band + 1) - top));
    return true;
}

// Pixels are moved as four bytes, in such an order that the next one overwrites the fourth. A row's last is moved
// alone.
static bool weigh_rows(void *context, size_t band, Error *error) {
    const Pass *pass = context;
    const size_t from_width = (size_t)pass->from->width, to_width = (size_t)pass->to->width;
    uint8_t *columns = calloc(from_width + to_width, LINE);
    if (!columns) return FAIL_NO_MEMORY(error);
    uint8_t *weighed = columns + from_width * LINE;
    for (int top = band_top(pass, band), end = band_top(pass, band + 1); top < end; top += STRIP_ROWS) {
        size_t rows = (size_t)MIN(STRIP_ROWS, end - top);
        const uint8_t *source = raster_row(pass->from, top);
        for (size_t x = 0; x < from_width; x++)
            for (size_t y = 0; y < rows; y++)
                memcpy(columns + x * LINE + y * RGB, source + (y * from_width + x) * RGB, 4);
        weigh(weighed, columns, LINE, pass->taps, to_width);
        for (size_t y = 0; y < rows; y++) {
            uint8_t *target = raster_row(pass->to, top + (int)y);
            size_t x = 0;
            for (; x + 1 < to_width; x++) memcpy(target + x * RGB, weighed + x * LINE + y * RGB, 4);
            memcpy(target + x * RGB, weighed + x * LINE + y * RGB, RGB);
        }
    }
    free(columns);
    return true;
}

// At most one side differs.
static bool resize_side(const Raster *from, const Raster *to, ResizeFilter filter, Error *error) {
    bool is_width = to->width != from->width;
    Taps *taps = is_width ? make_taps(from->width, to->width, filter) : make_taps(from->height, to->height, filter);
    if (!taps) return FAIL_NO_MEMORY(error);
    Pass pass = {from, to, taps, band_count(MAX(from->width, to->width), MAX(from->height, to->height))};
    bool ok = parallel_for(pass.band_count, is_width ? weigh_rows : weigh_columns, &pass, error);
    free(taps);
    return ok;
}

// Pillow changes the width first, unless the height shrinks by over twice as much. Before version 13 it always did.
static Raster size_between(int from_width, int from_height, int width, int height) {
    bool is_height_first = height < from_height && from_height - height > 2 * (from_width - width);
    return is_height_first ? (Raster){from_width, height, NULL} : (Raster){width, from_height, NULL};
}

static bool replace_by_side(Raster *raster, int width, int height, ResizeFilter filter, Error *error) {
    if (width == raster->width && height == raster->height) return true;
    Raster resized;
    bool ok = raster_create(&resized, width, height, error) && resize_side(raster, &resized, filter, error);
    raster_free(raster);
    *raster = resized;
    return ok;
}

bool raster_resize(Raster *raster, int width, int height, ResizeFilter filter, Error *error) {
    Raster between = size_between(raster->width, raster->height, width, height);
    return replace_by_side(raster, between.width, between.height, filter, error) &&
           replace_by_side(raster, width, height, filter, error);
}

bool raster_resize_into(Raster *raster, const Raster *result, ResizeFilter filter, Error *error) {
    Raster between = size_between(raster->width, raster->height, result->width, result->height);
    bool has_two_passes = raster->width != result->width && raster->height != result->height;
    return (!has_two_passes || replace_by_side(raster, between.width, between.height, filter, error)) &&
           resize_side(raster, result, filter, error);
}

size_t resize_peak_bytes(int from_width, int from_height, int width, int height) {
    Raster between = size_between(from_width, from_height, width, height);
    return MAX(raster_bytes(from_width, from_height), raster_bytes(width, height)) +
           raster_bytes(between.width, between.height) +
           (size_t)(from_width + width) * LINE * band_count(MAX(from_width, width), MAX(from_height, height)) +
           MAX(taps_bytes(from_width, width), taps_bytes(from_height, height));
}
