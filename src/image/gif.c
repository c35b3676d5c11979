#include "image/codec.h"

#include <gif_lib.h>
#include <stdlib.h>

enum {
    SCREEN_BYTES = 13, // the signature and the screen's descriptor
    FRAME_BYTES = 10,  // a frame's descriptor
    BLOCK_FRAME = ',',
    BLOCK_EXTENSION = '!',
    BLOCK_END = ';',
};

static size_t palette_bytes(uint32_t flags) {
    return flags & 0x80 ? (size_t)RGB << ((flags & 7) + 1) : 0;
}

// The canvas grows to hold the first frame, as it does in browsers. Some programs leave out the last byte, BLOCK_END.
static bool inspect(Str file, ImageHeader *header, Error *error) {
    if (file.size < SCREEN_BYTES) return FAIL_CUT_SHORT(error);
    bool has_frame = false;
    size_t at = SCREEN_BYTES + palette_bytes(byte_at(file, 10));
    for (; at < file.size && file.data[at] != BLOCK_END; at++) {
        if (file.data[at] == BLOCK_FRAME) {
            if (file.size - at < FRAME_BYTES) return FAIL_CUT_SHORT(error);
            if (!has_frame) {
                header->width = MAX(number_at(file, 6, 2, false),
                                    number_at(file, at + 1, 2, false) + number_at(file, at + 5, 2, false));
                header->height = MAX(number_at(file, 8, 2, false),
                                     number_at(file, at + 3, 2, false) + number_at(file, at + 7, 2, false));
            }
            has_frame = true;
            at += FRAME_BYTES + palette_bytes(byte_at(file, at + 9)) + 1;
        } else if (file.data[at] == BLOCK_EXTENSION) {
            at += 2;
        } else {
            return has_frame || FAIL(error, STATUS_INVALID, "the block at byte %zu is damaged", at);
        }
        while (at < file.size && byte_at(file, at)) at += byte_at(file, at) + 1;
    }
    return (has_frame && at <= file.size) || FAIL_CUT_SHORT(error);
}

static int on_read(GifFileType *gif, GifByteType *to, int wanted) {
    Str *rest = gif->UserData;
    size_t size = MIN((size_t)wanted, rest->size);
    memcpy(to, rest->data, size);
    *rest = str_slice(*rest, size, rest->size);
    return (int)size;
}

// Reads up to the first frame's pixels.
static bool find_frame(GifFileType *gif, int *transparent) {
    GraphicsControlBlock control = {.TransparentColor = NO_TRANSPARENT_COLOR};
    GifRecordType type = UNDEFINED_RECORD_TYPE;
    while (DGifGetRecordType(gif, &type) == GIF_OK && type == EXTENSION_RECORD_TYPE) {
        int code;
        GifByteType *block;
        if (DGifGetExtension(gif, &code, &block) != GIF_OK) return false;
        if (block && code == GRAPHICS_EXT_FUNC_CODE) DGifExtensionToGCB(block[0], block + 1, &control);
        while (block)
            if (DGifGetExtensionNext(gif, &block) != GIF_OK) return false;
    }
    *transparent = control.TransparentColor;
    return type == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(gif) == GIF_OK;
}

static bool read_frame(GifFileType *gif, GifPixelType *indexes, const Raster *raster) {
    static const struct {
        int first, step;
    } passes[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}, {0, 1}}; // of an interlaced frame, and the one of any other
    int transparent;
    if (!find_frame(gif, &transparent)) return false;
    const GifImageDesc *frame = &gif->Image;
    const ColorMapObject *palette = frame->ColorMap ? frame->ColorMap : gif->SColorMap;
    if (!palette || frame->Left + frame->Width > raster->width || frame->Top + frame->Height > raster->height)
        return false;
    for (int pass = frame->Interlace ? 0 : 4; pass < (frame->Interlace ? 4 : 5); pass++) {
        for (int y = passes[pass].first; y < frame->Height; y += passes[pass].step) {
            if (DGifGetLine(gif, indexes, frame->Width) != GIF_OK) return false;
            uint8_t *pixel = raster_row(raster, frame->Top + y) + frame->Left * RGB;
            for (int x = 0; x < frame->Width; x++, pixel += RGB)
                if (indexes[x] != transparent && indexes[x] < palette->ColorCount)
                    memcpy(pixel, &palette->Colors[indexes[x]], RGB);
        }
    }
    return true;
}

static bool decode(Str file, Raster *raster, Error *error) {
    raster_whiten(raster);
    GifPixelType *indexes = malloc((size_t)raster->width);
    if (!indexes) return FAIL_NO_MEMORY(error);
    int ignored;
    GifFileType *gif = DGifOpen(&file, on_read, &ignored);
    bool ok = gif && read_frame(gif, indexes, raster);
    DGifCloseFile(gif, &ignored);
    free(indexes);
    return ok || FAIL(error, STATUS_INVALID, "its first frame is damaged");
}

const ImageCodec GIF_CODEC = {"GIF", "image/gif", MAGIC("GIF8?a"), inspect, decode};
