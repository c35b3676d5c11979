#include "base/json_writer.h"
#include "cli/fetch.h"
#include "cli/model_flags.h"
#include "cli/quantity.h"
#include "cli/terminal.h"
#include "cli/verb.h"

#define SIZE_TEXT(bytes) quantity_format_size(bytes).text

static void describe_for_people(Buffer *out, const char *path, const ModelInfo *info) {
    bool has_billions = info->parameters >= 1000000000;
    buffer_printf(out, "path        %s\nfamily      %s\n", path, info->family);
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
    buffer_printf(out, "attention   %d layers; %d query and %d KV heads of %d; %s a token\n", info->attention_layers,
                  info->query_heads, info->kv_heads, info->head_size, SIZE_TEXT(info->kv_bytes_per_token));
    if (info->delta_layers)
        buffer_printf(out, "delta rule  %d layers; %d key and %d value heads; %s a sequence\n", info->delta_layers,
                      info->delta_key_heads, info->delta_value_heads, SIZE_TEXT(info->state_bytes));
    buffer_printf(out, "context     %d tokens, which take %s\n", info->context,
                  SIZE_TEXT(info->kv_bytes_per_token * (size_t)info->context + info->state_bytes));
    const ModelSampling *sampling = &info->sampling;
    buffer_printf(out, "sampling    temperature %g, top-k %d, top-p %g, min-p %g, repeat penalty %g\n",
                  sampling->temperature, sampling->top_k, sampling->top_p, sampling->min_p, sampling->repeat_penalty);
}

static void describe_as_json(Buffer *out, const char *path, const ModelInfo *info) {
    const struct {
        const char *key;
        int64_t value;
    } counts[] = {
        {"parameters", (int64_t)info->parameters},
        {"vocabulary", info->vocabulary},
        {"hidden_size", info->hidden_size},
        {"context", info->context},
        {"attention_layers", info->attention_layers},
        {"query_heads", info->query_heads},
        {"kv_heads", info->kv_heads},
        {"head_size", info->head_size},
        {"delta_layers", info->delta_layers},
        {"delta_key_heads", info->delta_key_heads},
        {"delta_value_heads", info->delta_value_heads},
        {"kv_bytes_per_token", (int64_t)info->kv_bytes_per_token},
        {"state_bytes", (int64_t)info->state_bytes},
        {"weight_bytes", (int64_t)info->weight_bytes},
    };
    JsonWriter writer = {.out = out};
    json_begin_object(&writer, NULL);
    json_put_text(&writer, "path", path);
    json_put_text(&writer, "family", info->family);
    for (size_t i = 0; i < COUNT_OF(counts); i++) json_put_integer(&writer, counts[i].key, counts[i].value);
    json_begin_object(&writer, "type_bytes");
    for (int type = 0; type < WEIGHT_TYPE_COUNT; type++) {
        if (info->type_bytes[type]) json_put_integer(&writer, weight_type_name(type), (int64_t)info->type_bytes[type]);
    }
    json_end_object(&writer);
    json_end_object(&writer);
    buffer_append_char(out, '\n');
}

static bool print_description(const char *path, bool as_json, Error *error) {
    Checkpoint *checkpoint = checkpoint_open(path, error);
    if (!checkpoint) return false;
    ModelInfo info;
    bool ok = model_describe(checkpoint, &info, error);
    if (ok) {
        Buffer text = {0};
        (as_json ? describe_as_json : describe_for_people)(&text, checkpoint_path(checkpoint), &info);
        terminal_write(stdout, buffer_str(&text));
        buffer_free(&text);
    }
    checkpoint_close(checkpoint);
    return ok;
}

int info_main(int argc, char **argv) {
    static const Flag flags[] = {{"json", NULL, FLAG_SWITCH, 0, .help = "print one JSON object"}};
    bool as_json = false;
    FlagGroup group = FLAG_GROUP("Flags", flags, &as_json);
    Command command = {"info", "MODEL",
                       "Checks a model's files and describes it, without loading its weights.\n\n" MODEL_HELP, &group,
                       1};
    Arguments arguments;
    int status;
    if (!verb_parse(&command, argc, argv, &arguments, &status)) return status;

    Arena arena = {0};
    Error error;
    const char *path = fetch_model(&arena, arguments.operands.items[0], false, &error);
    bool ok = path && print_description(path, as_json, &error);
    arena_free(&arena);
    return ok ? 0 : verb_fail(&error);
}
