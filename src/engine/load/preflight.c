#include "engine/load/preflight.h"

#include "engine/encode/encoder_setup.h"
#include "engine/load/choices.h"
#include "text/tokenizer.h"

bool preflight_estimate(const Checkpoint *checkpoint, const EngineOptions *options, bool has_disk, ModelInfo *info,
                        ModelSizes *sizes, TowerNote *tower, Error *error) {
    if (encoder_purpose(checkpoint) != PURPOSE_CHAT)
        return encoder_setup_estimate(checkpoint, options, info, sizes, error);
    EngineInfo described = {0};
    DraftSetup drafts;
    LoadChoices choices;
    bool ok = choose_load(checkpoint, options, has_disk, &described, &drafts, &choices, error);
    *info = described.model;
    if (ok) *sizes = choices.placed.sizes;
    if (ok && tower) *tower = choices.tower_note;
    draft_setup_close(&drafts);
    choices_close(&choices);
    return ok;
}

bool preflight_describe(const Checkpoint *model, ModelInfo *info, Error *error) {
    return encoder_purpose(model) == PURPOSE_CHAT ? model_describe(model, info, error)
                                                  : encoder_describe(model, QUANTIZE_NONE, info, error);
}

bool preflight_is_supported(const Checkpoint *model, Error *error) {
    ModelInfo info;
    Tokenizer *tokenizer = preflight_describe(model, &info, error) ? tokenizer_load(model, error) : NULL;
    bool ok = tokenizer != NULL;
    tokenizer_destroy(tokenizer);
    return ok;
}

bool preflight_fits(const Checkpoint *model, const EngineOptions *options, Error *error) {
    EngineOptions previewing = *options;
    previewing.previews_helpers = true;
    bool has_disk = options->store && !options->no_cache;
    ModelInfo info;
    ModelSizes sizes;
    return preflight_estimate(model, &previewing, has_disk, &info, &sizes, NULL, error) &&
           plan_may_fit(&sizes, has_disk, options->memory, plan_least_context(options->context, &info), error);
}

static bool would_load(void *options, const Checkpoint *model, Error *error) {
    return preflight_is_supported(model, error) && preflight_fits(model, options, error);
}

static bool wants_mmproj(void *options, const Checkpoint *model) {
    const VisionOptions *vision = &((const EngineOptions *)options)->vision;
    ModelInfo info;
    Error ignored;
    return !vision->is_off && !vision->mmproj && preflight_describe(model, &info, &ignored) && info.tower;
}

HubCheck preflight_check(const EngineOptions *options) {
    return (HubCheck){would_load, (void *)options, wants_mmproj};
}
