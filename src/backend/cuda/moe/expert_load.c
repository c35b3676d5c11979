#include "backend/cuda/moe/expert_load.h"

#include "backend/cuda/driver.h"
#include "backend/cuda/moe/job.h"
#include "backend/cuda/weights/weights.h"
#include "base/half.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PART_ALIGNMENT = 256 };

typedef struct {
    const Experts *experts;
    const Tensor *tensors[EXPERT_PARTS];
    size_t tile_offsets[EXPERT_PARTS], scale_offsets[EXPERT_PARTS]; // in an expert
} ExpertLayout;

static bool describe_part(const Tensor *tensors, int count, Matrix *matrix, Error *error) {
    if (!weights_describe(tensors, matrix, error)) return false;
    for (const Tensor *tensor = tensors + 1; tensor < tensors + count; tensor++) {
        Matrix other;
        if (!weights_describe(tensor, &other, error)) return false;
        if (other.packing != matrix->packing || other.outputs != matrix->outputs || other.columns != matrix->columns)
            return FAIL(error, STATUS_UNSUPPORTED, "%s differs in type or shape from %s, of the same layer",
                        tensor->name, tensors->name);
    }
    return true;
}

// A tile that ends inside a record is read on, so zeros follow the last.
static bool lay_out(const Uploader *uploader, Experts *experts, ExpertLayout *layout, Error *error) {
    size_t size = 0;
    for (int part = 0; part < EXPERT_PARTS; part++) {
        Matrix *matrix = &experts->parts[part];
        if (!layout->tensors[part]) continue;
        if (!describe_part(layout->tensors[part], experts->count, matrix, error)) return false;
        weights_choose_width(uploader, matrix);
        size_t tiles = (size_t)tile_count(matrix);
        size_t read_bytes = (size_t)CEIL_DIV(matrix->columns, RECORD_COLUMNS) * (size_t)matrix->record_bytes;
        layout->tile_offsets[part] = size;
        layout->scale_offsets[part] = size += (tiles - 1) * matrix->tile_bytes + read_bytes;
        size = ROUND_UP(size + tiles * TILE_OUTPUTS * sizeof(float), PART_ALIGNMENT);
    }
    experts->expert_bytes = size;
    return true;
}

static uint16_t nearest_bf16(float value) {
    return (uint16_t)((float_bits(value) + (isnan(value) ? 0 : 0x8000)) >> 16);
}

static void place_router_weight(RouterBlock *block, size_t output, size_t column, float weight) {
    size_t step = column / STEP_COLUMNS, lane = output / 2 * 4 + column % STEP_COLUMNS / 4;
    size_t place = column % 4 / 2 * 4 + output % 2 * 2 + column % 2;
    uint16_t larger = block->halves[step][0][lane][place] = nearest_bf16(weight);
    block->halves[step][1][lane][place] = nearest_bf16(weight - float_from_bf16(larger));
}

static bool load_router(Uploader *uploader, Experts *experts, const float *router, Error *error) {
    size_t outputs = (size_t)experts->count + experts->has_shared_gate, tiles = CEIL_DIV(outputs, TILE_OUTPUTS);
    size_t width = (size_t)experts->width, count = CEIL_DIV(width, SEGMENT_COLUMNS) * tiles;
    RouterBlock *blocks = calloc(count, sizeof *blocks);
    if (!blocks) return FAIL_NO_MEMORY(error);
    for (size_t output = 0; output < outputs; output++)
        for (size_t column = 0; column < width; column++)
            place_router_weight(&blocks[column / SEGMENT_COLUMNS * tiles + output / TILE_OUTPUTS],
                                output % TILE_OUTPUTS, column % SEGMENT_COLUMNS, router[output * width + column]);
    const Vector *vector = weights_add_vector(uploader, (void *)blocks, count * sizeof *blocks / sizeof(float), error);
    free(blocks);
    experts->router = vector ? (void *)vector->values : NULL;
    experts->router_stride = (int)tiles * TILE_OUTPUTS;
    return vector;
}

static bool repack_experts(const void *context, int first, int count, uint8_t *bytes, Error *error) {
    const ExpertLayout *layout = context;
    const Experts *experts = layout->experts;
    memset(bytes, 0, (size_t)count * experts->expert_bytes);
    for (int expert = first; expert < first + count; expert++, bytes += experts->expert_bytes)
        for (int part = 0; part < EXPERT_PARTS; part++)
            if (layout->tensors[part] &&
                !weights_repack(layout->tensors[part] + expert, &experts->parts[part], 0,
                                tile_count(&experts->parts[part]), bytes + layout->tile_offsets[part],
                                (float *)(void *)(bytes + layout->scale_offsets[part]), error))
                return false;
    return true;
}

static bool allocate_home(Uploader *uploader, ExpertStream *stream, Experts *experts, GpuMemory *home, Error *error) {
    if (!stream)
        return upload_allocate(uploader, (size_t)experts->count * experts->expert_bytes + EXPERT_OVERREAD_BYTES,
                               "experts", home, error);
    experts->streamed = expert_stream_add_layer(stream, experts->count, experts->expert_bytes, error);
    if (experts->streamed) *home = experts->streamed->home;
    return experts->streamed != NULL;
}

bool experts_allocate(Uploader *uploader, ExpertStream *stream, const ExpertWeights *source, Experts *experts,
                      GpuMemory *home, Error *error) {
    if (source->count < 1 || source->count > EXPERTS_MAX)
        return FAIL(error, STATUS_UNSUPPORTED, "a layer may have 1 to %d experts, not %d", EXPERTS_MAX, source->count);
    experts->count = source->count;
    experts->width = (int)source->gate->columns;
    experts->has_shared_gate = source->has_shared_gate;
    if (experts->width > MOE_WIDTH_MAX || experts->width % TILE_OUTPUTS)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "experts on the GPU need a hidden size of up to %d that %d divides, not %d", MOE_WIDTH_MAX,
                    TILE_OUTPUTS, experts->width);
    if (!load_router(uploader, experts, source->router, error) ||
        !allocate_home(uploader, source->streams ? stream : NULL, experts, home, error))
        return false;
    experts->home = cuda_pointer(*home);
    return true;
}

Experts *experts_load(Uploader *uploader, ExpertStream *stream, const ExpertWeights *source, Error *error) {
    Experts *experts = ARENA_NEW(&uploader->gpu->arena, Experts, 1);
    if (!experts) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *experts = (Experts){.count = source->count};
    ExpertLayout layout = {.experts = experts, .tensors = {source->gate, source->up, source->down}};
    GpuMemory home;
    if (!lay_out(uploader, experts, &layout, error) ||
        !experts_allocate(uploader, stream, source, experts, &home, error))
        return NULL;
    for (int part = 0; part < EXPERT_PARTS; part++) {
        experts->parts[part].tiles = experts->home + layout.tile_offsets[part];
        experts->parts[part].output_scales = (float *)(void *)(experts->home + layout.scale_offsets[part]);
    }
    Upload upload = {home, experts->expert_bytes, experts->count, repack_experts, &layout};
    return upload_pieces(uploader, &upload, error) ? experts : NULL;
}
