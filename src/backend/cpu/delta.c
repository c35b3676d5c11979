// Gated DeltaNet: the convolution, in parallel over heads of channels, and then the recurrence, over value heads.
// A layer's state is each value head's matrix, followed by each head of channels' last inputs.
#include "backend/cpu/context.h"
#include "backend/cpu/elementary.h"

#include <math.h>
#include <string.h>

enum {
    MATRIX_FLOATS = DELTA_HEAD_SIZE * DELTA_HEAD_SIZE,
    HISTORY_FLOATS = (DELTA_CONV_WIDTH - 1) * DELTA_HEAD_SIZE,
};

typedef struct {
    const CpuPass *pass;
    const DeltaRule *rule;
    int channel_heads;
} Delta;

static ptrdiff_t layer_floats(ptrdiff_t key_heads, ptrdiff_t value_heads) {
    return value_heads * MATRIX_FLOATS + (2 * key_heads + value_heads) * HISTORY_FLOATS;
}

size_t cpu_state_bytes(const Workload *workload) {
    return (size_t)(workload->delta_layers * layer_floats(workload->delta_key_heads, workload->delta_value_heads)) *
           sizeof(float);
}

// Part of the span's state for this layer, zeroed if the sequence starts here.
static float *take_state(const DeltaRule *rule, const Span *span, ptrdiff_t first, size_t count) {
    float *state = (float *)span->state->bytes + rule->layer * layer_floats(rule->key_heads, rule->value_heads) + first;
    if (span->first_position == 0) memset(state, 0, count * sizeof *state);
    return state;
}

static float *head_at(const Rows *rows, int row, int head) {
    return row_at(rows, row) + (ptrdiff_t)head * DELTA_HEAD_SIZE;
}

static void convolve_heads(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const Delta *delta = context;
    const DeltaRule *rule = delta->rule;
    const Cpu *cpu = delta->pass->cpu;
    int span_count = delta->pass->step->span_count;
    for (int item = begin; item < end; item++) {
        int span_index = item % span_count, head = item / span_count;
        const Span *span = &delta->pass->step->spans[span_index];
        ptrdiff_t history = (ptrdiff_t)rule->value_heads * MATRIX_FLOATS + (ptrdiff_t)head * HISTORY_FLOATS;
        Convolution convolution = {
            .rows = head_at(rule->qkv, cpu->span_first_rows[span_index], head),
            .row_stride = rule->qkv->stride,
            .row_count = span->row_count,
            .taps = rule->convolution->taps + (ptrdiff_t)head * DELTA_HEAD_SIZE,
            .tap_stride = (ptrdiff_t)delta->channel_heads * DELTA_HEAD_SIZE,
            .history = take_state(rule, span, history, HISTORY_FLOATS),
        };
        if (head < 2 * rule->key_heads) convolution.length = head < rule->key_heads ? 1 / sqrtf(DELTA_HEAD_SIZE) : 1;
        cpu->kernels->convolve(&convolution);
    }
}

static void recur_rows(const Delta *delta, int head, float *state, int first_row, int row_count) {
    const DeltaRule *rule = delta->rule;
    const Kernels *kernels = delta->pass->cpu->kernels;
    int key_head = rule->tiled_heads ? head % rule->key_heads : head / (rule->value_heads / rule->key_heads);
    Recurrence recurrence = {
        .state = state,
        .queries = head_at(rule->qkv, first_row, key_head),
        .keys = head_at(rule->qkv, first_row, rule->key_heads + key_head),
        .values = head_at(rule->qkv, first_row, 2 * rule->key_heads + head),
        .output = head_at(rule->output, first_row, head),
        .input_stride = rule->qkv->stride,
        .output_stride = rule->output->stride,
        .row_count = row_count,
    };
    for (int i = 0; i < row_count; i++) {
        double a = row_at(rule->a, first_row + i)[head], b = row_at(rule->b, first_row + i)[head];
        double time_step = elementary_softplus(a + rule->decay_bias->values[head]);
        recurrence.decays[i] = (float)elementary_exp(rule->decay_rate->values[head] * time_step);
        recurrence.strengths[i] = (float)(1 / (1 + elementary_exp(-b)));
    }
    kernels->recur(&recurrence);
    Norm norm = rule->output_norm;
    for (int row = first_row; row < first_row + row_count; row++) {
        float *output = head_at(rule->output, row, head);
        if (norm.weight) kernels->normalize(output, norm.weight->values, norm.epsilon, DELTA_HEAD_SIZE, output);
        kernels->gate_by_silu(output, head_at(rule->z, row, head), DELTA_HEAD_SIZE);
    }
}

static void recur_heads(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const Delta *delta = context;
    for (int item = begin; item < end; item++) {
        int span_index = item / delta->rule->value_heads, head = item % delta->rule->value_heads;
        const Span *span = &delta->pass->step->spans[span_index];
        float *state = take_state(delta->rule, span, (ptrdiff_t)head * MATRIX_FLOATS, MATRIX_FLOATS);
        int first_row = delta->pass->cpu->span_first_rows[span_index];
        for (int done = 0; done < span->row_count; done += DELTA_ROWS_MAX)
            recur_rows(delta, head, state, first_row + done, MIN(DELTA_ROWS_MAX, span->row_count - done));
    }
}

void cpu_delta_rule(Pass *pass, const DeltaRule *rule) {
    const CpuPass *own = (const CpuPass *)pass;
    const Step *step = own->step;
    Delta delta = {.pass = own, .rule = rule, .channel_heads = 2 * rule->key_heads + rule->value_heads};
    pool_run(own->cpu->pool, step->span_count * delta.channel_heads, convolve_heads, &delta);
    bool spans_are_alike = step->row_count == step->span_count;
    (spans_are_alike ? pool_run : pool_run_singly)(own->cpu->pool, step->span_count * rule->value_heads, recur_heads,
                                                   &delta);
}
