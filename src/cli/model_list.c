#include "cli/model_list.h"

#include "base/file.h"
#include "base/log.h"
#include "cli/fetch.h"
#include "formats/model_folder.h"

#include <dirent.h>
#include <stdlib.h>

enum { FOLDER_DEPTH_MAX = 2 }; // as in owner/name/file.gguf

const char *model_id_of(Arena *arena, const char *operand) {
    if (!file_exists(operand)) return operand;
    size_t end = strlen(operand);
    while (end > 1 && operand[end - 1] == '/') end--;
    size_t begin = end;
    while (begin > 0 && operand[begin - 1] != '/') begin--;
    return arena_str(arena, (Str){operand + begin, end - begin}).data;
}

static bool has_safetensors(Arena *arena, const char *folder) {
    Buffer paths = {0};
    Error ignored; // opening it will say more
    bool has_some = !model_folder_safetensors(arena, folder, &paths, &ignored) || paths.size;
    buffer_free(&paths);
    return has_some;
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

// Appends the paths of its GGUF models and of its folders of safetensors.
static void search_folder(Arena *arena, const char *folder, int depth, Buffer *paths) {
    Buffer ggufs = {0};
    Error error;
    if (!model_folder_ggufs(arena, folder, &ggufs, &error)) log_warning("%s", error.message);
    buffer_append_str(paths, buffer_str(&ggufs));
    buffer_free(&ggufs);
    struct dirent **entries;
    int count = depth < FOLDER_DEPTH_MAX ? scandir(folder, &entries, is_visible, alphasort) : -1;
    for (int i = 0; i < count; i++) {
        const char *path = arena_printf(arena, "%s/%s", folder, entries[i]->d_name);
        free(entries[i]);
        if (!path || !file_is_folder(path)) continue;
        if (has_safetensors(arena, path))
            buffer_append(paths, (const void *)&path, sizeof path);
        else
            search_folder(arena, path, depth + 1, paths);
    }
    if (count >= 0) free((void *)entries);
}

static bool add_found(ModelPool *pool, const char *folder, const Buffer *paths, Error *error) {
    size_t before = pool->model_count;
    for (size_t i = 0; i < BUFFER_COUNT(paths, const char *); i++) {
        const char *path = BUFFER_ITEMS(paths, const char *)[i];
        if (!pool_add(pool, path + strlen(folder) + 1, path, error)) log_warning("not served: %s", error->message);
    }
    return pool->model_count > before || FAIL(error, STATUS_NOT_FOUND, "%s holds no model that can be served", folder);
}

static bool add_operand(ModelPool *pool, Arena *arena, const char *operand, Error *error) {
    Buffer paths = {0};
    if (file_is_folder(operand) && !has_safetensors(arena, operand)) search_folder(arena, operand, 0, &paths);
    const char *id = model_id_of(arena, operand);
    size_t found = BUFFER_COUNT(&paths, const char *);
    bool ok;
    if (!id || paths.failed) {
        ok = FAIL_NO_MEMORY(error);
    } else if (found > 1) {
        ok = add_found(pool, operand, &paths, error);
    } else {
        const char *path = found ? BUFFER_ITEMS(&paths, const char *)[0] : fetch_model(arena, operand, false, error);
        ok = path && pool_add(pool, id, path, error);
    }
    buffer_free(&paths);
    return ok;
}

static bool add_section(ModelPool *pool, Arena *arena, Settings *settings, const SettingsFile *file,
                        const Setting *source, Error *error) {
    ServeFlags flags;
    if (!settings_resolve(settings, source->model, arena, &flags, error)) return false;
    const char *path = fetch_model(arena, flags.path, false, error);
    if (path && pool_add(pool, source->model, path, error)) return true;
    settings_file_blame(file, source, error);
    return false;
}

static void warn_of_unused_sections(const ModelPool *pool, const SettingsFile *file) {
    for (const Setting *heading = file->items; heading < file->items + file->count; heading++) {
        if (heading->key || settings_file_find(file, heading->model, "path")) continue;
        Error unknown;
        const PoolModel *meant = pool_find(pool, str_from(heading->model), &unknown);
        if (meant && strcmp(meant->id, heading->model) != 0)
            log_warning("%s, line %d: this section is not used; the model's id is %s", file->path, heading->line,
                        meant->id);
    }
}

bool model_list_fill(ModelPool *pool, const TextList *operands, Settings *settings, Error *error) {
    Arena arena = {0};
    SettingsFile file;
    bool ok = settings_parse(settings, &arena, &file, error);
    for (size_t i = 0; ok && i < operands->count; i++) {
        const Setting *source = settings_file_find(&file, operands->items[i], "path");
        ok = source ? add_section(pool, &arena, settings, &file, source, error)
                    : add_operand(pool, &arena, operands->items[i], error);
    }
    for (size_t i = 0; ok && operands->count == 0 && i < file.count; i++)
        if (file.items[i].key && strcmp(file.items[i].key, "path") == 0)
            ok = add_section(pool, &arena, settings, &file, &file.items[i], error);
    if (ok) warn_of_unused_sections(pool, &file);
    arena_free(&arena);
    return ok;
}
