// The indexer's choice among many blocks, on the back end under test. Each block's key points along one dimension, and
// a query gives each dimension another whole number. So the scores lie far apart or tie exactly, whatever the
// arithmetic, and there is one right answer.
#include "rig.h"
#include "support/testing.h"

#include <stdlib.h>

enum { DEPTH = 36001, CHOSEN = 512, ROWS_MAX = 1024, POSITIONS_MAX = 1 << 20, SPANS = 3 };
enum { PAGES = DEPTH / PAGE_TOKENS + 3 };

typedef struct {
    Indexer indexer;
    int checked_rows;
} Choosing;

static int dimension_of(int block) {
    return (int)(mix64((uint64_t)block) % INDEX_HEAD_SIZE);
}

// At some positions so few dimensions are positive that blocks which score 0 must be chosen.
static int query_at(int position, int dimension) {
    return (dimension * 37 + position) % INDEX_HEAD_SIZE - (position % 5 ? 60 : 124);
}

static int position_of(const Step *step, int row) {
    const Span *span = step->spans;
    for (; row >= span->row_count; span++) row -= span->row_count;
    return span->first_position + row;
}

static bool fill_keys(void *context, const Step *step, float *values, Error *error) {
    (void)context, (void)error;
    memset(values, 0, sizeof(float) * INDEX_HEAD_SIZE * (size_t)step->row_count);
    for (int row = 0; row < step->row_count; row++, values += INDEX_HEAD_SIZE)
        values[dimension_of(position_of(step, row) / INDEX_BLOCK)] = 1;
    return true;
}

static bool fill_queries(void *context, const Step *step, float *values, Error *error) {
    (void)context, (void)error;
    for (int row = 0; row < step->row_count; row++) {
        int position = position_of(step, row);
        for (int i = 0; i < INDEX_HEADS * INDEX_HEAD_SIZE; i++)
            *values++ =
                i / INDEX_HEAD_SIZE == position % INDEX_HEADS ? (float)query_at(position, i % INDEX_HEAD_SIZE) : -1;
    }
    return true;
}

static void check_row(int position, const float *chosen) {
    int whole = index_whole_blocks(position), counts[INDEX_HEAD_SIZE] = {0}, lowest = INDEX_HEAD_SIZE - 1;
    for (int block = 0; block < whole; block++) counts[MAX(query_at(position, dimension_of(block)), 0)]++;
    int ties = MIN(whole, CHOSEN);
    for (; counts[lowest] < ties; lowest--) ties -= counts[lowest];
    for (int block = 0; block < whole; block++) {
        int score = MAX(query_at(position, dimension_of(block)), 0);
        if (score < lowest || (score == lowest && ties-- <= 0)) continue;
        if (*chosen++ != (float)block) fail_msg("position %d has %g in place of block %d", position, chosen[-1], block);
    }
}

static const Step *running;

static bool check_blocks(void *context, float *values, Error *error) {
    (void)error;
    for (int row = 0; row < running->row_count; row++, ((Choosing *)context)->checked_rows++)
        check_row(position_of(running, row), values + (size_t)row * CHOSEN);
    return true;
}

static void store(const void *model, Pass *pass) {
    Indexer indexer = ((const Choosing *)model)->indexer;
    indexer.queries = indexer.blocks = NULL;
    op_fill_on_host(pass, indexer.keys, fill_keys, NULL);
    op_index(pass, &indexer);
}

static void choose(const void *model, Pass *pass) {
    const Indexer *indexer = &((const Choosing *)model)->indexer;
    op_fill_on_host(pass, indexer->keys, fill_keys, NULL);
    op_fill_on_host(pass, indexer->queries, fill_queries, NULL);
    op_index(pass, indexer);
    op_call_host(pass, &(HostCall){indexer->blocks, true, false, check_blocks, (void *)model});
}

static void run(Backend *backend, ProgramKind program, const Span *spans, int count) {
    Step step = {spans, count, .program = program};
    for (int i = 0; i < count; i++) step.row_count += spans[i].row_count;
    running = &step;
    Error error;
    assert_ok(backend_run(backend, &step, &error), error);
    running = NULL;
}

TEST(a_row_chooses_the_best_blocks_and_the_earliest_of_those_that_tie) {
    static const int32_t tokens[ROWS_MAX];
    Backend *backend = rig_backend(rig_test_options());
    const BackendTable *table = backend->table;
    Error error;
    float ones[INDEX_HEAD_SIZE];
    for (int i = 0; i < INDEX_HEAD_SIZE; i++) ones[i] = 1;
    Norm norm = {table->vector_create(backend, ones, INDEX_HEAD_SIZE, &error), 1e-6F};
    Choosing choosing = {
        .indexer = {.query_norm = norm,
                    .key_norm = norm,
                    .rope = {table->vector_create(backend, (float[]){0}, 1, &error), 1, .magnitude = 1},
                    .queries = table->rows_create(backend, ROWS_RESIDUAL, INDEX_HEADS * INDEX_HEAD_SIZE, &error),
                    .keys = table->rows_create(backend, ROWS_RESIDUAL, INDEX_HEAD_SIZE, &error),
                    .blocks = table->rows_create(backend, ROWS_RESIDUAL, CHOSEN, &error)}};
    Arena arena = {0};
    // With so many positions, a GPU holds the scores of only some of a step's rows at a time.
    Workload workload = {.max_rows = ROWS_MAX, .max_spans = SPANS, .max_samples = 1, .max_positions = POSITIONS_MAX};
    assert_ok(workload_record(&workload, PROGRAM_MAIN, store, &choosing, &arena, &error) &&
                  workload_record(&workload, PROGRAM_DRAFT, choose, &choosing, &arena, &error) &&
                  table->prepare(backend, &workload, &error),
              error);
    Slab *slabs[SPANS + PAGES], **pages = slabs + SPANS;
    for (size_t i = 0; i < COUNT_OF(slabs); i++) {
        slabs[i] = table->slab_create(backend, i < SPANS ? SLAB_STATE : SLAB_PAGE, &error);
        assert_ok(slabs[i], error);
    }

    // The deep span begins inside a block. The others have states of their own, and so begin at a block's start.
    for (int first = 0; first < DEPTH; first += ROWS_MAX - 1)
        run(backend, PROGRAM_MAIN, &(Span){tokens, MIN(ROWS_MAX - 1, DEPTH - first), first, pages, .state = slabs[0]},
            1);
    Span spans[SPANS] = {{tokens, 13, CHOSEN * INDEX_BLOCK - 4, pages, .state = slabs[1]},
                         {tokens, 59, DEPTH, pages, .state = slabs[0]},
                         {tokens, 5, 0, pages, .state = slabs[2]}};
    run(backend, PROGRAM_DRAFT, spans, SPANS);
    run(backend, PROGRAM_DRAFT, &(Span){tokens, 1, DEPTH + 59, pages, .state = slabs[0]}, 1);
    assert_int_equal(choosing.checked_rows, 13 + 59 + 5 + 1);

    for (size_t i = 0; i < COUNT_OF(slabs); i++) table->slab_destroy(backend, slabs[i]);
    table->destroy(backend);
    arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_row_chooses_the_best_blocks_and_the_earliest_of_those_that_tie)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
