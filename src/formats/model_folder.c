#include "formats/model_folder.h"

#include "base/file.h"
#include "base/json.h"
#include "formats/tensor_table.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <strings.h>

#define INDEX_BYTES_MAX (100 * MIB)

static bool add_path(Buffer *paths, const char *path, Error *error) {
    if (!path) return FAIL_NO_MEMORY(error);
    for (size_t i = 0; i < BUFFER_COUNT(paths, const char *); i++)
        if (strcmp(BUFFER_ITEMS(paths, const char *)[i], path) == 0) return true;
    if (BUFFER_COUNT(paths, const char *) == MODEL_FILES_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "%s: one of more than %d model files", path, MODEL_FILES_MAX);
    buffer_append(paths, (const void *)&path, sizeof path);
    return !paths->failed || FAIL_NO_MEMORY(error);
}

static int compare_paths(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

// A shard stands for the first of its set, so that a set counts once and a missing first shard is noticed.
static bool list_folder(Arena *arena, const char *folder, Str prefix, const char *extension, Buffer *paths,
                        Error *error) {
    DIR *listing = opendir(folder);
    if (!listing) return FAIL(error, STATUS_IO, "%s: %s", folder, strerror(errno));
    bool ok = true;
    for (const struct dirent *item = readdir(listing); ok && item; item = readdir(listing)) {
        Str name = str_from(item->d_name);
        if (name.data[0] == '.' || !str_starts_with(name, prefix) || !str_ends_with(name, str_from(extension)))
            continue;
        const char *path = arena_printf(arena, "%s/%s", folder, name.data);
        ShardName shard;
        if (path && shard_name_parse(path, extension, &shard)) path = shard_path(arena, shard, 1, extension);
        ok = add_path(paths, path, error);
    }
    closedir(listing);
    if (paths->size) qsort(paths->data, BUFFER_COUNT(paths, const char *), sizeof(const char *), compare_paths);
    return ok;
}

static bool read_index(Arena *arena, const char *folder, const char *index_path, Buffer *paths, Error *error) {
    Arena scratch = {0};
    const Json *index = json_parse_file(&scratch, index_path, INDEX_BYTES_MAX, error);
    const Json *map = json_get(index, "weight_map");
    bool ok = index && ((json_is(map, JSON_OBJECT) && json_count(map)) ||
                        FAIL(error, STATUS_INVALID, "%s: no weight_map", index_path));
    for (size_t i = 0; ok && i < json_count(map); i++) {
        if (i && json_equal(&map->items[i], &map->items[i - 1])) continue;
        Str name = json_string_or(&map->items[i], STR(""));
        if (!name.size || name.data[0] == '/' || strstr(name.data, "../"))
            ok = FAIL(error, STATUS_INVALID, "%s: tensor %s is not in a file of this folder", index_path,
                      map->keys[i].data);
        ok = ok && add_path(paths, arena_printf(arena, "%s/%s", folder, name.data), error);
    }
    arena_free(&scratch);
    return ok;
}

static bool list_shards(Arena *arena, const char *folder, Str prefix, Buffer *paths, Error *error) {
    const char *extension = ".safetensors";
    if (!list_folder(arena, folder, prefix, extension, paths, error)) return false;
    for (size_t i = 0, count = BUFFER_COUNT(paths, const char *); i < count; i++) {
        ShardName shard;
        if (!shard_name_parse(BUFFER_ITEMS(paths, const char *)[i], extension, &shard)) continue;
        for (int number = 2; number <= shard.count; number++)
            if (!add_path(paths, shard_path(arena, shard, number, extension), error)) return false;
    }
    return true;
}

bool model_folder_safetensors(Arena *arena, const char *folder, Buffer *paths, Error *error) {
    const char *index = arena_printf(arena, "%s/model.safetensors.index.json", folder);
    const char *single = arena_printf(arena, "%s/model.safetensors", folder);
    if (!index || !single) return FAIL_NO_MEMORY(error);
    if (!file_exists(index))
        return list_shards(arena, folder, STR("model"), paths, error) &&
               (paths->size || list_shards(arena, folder, STR(""), paths, error));
    if (!read_index(arena, folder, index, paths, error)) return false;

    // Converters sometimes copy the index of the shards that they started from.
    for (size_t i = 0; i < BUFFER_COUNT(paths, const char *); i++)
        if (file_exists(BUFFER_ITEMS(paths, const char *)[i])) return true;
    const char *first_listed = BUFFER_ITEMS(paths, const char *)[0];
    buffer_truncate(paths, 0);
    if (file_exists(single)) return add_path(paths, single, error);
    return list_shards(arena, folder, STR("model"), paths, error) &&
           (paths->size || add_path(paths, first_listed, error)); // to be reported as missing
}

// Such as Q4_K_M or IQ2_XS.
static bool names_a_quant(const char *name) {
    for (const char *at = name; (at = strpbrk(at, "Qq")); at++)
        if (at[1] >= '1' && at[1] <= '8' && at[2] == '_') return true;
    return false;
}

bool gguf_is_companion(const char *name) {
    // A model that was quantized with an importance matrix may say so too.
    bool is_importance =
        (strncasecmp(name, "imatrix", 7) == 0 || strcasestr(name, "imatrix.gguf")) && !names_a_quant(name);
    return is_importance || strcasestr(name, "mmproj") || strncasecmp(name, "mtp-", 4) == 0;
}

bool model_folder_ggufs(Arena *arena, const char *folder, Buffer *paths, Error *error) {
    if (!list_folder(arena, folder, STR(""), ".gguf", paths, error)) return false;
    const char **items = BUFFER_ITEMS(paths, const char *);
    size_t kept = 0;
    for (size_t i = 0; i < BUFFER_COUNT(paths, const char *); i++)
        if (!gguf_is_companion(items[i] + strlen(folder) + 1)) items[kept++] = items[i];
    buffer_truncate(paths, kept * sizeof *items);
    return true;
}
