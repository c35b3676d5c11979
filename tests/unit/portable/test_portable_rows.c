#include "span_rig.h"

#include "backend/operations.h"
#include "backend/portable/rows.h"

#include <math.h>

enum { ROWS = 45, WIDTH = 1056, WIDER = WIDTH + 24, RING_OFFSET = 32, RING_BYTES = RING_POSITIONS * WIDTH * 4 };

typedef struct {
    float *values;
    GpuMemory memory;
} Floats;

static const float epsilon = 1e-3F;
static Floats x, y, weight;

static Floats floats_of(size_t count, uint64_t seed) {
    float *values = rig_random_floats(&(Random){seed}, count, 0.5F, 2);
    return (Floats){values, rig_copy(values, count * sizeof *values)};
}

// expected += scale * norm(row), in runs.
static void add_normed(double *expected, const float *row, int run, double scale) {
    for (int first = 0; first < WIDTH; first += run) {
        double squares = 0;
        for (int i = 0; i < run; i++) squares += pow(row[first + i], 2);
        for (int i = 0; i < run; i++)
            expected[first + i] += scale * row[first + i] * weight.values[i] / sqrt(squares / run + epsilon);
    }
}

static void assert_row(const float *actual, const double *expected) {
    assert_true(rig_relative_error(actual, expected, WIDTH) < 1e-6);
}

static NormedRows normed_x(void) {
    return (NormedRows){x.memory.address, weight.memory.address, epsilon, WIDTH};
}

TEST(sums_match_in_place_with_equal_bits_for_any_rows) {
    for (int run = 32; run <= WIDTH; run += WIDTH - 32) {
        GpuMemory sum = rig_copy(y.values, y.memory.size), alone = rig_filled(WIDTH * sizeof(float), 0xff);
        RowTerm terms[2] = {{sum.address, 0, 0, 0.5F}, {x.memory.address, weight.memory.address, epsilon, 3}};
        GpuCommands *commands = rig_begin();
        launch_row_sum(commands, 3, terms, WIDTH, run, sum.address);
        terms[0].rows = y.memory.address + alone.size;
        terms[1].rows += alone.size;
        launch_row_sum(commands, 1, terms, WIDTH, run, alone.address);
        rig_finish(commands);
        float *actual = rig_read(sum), *single = rig_read(alone);
        for (size_t row = 0; row < 4; row++) {
            double expected[WIDTH];
            for (int i = 0; i < WIDTH; i++) expected[i] = y.values[row * WIDTH + i] * (row < 3 ? 0.5 : 1);
            if (row < 3) add_normed(expected, x.values + row * WIDTH, run, 3);
            assert_row(actual + row * WIDTH, expected);
        }
        assert_memory_equal(single, actual + WIDTH, alone.size);
        free(actual);
        free(single);
    }
}

TEST(copies_write_only_their_columns) {
    GpuMemory to = rig_filled(sizeof(float) * 3 * WIDER, 0xff);
    GpuCommands *commands = rig_begin();
    NormedRows from = normed_x();
    launch_row_copy(commands, 3, &(NormedRows){.width = 8}, to.address, WIDER);
    launch_row_copy(commands, 3, &from, to.address + 12 * sizeof(float), WIDER);
    rig_finish(commands);
    float *actual = rig_read(to);
    for (size_t row = 0; row < 3; row++) {
        double expected[WIDTH] = {0};
        add_normed(expected, x.values + row * WIDTH, WIDTH, 1);
        const float *own = actual + row * WIDER;
        assert_row(own + 12, expected);
        assert_true(own[0] == 0 && own[7] == 0 && isnan(own[8]) && isnan(own[11]) && isnan(own[12 + WIDTH]));
    }
    free(actual);
}

// The last rows of the positions before `end` are there, and the other slots are untouched.
static void assert_ring(GpuMemory state, const float *rows, int first_position, int end) {
    float *ring = rig_read(gpu_memory_slice(state, RING_OFFSET, RING_BYTES));
    for (int position = end - RING_POSITIONS; position < end; position++) {
        const float *slot = ring + (size_t)((position + RING_POSITIONS) % RING_POSITIONS) * WIDTH;
        if (position < first_position)
            assert_true(isnan(slot[0]));
        else
            assert_memory_equal(slot, rows + (size_t)(position - first_position) * WIDTH, WIDTH * sizeof *slot);
    }
    free(ring);
}

TEST(what_is_remembered_is_recalled) {
    GpuMemory states[3], to = rig_filled(sizeof(float) * 4 * WIDER, 0xff);
    for (int i = 0; i < 3; i++) states[i] = rig_filled(RING_OFFSET + RING_BYTES, 0xff);
    Address snapshots = rig_copy(&(TableSnapshot){35, states[2].address}, sizeof(TableSnapshot)).address;
    TableSpan spans[] = {{.state = states[0].address, .row_count = 3, .tentative_count = 2},
                         {.state = states[1].address,
                          .row_count = 42,
                          .first_position = 9,
                          .snapshot_count = 1,
                          .snapshots = snapshots}};
    TableSpan later[] = {{.row_count = 2}, {.state = states[1].address, .row_count = 2, .first_position = 49}};
    SpanTables first = rig_tables(spans, 2, NULL), second = rig_tables(later, 2, NULL);
    NormedRows from = normed_x();
    GpuCommands *commands = rig_begin();
    launch_row_remember(commands, &first, y.memory.address, WIDTH, RING_OFFSET);
    launch_barrier(commands);
    launch_row_recall(commands, &second, &from, RING_OFFSET, 1, to.address, WIDER);
    rig_finish(commands);
    assert_ring(states[0], y.values, 0, 3);
    assert_ring(states[1], y.values + (size_t)3 * WIDTH, 9, 51);
    assert_ring(states[2], y.values + (size_t)3 * WIDTH, 9, 44);
    const float *sources[] = {NULL, x.values, y.values + (size_t)42 * WIDTH, x.values + (size_t)2 * WIDTH};
    float *actual = rig_read(to);
    for (size_t row = 0; row < 4; row++) {
        double expected[WIDTH] = {0};
        if (sources[row]) add_normed(expected, sources[row], WIDTH, 1);
        assert_row(actual + row * WIDER, expected);
    }
    free(actual);
}

TEST(mixing_stays_within_a_span) {
    enum { GROUPS = WIDTH / MIX_GROUP };
    Floats kernels = floats_of((size_t)5 * 4 * GROUPS, 4), base = floats_of((size_t)4 * WIDTH, 5);
    GpuMemory results = rig_filled(sizeof(float) * 5 * WIDTH, 0xff);
    SpanTables tables = rig_tables((TableSpan[]){{.row_count = 2}, {.row_count = 3, .first_position = 7}}, 2, NULL);
    GpuCommands *commands = rig_begin();
    for (uint32_t side = 0; side < 2; side++) {
        launch_row_mix(commands, &tables,
                       &(PortableRowMix){normed_x(), kernels.memory.address, base.memory.address, results.address,
                                         4 * GROUPS, side});
        launch_barrier(commands);
    }
    rig_finish(commands);
    float *actual = rig_read(results);
    for (size_t row = 0; row < 5; row++) {
        double expected[WIDTH] = {0}, taps[2][WIDTH] = {0};
        add_normed(taps[0], x.values + row * WIDTH, WIDTH, 1);
        if (row != 0 && row != 2) add_normed(taps[1], x.values + (row - 1) * WIDTH, WIDTH, 1);
        for (int i = 0; i < 4 * WIDTH; i++)
            expected[i % WIDTH] +=
                (base.values[i] + kernels.values[row * 4 * GROUPS + i / MIX_GROUP]) * taps[i / WIDTH % 2][i % WIDTH];
        assert_row(actual + row * WIDTH, expected);
    }
    free(actual);
    free(kernels.values);
    free(base.values);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_match_in_place_with_equal_bits_for_any_rows),
        cmocka_unit_test(copies_write_only_their_columns),
        cmocka_unit_test(what_is_remembered_is_recalled),
        cmocka_unit_test(mixing_stays_within_a_span),
    };
    if (!rig_open(true)) return EXIT_SKIPPED; // the kernels are the same in both sets
    x = floats_of((size_t)ROWS * WIDTH, 1);
    y = floats_of((size_t)ROWS * WIDTH, 2);
    weight = floats_of(WIDTH, 3);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    rig_close();
    free(x.values);
    free(y.values);
    free(weight.values);
    return failed;
}
