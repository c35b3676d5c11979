#include "backend/cuda/int8/plan.h"

#include "backend/cuda/driver.h"
#include "backend/cuda/int8/dense.h"
#include "backend/cuda/int8/mixture.h"
#include "backend/program/ops.h"

// Rows for what lies between the pieces of an op. All ops share those of one purpose and width.
typedef enum { SPARE_GATES, SPARE_UPS, SPARE_HIDDEN, SPARE_SHARED } SpareKind;

typedef struct SpareRows {
    SpareKind kind;
    Rows *rows;
    struct SpareRows *next;
} SpareRows;

// The first failure sticks, and makes later calls do nothing.
typedef struct {
    Int8 *int8;
    Piece *piece;    // the op's last so far; it has no op until one is added
    Int8Input gated; // if it has rows, the op before this one has left its activation to this one
    Int8Call *last_call;
    SpillUse *last_use;
    Error *error;
    bool ok;
} Planner;

static void *keep(Planner *planner, const void *value, size_t size) {
    void *kept = planner->ok ? arena_copy(&planner->int8->backend->gpu.arena, value, size) : NULL;
    if (planner->ok && !kept) planner->ok = FAIL_NO_MEMORY(planner->error);
    return kept;
}

static Rows *spare_rows(Planner *planner, SpareKind kind, int width) {
    static const RowsRole roles[] = {ROWS_PROJECTED, ROWS_PROJECTED, ROWS_OPERAND, ROWS_RESIDUAL};
    Int8 *int8 = planner->int8;
    for (const SpareRows *spare = int8->spare_rows; spare; spare = spare->next)
        if (spare->kind == kind && spare->rows->width == width) return spare->rows;
    Rows *rows = int8->backend->kernels->rows_create(int8->backend, roles[kind], width, planner->error);
    planner->ok &= rows != NULL;
    SpareRows *spare = keep(planner, &(SpareRows){kind, rows, int8->spare_rows}, sizeof *spare);
    if (spare) int8->spare_rows = spare;
    return rows;
}

static void add_piece(Planner *planner, const Op *op, const Int8Call *call) {
    if (planner->ok && planner->piece->op)
        planner->piece = planner->piece->next = keep(planner, &(Piece){0}, sizeof(Piece));
    if (planner->ok) *planner->piece = (Piece){.op = op, .call = call};
}

static void add_op(Planner *planner, const Op *op) {
    add_piece(planner, keep(planner, op, sizeof *op), NULL);
}

static void add_call(Planner *planner, const Op *op, Int8Call draft) {
    draft.int8 = planner->int8;
    draft.op = keep(planner, op, sizeof *op);
    Int8Call *call = keep(planner, &draft, sizeof draft);
    if (!call) return;
    if (op->kind == OP_MIX_EXPERTS)
        int8_plan_mixture(call);
    else
        int8_plan_matmul(call);
    if (call->spills && op->kind != OP_SAMPLE) {
        spill_add_use(&planner->int8->backend->spill, planner->last_use, &call->use);
        planner->last_use = &call->use;
    }
    if (planner->last_call) planner->last_call->next = call;
    planner->last_call = call;
    add_piece(planner, call->op, call);
}

static void add_matmul(Planner *planner, const Op *op, Int8Input input, const Matrix *matrix) {
    Projection projection = {.part_count = 1, .parts = {{.matrix = matrix, .output = op->output}}};
    add_call(planner, op, (Int8Call){.input = input, .projection = projection});
}

static void plan_project(Planner *planner, const Op *op) {
    Op floats = *op;
    Projection integers = {0};
    floats.projection.part_count = 0;
    for (int i = 0; i < op->projection.part_count; i++) {
        Projection *to = int8_matrix(op->projection.parts[i].matrix) ? &integers : &floats.projection;
        to->parts[to->part_count++] = op->projection.parts[i];
    }
    if (floats.projection.part_count) add_op(planner, &floats);
    if (integers.part_count)
        add_call(planner, op, (Int8Call){.input = {op->input, .norm = op->projection.norm}, .projection = integers});
}

// The gates and the ups are plain f32 outputs. If only the next op reads the result, it applies the activation as it
// rounds its input, and so no f16 lies between.
static void plan_gated(Planner *planner, const Op *op, bool next_activates) {
    const GatedProjection *gated = &op->gated;
    Projection both = {gated->norm, gated->up ? 2 : 1, .parts = {{.matrix = gated->gate}, {.matrix = gated->up}}};
    for (int i = 0; i < both.part_count; i++)
        both.parts[i].output = spare_rows(planner, i ? SPARE_UPS : SPARE_GATES, gated->gate->outputs);
    plan_project(planner, &(Op){OP_PROJECT, op->input, .projection = both});
    Int8Input input = {.rows = both.parts[0].output,
                       .activates = true,
                       .activation = gated->activation,
                       .factors = gated->up ? both.parts[1].output : gated->factors,
                       .first_factor = gated->up ? 0 : gated->first_factor};
    if (next_activates)
        planner->gated = input;
    else
        add_call(planner, op, (Int8Call){.input = input, .operand = gated->output});
}

static void plan_op(Planner *planner, const Op *op, bool next_activates);

// The shared expert joins the routed ones' kernels only if it is like them, and all on the device.
static bool keeps_shared_apart(const Moe *moe) {
    const Matrix *shared[] = {moe->shared.gate, moe->shared.up, moe->shared.down};
    bool is_apart = false;
    for (size_t i = 0; i < COUNT_OF(shared); i++) {
        const Int8Matrix *matrix = int8_matrix(shared[i]);
        if (shared[i]) is_apart |= int8_experts(moe->experts) ? !matrix || matrix->panels.spilled_tiles : !!matrix;
    }
    return is_apart;
}

static bool has_integer_weights(const Op *op) {
    if (op->kind == OP_MIX_EXPERTS) return int8_experts(op->moe.experts) || keeps_shared_apart(&op->moe);
    for (const Operand *operand = op_operands(op); operand->use; operand++)
        if (operand->use == OPERAND_WEIGHTS && int8_matrix(operand_get(op, operand))) return true;
    return false;
}

static void plan_mix_experts(Planner *planner, const Op *op) {
    const Moe *moe = &op->moe;
    Op routed = *op;
    Rows *results = NULL;
    if (keeps_shared_apart(moe)) {
        Rows *hidden = spare_rows(planner, SPARE_HIDDEN, moe->shared.gate->outputs);
        results = spare_rows(planner, SPARE_SHARED, op->input->width);
        GatedProjection gated = {moe->norm, moe->shared.gate, moe->shared.up, hidden, .activation = moe->activation};
        plan_op(planner, &(Op){OP_PROJECT_GATED, op->input, .gated = gated}, int8_matrix(moe->shared.down));
        plan_op(planner, &(Op){OP_PROJECT_SET, hidden, results, .matrix = moe->shared.down}, false);
        routed.moe.shared.gate = routed.moe.shared.up = routed.moe.shared.down = NULL;
    }
    add_call(planner, &routed, (Int8Call){.shared = results});
}

static void plan_op(Planner *planner, const Op *op, bool next_activates) {
    Int8Input input = planner->gated.rows ? planner->gated : (Int8Input){.rows = op->input};
    planner->gated = (Int8Input){0};
    if (!planner->ok) return;
    if (!has_integer_weights(op)) {
        add_op(planner, op);
        return;
    }
    switch (op->kind) {
    case OP_EMBED: add_call(planner, op, (Int8Call){0}); break;
    case OP_PROJECT: plan_project(planner, op); break;
    case OP_PROJECT_GATED: plan_gated(planner, op, next_activates); break;
    case OP_PROJECT_ADD:
    case OP_PROJECT_SET: add_matmul(planner, op, input, op->matrix); break;
    case OP_SAMPLE: add_matmul(planner, op, (Int8Input){op->input, .norm = op->head.norm}, op->head.matrix); break;
    case OP_MIX_EXPERTS: plan_mix_experts(planner, op); break;
    default:
        planner->ok = FAIL(planner->error, STATUS_UNSUPPORTED, "int8 has no kernel for the op %s; try --arithmetic f16",
                           op_name(op));
    }
}

// Whether this is a gated projection whose result only the next op reads, with integer weights.
static bool feeds_only_next(const Op *op, const Op *end) {
    if (op->kind != OP_PROJECT_GATED || op + 1 == end) return false;
    const Rows *rows = op->gated.output;
    const Op *next = op + 1;
    if ((next->kind != OP_PROJECT_ADD && next->kind != OP_PROJECT_SET) || next->input != rows ||
        !int8_matrix(next->matrix))
        return false;
    for (op = next + 1; op < end; op++) {
        bool is_written = false;
        for (const Operand *operand = op_operands(op); operand->use; operand++) {
            if (operand_get(op, operand) != rows) continue;
            if (operand_reads(operand)) return false;
            is_written |= operand_writes(operand);
        }
        if (is_written) break;
    }
    return true;
}

static Piece *plan_program(Planner *planner, const Program *program) {
    Piece *pieces = ARENA_NEW(&planner->int8->backend->gpu.arena, Piece, (size_t)program->count + 1);
    if (!pieces) planner->ok = FAIL_NO_MEMORY(planner->error);
    planner->last_call = NULL;
    planner->last_use = NULL;
    for (int i = 0; planner->ok && i < program->count; i++) {
        planner->piece = &pieces[i];
        plan_op(planner, &program->ops[i], feeds_only_next(&program->ops[i], program->ops + program->count));
    }
    return pieces;
}

static void *allocate(Planner *planner, GpuMemoryKind kind, size_t size) {
    GpuBackend *backend = planner->int8->backend;
    size_t *total = kind == GPU_MEMORY_HOST ? &backend->host_bytes : &backend->scratch_bytes;
    GpuMemory memory = {0};
    planner->ok = planner->ok && (!size || gpu_keep(&backend->gpu, kind, size, "a step's activations", total, &memory,
                                                    planner->error));
    return cuda_pointer(memory);
}

static bool start_helper(Planner *planner) {
    Int8 *int8 = planner->int8;
    GpuBackend *backend = int8->backend;
    int8->inputs = allocate(planner, GPU_MEMORY_HOST, int8->needs.inputs);
    int8->results = allocate(planner, GPU_MEMORY_HOST, int8->needs.results);
    int8->hidden = allocate(planner, GPU_MEMORY_HOST, int8->needs.hidden);
    int8->misses = allocate(planner, GPU_MEMORY_HOST, sizeof *int8->misses);
    if (planner->ok)
        int8->helper = cpu_helper_create(int8->options.helper.kernels, int8->options.threads, int8->needs.host_operands,
                                         planner->error);
    if (!int8->helper) return false;
    backend->host_bytes += cpu_helper_bytes(int8->helper);
    return mail_server_start(&backend->mail, &backend->gpu, int8->options.helper.fixed_share, planner->error);
}

bool int8_plan(Int8 *int8, Piece *pieces[PROGRAM_COUNT], Error *error) {
    Planner planner = {.int8 = int8, .error = error, .ok = true};
    for (int i = 0; i < PROGRAM_COUNT; i++) pieces[i] = plan_program(&planner, &int8->backend->workload.programs[i]);
    int8->operands = allocate(&planner, GPU_MEMORY_DEVICE, int8->needs.operands);
    int8->mixture = allocate(&planner, GPU_MEMORY_DEVICE, int8->needs.mixture);
    return int8->needs.inputs ? start_helper(&planner) : planner.ok;
}
