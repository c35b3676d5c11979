#include "engine/speculative/draft_setup.h"

#include "base/log.h"
#include "engine/speculative/draft_policy.h"
#include "formats/checkpoint_preview.h"
#include "formats/model_folder.h"

static bool use_drafter(DraftSetup *setup, const Checkpoint *model, const Checkpoint *drafter, ModelInfo *info,
                        Error *error) {
    setup->source.checkpoint = drafter;
    ModelInfo described;
    if (drafter && model_describe_with(model, setup->quantization, setup->yarn, &setup->source, &described, error)) {
        *info = described;
        return true;
    }
    draft_setup_close(setup);
    return false;
}

// A GGUF model's MTP layer may lie beside it as mtp-*.gguf. Takes the first, by name, that fits.
static bool use_mtp_beside(DraftSetup *setup, const Checkpoint *model, ModelInfo *info, Error *error) {
    if (checkpoint_adopted_mtp(model)) return use_drafter(setup, model, checkpoint_adopted_mtp(model), info, error);
    Arena arena = {0};
    Buffer paths = {0};
    if (!checkpoint_gguf(model) || model_folder_mtp_files(&arena, checkpoint_path(model), &paths, error))
        error_set(error, STATUS_NOT_FOUND, "%s has no MTP layer, in it or beside it", checkpoint_path(model));
    bool found = false;
    for (size_t i = 0; !found && i < BUFFER_COUNT(&paths, const char *); i++) {
        setup->opened = checkpoint_open(BUFFER_ITEMS(&paths, const char *)[i], error);
        found = use_drafter(setup, model, setup->opened, info, error);
    }
    buffer_free(&paths);
    arena_free(&arena);
    return found;
}

static bool use_mtp(DraftSetup *setup, const Checkpoint *model, ModelInfo *info, Error *error) {
    return info->has_mtp ? use_drafter(setup, model, model, info, error) : use_mtp_beside(setup, model, info, error);
}

typedef struct {
    const char *role;
    int last_tenth;
} Download;

static void log_download(void *context, const char *file_name, uint64_t done_bytes, uint64_t total_bytes) {
    Download *download = context;
    int tenth = total_bytes ? (int)(10 * done_bytes / total_bytes) : 0;
    if (tenth != download->last_tenth) log_info("downloading the %s's %s: %d%%", download->role, file_name, 10 * tenth);
    download->last_tenth = tenth;
}

Checkpoint *draft_setup_open_helper(const char *name, HubOptions options, bool is_preview, Error *error) {
    Download download = {options.is_drafter ? "drafter" : "scorer", -1};
    options.on_progress = log_download;
    options.context = &download;
    if (is_preview) return hub_inspect(name, &options, error);
    Arena arena = {0};
    const char *path = hub_resolve(&arena, name, &options, error);
    Checkpoint *checkpoint = path ? checkpoint_open(path, error) : NULL;
    arena_free(&arena);
    return checkpoint;
}

static bool suits_model(void *model, const Checkpoint *drafter, Error *error) {
    ModelInfo info;
    return model_describe_with(model, QUANTIZE_NONE, (Yarn){0}, &(DrafterSource){.checkpoint = drafter}, &info, error);
}

static bool use_named(DraftSetup *setup, const Checkpoint *model, const EngineOptions *engine, ModelInfo *info,
                      Error *error) {
    HubOptions options = {.check = {.accepts = suits_model, .context = (void *)model}, .is_drafter = true};
    setup->opened = draft_setup_open_helper(engine->draft.source, options, engine->previews_helpers, error);
    if (!setup->opened && error->status == STATUS_NOT_FOUND)
        error_prefix(error, "--draft is auto, none, lookup, mtp or a model");
    return use_drafter(setup, model, setup->opened, info, error);
}

bool draft_setup_open(DraftSetup *setup, const Checkpoint *model, const EngineOptions *engine, ModelInfo *info,
                      Error *error) {
    const DraftOptions *options = &engine->draft;
    *setup = (DraftSetup){
        .source.keeps_precision = options->keeps_precision, .quantization = engine->quantization, .yarn = engine->yarn};
    if (!model_describe_with(model, setup->quantization, setup->yarn, NULL, info, error)) return false;
    if (options->width < 0 || options->width > COPY_DRAFTS_MAX)
        return FAIL(error, STATUS_INVALID, "--draft-width must be from 1 to %d", COPY_DRAFTS_MAX);
    Str source = str_from(options->source ? options->source : "auto");
    if (str_is(source, "none")) return true;
    setup->uses_repeats = !str_is(source, "mtp");
    if (str_is(source, "lookup")) return true;
    if (str_is(source, "mtp")) return use_mtp(setup, model, info, error);
    if (!str_is(source, "auto")) return use_named(setup, model, engine, info, error);
    setup->is_optional = true;
    if (!use_mtp(setup, model, info, error) && error->status != STATUS_NOT_FOUND)
        log_warning("drafting by lookup alone: %s", error->message);
    return true;
}

void draft_setup_close(DraftSetup *setup) {
    if (setup->opened) checkpoint_close(setup->opened);
    setup->opened = NULL;
    setup->source.checkpoint = NULL;
}
