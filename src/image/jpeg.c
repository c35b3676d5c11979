#include "image/codec.h"

#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

enum {
    MARKER_BASELINE = 0xc0,
    MARKER_EXTENDED = 0xc1,
    MARKER_PROGRESSIVE = 0xc2,
    MARKER_HUFFMAN_TABLES = 0xc4,
    MARKER_LAST_FRAME = 0xcf,
    MARKER_SCAN = 0xda,
    MARKER_EXIF = JPEG_APP0 + 1,
    SCANS_MAX = 100, // each goes over the whole image, however few bytes it has; encoders write about ten
    MCU_SIDE_MAX = 32,
    CMYK = 4,
};

// Moves past the next marker that has a segment or ends the image, and returns it. It is 0 if there is none.
static uint32_t next_marker(Str file, size_t *at) {
    for (const char *found; *at + 1 < file.size && (found = memchr(file.data + *at, 0xff, file.size - *at - 1));) {
        *at = (size_t)(found - file.data) + 1;
        uint32_t marker = byte_at(file, *at);
        if (marker < MARKER_BASELINE || marker == 0xff || (marker >= JPEG_RST0 && marker < JPEG_EOI)) continue;
        ++*at;
        return marker;
    }
    return 0;
}

// Sets `decoder_bytes` to the size of all coefficients, which are kept only for an image of several scans.
static bool read_frame(uint32_t marker, Str segment, ImageHeader *header, Error *error) {
    if (segment.size < 6 || segment.size < 6 + 3 * byte_at(segment, 5))
        return FAIL(error, STATUS_INVALID, "its frame header is damaged");
    if (marker > MARKER_PROGRESSIVE || byte_at(segment, 0) != 8)
        return FAIL(error, STATUS_UNSUPPORTED, "it is neither baseline nor progressive, with 8 bits");
    header->height = number_at(segment, 1, 2, true);
    header->width = number_at(segment, 3, 2, true);
    size_t blocks = 0, widest = 1, tallest = 1;
    for (size_t i = 0; i < byte_at(segment, 5); i++) {
        size_t across = byte_at(segment, 7 + 3 * i) >> 4, down = byte_at(segment, 7 + 3 * i) & 15;
        blocks += across * down;
        widest = MAX(widest, across);
        tallest = MAX(tallest, down);
    }
    size_t area = ((size_t)header->width + MCU_SIDE_MAX) * (header->height + MCU_SIDE_MAX);
    header->decoder_bytes = area * blocks / (widest * tallest) * sizeof(JCOEF);
    return true;
}

// Phones put further images or a video after the end of the first image, which is not read.
static bool inspect(Str file, ImageHeader *header, Error *error) {
    uint32_t frame = 0, components = 0, scans = 0;
    bool is_one_pass = false;
    size_t at = 2;
    for (uint32_t marker; (marker = next_marker(file, &at)) != JPEG_EOI;) {
        size_t size = marker && file.size - at >= 2 ? MAX(number_at(file, at, 2, true), 2) : SIZE_MAX;
        if (size > file.size - at) return FAIL_CUT_SHORT(error);
        Str segment = str_slice(file, at + 2, at + size);
        at += size;
        if (marker <= MARKER_LAST_FRAME && marker != MARKER_HUFFMAN_TABLES && !frame) {
            if (!read_frame(marker, segment, header, error)) return false;
            frame = marker;
            components = byte_at(segment, 5);
        } else if (marker == MARKER_EXIF && !header->exif.size && str_starts_with(segment, STR("Exif\0\0"))) {
            header->exif = segment;
        } else if (marker == MARKER_SCAN && scans++ == 0) {
            is_one_pass = frame <= MARKER_EXTENDED && segment.size && byte_at(segment, 0) == components;
        }
    }
    if (is_one_pass) header->decoder_bytes = 0;
    if (!frame || !scans) return FAIL(error, STATUS_INVALID, "it has no image data");
    return scans <= SCANS_MAX || FAIL(error, STATUS_TOO_LARGE, "it has %u scans, but may have %d", scans, SCANS_MAX);
}

typedef struct {
    struct jpeg_decompress_struct jpeg; // first, for the callbacks
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    Error *error;
} JpegDecoder;

static void on_error(j_common_ptr jpeg) {
    JpegDecoder *decoder = (JpegDecoder *)jpeg;
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    error_set(decoder->error, STATUS_INVALID, "%s", message);
    longjmp(decoder->escape, 1);
}

// Cameras write small faults, such as stray bytes between segments, which no viewer minds.
static void on_warning(j_common_ptr jpeg, int level) {
    (void)jpeg;
    (void)level;
}

// The inks are stored inverted, as Photoshop writes them and every reader expects.
static void convert_inks(uint8_t *rgb, const uint8_t *cmyk, int count) {
    for (; count > 0; count--, rgb += RGB, cmyk += CMYK)
        for (int i = 0; i < RGB; i++) rgb[i] = (uint8_t)((cmyk[i] * cmyk[3] + 127) / 255);
}

static bool read_rows(j_decompress_ptr jpeg, Str file, const Raster *raster, Error *error) {
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, (const unsigned char *)file.data, file.size);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->image_width != (JDIMENSION)raster->width || jpeg->image_height != (JDIMENSION)raster->height)
        return FAIL(error, STATUS_INVALID, "its frame header is damaged");
    bool has_inks = jpeg->num_components == CMYK;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    JSAMPARRAY inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->image_width * CMYK, 1);
    for (int y = 0; y < raster->height; y++) {
        JSAMPROW row = raster_row(raster, y);
        jpeg_read_scanlines(jpeg, has_inks ? inks : &row, 1);
        if (has_inks) convert_inks(row, inks[0], raster->width);
    }
    return true;
}

static bool try_rows(JpegDecoder *decoder, Str file, const Raster *raster) {
    if (setjmp(decoder->escape)) return false;
    return read_rows(&decoder->jpeg, file, raster, decoder->error);
}

static bool decode(Str file, Raster *raster, Error *error) {
    JpegDecoder decoder = {.error = error};
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = on_error;
    decoder.errors.emit_message = on_warning;
    bool ok = try_rows(&decoder, file, raster);
    jpeg_destroy_decompress(&decoder.jpeg);
    return ok;
}

const ImageCodec JPEG_CODEC = {"JPEG", "image/jpeg", MAGIC("\xff\xd8\xff"), inspect, decode};
