#include "image/raster.h"

#include "base/os/pages.h"

#include <stdlib.h>
#include <string.h>

enum { TURNED_ROWS = 32 }; // are made side by side, so that a turn by a quarter reads whole cache lines

size_t pixel_block_bytes(size_t size) {
    return size < HUGE_PAGE_BYTES / 2 ? size : ROUND_UP(size, HUGE_PAGE_BYTES);
}

uint8_t *pixel_block_create(size_t size) {
    size = pixel_block_bytes(size);
    uint8_t *block = size < HUGE_PAGE_BYTES ? malloc(size) : aligned_alloc(HUGE_PAGE_BYTES, size);
    if (block) pages_prefer_huge(block, size);
    return block;
}

bool raster_create(Raster *raster, int width, int height, Error *error) {
    *raster = (Raster){width, height, pixel_block_create(raster_bytes(width, height))};
    return raster->pixels || FAIL_NO_MEMORY(error);
}

void raster_free(Raster *raster) {
    free(raster->pixels);
    *raster = (Raster){0};
}

void raster_whiten(Raster *raster) {
    memset(raster->pixels, UINT8_MAX, raster_bytes(raster->width, raster->height));
}

void pixels_on_white(uint8_t *restrict rgb, const uint8_t *restrict rgba, int count) {
    for (; count > 0; count--, rgb += RGB, rgba += RGBA) {
        unsigned alpha = rgba[RGB];
        if (alpha == UINT8_MAX)
            memcpy(rgb, rgba, RGB);
        else
            for (int i = 0; i < RGB; i++) rgb[i] = (uint8_t)((rgba[i] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}

bool raster_turn_upright(Raster *raster, int orientation, Error *error) {
    if (orientation <= 1) return true;
    bool transposes = orientation_transposes(orientation);
    bool mirrors_x = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
    bool mirrors_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    Raster upright;
    if (!raster_create(&upright, transposes ? raster->height : raster->width,
                       transposes ? raster->width : raster->height, error))
        return false;

    // The stored pixel that belongs at the top left, and the steps from it along the stored axes and the upright ones.
    const uint8_t *corner =
        raster_row(raster, mirrors_y ? raster->height - 1 : 0) + (mirrors_x ? raster->width - 1 : 0) * RGB;
    ptrdiff_t along_row = mirrors_x ? -RGB : RGB, along_column = (ptrdiff_t)raster->width * (mirrors_y ? -RGB : RGB);
    ptrdiff_t right = transposes ? along_column : along_row, down = transposes ? along_row : along_column;
    for (int top = 0; top < upright.height; top += TURNED_ROWS)
        for (int x = 0; x < upright.width; x++)
            for (int y = top; y < MIN(top + TURNED_ROWS, upright.height); y++)
                memcpy(raster_row(&upright, y) + x * RGB, corner + x * right + y * down, RGB);
    raster_free(raster);
    *raster = upright;
    return true;
}
