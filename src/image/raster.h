// Pixels in memory: 8-bit RGB, row after row, with nothing between the rows.
#pragma once

#include "base/common.h"
#include "base/error.h"

enum {
    RGB = 3,
    RGBA = 4,
    BANDS_MAX = 6,
    RASTER_SLACK = 64, // bytes after the last pixel, which loops over whole vectors may read
};

// `{0}` is empty. No allowance counts its pixels: the caller sets the memory aside beforehand.
typedef struct {
    int width, height;
    uint8_t *pixels;
} Raster;

// Memory for pixels, which is not cleared. Faults on small pages would take as long as decoding does, so a large block
// is made of whole huge pages.
size_t pixel_block_bytes(size_t size);    // that one of this size takes
uint8_t *pixel_block_create(size_t size); // for free()

static inline size_t raster_bytes(int width, int height) {
    return pixel_block_bytes((size_t)width * (size_t)height * RGB + RASTER_SLACK);
}

// Into how many parts the work on so many pixels is divided, each for a thread. A few give most of the gain.
static inline size_t band_count(int width, int height) {
    enum { BAND_PIXELS = 256 << 10 };
    return 1 + MIN((size_t)width * (size_t)height / BAND_PIXELS, BANDS_MAX - 1);
}

static inline uint8_t *raster_row(const Raster *raster, int y) {
    return raster->pixels + (size_t)y * (size_t)raster->width * RGB;
}

bool raster_create(Raster *raster, int width, int height, Error *error); // of any colours
void raster_free(Raster *raster);                                        // leaves it empty
void raster_whiten(Raster *raster);

// Lays pixels over white. Dropping alpha instead would make black text on a transparent background vanish.
void pixels_on_white(uint8_t *restrict rgb, const uint8_t *restrict rgba, int count);

// EXIF's orientations are 1 for upright to 8, and from 5 on the stored rows are columns.
static inline bool orientation_transposes(int orientation) {
    return orientation >= 5;
}

bool raster_turn_upright(Raster *raster, int orientation, Error *error);
