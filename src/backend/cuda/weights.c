#include "backend/cuda/weights.h"

#include "backend/cuda/repack.h"

#include <pthread.h>
#include <stdatomic.h>

#define BATCH_BYTES (512 * KIB)

typedef struct Uploader Uploader;

// One matrix on its way. Threads take batches of its tiles in turn.
typedef struct {
    const Device *device;
    const Tensor *tensor;
    const Matrix *matrix;
    Packing packing;
    int tile_count, batch_tiles;
    float *output_scales; // on the host
    atomic_int next_tile;
} Upload;

typedef struct {
    Upload *upload;
    Uploader *uploader;
    pthread_t thread;
    Error error;
} Worker;

static bool uploader_reserve(Uploader *uploader, size_t size, Error *error) {
    if (!uploader->stream &&
        !device_check(cudaStreamCreateWithFlags(&uploader->stream, cudaStreamNonBlocking), "create a stream", error))
        return false;
    if (size <= uploader->capacity) return true;
    device_free_pinned(uploader->buffer);
    uploader->buffer = device_allocate_pinned(size, error);
    uploader->capacity = uploader->buffer ? size : 0;
    return uploader->buffer;
}

static bool upload_batch(const Upload *upload, const Uploader *uploader, TensorRows *rows, int first, Error *error) {
    const Matrix *matrix = upload->matrix;
    int count = MIN(upload->batch_tiles, upload->tile_count - first);
    for (int i = 0; i < count; i++) {
        int first_row = (first + i) * TILE_OUTPUTS, row_count = MIN(TILE_OUTPUTS, matrix->outputs - first_row);
        if (!tensor_read_rows(upload->tensor, first_row, row_count, rows, error)) return false;
        repack_tile(upload->tensor, upload->packing, rows, row_count, uploader->buffer + (size_t)i * matrix->tile_bytes,
                    upload->output_scales + first_row);
    }
    cudaError_t status = cudaMemcpyAsync(matrix->tiles + (size_t)first * matrix->tile_bytes, uploader->buffer,
                                         (size_t)count * matrix->tile_bytes, cudaMemcpyHostToDevice, uploader->stream);
    if (status == cudaSuccess) status = cudaStreamSynchronize(uploader->stream);
    return device_check(status, "take in weights", error);
}

static void *work(void *argument) {
    Worker *worker = argument;
    Upload *upload = worker->upload;
    Error *error = &worker->error;
    TensorRows rows = {0};
    bool ok = device_enter(upload->device, error) &&
              uploader_reserve(worker->uploader, MAX(BATCH_BYTES, upload->matrix->tile_bytes), error) &&
              tensor_rows_create(&rows, upload->tensor, TILE_OUTPUTS, error);
    while (ok) {
        int first = atomic_fetch_add(&upload->next_tile, upload->batch_tiles);
        if (first >= upload->tile_count) break;
        ok = upload_batch(upload, worker->uploader, &rows, first, error);
    }
    if (!ok) atomic_store(&upload->next_tile, upload->tile_count);
    tensor_rows_destroy(&rows);
    return NULL;
}

// The calling thread is the first worker. If the system refuses a thread, the others do its share.
static bool run_workers(Weights *weights, Upload *upload, Error *error) {
    Worker workers[UPLOAD_THREADS_MAX];
    int wanted = MIN(weights->thread_count, CEIL_DIV(upload->tile_count, upload->batch_tiles)), count = 1;
    workers[0] = (Worker){.upload = upload, .uploader = &weights->uploaders[0]};
    for (; count < wanted; count++) {
        workers[count] = (Worker){.upload = upload, .uploader = &weights->uploaders[count]};
        if (pthread_create(&workers[count].thread, NULL, work, &workers[count]) != 0) break;
    }
    work(&workers[0]);
    for (int i = 1; i < count; i++) pthread_join(workers[i].thread, NULL);
    for (int i = 0; i < count; i++) {
        if (workers[i].error.status == STATUS_OK) continue;
        *error = workers[i].error;
        return false;
    }
    return true;
}

static bool copy_and_wait(const Device *device, void *to, const void *from, size_t size, Error *error) {
    cudaError_t status = cudaMemcpyAsync(to, from, size, cudaMemcpyHostToDevice, device->launch.stream);
    if (status == cudaSuccess) status = cudaStreamSynchronize(device->launch.stream);
    return device_check(status, "take in weights", error);
}

static bool upload_matrix(Weights *weights, const Tensor *tensor, Packing packing, Matrix *matrix, Error *error) {
    Device *device = weights->device;
    size_t tiles = (size_t)CEIL_DIV(matrix->outputs, TILE_OUTPUTS), scale_bytes = tiles * TILE_OUTPUTS * sizeof(float);
    size_t code_bytes = tiles * matrix->tile_bytes + 2 * (size_t)matrix->record_bytes;
    matrix->tiles = device_allocate_kept(device, code_bytes + scale_bytes, "weights", &weights->bytes, error);
    if (!matrix->tiles || !device_check(cudaStreamSynchronize(device->launch.stream), "clear memory", error))
        return false;
    matrix->output_scales = (float *)(void *)(matrix->tiles + code_bytes);

    Arena arena = {0};
    size_t batch_tiles = MIN(BATCH_BYTES / matrix->tile_bytes, CEIL_DIV(tiles, (size_t)weights->thread_count));
    Upload upload = {.device = device,
                     .tensor = tensor,
                     .matrix = matrix,
                     .packing = packing,
                     .tile_count = (int)tiles,
                     .batch_tiles = (int)MAX(batch_tiles, 1),
                     .output_scales = arena_alloc(&arena, scale_bytes)};
    bool ok = (upload.output_scales || FAIL_NO_MEMORY(error)) && run_workers(weights, &upload, error) &&
              copy_and_wait(device, matrix->output_scales, upload.output_scales, scale_bytes, error);
    arena_free(&arena);
    return ok;
}

Matrix *weights_add_matrix(Weights *weights, const Tensor *tensor, Error *error) {
    Packing packing;
    int index = packing_find(&tensor->layout, &packing);
    if (index < 0)
        return FAIL_NULL(error, STATUS_UNSUPPORTED, "%s: the GPU kernels cannot read %s of %d bits in groups of %d",
                         tensor->name, weight_type_name(tensor->type), tensor->layout.code_bits, tensor->layout.group);
    if (tensor->rows < 1 || tensor->rows > MATRIX_OUTPUTS_MAX || tensor->columns < 1 ||
        tensor->columns > MATRIX_COLUMNS_MAX)
        return FAIL_NULL(error, STATUS_TOO_LARGE, "%s is %lld by %lld, and the GPU kernels take 1 to %d by 1 to %d",
                         tensor->name, (long long)tensor->rows, (long long)tensor->columns, MATRIX_OUTPUTS_MAX,
                         MATRIX_COLUMNS_MAX);
    Matrix *matrix = ARENA_NEW(&weights->device->arena, Matrix, 1);
    if (!matrix) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *matrix = (Matrix){.tile_bytes = packing_tile_bytes(packing, (int)tensor->columns),
                       .outputs = (int)tensor->rows,
                       .columns = (int)tensor->columns,
                       .packing = index,
                       .record_bytes = packing_record_bytes(packing)};
    return upload_matrix(weights, tensor, packing, matrix, error) ? matrix : NULL;
}

Vector *weights_add_vector(Weights *weights, const float *values, size_t count, Error *error) {
    Device *device = weights->device;
    Vector *vector = ARENA_NEW(&device->arena, Vector, 1);
    if (!vector) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    size_t size = count * sizeof *values;
    *vector = (Vector){device_allocate_kept(device, size, "weights", &weights->bytes, error), count};
    return vector->values && copy_and_wait(device, vector->values, values, size, error) ? vector : NULL;
}

void weights_release_uploaders(Weights *weights) {
    for (Uploader *uploader = weights->uploaders; uploader < weights->uploaders + UPLOAD_THREADS_MAX; uploader++) {
        device_free_pinned(uploader->buffer);
        if (uploader->stream) device_warn(cudaStreamDestroy(uploader->stream), "destroy a stream");
        *uploader = (Uploader){0};
    }
}
