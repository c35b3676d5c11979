#include "backend/cuda/fp8/calls.h"

#include "backend/cuda/driver.h"
#include "backend/program/liveness.h"

#include <stdlib.h>

// A mixture's matrices are never FP8 lines.
static bool has_fp8_weights(const Op *op) {
    if (op->kind == OP_MIX_EXPERTS) return false;
    for (const Operand *operand = op_operands(op); operand->use; operand++)
        if (operand->use == OPERAND_WEIGHTS && fp8_weights(operand_get(op, operand))) return true;
    return false;
}

static bool reads_operand(const Op *op) {
    return op->kind == OP_PROJECT_ADD || op->kind == OP_PROJECT_SET;
}

static bool check_op(const Op *op, Error *error) {
    if (op->kind == OP_PROJECT_GATED && op->gated.up && !(fp8_weights(op->gated.gate) && fp8_weights(op->gated.up)))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "--arithmetic fp8 cannot pair an FP8 matrix with a gate or an up of another kind");
    return op->kind == OP_PROJECT || op->kind == OP_PROJECT_GATED || reads_operand(op) ||
           FAIL(error, STATUS_UNSUPPORTED, "--arithmetic fp8 has no kernel for the op %s", op_name(op));
}

// Whether op `index` is an FP8 gated projection whose result only the next op reads, with FP8 weights too.
static bool feeds_only_next(const Program *program, const Liveness *liveness, int index) {
    const Op *op = &program->ops[index], *next = op + 1;
    if (op->kind != OP_PROJECT_GATED || !has_fp8_weights(op) || index + 1 == program->count || !reads_operand(next) ||
        next->input != op->gated.output || !has_fp8_weights(next))
        return false;
    for (int later = index + 2; later < program->count; later++)
        for (int i = 0; op_operands(&program->ops[later])[i].use; i++)
            if (liveness[later].sources[i] == index) return false;
    return true;
}

// Leaves a projection's FP8 parts to `own`. Returns an op for the others, without the norm, or NULL if there are none.
static const Op *divide_projection(Arena *arena, Op *own) {
    Op others = {OP_PROJECT, own->input, .projection = {.part_count = 0}};
    Projection all = own->projection;
    own->projection.part_count = 0;
    for (int i = 0; i < all.part_count; i++) {
        Projection *to = fp8_weights(all.parts[i].matrix) ? &own->projection : &others.projection;
        to->parts[to->part_count++] = all.parts[i];
    }
    return others.projection.part_count ? arena_copy(arena, &others, sizeof others) : NULL;
}

static bool plan_op(Fp8 *fp8, Arena *arena, Fp8Call call, Piece *piece, Error *error) {
    if (!check_op(piece->op, error)) return false;
    Op own = *piece->op;
    const Op *others = own.kind == OP_PROJECT ? divide_projection(arena, &own) : NULL;
    Fp8Buffer *buffer = reads_operand(&own) ? &fp8->operands : &fp8->residuals;
    buffer->blocks = MAX(buffer->blocks, CEIL_DIV(own.input->width, FP8_BLOCK));
    call.op = arena_copy(arena, &own, sizeof own);
    if (others) {
        const Fp8Call *rest = arena_copy(arena, &(Fp8Call){.op = call.op, .only_multiplies = true}, sizeof call);
        Piece *last = arena_copy(arena, &(Piece){.op = call.op, .fp8 = rest}, sizeof *last);
        piece->next = arena_copy(arena, &(Piece){.op = others, .next = last}, sizeof *last);
        call.only_rounds = true;
    }
    piece->fp8 = arena_copy(arena, &call, sizeof call);
    return !arena->failed || FAIL_NO_MEMORY(error);
}

bool fp8_plan(Fp8 *fp8, Arena *arena, const Program *program, Piece *pieces, Error *error) {
    if (!fp8->is_on || !program->count) return true;
    Liveness *liveness = liveness_find(program->ops, program->count, error);
    bool ok = liveness != NULL;
    Fp8Call call = {0};
    for (int i = 0; ok && i < program->count; i++) {
        call = (Fp8Call){.rounds_for_next = feeds_only_next(program, liveness, i),
                         .is_rounded_before = call.rounds_for_next};
        if (has_fp8_weights(&program->ops[i])) ok = plan_op(fp8, arena, call, &pieces[i], error);
    }
    free(liveness);
    return ok;
}

static bool allocate_buffer(Fp8Buffer *buffer, GpuBackend *backend, Error *error) {
    int capacity = ROUND_UP(backend->workload.max_rows, FP8_CAPACITY_UNIT);
    size_t lines = (size_t)buffer->blocks * (size_t)capacity;
    GpuMemory memory;
    if (!lines) return true;
    if (!gpu_backend_scratch(backend, lines * (FP8_BLOCK + sizeof(float)), &memory, error)) return false;
    GpuMemory scales = gpu_memory_slice(memory, lines * FP8_BLOCK, lines * sizeof(float));
    buffer->rows = (Fp8Rows){cuda_pointer(memory), cuda_pointer(scales), capacity};
    return true;
}

bool fp8_allocate(Fp8 *fp8, GpuBackend *backend, Error *error) {
    return allocate_buffer(&fp8->residuals, backend, error) && allocate_buffer(&fp8->operands, backend, error);
}

static void add_part(Fp8Matmul *matmul, const Matrix *matrix, const Vector *bias, const Rows *output) {
    matmul->parts[matmul->part_count++] =
        (Fp8Part){*fp8_weights(matrix), bias ? bias->values : NULL, output ? output->data : NULL};
}

static Fp8Matmul matmul_of(const Fp8 *fp8, const Fp8Call *call, int row_count) {
    const Op *op = call->op;
    Fp8Matmul matmul = {.kind = op->kind == OP_PROJECT_ADD ? FP8_ADD : FP8_PLAIN,
                        .row_count = row_count,
                        .blocks = CEIL_DIV(op->input->width, FP8_BLOCK),
                        .input = reads_operand(op) ? fp8->operands.rows : fp8->residuals.rows};
    if (reads_operand(op)) add_part(&matmul, op->matrix, NULL, op->output);
    for (int i = 0; op->kind == OP_PROJECT && i < op->projection.part_count; i++)
        add_part(&matmul, op->projection.parts[i].matrix, op->projection.parts[i].bias, op->projection.parts[i].output);
    if (op->kind != OP_PROJECT_GATED) return matmul;

    const GatedProjection *gated = &op->gated;
    matmul.kind = FP8_GATED;
    matmul.activation = gated->activation;
    matmul.gated = *gated->output;
    if (call->rounds_for_next) matmul.rounded = fp8->operands.rows;
    add_part(&matmul, gated->gate, NULL, NULL);
    if (gated->up) {
        add_part(&matmul, gated->up, NULL, NULL);
    } else if (gated->factors) {
        matmul.factors = (const float *)gated->factors->data + gated->first_factor;
        matmul.factor_stride = gated->factors->width;
    }
    return matmul;
}

static cudaError_t round_residual(const Launch *launch, const Op *op, const Fp8Matmul *matmul, const Staging *staging) {
    Norm norm = op->kind == OP_PROJECT ? op->projection.norm : op->gated.norm;
    Fp8Norm job = {.residual = *op->input,
                   .weight = norm.weight ? norm.weight->values : NULL,
                   .epsilon = norm.epsilon,
                   .rounded = matmul->input};
    if (staging) job.operand = staging->operand, job.operand_scales = staging->row_scales;
    return fp8_round_residual(launch, &job, matmul->row_count);
}

cudaError_t fp8_launch(const Launch *launch, const Fp8 *fp8, const Fp8Call *call, int row_count,
                       const Staging *staging) {
    Fp8Matmul matmul = matmul_of(fp8, call, row_count);
    bool is_few = row_count <= FP8_FEW_ROWS_MAX;
    if (is_few) matmul.input.capacity = ROUND_UP(row_count, FP8_FEW_ROWS_UNIT);
    cudaError_t status = cudaSuccess;
    if (!call->only_multiplies && (is_few || !call->is_rounded_before))
        status = reads_operand(call->op) ? fp8_round_operand(launch, call->op->input, &matmul.input, row_count)
                                         : round_residual(launch, call->op, &matmul, staging);
    return status != cudaSuccess || call->only_rounds ? status : (is_few ? fp8_gemv : fp8_gemm)(launch, &matmul);
}
