#include "backend/disk/stored_expert.h"

#include "formats/schemes/storage.h"
#include "formats/tensor_view.h"

// Large enough for a disk, and small enough to stay in a core's cache while it is packed.
#define PIECE_BYTES (384 * KIB)

typedef struct OpenFile {
    DirectFile *file;
    struct OpenFile *older;
} OpenFile;

void expert_files_close(ExpertFiles *files) {
    for (const OpenFile *open = files->newest_file; open; open = open->older) direct_file_close(open->file);
    arena_free(&files->arena);
}

static const DirectFile *keep_open(ExpertFiles *files, const TensorBytes *bytes, Error *error) {
    for (const OpenFile *open = files->newest_file; open; open = open->older)
        if (direct_file_is(open->file, bytes->descriptor)) return open->file;
    OpenFile *open = ARENA_NEW(&files->arena, OpenFile, 1);
    if (!open) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *open = (OpenFile){direct_file_open(bytes->descriptor, bytes->path, error), files->newest_file};
    if (open->file) files->newest_file = open;
    return open->file;
}

static size_t staging_bytes(const Tensor *tensor, int piece_rows) {
    size_t most = 0;
    for (int64_t first = 0; first < tensor->rows; first += piece_rows) {
        Tensor piece = tensor_view_rows(tensor, first, MIN(piece_rows, tensor->rows - first));
        TensorExtent extents[TENSOR_EXTENTS_MAX];
        size_t size = 0;
        for (int part = tensor_extents(&piece, extents); part-- > 0;) size += direct_buffer_bytes(extents[part].size);
        most = MAX(most, size);
    }
    return most;
}

static const Tensor *expert_tensor(const ExpertWeights *weights, int expert, int index) {
    return (index == 0 ? weights->gate : index == 1 ? weights->up : weights->down) + expert;
}

static bool describe_matrix(ExpertShape *shape, int index, const Tensor *tensor, Error *error) {
    int panel_outputs = shape->packing->panel_outputs;
    size_t packed_bytes;
    if (!shape->packing->measure(tensor, panel_outputs, &packed_bytes, error)) return false;
    int outputs = (int)tensor->rows, panel_count = CEIL_DIV(outputs, panel_outputs);
    int pieces = MAX((int)CEIL_DIV(tensor->stored_bytes, PIECE_BYTES), CEIL_DIV(outputs, PIECE_ROWS_MAX));
    int panels = storage_is_transposed(tensor->storage) ? panel_count : CEIL_DIV(panel_count, pieces);
    shape->matrices[index].tensor = (Tensor){.name = "an expert",
                                             .type = tensor->type,
                                             .layout = tensor->layout,
                                             .storage = tensor->storage,
                                             .rank = 2,
                                             .rows = tensor->rows,
                                             .columns = tensor->columns};
    shape->matrices[index].piece_panels = panels;
    shape->piece_count += shape->matrices[index].piece_count = CEIL_DIV(panel_count, panels);
    shape->matrices[index].first_byte = shape->slot_bytes;
    shape->slot_bytes += ROUND_UP(packed_bytes, 64);
    shape->stored_bytes += tensor->stored_bytes;
    shape->staging_bytes = MAX(shape->staging_bytes, staging_bytes(tensor, panels * panel_outputs));
    return true;
}

static bool locate_matrix(StoredExpert *expert, int index, Tensor tensor, ExpertFiles *files, Error *error) {
    const Tensor *first = &expert->shape->matrices[index].tensor;
    if (tensor.type != first->type || !storage_is_alike(tensor.storage, first->storage))
        return FAIL(error, STATUS_UNSUPPORTED, "%s is stored in another type than its layer's first", tensor.name);
    if (tensor.data.memory || tensor.is_converted)
        return FAIL(error, STATUS_UNSUPPORTED, "%s cannot stream, since it is not read as it is from a file",
                    tensor.name);
    TensorExtent extents[TENSOR_EXTENTS_MAX];
    for (int part = 0, count = tensor_extents(&tensor, extents); part < count; part++) {
        expert->matrices[index].parts[part].offset = extents[part].at.offset;
        expert->matrices[index].parts[part].file = keep_open(files, &extents[part].at, error);
        if (!expert->matrices[index].parts[part].file) return false;
    }
    if (!tensor.factors) return true;
    size_t size = (size_t)CEIL_DIV(tensor.rows, tensor.factor_rows) * sizeof(float);
    expert->matrices[index].factors = arena_copy(&files->arena, tensor.factors, size);
    expert->matrices[index].factor_rows = tensor.factor_rows;
    return expert->matrices[index].factors || FAIL_NO_MEMORY(error);
}

const StoredLayer *expert_files_add(ExpertFiles *files, const ExpertWeights *weights, Error *error) {
    StoredLayer *layer = arena_alloc(&files->arena, sizeof *layer + (size_t)weights->count * sizeof *layer->experts);
    if (!layer) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    layer->shape.packing = &files->packing;
    layer->count = weights->count;
    layer->older = files->newest_layer;
    layer->index = layer->older ? layer->older->index + 1 : 0;
    for (int index = 0; index < EXPERT_MATRICES; index++) {
        if (index == 1 && !weights->up) continue;
        if (!describe_matrix(&layer->shape, index, expert_tensor(weights, 0, index), error)) return NULL;
        for (int i = 0; i < weights->count; i++) {
            layer->experts[i].shape = &layer->shape;
            if (!locate_matrix(&layer->experts[i], index, *expert_tensor(weights, i, index), files, error)) return NULL;
        }
    }
    return files->newest_layer = layer;
}

bool expert_piece_read(const StoredExpert *expert, int index, uint8_t *slot, uint8_t *staging, ExpertPiece *piece,
                       Error *error) {
    const ExpertShape *shape = expert->shape;
    int m = 0;
    for (; index >= shape->matrices[m].piece_count; m++) index -= shape->matrices[m].piece_count;
    Tensor *tensor = &piece->tensor;
    *tensor = shape->matrices[m].tensor;
    piece->matrix = slot + shape->matrices[m].first_byte;
    piece->outputs = (int)tensor->rows;
    piece->panel_outputs = shape->packing->panel_outputs;
    piece->first_panel = index * shape->matrices[m].piece_panels;
    int first_row = piece->first_panel * piece->panel_outputs;
    int rows = MIN(shape->matrices[m].piece_panels * piece->panel_outputs, piece->outputs - first_row);
    *tensor = tensor_view_rows(tensor, first_row, rows);
    TensorExtent extents[TENSOR_EXTENTS_MAX];
    for (int part = 0, count = tensor_extents(tensor, extents); part < count; part++) {
        uint64_t offset = expert->matrices[m].parts[part].offset + extents[part].at.offset;
        size_t size = extents[part].size;
        const void *bytes = direct_file_read(expert->matrices[m].parts[part].file, offset, size, staging, error);
        if (!bytes) return false;
        *tensor_part(tensor, part) = (TensorBytes){.memory = bytes};
        staging += direct_buffer_bytes(size);
    }
    if (!expert->matrices[m].factors) return true;
    for (int row = 0; row < tensor->rows; row++)
        piece->factors[row] = expert->matrices[m].factors[(first_row + row) / expert->matrices[m].factor_rows];
    tensor->factors = piece->factors;
    tensor->factor_rows = 1;
    return true;
}
