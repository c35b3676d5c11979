#include "backend/cuda/encoding.h"

#include "backend/cuda/attention/index.h"
#include "backend/cuda/attention/spans.h"
#include "backend/cuda/deltanet/delta_rule.h"
#include "backend/cuda/driver.h"
#include "backend/cuda/fusion.h"
#include "backend/cuda/int8/dense.h"
#include "backend/cuda/int8/mixture.h"
#include "backend/cuda/mamba/mamba.h"
#include "backend/cuda/matmul/gemm_plan.h"
#include "backend/cuda/matmul/gemv_plan.h"
#include "backend/cuda/rows/encoder_rows.h"
#include "backend/cuda/rows/mixer.h"
#include "backend/cuda/rows/row_mix.h"
#include "backend/cuda/rows/row_moves.h"
#include "backend/cuda/rows/row_sum.h"
#include "backend/cuda/rows/streams.h"
#include "backend/cuda/sample/sample.h"

// What an instruction leaves to those after it.
typedef struct {
    bool staged;     // the next one's input is staged, or its work is done
    GemvChain chain; // the matmuls that await their launch
} Pending;

static float *logits_of(const Lowering *lowering) {
    return cuda_pointer(lowering->backend.runner.logits);
}

static Matmul bind_matmul(const Lowering *lowering, const Instruction *instruction, const StepShape *shape) {
    Matmul matmul = instruction->matmul;
    matmul.row_count = instruction->op->kind == OP_SAMPLE ? shape->sample_count : shape->row_count;
    matmul.next_slices = lowering->next_slices;
    matmul.shares = lowering->shares;
    matmul.carries = lowering->carries;
    matmul.carry_flags = lowering->carry_flags;
    if (instruction->op->kind == OP_SAMPLE) matmul.parts[0].output = logits_of(lowering);
    return matmul;
}

// A kernel that adds can stage the sum for the instruction after it, which saves a kernel.
static bool may_stage_for_next(const Lowering *lowering, const Instruction *instruction, const StepShape *shape) {
    const Instruction *next = instruction->next;
    return next && !needs_staging(instruction) && next_stages_its_rows(instruction) && !next->residual->is_summed &&
           !next->is_scaled && bind_matmul(lowering, next, shape).row_count == shape->row_count;
}

// Those for few rows leave no row scales, which only matmul_gemv can do without.
static bool stages_for_next(const Lowering *lowering, const Instruction *instruction, const StepShape *shape) {
    if (!may_stage_for_next(lowering, instruction, shape)) return false;
    Matmul matmul = bind_matmul(lowering, instruction->next, shape);
    return gemv_fits(lowering->launch, &matmul);
}

static cudaError_t launch_gemm(const Lowering *lowering, const Instruction *instruction, Matmul *matmul,
                               const StepShape *shape, bool *staged) {
    const Launch *launch = lowering->launch;
    if (!launch->hopper) return matmul_gemm_portable(launch, matmul);
    const Instruction *after = instruction->next;
    while (after && !is_matmul(after) && after->op->kind != OP_MIX_EXPERTS) after = after->next;
    Matmul next = after && is_matmul(after) ? bind_matmul(lowering, after, shape) : (Matmul){0};
    GemmPlan plan = gemm_plan(launch, matmul);
    cudaError_t status = matmul_gemm_hopper(launch, matmul, &plan, next.row_count > GEMV_ROWS_MAX ? &next : NULL);
    if (status != cudaSuccess || !plan.has_shares) return status;
    *staged = !launch->is_shared && may_stage_for_next(lowering, instruction, shape);
    if (*staged && instruction->next) matmul->staging = instruction->next->matmul.staging;
    return add_shares(launch, matmul);
}

// Launches the chain of matmuls that has been gathered, if any. `next` is the instruction after them.
static cudaError_t launch_chain(const Lowering *lowering, GemvChain *chain, const Instruction *next) {
    if (!chain->link_count) return cudaSuccess;
    for (; next; next = next->next)
        if (is_matmul(next) && !gemv_chain_look_ahead(lowering->launch, chain, &next->matmul)) break;
    chain->arrivals = lowering->chain_arrivals;
    cudaError_t status = matmul_gemv(lowering->launch, chain);
    *chain = (GemvChain){0};
    return status;
}

// Matmuls of few rows with no other kernel between them share one. So the launch waits if the next may join.
static cudaError_t launch_gemv(const Lowering *lowering, const Instruction *instruction, const Matmul *matmul,
                               const StepShape *shape, Pending *pending) {
    GemvChain *chain = &pending->chain;
    if (!gemv_chain_add(lowering->launch, chain, matmul)) {
        cudaError_t status = launch_chain(lowering, chain, instruction);
        if (status != cudaSuccess) return status;
        gemv_chain_add(lowering->launch, chain, matmul);
    }
    const Instruction *next = instruction->next;
    if (is_matmul(next) && (pending->staged || !needs_staging(next)) && instruction->op->kind != OP_SAMPLE) {
        Matmul following = bind_matmul(lowering, next, shape);
        if (gemv_fits(lowering->launch, &following)) return cudaSuccess;
    }
    return launch_chain(lowering, chain, next);
}

static cudaError_t launch_matmul(const Lowering *lowering, const Instruction *instruction, const DeviceStep *step,
                                 Pending *pending) {
    const Launch *launch = lowering->launch;
    bool *staged = &pending->staged;
    Matmul matmul = bind_matmul(lowering, instruction, &step->shape);
    if (needs_staging(instruction) && !*staged) {
        bool samples_only = instruction->op->kind == OP_SAMPLE;
        cudaError_t status = (instruction->is_scaled ? row_sum_stage : stage_residual)(
            launch, step, instruction->residual, &matmul.staging, samples_only);
        if (status != cudaSuccess) return status;
    }
    bool is_gemv = gemv_fits(launch, &matmul);
    *staged = is_gemv && stages_for_next(lowering, instruction, &step->shape);
    if (*staged) matmul.staging = instruction->next->matmul.staging;
    const Op *next = instruction->next ? instruction->next->op : NULL;
    if (is_gemv && matmul.kind == MATMUL_ADD && next && next->kind == OP_SILU && next->input == instruction->residual) {
        matmul.staging = (Staging){.operand = *next->output, .applies_silu = true};
        *staged = true;
    }
    if (is_gemv) return launch_gemv(lowering, instruction, &matmul, &step->shape, pending);
    return launch_gemm(lowering, instruction, &matmul, &step->shape, staged);
}

static cudaError_t launch_sum(const Launch *launch, const Instruction *instruction, const DeviceStep *step,
                              bool *staged) {
    const Instruction *next = instruction->next;
    *staged = next_stages_its_rows(instruction) && row_sum_can_stage(&instruction->op->sum);
    return row_sum_launch(launch, step, &instruction->op->sum, *staged ? &next->matmul.staging : NULL,
                          *staged && next->op->kind == OP_SAMPLE);
}

static cudaError_t launch_layer_norm(const Launch *launch, const Instruction *instruction, const DeviceStep *step,
                                     bool *staged) {
    const Instruction *next = instruction->next;
    *staged = next_stages_its_rows(instruction) && next->op->kind != OP_SAMPLE;
    return rows_layer_norm(launch, step, &instruction->op->layer_norm, instruction->op->output,
                           *staged ? &next->matmul.staging : NULL);
}

static cudaError_t launch_mix(const Launch *launch, const Instruction *instruction, const DeviceStep *step,
                              bool *staged) {
    const Instruction *next = instruction->next;
    *staged = next && next->residual == instruction->residual && next->op->kind != OP_SAMPLE &&
              (needs_staging(next) || next->only_stages);
    return row_mix_launch(launch, step, &instruction->op->mix, *staged ? &next->matmul.staging : NULL);
}

// Says whether the kernel before has done this op too, and leaves nothing staged for the next.
static bool is_done(bool *staged) {
    bool done = *staged;
    *staged = false;
    return done;
}

static cudaError_t launch_stream_write(const Launch *launch, const Instruction *instruction, const DeviceStep *step,
                                       bool *staged) {
    *staged = norm_can_join(instruction);
    return streams_write_and_norm(launch, step, &instruction->op->stream_write,
                                  *staged ? &instruction->next->op->stream_norm : NULL);
}

static cudaError_t launch_stream_read(const Launch *launch, const Instruction *instruction, const DeviceStep *step,
                                      bool *staged) {
    const Staging *staging = staging_after_read(instruction);
    *staged = staging != NULL;
    return streams_read_and_stage(launch, step, &instruction->op->stream_read, staging);
}

// Says whether one of mixer.h's kernels took the instructions from `*first` on, and then moves that to their last.
static bool launch_mixer(const Launch *launch, const Instruction **first, const DeviceStep *step, bool *staged,
                         cudaError_t *status) {
    const MixerRun *mixer = (*first)->mixer;
    const Matmul *up = &(*first)->matmul;
    const Instruction *last = (*first)->gates_read;
    if (mixer && mixer_fits(launch, &mixer->ops, step->shape.row_count)) {
        last = mixer->last;
        *status = mixer_launch(launch, step, &mixer->ops);
    } else if (last && mixer_gates_fit(launch, up, &last->op->stream_read, step->shape.row_count)) {
        *status = mixer_gates_launch(launch, step, up, &last->op->stream_read, staging_after_read(last));
    } else {
        return false;
    }
    *first = last, *staged = staging_after_read(last) != NULL;
    return true;
}

static cudaError_t launch_index(const Lowering *lowering, const Indexer *indexer, const DeviceStep *step) {
    const Workload *workload = &lowering->backend.workload;
    SlabOffsets ends = slab_sizes_part_ends(&lowering->slabs, indexer->is_drafters);
    return index_launch(lowering->launch, step, workload, indexer, side_state_of_indexer(workload, indexer, ends),
                        lowering->index_scratch);
}

static cudaError_t launch_ngram_mix(const Lowering *lowering, const NgramMix *mix, const DeviceStep *step) {
    size_t ring =
        side_state_of_ngrams(&lowering->backend.workload, slab_sizes_part_ends(&lowering->slabs, false).state);
    cudaError_t status = streams_mix_ngrams(lowering->launch, step, mix, ring);
    return status != cudaSuccess ? status : rows_store_ring(lowering->launch, step, mix->keys, ring);
}

static cudaError_t launch_moe(Lowering *lowering, GpuEncoder *encoder, const Instruction *instruction,
                              const StepShape *shape, bool *staged) {
    const Moe *moe = instruction->moe.moe;
    MoeJob job = moe_job(moe, instruction->residual, shape->row_count, lowering->moe_scratch);
    *staged = !instruction->int8 && !moe->output &&
              (moe_gemv_fits(lowering->launch, &job) ? stages_for_next(lowering, instruction, shape)
                                                     : may_stage_for_next(lowering, instruction, shape));
    if (*staged) job.staging = instruction->next->matmul.staging;
    MoeStreaming streaming = {&lowering->backend.experts, lowering->expert_moves, encoder};
    if (instruction->int8) return int8_mix(instruction->int8, &instruction->moe, &job, &streaming);
    return moe_launch(lowering->launch, &instruction->moe, &job, &streaming);
}

static cudaError_t launch_sample(const Lowering *lowering, GpuEncoder *encoder, const Instruction *instruction,
                                 const DeviceStep *step, Pending *pending) {
    if (step->shape.sample_count == 0) {
        pending->staged = false; // what a sum has staged for the head is of no use to an op after it
        return cudaSuccess;
    }
    cudaError_t status = instruction->int8 ? int8_launch(instruction->int8, encoder, step)
                                           : launch_matmul(lowering, instruction, step, pending);
    const Launch *launch = lowering->launch;
    int vocabulary = instruction->op->head.matrix->outputs;
    float cap = instruction->op->head.cap;
    if (status == cudaSuccess && cap != 0)
        status =
            sample_cap_logits(launch, logits_of(lowering), (size_t)step->shape.sample_count * (size_t)vocabulary, cap);
    if (status != cudaSuccess) return status;
    return sample_launch(launch, step, logits_of(lowering), vocabulary, lowering->sample_scratch);
}

static cudaError_t launch_instruction(Lowering *lowering, GpuEncoder *encoder, const Instruction *instruction,
                                      const DeviceStep *step, Pending *pending) {
    const Launch *launch = lowering->launch;
    bool *staged = &pending->staged;
    const Workload *workload = &lowering->backend.workload;
    const Op *op = instruction->op;
    if (instruction->fp8) return fp8_launch(launch, &lowering->fp8, instruction->fp8, step->shape.row_count);
    if (instruction->int8 && op->kind != OP_SAMPLE && op->kind != OP_MIX_EXPERTS)
        return int8_launch(instruction->int8, encoder, step);
    if (instruction->only_stages)
        return is_done(staged)
                   ? cudaSuccess
                   : row_sum_stage(launch, step, instruction->residual, &instruction->matmul.staging, false);
    switch (op->kind) {
    case OP_EMBED: return embed_tokens(launch, step, op->matrix, op->output);
    case OP_PROJECT:
    case OP_PROJECT_GATED:
    case OP_PROJECT_GELU:
    case OP_PROJECT_ADD:
    case OP_PROJECT_SET: return launch_matmul(lowering, instruction, step, pending);
    case OP_MIX_EXPERTS: return launch_moe(lowering, encoder, instruction, &step->shape, staged);
    case OP_ATTEND:
        return attention_launch(launch, step, workload, lowering->backend.kv_type, &op->attention,
                                lowering->attention_scratch[attention_scratch_index(&op->attention)]);
    case OP_DELTA_RULE: return delta_rule_launch(launch, step, workload, &op->rule, lowering->delta_scratch);
    case OP_MAMBA: return mamba_launch(launch, step, &op->mamba, lowering->delta_scratch);
    case OP_SAMPLE: return launch_sample(lowering, encoder, instruction, step, pending);
    case OP_SUM: return launch_sum(launch, instruction, step, staged);
    case OP_COPY: return rows_copy(launch, step, &op->copy);
    case OP_SHIFT:
    case OP_RECALL: return rows_shift(launch, step, &op->copy, lowering->ring_offset, op->kind == OP_SHIFT);
    case OP_STORE_RING: return rows_store_ring(launch, step, op->input, lowering->ring_offset);
    case OP_MIX: return launch_mix(launch, instruction, step, staged);
    case OP_INDEX: return launch_index(lowering, &op->indexer, step);
    case OP_NORM_STREAMS:
        return is_done(staged) ? cudaSuccess : streams_write_and_norm(launch, step, NULL, &op->stream_norm);
    case OP_READ_STREAMS: return launch_stream_read(launch, instruction, step, staged);
    case OP_WRITE_STREAMS: return launch_stream_write(launch, instruction, step, staged);
    case OP_MIX_NGRAMS: return launch_ngram_mix(lowering, &op->ngrams, step);
    case OP_SILU: return is_done(staged) ? cudaSuccess : rows_silu(launch, step, op->input, op->output);
    case OP_ATTEND_SPANS: return span_attention_launch(launch, step, &op->attention, lowering->span_scratch);
    case OP_LAYER_NORM: return launch_layer_norm(launch, instruction, step, staged);
    case OP_PLACE_IMAGES: return cudaSuccess;
    case OP_LOOK_UP: return rows_look_up(launch, step, &op->lookup, op->output);
    case OP_CLAMP: return rows_clamp(launch, step, &op->clamp, op->input, op->output);
    default: return cudaErrorInvalidValue; // the runner makes host calls and folds, and lowering refuses any other op
    }
}

void encode_ops(void *context, GpuEncoder *encoder, const DeviceStep *step, int first_op, int end_op) {
    Lowering *lowering = context;
    const Instruction *instructions = lowering->programs[step->shape.program];
    Pending pending = {0};
    const Instruction *end =
        end_op < lowering->backend.workload.programs[step->shape.program].count ? &instructions[end_op] : NULL;
    for (const Instruction *instruction = &instructions[first_op];
         instruction != end && encoder->commands->error.status == STATUS_OK; instruction = instruction->next) {
        cudaError_t status = cudaSuccess;
        if (pending.chain.link_count || !launch_mixer(lowering->launch, &instruction, step, &pending.staged, &status))
            status = launch_instruction(lowering, encoder, instruction, step, &pending);
        cuda_commands_check(encoder->commands, status);
    }
    cuda_commands_check(encoder->commands, launch_chain(lowering, &pending.chain, end));
}

void encode_resample(void *context, GpuEncoder *encoder, const DeviceStep *step, GpuMemory logits) {
    const Lowering *lowering = context;
    int vocabulary = (int)(logits.size / sizeof(float));
    cuda_commands_check(encoder->commands, sample_launch(lowering->launch, step, cuda_pointer(logits), vocabulary,
                                                         lowering->sample_scratch));
}
