// What each format's reader does for image.c.
#pragma once

#include "image/image.h"

// The image as it is stored, before any turn.
typedef struct {
    uint32_t width, height;
    Str exif;
    size_t decoder_bytes; // what decoding holds beside the raster, where that grows with the area or with the file
} ImageHeader;

typedef struct {
    const char *name, *media_type;
    Str magic; // that a file begins with; '?' stands for any byte
    bool (*inspect)(Str file, ImageHeader *header, Error *error);
    bool (*decode)(Str file, Raster *raster, Error *error); // a file that passed, into a raster of the header's size
} ImageCodec;

extern const ImageCodec PNG_CODEC, JPEG_CODEC, WEBP_CODEC, GIF_CODEC;

#define MAGIC(literal) {literal, sizeof(literal) - 1}
#define FAIL_CUT_SHORT(error) FAIL(error, STATUS_INVALID, "it is cut short")

// An unsigned number of up to four bytes, which must lie inside the file.
static inline uint32_t number_at(Str file, size_t offset, int size, bool is_big_endian) {
    uint32_t number = 0;
    for (int i = 0; i < size; i++)
        number = number << 8 | (uint8_t)file.data[offset + (size_t)(is_big_endian ? i : size - 1 - i)];
    return number;
}

static inline uint32_t byte_at(Str file, size_t offset) {
    return (uint8_t)file.data[offset];
}
