#include "image/codec.h"
#include "image/png_screenshot.h"

#include <libdeflate.h>
#include <png.h>
#include <stdlib.h>

enum {
    SIGNATURE_BYTES = 8,
    CHUNK_FRAME_BYTES = 12, // its length, its type and its checksum
    IHDR_BYTES = 13,
    SCREENSHOT_PIXELS_MAX = 9 * 1000 * 1000, // a larger image is read row by row, which takes half the memory
};

typedef struct {
    ImageHeader header;
    int screenshot_channels; // 0 unless it is of that kind
    bool is_interlaced;
    size_t stream_bytes;
} PngChunks;

static void read_header(Str data, PngChunks *chunks) {
    ImageHeader *header = &chunks->header;
    header->width = number_at(data, 0, 4, true);
    header->height = number_at(data, 4, 4, true);
    chunks->is_interlaced = byte_at(data, 12) != PNG_INTERLACE_NONE;
    uint32_t depth = byte_at(data, 8), color = byte_at(data, 9);
    if (depth == 8 && !chunks->is_interlaced && (uint64_t)header->width * header->height <= SCREENSHOT_PIXELS_MAX)
        chunks->screenshot_channels = color == PNG_COLOR_TYPE_RGB ? RGB : color == PNG_COLOR_TYPE_RGBA ? RGBA : 0;
}

// With `stream`, the IDAT chunks' content is gathered there. Without, the checksums of the chunks that matter are
// checked.
static bool read_chunks(Str file, PngChunks *chunks, char *stream, Error *error) {
    *chunks = (PngChunks){0};
    for (size_t at = SIGNATURE_BYTES, size;; at += size + CHUNK_FRAME_BYTES) {
        if (file.size - at < CHUNK_FRAME_BYTES) return FAIL_CUT_SHORT(error);
        size = number_at(file, at, 4, true);
        if (file.size - at - CHUNK_FRAME_BYTES < size) return FAIL_CUT_SHORT(error);
        Str type = str_slice(file, at + 4, at + 8), data = str_slice(file, at + 8, at + 8 + size);
        if (str_is(type, "IEND")) return chunks->stream_bytes || FAIL(error, STATUS_INVALID, "it has no IDAT chunk");
        bool is_critical = !(type.data[0] & 0x20);
        if (!stream && is_critical &&
            libdeflate_crc32(0, type.data, type.size + size) != number_at(file, at + 8 + size, 4, true))
            return FAIL(error, STATUS_INVALID, "the chunk at byte %zu is damaged", at);
        if (at == SIGNATURE_BYTES) {
            if (!str_is(type, "IHDR") || size != IHDR_BYTES) return FAIL(error, STATUS_INVALID, "it has no IHDR chunk");
            read_header(data, chunks);
        } else if (str_is(type, "IDAT")) {
            if (stream) memcpy(stream + chunks->stream_bytes, data.data, size);
            chunks->stream_bytes += size;
        } else if (str_is(type, "eXIf")) {
            chunks->header.exif = data;
        } else if (str_is(type, "tRNS")) {
            chunks->screenshot_channels = 0;
        }
    }
}

static bool inspect(Str file, ImageHeader *header, Error *error) {
    PngChunks chunks;
    if (!read_chunks(file, &chunks, NULL, error)) return false;
    *header = chunks.header;
    if (chunks.is_interlaced) header->decoder_bytes = (size_t)header->width * header->height * RGBA;
    if (chunks.screenshot_channels)
        header->decoder_bytes = pixel_block_bytes(chunks.stream_bytes) +
                                screenshot_inflated_bytes(header->width, header->height, chunks.screenshot_channels);
    return true;
}

static void on_error(png_structp png, const char *message) {
    error_set(png_get_error_ptr(png), STATUS_INVALID, "%s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message) {
    (void)png;
    (void)message;
}

static void on_read(png_structp png, png_bytep to, size_t size) {
    Str *rest = png_get_io_ptr(png);
    if (size > rest->size) png_error(png, "it is cut short");
    memcpy(to, rest->data, size);
    *rest = str_slice(*rest, size, rest->size);
}

// Each row is read as RGBA into `rows`. The passes of an interlaced image add to them, so it needs all rows there.
static void read_rows(png_structp png, png_infop info, uint8_t *rows, size_t stride, const Raster *raster) {
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1); // text and profiles could inflate without bound
    png_read_info(png, info);
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, UINT8_MAX, PNG_FILLER_AFTER);
    for (int passes = png_set_interlace_handling(png); passes > 0; passes--) {
        for (int y = 0; y < raster->height; y++) {
            png_read_row(png, rows + stride * (size_t)y, NULL);
            if (passes == 1) pixels_on_white(raster_row(raster, y), rows + stride * (size_t)y, raster->width);
        }
    }
}

static bool try_rows(png_structp png, png_infop info, uint8_t *rows, size_t stride, const Raster *raster) {
    if (setjmp(png_jmpbuf(png))) return false;
    read_rows(png, info, rows, stride, raster);
    return true;
}

static bool decode_with_libpng(Str file, bool is_interlaced, Raster *raster, Error *error) {
    size_t row_bytes = (size_t)raster->width * RGBA;
    uint8_t *rows = calloc(is_interlaced ? (size_t)raster->height : 1, row_bytes);
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, error, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    png_set_read_fn(png, &file, on_read);
    bool ok = rows && info ? try_rows(png, info, rows, is_interlaced ? row_bytes : 0, raster) : FAIL_NO_MEMORY(error);
    png_destroy_read_struct(&png, &info, NULL);
    free(rows);
    return ok;
}

static bool decode(Str file, Raster *raster, Error *error) {
    PngChunks chunks;
    if (!read_chunks(file, &chunks, NULL, error)) return false;
    char *stream = chunks.screenshot_channels ? (char *)pixel_block_create(chunks.stream_bytes) : NULL;
    bool is_done = stream && read_chunks(file, &chunks, stream, error) &&
                   screenshot_decode((Str){stream, chunks.stream_bytes}, chunks.screenshot_channels, raster);
    free(stream);
    return is_done || decode_with_libpng(file, chunks.is_interlaced, raster, error);
}

const ImageCodec PNG_CODEC = {"PNG", "image/png", MAGIC("\x89PNG\r\n\x1a\n"), inspect, decode};
