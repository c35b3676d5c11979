#include "backend/cuda/fp8/weights.h"

#include "backend/cuda/driver.h"
#include "backend/cuda/weights/weights.h"

#include <stdlib.h>

enum { PIECE_BYTES = 16, NAN_CODE = 0x7f };

typedef struct {
    const Tensor *tensor;
    Fp8Scaling scaling;
    int blocks;
    float *block_scales, *output_scales; // gathered on the host, and sent after the codes
} Source;

// The tensor cores would spread E4M3's NaN, which the other kernels read as a number, so it becomes the largest code.
static void copy_codes(uint8_t *restrict to, const uint8_t *restrict from) {
    for (int i = 0; i < PIECE_BYTES; i++) to[i] = (uint8_t)(from[i] - ((from[i] & NAN_CODE) == NAN_CODE));
}

// Packs FP8_OUTPUT_UNIT lines of a tile. `rows` holds their outputs, or is NULL past the matrix's last.
static void pack_lines(const Source *source, const TensorRows *rows, uint8_t *lines) {
    bool is_bf16 = source->scaling == FP8_BESIDE_AS_BF16;
    size_t row_bytes = (size_t)source->tensor->columns * (is_bf16 ? 2 : 1);
    const uint8_t *bytes = !rows ? NULL : is_bf16 ? rows->floats : rows->codes;
    for (size_t block = 0; block < (size_t)source->blocks; block++) {
        for (size_t line = 0; line < FP8_OUTPUT_UNIT; line++) {
            uint8_t *to = lines + (block * FP8_TILE + line) * FP8_BLOCK;
            size_t first = block * FP8_BLOCK, count = bytes ? MIN(row_bytes - first, FP8_BLOCK) : 0;
            if (count < FP8_BLOCK) memset(to, 0, FP8_BLOCK);
            for (size_t i = 0; i < count; i += PIECE_BYTES) {
                const uint8_t *from = bytes + (size_t)fp8_line_output((int)line) * row_bytes + first + i;
                if (is_bf16)
                    memcpy(to + (i ^ line % 8 * PIECE_BYTES), from, MIN(count - i, PIECE_BYTES));
                else
                    copy_codes(to + (i ^ line % 8 * PIECE_BYTES), from);
            }
        }
    }
}

static void keep_scales(const Source *source, const TensorRows *rows, int first_output) {
    const float *scales = rows->scales;
    size_t group = (size_t)source->tensor->layout.group, columns = (size_t)source->tensor->columns;
    float *block_scales = source->block_scales + (size_t)(first_output / FP8_STRIP) * (size_t)source->blocks;
    for (size_t i = 0; i < (size_t)source->blocks; i++)
        block_scales[i] = source->scaling == FP8_BY_BLOCK ? scales[i * FP8_BLOCK / group] : 1;
    for (size_t i = 0; source->scaling == FP8_BY_OUTPUT && i < FP8_OUTPUT_UNIT; i++)
        source->output_scales[(size_t)first_output + i] = scales[i * columns / group];
}

static bool pack_strips(const void *context, int first, int count, uint8_t *strips, Error *error) {
    const Source *source = context;
    TensorRows rows = {0};
    bool ok = tensor_rows_create(&rows, source->tensor, FP8_OUTPUT_UNIT, error);
    for (size_t done = 0; ok && done < (size_t)count * FP8_STRIP; done += FP8_OUTPUT_UNIT) {
        int output = first * FP8_STRIP + (int)done;
        bool exists = output < source->tensor->rows;
        ok = !exists || tensor_read_rows(source->tensor, output, FP8_OUTPUT_UNIT, &rows, error);
        size_t line = done / FP8_TILE * (size_t)source->blocks * FP8_TILE + done % FP8_TILE;
        if (ok) pack_lines(source, exists ? &rows : NULL, strips + line * FP8_BLOCK);
        if (ok && exists) keep_scales(source, &rows, output);
    }
    tensor_rows_destroy(&rows);
    return ok;
}

static bool upload(Uploader *uploader, const Tensor *tensor, Fp8Weights *weights, Error *error) {
    Fp8Scaling scaling = fp8_scaling(tensor);
    bool is_bf16 = scaling == FP8_BESIDE_AS_BF16;
    size_t blocks = (size_t)CEIL_DIV(tensor->columns, is_bf16 ? FP8_BF16_BLOCK : FP8_BLOCK);
    size_t strips = (size_t)CEIL_DIV(tensor->rows, FP8_STRIP);
    size_t strip_bytes = blocks * FP8_STRIP * FP8_BLOCK, code_bytes = strips * strip_bytes;
    size_t outputs = scaling == FP8_BY_OUTPUT ? strips * FP8_STRIP : 0;
    size_t scale_bytes = (outputs + strips * blocks) * sizeof(float);
    GpuMemory memory;
    if (!upload_allocate(uploader, code_bytes + scale_bytes, "weights", &memory, error)) return false;
    GpuMemory scale_memory = gpu_memory_slice(memory, code_bytes, scale_bytes);
    const float *on_device = cuda_pointer(scale_memory);
    *weights = (Fp8Weights){(int)tensor->rows,          cuda_pointer(memory), on_device + outputs,
                            outputs ? on_device : NULL, (int)blocks,          is_bf16};

    float *scales = calloc(1, scale_bytes);
    if (!scales) return FAIL_NO_MEMORY(error);
    Source source = {tensor, scaling, (int)blocks, scales + outputs, scales};
    bool ok = upload_pieces(uploader, &(Upload){memory, strip_bytes, (int)strips, pack_strips, &source}, error) &&
              upload_bytes(uploader, scale_memory, scales, error);
    free(scales);
    return ok;
}

Matrix *fp8_add_matrix(Uploader *uploader, const Tensor *tensor, Error *error) {
    Fp8Matrix *added = ARENA_NEW(&uploader->gpu->arena, Fp8Matrix, 1);
    if (!added) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (!weights_describe(tensor, &added->matrix, error)) return NULL;
    added->matrix.packing = PACKING_FP8_LINES;
    return upload(uploader, tensor, &added->weights, error) ? &added->matrix : NULL;
}
