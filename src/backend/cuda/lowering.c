#include "backend/cuda/lowering.h"

#include "backend/cuda/attention/index.h"
#include "backend/cuda/attention/spans.h"
#include "backend/cuda/deltanet/delta_rule.h"
#include "backend/cuda/driver.h"
#include "backend/cuda/fusion.h"
#include "backend/cuda/mamba/mamba.h"
#include "backend/cuda/matmul/gemm_plan.h"
#include "backend/cuda/rows/row_sum.h"
#include "backend/cuda/rows/streams.h"
#include "backend/cuda/sample/sample.h"
#include "backend/program/ops.h"

typedef struct RowsLink {
    Rows rows;
    Staging staging; // its buffers, once a matmul reads these rows
    struct RowsLink *next;
} RowsLink;

typedef struct {
    Lowering *lowering;
    const Workload *workload;
    Instruction *instruction; // of the op that is being lowered
    // The most that any operation needs.
    size_t next_slice_bytes, attention_bytes[ATTENTION_SCRATCHES], delta_bytes, sample_bytes, moe_bytes;
    size_t index_bytes, span_bytes, share_bytes, carry_bytes;
    // In this program:
    StreamUse *last_use;
    const Rows *mixed; // that a RowMix has added to
    Error *error;
    bool ok;
} Lowerer;

Rows *lowering_add_rows(Lowering *lowering, RowsRole role, int width, Error *error) {
    if (role == ROWS_RESIDUAL && width % TILE_OUTPUTS != 0)
        return FAIL_NULL(error, STATUS_UNSUPPORTED, "the GPU kernels need a hidden size that %d divides, not %d",
                         TILE_OUTPUTS, width);
    RowsLink *link = ARENA_NEW(&lowering->backend.gpu.arena, RowsLink, 1);
    if (!link) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *link = (RowsLink){.rows = {.role = role, .width = width}, .next = lowering->rows};
    lowering->rows = link;
    return &link->rows;
}

static void *allocate(Lowerer *lowerer, size_t size) {
    GpuMemory memory;
    lowerer->ok = lowerer->ok && gpu_backend_scratch(&lowerer->lowering->backend, size, &memory, lowerer->error);
    return lowerer->ok ? cuda_pointer(memory) : NULL;
}

static void allocate_rows(Lowerer *lowerer, Rows *rows, int count) {
    size_t width = (size_t)rows->width;
    size_t row_bytes = rows->role == ROWS_OPERAND ? ROUND_UP(width, RECORD_COLUMNS) * 2 : width * sizeof(float);
    rows->capacity = ROUND_UP(count, ROW_CAPACITY_UNIT);
    rows->data = allocate(lowerer, (size_t)rows->capacity * row_bytes);
}

static Staging staging_of(Lowerer *lowerer, const Rows *residual, Norm norm) {
    Staging *staging = &((RowsLink *)residual)->staging;
    if (!staging->operand.data) {
        size_t column_bytes = (size_t)residual->capacity * sizeof(float);
        staging->operand = (Rows){.role = ROWS_OPERAND, .width = residual->width};
        allocate_rows(lowerer, &staging->operand, residual->capacity);
        staging->square_stride = ROUND_UP(residual->width / TILE_OUTPUTS, 4);
        staging->squares = allocate(lowerer, (size_t)staging->square_stride * column_bytes);
        staging->row_scales = allocate(lowerer, column_bytes);
    }
    staging->weight = norm.weight ? norm.weight->values : NULL;
    staging->epsilon = norm.epsilon;
    return *staging;
}

// A matmul that adds has few outputs, and slices give it enough warps to keep memory busy.
static Matmul matmul_of(MatmulKind kind, const Matrix *matrix) {
    int records = CEIL_DIV(matrix->columns, RECORD_COLUMNS);
    int slice_records = kind == MATMUL_ADD ? MIN(MAX(2, CEIL_DIV(records, SLICES_MAX)), records) : records;
    return (Matmul){.kind = kind,
                    .part_count = 1,
                    .parts = {{.matrix = *matrix}},
                    .records = records,
                    .slice_records = slice_records,
                    .slice_count = CEIL_DIV(records, slice_records)};
}

static Matmul normed_matmul(Lowerer *lowerer, MatmulKind kind, const Rows *residual, Norm norm, const Matrix *matrix) {
    Matmul matmul = matmul_of(kind, matrix);
    matmul.staging = staging_of(lowerer, residual, norm);
    matmul.input = matmul.staging.operand;
    return matmul;
}

static void lower_project(Lowerer *lowerer, const Rows *residual, const Projection *projection) {
    Matmul matmul = normed_matmul(lowerer, MATMUL_PLAIN, residual, projection->norm, projection->parts[0].matrix);
    matmul.part_count = projection->part_count;
    for (int i = 0; i < projection->part_count; i++) {
        const Vector *bias = projection->parts[i].bias;
        matmul.parts[i] =
            (MatmulPart){*projection->parts[i].matrix, bias ? bias->values : NULL, projection->parts[i].output->data};
    }
    *lowerer->instruction = (Instruction){.residual = residual, .matmul = matmul};
}

static void lower_project_gated(Lowerer *lowerer, const Rows *residual, const GatedProjection *projection) {
    Matmul matmul = normed_matmul(lowerer, MATMUL_GATED, residual, projection->norm, projection->gate);
    if (projection->up) {
        matmul.parts[matmul.part_count++].matrix = *projection->up;
    } else if (projection->factors) {
        matmul.factors = (const float *)projection->factors->data + projection->first_factor;
        matmul.factor_stride = projection->factors->width;
    }
    matmul.gated = *projection->output;
    matmul.activation = projection->activation;
    *lowerer->instruction = (Instruction){.residual = residual, .matmul = matmul};
}

static void lower_project_gelu(Lowerer *lowerer, const Rows *residual, const Projection *projection) {
    if (projection->part_count != 1)
        lowerer->ok = FAIL(lowerer->error, STATUS_UNSUPPORTED, "on CUDA a projection with GELU has one part");
    lower_project(lowerer, residual, projection);
    Matmul *matmul = &lowerer->instruction->matmul;
    matmul->kind = MATMUL_GELU;
    matmul->gated = *projection->parts[0].output;
    if (projection->gelu_by_tanh) matmul->activation = ACTIVATION_GELU_TANH;
}

static void lower_to_residual(Lowerer *lowerer, const Rows *operand, const Matrix *matrix, Rows *residual,
                              bool replaces) {
    size_t row_tiles = (size_t)residual->capacity / GEMV_ROWS_MAX; // no tile has fewer rows
    lowerer->next_slice_bytes = MAX(lowerer->next_slice_bytes, row_tiles * (size_t)tile_count(matrix) * sizeof(int));
    Matmul matmul = matmul_of(MATMUL_ADD, matrix);
    // Only decoding has so few rows that it needs slices.
    if (!lowerer->workload->programs[PROGRAM_MAIN].count) matmul.slice_records = matmul.records, matmul.slice_count = 1;
    matmul.input = *operand;
    matmul.parts[0].output = residual->data;
    matmul.replaces = replaces;
    *lowerer->instruction = (Instruction){.residual = residual, .matmul = matmul};
}

static void lower_sum(Lowerer *lowerer, const RowSum *sum) {
    lowerer->ok = lowerer->ok && row_sum_check(sum, lowerer->error);
    sum->output->is_summed |= row_sum_can_stage(sum);
    *lowerer->instruction = (Instruction){.residual = sum->output};
}

static void lower_layer_norm(Lowerer *lowerer, const Rows *rows, const LayerNorm *norm) {
    if (rows->width > ROW_SUM_RUN_MAX)
        lowerer->ok = FAIL(lowerer->error, STATUS_UNSUPPORTED, "on CUDA a layer norm has up to %d columns, not %d",
                           ROW_SUM_RUN_MAX, rows->width);
    *lowerer->instruction = (Instruction){.residual = norm->normed ? norm->normed : rows};
}

static void lower_mix(Lowerer *lowerer, const RowMix *mix) {
    if (mix->output->width > ROW_SUM_RUN_MAX)
        lowerer->ok = FAIL(lowerer->error, STATUS_UNSUPPORTED, "on CUDA rows that mix have up to %d columns, not %d",
                           ROW_SUM_RUN_MAX, mix->output->width);
    *lowerer->instruction = (Instruction){.residual = mix->output};
}

static void lower_mix_experts(Lowerer *lowerer, const Rows *residual, const Moe *moe) {
    lowerer->ok = lowerer->ok && moe_check(moe, residual, lowerer->error);
    if (!lowerer->ok) return;
    *lowerer->instruction = (Instruction){.residual = residual, .moe = {.moe = moe}};
    lowerer->moe_bytes = MAX(lowerer->moe_bytes, moe_scratch_bytes(moe, lowerer->workload->max_rows));
    if (!moe->experts->streamed) return;
    StreamUse *use = &lowerer->instruction->moe.use;
    expert_stream_add_use(&lowerer->lowering->backend.experts, moe->experts->streamed, moe->chosen, lowerer->last_use,
                          use);
    lowerer->last_use = use;
}

static void lower_attend(Lowerer *lowerer, const Attention *attention) {
    lowerer->ok = lowerer->ok && attention_check(attention, lowerer->error);
    if (!lowerer->ok) return;
    size_t *most = &lowerer->attention_bytes[attention_scratch_index(attention)];
    *most = MAX(*most, attention_scratch_bytes(lowerer->workload, attention));
}

static void check_streams(Lowerer *lowerer, const Rows *streams) {
    if (streams->width > STREAM_COUNT * STREAM_WIDTH_MAX)
        lowerer->ok = FAIL(lowerer->error, STATUS_UNSUPPORTED, "on CUDA a residual stream has up to %d columns, not %d",
                           STREAM_WIDTH_MAX, streams->width / STREAM_COUNT);
}

static void lower_sample(Lowerer *lowerer, const Rows *residual, const Head *head) {
    Matmul matmul = normed_matmul(lowerer, MATMUL_PLAIN, residual, head->norm, head->matrix);
    *lowerer->instruction = (Instruction){.residual = residual, .matmul = matmul};
}

// Checks that the kernels support the op, counts its scratch, and writes its instruction.
static void lower(Lowerer *lowerer, const Op *op) {
    switch (op->kind) {
    case OP_PROJECT: lower_project(lowerer, op->input, &op->projection); break;
    case OP_PROJECT_GATED: lower_project_gated(lowerer, op->input, &op->gated); break;
    case OP_PROJECT_ADD: lower_to_residual(lowerer, op->input, op->matrix, op->output, false); break;
    case OP_PROJECT_SET: lower_to_residual(lowerer, op->input, op->matrix, op->output, true); break;
    case OP_MIX_EXPERTS: lower_mix_experts(lowerer, op->input, &op->moe); break;
    case OP_ATTEND: lower_attend(lowerer, &op->attention); break;
    case OP_DELTA_RULE: lowerer->delta_bytes = delta_rule_scratch_bytes(lowerer->workload); break;
    case OP_MAMBA: lowerer->delta_bytes = mamba_scratch_bytes(lowerer->workload); break;
    case OP_SAMPLE: lower_sample(lowerer, op->input, &op->head); break;
    case OP_SUM: lower_sum(lowerer, &op->sum); break;
    case OP_PROJECT_GELU: lower_project_gelu(lowerer, op->input, &op->projection); break;
    case OP_ATTEND_SPANS:
        lowerer->span_bytes = MAX(lowerer->span_bytes, span_attention_scratch_bytes(lowerer->workload, &op->attention));
        break;
    case OP_LAYER_NORM: lower_layer_norm(lowerer, op->output, &op->layer_norm); break;
    case OP_MIX: lower_mix(lowerer, &op->mix); break;
    case OP_INDEX: lowerer->index_bytes = index_scratch_bytes(lowerer->workload); break;
    case OP_NORM_STREAMS: check_streams(lowerer, op->stream_norm.streams); break;
    case OP_WRITE_STREAMS: check_streams(lowerer, op->stream_write.streams); break;
    case OP_MIX_NGRAMS: check_streams(lowerer, op->ngrams.streams); break;
    case OP_READ_STREAMS: lowerer->instruction->residual = op->stream_read.output; break;
    case OP_PLACE_IMAGES:
    case OP_LOOK_UP:
    case OP_CLAMP:
    case OP_FOLD:
    case OP_SILU:
    case OP_EMBED:
    case OP_COPY:
    case OP_SHIFT:
    case OP_RECALL:
    case OP_STORE_RING:
    case OP_CALL_HOST: break;
    default: lowerer->ok = FAIL(lowerer->error, STATUS_UNSUPPORTED, "CUDA has no kernel for the op %s", op_name(op));
    }
}

static void count_gemm_scratch(Lowerer *lowerer, const Instruction *instruction) {
    const Launch *launch = lowerer->lowering->launch;
    const Matmul *matmul = &instruction->matmul;
    int rows = instruction->op->kind == OP_SAMPLE ? lowerer->workload->max_samples : matmul->input.capacity;
    lowerer->share_bytes = MAX(lowerer->share_bytes, gemm_share_bytes(matmul, rows));
    lowerer->carry_bytes = MAX(lowerer->carry_bytes, gemm_carry_bytes(launch, matmul, rows));
}

// Of a piece with integer weights, only the sampling and the routing are this file's.
static void lower_piece(Lowerer *lowerer, const Piece *piece, Instruction *instruction) {
    const Op *op = piece->op;
    lowerer->instruction = instruction;
    if (!(piece->call || piece->fp8) || op->kind == OP_MIX_EXPERTS) lower(lowerer, op);
    if (op->kind == OP_SAMPLE)
        lowerer->sample_bytes =
            MAX(lowerer->sample_bytes, sample_scratch_bytes(lowerer->workload, op->head.matrix->outputs));
    instruction->op = op;
    instruction->int8 = piece->call;
    instruction->fp8 = piece->fp8;
    // DFlash2's stream grows as large as Gemma's. It lies in the model's rows, whose own staging must keep its bits.
    if (op->kind == OP_MIX && op->mix.side) lowerer->mixed = op->mix.output;
    instruction->is_scaled = lowerer->mixed && instruction->residual == lowerer->mixed;
    if (is_matmul(instruction) && lowerer->lowering->launch->hopper) count_gemm_scratch(lowerer, instruction);
}

// A drafter's projection with few outputs leaves most warps idle, unless it has slices as a matmul that adds does.
static bool is_narrow(const Piece *piece) {
    enum { OUTPUTS_MAX = 2048 };
    const Op *op = piece->op;
    if (piece->call || piece->fp8 || op->kind != OP_PROJECT || op->projection.part_count != 1) return false;
    const Rows *output = op->projection.parts[0].output;
    return !op->projection.parts[0].bias && op->input->width <= ROW_SUM_RUN_MAX && output->width <= OUTPUTS_MAX &&
           output->width % TILE_OUTPUTS == 0;
}

// Such a matmul scales no rows, so an instruction before it stages them fully normed. Returns the matmul's.
static Instruction *lower_narrow(Lowerer *lowerer, const Op *op, Instruction *first) {
    Arena *arena = &lowerer->lowering->backend.gpu.arena;
    Staging staging = staging_of(lowerer, op->input, op->projection.norm);
    staging.squares = NULL;
    Op set = {OP_PROJECT_SET, &((RowsLink *)op->input)->staging.operand, op->projection.parts[0].output,
              .matrix = op->projection.parts[0].matrix};
    const Op *kept = arena_copy(arena, &set, sizeof set);
    *first = (Instruction){.op = op, .residual = op->input, .only_stages = true, .matmul.staging = staging};
    first->next = kept ? ARENA_NEW(arena, Instruction, 1) : NULL;
    if (first->next) lower_piece(lowerer, &(Piece){.op = kept}, first->next);
    return first->next;
}

static void lower_program(Lowerer *lowerer, Instruction **lowered, const Program *program, const Piece *pieces) {
    if (!lowerer->ok || !program->count) return;
    lowerer->last_use = NULL;
    lowerer->mixed = NULL;
    bool drafts = program_drafts((ProgramKind)(program - lowerer->workload->programs));
    Arena *arena = &lowerer->lowering->backend.gpu.arena;
    Instruction *instructions = *lowered = ARENA_NEW(arena, Instruction, (size_t)program->count);
    for (int i = 0; !arena->failed && lowerer->ok && i < program->count; i++) {
        Instruction *instruction = &instructions[i], *after = i + 1 < program->count ? instruction + 1 : NULL;
        for (const Piece *piece = &pieces[i]; piece && instruction; piece = piece->next) {
            if (drafts && is_narrow(piece))
                instruction = lower_narrow(lowerer, piece->op, instruction);
            else
                lower_piece(lowerer, piece, instruction);
            if (!instruction) break;
            instruction = instruction->next = piece->next ? ARENA_NEW(arena, Instruction, 1) : after;
        }
    }
    if (lowerer->ok && !arena->failed) find_mixers(instructions, arena);
    if (arena->failed) lowerer->ok = FAIL_NO_MEMORY(lowerer->error);
}

bool lowering_build(Lowering *lowering, Error *error) {
    const Workload *workload = &lowering->backend.workload;
    ExpertStream *experts = &lowering->backend.experts;
    Lowerer lowerer = {.lowering = lowering, .workload = workload, .error = error, .ok = true};
    lowering->ring_offset = slab_sizes_part_ends(&lowering->slabs, false).state;
    Piece *pieces[PROGRAM_COUNT];
    if (!int8_plan(&lowering->int8, pieces, error)) return false;
    for (int i = 0; i < PROGRAM_COUNT; i++)
        if (!fp8_plan(&lowering->fp8, &lowering->backend.gpu.arena, &workload->programs[i], pieces[i], error))
            return false;
    if (!fp8_allocate(&lowering->fp8, &lowering->backend, error)) return false;
    for (RowsLink *link = lowering->rows; link; link = link->next)
        allocate_rows(&lowerer, &link->rows, workload_row_capacity(workload, &link->rows));
    for (int i = 0; i < PROGRAM_COUNT; i++)
        lower_program(&lowerer, &lowering->programs[i], &workload->programs[i], pieces[i]);
    lowering->next_slices = allocate(&lowerer, lowerer.next_slice_bytes);
    if (lowerer.share_bytes) lowering->shares = allocate(&lowerer, lowerer.share_bytes);
    if (lowerer.carry_bytes) {
        lowering->carries = allocate(&lowerer, lowerer.carry_bytes);
        lowering->carry_flags =
            allocate(&lowerer, (size_t)lowering->launch->multiprocessors * GEMM_WORKERS_MAX * sizeof(int));
    }
    for (int i = 0; i < ATTENTION_SCRATCHES; i++)
        lowering->attention_scratch[i] = allocate(&lowerer, lowerer.attention_bytes[i]);
    lowering->index_scratch = allocate(&lowerer, lowerer.index_bytes);
    lowering->chain_arrivals = allocate(&lowerer, sizeof(unsigned));
    lowering->span_scratch = allocate(&lowerer, lowerer.span_bytes);
    lowering->delta_scratch = allocate(&lowerer, lowerer.delta_bytes);
    lowering->sample_scratch = allocate(&lowerer, lowerer.sample_bytes);
    lowering->moe_scratch = allocate(&lowerer, lowerer.moe_bytes);
    if (experts->layers) lowering->expert_moves = allocate(&lowerer, sizeof *lowering->expert_moves);
    if (lowering->expert_moves) experts->traffic = cuda_memory(&lowering->expert_moves->traffic, sizeof(ExpertTraffic));
    return lowerer.ok;
}
