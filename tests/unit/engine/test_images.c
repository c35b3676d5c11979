// A prompt with images gets the bits that it gets alone, and no image is drawn while the cache has what came of it.
#include "base/allowance.h"
#include "base/log.h"
#include "cache/policy/ladder.h"
#include "engine_rig.h"
#include "rig.h"
#include "support/temporary.h"
#include "synthetic.h"

#include <unistd.h>

enum {
    VOCABULARY = 24,
    PLACEHOLDER = VOCABULARY - 1,
    WIDTH = 32,
    PROMPT_MAX = 2000,
    IMAGES_MAX = 8,
    IMAGE_TOKENS = 80
};

typedef struct {
    SyntheticShape model;
    SyntheticTower tower;
    bool has_mtp;
} Kind;

// The window is shorter than an image. Gemma's rows see each other unless it has per-layer embeddings.
static const Kind qwen = {{"qwen", "qwen35", 4, WIDTH, 32, VOCABULARY, 1, 1, 64, 16, 1, 1, .tied_head = true},
                          {"qwen3vl_merger", 1, 64, 32, 1, 80, 2, WIDTH, false},
                          true};
static const Kind smolvlm = {{"smolvlm", "llama", 2, WIDTH, 32, VOCABULARY, 2, 1, 64, 64, .tied_head = true},
                             {"idefics3", 1, 64, 32, 1, 96, 2, WIDTH, false},
                             false};
static const Kind gemma = {
    {"gemma", "gemma4", 2, WIDTH, 32, VOCABULARY, 2, 1, 64, 64, .gemma = {2, 70, 2, 64, .shared_kv_layers = 0}},
    {"gemma4v", 1, 64, 32, 1, 224, 1, WIDTH, false},
    false};
static const Kind *const kinds[] = {&qwen, &smolvlm, &gemma};

static Temporary folder;

typedef struct {
    char text[128];
} Path;

static Path path_of(const Kind *kind, const char *part) {
    Path path;
    snprintf(path.text, sizeof path.text, "%s/%s-%s", folder.path, kind->model.name, part);
    return path;
}

typedef struct {
    ImageSource source;
    uint64_t seed;
    ImageSize size;
    bool is_broken, is_gone;
    atomic_bool is_stuck;
    atomic_int draws, holders;
} Picture;

static bool draw(ImageSource *source, const ImageLayout *layout, uint8_t *pixels, Error *error) {
    Picture *picture = (Picture *)source;
    assert_true(picture->holders > 0);
    picture->draws++;
    for (; picture->is_stuck; usleep(1000))
        if (!allowance_goes_on(error)) return false;
    for (size_t i = 0; i < image_pixel_bytes(layout); i++) pixels[i] = (uint8_t)mix64(picture->seed << 32 | i);
    if (picture->is_gone) return FAIL(error, STATUS_BUSY, "its request has ended");
    return !picture->is_broken || FAIL(error, STATUS_INVALID, "the image is cut short");
}

static void hold(ImageSource *source) {
    ((Picture *)source)->holders++;
}

static void release(ImageSource *source) {
    ((Picture *)source)->holders--;
}

static Picture picture_of(uint64_t seed, int width, int height) {
    return (Picture){{draw, hold, release}, seed, .size = {width, height}};
}

typedef struct {
    int32_t tokens[PROMPT_MAX];
    JobImage images[IMAGES_MAX];
    size_t token_count, image_count;
} Prompt;

static void add_text(Prompt *prompt, int count, uint64_t seed) {
    for (int i = 0; i < count; i++)
        prompt->tokens[prompt->token_count++] = (int32_t)(mix64(seed << 32 | (uint64_t)i) % PLACEHOLDER);
}

static void add_image(Prompt *prompt, const Engine *engine, Picture *picture) {
    Error error;
    ImageLayout layout;
    assert_ok(image_layout(&engine_info(engine)->vision, picture->size, &layout, &error), error);
    Key digest = key_of(&(Str){(const char *)&picture->seed, sizeof picture->seed}, 1);
    prompt->images[prompt->image_count++] =
        (JobImage){digest, picture->size, (int)prompt->token_count, &picture->source};
    for (int piece = 0; piece < layout.piece_count; piece++) {
        for (int i = 0; i < layout.piece_tokens; i++) prompt->tokens[prompt->token_count++] = PLACEHOLDER;
        add_text(prompt, 1 + piece % 2, 0);
    }
}

// At this temperature the noise decides, so that even a random drafter is right.
static Run run_of(const Prompt *prompt) {
    return (Run){.request = {.prompt = prompt->tokens,
                             .prompt_count = prompt->token_count,
                             .images = prompt->images,
                             .image_count = prompt->image_count,
                             .max_tokens = 12,
                             .wants_logprobs = true,
                             .sampling = {.temperature = 20, .top_p = 1, .repeat_penalty = 1}}};
}

static Run reply_to(Engine *engine, const Prompt *prompt) {
    Run run = run_of(prompt);
    run_alone(engine, &run);
    if (run.result.end == JOB_FAILED) fail_msg("%s", run.result.error.message);
    return run;
}

static void assert_same_reply(const Run *run, const Run *expected) {
    if (run->result.end == JOB_FAILED) fail_msg("%s", run->result.error.message);
    assert_int_equal(run->count, expected->count);
    assert_memory_equal(run->tokens, expected->tokens, (size_t)run->count * sizeof *run->tokens);
}

static Engine *start(const Kind *kind, EngineOptions options) {
    Path model = path_of(kind, "model"), mmproj = path_of(kind, "mmproj"), mtp = path_of(kind, "mtp");
    if (!file_exists(model.text)) {
        synthetic_write(model.text, &kind->model, WEIGHT_F16, false);
        synthetic_write_tower(mmproj.text, &kind->tower, WEIGHT_F16);
        if (kind->has_mtp)
            synthetic_write_drafter(mtp.text, &kind->model, &(SyntheticDrafter){.stack = kind->model}, WEIGHT_F16,
                                    false);
    }
    if (!options.draft.source) options.draft = (DraftOptions){kind->has_mtp ? mtp.text : "lookup", .width = 3};
    if (!options.vision.mmproj) options.vision.mmproj = mmproj.text;
    options.vision.image_tokens = IMAGE_TOKENS;
    options.context = PROMPT_MAX;
    return rig_engine(model.text, options);
}

static Engine *start_plain(const Kind *kind) {
    return start(kind, (EngineOptions){.draft.source = "none", .no_cache = true, .prefill_chunk = PROMPT_MAX});
}

static Store *open_store(const Kind *kind, const char *name) {
    Error error;
    Store *store = store_open(&(StoreOptions){.folder = path_of(kind, name).text, .cap_bytes = GIB}, &error);
    assert_ok(store, error);
    return store;
}

enum { CASES = 10, PICTURES = 4 };

// Each goes on from a part of an earlier one. They are long enough for rungs to fall within images.
static void make_prompts(Prompt *prompts, const Engine *engine, Picture *pictures, Random *random) {
    for (int i = 0; i < CASES; i++) {
        Prompt *prompt = &prompts[i];
        *prompt = i ? prompts[random_below(random, i)] : (Prompt){0};
        size_t kept = (size_t)random_below(random, MIN((int)prompt->image_count + 1, IMAGES_MAX - 2));
        if (kept < prompt->image_count) prompt->token_count = (size_t)prompt->images[kept].first_token;
        prompt->image_count = kept;
        for (int added = 0; added < 3 && prompt->token_count < PROMPT_MAX - 400; added++) {
            if (random_below(random, 3)) add_text(prompt, random_below(random, 240), random_bits(random));
            add_image(prompt, engine, &pictures[random_below(random, PICTURES)]);
        }
    }
}

TEST(chunks_batches_drafts_and_restarts_change_no_bit) {
    static Prompt prompts[CASES];
    static Run expected[CASES], runs[CASES];
    for (size_t k = 0; k < COUNT_OF(kinds); k++) {
        Picture pictures[PICTURES] = {picture_of(1, 640, 360), picture_of(2, 640, 360), picture_of(3, 90, 700),
                                      picture_of(4, 9, 9)};
        Engine *engine = start_plain(kinds[k]);
        make_prompts(prompts, engine, pictures, &(Random){k});
        for (int i = 0; i < CASES; i++) expected[i] = reply_to(engine, &prompts[i]);
        engine_stop(engine);

        Store *store = open_store(kinds[k], "exact");
        int cached = 0, kept_drafts = 0;
        for (int round = 0; round < 2; round++) {
            engine = start(kinds[k], (EngineOptions){.store = store, .prefill_chunk = round ? 200 : 37, .parallel = 4});
            int count = round ? CASES : CASES / 2;
            for (int i = 0; i < count; i++) {
                runs[i] = run_of(&prompts[i]);
                assert_true(run_submit(engine, &runs[i], &(Error){0}));
            }
            for (int i = 0; i < count; i++) {
                run_wait(&runs[i]);
                assert_same_reply(&runs[i], &expected[i]);
                cached += runs[i].result.cached_tokens;
                kept_drafts += runs[i].result.accepted_draft_tokens;
            }
            engine_stop(engine);
        }
        assert_true(cached > 0 && (kept_drafts > 0 || !kinds[k]->has_mtp));
        for (int i = 0; i < PICTURES; i++) assert_int_equal(pictures[i].holders, 0);
        store_close(store);
    }
}

TEST(an_image_is_drawn_once_and_a_miss_lies_at_the_one_that_changed) {
    for (size_t k = 0; k < COUNT_OF(kinds); k++) {
        Picture first = picture_of(1, 640, 360), second = picture_of(2, 300, 500), other = picture_of(3, 300, 500);
        Store *store = open_store(kinds[k], "once");
        Engine *engine = start(kinds[k], (EngineOptions){.store = store});
        static Prompt prompt, changed;
        prompt = (Prompt){0};
        add_text(&prompt, 30, 1);
        add_image(&prompt, engine, &first);
        changed = prompt;
        add_image(&prompt, engine, &second);
        add_image(&changed, engine, &other);
        Run turn = reply_to(engine, &prompt), miss = reply_to(engine, &changed);
        assert_memory_not_equal(miss.tokens, turn.tokens, sizeof *turn.tokens);
        assert_int_equal(miss.result.cache.reason, CACHE_PROMPT_CHANGED);
        assert_int_equal(miss.result.cache.departure, DEPARTS_IN_IMAGE);
        assert_int_equal(miss.result.cache.matched, changed.images[1].first_token);
        engine_stop(engine);

        engine = start(kinds[k], (EngineOptions){.store = store});
        for (int i = 0; i < turn.count; i++) prompt.tokens[prompt.token_count++] = turn.tokens[i].token;
        Run next = reply_to(engine, &prompt);
        assert_int_equal(next.result.cache.reason, CACHE_HIT);
        assert_int_equal(next.result.cached_tokens, prompt.token_count - 1);
        prompt.tokens[0] = (prompt.tokens[0] + 1) % PLACEHOLDER;
        Run edited = reply_to(engine, &prompt);
        assert_int_equal(edited.result.cached_tokens, 0);
        assert_true(first.draws == 1 && second.draws == 1 && other.draws == 1);

        Run guest = run_of(&prompt);
        guest.request.scope.bytes[0] = 1;
        run_alone(engine, &guest);
        assert_same_reply(&guest, &edited);
        assert_int_equal(first.draws, 2);
        assert_true(store_clear(store, "test", &(Error){0}));
        Run cleared = run_of(&prompt);
        cleared.request.epoch = store_notice_clears(store);
        run_alone(engine, &cleared);
        assert_int_equal(first.draws, 3);
        engine_stop(engine);
        store_close(store);
    }
}

TEST(a_rung_that_would_cut_an_image_whose_rows_see_each_other_stands_at_its_end) {
    Picture picture = picture_of(1, 640, 360);
    Engine *engine = start(&gemma, (EngineOptions){0});
    static Prompt prompt;
    add_text(&prompt, 480, 1);
    add_image(&prompt, engine, &picture);
    size_t shared = prompt.token_count;
    add_text(&prompt, 1000 - (int)shared, 2);
    reply_to(engine, &prompt);
    prompt.tokens[shared] = (prompt.tokens[shared] + 1) % PLACEHOLDER;
    assert_true(shared > LADDER_GAP_MIN);
    assert_int_equal(reply_to(engine, &prompt).result.cached_tokens, shared - 1);
    engine_stop(engine);
}

TEST(another_tower_shares_only_the_text_before_an_image) {
    Picture picture = picture_of(1, 640, 360);
    Store *store = open_store(&smolvlm, "towers");
    Path other = path_of(&smolvlm, "other-mmproj");
    synthetic_write_tower(other.text, &smolvlm.tower, WEIGHT_BF16);
    for (int round = 0; round < 2; round++) {
        Engine *engine = start(&smolvlm, (EngineOptions){.store = store, .vision.mmproj = round ? other.text : NULL});
        static Prompt prompt;
        prompt = (Prompt){0};
        add_text(&prompt, 2 * PAGE_TOKENS, 1);
        add_image(&prompt, engine, &picture);
        assert_int_equal(reply_to(engine, &prompt).result.cached_tokens, round * 2 * PAGE_TOKENS);
        engine_stop(engine);
    }
    assert_int_equal(picture.draws, 2);
    store_close(store);
}

TEST(an_image_that_is_slow_or_bad_holds_up_no_other_job) {
    Picture stuck = picture_of(1, 64, 64), broken = picture_of(2, 64, 64);
    stuck.is_stuck = broken.is_broken = true;
    Engine *engine = start(&qwen, (EngineOptions){0});
    static Prompt slow, bad, text;
    add_text(&text, 100, 1);
    slow = bad = text;
    add_image(&slow, engine, &stuck);
    add_image(&bad, engine, &broken);
    Run waiting = run_of(&slow), failing = run_of(&bad);
    assert_true(run_submit(engine, &waiting, &(Error){0}));
    while (!stuck.draws) usleep(1000);
    assert_int_equal(reply_to(engine, &text).count, 12);
    engine_cancel(engine, waiting.id);
    run_wait(&waiting);
    assert_int_equal(waiting.result.end, JOB_CANCELLED);

    stuck.is_stuck = false;
    assert_int_equal(reply_to(engine, &slow).count, 12);
    assert_int_equal(stuck.draws, 1); // the cancel wasted nothing
    run_alone(engine, &failing);
    assert_int_equal(failing.result.end, JOB_FAILED);
    assert_int_equal(failing.result.error.status, STATUS_INVALID);
    assert_string_equal(failing.result.error.message, "the image is cut short");
    engine_stop(engine);
    assert_true(stuck.holders == 0 && broken.holders == 0);
}

TEST(a_job_outlives_the_request_whose_image_it_shares) {
    Picture gone = picture_of(1, 64, 64), same = picture_of(1, 64, 64);
    gone.is_stuck = gone.is_gone = true;
    Engine *engine = start(&qwen, (EngineOptions){0});
    static Prompt first, second, text;
    add_text(&second, 1, 1);
    text = second;
    add_image(&first, engine, &gone);
    add_image(&second, engine, &same);
    Run ended = run_of(&first), sharing = run_of(&second);
    assert_true(run_submit(engine, &ended, &(Error){0}) && run_submit(engine, &sharing, &(Error){0}));
    reply_to(engine, &text); // by now both hold the one encoding
    engine_cancel(engine, ended.id);
    run_wait(&ended);
    gone.is_stuck = false;
    run_wait(&sharing);
    assert_int_equal(sharing.result.end, JOB_LENGTH);
    engine_stop(engine);
    assert_true(same.draws == 1 && same.holders == 0 && gone.holders == 0);
}

static void abandon_while_drawn(Engine *engine, Picture *picture) {
    static Prompt prompt;
    prompt = (Prompt){0};
    picture->is_stuck = true;
    add_image(&prompt, engine, picture);
    Run run = run_of(&prompt);
    assert_true(run_submit(engine, &run, &(Error){0}));
    while (!picture->draws) usleep(1000);
    engine_cancel(engine, run.id);
    run_wait(&run);
}

TEST(an_endless_drawing_that_nobody_wants_gives_way_to_the_next_image_and_to_a_stop) {
    Picture first = picture_of(1, 64, 64), next = picture_of(2, 64, 64), last = picture_of(3, 64, 64);
    Engine *engine = start(&qwen, (EngineOptions){0});
    static Prompt prompt;
    abandon_while_drawn(engine, &first);
    add_image(&prompt, engine, &next);
    assert_int_equal(reply_to(engine, &prompt).result.end, JOB_LENGTH);
    abandon_while_drawn(engine, &last);
    engine_stop(engine);
    assert_true(first.draws == 1 && first.holders == 0 && last.draws == 1 && last.holders == 0);
}

TEST(images_that_do_not_fit_the_prompt_or_the_model_are_refused) {
    Picture picture = picture_of(1, 640, 360);
    Engine *engine = start(&qwen, (EngineOptions){0}), *blind = start(&qwen, (EngineOptions){.vision.is_off = true});
    static Prompt prompt;
    add_image(&prompt, engine, &picture);
    Run run = run_of(&prompt);
    Error error;
    assert_false(run_submit(blind, &run, &error));
    assert_string_equal(error.message, "the model cannot see images");
    const MemoryPlan *with = &engine_info(engine)->plan, *without = &engine_info(blind)->plan;
    assert_true(with->sizes.parts->tower > 0 && without->sizes.parts->tower == 0 && without->slabs > with->slabs);
    run.request.prompt_count -= 2;
    assert_false(run_submit(engine, &run, &error));
    assert_string_equal(error.message, "the prompt lacks the tokens that stand for image 1");
    assert_int_equal(picture.holders, 0);
    engine_stop(engine);
    engine_stop(blind);
}

TEST(any_allocation_may_fail) {
    Picture picture = picture_of(1, 64, 64);
    Engine *engine = start_plain(&smolvlm);
    static Prompt prompt;
    picture.size.height = 8;
    add_image(&prompt, engine, &picture);
    Run expected = reply_to(engine, &prompt);
    engine_stop(engine);
    engine = start_plain(&smolvlm);
    for (int allowed = 1; allocations_until_failure == 0; allowed++) {
        Run run = run_of(&prompt);
        allocations_until_failure = allowed;
        if (!run_submit(engine, &run, &(Error){0})) continue;
        run_wait(&run);
        if (run.result.end != JOB_FAILED) assert_same_reply(&run, &expected);
    }
    allocations_until_failure = 0;
    engine_stop(engine);
    assert_int_equal(picture.holders, 0);
}

int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    log_set_level(LOG_ERROR);
    folder = temporary_create();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chunks_batches_drafts_and_restarts_change_no_bit),
        cmocka_unit_test(an_image_is_drawn_once_and_a_miss_lies_at_the_one_that_changed),
        cmocka_unit_test(a_rung_that_would_cut_an_image_whose_rows_see_each_other_stands_at_its_end),
        cmocka_unit_test(another_tower_shares_only_the_text_before_an_image),
        cmocka_unit_test(an_image_that_is_slow_or_bad_holds_up_no_other_job),
        cmocka_unit_test(a_job_outlives_the_request_whose_image_it_shares),
        cmocka_unit_test(an_endless_drawing_that_nobody_wants_gives_way_to_the_next_image_and_to_a_stop),
        cmocka_unit_test(images_that_do_not_fit_the_prompt_or_the_model_are_refused),
        cmocka_unit_test(any_allocation_may_fail),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    temporary_destroy(&folder);
    return failures;
}
