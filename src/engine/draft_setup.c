#include "engine/draft_setup.h"

#include "base/log.h"
#include "formats/hub.h"

#include <dirent.h>
#include <stdlib.h>

static bool use_drafter(DraftSetup *setup, const Checkpoint *model, const char *path, ModelInfo *info, Error *error) {
    if (path && !(setup->opened = checkpoint_open(path, error))) return false;
    setup->source.checkpoint = path ? setup->opened : model;
    ModelInfo described;
    if (model_describe_with(model, setup->quantization, &setup->source, &described, error)) {
        *info = described;
        return true;
    }
    draft_setup_close(setup);
    return false;
}

static int is_mtp_file(const struct dirent *entry) {
    Str name = str_from(entry->d_name);
    return str_starts_with(name, STR("mtp-")) && str_ends_with(name, STR(".gguf"));
}

// A GGUF model's MTP layer may lie beside it as mtp-*.gguf. Takes the first, by name, that fits.
static bool use_mtp_beside(DraftSetup *setup, const Checkpoint *model, ModelInfo *info, Error *error) {
    const char *path = checkpoint_path(model), *slash = strrchr(path, '/');
    Arena arena = {0};
    const char *folder = slash ? arena_printf(&arena, "%.*s", (int)(slash + 1 - path), path) : "./";
    struct dirent **entries = NULL;
    int count = folder && checkpoint_gguf(model) ? scandir(folder, &entries, is_mtp_file, alphasort) : 0;
    error_set(error, STATUS_NOT_FOUND, "%s has no MTP layer, in it or beside it", path);
    bool found = false;
    for (int i = 0; i < count; i++) {
        const char *candidate = found ? NULL : arena_printf(&arena, "%s%s", folder, entries[i]->d_name);
        if (candidate) found = use_drafter(setup, model, candidate, info, error);
        free(entries[i]);
    }
    free((void *)entries);
    arena_free(&arena);
    return found;
}

static bool use_mtp(DraftSetup *setup, const Checkpoint *model, ModelInfo *info, Error *error) {
    return info->has_mtp ? use_drafter(setup, model, NULL, info, error) : use_mtp_beside(setup, model, info, error);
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

const char *draft_setup_resolve(Arena *arena, const char *name, const char *role, Error *error) {
    return hub_resolve(arena, name, &(HubOptions){.on_progress = log_download, .context = &(Download){role, -1}},
                       error);
}

static bool use_named(DraftSetup *setup, const Checkpoint *model, const char *name, ModelInfo *info, Error *error) {
    Arena arena = {0};
    const char *path = draft_setup_resolve(&arena, name, "drafter", error);
    if (!path) error_prefix(error, "--draft is auto, none, lookup, mtp or a model");
    bool ok = path && use_drafter(setup, model, path, info, error);
    arena_free(&arena);
    return ok;
}

bool draft_setup_open(DraftSetup *setup, const Checkpoint *model, const EngineOptions *engine, ModelInfo *info,
                      Error *error) {
    const DraftOptions *options = &engine->draft;
    *setup = (DraftSetup){.source.keeps_precision = options->keeps_precision, .quantization = engine->quantization};
    if (!model_describe_with(model, setup->quantization, NULL, info, error)) return false;
    if (options->width < 0 || options->width > TENTATIVE_ROWS_MAX)
        return FAIL(error, STATUS_INVALID, "--draft-width must be from 1 to %d", TENTATIVE_ROWS_MAX);
    Str source = str_from(options->source ? options->source : "auto");
    if (str_is(source, "none")) return true;
    setup->uses_repeats = !str_is(source, "mtp");
    if (str_is(source, "lookup")) return true;
    if (str_is(source, "mtp")) return use_mtp(setup, model, info, error);
    if (!str_is(source, "auto")) return use_named(setup, model, options->source, info, error);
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
