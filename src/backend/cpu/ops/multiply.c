#include "backend/cpu/ops/multiply.h"

// Below this, threads would wait long for the last item.
enum { ITEMS_PER_THREAD = 4 };

typedef struct {
    const Kernels *kernels;
    const MatmulTask *tasks;
    int count, ahead_bytes;
} MatmulTasks;

static bool has_few_rows(const Kernels *kernels, const MatmulTask *task) {
    return task->row_count <= kernels->tile_rows / 2;
}

// The rows are cut into bands of about equal size. Each band unpacks the weights anew, so none is made very small.
static int band_rows(const Kernels *kernels, const MatmulTask *task) {
    int bundles = CEIL_DIV(task->row_count, kernels->bundle_rows), most = MATMUL_ROWS_MAX / kernels->bundle_rows;
    if (kernels->band_bytes) {
        size_t bundle_bytes = (size_t)operand_row_bytes(task->matmul.matrix) * (size_t)kernels->bundle_rows;
        most = MIN(most, MAX((int)(kernels->band_bytes / bundle_bytes), most / 4));
    }
    return CEIL_DIV(bundles, CEIL_DIV(bundles, most)) * kernels->bundle_rows;
}

static const MatmulTask *task_of_item(const MatmulTasks *list, int item) {
    int low = 0;
    for (int high = list->count; high - low > 1;) {
        int middle = (low + high) / 2;
        *(list->tasks[middle].first_item <= item ? &low : &high) = middle;
    }
    return &list->tasks[low];
}

// With few rows a matrix is cut into a few parts, and an item is one panel of each. With many, an item is one panel
// times one band of rows.
static void multiply_items(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const MatmulTasks *list = context;
    const MatmulTask *task = task_of_item(list, begin);
    for (int item = begin; item < end; item++) {
        if (item == task->first_item + task->item_count) task++;
        int index = item - task->first_item, panels = task->matmul.matrix->panel_count;
        if (has_few_rows(list->kernels, task)) {
            list->kernels->multiply_streams(&task->matmul, index, task->item_count, task->row_count, list->ahead_bytes);
        } else {
            int band = band_rows(list->kernels, task), first_row = index / panels * band;
            list->kernels->multiply(&task->matmul, index % panels, first_row, MIN(band, task->row_count - first_row));
        }
    }
}

void cpu_multiply(const Cpu *cpu, MatmulTask *tasks, int count) {
    int all_panels = 0, items = 0;
    bool are_alike = true;
    for (int i = 0; i < count; i++) {
        all_panels += tasks[i].matmul.matrix->panel_count;
        are_alike &= tasks[i].row_count == tasks->row_count;
    }
    int streams = MAX(MIN(all_panels / (ITEMS_PER_THREAD * cpu->thread_count), cpu->reads.streams), 1);
    for (MatmulTask *task = tasks; task < tasks + count; task++) {
        int panels = task->matmul.matrix->panel_count;
        task->first_item = items;
        task->item_count = has_few_rows(cpu->kernels, task)
                               ? CEIL_DIV(panels, streams)
                               : panels * CEIL_DIV(task->row_count, band_rows(cpu->kernels, task));
        items += task->item_count;
    }
    (are_alike ? pool_run : pool_run_singly)(cpu->pool, items, multiply_items,
                                             &(MatmulTasks){cpu->kernels, tasks, count, cpu->reads.ahead_bytes});
}
