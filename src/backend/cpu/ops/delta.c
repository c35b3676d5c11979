// Gated DeltaNet. Its channels are qkv, and its gates are a and b.
#include "backend/cpu/ops/delta.h"

#include "backend/cpu/ops/elementary.h"
#include "backend/cpu/ops/recurrent.h"

enum { MATRIX_FLOATS = DELTA_HEAD_SIZE * DELTA_HEAD_SIZE };

static int channel_count(const DeltaRule *rule) {
    return (2 * rule->key_heads + rule->value_heads) * DELTA_HEAD_SIZE;
}

Needs cpu_delta_needs(const Cpu *cpu, const DeltaRule *rule) {
    return cpu_recurrent_needs(cpu, channel_count(rule), MATRIX_FLOATS);
}

static float *head_at(const Rows *rows, int row, int head) {
    return row_at(rows, row) + head * DELTA_HEAD_SIZE;
}

static void advance(const Recurrent *layer, int head, float *matrix, const Rows *qkv, int first_row, int row_count,
                    const float *gates, float *scratch) {
    const DeltaRule *rule = layer->op;
    const Cpu *cpu = layer->pass->cpu;
    int key_head = rule->tiled_heads ? head % rule->key_heads : head / (rule->value_heads / rule->key_heads);
    Recurrence recurrence = {
        .state = matrix,
        .queries = head_at(qkv, first_row, key_head),
        .keys = head_at(qkv, first_row, rule->key_heads + key_head),
        .values = head_at(qkv, first_row, 2 * rule->key_heads + head),
        .output = scratch ? scratch : head_at(rule->output, first_row, head),
        .output_gates = scratch ? scratch : head_at(rule->z, first_row, head),
        .input_stride = qkv->stride,
        .output_stride = scratch ? 0 : rule->output->stride,
        .gate_stride = scratch ? 0 : rule->z->stride,
        .row_count = row_count,
    };
    for (int i = 0; i < row_count; i++, gates += 2) {
        double time_step = elementary_softplus((double)gates[0] + rule->decay_bias->values[head]);
        recurrence.decays[i] = (float)elementary_exp(rule->decay_rate->values[head] * time_step);
        recurrence.strengths[i] = (float)(1 / (1 + elementary_exp(-gates[1])));
    }
    cpu->kernels->recur(&recurrence);
    for (int row = first_row; !scratch && row < first_row + row_count; row++) {
        float *output = head_at(rule->output, row, head);
        apply_norm(cpu, rule->output_norm, output, DELTA_HEAD_SIZE, output);
        (rule->gates_by_sigmoid ? cpu->kernels->gate_by_sigmoid
                                : cpu->kernels->gate_by_silu)(output, head_at(rule->z, row, head), DELTA_HEAD_SIZE);
    }
}

void cpu_delta_rule(CpuPass *pass, const DeltaRule *rule) {
    cpu_recur(&(Recurrent){
        .pass = pass,
        .layer = rule->layer,
        .channels = {.width = channel_count(rule), .stride = rule->qkv->stride, .values = rule->qkv->values},
        .taps = rule->convolution,
        .key_heads = rule->key_heads,
        .heads = rule->value_heads,
        .matrix_floats = MATRIX_FLOATS,
        .gate_count = 2,
        .gates = {*rule->a, *rule->b},
        .advance = advance,
        .op = rule,
    });
}
