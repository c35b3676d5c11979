#include "model/blocks/loader.h"

#include "backend/cpu/weights/panels.h"
#include "backend/fp8_scaling.h"
#include "base/os/file.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void write_full_name(const Loader *loader, TensorName name, char out[NAME_MAX_BYTES]) {
    const char *start = "", *rest = loader->is_gguf ? name.gguf : name.safetensors;
    for (const Renaming *renaming = loader->renamings; !loader->is_gguf && renaming && renaming->from; renaming++) {
        if (!str_starts_with(str_from(rest), str_from(renaming->from))) continue;
        start = renaming->to;
        rest += strlen(renaming->from);
        break;
    }
    snprintf(out, NAME_MAX_BYTES, "%s%s%s", loader->prefix, start, rest);
}

const Tensor *loader_find(const Loader *loader, TensorName name) {
    char full_name[NAME_MAX_BYTES];
    write_full_name(loader, name, full_name);
    return checkpoint_tensor(loader->checkpoint, full_name);
}

void loader_enter_trunk(Loader *loader) {
    loader->layer = NULL;
    snprintf(loader->prefix, sizeof loader->prefix, "%s", loader->trunk_prefix);
}

void loader_enter_layer(Loader *loader, int layer) {
    loader->layer = loader->placement ? &loader->info->each_layer[layer] : NULL;
    snprintf(loader->prefix, sizeof loader->prefix, "%s%s.%d.", loader->trunk_prefix,
             loader->is_gguf ? "blk" : "layers", layer);
}

void loader_enter_head(Loader *loader) {
    loader->layer = NULL;
    bool nested = str_starts_with(str_from(loader->trunk_prefix), STR("language_model."));
    snprintf(loader->prefix, sizeof loader->prefix, "%s", nested ? "language_model." : "");
}

void loader_begin(Loader *loader) {
    // Multimodal checkpoints, their MLX conversions, and text-only ones.
    static const char *const trunk_prefixes[] = {"model.language_model.", "model.text_model.", "language_model.model.",
                                                 "language_model.", "model."};
    loader->is_gguf = checkpoint_gguf(loader->checkpoint) != NULL;
    for (size_t i = 0; i < COUNT_OF(trunk_prefixes); i++) {
        loader->trunk_prefix = loader->is_gguf ? "" : trunk_prefixes[i];
        loader_enter_trunk(loader);
        if (loader_find(loader, (TensorName){"token_embd.weight", "embed_tokens.weight"})) break;
    }
}

static void *checked(Loader *loader, void *result) {
    if (!result) loader->failed = true;
    return result;
}

static void *checked_memory(Loader *loader, void *memory) {
    if (!memory && !loader->failed) error_set(loader->error, STATUS_NO_MEMORY, "out of memory");
    return checked(loader, memory);
}

void *loader_allocate(Loader *loader, size_t size) {
    return checked_memory(loader, arena_alloc(loader->arena, size));
}

void *loader_borrow(Loader *loader, size_t size) {
    return checked_memory(loader, malloc(size));
}

void loader_refuse(Loader *loader, TensorName name) {
    const Tensor *tensor = loader_find(loader, name);
    if (!tensor || loader->failed) return;
    error_set(loader->error, STATUS_UNSUPPORTED, "models with the tensor %s are not supported", tensor->name);
    loader->failed = true;
}

static void count_weights(const Loader *loader, size_t added, size_t removed) {
    loader->info->weight_bytes += added - removed;
    if (loader->loaded_bytes) *loader->loaded_bytes += added - removed;
    if (loader->layer) loader->layer->weight_bytes += added - removed;
    if (loader->layer && loader->in_moe) loader->layer->moe_bytes += added - removed;
}

static int layer_index(const Loader *loader) {
    return (int)(loader->layer - loader->info->each_layer);
}

// The back end, ready to put the next weights where the placement says.
static Backend *placed_backend(const Loader *loader) {
    Backend *backend = loader->backend;
    if (!backend->part_count) return backend;
    int part = 0;
    if (loader->layer)
        part = (loader->in_moe ? placement_moe_part : placement_layer_part)(loader->placement, layer_index(loader));
    backend->table->choose_part(backend, part);
    return backend;
}

// `rows` of 0 takes any shape with that many values: formats differ in how they nest a convolution's.
static const Tensor *require(Loader *loader, TensorName name, int64_t rows, int64_t columns) {
    if (loader->failed) return NULL;
    char full_name[NAME_MAX_BYTES];
    write_full_name(loader, name, full_name);
    const Tensor *tensor =
        checked(loader, (void *)checkpoint_require_tensor(loader->checkpoint, full_name, loader->error));
    if (!tensor) return NULL;
    int64_t count = tensor->rows * tensor->columns;
    if (rows ? tensor->rows != rows || tensor->columns != columns : count != columns)
        return checked(loader, FAIL_NULL(loader->error, STATUS_INVALID,
                                         "the tensor %s is %" PRId64 " x %" PRId64 ", but the settings need %" PRId64
                                         " x %" PRId64,
                                         full_name, tensor->rows, tensor->columns, MAX(rows, 1), columns));
    if (loader->load_order) buffer_append(loader->load_order, (const void *)&tensor, sizeof(const Tensor *));
    loader->info->parameters += (uint64_t)count;
    count_weights(loader, tensor->stored_bytes, 0);
    loader->info->type_bytes[tensor->type] += tensor->stored_bytes;
    return tensor;
}

// A vocabulary's rows suffer most from rounding, so they keep 6 bits, as in published files. A drafter only guesses.
static int quantized_bits(const Loader *loader, const Tensor *tensor) {
    if (loader->quantization == QUANTIZE_Q8) return 8;
    return loader->placement && !loader->layer && tensor->rows == loader->config->vocabulary ? 6 : 4;
}

// A GGUF file may give any matrix a factor. Those of experts can be part of the model instead.
static void refuse_unread_factor(Loader *loader, TensorName name, const Tensor *tensor) {
    if (!loader->is_gguf || tensor->factors || loader->in_moe || !str_ends_with(str_from(name.gguf), STR(".weight")))
        return;
    char factor[NAME_MAX_BYTES];
    snprintf(factor, sizeof factor, "%.*sscale", (int)(strlen(name.gguf) - strlen("weight")), name.gguf);
    loader_refuse(loader, (TensorName){factor, NULL});
}

Tensor loader_matrix(Loader *loader, TensorName name, int rows, int columns) {
    const Tensor *stored = require(loader, name, rows, columns);
    if (!stored) return (Tensor){0};
    refuse_unread_factor(loader, name, stored);
    if (!loader->quantization || !quantize_applies(stored)) return *stored;
    Tensor held = quantize_on_read(stored, quantized_bits(loader, stored));
    count_weights(loader, held.stored_bytes, stored->stored_bytes);
    loader->info->type_bytes[stored->type] -= stored->stored_bytes;
    loader->info->type_bytes[held.type] += held.stored_bytes;
    loader->info->experts.are_converted |= loader->in_moe;
    loader->info->quantization = loader->quantization;
    return held;
}

// A model that is only described has handles too, so that its programs can be recorded and checked.
static void *keep_shape(Loader *loader, const void *shape, size_t size) {
    return checked_memory(loader, arena_copy(loader->arena, shape, size));
}

// Counts what of the matrix could stay in RAM, and returns the share that does. A drafter's never does.
static int spilled_share(const Loader *loader, const Tensor *matrix, bool is_table) {
    if (!loader->placement || !panels_are_integers(matrix->layout)) return 0;
    *(is_table ? &loader->info->table_bytes : &loader->info->spillable_bytes) += matrix->stored_bytes;
    if (loader->layer) loader->layer->spillable_bytes += matrix->stored_bytes;
    if (is_table) return loader->placement->spills_tables ? WHOLE_SHARE : 0;
    return loader->placement->spilled_share;
}

void *loader_hold(Loader *loader, Tensor *matrix) {
    void *bytes = NULL;
    if (loader->backend && !loader->failed && !tensor_hold(matrix, &bytes, loader->error)) loader->failed = true;
    return bytes;
}

static const Matrix *hand_over(Loader *loader, const Tensor *matrix, bool is_table) {
    if (loader->failed) return NULL;
    int share = spilled_share(loader, matrix, is_table);
    Tensor held = *matrix;
    held.is_layer_projection = loader->layer && !loader->in_moe && !is_table;
    if (held.type == WEIGHT_FP8 && fp8_scaling(&held)) loader->info->has_fp8_projections = true;
    if (!loader->backend)
        return keep_shape(loader, &(MatrixShape){(int)matrix->rows, (int)matrix->columns}, sizeof(MatrixShape));
    if (loader->backend->has_int8) loader->backend->table->choose_spill(loader->backend, share);
    void *bytes = loader_hold(loader, &held); // once, for all the back end's threads
    if (loader->failed) return NULL;
    Matrix *created = loader->backend->table->matrix_create(placed_backend(loader), &held, loader->error);
    free(bytes);
    return checked(loader, created);
}

const Matrix *loader_hand_over(Loader *loader, const Tensor *matrix) {
    return hand_over(loader, matrix, false);
}

const Matrix *loader_hand_over_table(Loader *loader, const Tensor *table) {
    return hand_over(loader, table, true);
}

const Matrix *load_matrix(Loader *loader, TensorName name, int outputs, int inputs) {
    Tensor held = loader_matrix(loader, name, outputs, inputs);
    return loader_hand_over(loader, &held);
}

const Experts *loader_experts(Loader *loader, ExpertWeights weights) {
    if (loader->failed) return NULL;
    if (!loader->backend)
        return keep_shape(loader, &(ExpertsShape){weights.count, (int)weights.gate->columns}, sizeof(ExpertsShape));
    weights.streams = loader->layer && layer_index(loader) < loader->placement->streamed_layers;
    return checked(loader, loader->backend->table->experts_create(placed_backend(loader), &weights, loader->error));
}

static bool read_stored_bytes(const Tensor *tensor, void *bytes, Error *error) {
    if (tensor->is_converted) return quantize_store(tensor, bytes, error);
    if (weight_type_is_mlx(tensor->type) || tensor->factors)
        return FAIL(error, STATUS_UNSUPPORTED, "the tensor %s cannot be read as %s", tensor->name,
                    weight_type_name(tensor->type));
    return file_read_at(tensor->data.descriptor, tensor->data.path, tensor->data.offset, bytes, tensor->stored_bytes,
                        error);
}

Tensor load_host_table(Loader *loader, TensorName name, int rows, int columns) {
    Tensor tensor = loader_matrix(loader, name, rows, columns);
    if (loader->failed) return tensor;
    void *bytes = loader->backend ? loader_allocate(loader, tensor.stored_bytes) : NULL;
    if (bytes && !read_stored_bytes(&tensor, bytes, loader->error)) loader->failed = true;
    return tensor_in_memory(name.safetensors, tensor.type, tensor.layout, rows, columns, bytes);
}

bool loader_read_matrix(Loader *loader, TensorName name, int rows, int columns, float *out) {
    const Tensor *tensor = require(loader, name, rows, columns);
    if (tensor && out && !tensor_read_floats(tensor, 0, tensor->rows, out, loader->error)) loader->failed = true;
    return !loader->failed;
}

bool loader_read_floats(Loader *loader, TensorName name, int count, float *out) {
    return loader_read_matrix(loader, name, 0, count, out);
}

float loader_mean(Loader *loader, TensorName name) {
    const Tensor *tensor = loader->failed ? NULL : loader_find(loader, name);
    size_t count = tensor ? (size_t)(tensor->rows * tensor->columns) : 0;
    float *values = count ? loader_borrow(loader, count * sizeof *values) : NULL;
    if (!values) return NAN;
    if (!tensor_read_floats(tensor, 0, tensor->rows, values, loader->error)) loader->failed = true;
    double sum = 0;
    for (size_t i = 0; !loader->failed && i < count; i++) sum += values[i];
    free(values);
    return (float)(sum / (double)count);
}

const Vector *loader_vector(Loader *loader, const float *values, int count) {
    if (loader->failed) return NULL;
    if (!loader->backend) return keep_shape(loader, &(VectorShape){(size_t)count}, sizeof(VectorShape));
    return checked(loader,
                   loader->backend->table->vector_create(loader->backend, values, (size_t)count, loader->error));
}

const Vector *load_mapped_vector(Loader *loader, TensorName name, int count, float (*map)(float)) {
    if (!loader->backend) {
        require(loader, name, 0, count);
        return loader_vector(loader, NULL, count);
    }
    float *values = loader_borrow(loader, (size_t)count * sizeof *values);
    const Vector *vector = NULL;
    if (values && loader_read_floats(loader, name, count, values)) {
        for (int i = 0; map && i < count; i++) values[i] = map(values[i]);
        vector = loader_vector(loader, values, count);
    }
    free(values);
    return vector;
}

const Vector *load_vector(Loader *loader, TensorName name, int count) {
    return load_mapped_vector(loader, name, count, NULL);
}

static float add_one(float value) {
    return value + 1;
}

static bool lacks_one(const Loader *loader, TensorName name) {
    for (const char *const *bare = loader->bare_norms; bare && *bare; bare++)
        if (strcmp(*bare, name.safetensors) == 0) return true;
    return loader->norms_lack_one && !loader->bare_norms;
}

Norm load_norm(Loader *loader, TensorName name, int count) {
    return (Norm){load_mapped_vector(loader, name, count, lacks_one(loader, name) ? add_one : NULL),
                  loader->config->epsilon};
}

Rows *loader_rows(Loader *loader, RowsRole role, int width) {
    if (loader->failed) return NULL;
    if (role == ROWS_OPERAND) loader->info->widest_operand = MAX(loader->info->widest_operand, width);
    if (!loader->backend) return keep_shape(loader, &(RowsShape){role, width}, sizeof(RowsShape));
    return checked(loader, loader->backend->table->rows_create(loader->backend, role, width, loader->error));
}
