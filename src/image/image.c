#include "image/codec.h"

enum {
    // The decoders' tables, and their buffers of some rows.
    DECODER_BYTES = 256 << 10,
    DECODER_BYTES_PER_COLUMN = 256,
    EXIF_ORIENTATION = 0x112,
    EXIF_ENTRY_BYTES = 12,
};

static const ImageCodec *const CODECS[] = {&PNG_CODEC, &JPEG_CODEC, &WEBP_CODEC, &GIF_CODEC};

static const ImageCodec *codec_of(Str file) {
    for (size_t i = 0; i < COUNT_OF(CODECS); i++) {
        Str magic = CODECS[i]->magic;
        size_t same = 0;
        while (same < MIN(magic.size, file.size) && (magic.data[same] == '?' || magic.data[same] == file.data[same]))
            same++;
        if (same == magic.size) return CODECS[i];
    }
    return NULL;
}

const char *image_media_type(Str file) {
    const ImageCodec *codec = codec_of(file);
    return codec ? codec->media_type : NULL;
}

// EXIF data is a TIFF file, whose first directory has the orientation. Viewers take a damaged one as upright.
static int read_orientation(Str exif) {
    const Str prefix = STR("Exif\0\0");
    if (str_starts_with(exif, prefix)) exif = str_slice(exif, prefix.size, exif.size);
    bool is_big = str_starts_with(exif, STR("MM"));
    if (exif.size < 8 || !(is_big || str_starts_with(exif, STR("II")))) return 1;
    size_t at = number_at(exif, 4, 4, is_big);
    size_t count = at + 2 <= exif.size ? number_at(exif, at, 2, is_big) : 0;
    for (at += 2; count && at + EXIF_ENTRY_BYTES <= exif.size; count--, at += EXIF_ENTRY_BYTES) {
        if (number_at(exif, at, 2, is_big) != EXIF_ORIENTATION) continue;
        enum { TYPE_LONG = 4 }; // the standard asks for a short, but some programs write this
        uint32_t value = number_at(exif, at + 8, number_at(exif, at + 2, 2, is_big) == TYPE_LONG ? 4 : 2, is_big);
        return value >= 1 && value <= 8 ? (int)value : 1;
    }
    return 1;
}

static bool blame(const ImageCodec *codec, Error *error) {
    if (error->status != STATUS_NO_MEMORY) error_prefix(error, "the %s image cannot be read", codec->name);
    return false;
}

bool image_inspect(Str file, ImageFacts *facts, Error *error) {
    const ImageCodec *codec = codec_of(file);
    if (!codec) return FAIL(error, STATUS_UNSUPPORTED, "the data is no PNG, JPEG, WebP or GIF image");
    ImageHeader header = {0};
    if (!codec->inspect(file, &header, error)) return blame(codec, error);
    if (!header.width || !header.height) return FAIL(error, STATUS_INVALID, "the %s image has no pixels", codec->name);
    if (MAX(header.width, header.height) > IMAGE_SIDE_MAX || (uint64_t)header.width * header.height > IMAGE_PIXELS_MAX)
        return FAIL(error, STATUS_TOO_LARGE,
                    "the image has %ux%u pixels, but one may have at most %d million, and %d on a side", header.width,
                    header.height, IMAGE_PIXELS_MAX / 1000000, IMAGE_SIDE_MAX);
    int width = (int)header.width, height = (int)header.height, orientation = read_orientation(header.exif);
    size_t raster = raster_bytes(width, height);
    size_t decoder = header.decoder_bytes + DECODER_BYTES + (size_t)width * DECODER_BYTES_PER_COLUMN;
    bool transposes = orientation_transposes(orientation);
    *facts = (ImageFacts){.width = transposes ? height : width,
                          .height = transposes ? width : height,
                          .orientation = orientation,
                          .peak_bytes = raster + MAX(decoder, orientation > 1 ? raster : 0)};
    return true;
}

bool image_decode(Str file, Raster *raster, Error *error) {
    *raster = (Raster){0};
    ImageFacts facts;
    if (!image_inspect(file, &facts, error)) return false;
    const ImageCodec *codec = codec_of(file);
    bool transposes = orientation_transposes(facts.orientation);
    return raster_create(raster, transposes ? facts.height : facts.width, transposes ? facts.width : facts.height,
                         error) &&
           (codec->decode(file, raster, error) || blame(codec, error)) &&
           raster_turn_upright(raster, facts.orientation, error);
}
