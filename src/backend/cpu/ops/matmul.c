// The operations on matrices. Each makes its operands, in parallel over rows, and then multiplies, in parallel over
// panels.
#include "backend/cpu/ops/matmul.h"

#include "backend/cpu/ops/multiply.h"

// Matmuls that read the same rows.
typedef struct {
    Cpu *cpu;
    const Rows *input;
    const int *input_rows; // NULL for those from `first_row` on
    int first_row, row_count;
    Norm norm;

    int operand_count; // one for each layout
    struct {
        const Matrix *matrix;
        uint8_t *bytes;
    } operands[PROJECTION_PARTS_MAX];
    size_t operand_bytes;

    int task_count;
    MatmulTask tasks[PROJECTION_PARTS_MAX];
} MatmulBatch;

size_t cpu_operand_bytes(const Cpu *cpu, const Matrix *matrix, int row_count) {
    size_t rows = (size_t)ROUND_UP(row_count, cpu->kernels->bundle_rows);
    return ROUND_UP(rows * (size_t)operand_row_bytes(matrix), 64);
}

bool cpu_share_operand(const Matrix *a, const Matrix *b) {
    return a->layout_index == b->layout_index;
}

Needs cpu_matmul_needs(const Cpu *cpu, const Matrix *const *matrices, int count) {
    Needs needs = {0};
    for (int i = 0; i < count; i++) {
        bool is_new = true;
        for (int j = 0; j < i; j++) is_new &= !cpu_share_operand(matrices[j], matrices[i]);
        if (is_new) needs.operands += cpu_operand_bytes(cpu, matrices[i], cpu->workload.max_rows);
        needs.private = padded_bytes(matrices[i]->columns);
    }
    return needs;
}

static const uint8_t *operand_for(MatmulBatch *batch, const Matrix *matrix) {
    for (int i = 0; i < batch->operand_count; i++)
        if (cpu_share_operand(batch->operands[i].matrix, matrix)) return batch->operands[i].bytes;
    uint8_t *bytes = batch->cpu->operands + batch->operand_bytes;
    batch->operands[batch->operand_count].matrix = matrix;
    batch->operands[batch->operand_count++].bytes = bytes;
    batch->operand_bytes += cpu_operand_bytes(batch->cpu, matrix, batch->row_count);
    return bytes;
}

static PanelMatmul *add_matmul(MatmulBatch *batch, const Matrix *matrix, Rows *output) {
    MatmulTask *task = &batch->tasks[batch->task_count++];
    task->row_count = batch->row_count;
    task->matmul = (PanelMatmul){
        .matrix = matrix,
        .operand = operand_for(batch, matrix),
        .output = row_at(output, batch->first_row),
        .output_stride = output->stride,
    };
    return &task->matmul;
}

// An item is a tile of rows, since those share cache lines.
static void make_operands(void *context, int thread, int begin, int end) {
    const MatmulBatch *batch = context;
    const Kernels *kernels = batch->cpu->kernels;
    for (int row = begin * kernels->tile_rows; row < MIN(end * kernels->tile_rows, batch->row_count); row++) {
        const float *values = row_at(batch->input, batch->input_rows ? batch->input_rows[row] : batch->first_row + row);
        values = apply_norm(batch->cpu, batch->norm, values, batch->input->width, private_scratch(batch->cpu, thread));
        for (int i = 0; i < batch->operand_count; i++)
            kernels->make_operand(batch->operands[i].matrix, values, row, batch->operands[i].bytes);
    }
}

static void run_batch(MatmulBatch *batch) {
    if (batch->row_count == 0) return;
    pool_run(batch->cpu->pool, CEIL_DIV(batch->row_count, batch->cpu->kernels->tile_rows), make_operands, batch);
    cpu_multiply(batch->cpu, batch->tasks, batch->task_count);
}

static MatmulBatch batch_of_step(const CpuPass *pass, const Rows *input, Norm norm) {
    RowRange rows = pass->matmul_rows;
    return (MatmulBatch){
        .cpu = pass->cpu, .input = input, .first_row = rows.begin, .row_count = rows.end - rows.begin, .norm = norm};
}

static void project(CpuPass *pass, const Rows *residual, const Projection *projection, bool applies_gelu) {
    MatmulBatch batch = batch_of_step(pass, residual, projection->norm);
    for (int i = 0; i < projection->part_count; i++) {
        PanelMatmul *matmul = add_matmul(&batch, projection->parts[i].matrix, projection->parts[i].output);
        if (projection->parts[i].bias) matmul->bias = projection->parts[i].bias->values;
        matmul->applies_gelu = applies_gelu && !projection->gelu_by_tanh;
        matmul->applies_tanh_gelu = applies_gelu && projection->gelu_by_tanh;
    }
    run_batch(&batch);
}

void cpu_project(CpuPass *pass, const Rows *residual, const Projection *projection) {
    project(pass, residual, projection, false);
}

void cpu_project_gelu(CpuPass *pass, const Rows *residual, const Projection *projection) {
    project(pass, residual, projection, true);
}

void cpu_project_gated(CpuPass *pass, const Rows *residual, const GatedProjection *projection) {
    MatmulBatch batch = batch_of_step(pass, residual, projection->norm);
    PanelMatmul *matmul = add_matmul(&batch, projection->gate, projection->output);
    matmul->activates = true;
    matmul->activation = projection->activation;
    if (projection->up) {
        matmul->up = projection->up;
        matmul->up_operand = operand_for(&batch, projection->up);
    } else if (projection->factors) {
        matmul->factors = row_at(projection->factors, batch.first_row) + projection->first_factor;
        matmul->factor_stride = projection->factors->stride;
    }
    run_batch(&batch);
}

void cpu_project_add(CpuPass *pass, const Rows *operand, const Matrix *matrix, Rows *residual) {
    MatmulBatch batch = batch_of_step(pass, operand, (Norm){0});
    add_matmul(&batch, matrix, residual)->adds = true;
    run_batch(&batch);
}

void cpu_project_set(CpuPass *pass, const Rows *operand, const Matrix *matrix, Rows *residual) {
    MatmulBatch batch = batch_of_step(pass, operand, (Norm){0});
    add_matmul(&batch, matrix, residual);
    run_batch(&batch);
}

void cpu_project_logits(Cpu *cpu, const Rows *residual, int sample_count, const Head *head) {
    MatmulBatch batch = {
        .cpu = cpu, .input = residual, .input_rows = cpu->sample_rows, .row_count = sample_count, .norm = head->norm};
    add_matmul(&batch, head->matrix, &cpu->logits)->cap = head->cap;
    run_batch(&batch);
}

typedef struct {
    const CpuPass *pass;
    const Matrix *table;
    Rows *residual;
} Embedding;

static void embed_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const Embedding *embedding = context;
    for (int row = begin; row < end; row++) {
        SpanRow at = locate_row(embedding->pass, row);
        embedding->pass->cpu->kernels->read_row(embedding->table, at.span->tokens[at.index],
                                                row_at(embedding->residual, row));
        clear_padding(embedding->residual, row);
    }
}

void cpu_embed(CpuPass *pass, const Matrix *table, Rows *residual) {
    pool_run(pass->cpu->pool, pass->step->row_count, embed_rows, &(Embedding){pass, table, residual});
}
