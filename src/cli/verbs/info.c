#include "cli/options/model_choice.h"
#include "cli/terminal/plan_text.h"
#include "cli/terminal/quantity.h"
#include "cli/terminal/terminal.h"
#include "cli/verbs/verb.h"
#include "engine/load/preflight.h"
#include "engine/placement/placement_text.h"
#include "engine/sparse/scorer.h"
#include "hub/hub.h"
#include "server/admin/model_status.h"

#define SIZE_TEXT(bytes) quantity_format_size(bytes).text

typedef struct {
    const char *path;
    ModelInfo info;
    MemoryPlan plan;
    TowerNote tower;
    bool fits;
    Error refusal; // of one that does not
} Description;

static void describe_plan(Buffer *out, const Description *description) {
    buffer_append_text(out, "memory      ");
    plan_append_process(out, &description->plan.process);
    buffer_append_text(out, "\nplacement   ");
    place_describe(out, &description->plan.sizes);
    MissedGpu miss = devices_missed_gpu();
    if (miss.has_driver) buffer_printf(out, "\nno GPU      %s", miss.cause.message);
    buffer_append_text(out, "\nestimate    ");
    if (description->fits)
        plan_append_model(out, &description->plan);
    else
        buffer_append_text(out, description->refusal.message);
    buffer_append_char(out, '\n');
}

static void describe_for_people(Buffer *out, const Description *description) {
    const ModelInfo *info = &description->info;
    bool has_billions = info->parameters >= 1000000000;
    buffer_printf(out, "path        %s\nfamily      %s\n", description->path, info->family);
    buffer_printf(out, "parameters  %.*f%c\n", has_billions ? 2 : 1,
                  (double)info->parameters / (has_billions ? 1e9 : 1e6), has_billions ? 'B' : 'M');
    buffer_printf(out, "weights     %s", SIZE_TEXT(info->weight_bytes));
    const char *separator = ":";
    for (int type = 0; type < WEIGHT_TYPE_COUNT; type++) {
        if (info->type_bytes[type] == 0) continue;
        buffer_printf(out, "%s %s %s", separator, weight_type_name(type), SIZE_TEXT(info->type_bytes[type]));
        separator = ",";
    }
    buffer_printf(out, "\nvocabulary  %d\nhidden size %d\n", info->vocabulary, info->hidden_size);
    if (info->purpose != PURPOSE_CHAT) {
        buffer_append_text(out, "purpose     ");
        plan_append_purpose(out, info);
        buffer_printf(out, "\ncontext     %d tokens\n", info->context);
        describe_plan(out, description);
        return;
    }
    buffer_printf(out, "attention   %d layers; %d query and %d KV heads of %d; %s a token\n", info->attention_layers,
                  info->query_heads, info->kv_heads, info->head_size, SIZE_TEXT(info->kv_bytes_per_token));
    if (info->window.layers)
        buffer_printf(out, "windows     %d layers of %d tokens; %d KV heads of %d; %s a token\n", info->window.layers,
                      info->window.size, info->window.kv_heads, info->window.head_size,
                      SIZE_TEXT(info->window.bytes_per_token));
    if (info->index.seen_tokens)
        buffer_printf(out, "indexer     each token attends to the best %d\n", info->index.seen_tokens);
    if (info->ngrams.stored_bytes)
        buffer_printf(out, "n-grams     %s, which stay on disk\n", SIZE_TEXT(info->ngrams.stored_bytes));
    if (info->shared_kv_layers) buffer_printf(out, "shared KV   %d more layers store none\n", info->shared_kv_layers);
    if (info->experts.layers)
        buffer_printf(out, "experts     %d layers; %d of %d chosen; %s\n", info->experts.layers, info->experts.chosen,
                      info->experts.count, SIZE_TEXT(info->experts.bytes));
    if (info->mamba.heads)
        buffer_printf(out, "Mamba-2     %d layers; %d heads of %d in %d groups; %s a sequence\n", info->delta_layers,
                      info->mamba.heads, info->mamba.head_size, info->mamba.groups, SIZE_TEXT(info->state_bytes));
    else if (info->delta_layers)
        buffer_printf(out, "delta rule  %d layers; %d key and %d value heads; %s a sequence\n", info->delta_layers,
                      info->delta_key_heads, info->delta_value_heads, SIZE_TEXT(info->state_bytes));
    buffer_printf(out, "context     %d tokens, which take %s\n", info->context,
                  SIZE_TEXT(info->kv_bytes_per_token * (size_t)info->context + info->state_bytes +
                            info->window.bytes_per_token * (size_t)MIN(info->context, info->window.size)));
    buffer_append_text(out, "sampling    ");
    plan_append_sampling(out, &info->sampling);
    buffer_append_char(out, '\n');
    if (info->published_drafter)
        buffer_printf(out, "drafter     one is published for this model: --draft %s\n", info->published_drafter);
    if (description->tower.text[0]) buffer_printf(out, "vision      %s\n", description->tower.text);
    describe_plan(out, description);
}

static void describe_as_json(Buffer *out, const Description *description) {
    const ModelInfo *info = &description->info;
    const struct {
        const char *key;
        int64_t value;
    } counts[] = {
        {"parameters", (int64_t)info->parameters},
        {"vocabulary", info->vocabulary},
        {"hidden_size", info->hidden_size},
        {"context", info->context},
        {"layers", info->layers},
        {"attention_layers", info->attention_layers},
        {"query_heads", info->query_heads},
        {"kv_heads", info->kv_heads},
        {"head_size", info->head_size},
        {"window_layers", info->window.layers},
        {"window", info->window.size},
        {"window_bytes_per_token", (int64_t)info->window.bytes_per_token},
        {"shared_kv_layers", info->shared_kv_layers},
        {"experts", info->experts.count},
        {"chosen_experts", info->experts.chosen},
        {"expert_bytes", (int64_t)info->experts.bytes},
        {"delta_layers", info->delta_layers},
        {"delta_key_heads", info->delta_key_heads},
        {"delta_value_heads", info->delta_value_heads},
        {"kv_bytes_per_token", (int64_t)info->kv_bytes_per_token},
        {"state_bytes", (int64_t)info->state_bytes},
        {"ngram_table_bytes", (int64_t)info->ngrams.stored_bytes},
        {"weight_bytes", (int64_t)info->weight_bytes},
    };
    JsonWriter writer = {.out = out};
    json_begin_object(&writer, NULL);
    json_put_text(&writer, "path", description->path);
    json_put_text(&writer, "family", info->family);
    json_put_text(&writer, "purpose", purpose_name(info->purpose));
    for (size_t i = 0; i < COUNT_OF(counts); i++) json_put_integer(&writer, counts[i].key, counts[i].value);
    json_put_text(&writer, "published_drafter", info->published_drafter);
    json_put_text(&writer, "vision", description->tower.text[0] ? description->tower.text : NULL);
    json_begin_object(&writer, "type_bytes");
    for (int type = 0; type < WEIGHT_TYPE_COUNT; type++) {
        if (info->type_bytes[type]) json_put_integer(&writer, weight_type_name(type), (int64_t)info->type_bytes[type]);
    }
    json_end_object(&writer);
    json_put_integer(&writer, "memory_limit", (int64_t)description->plan.process.limit);
    json_put_bool(&writer, "fits", description->fits);
    put_plan(&writer, &description->plan);
    json_end_object(&writer);
    buffer_append_char(out, '\n');
}

static bool check_scorer(const Checkpoint *checkpoint, const EngineOptions *options, const ModelInfo *info,
                         Error *error) {
    if (!options->sparse.scorer || info->purpose != PURPOSE_CHAT) return true;
    ScorerSource scorer;
    bool ok = scorer_source_open(&scorer, options, info, info->context, error) &&
              scorer_source_check(&scorer, checkpoint, error);
    scorer_source_close(&scorer);
    return ok;
}

static bool describe(const char *model, ServeFlags *flags, bool as_json, Error *error) {
    Checkpoint *checkpoint = hub_inspect(model, &(HubOptions){0}, error);
    if (!checkpoint) return false;
    EngineOptions *options = &flags->model.engine;
    options->previews_helpers = true;
    Description description = {.path = checkpoint_path(checkpoint)};
    bool has_disk = flags->cache.cap > 0 && !options->no_cache;
    ModelSizes sizes;
    bool ok = preflight_estimate(checkpoint, options, has_disk, &description.info, &sizes, &description.tower, error) &&
              check_scorer(checkpoint, options, &description.info, error);
    if (ok) {
        description.fits =
            plan_memory(&sizes, has_disk, options->memory, plan_least_context(options->context, &description.info),
                        &description.plan, &description.refusal);
        Buffer text = {0};
        (as_json ? describe_as_json : describe_for_people)(&text, &description);
        terminal_write(stdout, buffer_str(&text));
        buffer_free(&text);
    }
    checkpoint_close(checkpoint);
    return ok;
}

int info_main(int argc, char **argv) {
    static const Flag own_flags[] = {{"json", NULL, FLAG_SWITCH, 0, .help = "print one JSON object"}};
    bool as_json = false;
    ServeFlags flags = serve_flags_default();
    FlagGroup of_serve[GROUP_COUNT];
    serve_flags_groups(&flags, of_serve);
    const FlagGroup groups[] = {FLAG_GROUP("Flags", own_flags, &as_json), of_serve[GROUP_FILE], of_serve[GROUP_ENGINE]};
    Command command = {"info", "MODEL",
                       "Checks a model's files, describes it, and estimates the memory plan that `serve` would give it "
                       "alone, all without loading or downloading its weights.\n\n" MODEL_HELP,
                       groups, COUNT_OF(groups)};
    VerbArguments arguments;
    int status;
    if (!verb_parse(&command, argc, argv, &arguments, &status)) return status;

    ModelChoice choice;
    Error error;
    bool ok = model_choice_read(&choice, flags.settings_path, &arguments, &error) &&
              describe(choice.source, &choice.flags, as_json, &error);
    model_choice_free(&choice);
    return ok ? 0 : verb_fail(&error);
}
