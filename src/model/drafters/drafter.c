#include "model/drafters/drafter.h"

#include "model/drafters/common_head.h"
#include "model/drafters/dflash.h"
#include "model/drafters/dflash_config.h"
#include "model/drafters/gemma4_assistant.h"
#include "model/drafters/mtp.h"

#include <stdio.h>

#define LARGE_PARAMETERS 100000000U

static Drafter *load_kind(Loader *loader, const Loader *model, const Trunk *trunk, DrafterInfo *info) {
    loader_begin(loader);
    if (dflash_is_in(loader->checkpoint)) return dflash_load(loader, trunk, info);
    if (gemma4_assistant_is_in(loader->checkpoint)) return gemma4_assistant_load(loader, trunk, info);
    if (mtp_is_in(loader->checkpoint, loader->config)) return mtp_load(loader, model, trunk, info);
    loader->failed = true;
    return FAIL_NULL(loader->error, STATUS_NOT_FOUND, "it holds no DFlash drafter, and no MTP layer for this model");
}

Drafter *drafter_load(const Loader *model, const Trunk *trunk, const DrafterSource *source, DrafterInfo *info) {
    ModelInfo counts;
    // A first pass counts the parameters, to tell whether they are many.
    Loader loader = {.checkpoint = source->checkpoint,
                     .config = model->config,
                     .arena = model->arena,
                     .info = &counts,
                     .error = model->error};
    Drafter *drafter = NULL;
    for (int pass = 0; pass < 2 && !loader.failed; pass++) {
        counts = (ModelInfo){0};
        *info = (DrafterInfo){0};
        drafter = load_kind(&loader, model, trunk, info);
        loader.config = model->config;
        loader.backend = model->backend;
        if (!source->keeps_precision && counts.parameters >= LARGE_PARAMETERS) loader.quantization = QUANTIZE_Q4;
    }
    if (loader.failed) {
        error_prefix(model->error, "the drafter %s", checkpoint_path(source->checkpoint));
        return NULL;
    }
    info->weight_bytes = counts.weight_bytes - info->host_bytes;
    if (!common_head_load(model, drafter, info)) return NULL;
    size_t used = strlen(info->signature);
    snprintf(info->signature + used, sizeof info->signature - used, " %s %d", info->name,
             loader.quantization != QUANTIZE_NONE);
    return drafter;
}

bool drafter_stands_alone(const Checkpoint *checkpoint) {
    bool has_mtp = false, has_trunk = false;
    for (size_t i = 0; i < checkpoint_tensor_count(checkpoint); i++) {
        Str name = str_from(checkpoint_tensor_at(checkpoint, i)->name);
        has_mtp |=
            str_ends_with(name, STR(".nextn.enorm.weight")) || str_ends_with(name, STR("pre_fc_norm_embedding.weight"));
        has_trunk |= str_starts_with(name, STR("blk.0.")) || str_find(name, STR("model.layers.0.")) != STR_NOT_FOUND;
    }
    return dflash_is_in(checkpoint) || gemma4_assistant_is_in(checkpoint) || (has_mtp && !has_trunk);
}
