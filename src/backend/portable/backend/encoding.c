#include "backend/portable/backend/encoding.h"

#include "backend/portable/encoder/encoder_rows.h"
#include "backend/portable/encoder/span_attention.h"
#include "backend/portable/gather.h"
#include "backend/portable/rows.h"
#include "backend/portable/sample.h"

#include <float.h>

typedef struct {
    Portable *portable;
    GpuEncoder *encoder; // whose commands change where a step is cut
    const DeviceStep *step;
    SpanTables tables;
    const Op *normed, *norms_next; // this op, if the one before has normed its input; the next, if this one is to
} Job;

static Address address_of(const void *device_pointer) {
    return (Address)(uintptr_t)device_pointer;
}

// Commands that replay must serve any depth.
static Job job_of(Portable *portable, GpuEncoder *encoder, const DeviceStep *step) {
    const StepShape *shape = &step->shape;
    int limit = encoder->commands->replays ? portable->backend.workload.max_positions : step->position_limit;
    return (Job){.portable = portable,
                 .encoder = encoder,
                 .step = step,
                 .tables = {.rows = address_of(step->rows),
                            .spans = address_of(step->spans),
                            .row_count = (uint32_t)shape->row_count,
                            .span_count = (uint32_t)shape->span_count,
                            .longest_span = (uint32_t)shape->longest_span,
                            .shortest_span = (uint32_t)shape->shortest_span,
                            .position_limit = (uint32_t)(shape->weighed_keys ? shape->weighed_keys : limit),
                            .uses_journal = shape->uses_journal}};
}

static MatmulInput matmul_input(const Job *job, Address operand) {
    return (MatmulInput){job->portable->method, job->portable->codebooks, operand, job->tables.row_count, 0};
}

// Norms rows into the start of the scratch. With the step's table of rows, it takes only those that sample.
static MatmulInput norm_input(const Job *job, const Rows *rows, Norm norm, Address step_rows) {
    Address operand = job->portable->scratch.address;
    launch_norm(job->encoder->commands, rows_address(rows), (uint32_t)rows->width, vector_address(norm.weight),
                norm.epsilon, step_rows, job->tables.row_count, operand);
    launch_barrier(job->encoder->commands);
    return matmul_input(job, operand);
}

static void encode_embed(const Job *job, const Op *op) {
    launch_gather(job->encoder->commands, &op->matrix->packed, job->portable->codebooks,
                  job->tables.rows + offsetof(DeviceRow, token), sizeof(DeviceRow) / sizeof(int32_t),
                  job->tables.row_count, rows_address(op->output));
}

static void encode_project(const Job *job, const Op *op) {
    const Projection *projection = &op->projection;
    MatmulInput input = job->normed ? matmul_input(job, job->portable->scratch.address)
                                    : norm_input(job, op->input, projection->norm, 0);
    for (int i = 0; i < projection->part_count; i++) input.all_outputs += projection->parts[i].matrix->packed.outputs;
    for (int i = 0; i < projection->part_count; i++) {
        const PortableMatrix *matrix = &projection->parts[i].matrix->packed;
        Address bias = vector_address(projection->parts[i].bias), results = rows_address(projection->parts[i].output);
        if (op->kind == OP_PROJECT_GELU)
            launch_matmul_gelu(job->encoder->commands, &input, matrix, bias, projection->gelu_by_tanh, results);
        else
            launch_matmul(job->encoder->commands, &input, matrix, bias, results);
    }
}

static void encode_project_gated(const Job *job, const Op *op) {
    const GatedProjection *projection = &op->gated;
    MatmulInput input = norm_input(job, op->input, projection->norm, 0);
    GatedMatmul gated = {.gate = &projection->gate->packed,
                         .activation = projection->activation,
                         .results = rows_address(projection->output)};
    if (projection->up) {
        gated.up = &projection->up->packed;
        gated.factors = input.operand + normed_input_bytes(op->input);
        gated.factor_stride = gated.up->outputs;
    } else if (projection->factors) {
        gated.factors = rows_address(projection->factors) + sizeof(float) * (size_t)projection->first_factor;
        gated.factor_stride = (uint32_t)projection->factors->width;
    }
    launch_matmul_gated(job->encoder->commands, &input, &gated);
}

static void encode_project_to_residual(const Job *job, const Op *op) {
    MatmulInput input = matmul_input(job, rows_address(op->input));
    if (op->kind == OP_PROJECT_ADD)
        launch_matmul_add(job->encoder->commands, &input, &op->matrix->packed, rows_address(op->output));
    else
        launch_matmul(job->encoder->commands, &input, &op->matrix->packed, 0, rows_address(op->output));
}

// The stream keeps its failures in the encoder's commands.
static void encode_streamed_experts(const Job *job, const Lowered *lowered, MoeStep step) {
    ExpertStream *stream = &job->portable->backend.experts;
    const StreamUse *use = &lowered->moe.use;
    StreamStaging staging = expert_stream_staging(stream, use, (int)step.rows);
    step.residence = &(ExpertResidence){.slots = use->layer->slots.address,
                                        .slot_of = use->layer->slot_of.address,
                                        .host_slot_of = use->layer->host_slot_of.address,
                                        .ages = use->layer->ages.address,
                                        .places = use->layer->shifts.address,
                                        .staging = staging.memory.address,
                                        .staging_count = (uint32_t)staging.count,
                                        .is_prefetched = staging.is_prefetched,
                                        .traffic = stream->traffic.address};
    bool transfers = staging.is_prefetched && job->encoder->gpu;
    if (transfers && !expert_stream_await(stream, job->encoder, use)) return;
    launch_moe(job->encoder->commands, &lowered->moe.layer, &step);
    if (transfers) (void)expert_stream_release(stream, job->encoder, use);
}

static void encode_stored_experts(const Job *job, const StoredLayer *stored, const PortableMoe *moe, MoeStep step) {
    DiskExperts *disk = &job->portable->disk;
    step.places = disk->places.address;
    launch_moe_routing(job->encoder->commands, moe, &step);
    if (job->encoder->gpu) disk_experts_fetch(disk, job->encoder, stored, moe, &step);
    launch_moe_experts(job->encoder->commands, moe, &step);
}

static void encode_mix_experts(const Job *job, const Op *op, const Lowered *lowered) {
    const Portable *portable = job->portable;
    MoeStep step = {.method = portable->method,
                    .codebooks = portable->codebooks,
                    .rows = job->tables.row_count,
                    .input = rows_address(op->input),
                    .results = rows_address(op->output),
                    .scratch = portable->scratch};
    if (job->norms_next) {
        step.next_norm_weight = vector_address(job->norms_next->projection.norm.weight);
        step.next_epsilon = job->norms_next->projection.norm.epsilon;
    }
    if (op->moe.experts->streamed)
        encode_streamed_experts(job, lowered, step);
    else if (op->moe.experts->stored)
        encode_stored_experts(job, op->moe.experts->stored, &lowered->moe.layer, step);
    else
        launch_moe(job->encoder->commands, &lowered->moe.layer, &step);
}

static AttentionScratch attention_scratch(const Job *job) {
    const Workload *workload = &job->portable->backend.workload;
    return (AttentionScratch){job->portable->scratch.address, (uint32_t)workload->max_rows,
                              (uint32_t)workload->max_positions};
}

static void encode_attend(const Job *job, const Attention *attention, const AttentionLayer *layer) {
    GpuCommands *commands = job->encoder->commands;
    AttentionScratch scratch = attention_scratch(job);
    launch_attention(commands, &job->tables, layer, &scratch);
    if (!job->step->shape.weighed_keys || attention->window || attention->is_drafters) return;
    launch_barrier(commands);
    launch_key_weights(commands, &job->tables, layer, &scratch, attention->layer == 0 && attention->keys,
                       address_of(job->step->key_weights));
}

static void sample_logits(const Job *job, Address logits, uint32_t vocabulary, float cap) {
    launch_sample(job->encoder->commands, &job->tables,
                  &(Sampling){.logits = logits,
                              .samples = address_of(job->step->samples),
                              .sampled = address_of(job->step->sampled),
                              .scratch = job->portable->scratch.address,
                              .sample_count = (uint32_t)job->step->shape.sample_count,
                              .vocabulary = vocabulary,
                              .cap = cap});
}

static void encode_sample(const Job *job, const Op *op) {
    uint32_t count = (uint32_t)job->step->shape.sample_count;
    if (!count) return;
    const PortableMatrix *matrix = &op->head.matrix->packed;
    Address logits = job->portable->backend.runner.logits.address;
    MatmulInput input = norm_input(job, op->input, op->head.norm, count < job->tables.row_count ? job->tables.rows : 0);
    input.rows = count;
    launch_matmul(job->encoder->commands, &input, matrix, 0, logits);
    launch_barrier(job->encoder->commands);
    sample_logits(job, logits, matrix->outputs, op->head.cap);
}

static void encode_sum(const Job *job, const RowSum *sum) {
    RowTerm terms[COUNT_OF(sum->terms)] = {0};
    for (size_t i = 0; i < COUNT_OF(terms) && sum->terms[i].input; i++)
        terms[i] = (RowTerm){rows_address(sum->terms[i].input), vector_address(sum->terms[i].norm.weight),
                             sum->terms[i].norm.epsilon, sum->terms[i].scale};
    launch_row_sum(job->encoder->commands, job->tables.row_count, terms, (uint32_t)sum->output->width,
                   (uint32_t)row_sum_run(sum), rows_address(sum->output));
}

static NormedRows normed_rows(const Rows *rows, Norm norm) {
    return (NormedRows){rows_address(rows), vector_address(norm.weight), norm.epsilon, (uint32_t)rows->width};
}

static void encode_copy(const Job *job, const Op *op) {
    const RowCopy *copy = &op->copy;
    uint32_t width = (uint32_t)copy->to->width;
    NormedRows from = copy->from ? normed_rows(copy->from, copy->norm) : (NormedRows){.width = width};
    Address to = rows_address(copy->to) + (copy->from ? sizeof(float) * (size_t)copy->first_column : 0);
    if (op->kind != OP_COPY)
        launch_row_recall(job->encoder->commands, &job->tables, &from, job->portable->ring_offset, op->kind == OP_SHIFT,
                          to, width);
    else
        launch_row_copy(job->encoder->commands, job->tables.row_count, &from, to, width);
}

static void encode_store_ring(const Job *job, const Rows *rows) {
    launch_row_remember(job->encoder->commands, &job->tables, rows_address(rows), (uint32_t)rows->width,
                        job->portable->ring_offset);
}

static void encode_mix(const Job *job, const RowMix *mix) {
    launch_row_mix(job->encoder->commands, &job->tables,
                   &(PortableRowMix){.input = normed_rows(mix->input, mix->norm),
                                     .kernels = rows_address(mix->kernels),
                                     .base = vector_address(mix->base),
                                     .results = rows_address(mix->output),
                                     .kernels_width = (uint32_t)mix->kernels->width,
                                     .side = (uint32_t)mix->side});
}

static void encode_layer_norm(const Job *job, const Rows *rows, const LayerNorm *norm) {
    launch_layer_norm(job->encoder->commands, job->tables.row_count,
                      &(LayerNormArguments){.rows = rows_address(rows),
                                            .results = rows_address(norm->normed ? norm->normed : rows),
                                            .input_bias = vector_address(norm->input_bias),
                                            .weight = vector_address(norm->weight),
                                            .bias = vector_address(norm->bias),
                                            .epsilon = norm->epsilon,
                                            .width = (uint32_t)rows->width});
}

static void encode_look_up(const Job *job, const Rows *rows, const RowLookup *lookup) {
    launch_look_up(job->encoder->commands, job->tables.row_count,
                   &(LookUpArguments){.rows = rows_address(rows),
                                      .table = vector_address(lookup->table),
                                      .taps = rows_address(lookup->taps),
                                      .width = (uint32_t)rows->width,
                                      .entries = (uint32_t)(lookup->table->count / (size_t)rows->width),
                                      .taps_width = (uint32_t)lookup->taps->width});
}

// Kernels need not honour infinities.
static void encode_clamp(const Job *job, const Op *op) {
    launch_clamp(job->encoder->commands, job->tables.row_count,
                 &(ClampArguments){.rows = rows_address(op->input),
                                   .gates = rows_address(op->clamp.gates),
                                   .results = rows_address(op->output),
                                   .low = MAX(op->clamp.low, -FLT_MAX),
                                   .high = MIN(op->clamp.high, FLT_MAX),
                                   .width = (uint32_t)op->output->width,
                                   .reads_operand = op->input->role == ROWS_OPERAND,
                                   .writes_operand = op->output->role == ROWS_OPERAND});
}

static void encode_index(const Job *job, const IndexArguments *arguments) {
    AttentionScratch scratch = attention_scratch(job);
    launch_index(job->encoder->commands, &job->tables, *arguments, &scratch);
}

static void encode_norm_streams(const Job *job, const StreamNorm *norm) {
    launch_streams_norm(job->encoder->commands, job->tables.row_count,
                        &(StreamArguments){.streams = rows_address(norm->streams),
                                           .results = rows_address(norm->output),
                                           .weight = vector_address(norm->norm.weight),
                                           .inject = vector_address(norm->inject),
                                           .shares = rows_address(norm->shares),
                                           .epsilon = norm->norm.epsilon,
                                           .width = (uint32_t)norm->streams->width / STREAM_COUNT});
}

static void encode_read_streams(const Job *job, const StreamRead *read) {
    launch_streams_read(job->encoder->commands, job->tables.row_count,
                        &(StreamArguments){.streams = rows_address(read->streams),
                                           .results = rows_address(read->output),
                                           .gates = rows_address(read->gates),
                                           .scale_0 = read->scales[0],
                                           .scale_1 = read->scales[1],
                                           .scale_2 = read->scales[2],
                                           .scale_3 = read->scales[3],
                                           .width = (uint32_t)read->output->width},
                        read->streams->role == ROWS_OPERAND);
}

static void encode_write_streams(const Job *job, const StreamWrite *write) {
    launch_streams_write(job->encoder->commands, job->tables.row_count,
                         &(StreamArguments){.streams = rows_address(write->streams),
                                            .shares = rows_address(write->shares),
                                            .branch = rows_address(write->branch),
                                            .width = (uint32_t)write->branch->width});
}

static void encode(const Job *job, const Op *op, const Lowered *lowered) {
    switch (op->kind) {
    case OP_EMBED: encode_embed(job, op); break;
    case OP_PROJECT_GELU:
    case OP_PROJECT: encode_project(job, op); break;
    case OP_PROJECT_GATED: encode_project_gated(job, op); break;
    case OP_PROJECT_ADD:
    case OP_PROJECT_SET: encode_project_to_residual(job, op); break;
    case OP_MIX_EXPERTS: encode_mix_experts(job, op, lowered); break;
    case OP_ATTEND: encode_attend(job, &op->attention, &lowered->attention); break;
    case OP_DELTA_RULE:
        launch_delta_rule(job->encoder->commands, &job->tables, &lowered->delta, job->portable->scratch.address);
        break;
    case OP_MAMBA:
        launch_mamba(job->encoder->commands, &job->tables, &lowered->mamba, job->portable->scratch.address);
        break;
    case OP_SAMPLE: encode_sample(job, op); break;
    case OP_SUM: encode_sum(job, &op->sum); break;
    case OP_COPY:
    case OP_RECALL:
    case OP_SHIFT: encode_copy(job, op); break;
    case OP_STORE_RING: encode_store_ring(job, op->input); break;
    case OP_MIX: encode_mix(job, &op->mix); break;
    case OP_INDEX: encode_index(job, &lowered->index); break;
    case OP_NORM_STREAMS: encode_norm_streams(job, &op->stream_norm); break;
    case OP_READ_STREAMS: encode_read_streams(job, &op->stream_read); break;
    case OP_WRITE_STREAMS: encode_write_streams(job, &op->stream_write); break;
    case OP_MIX_NGRAMS: launch_ngram_mix(job->encoder->commands, &job->tables, lowered->ngrams); break;
    case OP_SILU:
        launch_silu(job->encoder->commands, job->tables.row_count, rows_address(op->input), (uint32_t)op->input->width,
                    rows_address(op->output));
        break;
    case OP_ATTEND_SPANS:
        launch_span_attention(job->encoder->commands, &job->tables, &lowered->attention,
                              job->portable->scratch.address);
        break;
    case OP_LAYER_NORM: encode_layer_norm(job, op->output, &op->layer_norm); break;
    case OP_LOOK_UP: encode_look_up(job, op->output, &op->lookup); break;
    case OP_CLAMP: encode_clamp(job, op); break;
    default: break; // the runner makes host calls and plain copies, and lowering has refused any other op
    }
}

// A MoE block's last kernel holds whole rows, so it can save the next projection a kernel and a barrier.
static bool can_norm_for(const Op *op, const Op *next) {
    return op->kind == OP_MIX_EXPERTS && next->kind == OP_PROJECT && next->input == op->output &&
           next->projection.norm.weight;
}

void portable_encode_ops(void *context, GpuEncoder *encoder, const DeviceStep *step, int first_op, int end_op) {
    Job job = job_of(context, encoder, step);
    const Op *ops = job.portable->backend.workload.programs[step->shape.program].ops;
    const Lowered *lowered = job.portable->programs[step->shape.program];
    for (int i = first_op; i < end_op && encoder->commands->error.status == STATUS_OK; i++) {
        if (i > first_op) launch_barrier(encoder->commands);
        job.normed = job.norms_next;
        job.norms_next = i + 1 < end_op && can_norm_for(&ops[i], &ops[i + 1]) ? &ops[i + 1] : NULL;
        encode(&job, &ops[i], &lowered[i]);
    }
}

// The logits were capped when they were first sampled.
void portable_encode_resample(void *context, GpuEncoder *encoder, const DeviceStep *step, GpuMemory logits) {
    Job job = job_of(context, encoder, step);
    sample_logits(&job, logits.address, (uint32_t)(logits.size / sizeof(float)), 0);
}

GpuMemory portable_rows_memory(const Rows *rows, int row_count) {
    return gpu_memory_slice(rows->memory, 0, sizeof(float) * (size_t)row_count * (size_t)rows->width);
}
