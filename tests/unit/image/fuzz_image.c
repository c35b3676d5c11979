// An input that is base64 is decoded first, so that the seeds can be text.
#include "base/base64.h"
#include "image/codec.h"
#include "image/resize.h"

#include <libdeflate.h>
#include <stdlib.h>

enum { DECODED_PIXELS_MAX = 1 << 16, RESIZED_SIDE_MAX = 50 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Without this, nearly every change to a PNG would be refused for its checksum.
static void mend_checksums(char *bytes, size_t size) {
    for (size_t at = PNG_CODEC.magic.size, length; at + 12 <= size; at += length + 12) {
        length = number_at((Str){bytes, size}, at, 4, true);
        if (length > size - at - 12) return;
        uint32_t sum = __builtin_bswap32(libdeflate_crc32(0, bytes + at + 4, length + 4));
        memcpy(bytes + at + 8 + length, &sum, sizeof sum);
    }
}

static void read_image(Str file) {
    ImageFacts facts;
    Raster raster = {0};
    Error error;
    if (image_inspect(file, &facts, &error) && facts.width * facts.height <= DECODED_PIXELS_MAX &&
        image_decode(file, &raster, &error)) {
        if (raster.width != facts.width || raster.height != facts.height) abort();
        uint64_t choice = mix64(file.size);
        if (!raster_resize(&raster, 1 + (uint8_t)choice % RESIZED_SIDE_MAX,
                           1 + (uint8_t)(choice >> 8) % RESIZED_SIDE_MAX,
                           choice >> 63 ? RESIZE_BICUBIC : RESIZE_LANCZOS, &error))
            abort();
    }
    raster_free(&raster);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Str text = {(const char *)data, size};
    char *decoded = malloc(base64_decoded_bytes_max(text));
    Error ignored;
    bool is_base64 = base64_decode(text, decoded, &size, &ignored);
    char *file = malloc(MAX(size, 1)); // of the exact size, so that a read past its end is seen
    memcpy(file, is_base64 ? decoded : text.data, size);
    if (str_starts_with((Str){file, size}, PNG_CODEC.magic)) mend_checksums(file, size);
    read_image((Str){file, size});
    free(file);
    free(decoded);
    return 0;
}
