#include "model/vision/network.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define UNUSED __attribute__((unused))

enum { PATCH_ALIGNMENT = 64, FRAMES_MAX = 2 };

int tower_patch_width(const TowerSettings *settings) {
    return ROUND_UP(3 * settings->patch_side * settings->patch_side, PATCH_ALIGNMENT);
}

static bool take_pixels(void *context, float *values, UNUSED Error *error) {
    const Tower *tower = context;
    float levels[UINT8_MAX + 1];
    for (int i = 0; i <= UINT8_MAX; i++)
        levels[i] = (float)(tower->family->keeps_pixel_range ? i : 2 * i - UINT8_MAX) / UINT8_MAX;
    size_t side = (size_t)tower->settings.patch_side, run = 3 * side;
    size_t padding = (size_t)rows_width(tower->pixels) - side * run;
    for (const ImageRow *place = tower->places; place < tower->places + tower_patch_count(tower); place++) {
        const uint8_t *from = tower->corner + place->down * side * tower->pixel_row_bytes + place->across * run;
        for (size_t y = 0; y < side; y++, from += tower->pixel_row_bytes, values += run)
            for (size_t i = 0; i < run; i++) values[i] = levels[from[i]];
        values = (float *)memset(values, 0, padding * sizeof *values) + padding;
    }
    return true;
}

void tower_take_pixels(const Tower *tower, Pass *pass) {
    op_call_host(pass, &(HostCall){tower->pixels, false, true, take_pixels, (void *)tower});
}

static bool write_taps(void *context, float *values, UNUSED Error *error) {
    const Tower *tower = context;
    size_t width = (size_t)rows_width(tower->positions.taps);
    memset(values, 0, (size_t)tower_patch_count(tower) * width * sizeof *values);
    for (int i = 0; i < tower_patch_count(tower); i++)
        tower->family->find_taps(tower, tower->places[i].down, tower->places[i].across, values + i * width);
    return true;
}

void tower_add_positions(const Tower *tower, Pass *pass) {
    op_call_host(pass, &(HostCall){(Rows *)tower->positions.taps, false, true, write_taps, (void *)tower});
    op_look_up(pass, &tower->positions, tower->residual);
}

// NOLINTNEXTLINE(readability-non-const-parameter)
static bool check_wanted(void *context, UNUSED float *values, Error *error) {
    const Tower *tower = context;
    return !tower->is_unwanted || !atomic_load(tower->is_unwanted) ||
           FAIL(error, STATUS_BUSY, "the image is no longer wanted");
}

void tower_pause(const Tower *tower, Pass *pass) {
    op_call_host(pass, &(HostCall){(Rows *)tower->positions.taps, false, false, check_wanted, (void *)tower});
}

static bool give_output(void *context, float *values, UNUSED Error *error) { // NOLINT(readability-non-const-parameter)
    const Tower *tower = context;
    size_t tokens = (size_t)(tower_patch_count(tower) / tower_token_patches(tower));
    size_t width = (size_t)tower->settings.output_width;
    for (float *row = tower->results; row < tower->results + tokens * width; row += width, values += width) {
        memcpy(row, values, width * sizeof *row);
        if (tower->output_bias) add_row(row, tower->output_bias, width);
    }
    return true;
}

void tower_give_output(const Tower *tower, Pass *pass) {
    op_call_host(pass, &(HostCall){tower->output, true, false, give_output, (void *)tower});
}

void *tower_keep(Tower *tower, Loader *loader, size_t size) {
    tower->host_bytes += size;
    return loader->backend ? loader_allocate(loader, size) : NULL;
}

void tower_enter_layer(Loader *loader, const char *layers, int index) {
    snprintf(loader->prefix, sizeof loader->prefix, "%s%s.%d.", loader->trunk_prefix, loader->is_gguf ? "blk" : layers,
             index);
}

void tower_enter_projector(Loader *loader) {
    bool is_nested = str_starts_with(str_from(loader->trunk_prefix), STR("model."));
    snprintf(loader->prefix, sizeof loader->prefix, "%s", is_nested ? "model." : "");
}

// A convolution's kernel is [channel][frame][pixel] in PyTorch and GGUF, and [frame][pixel][channel] in MLX. Gemma's
// plain matrix is in the latter order too, until it is converted to GGUF.
static void add_patch_weights(const Tower *tower, Loader *loader, TensorName name, int rows, float *sums) {
    int pixels = tower->settings.patch_side * tower->settings.patch_side, width = tower_patch_width(&tower->settings);
    const Tensor *stored = loader_find(loader, name);
    int frames = stored && stored->rank == TENSOR_RANK_MAX ? FRAMES_MAX : 1, columns = 3 * frames * pixels;
    bool has_channels_last = stored && !loader->is_gguf && (stored->rank <= 2 || stored->columns == 3);
    float *values = sums ? loader_borrow(loader, (size_t)rows * columns * sizeof *values) : NULL;
    if (loader_read_floats(loader, name, rows * columns, values) && values) {
        for (size_t row = 0; row < (size_t)rows; row++)
            for (int i = 0; i < columns; i++)
                sums[row * width + (has_channels_last ? i % (3 * pixels) : i % pixels * 3 + i / (frames * pixels))] +=
                    values[row * columns + i];
    }
    free(values);
}

float *tower_read_patch_weights(const Tower *tower, Loader *loader, TensorName name, int rows) {
    size_t size = (size_t)rows * (size_t)tower_patch_width(&tower->settings) * sizeof(float);
    float *sums = loader->backend ? loader_borrow(loader, size) : NULL;
    if (sums) memset(sums, 0, size);
    add_patch_weights(tower, loader, name, rows, sums);
    if (loader->is_gguf && tower->family->has_two_frames)
        add_patch_weights(tower, loader, TENSOR_OF(name, "1"), rows, sums);
    return sums;
}

Projection tower_load_patches(const Tower *tower, Loader *loader, bool has_bias) {
    int outputs = loader->config->hidden_size;
    size_t counted = loader->info->weight_bytes;
    float *weights = tower_read_patch_weights(tower, loader, WEIGHT_OF(tower->family->patches), outputs);
    Tensor held = tensor_in_memory("the patches' embedding", WEIGHT_F32, (WeightLayout){.floats = FLOAT_F32}, outputs,
                                   tower_patch_width(&tower->settings), weights);
    loader->info->weight_bytes = counted + held.stored_bytes;
    Projection projection = {.part_count = 1, .parts = {{loader_hand_over(loader, &held), .output = tower->residual}}};
    free(weights);
    if (has_bias) projection.parts->bias = load_vector(loader, BIAS_OF(tower->family->patches), outputs);
    return projection;
}

// Each axis has half of the pairs, with the frequencies of a head of half the size.
Attention tower_load_attention(Loader *loader, bool rotates) {
    Attention attention = load_shared_attention(loader, false);
    attention.sees_ahead = true;
    attention.rope = (Rope){0};
    if (!rotates) return attention;
    int pairs = attention.head_size / 2, each = pairs / 2;
    float frequencies[HEAD_SIZE_MAX / 2];
    for (int i = 0; i < pairs; i++) frequencies[i] = (float)pow(loader->config->rope.base, -(double)(i % each) / each);
    attention.rope = (Rope){loader_vector(loader, frequencies, pairs), pairs, .magnitude = 1, .axes = ROPE_HALVES};
    return attention;
}
