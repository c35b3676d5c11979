#include "rig.h"

#include "support/testing.h"

#include <stdlib.h>

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory) abort();
    return memory;
}

float *rig_floats(size_t count) {
    return allocate(count, sizeof(float));
}

BackendOptions rig_test_options(void) {
    const char *device = getenv("HEARTH_TEST_DEVICE");
    return (BackendOptions){.device = device ? device : "cpu", .kernels = getenv("HEARTH_TEST_KERNELS")};
}

Backend *rig_backend(BackendOptions options) {
    Error error;
    Backend *backend = backend_open(&options, &error);
    assert_ok(backend, error);
    return backend;
}

Rig rig_open(const char *path, Backend *backend, int max_rows, int max_positions) {
    Error error;
    Checkpoint *checkpoint = checkpoint_open(path, &error);
    assert_ok(checkpoint, error);
    ModelLimits limits = {max_rows, RIG_SPANS_MAX, RIG_DRAWS_MAX, max_positions, NULL};
    Model *model = model_load(checkpoint, NULL, backend, &limits, &error);
    checkpoint_close(checkpoint);
    assert_ok(model, error);
    return (Rig){backend, model, model_info(model)->vocabulary};
}

void rig_close(Rig *rig) {
    rig->backend->table->destroy(rig->backend);
    model_destroy(rig->model);
}

static Slab *create_slab(const Rig *rig, SlabKind kind) {
    Error error;
    Slab *slab = rig->backend->table->slab_create(rig->backend, kind, &error);
    assert_ok(slab, error);
    return slab;
}

Sequence rig_sequence(const Rig *rig, uint64_t seed, int max_positions) {
    Sequence sequence = {.seed = seed, .page_count = CEIL_DIV(max_positions, PAGE_TOKENS)};
    sequence.pages = (Slab **)allocate((size_t)sequence.page_count, sizeof(Slab *));
    for (int i = 0; i < sequence.page_count; i++) sequence.pages[i] = create_slab(rig, SLAB_PAGE);
    if (model_info(rig->model)->delta_layers) sequence.state = create_slab(rig, SLAB_STATE);
    return sequence;
}

void rig_sequence_free(const Rig *rig, Sequence *sequence) {
    for (int i = 0; i < sequence->page_count; i++) rig->backend->table->slab_destroy(rig->backend, sequence->pages[i]);
    if (sequence->state) rig->backend->table->slab_destroy(rig->backend, sequence->state);
    free((void *)sequence->pages);
}

void rig_step(const Rig *rig, const Piece *pieces, int piece_count, const Draw *draws, Drawn *drawn) {
    Span spans[RIG_SPANS_MAX];
    Step step = {.spans = spans, .span_count = piece_count, .draws = draws, .drawn = drawn};
    for (int i = 0; i < piece_count; i++) step.row_count += pieces[i].row_count;
    int32_t *tokens = allocate((size_t)step.row_count, sizeof *tokens), *next = tokens;
    for (int i = 0; i < piece_count; i++) {
        Sequence *sequence = pieces[i].sequence;
        spans[i] = (Span){.tokens = next,
                          .row_count = pieces[i].row_count,
                          .first_position = sequence->position,
                          .pages = sequence->pages,
                          .state = sequence->state,
                          .draw_count = pieces[i].draw_count};
        step.draw_count += pieces[i].draw_count;
        for (int row = 0; row < pieces[i].row_count; row++)
            *next++ =
                (int32_t)(mix64(mix64(sequence->seed) + (uint64_t)sequence->position++) % (uint64_t)rig->vocabulary);
        assert_true(sequence->position <= sequence->page_count * PAGE_TOKENS);
    }
    Error error;
    bool ok = rig->backend->table->run(rig->backend, &step, &error);
    free(tokens);
    assert_ok(ok, error);
}

void rig_logits(const Rig *rig, const Piece *pieces, int piece_count, float *logits) {
    Draw draws[RIG_DRAWS_MAX];
    Drawn drawn[RIG_DRAWS_MAX] = {0};
    for (size_t i = 0; i < RIG_DRAWS_MAX; i++)
        draws[i] = (Draw){.top_p = 1, .raw_logits = logits ? logits + i * (size_t)rig->vocabulary : NULL};
    rig_step(rig, pieces, piece_count, draws, drawn);
    for (int i = 0; i < RIG_DRAWS_MAX; i++) assert_true(drawn[i].chosen.token >= 0);
}
