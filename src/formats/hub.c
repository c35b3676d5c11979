#include "formats/hub.h"

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/hub/download.h"
#include "formats/hub/quant.h"
#include "formats/tensor_table.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>

#define INDEX_NAME "model.safetensors.index.json"
#define EXTENSION ".safetensors"
#define WHOLE_NAME "model" EXTENSION
enum { INDEX_SIZE_MAX = 64 << 20 };

// One model being gathered from one commit.
typedef struct {
    const HubRepository *repository;
    const HubListing *listing;
    const HubOptions *downloads; // NULL to use only what the cache has
} Gathering;

static bool require_file(const Gathering *gathering, const char *path, Error *error) {
    const HubFile *file = hub_listing_find(gathering->listing, path);
    const char *commit = gathering->listing->commit;
    if (file && hub_is_cached(gathering->repository, commit, file)) return true;
    if (!file || !gathering->downloads) return FAIL(error, STATUS_NOT_FOUND, "%s is missing", path);
    if (hub_download(gathering->repository, commit, file, gathering->downloads, error)) return true;
    error_prefix(error, "%s", path);
    return false;
}

static const char *gather_gguf(const Gathering *gathering, Error *error) {
    const HubRepository *repository = gathering->repository;
    const HubFile *first = hub_choose_gguf(gathering->listing, repository->quant, error);
    if (!first) return NULL;
    const char *part;
    for (int i = 0; (part = hub_gguf_part(repository, first->path, i)); i++) {
        if (!require_file(gathering, part, error)) return NULL;
    }
    return hub_snapshot_path(repository, gathering->listing->commit, first);
}

static bool lists_any_shard(const HubListing *listing, const Json *map) {
    for (size_t i = 0; i < map->count; i++)
        if (hub_listing_find(listing, json_string_or(&map->items[i], STR("")).data)) return true;
    return false;
}

static bool is_weights_file(Str path) {
    return str_starts_with(path, STR("model")) && str_ends_with(path, STR(EXTENSION)) && !strchr(path.data, '/');
}

static bool has_weights_file(const HubListing *listing) {
    for (size_t i = 0; i < BUFFER_COUNT(&listing->files, HubFile); i++)
        if (is_weights_file(str_from(BUFFER_ITEMS(&listing->files, HubFile)[i].path))) return true;
    return false;
}

// A shard calls for its neighbours, so that a gap in its set is named.
static bool require_with_neighbours(const Gathering *gathering, const char *path, Error *error) {
    ShardName shard;
    if (!shard_name_parse(path, EXTENSION, &shard)) return require_file(gathering, path, error);
    for (int number = MAX(shard.number - 1, 1); number <= MIN(shard.number + 1, shard.count); number++) {
        const char *neighbour = shard_path(gathering->repository->arena, shard, number, EXTENSION);
        if (!neighbour) return FAIL_NO_MEMORY(error);
        if (!require_file(gathering, neighbour, error)) return false;
    }
    return true;
}

static bool require_weights_files(const Gathering *gathering, Error *error) {
    const Buffer *files = &gathering->listing->files;
    for (size_t i = 0; i < BUFFER_COUNT(files, HubFile); i++) {
        const char *path = BUFFER_ITEMS(files, HubFile)[i].path;
        if (is_weights_file(str_from(path)) && !require_with_neighbours(gathering, path, error)) return false;
    }
    return true;
}

static bool require_shards(const Gathering *gathering, const HubFile *index_file, Error *error) {
    const char *path = hub_snapshot_path(gathering->repository, gathering->listing->commit, index_file);
    const Json *index = json_parse_file(gathering->repository->arena, path, INDEX_SIZE_MAX, error);
    if (!index) return false;
    const Json *map = json_get(index, "weight_map");
    if (!json_is(map, JSON_OBJECT)) return FAIL(error, STATUS_INVALID, INDEX_NAME " has no weight_map");
    // The index may be that of the shards which a converter started from.
    if (!lists_any_shard(gathering->listing, map) && has_weights_file(gathering->listing))
        return require_weights_files(gathering, error);
    Str previous = {0};
    for (size_t i = 0; i < map->count; i++) {
        Str shard = json_string_or(&map->items[i], STR("a tensor's file name"));
        if (!str_equal(shard, previous) && !require_file(gathering, shard.data, error)) return false;
        previous = shard;
    }
    return true;
}

static const char *gather_safetensors(const Gathering *gathering, Error *error) {
    static const char *const optional_files[] = {
        "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
        "chat_template.jinja",    "chat_template.json",    INDEX_NAME,
    };
    const HubListing *listing = gathering->listing;
    if (!require_file(gathering, "config.json", error) || !require_file(gathering, "tokenizer.json", error))
        return NULL;
    for (size_t i = 0; i < COUNT_OF(optional_files); i++) {
        if (hub_listing_find(listing, optional_files[i]) && !require_file(gathering, optional_files[i], error))
            return NULL;
    }
    // A whole file wins, as in transformers: converted models often keep the index of the original.
    bool ok = hub_listing_find(listing, WHOLE_NAME)
                  ? require_file(gathering, WHOLE_NAME, error)
                  : require_shards(gathering, hub_listing_find(listing, INDEX_NAME), error);
    if (!ok) return NULL;
    return hub_printf(gathering->repository, "%s/snapshots/%s", gathering->repository->folder, listing->commit);
}

static const char *gather(const Gathering *gathering, Error *error) {
    const HubListing *listing = gathering->listing;
    bool has_safetensors = hub_listing_find(listing, "config.json") &&
                           (hub_listing_find(listing, WHOLE_NAME) || hub_listing_find(listing, INDEX_NAME));
    return has_safetensors && !gathering->repository->quant ? gather_safetensors(gathering, error)
                                                            : gather_gguf(gathering, error);
}

// A snapshot without a saved list may lack optional files, so it is the last resort.
static const char *find_in_snapshot(const HubRepository *repository, const char *commit, bool is_last_resort) {
    HubListing listing = {0};
    Error ignored;
    if (!hub_listing_load(repository, commit, &listing, &ignored)) {
        buffer_free(&listing.files);
        if (is_last_resort) hub_listing_scan(repository, commit, &listing);
    }
    const char *path = gather(&(Gathering){.repository = repository, .listing = &listing}, &ignored);
    buffer_free(&listing.files);
    return path;
}

static const char *main_ref_path(const HubRepository *repository) {
    return hub_printf(repository, "%s/refs/main", repository->folder);
}

// Looks in the main branch's snapshot, and then for the newest other one: fetching one quant may have moved the branch
// on from another.
static const char *find_in_cache(const HubRepository *repository, bool is_last_resort) {
    const char *folder = hub_printf(repository, "%s/snapshots", repository->folder);
    DIR *snapshots = opendir(folder);
    if (!snapshots) return NULL;
    Buffer main_commit = {0};
    Error ignored;
    file_read_all(main_ref_path(repository), KIB, &main_commit, &ignored);

    const char *best = NULL;
    int64_t best_rank = INT64_MIN;
    for (const struct dirent *entry; (entry = readdir(snapshots));) {
        struct stat info;
        if (!hub_is_hex(entry->d_name, HUB_COMMIT_DIGITS) ||
            stat(hub_printf(repository, "%s/%s", folder, entry->d_name), &info) != 0)
            continue;
        int64_t rank = str_is(str_trim(buffer_str(&main_commit)), entry->d_name) ? INT64_MAX : info.st_mtime;
        const char *path = rank > best_rank ? find_in_snapshot(repository, entry->d_name, is_last_resort) : NULL;
        if (!path) continue;
        best = path;
        best_rank = rank;
    }
    buffer_free(&main_commit);
    closedir(snapshots);
    return best;
}

static const char *download_model(const HubRepository *repository, const HubListing *listing, const HubOptions *options,
                                  Error *error) {
    if (!hub_listing_save(repository, listing, error)) return NULL;
    const char *path = gather(&(Gathering){repository, listing, options}, error);
    if (!path || !hub_replace_file(repository, main_ref_path(repository), str_from(listing->commit), error))
        return NULL;
    return path;
}

static const char *resolve_repository(const HubRepository *repository, const HubOptions *options, Error *error) {
    const char *path = options->check_for_update ? NULL : find_in_cache(repository, false);
    if (path) return path;
    if (repository->is_offline) {
        path = find_in_cache(repository, true);
        if (!path) error_set(error, STATUS_NOT_FOUND, "not in %s, and HF_HUB_OFFLINE is set", repository->folder);
        return path;
    }
    HubListing listing = {0};
    if (hub_listing_fetch(repository, &listing, error)) {
        path = download_model(repository, &listing, options, error);
    } else {
        path = find_in_cache(repository, true);
        if (path) log_warning("using the cached %s: %s", repository->name, error->message);
    }
    buffer_free(&listing.files);
    return path;
}

const char *hub_resolve(Arena *arena, const char *model, const HubOptions *options, Error *error) {
    Arena scratch = {0};
    HubRepository repository;
    const char *path = NULL;
    if (file_exists(model))
        path = model;
    else if (!hub_is_repository_name(model))
        error_set(error, STATUS_NOT_FOUND, "no such file or folder, and not a hub name like owner/name[:quant]");
    else if (hub_repository_init(&repository, &scratch, model, error))
        path = resolve_repository(&repository, options, error);

    if (path) {
        path = scratch.failed ? NULL : arena_str(arena, str_from(path)).data;
        if (!path) error_set(error, STATUS_NO_MEMORY, "out of memory");
    }
    if (!path) error_prefix(error, "%s", model);
    arena_free(&scratch);
    return path;
}
