// GET /metrics, in Prometheus's text format.
#include "base/os/host.h"
#include "server/admin/routes.h"
#include "server/dispatch/dispatcher.h"

#include <stdio.h>

typedef struct {
    Buffer *out;
    const Dispatcher *dispatcher;
    const char *name; // of the family being written
} Page;

static void begin_family(Page *page, const char *name, const char *type, const char *help) {
    page->name = name;
    buffer_printf(page->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void put_figure(Page *page, const char *name, const char *type, const char *help, uint64_t value) {
    begin_family(page, name, type, help);
    buffer_printf(page->out, "%s %llu\n", name, (unsigned long long)value);
}

// `label` may be NULL. Its `text` needs no escaping.
static void put_sample(Page *page, const char *suffix, const PoolModel *model, const char *label, const char *text,
                       double value) {
    buffer_printf(page->out, "%s%s{model_name=\"", page->name, suffix);
    for (const char *c = model->id; *c; c++) {
        if (*c == '\\' || *c == '"' || *c == '\n') buffer_append_char(page->out, '\\');
        buffer_append(page->out, *c == '\n' ? "n" : c, 1);
    }
    if (label) buffer_printf(page->out, "\",%s=\"%s", label, text);
    buffer_printf(page->out, "\"} %.17g\n", value);
}

#define FOR_EACH_MODEL(page, model)                                                                                    \
    for (PoolModel *const *model = (page)->dispatcher->pool->models;                                                   \
         (model) < (page)->dispatcher->pool->models + (page)->dispatcher->pool->model_count; (model)++)

static const void *tally_member(const PoolModel *model, size_t offset) {
    return (const char *)&model->tally + offset;
}

static const char *finish_label(int index) {
    return finish_name((Finish)index);
}

static const char *reason_label(int index) {
    return cache_reason_name((CacheReason)index);
}

static const char *tier_label(int index) {
    return cache_tier_name((CacheTier)index);
}

#define TALLY(member) offsetof(ModelTally, member)

static void put_counters(Page *page) {
    static const struct {
        const char *name, *help;
        size_t offset;
        int begin, end; // the items of an array
        const char *label;
        const char *(*text)(int index);
    } counters[] = {
        {"hearth_prompt_tokens_total", "Tokens of prompts, cached or not.", TALLY(prompt_tokens), .end = 1},
        {"hearth_cached_tokens_total", "Tokens of prompts that were not computed.", TALLY(cached_tokens), .end = 1},
        {"hearth_generation_tokens_total", "Tokens of replies.", TALLY(reply_tokens), .end = 1},
        {"hearth_draft_tokens_total", "Tokens that were drafted.", TALLY(draft_tokens), .end = 1},
        {"hearth_accepted_draft_tokens_total", "Drafted tokens that were kept.", TALLY(accepted_draft_tokens),
         .end = 1},
        {"hearth_requests_total", "Replies, by how they ended.", TALLY(by_finish), 0, FINISH_COUNT, "finish",
         finish_label},
        {"hearth_cache_hits_total", "Replies that lost nothing of the cache.", TALLY(by_reason), CACHE_HIT,
         .end = CACHE_HIT + 1},
        {"hearth_cache_misses_total", "The other replies, by the reason.", TALLY(by_reason), CACHE_HIT + 1,
         CACHE_REASON_COUNT, "reason", reason_label},
        {"hearth_cache_reads_total", "Replies that reused tokens, by the slowest tier read.", TALLY(by_tier),
         TIER_DEVICE, TIER_DISK + 1, "tier", tier_label},
        {"hearth_slow_requests_total", "Replies decoded far below the record at their depth.", TALLY(slow_replies),
         .end = 1},
        {"hearth_model_loads_total", "Times that the model was loaded.", TALLY(loads), .end = 1},
        {"hearth_model_unloads_total", "Times that the model was unloaded.", TALLY(unloads), .end = 1},
    };
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        begin_family(page, counters[i].name, "counter", counters[i].help);
        FOR_EACH_MODEL(page, model) {
            const uint64_t *counts = tally_member(*model, counters[i].offset);
            for (int item = counters[i].begin; item < counters[i].end; item++)
                put_sample(page, "", *model, counters[i].label, counters[i].text ? counters[i].text(item) : NULL,
                           (double)counts[item]);
        }
    }
}

static void put_histogram(Page *page, const char *name, const char *help, size_t offset) {
    begin_family(page, name, "histogram", help);
    FOR_EACH_MODEL(page, model) {
        if ((*model)->tally.loads == 0) continue;
        const Histogram *histogram = tally_member(*model, offset);
        uint64_t count = 0;
        for (size_t i = 0; i <= HISTOGRAM_BOUND_COUNT; i++) {
            char bound[24] = "+Inf";
            if (i < HISTOGRAM_BOUND_COUNT) snprintf(bound, sizeof bound, "%g", HISTOGRAM_BOUNDS[i]);
            count += histogram->counts[i];
            put_sample(page, "_bucket", *model, "le", bound, (double)count);
        }
        put_sample(page, "_sum", *model, NULL, NULL, histogram->sum);
        put_sample(page, "_count", *model, NULL, NULL, (double)count);
    }
}

static int count_calls(const Dispatcher *dispatcher, const PoolModel *model, bool have_started) {
    int count = 0;
    for (const Call *call = TAILQ_FIRST(&dispatcher->calls); call; call = TAILQ_NEXT(call, in_list)) {
        const PoolModel *wanted = call->model ? call->model : pool_default(dispatcher->pool);
        count += call->kind == ROUTE_OF_MODEL && wanted == model && call->has_started == have_started;
    }
    return count;
}

// A cache that is merely full can still take requests, so only what running ones hold counts.
static double held_part(const PoolModel *model) {
    if (!model->chat || model->info.purpose != PURPOSE_CHAT) return 0;
    Engine *engine = model->chat->engine;
    return (double)engine_cache_usage(engine).held_bytes / (double)engine_info(engine)->plan.slabs;
}

// Prometheus keeps colons for recording rules and its linter refuses them, so vLLM's own spelling is a choice.
static void put_router_gauges(Page *page) {
    const Dispatcher *dispatcher = page->dispatcher;
    bool colon = dispatcher->uses_vllm_names;
    begin_family(page, colon ? "vllm:num_requests_running" : "vllm_num_requests_running", "gauge",
                 "Requests in prefill or decode.");
    FOR_EACH_MODEL(page, model) put_sample(page, "", *model, NULL, NULL, count_calls(dispatcher, *model, true));
    begin_family(page, colon ? "vllm:num_requests_waiting" : "vllm_num_requests_waiting", "gauge",
                 "Requests that have not started.");
    FOR_EACH_MODEL(page, model) put_sample(page, "", *model, NULL, NULL, count_calls(dispatcher, *model, false));
    begin_family(page, colon ? "vllm:kv_cache_usage_perc" : "vllm_kv_cache_usage_perc", "gauge",
                 "The part of the cache, from 0 to 1, that running requests hold.");
    FOR_EACH_MODEL(page, model) put_sample(page, "", *model, NULL, NULL, held_part(*model));
}

static void put_model_memory(Page *page, const PoolModel *model) {
    const MemoryPlan *plan = &engine_info(model->chat->engine)->plan;
    CacheUsage usage = engine_cache_usage(model->chat->engine);
    const struct {
        const char *part;
        size_t bytes;
    } parts[] = {{"weights", plan->sizes.weights},
                 {"drafter", plan->sizes.drafter},
                 {"scorer", plan->sizes.parts->scorer},
                 {"tower", plan->sizes.parts->tower},
                 {"images", plan->sizes.images},
                 {"expert_cache", plan->sizes.expert_cache},
                 {"for_devices", plan->sizes.for_devices},
                 {"scratch", plan->sizes.scratch},
                 {"cache", usage.slab_bytes},
                 {"ram_cache", usage.ram_bytes},
                 {"disk_queue", usage.staging_bytes}};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        put_sample(page, "", model, "part", parts[i].part, (double)parts[i].bytes);
}

static void put_memory(Page *page) {
    ResidentBytes resident = host_resident_bytes();
    put_figure(page, "hearth_memory_limit_bytes", "gauge", "The cap on resident memory.",
               page->dispatcher->pool->limits.host_bytes);
    put_figure(page, "hearth_memory_resident_bytes", "gauge", "Resident memory.", resident.now);
    put_figure(page, "hearth_memory_peak_bytes", "gauge", "The most resident memory so far.", resident.peak);
    put_figure(page, "hearth_request_memory_bytes", "gauge", "Memory set aside for unanswered requests.",
               dispatcher_request_bytes(page->dispatcher));
    begin_family(page, "hearth_model_loaded", "gauge", "1 while the model is loaded.");
    FOR_EACH_MODEL(page, model) put_sample(page, "", *model, NULL, NULL, (*model)->chat != NULL);
    begin_family(page, "hearth_model_memory_bytes", "gauge", "Memory that a loaded model uses, by part.");
    FOR_EACH_MODEL(page, model) {
        if ((*model)->chat) put_model_memory(page, *model);
    }
}

static void put_expert_traffic(Page *page) {
    begin_family(page, "hearth_expert_bytes_total", "counter", "Streamed experts that were used, missed and read.");
    FOR_EACH_MODEL(page, model) {
        if (!(*model)->chat) continue;
        ExpertTraffic traffic = engine_expert_traffic((*model)->chat->engine);
        put_sample(page, "", *model, "kind", "used", (double)traffic.used_bytes);
        put_sample(page, "", *model, "kind", "missed", (double)traffic.missed_bytes);
        put_sample(page, "", *model, "kind", "read", (double)traffic.read_bytes);
    }
}

static void put_disk(Page *page, StoreStats stats) {
    put_figure(page, "hearth_disk_used_bytes", "gauge", "The size of the disk cache.", stats.used_bytes);
    put_figure(page, "hearth_disk_cap_bytes", "gauge", "The cap on the disk cache.", stats.cap_bytes);
    put_figure(page, "hearth_disk_written_bytes_total", "counter", "Written to the disk cache.", stats.written_bytes);
    put_figure(page, "hearth_disk_read_bytes_total", "counter", "Read from the disk cache.", stats.read_bytes);
    put_figure(page, "hearth_disk_damaged_records_total", "counter", "Records found damaged.", stats.damaged_records);
    put_figure(page, "hearth_disk_evicted_records_total", "counter", "Records removed for room.",
               stats.evicted_records);
}

void handle_metrics(ApiCall *call) {
    const Dispatcher *dispatcher = call_of(call)->dispatcher;
    Page page = {.out = &call->out, .dispatcher = dispatcher};
    call->content_type = "text/plain; version=0.0.4; charset=utf-8";
    put_counters(&page);
    put_figure(&page, "hearth_client_errors_total", "counter", "Responses of status 4xx.", dispatcher->client_errors);
    put_figure(&page, "hearth_server_errors_total", "counter", "Responses of status 5xx.", dispatcher->server_errors);
    put_histogram(&page, "hearth_queue_seconds", "A request's wait in the engine's queue.", TALLY(queue));
    put_histogram(&page, "hearth_time_to_first_token_seconds", "From a request's arrival to its first token.",
                  TALLY(first_token));
    put_histogram(&page, "hearth_time_per_output_token_seconds", "A reply's mean time between tokens.",
                  TALLY(per_token));
    put_histogram(&page, "hearth_request_duration_seconds", "From a request's arrival to its last token.",
                  TALLY(total));
    put_router_gauges(&page);
    put_memory(&page);
    put_expert_traffic(&page);
    if (dispatcher->pool->store) put_disk(&page, store_stats(dispatcher->pool->store));
}
