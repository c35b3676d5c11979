#include "backend/cuda/weights/weights.h"

#include "backend/cuda/driver.h"
#include "backend/cuda/weights/repack.h"

#include <stdlib.h>

bool weights_repack(const Tensor *tensor, const Matrix *matrix, int first_tile, int tile_count, uint8_t *tiles,
                    float *output_scales, Error *error) {
    Packing packing = packing_numbered(matrix->packing);
    TensorRows rows = {0};
    bool ok = tensor_rows_create(&rows, tensor, TILE_OUTPUTS, error);
    for (int i = 0; ok && i < tile_count; i++, tiles += matrix->tile_bytes, output_scales += TILE_OUTPUTS) {
        int first_row = (first_tile + i) * TILE_OUTPUTS, row_count = MIN(TILE_OUTPUTS, (int)tensor->rows - first_row);
        ok = tensor_read_rows(tensor, first_row, row_count, &rows, error);
        if (ok) repack_tile(tensor, packing, &rows, row_count, tiles, output_scales);
    }
    tensor_rows_destroy(&rows);
    return ok;
}

typedef struct {
    const Tensor *tensor;
    const Matrix *matrix;
    float *output_scales; // gathered on the host, and sent after the tiles
} MatrixSource;

static bool repack_tiles(const void *context, int first, int count, uint8_t *tiles, Error *error) {
    const MatrixSource *source = context;
    return weights_repack(source->tensor, source->matrix, first, count, tiles,
                          source->output_scales + (size_t)first * TILE_OUTPUTS, error);
}

static bool upload_matrix(Uploader *uploader, const Tensor *tensor, Matrix *matrix, Error *error) {
    size_t tiles = (size_t)CEIL_DIV(matrix->outputs, TILE_OUTPUTS), scale_bytes = tiles * TILE_OUTPUTS * sizeof(float);
    size_t code_bytes = tiles * matrix->tile_bytes + 2 * (size_t)matrix->record_bytes;
    GpuMemory memory;
    if (!upload_allocate(uploader, code_bytes + scale_bytes, "weights", &memory, error)) return false;
    GpuMemory scales = gpu_memory_slice(memory, code_bytes, scale_bytes);
    matrix->tiles = cuda_pointer(memory);
    matrix->output_scales = cuda_pointer(scales);

    MatrixSource source = {tensor, matrix, calloc(1, scale_bytes)};
    if (!source.output_scales) return FAIL_NO_MEMORY(error);
    Upload upload = {memory, matrix->tile_bytes, (int)tiles, repack_tiles, &source};
    bool ok = upload_pieces(uploader, &upload, error) && upload_bytes(uploader, scales, source.output_scales, error);
    free(source.output_scales);
    return ok;
}

static void set_packing(Matrix *matrix, int index) {
    matrix->packing = index;
    matrix->tile_bytes = packing_tile_bytes(packing_numbered(index), matrix->columns);
    matrix->record_bytes = packing_record_bytes(packing_numbered(index));
}

bool weights_describe(const Tensor *tensor, Matrix *matrix, Error *error) {
    Packing packing;
    int index = packing_find(&tensor->layout, &packing);
    if (index < 0)
        return FAIL(error, STATUS_UNSUPPORTED, "%s: the GPU kernels cannot read %s of %d bits in groups of %d",
                    tensor->name, weight_type_name(tensor->type), tensor->layout.code_bits, tensor->layout.group);
    if (tensor->rows < 1 || tensor->rows > MATRIX_OUTPUTS_MAX || tensor->columns < 1 ||
        tensor->columns > MATRIX_COLUMNS_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "%s is %lld by %lld, and the GPU kernels take 1 to %d by 1 to %d",
                    tensor->name, (long long)tensor->rows, (long long)tensor->columns, MATRIX_OUTPUTS_MAX,
                    MATRIX_COLUMNS_MAX);
    *matrix = (Matrix){.outputs = (int)tensor->rows, .columns = (int)tensor->columns};
    set_packing(matrix, index);
    return true;
}

void weights_choose_width(const Uploader *uploader, Matrix *matrix) {
    if (uploader->widens_grids) set_packing(matrix, packing_widen(matrix->packing));
}

Matrix *weights_add_matrix(Uploader *uploader, const Tensor *tensor, Error *error) {
    Matrix *matrix = ARENA_NEW(&uploader->gpu->arena, Matrix, 1);
    if (!matrix) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (!weights_describe(tensor, matrix, error)) return NULL;
    weights_choose_width(uploader, matrix);
    return upload_matrix(uploader, tensor, matrix, error) ? matrix : NULL;
}

Vector *weights_add_vector(Uploader *uploader, const float *values, size_t count, Error *error) {
    Vector *vector = ARENA_NEW(&uploader->gpu->arena, Vector, 1);
    if (!vector) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    GpuMemory memory;
    if (!upload_constants(uploader, values, count * sizeof *values, &memory, error)) return NULL;
    *vector = (Vector){.count = count, .values = cuda_pointer(memory)};
    return vector;
}
