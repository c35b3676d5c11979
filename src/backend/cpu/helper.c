#include "backend/cpu/helper.h"

#include "backend/cpu/cpu.h"
#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/multiply.h"

enum { OPERAND_BYTES_PER_COLUMN = 2 }; // at least those of any integer layout

enum { SHARED_VALUES_LEAST = 24 << 10 }; // one thread rounds fewer sooner than all could be started

typedef struct {
    const HelperMatmul *matmul;
    Matrix matrix, up;
} HelperWork;

struct CpuHelper {
    Cpu *cpu; // lends its threads, kernels and memory
    HelperWork *works;
    MatmulTask *tasks;
    uint8_t *operands;
};

int cpu_helper_panel_outputs(const char *kernels, Error *error) {
    const Kernels *chosen = kernels_choose(kernels, error);
    return chosen ? chosen->panel_outputs : 0;
}

// Each matmul may have two operands, which end in a bundle of one row.
size_t cpu_helper_operand_bytes(int matmuls, int rows, int columns) {
    return 2 * (size_t)(rows + matmuls * BUNDLE_ROWS_MAX) * (size_t)columns * OPERAND_BYTES_PER_COLUMN;
}

CpuHelper *cpu_helper_create(const char *kernels, int threads, size_t operand_bytes, Error *error) {
    Cpu *cpu = (Cpu *)cpu_backend_open(&(BackendOptions){.kernels = kernels, .threads = threads}, error);
    if (!cpu) return NULL;
    CpuHelper own = {
        .cpu = cpu,
        .works = region_alloc(&cpu->sparse, EXPERTS_MAX * sizeof *own.works, error),
        .tasks = region_alloc(&cpu->sparse, EXPERTS_MAX * sizeof *own.tasks, error),
        .operands = region_alloc(&cpu->sparse, operand_bytes, error),
    };
    CpuHelper *helper = own.works && own.tasks && own.operands ? region_alloc(&cpu->sparse, sizeof own, error) : NULL;
    if (helper)
        *helper = own;
    else
        cpu_helper_destroy(&own);
    return helper;
}

void cpu_helper_destroy(CpuHelper *helper) {
    if (helper) helper->cpu->backend.table->destroy(&helper->cpu->backend);
}

size_t cpu_helper_bytes(const CpuHelper *helper) {
    return helper->cpu->sparse.used;
}

static Matrix first_outputs(const PanelShape *shape, const uint8_t *panels, int outputs) {
    Matrix matrix = *(const Matrix *)shape->matrix;
    matrix.panels = (uint8_t *)panels;
    matrix.panel_count = MIN(matrix.panel_count, CEIL_DIV(outputs, matrix.panel_outputs));
    return matrix;
}

// An item is one row of one matmul.
static void make_operands(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const CpuHelper *helper = context;
    const Kernels *kernels = helper->cpu->kernels;
    for (int i = 0; end > 0; i++) {
        const HelperMatmul *matmul = helper->works[i].matmul;
        const PanelMatmul *task = &helper->tasks[i].matmul;
        for (int row = MAX(begin, 0); row < MIN(end, matmul->row_count); row++) {
            const float *values =
                matmul->input + (matmul->input_rows ? matmul->input_rows[row] : row) * matmul->input_stride;
            kernels->make_operand(task->matrix, values, row, (uint8_t *)task->operand);
            if (task->up_operand != task->operand)
                kernels->make_operand(task->up, values, row, (uint8_t *)task->up_operand);
        }
        begin -= matmul->row_count;
        end -= matmul->row_count;
    }
}

void cpu_helper_multiply(CpuHelper *helper, const HelperMatmul *matmuls, int count) {
    const uint8_t *operands = helper->operands;
    int rows = 0, used = 0;
    size_t values = 0;
    for (const HelperMatmul *matmul = matmuls; matmul < matmuls + count; matmul++) {
        if (!matmul->outputs) continue;
        HelperWork *work = &helper->works[used];
        work->matmul = matmul;
        work->matrix = first_outputs(matmul->matrix.shape, matmul->matrix.panels, matmul->outputs);
        PanelMatmul task = {.matrix = &work->matrix,
                            .operand = operands,
                            .up_operand = operands,
                            .activates = matmul->activates,
                            .activation = matmul->activation,
                            .output = matmul->output,
                            .output_stride = matmul->output_stride};
        operands += cpu_operand_bytes(helper->cpu, task.matrix, matmul->row_count);
        if (matmul->up.shape) {
            work->up = first_outputs(matmul->up.shape, matmul->up.panels, matmul->outputs);
            task.up = &work->up;
        }
        if (task.up && !cpu_share_operand(task.matrix, task.up)) {
            task.up_operand = operands;
            operands += cpu_operand_bytes(helper->cpu, task.up, matmul->row_count);
        }
        helper->tasks[used++] = (MatmulTask){.matmul = task, .row_count = matmul->row_count};
        rows += matmul->row_count;
        values += (size_t)matmul->row_count * (size_t)task.matrix->columns;
    }
    if (!used) return;
    if (values < SHARED_VALUES_LEAST)
        make_operands(helper, 0, 0, rows);
    else
        pool_run(helper->cpu->pool, rows, make_operands, helper);
    cpu_multiply(helper->cpu, helper->tasks, used);
}
