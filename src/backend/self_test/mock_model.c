#include "backend/self_test/mock_model.h"

#include "base/half.h"

#include <math.h>
#include <stdlib.h>

#define CODE_MEAN 7.5F        // of random 4-bit codes
#define CODE_DEVIATION 4.6F   // likewise
#define Q4_K_DEVIATION 258.0F // of subscale * code - CODE_MEAN * suboffset, with random 6-bit factors
#define EPSILON 1e-6F

static bool keep(MockModel *model, bool ok) {
    model->failed |= !ok;
    return !model->failed;
}

static void *allocate(MockModel *model, size_t size) {
    void *memory = model->failed ? NULL : calloc(size, 1);
    if (!model->failed) keep(model, memory || FAIL_NO_MEMORY(model->error));
    return memory;
}

float mock_random(uint64_t *draws, float mean, float reach) {
    return mean + reach * ((float)(mix64(++*draws) >> 40) * 0x1p-23F - 1);
}

size_t mock_matrix_bytes(WeightType type, int outputs, int columns) {
    return tensor_stored_bytes(type, weight_type_layout(type), (size_t)outputs * (size_t)columns);
}

// Any bytes are valid codes and sub-factors, so only the floats are set with care. The offsets make the mean 0.
static Tensor fill_tensor(MockModel *model, WeightType type, int outputs, int columns, uint16_t *stored) {
    WeightLayout layout = weight_type_layout(type);
    size_t count = (size_t)outputs * (size_t)columns, blocks = count / (size_t)layout.block;
    size_t halves = weight_packed_bytes(type, layout, count) / sizeof *stored;
    for (size_t i = 0; i < halves; i += sizeof(uint64_t) / sizeof *stored)
        memcpy(stored + i, &(uint64_t){mix64(++model->draws)}, sizeof(uint64_t));
    for (size_t i = 0; i < blocks; i++) {
        float scale = mock_random(&model->draws, 1, 0.25F) / sqrtf((float)columns);
        if (type == WEIGHT_Q4_K) {
            stored[i * (halves / blocks)] = f16_from_float(scale / Q4_K_DEVIATION);
            stored[i * (halves / blocks) + 1] = f16_from_float(scale / Q4_K_DEVIATION * CODE_MEAN);
        } else {
            stored[halves + i] = (uint16_t)(float_bits(scale / CODE_DEVIATION) >> 16);
            stored[halves + blocks + i] = (uint16_t)(float_bits(-scale / CODE_DEVIATION * CODE_MEAN) >> 16);
        }
    }
    return tensor_in_memory("a matrix of the self-test", type, layout, outputs, columns, stored);
}

const Matrix *mock_matrix(MockModel *model, WeightType type, int outputs, int columns) {
    uint16_t *stored = allocate(model, mock_matrix_bytes(type, outputs, columns));
    if (!stored) return NULL;
    Tensor tensor = fill_tensor(model, type, outputs, columns, stored);
    const Matrix *matrix = model->backend->table->matrix_create(model->backend, &tensor, model->error);
    free(stored);
    return keep(model, matrix) ? matrix : NULL;
}

static float *random_floats(MockModel *model, int count, float mean, float reach) {
    float *values = allocate(model, (size_t)count * sizeof *values);
    for (int i = 0; values && i < count; i++) values[i] = mock_random(&model->draws, mean, reach);
    return values;
}

static const Vector *mock_vector(MockModel *model, int count, float mean, float reach) {
    float *values = random_floats(model, count, mean, reach);
    if (!values) return NULL;
    const Vector *vector = model->backend->table->vector_create(model->backend, values, (size_t)count, model->error);
    free(values);
    return keep(model, vector) ? vector : NULL;
}

Rows *mock_rows(MockModel *model, RowsRole role, int width) {
    Rows *rows = model->failed ? NULL : model->backend->table->rows_create(model->backend, role, width, model->error);
    return keep(model, rows) ? rows : NULL;
}

Norm mock_norm(MockModel *model, int width) {
    return (Norm){mock_vector(model, width, 1, 0.25F), EPSILON};
}

static Rows *add_part(MockModel *model, Projection *projection, WeightType type, int outputs, int width) {
    int part = projection->part_count++;
    projection->parts[part].matrix = mock_matrix(model, type, outputs, width);
    return projection->parts[part].output = mock_rows(model, ROWS_PROJECTED, outputs);
}

Attention mock_attention(MockModel *model, int query_heads, int kv_heads, int head_size, bool gated, WeightType type,
                         int width, Projection *projection) {
    *projection = (Projection){.norm = mock_norm(model, width)};
    Attention attention = {.query_heads = query_heads,
                           .kv_heads = kv_heads,
                           .head_size = head_size,
                           .scale = 1 / sqrtf((float)head_size),
                           .gated = gated};
    attention.query_norm = attention.key_norm = mock_norm(model, head_size);
    attention.rope = (Rope){mock_vector(model, head_size / 8, 0.5F, 0.5F), head_size / 8, .magnitude = 1};
    attention.queries = add_part(model, projection, type, (1 + gated) * query_heads * head_size, width);
    attention.keys = add_part(model, projection, type, kv_heads * head_size, width);
    attention.values = add_part(model, projection, type, kv_heads * head_size, width);
    attention.output = mock_rows(model, ROWS_OPERAND, query_heads * head_size);
    return attention;
}

DeltaRule mock_delta_rule(MockModel *model, int key_heads, int value_heads, WeightType type, int width,
                          Projection *projection) {
    int channels = (2 * key_heads + value_heads) * DELTA_HEAD_SIZE;
    *projection = (Projection){.norm = mock_norm(model, width)};
    DeltaRule rule = {.key_heads = key_heads, .value_heads = value_heads};
    rule.convolution = mock_vector(model, channels * DELTA_CONV_WIDTH, 0, 1);
    rule.decay_rate = mock_vector(model, value_heads, -0.06F, 0.04F); // slow, so that a state is felt for long
    rule.decay_bias = mock_vector(model, value_heads, 0, 1);
    rule.output_norm = mock_norm(model, DELTA_HEAD_SIZE);
    rule.qkv = add_part(model, projection, type, channels, width);
    rule.z = add_part(model, projection, type, value_heads * DELTA_HEAD_SIZE, width);
    rule.a = add_part(model, projection, type, value_heads, width);
    rule.b = add_part(model, projection, type, value_heads, width);
    rule.output = mock_rows(model, ROWS_OPERAND, value_heads * DELTA_HEAD_SIZE);
    return rule;
}

Moe mock_moe(MockModel *model, int width, int expert_width, int count, int chosen) {
    enum { GATE, UP, DOWN, ROLES };
    Moe moe = {.chosen = chosen, .renormalizes = true};
    moe.norm = moe.router_norm = mock_norm(model, width);
    size_t halves = mock_matrix_bytes(WEIGHT_Q4_K, expert_width, width) / sizeof(uint16_t), all = ROLES * (size_t)count;
    float *router = random_floats(model, count * width, 0, 2 / sqrtf((float)width));
    uint16_t *stored = allocate(model, all * halves * sizeof *stored);
    Tensor *tensors = allocate(model, all * sizeof *tensors);
    for (size_t i = 0; tensors && i < all; i++) {
        bool is_down = i / (size_t)count == DOWN;
        tensors[i] = fill_tensor(model, WEIGHT_Q4_K, is_down ? width : expert_width, is_down ? expert_width : width,
                                 stored + i * halves);
    }
    if (tensors) {
        ExpertWeights weights = {count, tensors, tensors + (size_t)UP * count, tensors + (size_t)DOWN * count,
                                 .router = router};
        moe.experts = model->backend->table->experts_create(model->backend, &weights, model->error);
        keep(model, moe.experts);
    }
    free(tensors);
    free(stored);
    free(router);
    return moe;
}

static Slab *create_slab(MockModel *model, SlabKind kind) {
    Slab *slab = model->failed ? NULL : model->backend->table->slab_create(model->backend, kind, model->error);
    keep(model, slab);
    return slab;
}

bool mock_prepare(MockModel *model, int max_rows, int max_samples, int max_positions) {
    Workload *workload = &model->workload;
    const Buffer *ops = &model->pass.ops;
    *workload =
        (Workload){.max_rows = max_rows, .max_spans = 1, .max_samples = max_samples, .max_positions = max_positions};
    if (model->failed || !keep(model, (!ops->failed || FAIL_NO_MEMORY(model->error)) &&
                                          workload_add(workload, PROGRAM_MAIN, BUFFER_ITEMS(ops, Op),
                                                       (int)BUFFER_COUNT(ops, Op), model->error) &&
                                          model->backend->table->prepare(model->backend, workload, model->error)))
        return false;
    int page_count = CEIL_DIV(max_positions, PAGE_TOKENS);
    model->pages = (Slab **)allocate(model, (size_t)page_count * sizeof(Slab *));
    if (model->pages && workload->attention_layers) model->page_count = page_count;
    for (int i = 0; i < model->page_count; i++) model->pages[i] = create_slab(model, SLAB_PAGE);
    if (workload->delta_layers) model->state = create_slab(model, SLAB_STATE);
    return !model->failed;
}

bool mock_step(MockModel *model, int first_position, int row_count, const Sample *samples, Sampled *sampled,
               int sample_count) {
    int32_t *tokens = allocate(model, (size_t)row_count * sizeof *tokens);
    if (!tokens) return false;
    for (int i = 0; i < row_count; i++) tokens[i] = (int32_t)(mix64((uint64_t)first_position + i) % MOCK_VOCABULARY);
    Span span = {tokens,
                 row_count,
                 first_position,
                 model->page_count ? model->pages : NULL,
                 .state = model->state,
                 .sample_count = sample_count};
    Step step = {&span, 1, row_count, samples, sampled, .sample_count = sample_count};
    keep(model, backend_run(model->backend, &step, model->error));
    free(tokens);
    return !model->failed;
}

void mock_close(MockModel *model) {
    const BackendTable *table = model->backend->table;
    for (int i = 0; i < model->page_count; i++)
        if (model->pages[i]) table->slab_destroy(model->backend, model->pages[i]);
    if (model->state) table->slab_destroy(model->backend, model->state);
    table->destroy(model->backend);
    free((void *)model->pages);
    buffer_free(&model->pass.ops);
}
