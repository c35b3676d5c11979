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

// Leaves to `own` the parts of a projection that these kernels take. Returns a piece for the others, or NULL.
static Piece *divide_projection(Arena *arena, Op *own) {
    Op others = *own;
    Projection all = own->projection, *kept = &own->projection;
    kept->part_count = others.projection.part_count = 0;
    for (int i = 0; i < all.part_count; i++) {
        const Fp8Weights *weights = fp8_weights(all.parts[i].matrix);
        Projection *to = weights ? kept : &others.projection;
        int place = weights && weights->is_bf16 ? 0 : to->part_count;
        memmove(to->parts + place + 1, to->parts + place, (size_t)(to->part_count++ - place) * sizeof *to->parts);
        to->parts[place] = all.parts[i];
    }
    if (!others.projection.part_count) return NULL;
    return arena_copy(arena, &(Piece){.op = arena_copy(arena, &others, sizeof others)}, sizeof(Piece));
}

static bool plan_op(Fp8 *fp8, Arena *arena, Fp8Call call, Piece *piece, Error *error) {
    if (!check_op(piece->op, error)) return false;
    Op own = *piece->op;
    int blocks = CEIL_DIV(own.input->width, FP8_BLOCK);
    Fp8Buffer *buffer = reads_operand(&own) ? &fp8->operands : &fp8->residuals;
    buffer->blocks = MAX(buffer->blocks, blocks);
    if (own.kind == OP_PROJECT) piece->next = divide_projection(arena, &own);
    if (own.kind == OP_PROJECT && fp8_weights(own.projection.parts[0].matrix)->is_bf16)
        fp8->bf16_residuals.blocks = MAX(fp8->bf16_residuals.blocks, 2 * blocks);
    call.op = arena_copy(arena, &own, sizeof own);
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
    return allocate_buffer(&fp8->residuals, backend, error) && allocate_buffer(&fp8->bf16_residuals, backend, error) &&
           allocate_buffer(&fp8->operands, backend, error);
}

static void add_part(Fp8Matmul *matmul, const Matrix *matrix, const Vector *bias, const Rows *output) {
    matmul->parts[matmul->part_count++] =
        (Fp8Part){*fp8_weights(matrix), bias ? bias->values : NULL, output ? output->data : NULL};
}

static Fp8Matmul matmul_of(const Fp8 *fp8, const Fp8Call *call, int row_count) {
    const Op *op = call->op;
    Fp8Matmul matmul = {.kind = op->kind == OP_PROJECT_ADD ? FP8_ADD : FP8_PLAIN,
                        .row_count = row_count,
                        .bf16_input = fp8->bf16_residuals.rows,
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

static cudaError_t round_residual(const Launch *launch, const Op *op, const Fp8Matmul *matmul) {
    Norm norm = op->kind == OP_PROJECT ? op->projection.norm : op->gated.norm;
    Fp8Norm job = {.residual = *op->input,
                   .weight = norm.weight ? norm.weight->values : NULL,
                   .epsilon = norm.epsilon,
                   .rounded = matmul->input};
    if (matmul->parts[0].weights.is_bf16) job.bf16 = matmul->bf16_input;
    return fp8_round_residual(launch, &job, matmul->row_count);
}

cudaError_t fp8_launch(const Launch *launch, const Fp8 *fp8, const Fp8Call *call, int row_count) {
    Fp8Matmul matmul = matmul_of(fp8, call, row_count);
    bool is_few = row_count <= FP8_FEW_ROWS_MAX;
    if (is_few) matmul.input.capacity = matmul.bf16_input.capacity = ROUND_UP(row_count, FP8_FEW_ROWS_UNIT);
    cudaError_t status = cudaSuccess;
    if (!reads_operand(call->op))
        status = round_residual(launch, call->op, &matmul);
    else if (is_few || !call->is_rounded_before)
        status = fp8_round_operand(launch, call->op->input, &matmul.input, row_count);
    return status != cudaSuccess ? status : (is_few ? fp8_gemv : fp8_gemm)(launch, &matmul);
}
