// Antialiased resizing with the very bits of Pillow's Image.resize, which the vision towers were trained with.
#pragma once

#include "image/raster.h"

typedef enum { RESIZE_BICUBIC, RESIZE_LANCZOS } ResizeFilter;

// Replaces the raster by one of the new size. After a failure it is still to be freed.
bool raster_resize(Raster *raster, int width, int height, ResizeFilter filter, Error *error);

// The same, into pixels of the caller's, which need no slack. It leaves the raster of no use but to be freed.
bool raster_resize_into(Raster *raster, const Raster *result, ResizeFilter filter, Error *error);

// The most memory that this holds at once, with the raster itself.
size_t resize_peak_bytes(int from_width, int from_height, int width, int height);
