#include "image/png_screenshot.h"

#include "base/os/pages.h"

#include <libdeflate.h>
#include <stdlib.h>

typedef enum { FILTER_NONE, FILTER_LEFT, FILTER_UP, FILTER_AVERAGE, FILTER_PAETH } RowFilter;

// A pixel's channels are the first lanes. The others hold the bytes that follow it, and are never stored.
typedef int16_t Lanes __attribute__((vector_size(16)));
typedef uint8_t LaneBytes __attribute__((vector_size(8)));

static inline Lanes load(const uint8_t *pixel) {
    LaneBytes bytes;
    memcpy(&bytes, pixel, sizeof bytes);
    return __builtin_convertvector(bytes, Lanes);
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

__attribute__((always_inline)) static inline void add_predictions(uint8_t *row, const uint8_t *above, size_t size,
                                                                  size_t channels, RowFilter filter) {
    Lanes left = {0}, corner = {0};
    for (size_t at = 0; at < size; at += channels) {
        Lanes up = load(above + at);
        Lanes predicted = filter == FILTER_LEFT      ? left
                          : filter == FILTER_AVERAGE ? (left + up) >> 1
                                                     : paeth(left, up, corner);
        left = (load(row + at) + predicted) & UINT8_MAX;
        corner = up;
        LaneBytes bytes = __builtin_convertvector(left, LaneBytes);
        memcpy(row + at, &bytes, channels);
    }
}

// Each call below has constants for its last two arguments, and so gets a loop of its own.
__attribute__((always_inline)) static inline bool unfilter(uint8_t *row, const uint8_t *above, size_t size,
                                                           size_t channels) {
    switch (row[-1]) {
    case FILTER_NONE: return true;
    case FILTER_LEFT: add_predictions(row, above, size, channels, FILTER_LEFT); return true;
    case FILTER_UP:
        for (size_t at = 0; at < size; at++) row[at] += above[at];
        return true;
    case FILTER_AVERAGE: add_predictions(row, above, size, channels, FILTER_AVERAGE); return true;
    case FILTER_PAETH: add_predictions(row, above, size, channels, FILTER_PAETH); return true;
    default: return false;
    }
}

// A row begins with the byte that names its filter. A row of zeros stands above the first.
size_t screenshot_inflated_bytes(size_t width, size_t height, int channels) {
    return (width * (size_t)channels + 1) * (height + 1) + sizeof(LaneBytes);
}

bool screenshot_decode(Str stream, int channels, Raster *raster) {
    size_t size = (size_t)raster->width * (size_t)channels, stride = size + 1;
    size_t bytes = screenshot_inflated_bytes((size_t)raster->width, (size_t)raster->height, channels);
    uint8_t *rows = calloc(1, bytes);
    if (rows) pages_prefer_huge(rows, bytes);
    struct libdeflate_decompressor *inflater = libdeflate_alloc_decompressor();
    bool ok = rows && inflater &&
              libdeflate_zlib_decompress(inflater, stream.data, stream.size, rows + stride,
                                         stride * (size_t)raster->height, NULL) == LIBDEFLATE_SUCCESS;
    for (int y = 0; ok && y < raster->height; y++) {
        uint8_t *row = rows + stride * (size_t)(y + 1) + 1;
        if (channels == RGB) {
            ok = unfilter(row, row - stride, size, RGB);
            memcpy(raster_row(raster, y), row, size);
        } else {
            ok = unfilter(row, row - stride, size, RGBA);
            pixels_on_white(raster_row(raster, y), row, raster->width);
        }
    }
    libdeflate_free_decompressor(inflater);
    free(rows);
    return ok;
}
