#include "hub/selection.h"

#include "formats/model_folder.h"
#include "formats/schemes/scheme.h"
#include "formats/tensor_table.h"
#include "hub/download.h"
#include "hub/mmproj.h"
#include "hub/quant.h"

#define INDEX_NAME "model.safetensors.index.json"
#define EXTENSION ".safetensors"
#define WHOLE_NAME "model" EXTENSION

static bool is_cached(const HubSelection *selection, const HubFile *file) {
    return hub_is_cached(selection->repository, selection->listing->commit, file);
}

bool hub_fetch_file(const HubSelection *selection, const HubFile *file, Error *error) {
    if (is_cached(selection, file)) return true;
    if (!selection->may_download) return FAIL(error, STATUS_NOT_FOUND, "%s is missing", file->path);
    if (hub_download(selection->repository, selection->listing->commit, file, selection->options, error)) return true;
    error_prefix(error, "%s", file->path);
    return false;
}

static bool add_weights(HubSelection *selection, const char *path, Error *error) {
    const HubFile *file = hub_listing_find(selection->listing, path);
    if (!file) return FAIL(error, STATUS_NOT_FOUND, "%s is missing", path);
    size_t count = BUFFER_COUNT(&selection->weights, HubFile);
    for (size_t i = 0; i < count; i++)
        if (BUFFER_ITEMS(&selection->weights, HubFile)[i].path == file->path) return true;
    if (count == MODEL_FILES_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "the model has more than %d files", MODEL_FILES_MAX);
    buffer_append(&selection->weights, file, sizeof *file);
    return !selection->weights.failed || FAIL_NO_MEMORY(error);
}

static bool select_gguf(HubSelection *selection, Error *error) {
    const HubRepository *repository = selection->repository;
    const HubFile *first =
        hub_choose_gguf(selection->listing, repository->quant, selection->options->is_drafter, error);
    if (!first) return false;
    const char *part;
    for (int i = 0; (part = hub_gguf_part(repository, first->path, i)); i++)
        if (!add_weights(selection, part, error)) return false;
    selection->is_gguf = true;
    selection->path = hub_snapshot_path(repository, selection->listing->commit, first);
    selection->mtp = selection->options->is_drafter ? NULL : hub_choose_mtp(selection->listing, first);
    selection->mmproj = selection->options->check.wants_mmproj ? mmproj_choose(selection->listing, first->path) : NULL;
    return true;
}

// A shard calls for its neighbours, so that a gap in its set is named.
static bool add_with_neighbours(HubSelection *selection, const char *path, Error *error) {
    ShardName shard;
    if (!shard_name_parse(path, EXTENSION, &shard)) return add_weights(selection, path, error);
    for (int number = MAX(shard.number - 1, 1); number <= MIN(shard.number + 1, shard.count); number++) {
        const char *neighbour = shard_path(selection->repository->arena, shard, number, EXTENSION);
        if (!neighbour) return FAIL_NO_MEMORY(error);
        if (!add_weights(selection, neighbour, error)) return false;
    }
    return true;
}

bool hub_is_safetensors_weights(const char *path) {
    return str_starts_with(str_from(path), STR("model")) && str_ends_with(str_from(path), STR(EXTENSION)) &&
           !strchr(path, '/');
}

static bool add_unindexed(HubSelection *selection, Error *error) {
    if (hub_listing_find(selection->listing, WHOLE_NAME)) return add_weights(selection, WHOLE_NAME, error);
    const Buffer *files = &selection->listing->files;
    for (size_t i = 0; i < BUFFER_COUNT(files, HubFile); i++) {
        const char *path = BUFFER_ITEMS(files, HubFile)[i].path;
        if (hub_is_safetensors_weights(path) && !add_with_neighbours(selection, path, error)) return false;
    }
    return true;
}

// A whole file wins over shards, as in transformers.
static bool is_on_offer(const void *listing, const char *name) {
    ShardName shard;
    return hub_listing_find(listing, name) &&
           !(shard_name_parse(name, EXTENSION, &shard) && hub_listing_find(listing, WHOLE_NAME));
}

static bool add_indexed(HubSelection *selection, const HubFile *index, Error *error) {
    const HubRepository *repository = selection->repository;
    Buffer names = {0};
    const char *stale_shard;
    bool ok =
        model_folder_read_index(repository->arena, hub_snapshot_path(repository, selection->listing->commit, index),
                                (FolderView){selection->listing, is_on_offer}, &names, &stale_shard, error);
    if (ok && stale_shard)
        ok = add_unindexed(selection, error) && (selection->weights.size || add_weights(selection, stale_shard, error));
    for (size_t i = 0; ok && i < BUFFER_COUNT(&names, const char *); i++)
        ok = add_weights(selection, BUFFER_ITEMS(&names, const char *)[i], error);
    buffer_free(&names);
    return ok;
}

static bool select_safetensors(HubSelection *selection, Error *error) {
    // A drafter has no tokenizer.
    static const char *const small_files[] = {
        "config.json",
        "tokenizer.json",
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "preprocessor_config.json",
        "processor_config.json",
        "modules.json",
        "sentence_bert_config.json",
        "1_Pooling/config.json",
        SCHEME_MODELOPT_FILE,
        INDEX_NAME,
    };
    const HubListing *listing = selection->listing;
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        const HubFile *file = hub_listing_find(listing, small_files[i]);
        // Few models need these, and a copy that was downloaded without them is still whole.
        bool may_lack = !selection->may_download && (strstr(small_files[i], "processor_config") ||
                                                     strcmp(small_files[i], SCHEME_MODELOPT_FILE) == 0);
        if (file && !hub_fetch_file(selection, file, error) && !may_lack) return false;
    }
    selection->path =
        hub_printf(selection->repository, "%s/snapshots/%s", selection->repository->folder, listing->commit);
    const HubFile *index = hub_listing_find(listing, INDEX_NAME);
    return index ? add_indexed(selection, index, error) : add_weights(selection, WHOLE_NAME, error);
}

bool hub_select(HubSelection *selection, Error *error) {
    const HubListing *listing = selection->listing;
    bool has_safetensors = hub_listing_find(listing, "config.json") &&
                           (hub_listing_find(listing, WHOLE_NAME) || hub_listing_find(listing, INDEX_NAME));
    return has_safetensors && !selection->repository->quant ? select_safetensors(selection, error)
                                                            : select_gguf(selection, error);
}

uint64_t hub_missing_bytes(const HubSelection *selection) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < BUFFER_COUNT(&selection->weights, HubFile); i++) {
        const HubFile *file = &BUFFER_ITEMS(&selection->weights, HubFile)[i];
        if (!is_cached(selection, file)) bytes += file->size;
    }
    return bytes;
}

bool hub_has_weights(const HubSelection *selection) {
    for (size_t i = 0; i < BUFFER_COUNT(&selection->weights, HubFile); i++)
        if (!is_cached(selection, &BUFFER_ITEMS(&selection->weights, HubFile)[i])) return false;
    return true;
}
