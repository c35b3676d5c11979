#include "cli/verbs/launch_clients.h"

#include "base/json/writer.h"
#include "base/os/file.h"
#include "base/os/user_folder.h"
#include "cache/tree/key.h"
#include "cli/verbs/launch_permissions.h"
#include "server/api/common/api.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OUTPUT_TOKENS_MAX = 32000 };

static void add_argument(ClientLaunch *launch, const char *argument) {
    buffer_append(&launch->arguments, (const void *)&argument, sizeof argument);
}

static void add_flag(ClientLaunch *launch, const char *flag, const char *value) {
    add_argument(launch, flag);
    add_argument(launch, value);
}

static void set_variable(ClientLaunch *launch, const char *name, const char *value) {
    buffer_append(&launch->variables, &(LaunchVariable){name, value}, sizeof(LaunchVariable));
}

// These three give "" without memory, and the arena has then failed.

static const char *keep(ClientLaunch *launch, Buffer *text) {
    const char *kept = arena_str(&launch->arena, buffer_str(text)).data;
    launch->arena.failed |= text->failed;
    buffer_free(text);
    return kept ? kept : "";
}

PRINTF_LIKE(2) static const char *spell(ClientLaunch *launch, const char *format, ...) {
    Buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    return keep(launch, &text);
}

// A string of JSON, which is also one of JavaScript and of TOML.
static const char *quote(ClientLaunch *launch, const char *text) {
    Buffer quoted = {0};
    json_append_quoted(&quoted, str_from(text));
    return keep(launch, &quoted);
}

static const char *openai_url(ClientLaunch *launch) {
    return spell(launch, "%s/v1", launch->url);
}

// Clients set this much of the context aside for a reply, and compact when the rest is full.
static int output_tokens(const ClientLaunch *launch) {
    return MIN(launch->context / 4, OUTPUT_TOKENS_MAX);
}

// The file is named after its content, so that clients of different servers can run at once.
static const char *write_private_file(ClientLaunch *launch, const char *extension, const char *content, Error *error) {
    const char *state = user_folder(&launch->arena, USER_STATE, error);
    if (!state) return NULL;
    Key key = key_of((Str[]){str_from(content)}, 1);
    uint64_t serial;
    memcpy(&serial, key.bytes, sizeof serial);
    const char *folder = spell(launch, "%s/launch", state);
    const char *path = spell(launch, "%s/%016" PRIx64 ".%s", folder, serial, extension);
    const char *draft = spell(launch, "%s.%ld", path, (long)getpid());
    if (launch->arena.failed) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (!file_make_folders(folder, 0700, error)) return NULL;
    FILE *file = fopen(draft, "w");
    bool written = file && fputs(content, file) >= 0;
    if (file && fclose(file) == 0 && written && rename(draft, path) == 0) return path;
    error_set(error, STATUS_IO, "cannot write %s: %s", path, strerror(errno));
    unlink(draft);
    return NULL;
}

// A member to go before another in a JSON object, or "".
static const char *headers_member(ClientLaunch *launch, const char *key) {
    return launch->pins_prefix ? spell(launch, "\"%s\":{\"" PIN_PREFIX_HEADER "\":\"on\"},", key) : "";
}

// The user's own headers may hold secrets, so they stay in the environment and out of the arguments.
static void pin_claude(ClientLaunch *launch, JsonWriter *settings) {
    const char *name = "ANTHROPIC_CUSTOM_HEADERS", *own = getenv(name), *header = PIN_PREFIX_HEADER ": on";
    if (own && own[0]) {
        set_variable(launch, name, spell(launch, "%s\n%s", own, header));
    } else {
        set_variable(launch, name, header);
        json_put_text(settings, name, header);
    }
}

static bool prepare_claude(ClientLaunch *launch, Error *error) {
    (void)error;
    const LaunchVariable variables[] = {
        {"ANTHROPIC_BASE_URL", launch->url},
        {"ANTHROPIC_API_KEY", ""}, // the user's real one stays at home
        {"ANTHROPIC_MODEL", launch->model},
        {"ANTHROPIC_DEFAULT_OPUS_MODEL", launch->model},
        {"ANTHROPIC_DEFAULT_SONNET_MODEL", launch->model},
        {"ANTHROPIC_DEFAULT_HAIKU_MODEL", launch->model},
        {"CLAUDE_CODE_SUBAGENT_MODEL", launch->model},
        {"CLAUDE_CODE_MAX_CONTEXT_TOKENS", spell(launch, "%d", launch->context)},
        {"CLAUDE_CODE_MAX_OUTPUT_TOKENS", spell(launch, "%d", output_tokens(launch))},
        {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"},
        {"CLAUDE_CODE_USE_BEDROCK", ""},
        {"CLAUDE_CODE_USE_VERTEX", ""},
        {"CLAUDE_CODE_USE_FOUNDRY", ""},
    };
    // The "env" of the user's settings would win over the environment, but not over settings given as a flag.
    Buffer settings = {0};
    JsonWriter json = {.out = &settings};
    json_begin_object(&json, NULL);
    json_begin_object(&json, "env");
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        json_put_text(&json, variables[i].name, variables[i].value);
        set_variable(launch, variables[i].name, variables[i].value[0] ? variables[i].value : NULL);
    }
    if (launch->pins_prefix) pin_claude(launch, &json);
    json_end_object(&json);
    json_end_object(&json);
    add_flag(launch, "--settings", keep(launch, &settings));
    // It would start in auto mode, whose check of each action needs a Claude model. This mode asks the user instead.
    if (!claude_mode_is_chosen(&launch->arena, launch->own_arguments)) add_flag(launch, "--permission-mode", "default");
    set_variable(launch, "ANTHROPIC_AUTH_TOKEN", launch->api_key); // unlike a key, it needs no stored approval
    return true;
}

static bool prepare_codex(ClientLaunch *launch, Error *error) {
    (void)error;
    add_flag(launch, "-c", spell(launch, "model=%s", quote(launch, launch->model)));
    add_flag(launch, "-c", "model_provider=\"hearth\"");
    add_flag(launch, "-c",
             spell(launch,
                   "model_providers.hearth={name=\"Hearth\",base_url=%s,wire_api=\"responses\","
                   "env_key=\"" LAUNCH_KEY_VARIABLE "\",http_headers={Hearth-Compacts-At=\"%d\"%s}}",
                   quote(launch, openai_url(launch)), launch->context,
                   launch->pins_prefix ? "," PIN_PREFIX_HEADER "=\"on\"" : ""));
    add_flag(launch, "-c", spell(launch, "model_context_window=%d", launch->context));
    add_flag(launch, "-c", "check_for_update_on_startup=false");
    add_flag(launch, "-c", "analytics.enabled=false");
    return true;
}

static bool prepare_opencode(ClientLaunch *launch, Error *error) {
    (void)error;
    const char *model = quote(launch, spell(launch, "hearth/%s", launch->model));
    const char *inputs =
        launch->sees
            ? "\"attachment\":true,\"modalities\":{\"input\":[\"text\",\"image\",\"pdf\"],\"output\":[\"text\"]},"
            : "";
    set_variable(launch, "OPENCODE_CONFIG_CONTENT",
                 spell(launch,
                       "{\"model\":%s,\"small_model\":%s,\"provider\":{\"hearth\":{"
                       "\"name\":\"Hearth\",\"npm\":\"@ai-sdk/openai-compatible\","
                       "\"options\":{%s\"baseURL\":%s,\"apiKey\":\"{env:" LAUNCH_KEY_VARIABLE "}\"},"
                       "\"models\":{%s:{%s\"limit\":{\"context\":%d,\"output\":%d}}}}}}",
                       model, model, headers_member(launch, "headers"), quote(launch, openai_url(launch)),
                       quote(launch, launch->model), inputs, launch->context, output_tokens(launch)));
    set_variable(launch, "OPENCODE_DISABLE_AUTOUPDATE", "1");
    set_variable(launch, "OPENCODE_DISABLE_MODELS_FETCH", "1");
    return true;
}

// An extension adds a provider while the user's settings, skills and sessions stay in use.
static bool prepare_pi(ClientLaunch *launch, Error *error) {
    const char *model = quote(launch, launch->model);
    const char *script =
        spell(launch,
              "export default (pi) => pi.registerProvider(\"hearth\", {%s"
              "\"baseUrl\":%s,\"api\":\"openai-completions\",\"apiKey\":\"$" LAUNCH_KEY_VARIABLE "\","
              "\"models\":[{\"id\":%s,\"name\":%s,\"reasoning\":true,\"input\":[\"text\"%s],"
              "\"cost\":{\"input\":0,\"output\":0,\"cacheRead\":0,\"cacheWrite\":0},"
              "\"contextWindow\":%d,\"maxTokens\":%d,\"compat\":{\"supportsMidConvoSystemMessages\":true}}]});\n",
              headers_member(launch, "headers"), quote(launch, openai_url(launch)), model, model,
              launch->sees ? ",\"image\"" : "", launch->context, output_tokens(launch));
    const char *path = write_private_file(launch, "ts", script, error);
    if (!path) return false;
    add_flag(launch, "--extension", path);
    add_flag(launch, "--provider", "hearth");
    add_flag(launch, "--model", launch->model);
    return true;
}

// The context has no flag. It goes in the lowest layer of settings, so as not to displace an administrator's rules.
static bool prepare_qwen(ClientLaunch *launch, Error *error) {
    const char *settings = spell(launch,
                                 "{\"model\":{\"generationConfig\":{%s%s\"contextWindowSize\":%d}},"
                                 "\"privacy\":{\"usageStatisticsEnabled\":false},"
                                 "\"general\":{\"enableAutoUpdate\":false}}\n",
                                 headers_member(launch, "customHeaders"),
                                 launch->sees ? "\"modalities\":{\"image\":true,\"pdf\":true}," : "", launch->context);
    const char *path = write_private_file(launch, "json", settings, error);
    if (!path) return false;
    set_variable(launch, "QWEN_CODE_SYSTEM_DEFAULTS_PATH", path);
    set_variable(launch, "OPENAI_API_KEY", launch->api_key);
    add_flag(launch, "--auth-type", "openai");
    add_flag(launch, "--openai-base-url", openai_url(launch));
    add_flag(launch, "--model", launch->model);
    return true;
}

const LaunchClient LAUNCH_CLIENTS[LAUNCH_CLIENT_COUNT] = {
    {"claude", "@anthropic-ai/claude-code", prepare_claude, 64 << 10},
    {"codex", "@openai/codex", prepare_codex, 32 << 10},
    {"opencode", "opencode-ai", prepare_opencode, 32 << 10},
    {"pi", "@earendil-works/pi-coding-agent", prepare_pi, 32 << 10},
    {"qwen", "@qwen-code/qwen-code", prepare_qwen, 32 << 10},
};
