#include "backend/cuda/int8/dense.h"

#include "backend/cuda/driver.h"

enum {
    FEW_ROWS_MAX = 48,
    FEW_SPILLED_ROWS_MAX = 16, // gemv reads the weights again for each so many
    FEW_SEATS_MAX = 3,         // of an expert, on average
    BY_GEMV = SCALES_COUNT,
};

static bool round_alike(Rounding a, Rounding b) {
    return a.block == b.block && a.is_nested == b.is_nested && a.bounds_neighbours == b.bounds_neighbours &&
           a.unit == b.unit;
}

const uint8_t *int8_operand_for(Int8Rows *rows, const Panels *panels, uint8_t **room) {
    for (int i = 0; i < rows->target_count; i++)
        if (round_alike(rows->targets[i].rounding, panels->rounding)) return rows->targets[i].operand;
    uint8_t *operand = *room;
    rows->targets[rows->target_count].rounding = panels->rounding;
    rows->targets[rows->target_count++].operand = operand;
    *room = (uint8_t *)((uintptr_t)operand + (size_t)rows->row_count * int8_operand_stride(rows->width));
    return operand;
}

static int kernel_of(const Int8Matmul *matmul, const Int8Part *part, int expert_count) {
    int most = part->panels.spilled_tiles ? FEW_SPILLED_ROWS_MAX : FEW_ROWS_MAX;
    bool is_few = part->is_routed ? matmul->row_count * matmul->routes.chosen <= FEW_SEATS_MAX * expert_count
                                  : matmul->row_count <= most;
    return is_few ? BY_GEMV : (int)part->panels.scales;
}

cudaError_t int8_multiply(const Launch *launch, const Int8Matmul *matmul, int expert_count) {
    if (matmul->row_count == 1 && matmul->part_count) return int8_gemv_row(launch, matmul, NULL, 0, NULL);
    cudaError_t status = cudaSuccess;
    for (int kernel = 0; kernel <= BY_GEMV && status == cudaSuccess; kernel++) {
        Int8Matmul some = *matmul;
        some.part_count = 0;
        for (const Int8Part *part = matmul->parts; part < matmul->parts + matmul->part_count; part++)
            if (kernel_of(matmul, part, expert_count) == kernel) some.parts[some.part_count++] = *part;
        if (some.part_count) status = (kernel == BY_GEMV ? int8_gemv : int8_gemm)(launch, &some);
    }
    return status;
}

static const Int8Matrix *part_matrix(const Int8Call *call, int part) {
    return int8_matrix(call->projection.parts[part].matrix);
}

// On the mail server's thread.
static size_t multiply_on_cpu(const MailTask *task, int row_count, int share) {
    const Int8Call *call = (const Int8Call *)task;
    HelperMatmul matmuls[PROJECTION_PARTS_MAX];
    float *sums = call->int8->results;
    size_t bytes = 0;
    for (int i = 0; i < call->projection.part_count; i++) {
        const Int8Matrix *matrix = part_matrix(call, i);
        int tiles = share_part(matrix->panels.spilled_tiles, share), stride = matrix->panels.spilled_tiles * INT8_TILE;
        matmuls[i] = (HelperMatmul){.matrix = {&matrix->shape, matrix->home.host},
                                    .outputs = tiles * INT8_TILE,
                                    .row_count = row_count,
                                    .input = call->int8->inputs,
                                    .input_stride = matrix->panels.columns,
                                    .output = sums,
                                    .output_stride = stride};
        sums += (ptrdiff_t)row_count * stride;
        bytes += (size_t)tiles * int8_tile_bytes(&matrix->panels);
    }
    cpu_helper_multiply(call->int8->helper, matmuls, call->projection.part_count);
    return bytes;
}

void int8_plan_matmul(Int8Call *call) {
    Int8Needs *needs = &call->int8->needs;
    int parts = call->projection.part_count;
    if (!parts) return;
    Int8Rows rows = {.width = call->input.rows->width, .row_count = call->int8->backend->workload.max_rows};
    uint8_t *room = NULL;
    size_t spilled_outputs = 0, column_bytes = MAIL_ROWS_MAX * sizeof(float);
    for (int i = 0; i < parts; i++) {
        const Int8Matrix *matrix = part_matrix(call, i);
        int8_operand_for(&rows, &matrix->panels, &room);
        spilled_outputs += (size_t)matrix->panels.spilled_tiles * INT8_TILE;
        call->use.homes[i] = matrix->home;
    }
    needs->operands = MAX(needs->operands, (uintptr_t)room);
    call->task = (MailTask){MAIL_MATMUL, multiply_on_cpu};
    call->spills = spilled_outputs > 0;
    if (!call->spills || !int8_cpu_helps(call->int8, 1)) return;
    needs->inputs = MAX(needs->inputs, (size_t)rows.width * column_bytes);
    needs->results = MAX(needs->results, spilled_outputs * column_bytes);
    needs->host_operands =
        MAX(needs->host_operands, cpu_helper_operand_bytes(parts, parts * MAIL_ROWS_MAX, rows.width));
}

static Int8Rows rows_of(const Int8Call *call, int row_count) {
    const Int8Input *input = &call->input;
    Int8Rows rows = {.width = input->rows->width,
                     .row_count = row_count,
                     .norm = input->norm.weight ? input->norm.weight->values : NULL,
                     .epsilon = input->norm.epsilon,
                     .activates = input->activates,
                     .activation = input->activation};
    if (input->rows->role == ROWS_OPERAND)
        rows.halves = *input->rows;
    else
        rows.values = input->rows->data;
    if (call->operand) rows.halves = *call->operand;
    if (input->factors) {
        rows.factors = (const float *)input->factors->data + input->first_factor;
        rows.factor_stride = input->factors->width;
    }
    return rows;
}

static cudaError_t multiply_with_cpu(const Int8Call *call, Int8Matmul *matmul) {
    const Int8 *int8 = call->int8;
    Mailbox *mailbox = cuda_pointer(int8->backend->mail.mailbox);
    Exchange *exchange = cuda_pointer(int8->backend->mail.exchange);
    matmul->exchange = exchange;
    cudaError_t status = int8_post(int8->launch, exchange, mailbox, &call->task, matmul->row_count);
    if (status == cudaSuccess) status = int8_multiply(int8->launch, matmul, 0);
    return status == cudaSuccess ? int8_collect(int8->launch, matmul, mailbox, int8->results) : status;
}

// The stream's own failures are kept in the encoder's commands, so they need no status here.
static cudaError_t multiply_streamed(const Int8Call *call, Int8Matmul *matmul, GpuEncoder *encoder) {
    Spill *spill = &call->int8->backend->spill;
    for (int i = 0; i < matmul->part_count; i++)
        matmul->parts[i].panels.spilled = cuda_pointer(spill_place(spill, &call->use, i));
    if (!spill_await(spill, encoder, &call->use)) return cudaSuccess;
    cudaError_t status = int8_multiply(call->int8->launch, matmul, 0);
    if (status == cudaSuccess) (void)spill_release(spill, encoder, &call->use);
    return status;
}

static Int8Matmul matmul_of(const Int8Call *call, const StepShape *shape, Int8Rows *rows) {
    bool is_head = call->op->kind == OP_SAMPLE;
    Int8Matmul matmul = {.row_count = is_head ? shape->sample_count : shape->row_count,
                         .part_count = call->projection.part_count};
    uint8_t *room = call->int8->operands;
    for (int i = 0; i < matmul.part_count; i++) {
        const Panels *panels = &part_matrix(call, i)->panels;
        const Vector *bias = call->projection.parts[i].bias;
        matmul.parts[i] = (Int8Part){.panels = *panels,
                                     .operand = int8_operand_for(rows, panels, &room),
                                     .bias = bias ? bias->values : NULL,
                                     .output = is_head ? cuda_pointer(call->int8->backend->runner.logits)
                                                       : call->projection.parts[i].output->data,
                                     .adds = call->op->kind == OP_PROJECT_ADD};
    }
    return matmul;
}

static cudaError_t multiply_one_row(const Int8Call *call, const StepShape *shape, const Int8Matmul *matmul,
                                    const Int8Rows *rows) {
    Int8Next next = {0};
    if (call->next && !call->next->spills && call->next->projection.part_count) {
        next.source = rows_of(call->next, 1);
        next.matmul = matmul_of(call->next, shape, &next.source);
    }
    return int8_gemv_row(call->int8->launch, matmul, rows, 1, next.matmul.row_count ? &next : NULL);
}

cudaError_t int8_launch(const Int8Call *call, GpuEncoder *encoder, const DeviceStep *step) {
    const Int8 *int8 = call->int8;
    const Op *op = call->op;
    if (op->kind == OP_EMBED) return int8_embed(int8->launch, step, &int8_matrix(op->matrix)->panels, op->output);
    bool is_head = op->kind == OP_SAMPLE;
    Int8Rows rows = rows_of(call, step->shape.row_count);
    Int8Matmul matmul = matmul_of(call, &step->shape, &rows);
    bool asks_cpu = call->spills && int8_cpu_helps(int8, matmul.row_count);
    if (asks_cpu) rows.copy = int8->inputs;
    if (is_head) rows.sampling = step->rows;
    if (!asks_cpu && matmul.part_count && rows.row_count == 1)
        return multiply_one_row(call, &step->shape, &matmul, &rows);
    cudaError_t status = int8_round(int8->launch, &rows, 1);
    if (status != cudaSuccess) return status;
    if (asks_cpu) return multiply_with_cpu(call, &matmul);
    // Otherwise the kernels read any spilled tiles where they are.
    bool streams = call->spills && !is_head && matmul.row_count > MAIL_ROWS_MAX;
    return streams ? multiply_streamed(call, &matmul, encoder) : int8_multiply(int8->launch, &matmul, 0);
}
