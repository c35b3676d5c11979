#include "cli/doctor/speed.h"

#define PATIENCE_SECONDS 60.0
#define SLOW_SHARE 0.3 // of the limit
// Less than this stays in the processor's caches, or is dwarfed by a step's fixed costs.
#define JUDGED_BYTES_MIN (256.0 * MIB)

static size_t token_bytes(const EngineInfo *engine, int depth) {
    const ModelInfo *info = &engine->model;
    if (!place_is_whole(&engine->plan.sizes)) return 0;
    size_t unseen = info->index.seen_tokens ? (size_t)MAX(depth - info->index.seen_tokens, 0) : 0;
    size_t bytes = info->weight_bytes + info->state_bytes + (size_t)depth * info->kv_bytes_per_token -
                   unseen * (info->kv_bytes_per_token - info->index.bytes_per_token) +
                   (size_t)MIN(depth, info->window.size) * info->window.bytes_per_token;
    if (info->experts.layers)
        bytes -=
            info->experts.bytes / (size_t)info->experts.count * (size_t)(info->experts.count - info->experts.chosen);
    return bytes;
}

static bool measure_at(const ChatModel *model, int depth, DepthSpeed *speed, Error *error) {
    DoctorProbe probe = {.is_timed = true};
    bool ok = probe_add_text(&probe, model, 0, depth, error) && probes_run(model, &probe, 1, error);
    probes_free(&probe, 1);
    if (!ok) return false;
    const JobResult *result = &probe.result;
    *speed = (DepthSpeed){
        .depth = result->prompt_tokens,
        .prefill_rate = result->prompt_tokens / result->prefill_seconds,
        .decode_rate = (result->reply_tokens - 1) / result->decode_seconds,
        .token_bytes = (double)token_bytes(engine_info(model->engine), depth),
    };
    return true;
}

bool speed_measure(const ChatModel *model, const CountList *depths, Speeds *speeds, Error *error) {
    const EngineInfo *info = engine_info(model->engine);
    const CountList defaults = {{256, 2048, 12288, 49152}, info->plan.sizes.on_device ? 4 : 3};
    const CountList *chosen = depths->count ? depths : &defaults;
    int deepest = info->context - PROBE_REPLY_TOKENS;
    for (size_t i = 0; i < chosen->count; i++) {
        int depth = chosen->items[i];
        if (!depths->count && i > 0 && (depth > deepest || depth / speeds->at[i - 1].prefill_rate > PATIENCE_SECONDS))
            break;
        if (!measure_at(model, MIN(depth, deepest), &speeds->at[i], error)) return false;
        speeds->count++;
    }
    return true;
}

static void advise(Report *report, bool is_slow_from_the_start, bool on_device) {
    if (!is_slow_from_the_start)
        report_advise(report, "Decode slows with depth more than its memory traffic explains, so attention is held up "
                              "by arithmetic. Shorter conversations, more cores or a GPU would help.");
    else if (on_device)
        report_advise(report, "Decode is far slower than this GPU's memory allows. Check that no other program uses "
                              "the GPU, and that it is not held back by heat or a power limit.");
    else
        report_advise(report,
                      "Decode is far slower than this machine's memory allows. Check that no other program is "
                      "busy, that --threads is at most the free cores, and that the machine is not saving power.");
}

void speed_judge(Report *report, const Speeds *speeds, double bandwidth, bool on_device) {
    bool is_slow_from_the_start = false;
    for (size_t i = 0; i < speeds->count; i++) {
        const DepthSpeed *speed = &speeds->at[i];
        char check[32], judgement[64] = "too small a model to judge";
        snprintf(check, sizeof check, "speed at %d", speed->depth);
        if (speed->token_bytes == 0) snprintf(judgement, sizeof judgement, "a spread model is not judged");
        double limit = bandwidth / MAX(speed->token_bytes, 1), share = speed->decode_rate / limit;
        bool is_judged = speed->token_bytes >= JUDGED_BYTES_MIN, is_slow = is_judged && share < SLOW_SHARE;
        if (is_judged) snprintf(judgement, sizeof judgement, "%.0f%% of the limit of %.1f", share * 100, limit);
        report_check(report, is_slow ? VERDICT_WARNING : VERDICT_OK, check, "prefill %.0f, decode %.1f tokens/s; %s",
                     speed->prefill_rate, speed->decode_rate, judgement);
        is_slow_from_the_start |= is_slow && i == 0;
        if (is_slow) advise(report, is_slow_from_the_start, on_device);
    }
}
