// Whatever else an engine is doing, or has done, a request gets the bits that it gets alone.
#include "base/log.h"
#include "engine/speculative/draft_policy.h"
#include "engine_rig.h"
#include "model/drafters/common_head.h"
#include "rig.h"
#include "support/temporary.h"
#include "synthetic.h"

#include <math.h>
#include <unistd.h>

// A small vocabulary makes drafts right often enough, even with random weights.
enum { VOCABULARY = 24, PROMPT_MAX = 900, REQUESTS = 14, TURNS = 2 };

static const SyntheticShape hybrid = {"hybrid", "qwen35", 4, 32, 32, VOCABULARY, 1, 1, 64, 16, 1, 1, .tied_head = true};
static const SyntheticShape dense = {"dense", "llama", 2, 32, 32, VOCABULARY, 2, 1, 64, 64, 0, 0, .tied_head = true};
static const SyntheticShape moe = {"moe", "qwen35moe", 4,  32, 0, VOCABULARY,        1,
                                   1,     64,          16, 1,  1, .tied_head = true, .experts = {8, 2, 32}};
// A window that is not whole pages, shared KV, per-layer embeddings and experts, all at once.
static const SyntheticShape gemma = {"gemma",
                                     "gemma4",
                                     4,
                                     32,
                                     32,
                                     VOCABULARY,
                                     2,
                                     1,
                                     64,
                                     64,
                                     .experts = {4, 2, 32},
                                     .gemma = {2, 70, 2, 64, 2, 32, .keys_are_values = true}};
static const SyntheticShape nemotron = {"nemotron",
                                        "nemotron_h_moe",
                                        4,
                                        32,
                                        32,
                                        VOCABULARY,
                                        1,
                                        1,
                                        64,
                                        .experts = {4, 2, 32},
                                        .nemotron = {"ME*-", 4, 32, 1, 128}};
static const SyntheticDrafter dflash2 = {
    {"", "dflash", 1, 32, 32, VOCABULARY, 2, 1, 64, 64, 0, 0, .tied_head = false}, 8, 100, 32, 2};

static const SyntheticDrafter dspark = {
    {"", "dflash", 1, 32, 32, VOCABULARY, 2, 1, 64, 64, .markov_rank = 32}, 7, 100, 0, 2};
static const SyntheticDrafter assistant = {.stack = {"", "gemma4-assistant", 2, 32, 32, VOCABULARY, 4, 1, 64, 64,
                                                     .tied_head = true,
                                                     .gemma = {2, 70, 2, 64, .shared_kv_layers = 2}}};

static Temporary folder;

typedef struct {
    char text[128];
} Path;

static Path path_of(const char *name) {
    Path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder.path, name);
    return path;
}

enum { SCORED_EVERY = 4, SCORES_MAX = PROMPT_MAX + TURNS * REPLY_MAX };

typedef struct {
    int32_t prompt[PROMPT_MAX + TURNS * REPLY_MAX];
    ScoredToken scores[SCORES_MAX];
    Run expected;
} Case;

static const int32_t stop_token = VOCABULARY - 1;
static const LogitBias bias = {3, 1.5F};

// A new prompt, or one that repeats, edits or continues an earlier one.
static void make_case(Case *test, const Case *earlier, Random *random) {
    int count = 0;
    if (earlier && earlier->expected.request.prompt_count < PROMPT_MAX) {
        count = (int)earlier->expected.request.prompt_count;
        memcpy(test->prompt, earlier->prompt, sizeof test->prompt);
        if (random_below(random, 2))
            for (int i = 0; i < earlier->expected.count; i++) test->prompt[count++] = earlier->expected.tokens[i].token;
        else if (random_below(random, 2))
            count = random_below(random, count);
    }
    for (int end = count + (count ? random_below(random, 40) : 1 + random_below(random, PROMPT_MAX)); count < end;
         count++)
        test->prompt[count] = random_below(random, VOCABULARY);
    JobRequest *request = &test->expected.request;
    *request = (JobRequest){
        .prompt = test->prompt, .prompt_count = (size_t)count, .wants_logprobs = true, .stop_tokens = &stop_token};
    request->max_tokens = 1 + random_below(random, 100);
    request->stop_token_count = random_below(random, 3) == 0;
    request->sampling =
        (Sampling){.top_p = 1, .repeat_penalty = 1, .repeat_window = 16, .seed = random_bits(random), .biases = &bias};
    // At the higher one the noise decides, so that even a random drafter is right.
    if (random_below(random, 2)) request->sampling.temperature = request->sampling.seed % 2 ? 0.7F : 20;
    if (random_below(random, 3) == 0) request->sampling.top_k = 5;
    if (random_below(random, 4) == 0) request->sampling.repeat_penalty = 1.2F;
    if (random_below(random, 4) == 0) request->sampling.frequency_penalty = 0.05F;
    request->sampling.bias_count = (size_t)random_below(random, 2);
    test->expected.is_masked = random_below(random, 4) == 0;
}

static Case *make_cases(const char *model, int count, Random *random) {
    Case *cases = calloc((size_t)count, sizeof *cases);
    if (!cases) abort();
    Engine *plain = rig_engine(model, (EngineOptions){.draft.source = "none", .no_cache = true});
    for (int i = 0; i < count; i++) {
        make_case(&cases[i], i && random_below(random, 4) ? &cases[random_below(random, i)] : NULL, random);
        if (i % SCORED_EVERY == SCORED_EVERY - 1) cases[i].expected.request.prompt_scores = cases[i].scores;
        run_alone(plain, &cases[i].expected);
    }
    engine_stop(plain);
    return cases;
}

static void assert_same_reply(const Run *run, const Run *expected) {
    if (run->result.end == JOB_FAILED) fail_msg("%s", run->result.error.message);
    if (run->result.end != JOB_CANCELLED) {
        assert_int_equal(run->result.end, expected->result.end);
        assert_int_equal(run->count, expected->count);
    }
    assert_memory_equal(run->tokens, expected->tokens, (size_t)run->count * sizeof *run->tokens);
}

static Store *open_store(const char *name) {
    Error error;
    Path path = path_of(name);
    Store *store = store_open(&(StoreOptions){.folder = path.text, .cap_bytes = GIB}, &error);
    assert_ok(store, error);
    return store;
}

// Leaves room for little more than so many states and pages, and the window pages of one request.
static void tighten_memory(const char *model, EngineOptions *options, size_t states, size_t pages) {
    Engine *engine = rig_engine(model, *options);
    MemoryPlan plan = engine_info(engine)->plan;
    options->prefill_chunk = engine_info(engine)->prefill_chunk; // less memory would get a mixture shorter chunks
    engine_stop(engine);
    size_t wanted = states * plan.sizes.state_bytes + pages * plan.sizes.page_bytes +
                    MIN(pages, (size_t)plan.sizes.window_pages) * plan.sizes.window_bytes;
    ModelSizes sizes = plan.sizes;
    size_t *limit = sizes.on_device ? &options->memory.device_bytes : &options->memory.host_bytes;
    *limit = sizes.on_device ? part_fixed_bytes(&sizes.parts[0]) : plan.process.runtime;
    options->memory.host_bytes = MAX(options->memory.host_bytes, sizes.on_device ? plan.process.limit : 0);
    Error error;
    do *limit += 8 * KIB;
    while (!plan_memory(&sizes, true, options->memory, 1, &plan, &error) || plan.slabs < wanted);
}

typedef struct {
    int accepted, from_disk, resumed, cancelled;
} Seen;

// Requests join as others end.
static void run_mixed(Engine *engine, const Case *cases, Random *random, Seen *seen) {
    static Run runs[REQUESTS];
    static ScoredToken scores[REQUESTS][SCORES_MAX];
    memset(scores, 0, sizeof scores);
    for (int i = 0, waited = 0; i < REQUESTS; i++) {
        runs[i] = (Run){.request = cases[i].expected.request, .is_masked = cases[i].expected.is_masked};
        if (runs[i].request.prompt_scores) runs[i].request.prompt_scores = scores[i];
        runs[i].request.repeats_prompt = i % 2; // it only makes the job wait for less
        runs[i].request.no_draft = random_below(random, 8) == 0;
        if (random_below(random, 6) == 0) runs[i].cancel_after = 1 + random_below(random, 20);
        Error error;
        assert_ok(run_submit(engine, &runs[i], &error), error);
        if (random_below(random, 10) == 0) engine_cancel(engine, runs[random_below(random, i + 1)].id);
        if (random_below(random, 4) == 0) run_wait(&runs[waited++]);
    }
    for (int i = 0; i < REQUESTS; i++) run_wait(&runs[i]);
    for (int i = 0; i < REQUESTS; i++) {
        assert_same_reply(&runs[i], &cases[i].expected);
        if (runs[i].count) assert_memory_equal(scores[i], cases[i].scores, sizeof scores[i]);
        seen->accepted += runs[i].result.accepted_draft_tokens;
        seen->from_disk += runs[i].result.cache.tier == TIER_DISK;
        seen->resumed += runs[i].result.cached_tokens;
        seen->cancelled += runs[i].result.end == JOB_CANCELLED;
    }
}

// Each start has another drafter, on the same disk cache. $HEARTH_TEST_SEEDS asks for more than one seed.
static void check_mixed_runs(const char *model, const char *const *drafters, int drafter_count) {
    const char *seeds = getenv("HEARTH_TEST_SEEDS");
    Seen seen = {0};
    for (long seed = 0; seed < (seeds ? strtol(seeds, NULL, 10) : 1); seed++) {
        Random random = {(uint64_t)seed};
        Case *cases = make_cases(model, REQUESTS, &random);
        Store *store = open_store("cache");
        for (int start = 0; start < drafter_count; start++) {
            EngineOptions options = {
                .draft.source = drafters[start], .store = store, .parallel = 2 + random_below(&random, 7)};
            bool adapts = start < drafter_count - 1 && random_below(&random, 3) == 0; // and may then draft nothing
            options.draft.width = adapts ? 0 : 1 + random_below(&random, TENTATIVE_ROWS_MAX);
            if (!adapts && strcmp(drafters[start], "lookup") == 0) options.draft.width *= 4; // mostly wide rounds
            options.prefill_chunk = 20 + random_below(&random, 200);
            options.backend.threads = 1 + random_below(&random, 2);
            if ((start + seed) % 2 == 0) tighten_memory(model, &options, 3, (PROMPT_MAX + 4 * REPLY_MAX) / PAGE_TOKENS);
            Engine *engine = rig_engine(model, options);
            run_mixed(engine, cases, &random, &seen);
            engine_stop(engine);
            assert_int_equal(live_slabs, 0);
        }
        store_close(store);
        free(cases);
    }
    print_message("%d drafts accepted, %d resumed from disk, %d cancelled\n", seen.accepted, seen.from_disk,
                  seen.cancelled);
    assert_true(seen.accepted > 20 && seen.from_disk > 0 && seen.resumed > 0 && seen.cancelled > 0);
}

TEST(mixed_runs_of_a_hybrid_keep_their_bits) {
    Path model = path_of("hybrid.gguf"), dflash = path_of("dflash2.gguf");
    check_mixed_runs(model.text, (const char *[]){"auto", dflash.text, "lookup", "mtp"}, 4);
}

TEST(mixed_runs_without_state_keep_their_bits) {
    Path model = path_of("dense.gguf"), dflash = path_of("dflash2-dense.gguf");
    check_mixed_runs(model.text, (const char *[]){"auto", dflash.text}, 2);
}

TEST(mixed_runs_with_experts_keep_their_bits) {
    Path model = path_of("moe.gguf"), dflash = path_of("dflash2.gguf");
    check_mixed_runs(model.text, (const char *[]){"auto", dflash.text, "lookup", "mtp"}, 4);
}

TEST(mixed_runs_with_windows_keep_their_bits) {
    Path model = path_of("gemma.gguf"), dflash = path_of("dflash2.gguf"), own = path_of("assistant.gguf");
    check_mixed_runs(model.text, (const char *[]){"auto", dflash.text, own.text, "lookup"}, 4);
}

TEST(mixed_runs_with_mamba_keep_their_bits) {
    Path model = path_of("nemotron.gguf"), dflash = path_of("dspark.gguf");
    check_mixed_runs(model.text, (const char *[]){"auto", dflash.text}, 2);
}

static Run long_run(int32_t *prompt, int count, uint64_t seed, int max_tokens) {
    Random random = {seed};
    for (int i = 0; i < count; i++) prompt[i] = random_below(&random, VOCABULARY);
    return (Run){
        .request = {.prompt = prompt,
                    .prompt_count = (size_t)count,
                    .max_tokens = max_tokens,
                    .wants_logprobs = true,
                    .sampling = {.temperature = 0.3F, .top_p = 1, .repeat_penalty = 1.1F, .repeat_window = 4}}};
}

static int widest_step, last_width, narrowings;

static void watch_width(const Step *step) {
    if (program_drafts(step->program)) return;
    widest_step = MAX(widest_step, step->span_count);
    narrowings += step->span_count < last_width && step->spans[0].first_position < REPLY_MAX - 16;
    last_width = step->span_count;
}

// Short prompts all get in, and then outgrow the memory together.
static void check_suspension(const char *model_name) {
    enum { COUNT = 8, PROMPT = 8 };
    static Run expected[COUNT], runs[COUNT];
    int32_t prompts[COUNT][PROMPT];
    Path model = path_of(model_name);
    widest_step = last_width = narrowings = 0;
    Engine *engine = rig_engine(model.text, (EngineOptions){.draft.source = "none", .no_cache = true});
    for (int i = 0; i < COUNT; i++) {
        runs[i] = long_run(prompts[i], PROMPT, (uint64_t)i, REPLY_MAX - PROMPT);
        expected[i] = long_run(prompts[i], PROMPT, (uint64_t)i, REPLY_MAX - PROMPT);
        run_alone(engine, &expected[i]);
    }
    engine_stop(engine);

    EngineOptions options = {.draft.source = "none", .store = open_store("suspended")};
    tighten_memory(model.text, &options, 4, 5);
    on_step = watch_width;
    engine = rig_engine(model.text, options);
    Error error;
    for (int i = 0; i < COUNT; i++) assert_ok(run_submit(engine, &runs[i], &error), error);
    for (int i = 0; i < COUNT; i++) run_wait(&runs[i]);
    engine_stop(engine);
    on_step = NULL;
    store_close(options.store);
    for (int i = 0; i < COUNT; i++) assert_same_reply(&runs[i], &expected[i]);
    assert_true(widest_step > 1 && narrowings > 0); // some left the batch long before any could end
}

TEST(suspended_requests_go_on_with_their_bits) {
    check_suspension("hybrid.gguf");
    check_suspension("moe.gguf");
    check_suspension("gemma.gguf");
}

static Run interruption;
static atomic_int head_steps;

static void interrupt_scoring(const Step *step) {
    Error error;
    if (step->is_head_only && head_steps++ == 0 && !run_submit(interruption.engine, &interruption, &error)) abort();
}

// A background job gives way at once, as a suspended one does. The cache has all of its prompt from the first run.
TEST(a_prompt_that_is_interrupted_has_all_its_scores) {
    enum { PROMPT = 300 };
    static ScoredToken expected[PROMPT], found[PROMPT];
    int32_t prompt[PROMPT], other[8];
    Engine *engine = rig_engine(path_of("hybrid.gguf").text, (EngineOptions){.prefill_chunk = 100});
    Run run = long_run(prompt, PROMPT, 1, 0);
    run.request.prompt_scores = expected;
    run_alone(engine, &run);
    interruption = long_run(other, COUNT_OF(other), 2, 1);
    interruption.engine = engine;
    run.request.prompt_scores = found;
    run.request.is_background = true;
    on_step = interrupt_scoring;
    run_alone(engine, &run);
    assert_true(interruption.has_ended);
    engine_stop(engine);
    on_step = NULL;
    assert_int_equal(run.result.end, JOB_LENGTH);
    assert_int_equal(found[PROMPT - 2].token, prompt[PROMPT - 1]);
    assert_memory_equal(found, expected, sizeof found);
}

static atomic_bool are_all_submitted;

static void hold_until_submitted(const Step *step) {
    while (!are_all_submitted) usleep(1000);
    watch_width(step);
}

TEST(streams_run_together_at_a_chunk_of_one) {
    enum { COUNT = 3, PROMPT = 2 };
    static Run runs[COUNT], alone;
    int32_t prompts[COUNT][PROMPT];
    Path model = path_of("hybrid.gguf");
    widest_step = 0;
    on_step = hold_until_submitted;
    Engine *engine = rig_engine(model.text, (EngineOptions){.draft.source = "none", .prefill_chunk = 1});
    for (int i = 0; i < COUNT; i++) runs[i] = long_run(prompts[i], PROMPT, (uint64_t)i, REPLY_MAX);
    Error error;
    for (int i = 0; i < COUNT; i++) assert_ok(run_submit(engine, &runs[i], &error), error);
    are_all_submitted = true;
    for (int i = 0; i < COUNT; i++) run_wait(&runs[i]);
    for (int i = 0; i < COUNT; i++) {
        alone = (Run){.request = runs[i].request};
        run_alone(engine, &alone);
        assert_same_reply(&runs[i], &alone);
    }
    engine_stop(engine);
    on_step = NULL;
    assert_true(widest_step > 1);
}

TEST(a_resumed_request_accepts_as_many_drafts_as_a_cold_one) {
    Path model = path_of("hybrid.gguf"), dflash = path_of("dflash2.gguf");
    const char *const drafters[] = {"mtp", dflash.text};
    for (size_t i = 0; i < COUNT_OF(drafters); i++) {
        int32_t prompt[300];
        Run cold = long_run(prompt, COUNT_OF(prompt), 7 + i, 100),
            resumed = long_run(prompt, COUNT_OF(prompt), 7 + i, 100);
        cold.request.sampling.temperature = resumed.request.sampling.temperature = 3;
        EngineOptions options = {.draft = {drafters[i], 4, false}, .store = open_store("accepts")};
        Engine *engine = rig_engine(model.text, options);
        run_alone(engine, &cold);
        assert_true(cold.result.cached_tokens == 0 && cold.result.accepted_draft_tokens > 5);
        for (int from_disk = 0; from_disk < 2; from_disk++) {
            run_alone(engine, &resumed);
            assert_same_reply(&resumed, &cold);
            assert_int_equal(resumed.result.cached_tokens, COUNT_OF(prompt) - 1);
            assert_int_equal(resumed.result.cache.tier == TIER_DISK, from_disk);
            assert_int_equal(resumed.result.draft_tokens, cold.result.draft_tokens);
            assert_int_equal(resumed.result.accepted_draft_tokens, cold.result.accepted_draft_tokens);
            engine_stop(engine);
            engine = from_disk ? NULL : rig_engine(model.text, options);
        }
        store_close(options.store);
    }
}

TEST(a_reply_that_ends_on_drafts_is_cached_whole) {
    Path model = path_of("hybrid.gguf");
    Engine *engine = rig_engine(model.text, (EngineOptions){.draft = {"mtp", 7, false}});
    for (int length = 10; length < 20; length++) {
        int32_t prompt[100];
        Run run = long_run(prompt, 50, (uint64_t)length, length);
        run.request.sampling.temperature = 20; // the noise decides, so drafts are right
        run_alone(engine, &run);
        for (int i = 0; i < length; i++) prompt[run.request.prompt_count++] = run.tokens[i].token;
        run_alone(engine, &run);
        assert_int_equal(run.result.cached_tokens, 50 + length - 1);
    }
    engine_stop(engine);
}

static atomic_int wide_spans, redone_spans;

static void count_wide_spans(const Step *step) {
    const Span *span = step->spans;
    wide_spans += span->sample_count > TENTATIVE_ROWS_MAX + 1;
    redone_spans += span->journal && span->row_count > MAX(span->sample_count, 1);
}

// The noise decides each token, so a longer reply with the same seed begins as an earlier one did, and copies it. The
// copy fails where a token is forbidden, and the listener ends it in the middle of a round.
static void check_copies(const char *model, bool has_state) {
    Engine *plain = rig_engine(model, (EngineOptions){.draft.source = "none", .no_cache = true});
    Engine *engine = rig_engine(model, (EngineOptions){.draft = {"lookup", COPY_DRAFTS_MAX, false}});
    on_step = count_wide_spans;
    wide_spans = redone_spans = 0;
    for (int32_t variant = 0; variant < 8; variant++) {
        int32_t prompt[50 + REPLY_MAX];
        Run run = long_run(prompt, 50, 1, REPLY_MAX - 8 + variant);
        const LogitBias forbidden = {variant, -INFINITY};
        run.request.sampling.temperature = 1000;
        run.request.sampling.biases = &forbidden;
        run.request.sampling.bias_count = variant > 1;
        run.stop_after = variant % 3 == 2 ? 20 * variant : 0;
        Run expected = run;
        run_alone(plain, &expected);
        run_alone(engine, &run);
        assert_same_reply(&run, &expected);
        if (variant == 1) assert_true(run.result.accepted_draft_tokens > 100 && wide_spans > 0);

        // The next turn finds all of the reply in the cache, with the right state.
        for (int i = 0; i < run.count; i++) prompt[run.request.prompt_count++] = run.tokens[i].token;
        run.request.max_tokens = 2;
        expected = run;
        run_alone(plain, &expected);
        run_alone(engine, &run);
        assert_same_reply(&run, &expected);
        assert_int_equal(run.result.cached_tokens, run.request.prompt_count - 1);
    }
    assert_int_equal(redone_spans > 0, has_state);
    on_step = NULL;
    engine_stop(plain);
    engine_stop(engine);
    assert_int_equal(live_slabs, 0);
}

TEST(wide_rounds_copy_an_earlier_reply_and_keep_its_bits) {
    check_copies(path_of("hybrid.gguf").text, true);
    check_copies(path_of("gemma.gguf").text, false);
}

enum { WIDE = 200000 }; // a vocabulary that has a short head
static atomic_int steps_by_program[PROGRAM_COUNT];

static void count_programs(const Step *step) {
    steps_by_program[step->program]++;
}

// Biases leave the noise a choice of two tokens, which the drafter then makes as the model does, if it has their rows.
// A common token at the vocabulary's end has another row's noise, so it comes alone.
TEST(mtp_drafts_common_tokens_with_a_short_head_and_others_with_the_whole) {
    enum { LENGTH = 24 };
    SyntheticShape wide = hybrid;
    wide.vocabulary = WIDE;
    synthetic_write(path_of("wide.gguf").text, &wide, WEIGHT_Q8_0, true);
    Path mtp = path_of("wide-mtp.gguf");
    synthetic_write_drafter(mtp.text, &wide, &(SyntheticDrafter){.stack = wide}, WEIGHT_Q8_0, false);
    Engine *engine = rig_engine(path_of("wide.gguf").text, (EngineOptions){0});
    size_t spillable = engine_info(engine)->model.spillable_bytes;
    engine_stop(engine);
    engine = rig_engine(path_of("wide.gguf").text, (EngineOptions){.draft = {mtp.text, 3, false}});
    assert_int_equal(engine_info(engine)->model.spillable_bytes, spillable); // the short head never stays in RAM
    static const LogitBias choices[][2] = {
        {{5, 1e5F}, {90000, 1e5F}}, {{150000, 0}, {WIDE - 3, 1e5F}}, {{150000, 1e5F}, {150001, 1e5F}}};
    on_step = count_programs;
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        int32_t prompt[4];
        Run run = long_run(prompt, COUNT_OF(prompt), 1, LENGTH);
        run.request.sampling =
            (Sampling){.temperature = 1000, .top_p = 1, .repeat_penalty = 1, .biases = choices[i], .bias_count = 2};
        steps_by_program[PROGRAM_DRAFT] = 0;
        run_alone(engine, &run);
        assert_true(run.result.accepted_draft_tokens >= LENGTH / 2 && steps_by_program[PROGRAM_DRAFT_COMMON] > 0);
        assert_int_equal(steps_by_program[PROGRAM_DRAFT] > 0, i == 2);
    }
    on_step = NULL;
    engine_stop(engine);
}

static atomic_int last_drafts, uncommon_drafts;

static void count_drafts_by_kind(const Step *step) {
    for (int row = 1; step->program == PROGRAM_MAIN && row < step->sample_count; row++) {
        int32_t token = step->spans->tokens[row];
        last_drafts += token >= WIDE - COMMON_LAST_TOKENS;
        uncommon_drafts += common_head_row(WIDE, token) < 0;
    }
}

// The vocabulary's last tokens have other rows in the short head. A bias has the drafter take one wherever it can.
TEST(dflash_drafts_from_the_short_head_and_heeds_biases) {
    SyntheticShape wide = hybrid;
    SyntheticDrafter drafter = dspark;
    wide.vocabulary = drafter.stack.vocabulary = WIDE;
    Path model = path_of("wide-model.gguf"), dflash = path_of("wide-dspark.gguf");
    synthetic_write(model.text, &wide, WEIGHT_Q8_0, true);
    synthetic_write_drafter(dflash.text, &wide, &drafter, WEIGHT_Q8_0, true);
    Engine *engine = rig_engine(model.text, (EngineOptions){.draft = {dflash.text, 6, false}});
    LogitBias biases[COMMON_LAST_TOKENS];
    for (int i = 0; i < COMMON_LAST_TOKENS; i++) biases[i] = (LogitBias){WIDE - 1 - i, 1e5F};
    int32_t prompt[4];
    Run run = long_run(prompt, COUNT_OF(prompt), 1, 12);
    run.request.sampling =
        (Sampling){.top_p = 1, .repeat_penalty = 1, .biases = biases, .bias_count = COUNT_OF(biases)};
    on_step = count_drafts_by_kind;
    run_alone(engine, &run);
    on_step = NULL;
    assert_int_equal(uncommon_drafts, 0);
    assert_true(4 * last_drafts > run.result.draft_tokens);
    engine_stop(engine);
}

static atomic_bool is_checking_drafts;

static void linger_on_drafts(const Step *step) {
    if (program_drafts(step->program) || step->spans[0].tentative_count == 0) return;
    is_checking_drafts = true;
    usleep(50000);
}

TEST(a_stop_during_the_last_round_still_ends_the_request) {
    Path model = path_of("hybrid.gguf");
    on_step = linger_on_drafts;
    Engine *engine = rig_engine(model.text, (EngineOptions){.draft = {"mtp", 7, false}});
    int32_t prompt[20];
    Run run = long_run(prompt, COUNT_OF(prompt), 1, 4);
    run.request.sampling.temperature = 1000; // the noise decides, so one round drafts the whole reply
    Error error;
    assert_ok(run_submit(engine, &run, &error), error);
    while (!is_checking_drafts) usleep(1000);
    engine_stop(engine);
    on_step = NULL;
    assert_true(run.has_ended);
    assert_int_equal(run.result.accepted_draft_tokens, 2);
    assert_int_equal(live_slabs, 0);
}

// Fails each call in turn while one request loads a prefix from disk, extends it and drafts; then runs it again.
static void fail_each(atomic_int *countdown, const char *store_name) {
    Path model = path_of("hybrid.gguf");
    int32_t prompt[150];
    Run expected = long_run(prompt, COUNT_OF(prompt), 1, 6), run = long_run(prompt, COUNT_OF(prompt), 1, 6),
        first = long_run(prompt, 70, 1, 1);
    EngineOptions options = {.draft = {"auto", 2, false}, .prefill_chunk = 64, .context = 256};
    Engine *engine = rig_engine(model.text, options);
    run_alone(engine, &expected);
    engine_stop(engine);

    int failed = 0;
    for (int nth = 1, left = 0; left == 0; nth++) {
        Error error;
        options.store = open_store(store_name);
        assert_ok(store_clear(options.store, NULL, &error), error);
        engine = rig_engine(model.text, options);
        run_alone(engine, &first);
        engine_stop(engine);

        engine = rig_engine(model.text, options);
        *countdown = nth;
        bool was_taken = run_submit(engine, &run, &error);
        if (was_taken) run_wait(&run);
        left = atomic_exchange(countdown, 0);
        if (was_taken && run.result.end != JOB_FAILED)
            assert_same_reply(&run, &expected);
        else
            failed++;
        bool was_tainted = countdown == &steps_until_not_finite && left == 0;
        run_alone(engine, &run);
        assert_same_reply(&run, &expected);
        if (was_tainted) assert_int_equal(run.result.cached_tokens, 0);
        engine_stop(engine);
        store_close(options.store);
        assert_int_equal(live_slabs, 0);
    }
    assert_true(failed > 0);
}

TEST(a_failed_allocation_ends_only_its_request) {
    fail_each(&allocations_until_failure, "allocations");
}

TEST(a_failed_step_ends_only_its_request) {
    fail_each(&steps_until_failure, "steps");
}

TEST(a_non_finite_logit_is_never_cached) {
    fail_each(&steps_until_not_finite, "not-finite");
}

static void write_model(const char *name, const SyntheticShape *shape) {
    Path path = path_of(name);
    synthetic_write(path.text, shape, WEIGHT_Q8_0, false);
}

static void write_drafter(const char *name, const SyntheticShape *model, const SyntheticDrafter *drafter,
                          WeightType type) {
    Path path = path_of(name);
    synthetic_write_drafter(path.text, model, drafter, type, false);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mixed_runs_of_a_hybrid_keep_their_bits),
        cmocka_unit_test(mixed_runs_without_state_keep_their_bits),
        cmocka_unit_test(mixed_runs_with_experts_keep_their_bits),
        cmocka_unit_test(mixed_runs_with_windows_keep_their_bits),
        cmocka_unit_test(mixed_runs_with_mamba_keep_their_bits),
        cmocka_unit_test(suspended_requests_go_on_with_their_bits),
        cmocka_unit_test(a_prompt_that_is_interrupted_has_all_its_scores),
        cmocka_unit_test(streams_run_together_at_a_chunk_of_one),
        cmocka_unit_test(a_resumed_request_accepts_as_many_drafts_as_a_cold_one),
        cmocka_unit_test(a_reply_that_ends_on_drafts_is_cached_whole),
        cmocka_unit_test(mtp_drafts_common_tokens_with_a_short_head_and_others_with_the_whole),
        cmocka_unit_test(dflash_drafts_from_the_short_head_and_heeds_biases),
        cmocka_unit_test(wide_rounds_copy_an_earlier_reply_and_keep_its_bits),
        cmocka_unit_test(a_stop_during_the_last_round_still_ends_the_request),
        cmocka_unit_test(a_failed_allocation_ends_only_its_request),
        cmocka_unit_test(a_failed_step_ends_only_its_request),
        cmocka_unit_test(a_non_finite_logit_is_never_cached),
    };
    log_set_level(LOG_ERROR);
    folder = temporary_create();
    write_model("hybrid.gguf", &hybrid);
    write_drafter("mtp-hybrid.gguf", &hybrid, &(SyntheticDrafter){.stack = hybrid}, WEIGHT_Q8_0);
    write_drafter("dflash2.gguf", &hybrid, &dflash2, WEIGHT_F16); // fits every model of four layers here
    write_model("dense.gguf", &dense);
    write_drafter("dflash2-dense.gguf", &dense, &dflash2, WEIGHT_F16);
    write_model("moe.gguf", &moe);
    write_drafter("mtp-moe.gguf", &moe, &(SyntheticDrafter){.stack = moe}, WEIGHT_Q8_0);
    write_model("gemma.gguf", &gemma);
    write_drafter("assistant.gguf", &gemma, &assistant, WEIGHT_F16);
    write_model("nemotron.gguf", &nemotron);
    write_drafter("dspark.gguf", &nemotron, &dspark, WEIGHT_F16);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    temporary_destroy(&folder);
    return failures;
}
