#include "image/png_screenshot.h"

#include "base/os/parallel.h"

#include <libdeflate.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { ROWS_AT_ONCE = 16 }; // that a band does before it tells the next

typedef enum { FILTER_NONE, FILTER_LEFT, FILTER_UP, FILTER_AVERAGE, FILTER_PAETH } RowFilter;

// A pixel's channels are the first lanes.
typedef int16_t Lanes __attribute__((vector_size(16)));
typedef uint8_t LaneBytes __attribute__((vector_size(8)));

static inline Lanes load(const uint8_t *pixel, size_t channels) {
    uint32_t word = 0;
    if (channels == RGBA)
        memcpy(&word, pixel, sizeof word);
    else
        word = pixel[0] | pixel[1] << 8 | pixel[2] << 16;
    return __builtin_convertvector((LaneBytes)(uint64_t)word, Lanes);
}

static inline Lanes magnitude(Lanes value) {
    Lanes sign = value >> 15;
    return (value ^ sign) - sign;
}

static inline Lanes choose(Lanes mask, Lanes if_set, Lanes if_clear) {
    return (mask & if_set) | (~mask & if_clear);
}

// The neighbour that is nearest to left + up - corner, and among equals the first of them.
static inline Lanes paeth(Lanes left, Lanes up, Lanes corner) {
    Lanes from_left = magnitude(up - corner), from_up = magnitude(left - corner);
    Lanes from_corner = magnitude(left + up - corner - corner);
    return choose((from_left > from_up) | (from_left > from_corner), choose(from_up > from_corner, corner, up), left);
}

// Of the bytes from `begin` to `end` of a row.
typedef struct {
    uint8_t *row;
    const uint8_t *above;
    size_t begin, end;
} Stretch;

__attribute__((always_inline)) static inline void add_predictions(Stretch part, size_t channels, RowFilter filter) {
    Lanes left = part.begin ? load(part.row + part.begin - channels, channels) : (Lanes){0};
    Lanes corner = part.begin ? load(part.above + part.begin - channels, channels) : (Lanes){0};
    for (size_t at = part.begin; at < part.end; at += channels) {
        Lanes up = load(part.above + at, channels);
        Lanes predicted = filter == FILTER_LEFT      ? left
                          : filter == FILTER_AVERAGE ? (left + up) >> 1
                                                     : paeth(left, up, corner);
        left = (load(part.row + at, channels) + predicted) & UINT8_MAX;
        corner = up;
        LaneBytes bytes = __builtin_convertvector(left, LaneBytes);
        memcpy(part.row + at, &bytes, channels);
    }
}

// Each call below has constants for its last two arguments, and so gets a loop of its own.
__attribute__((always_inline)) static inline void unfilter(Stretch part, size_t channels) {
    switch (part.row[-1]) {
    case FILTER_LEFT: add_predictions(part, channels, FILTER_LEFT); break;
    case FILTER_UP:
        for (size_t at = part.begin; at < part.end; at++) part.row[at] += part.above[at];
        break;
    case FILTER_AVERAGE: add_predictions(part, channels, FILTER_AVERAGE); break;
    case FILTER_PAETH: add_predictions(part, channels, FILTER_PAETH); break;
    default: break;
    }
}

// A pixel needs those to its left and above it. So each band is a run of columns, and follows the band to its left down
// the image. Bands are taken in order, so the one that is waited for is always being worked on.
typedef struct {
    uint8_t *rows; // each begins with the byte that names its filter, and a row of zeros stands above the first
    size_t stride, channels, band_count;
    const Raster *raster;
    atomic_int rows_done[BANDS_MAX];
} Wavefront;

static bool unfilter_band(void *context, size_t band, Error *error) {
    (void)error;
    Wavefront *self = context;
    size_t width = (size_t)self->raster->width, channels = self->channels;
    size_t left = width * band / self->band_count, right = width * (band + 1) / self->band_count;
    for (int top = 0, end; top < self->raster->height; top = end) {
        end = MIN(top + ROWS_AT_ONCE, self->raster->height);
        while (band && self->rows_done[band - 1] < end) sched_yield();
        for (int y = top; y < end; y++) {
            uint8_t *row = self->rows + self->stride * (size_t)(y + 1) + 1, *pixels = raster_row(self->raster, y);
            Stretch part = {row, row - self->stride, left * channels, right * channels};
            if (channels == RGB) {
                unfilter(part, RGB);
                memcpy(pixels + part.begin, row + part.begin, part.end - part.begin);
            } else {
                unfilter(part, RGBA);
                pixels_on_white(pixels + left * RGB, row + part.begin, (int)(right - left));
            }
        }
        self->rows_done[band] = end;
    }
    return true;
}

size_t screenshot_inflated_bytes(size_t width, size_t height, int channels) {
    return pixel_block_bytes((width * (size_t)channels + 1) * (height + 1));
}

bool screenshot_decode(Str stream, int channels, Raster *raster) {
    size_t height = (size_t)raster->height, stride = (size_t)raster->width * (size_t)channels + 1;
    uint8_t *rows = pixel_block_create(stride * (height + 1));
    struct libdeflate_decompressor *inflater = libdeflate_alloc_decompressor();
    bool ok = rows && inflater &&
              libdeflate_zlib_decompress(inflater, stream.data, stream.size, rows + stride, stride * height, NULL) ==
                  LIBDEFLATE_SUCCESS;
    for (size_t y = 1; ok && y <= height; y++) ok = rows[y * stride] <= FILTER_PAETH;
    if (ok) {
        memset(rows, 0, stride);
        Wavefront wavefront = {rows, stride, (size_t)channels, band_count(raster->width, raster->height),
                               .raster = raster};
        parallel_for(wavefront.band_count, unfilter_band, &wavefront, &(Error){0});
    }
    libdeflate_free_decompressor(inflater);
    free(rows);
    return ok;
}
