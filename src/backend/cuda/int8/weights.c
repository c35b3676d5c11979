#include "backend/cuda/int8/weights.h"

#include "backend/cuda/driver.h"
#include "backend/cuda/moe/expert_load.h"

#include <stdlib.h>

enum { PANEL_OUTPUTS_LEAST = INT8_TILE / 2 };

bool int8_open(Int8 *int8, GpuBackend *backend, const Launch *launch, const BackendOptions *options, Error *error) {
    *int8 = (Int8){.backend = backend, .launch = launch, .options = *options, .panel_outputs = INT8_TILE};
    bool *helps = &int8->options.helper.is_on;
    *helps &= options->is_int8;
    if (!*helps) return true;
    int outputs = cpu_helper_panel_outputs(options->helper.kernels, error);
    *helps = outputs >= PANEL_OUTPUTS_LEAST;
    if (*helps) int8->panel_outputs = outputs;
    return outputs != 0;
}

bool int8_takes(const Int8 *int8, const Tensor *tensor) {
    return int8->options.is_int8 && panels_are_integers(tensor->layout);
}

bool int8_takes_experts(const Int8 *int8, const ExpertWeights *weights) {
    return weights->count > 0 && int8_takes(int8, weights->gate) && (!weights->up || int8_takes(int8, weights->up)) &&
           int8_takes(int8, weights->down);
}

static Scales scales_of(WeightLayout layout) {
    if (layout.subscale_bits) return layout.group == INT8_UNIT ? SCALES_NESTED_32 : SCALES_NESTED_16;
    if (layout.block < INT8_UNIT) return SCALES_EACH_16;
    return layout.has_offset || layout.block > INT8_UNIT ? SCALES_ANY : SCALES_EACH_32;
}

// Returns -1 if there is none.
static int find_coding(WeightLayout layout) {
    static const struct {
        Scales scales;
        int bits;
        Codebook codebook;
        int subscale_bits;
        bool has_suboffsets;
    } codings[] = {
#define CODING(index, ...) [index] = {__VA_ARGS__},
        CODINGS(CODING)
#undef CODING
    };
    bool has_table = codebook_has_table(layout.codebook);
    Codebook codebook = has_table && !codebook_has_grid(layout.codebook) ? CODEBOOK_IQ4 : layout.codebook;
    // Only the 2-bit coding of SCALES_ANY takes its zero at run time.
    if (scales_of(layout) == SCALES_ANY && layout.code_zero && layout.code_bits != 2) return -1;
    for (int i = 0; i < (int)COUNT_OF(codings); i++)
        if (codings[i].scales == scales_of(layout) && codings[i].bits == (has_table ? 4 : layout.code_bits) &&
            codings[i].codebook == codebook && codings[i].subscale_bits == layout.subscale_bits &&
            codings[i].has_suboffsets == (layout.subscale_bits && layout.has_offset))
            return i;
    return -1;
}

static bool add_codebook(Int8 *int8, const PanelShape *shape, Panels *panels, Error *error) {
    Codebook codebook = shape->layout.codebook;
    int8_t levels[16];
    for (size_t i = 0; i < sizeof levels; i++) levels[i] = (int8_t)(shape->levels[i] - shape->layout.code_zero);
    memcpy(panels->levels, levels, sizeof levels);
    panels->rounding.unit = codebook_table(codebook)->unit;
    if (codebook_has_grid(codebook) && !int8->grids[codebook]) {
        GpuMemory memory;
        if (!upload_constants(&int8->backend->uploader, shape->grid, shape->grid_bytes, &memory, error)) return false;
        int8->grids[codebook] = cuda_pointer(memory);
    }
    panels->grid = int8->grids[codebook];
    return true;
}

// Fills in all but where the tiles are.
static bool describe(Int8 *int8, const Tensor *tensor, Int8Matrix *matrix, Error *error) {
    const PanelShape *shape = &matrix->shape;
    if (!panels_describe(tensor, int8->panel_outputs, &int8->backend->gpu.arena, &matrix->shape, error)) return false;
    WeightLayout layout = shape->layout;
    RecordMap map = shape->map;
    bool is_affine = scales_of(layout) == SCALES_ANY;
    matrix->matrix = (Matrix){.outputs = shape->outputs, .columns = shape->columns, .packing = PACKING_PANELS};
    matrix->panels = (Panels){
        .outputs = shape->outputs,
        .columns = shape->columns,
        .scales = scales_of(layout),
        .coding = find_coding(layout),
        .panel_shift = __builtin_ctz((unsigned)shape->panel_outputs),
        .unit_shift = __builtin_ctz((unsigned)CEIL_DIV(layout.block, INT8_UNIT)),
        .panel_bytes = (unsigned)shape->panel_bytes,
        .records = divisor_of((unsigned)int8_records(shape->columns)),
        .record_blocks = (unsigned)(INT8_RECORD / layout.block),
        .record_bytes = (unsigned)(INT8_RECORD / layout.block * map.size),
        .map = {(unsigned)map.offsets, (unsigned)map.subfactors, (unsigned)map.signs, (unsigned)map.tops,
                (unsigned)map.codes, (unsigned)map.size},
        .floats = layout.floats,
        .float_bytes = (int)float_format_size(layout.floats),
        .has_offset = layout.has_offset,
        .add = layout.code_zero ? (128U - (unsigned)layout.code_zero) * 0x01010101 : 0,
        .flip = layout.code_zero ? 0x80808080 : 0,
        .lowered = is_affine && layout.code_bits == 8 ? 128 : 0,
        .rounding = {layout.block, layout.subscale_bits != 0, shape->bounds_neighbours, 1},
    };
    if (matrix->panels.coding < 0)
        return FAIL(error, STATUS_UNSUPPORTED, "%s: int8 has no kernel for %s in groups of %d; try --arithmetic f16",
                    tensor->name, weight_type_name(tensor->type), layout.group);
    return !shape->levels || add_codebook(int8, shape, &matrix->panels, error);
}

static bool pack_tiles(const Int8Matrix *matrix, const Tensor *tensor, int first, int count, uint8_t *bytes,
                       Error *error) {
    int panels = INT8_TILE / matrix->shape.panel_outputs;
    return panels_pack(&matrix->shape, tensor, first * panels, count * panels, bytes, error);
}

typedef struct {
    const Int8Matrix *matrix;
    const Tensor *tensor;
    int first_tile;
} TileSource;

static bool repack_tiles(const void *context, int first, int count, uint8_t *bytes, Error *error) {
    const TileSource *source = context;
    return pack_tiles(source->matrix, source->tensor, source->first_tile + first, count, bytes, error);
}

static bool upload_tiles(Uploader *uploader, TileSource source, GpuMemory to, Error *error) {
    size_t tile_bytes = int8_tile_bytes(&source.matrix->panels);
    return upload_pieces(uploader, &(Upload){to, tile_bytes, (int)(to.size / tile_bytes), repack_tiles, &source},
                         error);
}

// The spilled tiles are rounded up, so that the device has no more than the placement counted on.
Matrix *int8_add_matrix(Int8 *int8, const Tensor *tensor, Error *error) {
    GpuBackend *backend = int8->backend;
    Int8Matrix *matrix = ARENA_NEW(&backend->gpu.arena, Int8Matrix, 1);
    if (!matrix) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (!describe(int8, tensor, matrix, error)) return NULL;
    Panels *panels = &matrix->panels;
    int tiles = int8_tiles(panels), spilled = CEIL_DIV(tiles * backend->spill.share, WHOLE_SHARE);
    size_t tile_bytes = int8_tile_bytes(panels);
    GpuMemory resident = {0};
    if (spilled && !(spill_add_home(&backend->spill, (size_t)spilled * tile_bytes, &matrix->home, error) &&
                     upload_tiles(&backend->uploader, (TileSource){matrix, tensor, 0}, matrix->home, error)))
        return NULL;
    if (spilled < tiles &&
        !(upload_allocate(&backend->uploader, (size_t)(tiles - spilled) * tile_bytes, "weights", &resident, error) &&
          upload_tiles(&backend->uploader, (TileSource){matrix, tensor, spilled}, resident, error)))
        return NULL;
    panels->spilled = cuda_pointer(matrix->home);
    panels->resident = cuda_pointer(resident);
    panels->spilled_tiles = spilled;
    return &matrix->matrix;
}

typedef struct {
    const Int8Experts *experts;
    const Tensor *tensors[EXPERT_PARTS];
} ExpertSource;

static bool repack_experts(const void *context, int first, int count, uint8_t *bytes, Error *error) {
    const ExpertSource *source = context;
    const Int8Experts *experts = source->experts;
    for (int expert = first; expert < first + count; expert++, bytes += experts->experts.expert_bytes) {
        for (int part = 0; part < EXPERT_PARTS; part++) {
            const Int8Matrix *matrix = &experts->parts[part];
            if (!source->tensors[part]) continue;
            Tensor tensor = source->tensors[part][expert];
            void *held;
            if (!tensor_hold(&tensor, &held, error)) return false;
            bool ok =
                pack_tiles(matrix, &tensor, 0, int8_tiles(&matrix->panels), bytes + experts->offsets[part], error);
            free(held);
            if (!ok) return false;
        }
    }
    return true;
}

static bool check_alike(const Tensor *tensors, int count, Error *error) {
    for (const Tensor *tensor = tensors + 1; tensor < tensors + count; tensor++)
        if (tensor->type != tensors->type || tensor->stored_bytes != tensors->stored_bytes ||
            tensor->rows != tensors->rows || tensor->columns != tensors->columns)
            return FAIL(error, STATUS_UNSUPPORTED, "%s differs in type or shape from %s, of the same layer",
                        tensor->name, tensors->name);
    return true;
}

Experts *int8_add_experts(Int8 *int8, const ExpertWeights *weights, Error *error) {
    GpuBackend *backend = int8->backend;
    Int8Experts *own = ARENA_NEW(&backend->gpu.arena, Int8Experts, 1);
    if (!own) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    Experts *experts = &own->experts;
    ExpertSource source = {own, {weights->gate, weights->up, weights->down}};
    for (int part = 0; part < EXPERT_PARTS; part++) {
        const Tensor *tensors = source.tensors[part];
        Int8Matrix *matrix = &own->parts[part];
        if (!tensors) continue;
        if (!check_alike(tensors, weights->count, error) || !describe(int8, tensors, matrix, error)) return NULL;
        experts->parts[part] = matrix->matrix;
        own->offsets[part] = experts->expert_bytes;
        experts->expert_bytes +=
            ROUND_UP((size_t)int8_tiles(&matrix->panels) * int8_tile_bytes(&matrix->panels), GPU_ALIGNMENT);
    }
    GpuMemory home;
    if (!experts_allocate(&backend->uploader, &backend->experts, weights, experts, &home, error)) return NULL;
    for (int part = 0; part < EXPERT_PARTS; part++)
        own->parts[part].panels.resident = experts->home + own->offsets[part];
    Upload upload = {home, experts->expert_bytes, experts->count, repack_experts, &source};
    return upload_pieces(&backend->uploader, &upload, error) ? experts : NULL;
}
