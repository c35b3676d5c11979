// Pixels in memory: 8-bit RGB, row after row, with nothing between the rows.
#pragma once

#include "base/common.h"
#include "base/error.h"

enum {
    RGB = 3,
    RGBA = 4,
    RASTER_SLACK = 64, // bytes after the last pixel, which loops over whole vectors may read and write
};

// `{0}` is empty. No allowance counts its pixels: the caller sets the memory aside beforehand.
typedef struct {
    int width, height;
    uint8_t *pixels;
} Raster;

static inline size_t raster_bytes(int width, int height) {
    return (size_t)width * (size_t)height * RGB + RASTER_SLACK;
}

static inline uint8_t *raster_row(const Raster *raster, int y) {
    return raster->pixels + (size_t)y * (size_t)raster->width * RGB;
}

bool raster_create(Raster *raster, int width, int height, Error *error); // black
void raster_free(Raster *raster);                                        // leaves it empty
void raster_whiten(Raster *raster);

// Lays pixels over white. Dropping alpha instead would make black text on a transparent background vanish.
void pixels_on_white(uint8_t *restrict rgb, const uint8_t *restrict rgba, int count);

// EXIF's orientations are 1 for upright to 8, and from 5 on the stored rows are columns.
static inline bool orientation_transposes(int orientation) {
    return orientation >= 5;
}

bool raster_turn_upright(Raster *raster, int orientation, Error *error);
