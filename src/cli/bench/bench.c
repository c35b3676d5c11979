#include "base/json/writer.h"
#include "cli/bench/trial.h"
#include "cli/options/serve_flags.h"
#include "cli/verbs/remote.h"
#include "cli/verbs/verb.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONG_DEPTH = 12 * 1024, LONG_DEPTH_MIN = 256 };

typedef struct {
    CountList depths;
    BenchShape shape; // but for its depth
    int repeats;
    float temperature;
    const char *model, *api_key;
    bool no_draft, as_json;
} BenchFlags;

#define FIELD(name) offsetof(BenchFlags, name)

static const Flag bench_flags[] = {
    {"depth", "N,...", FLAG_COUNT_LIST, FIELD(depths), 0, 1 << 24,
     "tokens that come before those timed (default: 0 and 12k, halved until it fits the context)"},
    {"prompt", "N", FLAG_COUNT, FIELD(shape.prompt_tokens), 1, 1 << 24, "prompt tokens to time (default: 512)"},
    {"reply", "N", FLAG_COUNT, FIELD(shape.reply_tokens), 1, 1 << 20, "reply tokens to time (default: 128)"},
    {"streams", "N", FLAG_COUNT, FIELD(shape.streams), 1, 256,
     "requests at once, each with a prompt of its own; rates are their sum (default: 1)"},
    {"repeats", "N", FLAG_COUNT, FIELD(repeats), 1, 1000, "trials, of which the best counts (default: 3)"},
    {"temperature", "X", FLAG_NUMBER, FIELD(temperature), 0, 100, "of the requests (default: 0)"},
    {"no-draft", NULL, FLAG_SWITCH, FIELD(no_draft), .help = "ask Hearth to decode without drafts"},
    {"model", "NAME", FLAG_TEXT, FIELD(model), .help = "the model to ask for (default: the first that is listed)"},
    {"api-key", "KEY", FLAG_TEXT, FIELD(api_key), .help = "sent to every URL as a bearer token"},
    {"json", NULL, FLAG_SWITCH, FIELD(as_json), .help = "print a JSON object a line instead of a table"},
};

typedef struct {
    BenchTarget target;
    BenchTrial best; // at the current depth
} Contender;

static void print_rate(const char *mark, double rate) {
    char text[32] = "-";
    if (!isnan(rate)) snprintf(text, sizeof text, "%s%.1f", mark, rate);
    printf(" %10s", text);
}

static void print_row(const Contender *contender, const BenchShape *shape) {
    const BenchTrial *best = &contender->best;
    printf("%7d", shape->depth);
    print_rate("", bench_rate(best->fill));
    print_rate(best->recomputed ? "~" : "", bench_prefill_rate(best));
    print_rate("", bench_rate(best->decode));
    printf("  %s\n", contender->target.server.url);
}

static void put_phase(JsonWriter *writer, const char *key, BenchPhase phase, double rate) {
    json_begin_object(writer, key);
    json_put_number(writer, "tokens_per_second", rate);
    json_put_number(writer, "tokens", phase.tokens);
    json_put_number(writer, "seconds", phase.seconds);
    json_end_object(writer);
}

static void print_json(const Contender *contender, const BenchShape *shape) {
    const BenchTrial *best = &contender->best;
    Buffer line = {0};
    JsonWriter writer = {.out = &line};
    json_begin_object(&writer, NULL);
    json_put_text(&writer, "url", contender->target.server.url);
    json_put_text(&writer, "model", contender->target.server.model);
    json_put_integer(&writer, "depth", shape->depth);
    json_put_integer(&writer, "streams", shape->streams);
    put_phase(&writer, "fill", best->fill, bench_rate(best->fill));
    put_phase(&writer, "prefill", best->prefill, bench_prefill_rate(best));
    put_phase(&writer, "decode", best->decode, bench_rate(best->decode));
    json_put_bool(&writer, "recomputed", best->recomputed);
    json_end_object(&writer);
    puts(buffer_str(&line).data);
    buffer_free(&line);
}

// The servers alternate, so that a machine whose speed drifts treats them alike.
static bool compete(Contender *contenders, size_t count, const BenchShape *shape, int repeats, Error *error) {
    for (size_t i = 0; i < count; i++) contenders[i].best = (BenchTrial){0};
    for (int repeat = 0; repeat < repeats; repeat++) {
        for (Contender *contender = contenders; contender < contenders + count; contender++) {
            BenchTrial trial;
            if (!bench_trial(&contender->target, shape, &trial, error)) return false;
            bench_keep_best(&contender->best, &trial);
        }
    }
    return true;
}

static bool run_depths(Contender *contenders, size_t count, const BenchFlags *flags, Error *error) {
    static const CountList default_depths = {{0, LONG_DEPTH}, 2};
    const CountList *depths = flags->depths.count ? &flags->depths : &default_depths;
    if (!flags->as_json) printf("%7s %10s %10s %10s  (tokens a second)\n", "depth", "fill", "prefill", "decode");
    for (size_t d = 0; d < depths->count; d++) {
        fflush(stdout);
        BenchShape shape = flags->shape;
        shape.depth = depths->items[d];
        while (!compete(contenders, count, &shape, flags->repeats, error)) {
            shape.depth /= 2;
            if (flags->depths.count || error->status != STATUS_TOO_LARGE || shape.depth < LONG_DEPTH_MIN) return false;
        }
        for (size_t i = 0; i < count; i++) (flags->as_json ? print_json : print_row)(&contenders[i], &shape);
    }
    return true;
}

static bool run_bench(const TextList *urls, const BenchFlags *flags, const char *settings_path, Arena *arena,
                      Error *error) {
    Contender contenders[FLAG_LIST_MAX];
    for (size_t i = 0; i < urls->count; i++) {
        BenchTarget *target = &contenders[i].target;
        const char *url = urls->items[i], *api_key = flags->api_key;
        if (!remote_read_settings(arena, settings_path, &url, &api_key, error)) return false;
        *target = (BenchTarget){
            .server = {.api_key = api_key, .temperature = flags->temperature, .no_draft = flags->no_draft}};
        if (!bench_server_init(&target->server, url, flags->model, error) || !bench_calibrate(target, error))
            return false;
    }
    return run_depths(contenders, urls->count, flags, error);
}

int bench_main(int argc, char **argv) {
    BenchFlags flags = {.shape = {.prompt_tokens = 512, .reply_tokens = 128, .streams = 1}, .repeats = 3};
    const char *settings_path = NULL;
    const FlagGroup groups[] = {FLAG_GROUP("Flags", bench_flags, &flags), serve_flags_file_group(&settings_path)};
    Command command = {
        "bench", "[URL...]",
        "Times running OpenAI-style servers (default: " REMOTE_DEFAULT_URL
        ") through /v1/completions, by this program's "
        "clock. Several servers take turns, and each one's best trial counts.\n\n"
        "A trial sends a fresh prompt of DEPTH tokens (fill), then the same with more tokens (prefill), and streams "
        "the reply (decode). A ~ marks a prefill found by subtracting the fill, which is noisier.",
        groups, COUNT_OF(groups)};
    VerbArguments arguments;
    int status;
    if (!verb_parse(&command, argc, argv, &arguments, &status)) return status;
    TextList *urls = &arguments.operands;
    if (urls->count == 0) *urls = (TextList){.count = 1};
    Arena arena = {0};
    Error error;
    bool ok = run_bench(urls, &flags, settings_path, &arena, &error);
    arena_free(&arena);
    return ok ? 0 : verb_fail(&error);
}
