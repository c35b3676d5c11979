// The pixels of the one kind of PNG that screenshots are: 8-bit RGB or RGBA, not interlaced. libpng inflates these with
// zlib and undoes their filters a byte at a time, which takes three times as long.
#pragma once

#include "base/str.h"
#include "image/raster.h"

size_t screenshot_inflated_bytes(size_t width, size_t height, int channels);

// `stream` is the content of all IDAT chunks. False for one that is at all unusual: libpng is to judge those.
bool screenshot_decode(Str stream, int channels, Raster *raster);
