#include "backend/self_test/timing.h"

#include "backend/self_test/mock_model.h"
#include "base/os/clock.h"

#include <math.h>

#define TRIALS_SECONDS 0.25 // after which a step is not timed again

enum {
    LAYERS_MAX = 64,
    TRIALS_MAX = 8,
    MATMUL_WIDTH = 4096,
    MOE_WIDTH = 2048,
    EXPERT_WIDTH = 512,
    EXPERTS = 16,
    CHOSEN = 8,
    KEY_HEADS = 16,
    VALUE_HEADS = 48,
    QUERY_HEADS = 24,
    KV_HEADS = 4,
    HEAD_SIZE = 256,
    NARROW_WIDTH = 64, // of the rows that are projected for attention and the delta rule, so that this costs little
};

static StepTiming layer_work(const TimingPlan *plan, int rows) {
    double state = VALUE_HEADS * DELTA_HEAD_SIZE * DELTA_HEAD_SIZE, keys = plan->depth + (rows + 1) / 2.0;
    switch (plan->op) {
    case TIMED_MATMUL:
        return (StepTiming){0, (double)mock_matrix_bytes(WEIGHT_Q4_K, MATMUL_WIDTH, MATMUL_WIDTH),
                            (double)rows * MATMUL_WIDTH * MATMUL_WIDTH};
    case TIMED_EXPERTS:
        return (StepTiming){
            0, 3.0 * MIN(rows * CHOSEN, EXPERTS) * (double)mock_matrix_bytes(WEIGHT_Q4_K, EXPERT_WIDTH, MOE_WIDTH),
            3.0 * rows * CHOSEN * EXPERT_WIDTH * MOE_WIDTH};
    case TIMED_DELTA_RULE: return (StepTiming){0, 2 * state * sizeof(float), 3 * state * rows};
    default:
        return (StepTiming){0, 2.0 * (plan->depth + rows) * KV_HEADS * HEAD_SIZE * sizeof(uint16_t),
                            2 * keys * rows * QUERY_HEADS * HEAD_SIZE};
    }
}

size_t timing_layer_bytes(const TimingPlan *plan) {
    return (size_t)layer_work(plan, 1).bytes;
}

static Rows *record_input(MockModel *model, int width) {
    Rows *rows = mock_rows(model, ROWS_RESIDUAL, width);
    op_embed(&model->pass, mock_matrix(model, WEIGHT_MLX_AFFINE, MOCK_VOCABULARY, width), rows);
    return rows;
}

static void record_matmuls(MockModel *model, int layers) {
    Rows *input = record_input(model, MATMUL_WIDTH);
    Projection projection = {.norm = mock_norm(model, MATMUL_WIDTH), .part_count = 1};
    projection.parts[0].output = mock_rows(model, ROWS_PROJECTED, MATMUL_WIDTH);
    for (int i = 0; i < layers; i++) {
        projection.parts[0].matrix = mock_matrix(model, WEIGHT_Q4_K, MATMUL_WIDTH, MATMUL_WIDTH);
        op_project(&model->pass, input, &projection);
    }
}

// A step of one row reads only half of the experts, so there are half as many layers to keep within the bytes.
static int record_experts(MockModel *model, int layers) {
    Rows *input = record_input(model, MOE_WIDTH), *output = mock_rows(model, ROWS_RESIDUAL, MOE_WIDTH);
    layers = CEIL_DIV(layers * CHOSEN, EXPERTS);
    for (int i = 0; i < layers; i++) {
        Moe moe = mock_moe(model, MOE_WIDTH, EXPERT_WIDTH, EXPERTS, CHOSEN);
        moe.output = output;
        op_mix_experts(&model->pass, input, &moe);
    }
    return layers;
}

// The layers share their weights, and each has its own state.
static void record_stateful(MockModel *model, TimedOp op, int layers) {
    Rows *input = record_input(model, NARROW_WIDTH);
    Projection projection;
    Attention attention = {0};
    DeltaRule rule = {0};
    if (op == TIMED_ATTENTION)
        attention =
            mock_attention(model, QUERY_HEADS, KV_HEADS, HEAD_SIZE, true, WEIGHT_MLX_AFFINE, NARROW_WIDTH, &projection);
    else
        rule = mock_delta_rule(model, KEY_HEADS, VALUE_HEADS, WEIGHT_MLX_AFFINE, NARROW_WIDTH, &projection);
    for (int i = 0; i < layers; i++) {
        op_project(&model->pass, input, &projection);
        if (op == TIMED_ATTENTION)
            op_attend(&model->pass, &attention);
        else
            op_delta_rule(&model->pass, &rule);
    }
}

// Memory that was never written may all be one page of zeros, which is read too fast, and other bytes may be NaNs. So
// the slabs get the results of a first step. That is not timed, since it compiles the kernels.
static bool fill_pages(MockModel *model) {
    const BackendTable *table = model->backend->table;
    bool ok = mock_step(model, 0, model->page_count ? PAGE_TOKENS : 1, NULL, NULL, 0);
    for (int i = 1; ok && i < model->page_count; i++)
        ok = table->slab_copy(model->backend, model->pages[i], model->pages[0], model->error);
    return ok;
}

// The first run is left out, since it may compile kernels.
static bool time_step(MockModel *model, int depth, int rows, double *seconds) {
    if (!mock_step(model, depth, rows, NULL, NULL, 0)) return false;
    *seconds = INFINITY;
    double begin = clock_seconds();
    for (int trial = 0; trial < TRIALS_MAX && (!trial || clock_seconds() - begin < TRIALS_SECONDS); trial++) {
        double start = clock_seconds();
        if (!mock_step(model, depth, rows, NULL, NULL, 0)) return false;
        *seconds = fmin(*seconds, clock_seconds() - start);
    }
    return true;
}

bool timing_measure(Backend *backend, const TimingPlan *plan, StepTiming timings[TIMED_STEPS_MAX], Error *error) {
    MockModel model = {backend, .error = error};
    int layers = (int)MAX(MIN(plan->bytes / timing_layer_bytes(plan), LAYERS_MAX), 1), max_rows = PAGE_TOKENS;
    if (plan->op == TIMED_MATMUL)
        record_matmuls(&model, layers);
    else if (plan->op == TIMED_EXPERTS)
        layers = record_experts(&model, layers);
    else
        record_stateful(&model, plan->op, layers);
    for (int i = 0; i < TIMED_STEPS_MAX; i++) {
        max_rows = MAX(max_rows, plan->row_counts[i]);
        timings[i] = (StepTiming){0};
    }
    bool ok = mock_prepare(&model, max_rows, 1, plan->depth + max_rows) && fill_pages(&model);
    for (int i = 0; ok && i < TIMED_STEPS_MAX && plan->row_counts[i]; i++) {
        StepTiming work = layer_work(plan, plan->row_counts[i]);
        timings[i] = (StepTiming){0, layers * work.bytes, layers * work.multiply_adds};
        ok = time_step(&model, plan->depth, plan->row_counts[i], &timings[i].seconds);
        if (timings[i].seconds > plan->patience_seconds) break;
    }
    mock_close(&model);
    return ok;
}
