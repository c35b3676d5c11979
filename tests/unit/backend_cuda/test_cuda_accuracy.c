// Kindling's likeliest tokens, and rows too large for f16, on the GPU against the reference back end on the same
// weights.
#include "backend/cuda/launch.h"
#include "layer_rig.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { LENGTH = 16 * RIG_SAMPLES_MAX, TOP = 5 };

// [position][token]
static float *logprobs_of(const char *path, Backend *backend, int *vocabulary) {
    Rig rig = rig_open(path, backend, RIG_SAMPLES_MAX, LENGTH);
    size_t width = (size_t)(*vocabulary = rig.vocabulary);
    float *all = rig_floats(LENGTH * width);
    Sequence sequence = rig_sequence(&rig, 1, LENGTH);
    for (size_t first = 0; first < LENGTH; first += RIG_SAMPLES_MAX)
        rig_logits(&rig, &(Piece){&sequence, RIG_SAMPLES_MAX, RIG_SAMPLES_MAX}, 1, all + first * width);
    for (float *row = all; row < all + LENGTH * width; row += width) {
        double sum = 0;
        for (size_t i = 0; i < width; i++) sum += exp((double)row[i]);
        for (size_t i = 0; i < width; i++) row[i] -= (float)log(sum);
    }
    rig_sequence_free(&rig, &sequence);
    rig_close(&rig);
    return all;
}

// Destroys `expected`.
static void check_top_tokens(const float *actual, float *expected, size_t vocabulary) {
    double total = 0, worst = 0;
    for (size_t row = 0; row < LENGTH * vocabulary; row += vocabulary) {
        for (int rank = 0; rank < TOP; rank++) {
            size_t best = row;
            for (size_t i = row; i < row + vocabulary; i++)
                if (expected[i] > expected[best]) best = i;
            total += fabsf(actual[best] - expected[best]);
            worst = fmax(worst, fabsf(actual[best] - expected[best]));
            expected[best] = -INFINITY;
        }
    }
    print_message("mean difference %.4f, largest %.4f\n", total / (LENGTH * TOP), worst);
    assert_true(total / (LENGTH * TOP) < 0.02);
    assert_true(worst < 0.15);
}

static void top_logprobs_are_close(void **path) {
    static const char *const kernel_sets[] = {"auto", "portable"};
    int vocabulary = 0;
    float *expected = logprobs_of(*path, reference_backend_open(), &vocabulary);
    size_t count = (size_t)LENGTH * (size_t)vocabulary;
    for (size_t i = 0; i < COUNT_OF(kernel_sets); i++) {
        Backend *backend = rig_backend((BackendOptions){.device = "cuda", .kernels = kernel_sets[i]});
        float *actual = logprobs_of(*path, backend, &vocabulary), *copy = rig_floats(count);
        check_top_tokens(actual, memcpy(copy, expected, count * sizeof *copy), (size_t)vocabulary);
        free(actual);
        free(copy);
    }
    free(expected);
}

enum { MIXED_WIDTH = 64, MIXED_ROWS = 20 };

// As in DFlash2, a mix adds to rows that a matmul then reads through a norm.
static void project_mixed_rows(Backend *backend, int row_count, float *results) {
    Layer layer = {backend, {1}, .results = results};
    Pass *pass = &layer.passes[PROGRAM_MAIN];
    const Matrix *table = layer_matrix(&layer, MIXED_ROWS, MIXED_WIDTH, 8);
    Rows *inner = layer_rows(&layer, ROWS_RESIDUAL, MIXED_WIDTH),
         *residual = layer_rows(&layer, ROWS_RESIDUAL, MIXED_WIDTH);
    Projection kernels = {0}, last = {.norm = {layer_vector(&layer, MIXED_WIDTH, 20, 1), 1e-6F}};
    RowMix mix = {inner, .base = layer_vector(&layer, 4 * MIXED_WIDTH, 158000, 1000), .side = 1, .output = residual};
    mix.kernels = layer_add_part(&layer, &kernels, ROWS_PROJECTED, 4 * MIXED_WIDTH / MIX_GROUP, MIXED_WIDTH);
    Rows *output = layer_add_part(&layer, &last, ROWS_RESIDUAL, MIXED_WIDTH, MIXED_WIDTH);
    op_embed(pass, table, inner);
    op_embed(pass, table, residual);
    op_project(pass, inner, &kernels);
    op_mix(pass, &mix);
    op_project(pass, residual, &last);
    layer_prepare(&layer, pass, output,
                  (Workload){.max_rows = MIXED_ROWS, .max_spans = 1, .max_positions = MIXED_ROWS});
    int32_t tokens[MIXED_ROWS];
    for (int i = 0; i < MIXED_ROWS; i++) tokens[i] = i;
    layer_step(&layer, PROGRAM_MAIN, &(Span){tokens, row_count, .pages = (Slab *[1]){0}}, 1);
    layer_close(&layer);
}

TEST(rows_that_a_mix_makes_large_do_not_overflow) {
    static float expected[MIXED_ROWS * MIXED_WIDTH], actual[MIXED_ROWS * MIXED_WIDTH];
    project_mixed_rows(reference_backend_open(), MIXED_ROWS, expected);
    for (int rows = 2; rows <= MIXED_ROWS; rows *= 10) {
        project_mixed_rows(rig_backend((BackendOptions){.device = "cuda"}), rows, actual);
        assert_rows_close(actual, expected, rows, MIXED_WIDTH, 0.01);
    }
}

int main(void) {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return puts("skipped: no GPU"), EXIT_SKIPPED;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(top_logprobs_are_close, KINDLING "/kindling-Q4_K_M.gguf"),
        cmocka_unit_test_prestate(top_logprobs_are_close, KINDLING "/mlx-4bit"),
        cmocka_unit_test(rows_that_a_mix_makes_large_do_not_overflow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
