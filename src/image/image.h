// Image files: PNG, JPEG, WebP and GIF. A file's own bytes tell its format. Of an animation, the first frame is read.
// Colour profiles are ignored, as they were when the models were trained.
#pragma once

#include "base/str.h"
#include "image/raster.h"

enum {
    IMAGE_PIXELS_MAX = 128 * 1000 * 1000,
    IMAGE_SIDE_MAX = 65535,
};

typedef struct {
    int width, height; // once it is upright
    int orientation;   // as EXIF numbers them
    size_t peak_bytes; // the most memory that image_decode holds at once, with its result
} ImageFacts;

// Reads the header and follows the file's structure to its end, but decodes no pixel. So it refuses quickly what is
// false, cut short or past the limits.
bool image_inspect(Str file, ImageFacts *facts, Error *error);

// The image as it is meant to be seen: upright, and on white. The raster is to be freed after a failure too.
bool image_decode(Str file, Raster *raster, Error *error);

const char *image_media_type(Str file); // by its first bytes; NULL if it is of none of these formats
