#include "cli/plan_text.h"

#include "cli/quantity.h"

#define SIZE_TEXT(bytes) quantity_format_size(bytes).text

void plan_append_model(Buffer *out, const MemoryPlan *plan) {
    const ModelSizes *sizes = &plan->sizes;
    buffer_printf(out, "weights %s, drafter %s, scratch %s, cache %s", SIZE_TEXT(sizes->weights),
                  SIZE_TEXT(sizes->drafter), SIZE_TEXT(sizes->scratch), SIZE_TEXT(plan->slabs));
    if (sizes->on_device) buffer_printf(out, " on the GPU; in RAM, cache %s", SIZE_TEXT(plan->ram_cache));
    buffer_printf(out, ", tokenizer %s, index, log and disk queue %s; the longest context that fits is %d tokens",
                  SIZE_TEXT(sizes->tokenizer), SIZE_TEXT(plan->cache_index + plan->reply_log + plan->staging),
                  plan->longest_context);
}

void plan_append_process(Buffer *out, const ProcessPlan *plan) {
    buffer_printf(out, "at most %s: runtime %s, requests %s, models %s", SIZE_TEXT(plan->limit),
                  SIZE_TEXT(plan->runtime), SIZE_TEXT(plan->requests), SIZE_TEXT(plan->models));
}
