// Times a model's steps without the server, and checks exactness at sizes too large for the unit tests.
#include "base/os/clock.h"
#include "rig.h"
#include "support/temporary.h"
#include "synthetic.h"

#include <math.h>

static const char usage[] =
    "usage: step_bench MODEL [SETTING=VALUE ...] [TASK ...]\n"
    "  MODEL     a path, or a shape to fill with random weights: 0.8B, 4B, 9B, 27B, 30B-A3B, 35B-A3B, 122B-A10B,\n"
    "            gemma-E2B, gemma-E4B, gemma-26B-A4B, gemma-31B, next-80B-A3B, Flash-Next, nemotron-9B,\n"
    "            nemotron-30B-A3B, or a small one of synthetic_shapes.c\n"
    "  SETTING   type (Q4_K, Q8_0, BF16, ..., mixed, published), device, kernels, threads, chunk\n"
    "            seconds (a timing's least), layers (of a shape), grids (narrow, wide)\n"
    "            skew (of a shape's routers, such as 0.3), head (of the drafter: whole, common)\n"
    "            draft (a path; with a shape also mtp or dflash2), save-draft (where to keep such a synthetic one)\n"
    "            cache (MiB; all experts stream through that much), kv (f16, q8, turbo4)\n"
    "            arithmetic (f16, int8, fp8), spill (percent of the matrices that stay in RAM), helper (percent; 0 to "
    "measure)\n"
    "  TASK      prefill:TOKENS[@DEPTH]  decode:STREAMS[@DEPTH]  rows:ROWS[@DEPTH] (of one sequence, all drawn)\n"
    "            round:ROWS[@DEPTH] (the drafter's steps, then the model's check)\n"
    "            stream:ROWS (steps of new tokens, with what the experts' cache missed and read)\n"
    "            exact:TOKENS (two chunk sizes, batched and alone, prefilled and decoded)\n";

enum { POSITIONS_MAX = 262144, TAIL = RIG_SAMPLES_MAX };

typedef struct {
    Rig rig;
    int chunk;
    double seconds;
    ProgramKind draft_program;
} Bench;

static void prefill(const Bench *bench, Sequence *sequence, int end) {
    while (sequence->position < end) {
        int rows = MIN(bench->chunk, end - sequence->position);
        rig_logits(&bench->rig, &(Piece){sequence, rows, sequence->position + rows == end}, 1, NULL);
    }
}

// A deep sequence without its prefill: every page is a copy of the first.
static Sequence sequence_at(const Bench *bench, uint64_t seed, int depth, int room) {
    Backend *backend = bench->rig.backend;
    Sequence sequence = rig_sequence(&bench->rig, seed, MAX(depth + room, PAGE_TOKENS));
    prefill(bench, &sequence, PAGE_TOKENS);
    Error error;
    for (int i = 1; i < sequence.page_count; i++)
        assert_ok(backend->table->slab_copy(backend, sequence.pages[i], sequence.pages[0], &error), error);
    for (int i = 1; i < sequence.ring_size; i++)
        assert_ok(backend->table->slab_copy(backend, sequence.window_ring[i], sequence.window_ring[0], &error), error);
    return sequence;
}

// Returns the best time of a round, in which each stream takes `rows` rows.
static double time_rounds(const Bench *bench, int streams, int rows, bool is_prefill, int depth) {
    Sequence sequences[RIG_WIDE_MAX];
    Piece pieces[RIG_WIDE_MAX];
    for (int i = 0; i < streams; i++) {
        sequences[i] =
            depth ? sequence_at(bench, (uint64_t)i, depth, rows) : rig_sequence(&bench->rig, (uint64_t)i, rows);
        pieces[i] = (Piece){&sequences[i], rows, rows};
    }
    double best = INFINITY, stop = clock_seconds() + bench->seconds;
    int warm_rounds = rows <= RIG_WIDE_MAX ? 2 : 0; // in which a GPU records the step
    for (int round = 0; round < warm_rounds + 2 || clock_seconds() < stop; round++) {
        if (round == warm_rounds) stop = clock_seconds() + bench->seconds;
        for (int i = 0; i < streams; i++) sequences[i].position = depth;
        double start = clock_seconds();
        if (is_prefill)
            prefill(bench, sequences, depth + rows);
        else
            rig_logits(&bench->rig, pieces, streams, NULL);
        best = fmin(best, clock_seconds() - start);
    }
    for (int i = 0; i < streams; i++) rig_sequence_free(&bench->rig, &sequences[i]);
    return best;
}

// The first half of the time only warms the cache.
static void time_streaming(const Bench *bench, const char *task, int rows) {
    const Backend *backend = bench->rig.backend;
    static uint64_t seed; // so that no task repeats another's tokens
    Sequence sequence = rig_sequence(&bench->rig, 0, rows);
    for (int half = 0; half < 2; half++) {
        ExpertTraffic before = backend->table->expert_traffic(backend);
        double start = clock_seconds(), seconds, steps = 0;
        do {
            sequence.seed = ++seed, sequence.position = 0, steps++;
            prefill(bench, &sequence, rows);
        } while ((seconds = clock_seconds() - start) < bench->seconds);
        ExpertTraffic after = backend->table->expert_traffic(backend);
        double missed = (double)(after.missed_bytes - before.missed_bytes);
        if (half)
            printf("%-20s %10.3f ms %10.1f tokens/s; missed %.0f%%, %.1f GB/s; read %.0f MiB a step\n", task,
                   seconds / steps * 1e3, steps * rows / seconds,
                   100 * missed / (double)(after.used_bytes - before.used_bytes), missed / seconds / 1e9,
                   (double)(after.read_bytes - before.read_bytes) / steps / MIB);
    }
    rig_sequence_free(&bench->rig, &sequence);
}

static void run_drafter(const Bench *bench, Sequence *sequence, int rows) {
    const Rig *rig = &bench->rig;
    static float features[RIG_SAMPLES_MAX][SELECTOR_RANK_MAX];
    const DrafterInfo *drafter = &model_info(rig->model)->drafter;
    for (int i = 0; drafter->kind == DRAFTER_MTP && i < rows - 1; i++)
        rig_draft_by(rig, bench->draft_program, &(Piece){sequence, 1, 1}, 1, i, &(Sample){.top_p = 1});
    if (drafter->kind != DRAFTER_DFLASH) return;
    Sample samples[RIG_SAMPLES_MAX];
    for (int i = 0; i < RIG_SAMPLES_MAX; i++)
        samples[i] = (Sample){.top_p = 1,
                              .wants_logprobs = true,
                              .top_count = drafter->candidates,
                              .features = drafter->feature_count ? features[i] : NULL};
    rig_draft_by(rig, bench->draft_program, &(Piece){sequence, rows, rows - 1}, 1, 0, samples);
}

// Half of each round's drafts are kept.
static void time_draft_rounds(const Bench *bench, const char *task, int rows, int depth) {
    int kept = (rows - 1) / 2;
    Sequence sequence = sequence_at(bench, 0, depth, rows);
    double drafting = INFINITY, whole = INFINITY, stop = clock_seconds() + bench->seconds;
    for (int round = 0; round < 3 || clock_seconds() < stop; round++) {
        sequence.position = MAX(depth, rows);
        double start = clock_seconds();
        run_drafter(bench, &sequence, rows);
        drafting = fmin(drafting, clock_seconds() - start);
        rig_verify(&bench->rig, &(Piece){&sequence, rows, rows}, &kept, 1, NULL);
        if (round) whole = fmin(whole, clock_seconds() - start);
    }
    printf("%-20s %10.3f ms, of which drafting %.3f\n", task, whole * 1e3, drafting * 1e3);
    rig_sequence_free(&bench->rig, &sequence);
}

// At doubling depths, one copy of a sequence prefills its last rows alone, and another decodes them in a batch.
static bool is_exact(const Bench *bench, int length) {
    const Rig *rig = &bench->rig;
    size_t vocabulary = (size_t)rig->vocabulary;
    float *expected = rig_floats(TAIL * vocabulary), *actual = rig_floats(vocabulary);
    Sequence whole = rig_sequence(rig, 1, length), ragged = rig_sequence(rig, 1, length);
    Sequence other = rig_sequence(rig, 2, length + 1);
    bool same = true;
    for (int end = MIN(200, length); same && whole.position<length; end = 3 * end> length ? length : 2 * end) {
        prefill(bench, &whole, end - MIN(bench->chunk, end - whole.position));
        rig_logits(rig, &(Piece){&whole, end - whole.position, TAIL}, 1, expected);
        while (ragged.position < end - TAIL) {
            int rows = MIN(bench->chunk * 5 / 8 + 1, end - TAIL - ragged.position);
            rig_logits(rig, (Piece[]){{&other, 1, 1}, {&ragged, rows, 0}}, 2, NULL);
        }
        for (size_t i = 0; i < TAIL; i++) {
            rig_logits(rig, (Piece[]){{&ragged, 1, 1}, {&other, 1, 0}}, 1 + (int)(i % 2), actual);
            same &= memcmp((void *)actual, (void *)(expected + i * vocabulary), vocabulary * sizeof *actual) == 0;
        }
    }
    printf("exact:%-14d %s at depth %d\n", length, same ? "same bits" : "DIFFERENT BITS", whole.position);
    rig_sequence_free(rig, &whole);
    rig_sequence_free(rig, &ragged);
    rig_sequence_free(rig, &other);
    free(expected);
    free(actual);
    return same;
}

static bool run_task(const Bench *bench, const char *task) {
    char *rest;
    int count = (int)strtol(strchr(task, ':') + 1, &rest, 10), depth = *rest ? (int)strtol(rest + 1, NULL, 10) : 0;
    Str name = {task, strcspn(task, ":")};
    bool is_prefill = str_is(name, "prefill"), is_decode = str_is(name, "decode");
    if (str_is(name, "exact") && count >= TAIL && count <= POSITIONS_MAX) return is_exact(bench, count);
    bool is_stream = str_is(name, "stream") && bench->rig.backend->table->expert_traffic;
    bool known = is_prefill || is_stream ||
                 ((is_decode || str_is(name, "rows")) && count <= MIN(RIG_WIDE_MAX, bench->chunk)) ||
                 (str_is(name, "round") && count <= RIG_SAMPLES_MAX);
    if (!known || count < 1 || depth < 0 || count > POSITIONS_MAX - depth) {
        fprintf(stderr, "cannot run %s\n%s", task, usage);
        return false;
    }
    if (is_stream) {
        time_streaming(bench, task, count);
        return true;
    }
    if (str_is(name, "round")) {
        time_draft_rounds(bench, task, count, depth);
        return true;
    }
    double seconds = time_rounds(bench, is_decode ? count : 1, is_decode ? 1 : count, is_prefill, depth);
    printf("%-20s %10.3f ms %10.1f tokens/s\n", task, seconds * 1e3, count / seconds);
    return true;
}

static const char *setting(char **arguments, const char *name, const char *fallback) {
    for (size_t size = strlen(name); *arguments; arguments++)
        if (strncmp(*arguments, name, size) == 0 && (*arguments)[size] == '=') return *arguments + size + 1;
    return fallback;
}

static int share_setting(char **arguments, const char *name) {
    return (int)strtol(setting(arguments, name, "0"), NULL, 10) * WHOLE_SHARE / 100;
}

// The DFlash2 drafter has the published 27B one's shape, at the model's widths.
static const char *write_drafter(const char *path, const SyntheticShape *model, const char *kind, WeightType type) {
    SyntheticDrafter dflash2 = {{"", "dflash", 5, model->hidden, model->ffn ? model->ffn : 3 * model->hidden,
                                 model->vocabulary, 32, 8, 128, 128, 0, 0, .tied_head = false},
                                8,
                                2048,
                                256,
                                5};
    if (strcmp(kind, "dflash2") == 0)
        synthetic_write_drafter(path, model, &dflash2, WEIGHT_BF16, true);
    else if (strcmp(kind, "mtp") == 0)
        synthetic_write_drafter(path, model, &(SyntheticDrafter){.stack = *model}, type, true);
    else
        return kind;
    return path;
}

static Rig open_model(char **arguments, Backend *backend, int chunk) {
    const char *model = arguments[1], *drafter = setting(arguments, "draft", NULL);
    WeightType type = 0;
    while (type < MIXED_TYPES && strcmp(weight_type_name(type), setting(arguments, "type", "Q4_K")) != 0) type++;
    if (strcmp(setting(arguments, "type", ""), "published") == 0) type = PUBLISHED_MIX;
    Temporary folder = temporary_create();
    char path[128], drafter_path[128];
    snprintf(path, sizeof path, "%s/model.gguf", folder.path);
    snprintf(drafter_path, sizeof drafter_path, "%s/drafter.gguf", folder.path);
    if (synthetic_shape(model)) {
        SyntheticShape cut = *synthetic_shape(model), *shape = &cut;
        if (setting(arguments, "layers", NULL)) cut.layers = (int)strtol(setting(arguments, "layers", ""), NULL, 10);
        cut.router_skew = strtof(setting(arguments, "skew", "0"), NULL);
        synthetic_write(path, shape, type, true);
        if (drafter) drafter = write_drafter(setting(arguments, "save-draft", drafter_path), shape, drafter, type);
    }
    double start = clock_seconds();
    const char *cache = setting(arguments, "cache", NULL);
    Placement streamed = {.streamed_layers = cache ? INT32_MAX : 0,
                          .spilled_share = share_setting(arguments, "spill"),
                          .expert_cache_bytes = cache ? strtoul(cache, NULL, 10) * MIB : 0};
    ModelLimits limits = {
        .max_rows = chunk, .max_spans = RIG_WIDE_MAX, .max_samples = RIG_WIDE_MAX, .max_positions = POSITIONS_MAX};
    Rig rig = rig_open_limited(file_exists(path) ? path : model, drafter, backend,
                               cache || streamed.spilled_share ? &streamed : NULL, limits);
    BackendMemory memory = backend->table->memory(backend);
    printf("%s on %s: loaded in %.2f s; stored %zu MiB, weights %zu MiB, scratch %zu MiB\n", model,
           backend->description, clock_seconds() - start, model_info(rig.model)->weight_bytes / MIB,
           memory.weights / MIB, memory.scratch / MIB);
    temporary_destroy(&folder);
    return rig;
}

int main(int argc, char **argv) {
    if (argc < 2 || argv[1][0] == '-') return fputs(usage, stderr), 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    KvType kv_type = KV_F16;
    while (strcmp(kv_type_name(kv_type), setting(argv, "kv", "f16")) != 0)
        if (kv_type++ == KV_TURBO4) return fputs(usage, stderr), 2;
    Backend *backend = rig_backend(
        (BackendOptions){.device = setting(argv, "device", "auto"),
                         .kernels = setting(argv, "kernels", NULL),
                         .threads = (int)strtol(setting(argv, "threads", "0"), NULL, 10),
                         .kv_type = kv_type,
                         .may_widen = strcmp(setting(argv, "grids", "narrow"), "wide") == 0,
                         .is_int8 = strcmp(setting(argv, "arithmetic", "f16"), "int8") == 0,
                         .is_fp8 = strcmp(setting(argv, "arithmetic", "f16"), "fp8") == 0,
                         .helper = {setting(argv, "helper", NULL), .fixed_share = share_setting(argv, "helper")}});
    int chunk = (int)strtol(setting(argv, "chunk", "0"), NULL, 10);
    Bench bench = {.chunk = chunk ? MAX(chunk, TAIL) : backend->preferred_rows,
                   .seconds = strtod(setting(argv, "seconds", "0.5"), NULL)};
    bench.rig = open_model(argv, backend, bench.chunk);
    bool is_common =
        model_info(bench.rig.model)->drafter.has_common_head && strcmp(setting(argv, "head", "whole"), "common") == 0;
    bench.draft_program = is_common ? PROGRAM_DRAFT_COMMON : PROGRAM_DRAFT;
    bool ok = true;
    for (int i = 2; i < argc; i++)
        if (!strchr(argv[i], '=') && strchr(argv[i], ':')) ok &= run_task(&bench, argv[i]);
    rig_close(&bench.rig);
    return !ok;
}
