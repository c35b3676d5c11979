#include "cli/terminal/plan_text.h"

#include "cli/terminal/quantity.h"
#include "engine/placement/placement_search.h"

#define SIZE_TEXT(bytes) quantity_format_size(bytes).text

static void append_part(Buffer *out, const MemoryPlan *plan, int index) {
    const PartSizes *part = &plan->sizes.parts[index];
    buffer_printf(out, "weights %s, ", SIZE_TEXT(part->weights));
    if (index == 0) buffer_printf(out, "drafter %s, ", SIZE_TEXT(part->drafter));
    if (part->scorer) buffer_printf(out, "scorer %s, ", SIZE_TEXT(part->scorer));
    if (part->tower) buffer_printf(out, "vision tower %s, ", SIZE_TEXT(part->tower));
    if (part->expert_cache) buffer_printf(out, "cache of experts %s, ", SIZE_TEXT(part->expert_cache));
    buffer_printf(out, "scratch %s, cache %s", SIZE_TEXT(part->scratch), SIZE_TEXT(plan_part_slabs(plan, index)));
}

void plan_append_model(Buffer *out, const MemoryPlan *plan) {
    const ModelSizes *sizes = &plan->sizes;
    if (sizes->encoder.rows) {
        buffer_printf(out, "weights %s, scratch %s", SIZE_TEXT(sizes->weights), SIZE_TEXT(sizes->scratch));
        if (sizes->on_device) buffer_printf(out, " on the GPU; rows in passing %s", SIZE_TEXT(sizes->for_devices));
        buffer_printf(out, ", tokenizer %s; the longest input is %d tokens", SIZE_TEXT(sizes->tokenizer),
                      plan->longest_context);
        return;
    }
    for (int i = 0; i < sizes->part_count; i++) {
        if (sizes->part_count > 1) buffer_printf(out, "%son %s, ", i ? "; " : "", sizes->parts[i].device.name);
        append_part(out, plan, i);
    }
    if (device_has_own_memory(&sizes->parts[0].device))
        buffer_printf(out, "%s; in RAM, cache %s", sizes->part_count > 1 ? "" : " on the GPU",
                      SIZE_TEXT(plan->ram_cache));
    if (sizes->for_devices)
        buffer_printf(out, ", %s %s",
                      sizes->spilled                  ? "weights"
                      : place_streams_from_ram(sizes) ? "experts"
                                                      : "rows in passing",
                      SIZE_TEXT(sizes->for_devices));
    if (sizes->images) buffer_printf(out, ", images %s", SIZE_TEXT(sizes->images));
    buffer_printf(out, ", tokenizer %s, index, log and disk queue %s; the longest context that fits is %d tokens",
                  SIZE_TEXT(sizes->tokenizer), SIZE_TEXT(plan->cache_index + plan->reply_log + plan->staging),
                  plan->longest_context);
}

void plan_append_process(Buffer *out, const ProcessPlan *plan) {
    buffer_printf(out, "at most %s: runtime %s, requests %s, models %s", SIZE_TEXT(plan->limit),
                  SIZE_TEXT(plan->runtime), SIZE_TEXT(plan->requests), SIZE_TEXT(plan->models));
}

void plan_append_purpose(Buffer *out, const ModelInfo *encoder) {
    if (encoder->purpose == PURPOSE_RERANKING)
        buffer_append_text(out, "reranking");
    else
        buffer_printf(out, "embeddings of %d dimensions, with %s pooling", encoder->hidden_size,
                      encoder->encoder.pooling);
}

void plan_append_sampling(Buffer *out, const ModelSampling *sampling) {
    buffer_printf(out, "temperature %g, top-k %d, top-p %g, min-p %g, repeat penalty %g", sampling->temperature,
                  sampling->top_k, sampling->top_p, sampling->min_p, sampling->repeat_penalty);
    float temperature = sampling->without_thinking.temperature, top_p = sampling->without_thinking.top_p;
    if (temperature != sampling->temperature || top_p != sampling->top_p)
        buffer_printf(out, "; without thinking, temperature %g and top-p %g", temperature, top_p);
}
