// The delta rule against a reference in double, and against itself in steps of every size.
// An argument sets the length, of 300 or more, for runs under compute-sanitizer.
#include "backend/cuda/deltanet/delta_rule.h"
#include "backend/program/open_chunk.h"
#include "base/half.h"
#include "kernel_rig.h"

#include <math.h>
#include <stdlib.h>

enum { HEAD = DELTA_HEAD_SIZE, LAYERS = 2 };
enum { QKV, Z, A, B, INPUT_COUNT };
enum { CONVOLUTION, DECAY_RATE, DECAY_BIAS, NORM_WEIGHT, CONSTANT_COUNT };

typedef struct {
    Workload workload;
    DeltaRule rule;
    InputPool inputs[INPUT_COUNT];
    Rows output;
    float *constants[CONSTANT_COUNT];
    Vector vectors[CONSTANT_COUNT];
    void *scratch;
    const Launch *launch;
} Setup;

// The card's best kernels, the portable ones, and the best as on a card so small that blocks must take turns.
static Launch kernel_sets[3];
static int length = 4200;

// Keys that are nearly alike make a chunk's triangular system hard, and small values come near the end of f16's range.
static void make_hard(float *qkv, int channels, int first_value) {
    for (size_t i = (size_t)POOL_ROWS * channels; i-- > 0;)
        qkv[i] = (int)(i % channels) < first_value ? qkv[i % channels] + 0.05F * qkv[i] : 0.01F * qkv[i];
}

static void set_up(Setup *setup, int key_heads, int value_heads, bool tiled, bool is_hard, Random *random) {
    int channels = (2 * key_heads + value_heads) * HEAD;
    int widths[] = {channels, value_heads * HEAD, value_heads, value_heads};
    for (int i = 0; i < INPUT_COUNT; i++) {
        float *values = random_floats(random, (size_t)POOL_ROWS * widths[i], 0, 3);
        if (is_hard && i == QKV) make_hard(values, channels, 2 * key_heads * HEAD);
        setup->inputs[i] = input_pool(values, widths[i]);
    }
    int counts[] = {channels * DELTA_CONV_WIDTH, value_heads, value_heads, HEAD};
    const float centres[] = {0, -0.02F, 0, 1}, spreads[] = {0.5F, 0.02F, 2, 0.5F};
    for (int i = 0; i < CONSTANT_COUNT; i++) {
        setup->constants[i] = random_floats(random, counts[i], centres[i], spreads[i]);
        setup->vectors[i] = device_vector(setup->constants[i], counts[i]);
    }
    setup->output = device_rows(ROWS_OPERAND, value_heads * HEAD, STEP_ROWS_MAX);
    setup->rule = (DeltaRule){.key_heads = key_heads,
                              .value_heads = value_heads,
                              .tiled_heads = tiled,
                              .convolution = &setup->vectors[CONVOLUTION],
                              .decay_rate = &setup->vectors[DECAY_RATE],
                              .decay_bias = &setup->vectors[DECAY_BIAS],
                              .output_norm = {&setup->vectors[NORM_WEIGHT], 1e-6F},
                              .qkv = &setup->inputs[QKV].rows,
                              .z = &setup->inputs[Z].rows,
                              .a = &setup->inputs[A].rows,
                              .b = &setup->inputs[B].rows,
                              .output = &setup->output};
    setup->workload = (Workload){.delta_layers = LAYERS,
                                 .delta_key_heads = key_heads,
                                 .delta_value_heads = value_heads,
                                 .max_rows = STEP_ROWS_MAX,
                                 .max_spans = 3};
    setup->scratch = device_filled(delta_rule_scratch_bytes(&setup->workload), 0);
}

// The state and the journal start as NaN.
static DeviceSpan start_sequence(const void *owner) {
    const Setup *setup = owner;
    return (DeviceSpan){.state = device_filled(delta_rule_state_bytes(&setup->workload), 0xff),
                        .journal = device_filled(delta_rule_journal_bytes(&setup->workload), 0xff)};
}

static void launch_layers(const void *owner, const DeviceStep *step) {
    const Setup *setup = owner;
    for (DeltaRule rule = setup->rule; rule.layer < LAYERS; rule.layer++)
        CUDA_OK(delta_rule_launch(setup->launch, step, &setup->workload, &rule, setup->scratch));
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double dot(const double *a, const double *b) {
    double sum = 0;
    for (int i = 0; i < HEAD; i++) sum += a[i] * b[i];
    return sum;
}

static void convolve(const Setup *setup, int position, int head, double *result) {
    for (int i = 0; i < HEAD; i++) {
        int channel = head * HEAD + i;
        double sum = 0;
        for (int age = 0; age < DELTA_CONV_WIDTH && age <= position; age++)
            sum += (double)setup->constants[CONVOLUTION][(channel + 1) * DELTA_CONV_WIDTH - 1 - age] *
                   input_row(&setup->inputs[QKV], position - age)[channel];
        result[i] = sum * sigmoid(sum);
    }
}

// Nearly all of the error must be that of rounding the outputs to f16.
static void assert_near_reference(const Setup *setup, const uint16_t *outputs, int head) {
    static double matrix[HEAD][HEAD];
    memset(matrix, 0, sizeof matrix);
    int key_heads = setup->rule.key_heads, value_heads = setup->rule.value_heads;
    int key_head = setup->rule.tiled_heads ? head % key_heads : head / (value_heads / key_heads);
    double squares = 0, rounding_squares = 0;
    for (int position = 0; position < length; position++) {
        double query[HEAD], key[HEAD], value[HEAD], result[HEAD];
        convolve(setup, position, key_head, query);
        convolve(setup, position, key_heads + key_head, key);
        convolve(setup, position, 2 * key_heads + head, value);
        double query_scale = 1 / sqrt((dot(query, query) + 1e-6) * HEAD), key_scale = 1 / sqrt(dot(key, key) + 1e-6);
        double a = input_row(&setup->inputs[A], position)[head] + setup->constants[DECAY_BIAS][head];
        double decay = exp(setup->constants[DECAY_RATE][head] * log1p(exp(a)));
        double strength = sigmoid(input_row(&setup->inputs[B], position)[head]);
        for (int i = 0; i < HEAD; i++) {
            double change = strength * (value[i] - decay * dot(matrix[i], key) * key_scale);
            for (int j = 0; j < HEAD; j++) matrix[i][j] = decay * matrix[i][j] + change * key[j] * key_scale;
            result[i] = dot(matrix[i], query) * query_scale;
        }
        double scale = 1 / sqrt(dot(result, result) / HEAD + 1e-6);
        const float *z = input_row(&setup->inputs[Z], position) + (size_t)head * HEAD;
        for (int i = 0; i < HEAD; i++) result[i] *= scale * setup->constants[NORM_WEIGHT][i] * z[i] * sigmoid(z[i]);
        double error = relative_error(outputs + ((size_t)position * value_heads + head) * HEAD, result, HEAD);
        if (!(error < 1e-3)) fail_msg("head %d at position %d is off by %g", head, position, error);
        uint16_t rounded[HEAD];
        for (int i = 0; i < HEAD; i++) rounded[i] = f16_from_float((float)(result[i] / 16));
        squares += error * error, rounding_squares += pow(relative_error(rounded, result, HEAD), 2);
    }
    double growth = sqrt(squares / rounding_squares);
    if (!(growth < 1.01)) fail_msg("head %d is off by %g times its rounding", head, growth);
}

static void check_shape(int key_heads, int value_heads, bool tiled, bool is_hard) {
    Random random = {11};
    Setup setup = {.launch = kernel_sets};
    set_up(&setup, key_heads, value_heads, tiled, is_hard, &random);
    SequenceOperation operation = {setup.inputs,   INPUT_COUNT,   &setup.output, length,
                                   start_sequence, launch_layers, &setup,        0};
    uint16_t *outputs = run_in_large_steps(&operation);
    assert_near_reference(&setup, outputs, 1);
    assert_near_reference(&setup, outputs, value_heads - 2);
    for (size_t i = 0; i < COUNT_OF(kernel_sets); i++) {
        setup.launch = &kernel_sets[i];
        assert_same_in_any_steps(&operation, outputs, &random);
        assert_same_from_snapshots(&operation, outputs);
    }

    size_t plain_floats = (size_t)HEAD * (value_heads * HEAD + (2 * key_heads + value_heads) * (DELTA_CONV_WIDTH - 1));
    assert_int_equal(delta_rule_state_bytes(&setup.workload), // as the memory plan foresees
                     LAYERS * (plain_floats * sizeof(float) + open_chunk_bytes(key_heads, value_heads)));

    free(outputs);
    for (int i = 0; i < INPUT_COUNT; i++) free(setup.inputs[i].host);
    for (int i = 0; i < CONSTANT_COUNT; i++) free(setup.constants[i]);
    device_free_all();
}

TEST(tiled_heads_are_right_and_exact) {
    check_shape(16, 48, true, false);
    check_shape(2, 4, true, false);
    check_shape(2, 16, true, false);
}

TEST(grouped_heads_are_right_and_exact) {
    check_shape(3, 3, false, false);
    check_shape(2, 6, false, false);
    check_shape(2, 10, false, false);
}

TEST(alike_keys_and_small_values_lose_no_accuracy) {
    check_shape(2, 4, true, true);
}

int main(int argument_count, char **arguments) {
    if (argument_count > 1) length = (int)strtol(arguments[1], NULL, 10);
    for (size_t i = 0; i < COUNT_OF(kernel_sets); i++) kernel_sets[i] = kernel_launch_open(i == 1);
    kernel_sets[2].multiprocessors = 2;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tiled_heads_are_right_and_exact),
        cmocka_unit_test(grouped_heads_are_right_and_exact),
        cmocka_unit_test(alike_keys_and_small_values_lose_no_accuracy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
