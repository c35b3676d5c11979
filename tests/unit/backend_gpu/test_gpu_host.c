// The GPUs' shared host layer, on the strict device. Most tests run once for each way in which its queues may race.
#include "backend/gpu/replays.h"
#include "base/os/host.h"
#include "base/os/thread.h"
#include "support/random.h"
#include "support/testing.h"
#include "toy_backend.h"

#include <stdatomic.h>

enum {
    VOCABULARY = 20 * TOY_WIDTH,
    WINDOW = 70,
    POSITIONS = 640,
    PAGES = POSITIONS / PAGE_TOKENS,
    ROWS_MAX = 200,
    SPANS_MAX = 3,
    EXPERT_LAYERS = 3,
    OPS_MAX = 6 + EXPERT_LAYERS,
};

typedef struct Model {
    StrictSettings device;
    Backend *backend;
    Op ops[OPS_MAX], draft_ops[2];
    int row_count; // of the step that runs
    bool (*in_host_call)(struct Model *model, Error *error);
    struct Model *guest;
    Error error;
} Model;

typedef struct {
    int seed, position;
    Slab *pages[PAGES], *window_pages[PAGES], *state;
    int32_t tokens[ROWS_MAX];
} Sequence;

static int32_t token_at(const Sequence *sequence, int position) {
    return (sequence->seed * 31 + position * position) % VOCABULARY;
}

static float sum_of_weights(const Sequence *sequence, int first, int last) {
    float sum = 0;
    for (int position = MAX(first, 0); position <= last; position++) sum += toy_weight(token_at(sequence, position));
    return sum;
}

static void assert_row(const float *values, const Sequence *sequence, int position) {
    float whole = sum_of_weights(sequence, 0, position);
    float expected[TOY_WIDTH] = {[TOY_OWN] = toy_weight(token_at(sequence, position)),
                                 [TOY_PAGED] = whole,
                                 [TOY_WINDOW] = sum_of_weights(sequence, position - WINDOW + 1, position),
                                 [TOY_STATE] = whole,
                                 [TOY_HOST] = -whole,
                                 [TOY_ROTATION] = (float)position};
    for (int i = 0; i < EXPERT_LAYERS * TOY_EXPERT_COUNT; i++) expected[TOY_EXPERTS] += toy_weight(i);
    assert_memory_equal(values, expected, sizeof expected);
}

static bool negate_on_host(void *context, float *values, Error *error) {
    Model *model = context;
    for (int row = 0; row < model->row_count; row++, values += TOY_WIDTH) values[TOY_HOST] = -values[TOY_PAGED];
    return !model->in_host_call || model->in_host_call(model, error);
}

// Whether or not it succeeds, the model is to be closed.
static bool model_load(Model *model, size_t expert_cache_bytes, int vocabulary) {
    Error *error = &model->error;
    Backend *backend = model->backend = toy_backend_open(&model->device, error);
    assert_ok(backend, *error);
    const Matrix *table = backend->table->matrix_create(backend, &(Tensor){.rows = vocabulary}, error);
    Rows *rows = table ? backend->table->rows_create(backend, ROWS_RESIDUAL, TOY_WIDTH, error) : NULL;
    if (!rows) return false;
    Op *op = model->ops;
    *op++ = model->draft_ops[0] = (Op){OP_EMBED, .output = rows, .matrix = table};
    *op++ = (Op){OP_ATTEND, .output = rows};
    *op++ = (Op){OP_CALL_HOST, .host = {rows, true, true, negate_on_host, model}};
    *op++ = (Op){OP_ATTEND, .output = rows, .attention.window = WINDOW};
    *op++ = (Op){OP_DELTA_RULE, .output = rows};
    for (int i = 0; i < EXPERT_LAYERS; i++) {
        Experts *experts = backend->table->experts_create(backend, &(ExpertWeights){.count = TOY_EXPERT_COUNT}, error);
        if (!experts) return false;
        *op++ = (Op){OP_MIX_EXPERTS, .output = rows, .moe = {.experts = experts, .chosen = 2}};
    }
    *op = model->draft_ops[1] = (Op){OP_SAMPLE, .input = rows, .head = {.matrix = table, .features = rows}};
    Workload workload = {.max_rows = ROWS_MAX,
                         .max_spans = SPANS_MAX,
                         .max_samples = 2 * SPANS_MAX,
                         .max_positions = POSITIONS,
                         .expert_cache_bytes = expert_cache_bytes,
                         .programs = {[PROGRAM_MAIN] = {model->ops, OPS_MAX}, [PROGRAM_DRAFT] = {model->draft_ops, 2}},
                         .window.size = WINDOW,
                         .weighed_heads = 1};
    return backend->table->prepare(backend, &workload, error);
}

enum { USUAL_EXPERT_CACHE = 2 * TOY_EXPERT_COUNT * TOY_EXPERT_BYTES };

static void model_open(Model *model, void **state) {
    *model = (Model){.device = *(const StrictSettings *)*state};
    assert_ok(model_load(model, USUAL_EXPERT_CACHE, VOCABULARY), model->error);
}

static void model_close(Model *model) {
    model->backend->table->destroy(model->backend);
    assert_int_equal(model->device.device_bytes + model->device.pinned_bytes, 0);
}

// Whether or not it succeeds, the sequence is to be freed.
static bool sequence_create(Model *model, Sequence *sequence, int seed) {
    Backend *backend = model->backend;
    *sequence = (Sequence){.seed = seed, .state = backend->table->slab_create(backend, SLAB_STATE, &model->error)};
    bool ok = sequence->state;
    for (int i = 0; ok && i < PAGES; i++)
        ok = (sequence->pages[i] = backend->table->slab_create(backend, SLAB_PAGE, &model->error)) &&
             (sequence->window_pages[i] = backend->table->slab_create(backend, SLAB_WINDOW, &model->error));
    return ok;
}

static void sequence_free(Model *model, const Sequence *sequence) {
    Backend *backend = model->backend;
    backend->table->slab_destroy(backend, sequence->state);
    for (int i = 0; i < PAGES; i++) {
        backend->table->slab_destroy(backend, sequence->pages[i]);
        backend->table->slab_destroy(backend, sequence->window_pages[i]);
    }
}

static Span next_span(Sequence *sequence, int rows) {
    Span span = {.tokens = sequence->tokens,
                 .row_count = rows,
                 .first_position = sequence->position,
                 .pages = sequence->pages,
                 .window_pages = sequence->window_pages,
                 .state = sequence->state,
                 .sample_count = MIN(rows, 2)};
    for (int row = 0; row < rows; row++) sequence->tokens[row] = token_at(sequence, sequence->position++);
    return span;
}

static bool run(Model *model, Step step) {
    for (int i = 0; i < step.span_count; i++) step.row_count += step.spans[i].row_count;
    model->row_count = step.row_count;
    return backend_run(model->backend, &step, &model->error);
}

// Runs a span of each sequence in one step. If the step succeeds, all its results must be right.
static bool run_checked(Model *model, const Sequence *sequences, const Span *spans, int count) {
    float logits[2 * SPANS_MAX][VOCABULARY] = {0}, features[2 * SPANS_MAX][TOY_WIDTH] = {0};
    Sample samples[2 * SPANS_MAX];
    Sampled sampled[2 * SPANS_MAX] = {0};
    Step step = {.spans = spans, .span_count = count, .samples = samples, .sampled = sampled};
    for (int i = 0; i < count; i++) step.sample_count += spans[i].sample_count;
    for (int i = 0; i < step.sample_count; i++) samples[i] = (Sample){.raw_logits = logits[i], .features = features[i]};
    if (!run(model, step)) return false;
    for (int i = 0, sample = 0; i < count; i++) {
        int end = spans[i].first_position + spans[i].row_count;
        for (int position = end - spans[i].sample_count; position < end; position++, sample++) {
            assert_row(features[sample], &sequences[i], position);
            assert_row(logits[sample] + VOCABULARY - TOY_WIDTH, &sequences[i], position);
            bool is_deep = features[sample][TOY_PAGED] >= features[sample][TOY_EXPERTS];
            assert_int_equal(sampled[sample].chosen.token, is_deep ? TOY_PAGED : TOY_EXPERTS);
            assert_true(sampled[sample].chosen.logprob == (float)position);
        }
    }
    return true;
}

static bool advance(Model *model, Sequence *sequence, int rows) {
    Span span = next_span(sequence, rows);
    return run_checked(model, sequence, &span, 1);
}

static void ragged_steps_give_every_rows_results(void **state) {
    static const int sizes[] = {1, 1, 1, 2, 3, 17, 66};
    Model model;
    model_open(&model, state);
    Sequence sequences[SPANS_MAX];
    for (int i = 0; i < SPANS_MAX; i++) assert_ok(sequence_create(&model, &sequences[i], i), model.error);
    Random random = {1};
    while (sequences[0].position < POSITIONS - 66) {
        Span spans[SPANS_MAX];
        int count = 1 + random_below(&random, SPANS_MAX), rows = sizes[random_below(&random, COUNT_OF(sizes))];
        for (int i = 0; i < count; i++) {
            spans[i] = next_span(&sequences[i], i ? 1 + random_below(&random, rows) : rows);
            spans[i].sample_count = random_below(&random, spans[i].sample_count + 1);
        }
        assert_ok(run_checked(&model, sequences, spans, count), model.error);
    }
    for (int i = 0; i < SPANS_MAX; i++) sequence_free(&model, &sequences[i]);
    model_close(&model);
}

static void a_shape_is_recorded_once_and_replayed_at_any_depth(void **state) {
    enum { SECTIONS = 2, STEPS = 150 };
    Model model;
    model_open(&model, state);
    Sequence sequence;
    assert_ok(sequence_create(&model, &sequence, 1), model.error);
    for (int i = 0; i < STEPS; i++) assert_ok(advance(&model, &sequence, 1), model.error);
    assert_int_equal(model.device.recordings, SECTIONS);
    assert_int_equal(model.device.replays, SECTIONS * (STEPS - 1));

    // The shape that is used all along stays, while more others come than there is room for.
    for (int rows = 2; rows < 2 + REPLAY_SHAPES_MAX + 5; rows++) {
        sequence.position = 0;
        assert_ok(advance(&model, &sequence, rows) && advance(&model, &sequence, rows), model.error);
        assert_ok(advance(&model, &sequence, 1), model.error);
    }
    assert_int_equal(model.device.recordings, SECTIONS * (1 + REPLAY_SHAPES_MAX + 5));

    int replays = model.device.replays;
    model.device.refuses_replays = true;
    for (int i = 0; i < 3; i++) assert_ok(advance(&model, &sequence, 2), model.error);
    assert_int_equal(model.device.replays, replays);
    sequence_free(&model, &sequence);
    model_close(&model);
}

// The draft program has no host call, so its second step is recorded while it runs, and only the third replays.
static void rounds_with_other_widths_share_a_recording(void **state) {
    static const int widths[][SPANS_MAX] = {{5, 1, 3}, {1, 6, 2}, {2, 2, 5}, {7, 1, 1}};
    static const int32_t tokens[] = {1, 2, 3, 4, 5, 6, 7};
    Model model;
    model_open(&model, state);
    for (int round = 0; round < (int)COUNT_OF(widths); round++) {
        Span spans[SPANS_MAX];
        float features[SPANS_MAX][TOY_WIDTH];
        Sample samples[SPANS_MAX];
        Sampled sampled[SPANS_MAX];
        for (int i = 0; i < SPANS_MAX; i++) {
            spans[i] = (Span){.tokens = tokens, .row_count = widths[round][i], .sample_count = 1};
            samples[i] = (Sample){.features = features[i]};
        }
        Step step = {.spans = spans,
                     .span_count = SPANS_MAX,
                     .samples = samples,
                     .sampled = sampled,
                     .sample_count = SPANS_MAX,
                     .program = PROGRAM_DRAFT};
        assert_ok(run(&model, step), model.error);
        for (int i = 0; i < SPANS_MAX; i++) assert_true(features[i][TOY_OWN] == toy_weight(widths[round][i]));
        assert_int_equal(model.device.recordings, round > 0);
        assert_int_equal(model.device.replays, MAX(round - 1, 0));
    }
    model_close(&model);
}

static void experts_stream_through_a_cache_of_any_size(void **state) {
    for (size_t bytes = 0; bytes < 4 * TOY_EXPERT_COUNT * TOY_EXPERT_BYTES; bytes += 5 * TOY_EXPERT_BYTES) {
        Model model = {.device = *(const StrictSettings *)*state};
        Sequence sequence;
        assert_ok(model_load(&model, bytes, VOCABULARY) && sequence_create(&model, &sequence, 2), model.error);
        assert_true(model.backend->table->memory(model.backend).expert_cache <= bytes);
        assert_ok(advance(&model, &sequence, 130) && advance(&model, &sequence, 1) && advance(&model, &sequence, 128),
                  model.error);
        sequence_free(&model, &sequence);
        model_close(&model);
    }
}

typedef enum { BY_COPY, BY_PINNED_MEMORY, BY_ORDINARY_MEMORY, BY_EXCHANGE, WAY_COUNT } Way;

// Replaces the slab by a new one with the same bytes. A copy goes first, so that a transfer has work to wait for.
static bool move_slab(Model *model, Slab **slab, SlabKind kind, Way way) {
    enum { OFFSET = 8 }; // as for a part of a split back end
    Backend *backend = model->backend;
    const BackendTable *table = backend->table;
    Error *error = &model->error, later;
    size_t size = OFFSET + table->slab_bytes(backend, kind);
    char ordinary[OFFSET + PAGE_TOKENS * sizeof(float)];
    char *host = way == BY_PINNED_MEMORY ? table->host_create(backend, size, error) : ordinary;
    Slab *copy = host ? table->slab_create(backend, kind, error) : NULL, *fresh = NULL;
    bool ok = copy && table->slab_copy(backend, copy, *slab, error);
    table->slab_destroy(backend, *slab);
    if (way == BY_EXCHANGE)
        ok = ok && table->transfers_wait(backend, error) &&
             table->slab_exchange(backend, copy, host + OFFSET, true, error) &&
             (fresh = table->slab_create(backend, kind, error)) && table->transfers_wait(backend, error) &&
             table->slab_exchange(backend, fresh, host + OFFSET, false, error);
    else if (way != BY_COPY)
        ok = ok && table->slab_save(backend, copy, host + OFFSET, error) && table->transfers_wait(backend, error) &&
             (fresh = table->slab_create(backend, kind, error)) &&
             table->slab_load(backend, fresh, host + OFFSET, error);
    if (way != BY_COPY) ok = table->transfers_wait(backend, ok ? error : &later) && ok;
    if (host && host != ordinary) table->host_destroy(backend, host, size);
    *slab = fresh ? fresh : copy;
    if (fresh) table->slab_destroy(backend, copy);
    return ok;
}

static bool move_sequence(Model *model, Sequence *sequence, Way way) {
    int page = (sequence->position - 1) / PAGE_TOKENS;
    return move_slab(model, &sequence->state, SLAB_STATE, way) &&
           move_slab(model, &sequence->pages[0], SLAB_PAGE, way) &&
           move_slab(model, &sequence->window_pages[page], SLAB_WINDOW, way);
}

static void a_sequence_resumes_from_moved_slabs_and_from_snapshots(void **state) {
    Model model;
    model_open(&model, state);
    Sequence sequence;
    assert_ok(sequence_create(&model, &sequence, 3), model.error);
    for (Way way = 0; way < WAY_COUNT; way++)
        assert_ok(advance(&model, &sequence, 40) && move_sequence(&model, &sequence, way), model.error);

    InlineSnapshot snapshot = {33, model.backend->table->slab_create(model.backend, SLAB_STATE, &model.error)};
    Span span = next_span(&sequence, 50);
    span.snapshots = &snapshot;
    span.snapshot_count = 1;
    assert_ok(run_checked(&model, &sequence, &span, 1), model.error);
    model.backend->table->slab_destroy(model.backend, sequence.state);
    sequence.state = snapshot.state;
    sequence.position = span.first_position + snapshot.row_count;

    // Window pages that have been left behind may be anything.
    Slab *first = sequence.window_pages[0];
    sequence.window_pages[0] = (Slab *)1;
    assert_ok(advance(&model, &sequence, 5), model.error);
    sequence.window_pages[0] = first;
    sequence_free(&model, &sequence);
    model_close(&model);
}

static void masks_and_edits_reach_the_device_also_in_a_resample(void **state) {
    enum { LARGE = 40000, LIKED = LARGE - 2, ALLOWED = 37 }; // more edits than the tables first have room for
    Model model = {.device = *(const StrictSettings *)*state};
    assert_ok(model_load(&model, 0, LARGE), model.error);
    static LogitEdit edits[LARGE];
    static uint32_t mask[LARGE / 32];
    static float logits[LARGE];
    for (int token = 0; token < LARGE; token++) edits[token] = (LogitEdit){token, 1, token == LIKED ? 1e6F : 0};
    mask[ALLOWED / 32] = 1U << ALLOWED % 32;
    int32_t tokens[6] = {1, 2, 3, 4, 5, LARGE - 1}, rotations[6] = {0, 0, 0, 0, 0, 4};
    Span span = {.tokens = tokens, .row_count = 6, .first_position = 300, .rotations = rotations, .sample_count = 6};
    Sample samples[6] = {0};
    Sampled sampled[6];
    Step step = {&span, 1, 6, samples, sampled, 6, .program = PROGRAM_DRAFT};
    for (int i = 0; i < 2; i++) assert_ok(backend_run(model.backend, &step, &model.error), model.error);
    assert_int_equal(sampled[5].chosen.token, TOY_OWN);

    // The commands that were just recorded hold the address of tables that now have to move.
    size_t scratch = model.backend->table->memory(model.backend).scratch;
    for (int i = 0; i < 6; i++) samples[i] = (Sample){.edits = edits, .edit_count = LARGE};
    assert_ok(backend_run(model.backend, &step, &model.error), model.error);
    assert_true(model.backend->table->memory(model.backend).scratch > scratch);
    for (int i = 0; i < 6; i++) assert_int_equal(sampled[i].chosen.token, LIKED);

    samples[5] = (Sample){.allowed = mask, .raw_logits = logits};
    assert_ok(model.backend->table->resample(model.backend, &step, 5, &model.error), model.error);
    assert_int_equal(sampled[0].chosen.token, LIKED);
    assert_int_equal(sampled[5].chosen.token, ALLOWED);
    assert_true(sampled[5].chosen.logprob == 305 && logits[TOY_OWN] == toy_weight(LARGE - 1) &&
                logits[TOY_ROTATION] == 4);
    model_close(&model);
}

static void key_weights_come_back(void **state) {
    Model model;
    model_open(&model, state);
    Sequence sequence;
    assert_ok(sequence_create(&model, &sequence, 4) && advance(&model, &sequence, 99), model.error);
    float weights[100];
    Span span = next_span(&sequence, 1);
    span.sample_count = 0;
    assert_ok(run(&model, (Step){&span, 1, .key_weights = weights}), model.error);
    for (int key = 0; key < 100; key++) assert_true(weights[key] == toy_weight(token_at(&sequence, key)));
    sequence_free(&model, &sequence);
    model_close(&model);
}

static void a_bad_step_is_refused_before_any_kernel_runs(void **state) {
    Model model;
    model_open(&model, state);
    static const int32_t tokens[ROWS_MAX + 1], outside[] = {VOCABULARY}, negative[] = {-1};
    const struct {
        Span span;
        const char *cause;
    } cases[] = {
        {{outside, .row_count = 1}, "token 140"},
        {{negative, .row_count = 1}, "token -1"},
        {{tokens, .row_count = 0}, "0 rows"},
        {{tokens, .row_count = 2, .first_position = POSITIONS - 1}, "context of 640"},
        {{tokens, .row_count = 1, .first_position = -1}, "position -1"},
        {{tokens, .row_count = ROWS_MAX + 1}, "201 rows"},
        {{tokens, .row_count = 1, .sample_count = 2}, "2 samples"},
        {{tokens, .row_count = 1, .sample_count = 1}, "1 samples"},
        {{tokens, .row_count = 1, .snapshot_count = INLINE_SNAPSHOTS_MAX + 1}, "inline snapshots"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(run(&model, (Step){&cases[i].span, .span_count = 1}));
        assert_int_equal(model.error.status, STATUS_INVALID);
        assert_contains(model.error.message, cases[i].cause);
    }
    Sequence sequence;
    assert_ok(sequence_create(&model, &sequence, 5) && advance(&model, &sequence, 3), model.error);
    sequence_free(&model, &sequence);
    model_close(&model);
}

static bool live_a_little(Model *model) {
    Sequence sequence;
    bool ok = sequence_create(model, &sequence, 6) && advance(model, &sequence, 130);
    for (Way way = 0; ok && way < WAY_COUNT; way++)
        ok = advance(model, &sequence, 1) && move_sequence(model, &sequence, way);
    ok = ok && advance(model, &sequence, 1);
    sequence_free(model, &sequence);
    return ok;
}

// No result may be wrong, nothing may leak, and the back end must work afterwards unless the device is lost.
static void fail_each_call(const StrictSettings *settings, bool is_loss) {
    int failures = 0;
    for (int call = 1;; call++) {
        Model model = {.device = *settings};
        model.device.calls_until_failure = call;
        model.device.failure_is_loss = is_loss;
        bool is_loaded = model_load(&model, USUAL_EXPERT_CACHE, VOCABULARY), ok = is_loaded && live_a_little(&model);
        bool was_reached = model.device.calls_until_failure == 0;
        model.device.calls_until_failure = 0;
        failures += !ok;
        assert_true(ok ? !(was_reached && is_loss) : was_reached);
        if (!ok) assert_int_equal(model.error.status == STATUS_DEVICE_LOST, is_loss);
        if (!ok && is_loaded && is_loss)
            assert_false(model.backend->table->transfers_wait(model.backend, &model.error));
        if (!ok && is_loaded) assert_int_equal(live_a_little(&model), !is_loss);
        model_close(&model);
        if (!was_reached) break;
    }
    assert_true(failures > 150);
}

static void any_call_may_fail(void **state) {
    fail_each_call(*state, false);
}

static void the_device_may_be_lost_at_any_call(void **state) {
    fail_each_call(*state, true);
}

static void memory_is_counted_and_running_out_leaves_it_usable(void **state) {
    Model model;
    model_open(&model, state);
    Backend *backend = model.backend;
    Sequence sequence;
    assert_ok(sequence_create(&model, &sequence, 7), model.error);
    model.device.capacity = model.device.device_bytes + 100;
    BackendMemory used = backend->table->memory(backend);
    assert_int_equal(used.weights, VOCABULARY * sizeof(float));
    assert_int_equal(used.slabs, (2 * POSITIONS + 1) * sizeof(float));
    assert_int_equal(used.weights + used.expert_cache + used.scratch + used.slabs, model.device.device_bytes);
    assert_int_equal(used.host,
                     EXPERT_LAYERS * TOY_EXPERT_COUNT * TOY_EXPERT_BYTES + sizeof(float[ROWS_MAX][TOY_WIDTH]));
    assert_int_equal(used.available, 100);
    assert_null(backend->table->slab_create(backend, SLAB_PAGE, &model.error));
    assert_contains(model.error.message, "a page of KV");
    assert_ok(advance(&model, &sequence, 9), model.error);

    model.device.capacity = 0;
    assert_int_equal(backend->shares_host_memory, model.device.shares_host_memory);
    assert_int_equal(backend->table->memory(backend).available <= host_memory_bytes(), backend->shares_host_memory);
    sequence_free(&model, &sequence);
    model_close(&model);
}

static bool run_guest(Model *model, Error *error) {
    return live_a_little(model->guest) || FAIL(error, STATUS_COMPUTE, "the guest failed");
}

static bool refuse(Model *model, Error *error) {
    (void)model;
    return FAIL(error, STATUS_IO, "planted");
}

static void a_host_call_may_use_the_same_device_or_fail(void **state) {
    Model model, guest;
    model_open(&model, state);
    model_open(&guest, state);
    model.guest = &guest;
    model.in_host_call = run_guest;
    assert_ok(live_a_little(&model), model.error);
    model.in_host_call = refuse;
    assert_false(live_a_little(&model));
    assert_int_equal(model.error.status, STATUS_IO);
    model.in_host_call = NULL;
    assert_ok(live_a_little(&model), model.error);
    model_close(&guest);
    model_close(&model);
}

static atomic_int steps_on_device, overlaps;

static void *step_often(void *argument) {
    Model *model = argument;
    int32_t token = 1;
    Step step = {&(Span){&token, .row_count = 1}, .span_count = 1, .row_count = 1, .program = PROGRAM_DRAFT};
    for (int i = 0; i < 30 && model->backend->table->submit(model->backend, &step, &model->error); i++) {
        overlaps += ++steps_on_device > 1;
        sched_yield();
        steps_on_device--;
        if (!backend_wait(model->backend, &model->error)) break;
    }
    return NULL;
}

static void models_on_one_device_step_one_at_a_time(void **state) {
    Model models[2];
    Thread threads[2];
    for (int i = 0; i < 2; i++) model_open(&models[i], state);
    for (int i = 0; i < 2; i++) assert_int_equal(thread_start(&threads[i], "steps", step_often, &models[i]), 0);
    for (int i = 0; i < 2; i++) {
        thread_join(&threads[i]);
        assert_int_equal(models[i].device.replays, 28);
        model_close(&models[i]);
    }
    assert_int_equal(overlaps, 0);
}

// The tests above mean something only if the device does show such slips.
static void the_strict_device_shows_a_missing_barrier_or_wait(void **state) {
    StrictSettings settings = *(const StrictSettings *)*state;
    GpuDevice *device = strict_device_open(&settings);
    Error error;
    GpuMemory first, second;
    assert_ok(device->table->allocate(device, GPU_MEMORY_HOST, 4, "a test", &first, &error), error);
    assert_ok(device->table->allocate(device, GPU_MEMORY_HOST, 4, "a test", &second, &error), error);
    GpuCommands *commands = device->table->begin(device, GPU_QUEUE_COMPUTE, false, &error);
    device->table->fill(commands, first, 1);
    device->table->copy(commands, second, first);
    GpuTicket ticket;
    assert_ok(device->table->submit(commands, &ticket, &error), error);
    assert_int_not_equal(*(uint8_t *)first.host, 1);
    assert_ok(device->table->wait(device, ticket, &error), error);
    assert_int_equal(*(uint8_t *)first.host, 1);
    assert_int_not_equal(*(uint8_t *)second.host, 1);
    device->table->discard(commands);
    device->table->release(device, first);
    device->table->release(device, second);
    device->table->close(device);
}

static StrictSettings lazy, eager_compute = {.eager_queues = 1 << GPU_QUEUE_COMPUTE},
                            eager_transfers = {.eager_queues = 1 << GPU_QUEUE_SAVE | 1 << GPU_QUEUE_LOAD},
                            shared = {.shares_host_memory = true};

#define ON(test, settings) {#test " (" #settings ")", test, NULL, NULL, &(settings)}
#define ON_EACH(test) ON(test, lazy), ON(test, eager_compute), ON(test, eager_transfers), ON(test, shared)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(the_strict_device_shows_a_missing_barrier_or_wait, lazy),
        ON_EACH(ragged_steps_give_every_rows_results),
        ON(a_shape_is_recorded_once_and_replayed_at_any_depth, lazy),
        ON(rounds_with_other_widths_share_a_recording, lazy),
        ON_EACH(experts_stream_through_a_cache_of_any_size),
        ON_EACH(a_sequence_resumes_from_moved_slabs_and_from_snapshots),
        ON(masks_and_edits_reach_the_device_also_in_a_resample, lazy),
        ON(key_weights_come_back, lazy),
        ON(a_bad_step_is_refused_before_any_kernel_runs, lazy),
        ON(any_call_may_fail, lazy),
        ON(any_call_may_fail, eager_transfers),
        ON(the_device_may_be_lost_at_any_call, lazy),
        ON(memory_is_counted_and_running_out_leaves_it_usable, lazy),
        ON(memory_is_counted_and_running_out_leaves_it_usable, shared),
        ON(a_host_call_may_use_the_same_device_or_fail, lazy),
        ON(models_on_one_device_step_one_at_a_time, lazy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
