// Few rows of a prompt sample, so most can do without the last layer's feed-forward block. A step runs its tail only on
// the rows that sample, and the others catch up if a step of the head alone follows.
#include "backend/cpu/run.h"

#include "backend/cpu/ops/dispatch.h"

static bool is_matmul(const Op *op) {
    return op->kind == OP_PROJECT || op->kind == OP_PROJECT_GELU || op->kind == OP_PROJECT_GATED ||
           op->kind == OP_PROJECT_ADD || op->kind == OP_PROJECT_SET;
}

// From the first row that samples to the last.
static RowRange sampling_rows(const Cpu *cpu, const Step *step) {
    RowRange rows = {0};
    for (int i = 0; i < step->span_count; i++) {
        const Span *span = &step->spans[i];
        int end = cpu->span_first_rows[i] + span->row_count;
        if (span->sample_count) rows = (RowRange){rows.end ? rows.begin : end - span->sample_count, end};
    }
    return rows;
}

static void run_ops(CpuPass *pass, const Op *ops, int count, RowRange matmul_rows) {
    pass->matmul_rows = matmul_rows;
    for (int i = 0; i < count && !pass->failed; i++) cpu_op_run(pass, &ops[i]);
}

bool cpu_run_program(Cpu *cpu, const Step *step, Error *error) {
    CpuPass pass = {.cpu = cpu, .step = step, .error = error};
    const Program *program = workload_program(&cpu->workload, step);
    RowRange rows = {0, step->row_count};
    int last = program->count - 1;
    if (last < 0 || program->ops[last].kind != OP_SAMPLE) {
        run_ops(&pass, program->ops, program->count, rows);
        return !pass.failed;
    }
    Tail *tail = &cpu->tail;
    if (step->is_head_only) {
        run_ops(&pass, tail->ops, tail->count, (RowRange){0, tail->done.begin});
        run_ops(&pass, tail->ops, tail->count, (RowRange){tail->done.end, tail->rows.end});
        tail->done = tail->rows;
    } else {
        int first = last;
        while (first > 0 && is_matmul(&program->ops[first - 1])) first--;
        *tail = (Tail){program->ops + first, last - first, rows, sampling_rows(cpu, step)};
        run_ops(&pass, program->ops, first, rows);
        run_ops(&pass, tail->ops, tail->count, tail->done);
    }
    run_ops(&pass, program->ops + last, 1, rows);
    return !pass.failed;
}
