#include "server/api/common/explanation.h"

#include "base/log.h"
#include "pool/tally.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>

enum { QUOTED_TOKENS = 12 }; // on each side of a change

// A new conversation that shares much with another is told where they part, which may be a date in the system prompt.
static bool is_located(const CacheReport *report) {
    return departure_is_an_edit(report->departure) && (report->reason != CACHE_COLD || report->matched > PAGE_TOKENS);
}

// Where the prompt departs from what was seen, or the template's part if that is not known.
static PromptPart changed_part(const Prompt *prompt, const CacheReport *report) {
    if (!is_located(report)) return (PromptPart){.kind = PART_TEMPLATE};
    PromptPart part = prompt_map_find(&prompt->map, (size_t)report->matched);
    // The map has only the tools that are there now.
    if ((part.kind == PART_TOOL || part.kind == PART_TOOLS_END) && prompt->pin.changed_tool.size)
        return (PromptPart){.kind = PART_TOOL, .tool = prompt->pin.changed_tool};
    const JobImage *images = BUFFER_ITEMS(&prompt->images, JobImage);
    size_t count = report->departure == DEPARTS_IN_IMAGE ? BUFFER_COUNT(&prompt->images, JobImage) : 0;
    while (part.image < count && images[part.image].first_token <= report->matched) part.image++;
    return part;
}

static bool is_listed_message(PromptPart part) {
    return (part.kind == PART_SYSTEM || part.kind == PART_MESSAGE) && part.source_index != SOURCE_ELSEWHERE;
}

PromptPart explain_changed_part(const ApiCall *call) {
    return changed_part(&call->prompt, &generation_reply(call->generation)->job.cache);
}

void put_changed_part(JsonWriter *json, PromptPart part) {
    if (is_listed_message(part))
        json_put_integer(json, "message", (int64_t)part.source_index);
    else if (part.kind == PART_SYSTEM)
        json_put_bool(json, "system", true);
    else if (part.kind == PART_TOOL)
        json_put_string(json, "tool", part.tool);
    if (part.image) json_put_integer(json, "image", (int64_t)part.image - 1);
}

static void put_cache(ApiCall *call) {
    const CacheReport *report = &generation_reply(call->generation)->job.cache;
    JsonWriter *json = &call->json;
    json_begin_object(json, "cache");
    json_put_text(json, "tier", cache_tier_name(report->tier));
    json_put_integer(json, "matched", report->matched);
    json_put_integer(json, "resumed", report->resumed);
    json_put_text(json, "reason", cache_reason_name(report->reason));
    put_changed_part(json, explain_changed_part(call));
    json_end_object(json);
}

static void put_lossy(ApiCall *call) {
    KvType kv_type = engine_info(call->model->engine)->kv_type;
    bool is_sparse = generation_reply(call->generation)->job.dropped_tokens > 0;
    Quantization quantization = engine_info(call->model->engine)->model.quantization;
    bool is_fp8 = engine_info(call->model->engine)->is_fp8;
    if (kv_type == KV_F16 && !is_sparse && !quantization && !is_fp8) return;
    char name[32];
    snprintf(name, sizeof name, "kv-type=%s", kv_type_name(kv_type));
    json_begin_array(&call->json, "lossy");
    if (is_fp8) json_put_text(&call->json, NULL, "arithmetic=fp8");
    if (kv_type != KV_F16) json_put_text(&call->json, NULL, name);
    if (quantization) json_put_text(&call->json, NULL, quantization == QUANTIZE_Q8 ? "quantize=q8" : "quantize=q4");
    if (is_sparse) json_put_text(&call->json, NULL, "sparse-prefill");
    json_end_array(&call->json);
}

void api_put_warnings(ApiCall *call) {
    call->out.failed |= call->warnings.texts.failed;
    if (call->warnings.count == 0) return;
    json_begin_array(&call->json, "warnings");
    for (size_t i = 0; i < call->warnings.count; i++) json_put_text(&call->json, NULL, warnings_at(&call->warnings, i));
    json_end_array(&call->json);
}

void api_put_explanation(ApiCall *call) {
    put_cache(call);
    put_lossy(call);
    api_put_warnings(call);
}

static const char *reason_in_words(CacheReason reason) {
    switch (reason) {
    case CACHE_HIT: return "only what is new is computed";
    case CACHE_COLD: return "it is a new conversation";
    case CACHE_PROMPT_CHANGED: return "it differs from what was seen";
    case CACHE_EVICTED: return "what it needed was dropped to make room";
    case CACHE_DAMAGED: return "what it needed could not be read back";
    case CACHE_WRITE_BUDGET: return "what it needed was not written, as the day's --cache-write-budget was used up";
    case CACHE_READ_FAILED: return "the disk could not be read just now";
    case CACHE_WRITE_FAILED: return "what it needed was not written, as the disk failed";
    case CACHE_NO_SNAPSHOT: return "its text was seen, but no state was kept near the end of that";
    case CACHE_SPARSE_GAP: return "it matches what was seen up to a gap that sparse prefill left in one of them";
    case CACHE_ARITHMETIC_CHANGED:
        return "what it needed was computed with another arithmetic: another device, driver, release or --kv-type";
    case CACHE_SCORING: return "its log-probabilities need all of it computed";
    default: return "the cache is turned off";
    }
}

static void append_change(Buffer *line, PromptPart part, const CacheReport *report) {
    if (!is_located(report)) return;
    buffer_printf(line, "; first change at token %d", report->matched);
    if (part.image) buffer_printf(line, ", in image %zu", part.image - 1);
    if (is_listed_message(part))
        buffer_printf(line, ", in message %zu", part.source_index);
    else if (part.kind == PART_TOOL)
        buffer_printf(line, ", at tool '%.*s'", (int)MIN(part.tool.size, 128), part.tool.data);
    else if (part.kind == PART_SYSTEM)
        buffer_append_text(line, ", in the system prompt");
    else if (part.kind == PART_TOOLS_END)
        buffer_append_text(line, ", after the last tool");
    else if (part.kind == PART_OPENER)
        buffer_append_text(line, ", in the reply opener");
}

static void append_pin(Buffer *line, const ApiCall *call, PromptPart part) {
    const Pin *pin = &call->prompt.pin;
    bool is_in_opening = part.kind == PART_TOOL || part.kind == PART_TOOLS_END || part.kind == PART_SYSTEM;
    if (pin->change) buffer_printf(line, "; since its last request %s", pin->change);
    if (pin->change && pin->is_pinned) buffer_append_text(line, ", which a note tells the model");
    if (!pin->pins && (pin->change ? pin->can_pin : is_in_opening && call->prompt.acquaintance.has_known_turn))
        buffer_append_text(line, "; --pin-prefix would keep the cached opening");
}

static void append_quote(Buffer *line, ApiCall *call, size_t position) {
    const Buffer *tokens = &api_prompt(call, call->choice / call->choices_per_prompt)->tokens;
    size_t end = MIN(position + QUOTED_TOKENS, BUFFER_COUNT(tokens, int32_t));
    buffer_append_text(line, "; there it reads \"");
    for (size_t i = position - MIN(position, QUOTED_TOKENS); i < end; i++) {
        if (i == position) buffer_append_text(line, "\" | \"");
        buffer_append_str(line, tokenizer_bytes(call->model->tokenizer, BUFFER_ITEMS(tokens, int32_t)[i]));
    }
    buffer_append_char(line, '"');
}

static void append_label(Buffer *line, ApiCall *call) {
    static _Atomic uint64_t last_number;
    if (!call->log_number) call->log_number = ++last_number;
    buffer_printf(line, "#%llu %.200s", (unsigned long long)call->log_number, call->http->path);
    if (call->model_id) buffer_printf(line, " (%s)", call->model_id);
    buffer_append_text(line, ": ");
}

void explain_warnings(ApiCall *call) {
    for (; call->logged_warnings < call->warnings.count; call->logged_warnings++) {
        Buffer label = {0};
        append_label(&label, call);
        log_warning("%s%s", buffer_str(&label).data, warnings_at(&call->warnings, call->logged_warnings));
        buffer_free(&label);
    }
}

void explain_start(ApiCall *call) {
    explain_warnings(call);
    const JobResult *job = &generation_reply(call->generation)->job;
    const CacheReport *report = &job->cache;
    PromptPart part = changed_part(&call->prompt, report);
    Buffer line = {0};
    append_label(&line, call);
    buffer_printf(&line, "starts with %d of %d tokens cached", report->resumed, job->prompt_tokens);
    if (report->resumed) buffer_printf(&line, " (%s)", cache_tier_name(report->tier));
    buffer_printf(&line, "; %s: %s", cache_reason_name(report->reason), reason_in_words(report->reason));
    append_change(&line, part, report);
    append_pin(&line, call, part);
    if (report->departure == DEPARTS_IN_TEXT && call->model->prompts.logs_text)
        append_quote(&line, call, (size_t)report->matched);
    log_info("%s", buffer_str(&line).data);
    buffer_free(&line);
}

void explain_end(ApiCall *call) {
    static const char *const endings[] = {[FINISH_END_TOKEN] = "finished",  [FINISH_STOP] = "stopped",
                                          [FINISH_CALLS] = "called tools",  [FINISH_LENGTH] = "cut short",
                                          [FINISH_CANCELLED] = "cancelled", [FINISH_FAILED] = "failed"};
    explain_warnings(call);
    const Reply *reply = generation_reply(call->generation);
    const JobResult *job = &reply->job;
    Buffer line = {0};
    append_label(&line, call);
    buffer_printf(&line, "%d prompt tokens (%d cached), %s %.3f s (queue %.3f, load %.3f, prefill %.3f), ",
                  job->prompt_tokens, job->cached_tokens, job->reply_tokens ? "first token after" : "no token in",
                  job->queue_seconds + job->load_seconds + job->prefill_seconds, job->queue_seconds, job->load_seconds,
                  job->prefill_seconds);
    if (job->dropped_tokens) buffer_printf(&line, "%d left out by sparse prefill, ", job->dropped_tokens);
    buffer_printf(&line, "%d reply tokens in %.2f s, %s", job->reply_tokens, job->decode_seconds,
                  endings[reply->finish]);
    if (!isnan(prefill_speed(job))) buffer_printf(&line, "; prefill %.0f tokens/s", prefill_speed(job));
    if (!isnan(decode_speed(job))) buffer_printf(&line, "; decode %.1f tokens/s", decode_speed(job));
    log_info("%s", buffer_str(&line).data);
    buffer_free(&line);
}

const char *explain_error(const ChatModel *model, const ApiError *error) {
    bool is_private = strstr(error->message, TEMPLATE_REFUSAL) && !(model && model->prompts.logs_text);
    return is_private ? TEMPLATE_REFUSAL " (the client was told why; --log-prompts logs that too)" : error->message;
}

void explain_failure(const ChatModel *model, const HttpExchange *exchange, const ApiError *error) {
    log_warning("%s %.200s: %d, %s", exchange->method, exchange->path, error->status, explain_error(model, error));
}
