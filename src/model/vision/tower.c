#include "model/vision/network.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#define ARITHMETIC_VERSION 1 // changes with what a tower computes, and with the pixels that a file gives

enum {
    TAP_WIDTH = 16,
    ROW_PADDING_FLOATS = 48, // that a back end may add
};

static const TowerFamily *family_of(TowerKind kind, bool is_embedder) {
    if (kind == TOWER_GEMMA4) return is_embedder ? &tower_gemma4_embedder : &tower_gemma4;
    return kind == TOWER_QWEN ? &tower_qwen : &tower_smolvlm;
}

// Leaves the first prefix if none fits, for the message about a missing tensor.
static bool find_trunk(Loader *loader, const TowerFamily *family) {
    loader->is_gguf = checkpoint_gguf(loader->checkpoint) != NULL;
    for (size_t i = COUNT_OF(family->prefixes); i--;) {
        if (!family->prefixes[i]) continue;
        loader->trunk_prefix = loader->is_gguf ? "v." : family->prefixes[i];
        loader_enter_trunk(loader);
        if (loader_find(loader, WEIGHT_OF(family->patches))) return true;
    }
    return false;
}

bool tower_is_in(const Checkpoint *files, const ModelInfo *model) {
    Loader loader = {.checkpoint = files};
    return model->tower && !checkpoint_gguf(files) &&
           (find_trunk(&loader, family_of(model->tower, false)) || find_trunk(&loader, family_of(model->tower, true)));
}

static bool is_listed(const Buffer *handles, const void *handle) {
    for (size_t i = 0; i < BUFFER_COUNT(handles, const void *); i++)
        if (BUFFER_ITEMS(handles, const void *)[i] == handle) return true;
    return false;
}

static void count_op(const Workload *workload, const Op *op, Buffer *counted, TowerInfo *info) {
    bool multiplies = false;
    for (const Operand *operand = op_operands(op); operand->use; operand++) {
        const void *handle = operand_get(op, operand);
        multiplies |= operand->use == OPERAND_WEIGHTS;
        if (!handle || operand->use == OPERAND_WEIGHTS || operand->use == OPERAND_VECTOR) continue;
        RowsShape shape;
        memcpy(&shape, handle, sizeof shape);
        if (is_listed(counted, handle)) continue;
        buffer_append(counted, (const void *)&handle, sizeof handle);
        size_t bytes = sizeof(float) * workload_row_capacity(workload, handle) * (shape.width + ROW_PADDING_FLOATS);
        info->row_bytes += bytes;
        if (shape.role == ROWS_OPERAND) info->operand_bytes += bytes;
    }
    const Rows *rows = op->kind == OP_CALL_HOST ? op->host.rows : op->input;
    if (op->kind != OP_CALL_HOST && !multiplies) return;
    size_t *widest = multiplies ? &info->staging_bytes : &info->passing_bytes;
    *widest = MAX(*widest, sizeof(float) * workload_row_capacity(workload, rows) * rows_width(rows));
}

static bool describe(const Tower *tower, const ModelInfo *counts, TowerInfo *info, Error *error) {
    const TowerSettings *settings = &tower->settings;
    const VisionInfo *vision = &settings->vision;
    const Config *stack = &settings->stack;
    int tiles = vision->tile_side ? CEIL_DIV(vision->longest_side, vision->tile_side) : 0, pieces = tiles * tiles + 1;
    int piece_pixels =
        MAX(vision->most_tokens * vision->token_side * vision->token_side, vision->tile_side * vision->tile_side);
    *info = (TowerInfo){.vision = *vision,
                        .image_rows = pieces * vision->most_tokens,
                        .pixel_bytes = 3 * (size_t)pieces * (size_t)piece_pixels,
                        .weight_bytes = counts->weight_bytes + vector_count(tower->positions.table) * sizeof(float),
                        .host_bytes = tower->host_bytes};
    snprintf(info->signature, sizeof info->signature, "tower %d %d %d %d %d %d %d %d %a %a", ARITHMETIC_VERSION,
             (int)vision->kind, stack->layers, stack->query_heads, stack->head_size, settings->patch_side,
             settings->merged_side, (int)counts->quantization, stack->epsilon, stack->rope.base);
    Buffer counted = {0};
    for (const Program *program = tower->workload.programs; program < tower->workload.programs + PROGRAM_COUNT;
         program++)
        for (int i = 0; i < program->count; i++) count_op(&tower->workload, &program->ops[i], &counted, info);
    bool ok = !counted.failed || FAIL_NO_MEMORY(error);
    buffer_free(&counted);
    return ok;
}

// With no back end, checks, counts and records the programs, but reads no weights. A tower suffers more from rounding
// than a model does, so it keeps 8 bits.
static bool read_tower(Tower *tower, const Checkpoint *files, const ModelInfo *model, TowerOptions options,
                       ModelInfo *counts, Error *error) {
    TowerSettings *settings = &tower->settings;
    if (!tower_read_settings(files, model, options.most_tokens, settings, error)) return false;
    tower->family = family_of(settings->vision.kind, settings->is_embedder);
    Loader loader = {.checkpoint = files,
                     .config = &settings->stack,
                     .backend = tower->backend,
                     .arena = &tower->arena,
                     .info = counts,
                     .error = error,
                     .quantization = options.quantization ? QUANTIZE_Q8 : QUANTIZE_NONE};
    find_trunk(&loader, tower->family);
    int tokens = settings->vision.most_tokens, patches = tokens * tower_token_patches(tower);
    tower->pixels = loader_rows(&loader, ROWS_RESIDUAL, tower_patch_width(settings));
    tower->positions.taps = loader_rows(&loader, ROWS_RESIDUAL, TAP_WIDTH);
    tower->residual = loader_rows(&loader, ROWS_RESIDUAL, settings->stack.hidden_size);
    tower->output = loader_rows(&loader, ROWS_RESIDUAL, settings->output_width);
    tower->places = tower_keep(tower, &loader, (size_t)patches * sizeof *tower->places);
    tower->rotations = tower_keep(tower, &loader, (size_t)patches * sizeof *tower->rotations);
    tower->family->load(tower, &loader);
    Workload *workload = &tower->workload;
    *workload = (Workload){.max_rows = patches, .max_spans = 1, .max_positions = patches, .max_projector_rows = tokens};
    return !loader.failed &&
           workload_record(workload, PROGRAM_VISION, tower->family->vision, tower, &tower->arena, error) &&
           workload_record(workload, PROGRAM_PROJECTOR, tower->family->projector, tower, &tower->arena, error);
}

bool tower_describe(const Checkpoint *files, const ModelInfo *model, TowerOptions options, TowerInfo *info,
                    Error *error) {
    Tower tower = {0};
    ModelInfo counts = {0};
    bool ok = read_tower(&tower, files, model, options, &counts, error) && describe(&tower, &counts, info, error);
    if (!ok) error_prefix(error, "%s", checkpoint_path(files));
    arena_free(&tower.arena);
    return ok;
}

Tower *tower_load(const Checkpoint *files, const ModelInfo *model, TowerOptions options, Backend *backend,
                  Error *error) {
    Tower *tower = calloc(1, sizeof *tower);
    if (!tower) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    tower->backend = backend;
    if (read_tower(tower, files, model, options, &(ModelInfo){0}, error) &&
        backend->table->prepare(backend, &tower->workload, error))
        return tower;
    tower_destroy(tower);
    return NULL;
}

void tower_destroy(Tower *tower) {
    if (!tower) return;
    arena_free(&tower->arena);
    free(tower);
}

static void place_patches(Tower *tower, ImageSize piece) {
    int side = tower->settings.merged_side, token_side = tower->settings.vision.token_side;
    int columns = piece.width / token_side;
    tower->grid = (ImageSize){columns * side, piece.height / token_side * side};
    assert(tower_patch_count(tower) <= tower->workload.max_rows);
    for (int i = 0; i < tower_patch_count(tower); i++) {
        int token = i / (side * side), within = i % (side * side);
        tower->places[i] = (ImageRow){.down = token / columns * side + within / side,
                                      .across = token % columns * side + within % side};
    }
}

// The overview follows the whole image's pixels.
static void find_piece(Tower *tower, const ImageLayout *layout, const uint8_t *pixels, int index) {
    ImageSize whole = layout->steps[layout->step_count - 1], piece = layout->piece;
    bool is_overview = layout->overview.width && index == layout->piece_count - 1;
    int columns = whole.width / piece.width;
    size_t top = (size_t)(index / columns) * piece.height, left = (size_t)(index % columns) * piece.width;
    tower->corner = pixels + 3 * (top * whole.width + left);
    tower->pixel_row_bytes = 3 * (size_t)(is_overview ? piece.width : whole.width);
}

static bool run(const Tower *tower, ProgramKind program, Span span, Error *error) {
    Step step = {.spans = &span, .span_count = 1, .row_count = span.row_count, .program = program};
    return backend_run(tower->backend, &step, error);
}

bool tower_encode(Tower *tower, const ImageLayout *layout, const uint8_t *pixels, float *rows,
                  const atomic_bool *is_unwanted, Error *error) {
    tower->is_unwanted = is_unwanted;
    place_patches(tower, layout->piece);
    Span patches = {.row_count = tower_patch_count(tower), .rotations = tower->rotations, .image_rows = tower->places};
    for (int i = 0; i < layout->piece_count; i++) {
        find_piece(tower, layout, pixels, i);
        tower->results = rows + (size_t)i * layout->piece_tokens * tower->settings.output_width;
        if (!run(tower, PROGRAM_VISION, patches, error) ||
            !run(tower, PROGRAM_PROJECTOR, (Span){.row_count = layout->piece_tokens}, error))
            return false;
    }
    return true;
}
