#include "image/codec.h"

#include <webp/decode.h>
#include <webp/demux.h>

enum {
    RIFF_HEAD_BYTES = 8,   // of the file and of each chunk: a name and a size
    FRAME_HEAD_BYTES = 16, // of an animation's frame, before its own chunks
    CHUNKS_MAX = 100 * 1000,
    CHUNK_RECORD_BYTES = 128,
    FORMAT_LOSSY = 1,
};

// The first frame, which for a still image is the whole canvas. Its bytes stay in the file.
typedef struct {
    int x, y;
    WebPData data;
    WebPBitstreamFeatures features;
} Frame;

// The library keeps a record for each, however small it is.
static size_t count_chunks(Str file) {
    size_t count = 0;
    for (size_t at = WEBP_CODEC.magic.size; at + RIFF_HEAD_BYTES <= file.size && count <= CHUNKS_MAX; count++) {
        bool is_frame = str_is(str_slice(file, at, at + 4), "ANMF");
        at += RIFF_HEAD_BYTES + (is_frame ? FRAME_HEAD_BYTES : ROUND_UP((size_t)number_at(file, at + 4, 4, false), 2));
    }
    return count;
}

static bool find_frame(Str file, ImageHeader *header, Frame *frame, Error *error) {
    if (number_at(file, 4, 4, false) > file.size - RIFF_HEAD_BYTES) return FAIL_CUT_SHORT(error);
    WebPDemuxer *demuxer = WebPDemux(&(WebPData){(const uint8_t *)file.data, file.size});
    WebPIterator first;
    bool ok = demuxer && WebPDemuxGetFrame(demuxer, 1, &first) &&
              WebPGetFeatures(first.fragment.bytes, first.fragment.size, &frame->features) == VP8_STATUS_OK;
    if (ok) {
        *frame = (Frame){first.x_offset, first.y_offset, first.fragment, frame->features};
        header->width = WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_WIDTH);
        header->height = WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_HEIGHT);
        ok = (uint32_t)(frame->x + frame->features.width) <= header->width &&
             (uint32_t)(frame->y + frame->features.height) <= header->height;
        WebPChunkIterator exif;
        if (WebPDemuxGetChunk(demuxer, "EXIF", 1, &exif))
            header->exif = (Str){(const char *)exif.chunk.bytes, exif.chunk.size};
        frame->features.has_alpha |= first.has_alpha;
    }
    WebPDemuxDelete(demuxer);
    return ok || FAIL(error, STATUS_INVALID, "its chunks are damaged");
}

// An image with alpha is decoded as RGBA first. The library holds all of a lossless plane, of colours or of alpha.
static bool inspect(Str file, ImageHeader *header, Error *error) {
    size_t chunks = count_chunks(file);
    if (chunks > CHUNKS_MAX) return FAIL(error, STATUS_TOO_LARGE, "it has over %d chunks", CHUNKS_MAX);
    Frame frame;
    if (!find_frame(file, header, &frame, error)) return false;
    size_t per_pixel = frame.features.has_alpha ? 2 * RGBA + 2 : frame.features.format == FORMAT_LOSSY ? 0 : RGBA + 1;
    header->decoder_bytes =
        (size_t)frame.features.width * (size_t)frame.features.height * per_pixel + chunks * CHUNK_RECORD_BYTES;
    return true;
}

static bool decode(Str file, Raster *raster, Error *error) {
    Frame frame;
    if (!find_frame(file, &(ImageHeader){0}, &frame, error)) return false;
    int width = frame.features.width, height = frame.features.height;
    if (width < raster->width || height < raster->height) raster_whiten(raster);
    uint8_t *corner = raster_row(raster, frame.y) + frame.x * RGB;
    bool ok;
    if (frame.features.has_alpha) {
        uint8_t *rgba = WebPDecodeRGBA(frame.data.bytes, frame.data.size, NULL, NULL);
        ok = rgba != NULL;
        for (size_t y = 0; ok && y < (size_t)height; y++)
            pixels_on_white(corner + y * (size_t)raster->width * RGB, rgba + y * (size_t)width * RGBA, width);
        WebPFree(rgba);
    } else {
        ok = WebPDecodeRGBInto(frame.data.bytes, frame.data.size, corner,
                               (size_t)(raster_row(raster, raster->height) - corner), raster->width * RGB) != NULL;
    }
    return ok || FAIL(error, STATUS_INVALID, "its pixels are damaged");
}

const ImageCodec WEBP_CODEC = {"WebP", "image/webp", MAGIC("RIFF????WEBP"), inspect, decode};
