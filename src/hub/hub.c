#include "hub/hub.h"

#include "base/log.h"
#include "base/os/file.h"
#include "formats/checkpoint_preview.h"
#include "hub/preview.h"
#include "hub/request.h"
#include "hub/stored.h"

// So few bytes come as soon as their headers would, and are checked when they are opened.
#define UNCHECKED_BYTES_MAX MIB

// A snapshot without a saved list may lack optional files, so it is the last resort.
static const char *find_in_snapshot(const HubRepository *repository, const HubOptions *options, const char *commit,
                                    bool is_last_resort) {
    HubListing listing = {0};
    Error ignored;
    if (!hub_listing_load(repository, commit, &listing, &ignored)) {
        buffer_free(&listing.files);
        if (is_last_resort) hub_listing_scan(repository, commit, &listing);
    }
    HubSelection selection = {.repository = repository, .listing = &listing, .options = options};
    bool is_whole = hub_select(&selection, &ignored) && hub_has_weights(&selection);
    buffer_free(&selection.weights);
    buffer_free(&listing.files);
    return is_whole ? selection.path : NULL;
}

static const char *find_in_cache(const HubRepository *repository, const HubOptions *options, bool is_last_resort) {
    Buffer snapshots = {0};
    hub_list_snapshots(repository, &snapshots);
    const char *path = NULL;
    for (size_t i = 0; !path && i < BUFFER_COUNT(&snapshots, HubSnapshot); i++)
        path = find_in_snapshot(repository, options, BUFFER_ITEMS(&snapshots, HubSnapshot)[i].commit, is_last_resort);
    buffer_free(&snapshots);
    return path;
}

// Also drops the MTP file and the mmproj, unless the headers show that they are of use.
static bool check_headers(HubSelection *selection, Error *error) {
    HubCheck check = selection->options->check;
    bool checks = check.accepts && hub_missing_bytes(selection) > UNCHECKED_BYTES_MAX;
    if (!checks && !selection->mtp && !selection->mmproj) return true;
    Checkpoint *preview = hub_open_preview(selection, error);
    bool ok = !checks || (preview && check.accepts(check.context, preview, error));
    if (!preview || !checkpoint_adopted_mtp(preview)) selection->mtp = NULL;
    if (selection->mmproj && !(preview && check.wants_mmproj(check.context, preview))) selection->mmproj = NULL;
    checkpoint_close(preview);
    return ok;
}

// The model is of use without it.
static bool fetch_mmproj(const HubSelection *selection, Error *error) {
    Error cause;
    if (!selection->mmproj || hub_fetch_file(selection, selection->mmproj, &cause)) return true;
    if (!hub_check_not_cancelled(selection->repository, error)) return false;
    log_warning("%s cannot see until 'hearth pull' has added its vision tower: %s", selection->repository->name,
                cause.message);
    return true;
}

// The MTP file and the mmproj come first, since the hub is not asked again about a model whose weights are whole.
static bool download_model(HubSelection *selection, Error *error) {
    if (!check_headers(selection, error) || (selection->mtp && !hub_fetch_file(selection, selection->mtp, error)) ||
        !fetch_mmproj(selection, error))
        return false;
    for (size_t i = 0; i < BUFFER_COUNT(&selection->weights, HubFile); i++)
        if (!hub_fetch_file(selection, &BUFFER_ITEMS(&selection->weights, HubFile)[i], error)) return false;
    const HubRepository *repository = selection->repository;
    return hub_replace_file(repository, hub_main_ref_path(repository), str_from(selection->listing->commit), error);
}

static const char *take_from_hub(const HubRepository *repository, const HubListing *listing, const HubOptions *options,
                                 Checkpoint **preview, Error *error) {
    HubSelection selection = {.repository = repository, .listing = listing, .options = options, .may_download = true};
    bool ok = hub_listing_save(repository, listing, error) && hub_select(&selection, error);
    if (ok && preview) *preview = hub_open_preview(&selection, error);
    ok = ok && (preview ? *preview != NULL : download_model(&selection, error));
    buffer_free(&selection.weights);
    return ok ? selection.path : NULL;
}

static const char *resolve_repository(const HubRepository *repository, const HubOptions *options, Checkpoint **preview,
                                      Error *error) {
    const char *path = options->check_for_update ? NULL : find_in_cache(repository, options, false);
    if (path) return path;
    if (repository->is_offline || options->uses_cache_alone) {
        path = find_in_cache(repository, options, true);
        if (!path)
            error_set(error, STATUS_NOT_FOUND, "not in %s%s", repository->folder,
                      repository->is_offline ? ", and HF_HUB_OFFLINE is set" : "; pull it first");
        return path;
    }
    HubListing listing = {0};
    if (hub_listing_fetch(repository, &listing, error)) {
        path = take_from_hub(repository, &listing, options, preview, error);
    } else {
        path = find_in_cache(repository, options, true);
        if (path) log_warning("using the cached %s: %s", repository->name, error->message);
    }
    buffer_free(&listing.files);
    return path;
}

// If `preview` is not NULL, a model that would need a download is opened there from its headers instead.
static const char *resolve(Arena *arena, const char *model, const HubOptions *options, Checkpoint **preview,
                           Error *error) {
    Arena scratch = {0};
    HubRepository repository;
    const char *path = NULL;
    HubName name = hub_name_of(str_from(model));
    if (file_exists(model)) {
        path = model;
    } else if (!name.text[0]) {
        error_set(error, STATUS_NOT_FOUND, "no such file or folder, and not a hub name like owner/name[:quant]");
    } else if (hub_repository_init(&repository, &scratch, name.text, error)) {
        repository.is_cancelled = options->is_cancelled;
        path = resolve_repository(&repository, options, preview, error);
    }

    if (path) {
        path = scratch.failed ? NULL : arena_str(arena, str_from(path)).data;
        if (!path) error_set(error, STATUS_NO_MEMORY, "out of memory");
    }
    if (!path) error_prefix(error, "%s", model);
    arena_free(&scratch);
    return path;
}

const char *hub_resolve(Arena *arena, const char *model, const HubOptions *options, Error *error) {
    return resolve(arena, model, options, NULL, error);
}

Checkpoint *hub_inspect(const char *model, const HubOptions *options, Error *error) {
    Arena arena = {0};
    Checkpoint *checkpoint = NULL;
    const char *path = resolve(&arena, model, options, &checkpoint, error);
    if (path && !checkpoint) checkpoint = checkpoint_open(path, error);
    arena_free(&arena);
    return checkpoint;
}
