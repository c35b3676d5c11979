// Times the 27B's feed-forward block alone, for each way of storing weights.
#include "backend/cuda/cuda_backend.h"
#include "base/os/clock.h"
#include "layouts.h"
#include "support/random_tensor.h"
#include "support/testing.h"

#include <stdio.h>

static const char usage[] = "usage: matmul_bench auto|portable [TYPE ...]\n"
                            "  TYPE   a name such as IQ4_XS, or MLX-BITS-GROUP; all if none is given\n";

enum { HIDDEN = 5120, WIDE = 17408, PREFILL_ROWS = 2048, BLOCKS = 12 };
enum { COPIES = 3 }; // of the weights, so that L2 has lost each before it is read again

typedef struct {
    const Matrix *table, *down[COPIES];
    GatedProjection gated[COPIES];
    Rows *residual;
} Net;

static void forward(const void *model, Pass *pass) {
    const Net *net = model;
    op_embed(pass, net->table, net->residual);
    for (int i = 0; i < BLOCKS; i++) {
        op_project_gated(pass, net->residual, &net->gated[i % COPIES]);
        op_project_add(pass, net->gated[0].output, net->down[i % COPIES], net->residual);
    }
}

static const Matrix *add_matrix(Backend *backend, const Tensor *stored, int outputs, int columns) {
    Error error;
    Tensor tensor = tensor_in_memory("bench", stored->type, stored->layout, outputs, columns, stored->data.memory);
    const Matrix *matrix = backend->table->matrix_create(backend, &tensor, &error);
    assert_ok(matrix, error);
    return matrix;
}

// Returns the best time in which a block's weights were repacked and uploaded.
static double prepare(Backend *backend, Net *net, const Tensor *stored) {
    static float ones[HIDDEN];
    for (int i = 0; i < HIDDEN; i++) ones[i] = 1;
    Error error;
    Norm norm = {backend->table->vector_create(backend, ones, HIDDEN, &error), 1e-6F};
    Rows *gated = backend->table->rows_create(backend, ROWS_OPERAND, WIDE, &error);
    net->residual = backend->table->rows_create(backend, ROWS_RESIDUAL, HIDDEN, &error);
    assert_ok(norm.weight && gated && net->residual, error);
    double best = INFINITY;
    for (int i = 0; i < COPIES; i++) {
        double start = clock_seconds();
        net->gated[i] = (GatedProjection){.norm = norm, .output = gated};
        net->gated[i].gate = add_matrix(backend, stored, WIDE, HIDDEN);
        net->gated[i].up = add_matrix(backend, stored, WIDE, HIDDEN);
        net->down[i] = add_matrix(backend, stored, HIDDEN, WIDE);
        best = fmin(best, clock_seconds() - start);
    }
    net->table = net->gated[0].gate;
    static Arena arena;
    Workload workload = {.max_rows = PREFILL_ROWS, .max_spans = 1, .max_samples = 1, .max_positions = PREFILL_ROWS};
    assert_ok(workload_record(&workload, PROGRAM_MAIN, forward, net, &arena, &error) &&
                  backend->table->prepare(backend, &workload, &error),
              error);
    return best;
}

// The best time of a block.
static double time_rows(Backend *backend, int rows, int rounds) {
    static int32_t tokens[PREFILL_ROWS];
    for (int i = 0; i < rows; i++) tokens[i] = i;
    Slab *pages[PREFILL_ROWS / PAGE_TOKENS] = {0};
    Span span = {.tokens = tokens, .row_count = rows, .pages = pages};
    Step step = {.spans = &span, .span_count = 1, .row_count = rows};
    Error error;
    double best = INFINITY;
    while (rounds-- > 0) {
        double start = clock_seconds();
        assert_ok(backend_run(backend, &step, &error), error);
        best = fmin(best, clock_seconds() - start);
    }
    return best / BLOCKS;
}

static void time_layout(const char *kernels, const char *name, int index, bool is_wide) {
    Error error;
    Backend *backend = cuda_backend_open(0, &(BackendOptions){.kernels = kernels, .may_widen = is_wide}, &error);
    assert_ok(backend, error);
    Tensor stored = random_tensor_with_layout(&(Random){1}, layout_type(index), layout_at(index), WIDE, HIDDEN, 0.014F);
    Net net;
    double bytes = 3.0 * (double)stored.stored_bytes, loading = prepare(backend, &net, &stored);
    double one = time_rows(backend, 1, 8), sixteen = time_rows(backend, 16, 5), some = time_rows(backend, 64, 3);
    printf("%-10s %5.2f %8.1f %6.0f %8.1f %8.1f %8.0f %6.1f\n", name, bytes * 8 / 3 / WIDE / HIDDEN, one * 1e6,
           bytes / one / 1e9, sixteen * 1e6, some * 1e6,
           6.0 * WIDE * HIDDEN * PREFILL_ROWS / time_rows(backend, PREFILL_ROWS, 2) / 1e12, bytes / loading / 1e9);
    backend->table->destroy(backend);
    random_tensor_free(&stored);
}

int main(int argc, char **argv) {
    if (argc < 2 || argv[1][0] == '-') return fputs(usage, stderr), 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("%-10s %5s %8s %6s %8s %8s %8s %6s\n", "", "", "1 row", "", "16 rows", "64 rows", "2,048", "load");
    printf("%-10s %5s %8s %6s %8s %8s %8s %6s\n", "type", "bits", "us", "GB/s", "us", "us", "TFLOP/s", "GB/s");
    for (int index = 0; index < LAYOUT_COUNT; index++) {
        char name[32];
        if (index < WEIGHT_TYPE_COUNT)
            snprintf(name, sizeof name, "%s", weight_type_name((WeightType)index));
        else
            snprintf(name, sizeof name, "MLX-%d-%d", layout_at(index).code_bits, layout_at(index).group);
        bool wanted = argc == 2 && index != WEIGHT_MLX_AFFINE;
        for (int i = 2; i < argc; i++) wanted |= strcmp(argv[i], name) == 0;
        if (wanted) time_layout(argv[1], name, index, false);
        if (wanted && codebook_has_grid(layout_at(index).codebook)) time_layout(argv[1], "  widened", index, true);
    }
    return 0;
}
