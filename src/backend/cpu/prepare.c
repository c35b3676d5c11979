#include "backend/cpu/prepare.h"

#include "backend/cpu/experts/experts.h"
#include "backend/cpu/ops/dispatch.h"

// The kernels read a convolution as [tap][channel].
static bool transpose_taps(Cpu *cpu, Vector *convolution, Error *error) {
    if (convolution->taps) return true;
    convolution->taps = region_alloc(&cpu->weights, convolution->count * sizeof(float), error);
    size_t channels = convolution->count / DELTA_CONV_WIDTH;
    for (size_t i = 0; convolution->taps && i < convolution->count; i++)
        convolution->taps[i % DELTA_CONV_WIDTH * channels + i / DELTA_CONV_WIDTH] = convolution->values[i];
    return convolution->taps;
}

// The handles in the ops are the back end's own, so it may complete them.
static bool prepare_program(Cpu *cpu, const Program *program, Error *error) {
    Experts *last_streamed = NULL;
    for (int i = 0; i < program->count; i++) {
        const Op *op = &program->ops[i];
        if (!cpu_op_supported(op, error)) return false;
        cpu->needs = needs_of_both(cpu->needs, cpu_op_needs(cpu, op));
        if (op->kind == OP_DELTA_RULE && !transpose_taps(cpu, (Vector *)op->rule.convolution, error)) return false;
        if (op->kind == OP_MAMBA && !transpose_taps(cpu, (Vector *)op->mamba.convolution, error)) return false;
        if (op->kind != OP_MIX_EXPERTS || !op->moe.experts->stored) continue;
        // Each layer that streams guesses the next one's experts, so that they can be read ahead.
        if (last_streamed && last_streamed != op->moe.experts && last_streamed->width == op->input->width)
            last_streamed->next = &op->moe;
        last_streamed = (Experts *)op->moe.experts;
    }
    return true;
}

static bool allocate_scratch(Cpu *cpu, Error *error) {
    size_t max_rows = (size_t)cpu->workload.max_rows;
    for (Rows *rows = cpu->newest_rows; rows; rows = rows->older) {
        size_t count = (size_t)workload_row_capacity(&cpu->workload, rows) * (size_t)rows->stride +
                       PANEL_OUTPUTS_MAX; // factors are read a panel at a time
        rows->values = region_alloc(&cpu->activations, count * sizeof(float), error);
        if (!rows->values) return false;
    }
    cpu->operands = region_alloc(&cpu->activations, cpu->needs.operands, error);
    cpu->shared = region_alloc(&cpu->sparse, cpu->needs.shared, error);
    cpu->private = region_alloc(&cpu->sparse, cpu->needs.private * (size_t)cpu->thread_count, error);
    cpu->row_spans = region_alloc(&cpu->sparse, max_rows * sizeof(int), error);
    cpu->span_first_rows = region_alloc(&cpu->sparse, (size_t)cpu->workload.max_spans * sizeof(int), error);
    cpu->logits.values = region_alloc(&cpu->sparse, cpu->needs.logits, error);
    cpu->sample_rows = region_alloc(&cpu->sparse, (size_t)cpu->workload.max_samples * sizeof(int), error);
    return cpu->logits.values && cpu->sample_rows && cpu->operands && cpu->shared && cpu->private && cpu->row_spans &&
           cpu->span_first_rows;
}

bool cpu_prepare(Cpu *cpu, const Workload *workload, Error *error) {
    cpu->workload = *workload;
    for (int i = 0; i < PROGRAM_COUNT; i++)
        if (!prepare_program(cpu, &workload->programs[i], error)) return false;
    cpu->needs.private = ROUND_UP(cpu->needs.private, 64); // so that no two threads share a cache line
    if (!allocate_scratch(cpu, error)) return false;
    if (!cpu->expert_files.newest_layer) return true;
    StreamSlots slots;
    if (stream_count_slots(&cpu->expert_files, workload->expert_cache_bytes, &slots, error))
        cpu->stream = stream_create(&cpu->expert_files, slots, NULL, error);
    return cpu->stream != NULL;
}
