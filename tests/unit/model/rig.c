#include "rig.h"

#include "backend/open.h"
#include "support/testing.h"

#include <math.h>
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
    const char *arithmetic = getenv("HEARTH_TEST_ARITHMETIC");
    return (BackendOptions){.device = device ? device : "cpu",
                            .kernels = getenv("HEARTH_TEST_KERNELS"),
                            .is_int8 = arithmetic && strcmp(arithmetic, "int8") == 0};
}

Backend *rig_backend(BackendOptions options) {
    Error error;
    Backend *backend = backend_open(&options, &error);
    assert_ok(backend, error);
    return backend;
}

Rig rig_open(const char *path, Backend *backend, int max_rows, int max_positions) {
    return rig_open_with_drafter(path, NULL, backend, max_rows, max_positions);
}

bool rig_test_has_cpu_experts(void) {
    return getenv("HEARTH_TEST_CPU_EXPERTS") != NULL;
}

static Placement even_placement(const Checkpoint *checkpoint, int part_count) {
    Error error;
    ModelInfo info;
    assert_ok(model_describe(checkpoint, &info, &error), error);
    Placement placement = {0};
    if (rig_test_has_cpu_experts())
        placement = (Placement){.offloaded_layers = info.layers, .offload_part = --part_count};
    for (int i = 0; i < part_count; i++)
        placement.first_layers[i] = MIN(info.layers * (part_count - 1 - i) / part_count, info.last_cut);
    return placement;
}

Rig rig_open_with_drafter(const char *path, const char *drafter_path, Backend *backend, int max_rows,
                          int max_positions) {
    return rig_open_placed(path, drafter_path, backend, NULL, max_rows, max_positions);
}

Rig rig_open_placed(const char *path, const char *drafter_path, Backend *backend, const Placement *placement,
                    int max_rows, int max_positions) {
    ModelLimits limits = {.max_rows = max_rows,
                          .max_spans = RIG_SPANS_MAX,
                          .max_samples = RIG_SAMPLES_MAX,
                          .max_positions = max_positions};
    return rig_open_limited(path, drafter_path, backend, placement, limits);
}

Rig rig_open_limited(const char *path, const char *drafter_path, Backend *backend, const Placement *placement,
                     ModelLimits limits) {
    Error error;
    Checkpoint *checkpoint = checkpoint_open(path, &error);
    assert_ok(checkpoint, error);
    Checkpoint *drafter = drafter_path ? checkpoint_open(drafter_path, &error) : NULL;
    assert_ok(drafter || !drafter_path, error);
    if (placement)
        limits.placement = *placement;
    else if (backend->part_count)
        limits.placement = even_placement(checkpoint, backend->part_count);
    Model *model = model_load(checkpoint, drafter ? &(DrafterSource){drafter, false} : NULL, backend, &limits, &error);
    checkpoint_close(checkpoint);
    if (drafter) checkpoint_close(drafter);
    assert_ok(model, error);
    return (Rig){backend, model, model_info(model)->vocabulary, limits.max_rows};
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
    int window = model_info(rig->model)->window.size;
    if (window) sequence.ring_size = MIN(CEIL_DIV(window + rig->max_rows, PAGE_TOKENS) + 1, sequence.page_count);
    sequence.window_ring = (Slab **)allocate((size_t)sequence.ring_size, sizeof(Slab *));
    sequence.window_pages = window ? (Slab **)allocate((size_t)sequence.page_count, sizeof(Slab *)) : NULL;
    for (int i = 0; i < sequence.ring_size; i++) sequence.window_ring[i] = create_slab(rig, SLAB_WINDOW);
    if (model_info(rig->model)->delta_layers || model_info(rig->model)->drafter.ring_bytes)
        sequence.state = create_slab(rig, SLAB_STATE);
    return sequence;
}

void rig_sequence_free(const Rig *rig, Sequence *sequence) {
    for (int i = 0; i < sequence->page_count; i++) rig->backend->table->slab_destroy(rig->backend, sequence->pages[i]);
    for (int i = 0; i < sequence->ring_size; i++)
        rig->backend->table->slab_destroy(rig->backend, sequence->window_ring[i]);
    if (sequence->state) rig->backend->table->slab_destroy(rig->backend, sequence->state);
    if (sequence->journal) rig->backend->table->slab_destroy(rig->backend, sequence->journal);
    free((void *)sequence->pages);
    free((void *)sequence->window_ring);
    free((void *)sequence->window_pages);
}

static int32_t token_at(const Rig *rig, uint64_t seed, int position) {
    return (int32_t)(mix64(mix64(seed) + (uint64_t)position) % (uint64_t)rig->vocabulary);
}

static void show_window_pages(const Rig *rig, Sequence *sequence, int first, int end) {
    int oldest = MAX(first - model_info(rig->model)->window.size + 1, 0);
    memset((void *)sequence->window_pages, 0, (size_t)sequence->page_count * sizeof(Slab *));
    for (int i = oldest / PAGE_TOKENS; i < CEIL_DIV(end, PAGE_TOKENS); i++)
        sequence->window_pages[i] = sequence->window_ring[i % sequence->ring_size];
}

// A negative offset is that of a drafter's step which stays at the last position, counted from -1 down.
static Span next_span(const Rig *rig, Piece piece, const int *kept, int offset, int32_t *tokens) {
    Sequence *sequence = piece.sequence;
    bool in_place = offset < 0;
    int first = sequence->position + (in_place ? -1 : offset);
    assert_true(first + piece.row_count <= sequence->page_count * PAGE_TOKENS);
    for (int row = 0; row < piece.row_count; row++)
        tokens[row] = token_at(rig, sequence->seed + (kept && row > *kept), in_place ? first - offset : first + row);
    if (kept && model_info(rig->model)->delta_layers && !sequence->journal)
        sequence->journal = create_slab(rig, SLAB_JOURNAL);
    if (sequence->ring_size) show_window_pages(rig, sequence, first, first + piece.row_count);
    return (Span){
        .tokens = tokens,
        .row_count = piece.row_count,
        .first_position = first,
        .pages = sequence->pages,
        .window_pages = sequence->window_pages,
        .rotations = in_place ? &sequence->position : NULL,
        .state = sequence->state,
        .sample_count = piece.sample_count,
        .tentative_count = kept ? piece.row_count - 1 : 0,
        .unfolded_count = sequence->unfolded_count,
        .journal = sequence->journal,
        .snapshots = sequence->snapshots,
        .snapshot_count = sequence->snapshot_count,
        .previous_tokens = {token_at(rig, sequence->seed, first - 1), token_at(rig, sequence->seed, first - 2)},
    };
}

static void run(const Rig *rig, const Piece *pieces, const int *kept, int offset, Step step) {
    Span spans[RIG_WIDE_MAX];
    step.spans = spans;
    for (int i = 0; i < step.span_count; i++) step.row_count += pieces[i].row_count;
    int32_t *tokens = allocate((size_t)step.row_count, sizeof *tokens);
    for (int i = 0, first_row = 0; i < step.span_count; first_row += pieces[i++].row_count) {
        spans[i] = next_span(rig, pieces[i], kept ? &kept[i] : NULL, offset, tokens + first_row);
        step.sample_count += pieces[i].sample_count;
        if (step.program == PROGRAM_DRAFT || step.program == PROGRAM_DRAFT_COMMON) {
            spans[i].unfolded_count = 0;
            continue;
        }
        pieces[i].sequence->position += kept ? 1 + kept[i] : pieces[i].row_count;
        pieces[i].sequence->unfolded_count = kept ? kept[i] : 0;
    }
    Error error;
    bool ok = backend_run(rig->backend, &step, &error);
    free(tokens);
    assert_ok(ok, error);
}

void rig_step(const Rig *rig, const Piece *pieces, int piece_count, const Sample *samples, Sampled *sampled) {
    run(rig, pieces, NULL, 0, (Step){.span_count = piece_count, .samples = samples, .sampled = sampled});
}

void rig_draft_by(const Rig *rig, ProgramKind program, const Piece *pieces, int piece_count, int offset,
                  const Sample *samples) {
    Sampled sampled[RIG_SAMPLES_MAX];
    if (model_info(rig->model)->drafter.reads_models_kv) offset = -1 - offset;
    run(rig, pieces, NULL, offset,
        (Step){.span_count = piece_count, .samples = samples, .sampled = sampled, .program = program});
}

void rig_draft(const Rig *rig, const Piece *pieces, int piece_count, int offset, const Sample *samples) {
    rig_draft_by(rig, PROGRAM_DRAFT, pieces, piece_count, offset, samples);
}

void rig_verify(const Rig *rig, const Piece *pieces, const int *kept, int piece_count, float *logits) {
    Sample samples[RIG_WIDE_MAX];
    Sampled sampled[RIG_WIDE_MAX] = {0}; // the reference back end gives only logits
    int count = 0;
    for (int i = 0; i < piece_count; i++) count += pieces[i].sample_count;
    assert_true(count <= RIG_WIDE_MAX);
    for (int i = 0; i < count; i++)
        samples[i] = (Sample){.top_p = 1, .raw_logits = logits ? logits + (size_t)i * (size_t)rig->vocabulary : NULL};
    run(rig, pieces, kept, 0, (Step){.span_count = piece_count, .samples = samples, .sampled = sampled});
    for (int i = 0; i < count; i++) assert_true(sampled[i].chosen.token >= 0);
}

void rig_logits(const Rig *rig, const Piece *pieces, int piece_count, float *logits) {
    rig_verify(rig, pieces, NULL, piece_count, logits);
}

float *rig_decode_alone(const Rig *rig, uint64_t seed, int length) {
    float *logits = rig_floats((size_t)length * rig->vocabulary);
    Sequence sequence = rig_sequence(rig, seed, length);
    for (size_t i = 0; i < (size_t)length; i++)
        rig_logits(rig, &(Piece){&sequence, 1, 1}, 1, logits + i * rig->vocabulary);
    rig_sequence_free(rig, &sequence);
    return logits;
}

double rig_relative_error(const float *actual, const float *expected, size_t count) {
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += pow(actual[i] - expected[i], 2);
        size += pow(expected[i], 2);
    }
    return sqrt(error / size);
}
