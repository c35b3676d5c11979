#include "span_rig.h"

#include "backend/operations.h"
#include "backend/portable/delta/delta_rule.h"

#include <math.h>

enum {
    HEAD = DELTA_HEAD_SIZE,
    KEY_HEADS = 2,
    HEADS = 4,
    WIDTH = HEADS * HEAD,
    CHANNELS = (2 * KEY_HEADS + HEADS) * HEAD,
    ROWS = 70,
    SEQUENCES = 3,
};

// Inputs for ROWS positions, and then as many again for the drafts that are not kept.
static struct {
    float *qkv, *z, *a, *b, *convolution, *decay_rate, *decay_bias, *norm;
    DeltaLayer layer;
    Address scratch;
} world;

typedef struct {
    GpuMemory state, journal;
    int position, unfolded;
} Sequence;

typedef struct {
    Sequence *sequence;
    int rows, tentative, rejected;
    const TableSnapshot *snapshots;
    int snapshot_count;
} Piece;

static float *random_constants(Random *random, size_t count, float centre, float spread, Address *address) {
    float *values = rig_random_floats(random, count, centre, spread);
    *address = rig_copy(values, count * sizeof *values).address;
    return values;
}

static void world_create(bool tiled_heads) {
    Random random = {tiled_heads};
    world.layer = (DeltaLayer){1, KEY_HEADS, HEADS, .tiled_heads = tiled_heads, .epsilon = 1e-5F};
    world.qkv = rig_random_floats(&random, (size_t)2 * ROWS * CHANNELS, 0, 2);
    world.z = rig_random_floats(&random, (size_t)2 * ROWS * WIDTH, 0, 3);
    world.a = rig_random_floats(&random, (size_t)2 * ROWS * HEADS, -3, 5);
    world.b = rig_random_floats(&random, (size_t)2 * ROWS * HEADS, 0, 3);
    world.convolution =
        random_constants(&random, (size_t)CHANNELS * DELTA_CONV_WIDTH, 0, 0.7F, &world.layer.convolution);
    world.decay_rate = random_constants(&random, HEADS, -0.6F, 0.5F, &world.layer.decay_rate);
    world.decay_bias = random_constants(&random, HEADS, 0, 1, &world.layer.decay_bias);
    world.norm = random_constants(&random, HEAD, 1, 0.3F, &world.layer.norm_weight);
    world.scratch = rig_filled(portable_delta_scratch_bytes(KEY_HEADS, HEADS, SEQUENCES * ROWS), 0xff).address;
}

static void world_free(void) {
    float *all[] = {world.qkv,         world.z,          world.a,          world.b,
                    world.convolution, world.decay_rate, world.decay_bias, world.norm};
    for (size_t i = 0; i < COUNT_OF(all); i++) free(all[i]);
}

static Sequence sequence_create(void) {
    return (Sequence){.state = rig_filled(2 * delta_layer_state_bytes(HEADS), 0xff),
                      .journal = rig_filled(2 * delta_layer_journal_bytes(KEY_HEADS, HEADS), 0xff)};
}

static double silu(double x) {
    return x / (1 + exp(-x));
}

static double sum_of_products(const double *a, const double *b) {
    double sum = 0;
    for (int i = 0; i < HEAD; i++) sum += a[i] * b[i];
    return sum;
}

static void convolve(int row, int qkv_head, double length, double *x) {
    for (int i = 0; i < HEAD; i++) {
        int channel = qkv_head * HEAD + i;
        double sum = 0;
        for (int back = 0; back < DELTA_CONV_WIDTH && back <= row; back++)
            sum += (double)world.convolution[(channel + 1) * DELTA_CONV_WIDTH - 1 - back] *
                   world.qkv[(row - back) * CHANNELS + channel];
        x[i] = silu(sum);
    }
    double factor = length > 0 ? length / sqrt(sum_of_products(x, x) + 1e-6) : 1;
    for (int i = 0; i < HEAD; i++) x[i] *= factor;
}

static void reference_head(int head, double output[ROWS][WIDTH]) {
    static double matrix[HEAD][HEAD];
    memset(matrix, 0, sizeof matrix);
    int key_head = world.layer.tiled_heads ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
    for (int row = 0; row < ROWS; row++) {
        double query[HEAD], key[HEAD], value[HEAD], result[HEAD];
        convolve(row, key_head, 1 / sqrt(HEAD), query);
        convolve(row, KEY_HEADS + key_head, 1, key);
        convolve(row, 2 * KEY_HEADS + head, 0, value);
        double decay =
            exp(world.decay_rate[head] * log1p(exp((double)world.a[row * HEADS + head] + world.decay_bias[head])));
        double strength = 1 / (1 + exp(-(double)world.b[row * HEADS + head]));
        for (int v = 0; v < HEAD; v++) {
            double change = strength * (value[v] - decay * sum_of_products(matrix[v], key));
            for (int k = 0; k < HEAD; k++) matrix[v][k] = decay * matrix[v][k] + change * key[k];
            result[v] = sum_of_products(matrix[v], query);
        }
        double factor = 1 / sqrt(sum_of_products(result, result) / HEAD + world.layer.epsilon);
        for (int v = 0; v < HEAD; v++)
            output[row][head * HEAD + v] =
                result[v] * factor * world.norm[v] * silu(world.z[row * WIDTH + head * HEAD + v]);
    }
}

static GpuMemory gather_rows(const float *source, size_t width, const Piece *pieces, uint32_t count) {
    static float values[SEQUENCES * ROWS * CHANNELS];
    float *to = values;
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        for (int i = 0; i < piece->rows; i++, to += width) {
            int row = piece->sequence->position + i + (i >= piece->rows - piece->rejected ? ROWS : 0);
            memcpy(to, source + (size_t)row * width, width * sizeof *to);
        }
    }
    return rig_copy(values, (size_t)(to - values) * sizeof *to);
}

// Returns the step's output. The rows that are kept must have the bits of `whole`, if it is given.
static float *run_step(const Piece *pieces, uint32_t count, const float *whole) {
    TableSpan spans[SEQUENCES];
    for (uint32_t i = 0; i < count; i++) {
        const Piece *piece = &pieces[i];
        const Sequence *sequence = piece->sequence;
        spans[i] = (TableSpan){.state = sequence->state.address,
                               .row_count = piece->rows,
                               .first_position = sequence->position,
                               .tentative_count = piece->tentative,
                               .unfolded_count = sequence->unfolded,
                               .journal = piece->tentative || sequence->unfolded ? sequence->journal.address : 0,
                               .snapshot_count = piece->snapshot_count};
        if (piece->snapshots)
            spans[i].snapshots =
                rig_copy(piece->snapshots, (size_t)piece->snapshot_count * sizeof(TableSnapshot)).address;
    }
    SpanTables step = rig_tables(spans, count, NULL);
    GpuMemory memory[] = {gather_rows(world.qkv, CHANNELS, pieces, count), gather_rows(world.z, WIDTH, pieces, count),
                          gather_rows(world.a, HEADS, pieces, count), gather_rows(world.b, HEADS, pieces, count),
                          rig_filled(portable_operand_bytes(step.row_count, WIDTH), 0xff)};
    DeltaLayer layer = world.layer;
    Address *addresses[] = {&layer.qkv, &layer.z, &layer.a, &layer.b, &layer.output};
    for (size_t i = 0; i < COUNT_OF(memory); i++) *addresses[i] = memory[i].address;
    GpuCommands *commands = rig_begin();
    launch_delta_rule(commands, &step, &layer, world.scratch);
    rig_finish(commands);
    float *output = rig_read_operand(memory[4], step.row_count, WIDTH);
    for (size_t i = 0; i < COUNT_OF(memory); i++) rig_release(memory[i]);

    for (uint32_t i = 0; i < count; i++) {
        Sequence *sequence = pieces[i].sequence;
        int kept = pieces[i].rows - pieces[i].rejected;
        if (whole)
            assert_memory_equal(output + (size_t)spans[i].first_row * WIDTH, whole + (size_t)sequence->position * WIDTH,
                                (size_t)kept * WIDTH * sizeof *output);
        sequence->position += kept;
        sequence->unfolded = pieces[i].tentative - pieces[i].rejected;
    }
    return output;
}

static void expect_same_state(const Sequence *a, const Sequence *b) {
    void *first = rig_read(a->state), *second = rig_read(b->state);
    assert_memory_equal(first, second, a->state.size);
    free(first);
    free(second);
}

// Returns the output of all rows in one span, which leaves its state in `sequence`.
static float *run_whole(Sequence *sequence) {
    *sequence = sequence_create();
    return run_step(&(Piece){sequence, .rows = ROWS}, 1, NULL);
}

TEST(it_matches_float64) {
    for (int tiled = 0; tiled < 2; tiled++) {
        world_create(tiled);
        static double expected[ROWS][WIDTH];
        for (int head = 0; head < HEADS; head++) reference_head(head, expected);
        Sequence sequence;
        float *whole = run_whole(&sequence);
        for (size_t row = 0; row < ROWS; row++) {
            double off = rig_relative_error(whole + row * WIDTH, expected[row], WIDTH);
            if (off > 6e-4) fail_msg("row %zu is off by %g", row, off);
        }
        free(whole);
        world_free();
    }
}

// The lengths lie on both sides of the border between the kernels, and the last row folds everything in.
static Piece random_piece(Random *random, Sequence *sequence) {
    static const int lengths[] = {1, 1, 2, 3, 8, 9, 16, 17, 18, 27};
    int rows = lengths[random_below(random, COUNT_OF(lengths))], left = ROWS - sequence->position;
    rows = MIN(rows, MAX(left - 1, 1));
    int most = MIN(rows - 1, TENTATIVE_ROWS_MAX), tentative = random_below(random, 3) * most / 2;
    return (Piece){sequence, rows, tentative,
                   .rejected = random_below(random, 2) ? random_below(random, tentative + 1) : 0};
}

TEST(any_steps_and_drafts_give_equal_bits) {
    for (int tiled = 0; tiled < 2; tiled++) {
        world_create(tiled);
        Random random = {7 + (uint64_t)tiled};
        Sequence at_once, sequences[SEQUENCES];
        float *whole = run_whole(&at_once);
        for (int i = 0; i < SEQUENCES; i++) sequences[i] = sequence_create();
        for (uint32_t count = 1; count;) {
            Piece pieces[SEQUENCES];
            count = 0;
            for (int i = 0; i < SEQUENCES; i++)
                if (sequences[i].position < ROWS) pieces[count++] = random_piece(&random, &sequences[i]);
            if (count) free(run_step(pieces, count, whole));
        }
        for (int i = 0; i < SEQUENCES; i++) expect_same_state(&sequences[i], &at_once);
        free(whole);
        world_free();
    }
}

TEST(a_snapshot_is_the_state_of_a_shorter_span) {
    world_create(false);
    Sequence at_once, whole_span = sequence_create(), stepped = sequence_create(), shorter[3];
    float *whole = run_whole(&at_once);
    TableSnapshot snapshots[] = {
        {.row_count = INLINE_SNAPSHOT_ROWS_MIN}, {.row_count = INLINE_SNAPSHOT_ROWS_MIN + 1}, {.row_count = ROWS - 2}};
    for (size_t i = 0; i < COUNT_OF(snapshots); i++) {
        shorter[i] = sequence_create();
        snapshots[i].state = shorter[i].state.address;
    }
    free(run_step(&(Piece){&whole_span, .rows = 1}, 1, whole));
    free(run_step(&(Piece){&whole_span, ROWS - 1, .snapshots = snapshots, .snapshot_count = COUNT_OF(snapshots)}, 1,
                  whole));
    expect_same_state(&whole_span, &at_once);
    for (size_t i = 0; i < COUNT_OF(snapshots); i++) {
        free(run_step(&(Piece){&stepped, .rows = 1 + snapshots[i].row_count - stepped.position}, 1, whole));
        expect_same_state(&shorter[i], &stepped);
    }
    free(whole);
    world_free();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_matches_float64),
        cmocka_unit_test(any_steps_and_drafts_give_equal_bits),
        cmocka_unit_test(a_snapshot_is_the_state_of_a_shorter_span),
    };
    if (!rig_open(true)) return EXIT_SKIPPED;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    rig_close();
    return failures;
}
