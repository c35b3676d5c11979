#include "formats/checkpoint.h"

#include "base/os/file.h"
#include "formats/checkpoint_preview.h"
#include "formats/gguf_reader.h"
#include "formats/model_folder.h"
#include "formats/safetensors.h"
#include "formats/schemes/join.h"

#include <stdlib.h>

#define SETTINGS_BYTES_MAX (16 * MIB)

struct Checkpoint {
    TensorTable table;
    const char *path;
    const Tensor **readable; // the table's entries that have no problem
    size_t readable_count;
    Gguf *gguf;
    const Json *config, *generation_config;
    Checkpoint *mtp; // of a preview
};

static bool open_gguf(Checkpoint *checkpoint, const char *path, Error *error) {
    checkpoint->path = path;
    checkpoint->gguf = gguf_open(&checkpoint->table, path, error);
    return checkpoint->gguf != NULL;
}

bool checkpoint_read_settings(const Checkpoint *checkpoint, const char *name, Arena *arena, const Json **settings,
                              Error *error) {
    const char *path = arena_printf(arena, "%s/%s", checkpoint->path, name);
    *settings = NULL;
    if (!path) return FAIL_NO_MEMORY(error);
    if (!file_exists(path)) return true;
    *settings = json_parse_python_file(arena, path, SETTINGS_BYTES_MAX, error);
    return *settings && (json_is(*settings, JSON_OBJECT) || FAIL(error, STATUS_INVALID, "%s: not an object", path));
}

static bool read_configs(Checkpoint *checkpoint, Scheme *scheme, Error *error) {
    Arena *arena = &checkpoint->table.arena;
    if (!checkpoint_read_settings(checkpoint, "config.json", arena, &checkpoint->config, error)) return false;
    if (!checkpoint->config)
        return FAIL(error, STATUS_NOT_FOUND, "%s: the folder has no config.json", checkpoint->path);
    const Json *modelopt;
    if (!checkpoint_read_settings(checkpoint, SCHEME_MODELOPT_FILE, arena, &modelopt, error)) return false;
    if (!scheme_read(checkpoint->config, modelopt, scheme, error)) {
        error_prefix(error, "%s", checkpoint->path);
        return false;
    }
    return checkpoint_read_settings(checkpoint, "generation_config.json", arena, &checkpoint->generation_config, error);
}

// Some of the text model's weights are optional, so an unreadable one must not pass for an absent one. Stacks of
// experts have names that end in _proj.
static bool is_text_weight(const char *name) {
    return tensor_is_of_text_model(name) &&
           (str_ends_with(str_from(name), STR(".weight")) || str_ends_with(str_from(name), STR("_proj")));
}

static bool refuse_entry(const TensorEntry *entry, Error *error) {
    return FAIL(error, STATUS_UNSUPPORTED, "%s: tensor %s %s", entry->tensor.data.path, entry->tensor.name,
                entry->problem);
}

static bool list_readable(Checkpoint *checkpoint, Error *error) {
    const TensorEntry *entries = BUFFER_ITEMS(&checkpoint->table.entries, TensorEntry);
    size_t count = BUFFER_COUNT(&checkpoint->table.entries, TensorEntry);
    checkpoint->readable = ARENA_NEW(&checkpoint->table.arena, const Tensor *, count);
    if (!checkpoint->readable) return FAIL_NO_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        if (!entries[i].problem) {
            checkpoint->readable[checkpoint->readable_count++] = &entries[i].tensor;
        } else if (is_text_weight(entries[i].tensor.name)) {
            return refuse_entry(&entries[i], error);
        }
    }
    return true;
}

static bool open_safetensors(Checkpoint *checkpoint, const Buffer *paths, Error *error) {
    TensorTable *table = &checkpoint->table;
    for (size_t i = 0; i < BUFFER_COUNT(paths, const char *); i++)
        if (!safetensors_open(table, BUFFER_ITEMS(paths, const char *)[i], error)) return false;
    Scheme scheme;
    return read_configs(checkpoint, &scheme, error) && scheme_join_tensors(&scheme, table, error);
}

static bool open_only_gguf(Checkpoint *checkpoint, Buffer *paths, Error *error) {
    if (!model_folder_ggufs(&checkpoint->table.arena, checkpoint->path, paths, error)) return false;
    const char **items = BUFFER_ITEMS(paths, const char *);
    size_t count = BUFFER_COUNT(paths, const char *);
    if (count == 0)
        return FAIL(error, STATUS_NOT_FOUND, "%s: the folder has no GGUF or safetensors model", checkpoint->path);
    if (count > 1)
        return FAIL(error, STATUS_INVALID, "%s: the folder has %zu GGUF models; name one, such as %s", checkpoint->path,
                    count, items[0]);
    return open_gguf(checkpoint, items[0], error);
}

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

// Naming one set of weights must not load another.
static bool check_listed(const char *path, const Buffer *paths, Error *error) {
    for (size_t i = 0; i < BUFFER_COUNT(paths, const char *); i++)
        if (strcmp(file_name(BUFFER_ITEMS(paths, const char *)[i]), file_name(path)) == 0) return true;
    TensorTable alone = {0};
    if (safetensors_open(&alone, path, error))
        error_set(error, STATUS_INVALID, "%s: not part of the model in its folder", path);
    tensor_table_free(&alone);
    return false;
}

// `weights` is NULL, or the safetensors file by which the folder was named.
static bool open_folder(Checkpoint *checkpoint, Str folder, const char *weights, Error *error) {
    while (folder.size > 1 && folder.data[folder.size - 1] == '/') folder.size--;
    checkpoint->path = arena_str(&checkpoint->table.arena, folder.size ? folder : STR(".")).data;
    if (!checkpoint->path) return FAIL_NO_MEMORY(error);
    Buffer paths = {0};
    bool ok = model_folder_safetensors(&checkpoint->table.arena, checkpoint->path, &paths, error) &&
              (!weights || check_listed(weights, &paths, error)) &&
              (paths.size ? open_safetensors(checkpoint, &paths, error) : open_only_gguf(checkpoint, &paths, error));
    buffer_free(&paths);
    return ok;
}

static bool open_path(Checkpoint *checkpoint, Str path, Error *error) {
    if (!path.data) return FAIL_NO_MEMORY(error);
    if (file_is_folder(path.data)) return open_folder(checkpoint, path, NULL, error);
    bool is_weights = str_ends_with(path, STR(".safetensors"));
    if (!file_exists(path.data) || !(is_weights || str_ends_with(path, STR(".json"))))
        return open_gguf(checkpoint, path.data, error);
    Str folder = str_slice(path, 0, (size_t)(file_name(path.data) - path.data));
    return open_folder(checkpoint, folder, is_weights ? path.data : NULL, error);
}

Checkpoint *checkpoint_open(const char *path, Error *error) {
    Checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    if (open_path(checkpoint, arena_str(&checkpoint->table.arena, str_from(path)), error) &&
        list_readable(checkpoint, error))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

Checkpoint *checkpoint_open_preview(const char *path, const Buffer *safetensors, const RemoteFiles *remote,
                                    Error *error) {
    Checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    checkpoint->table.remote = remote;
    checkpoint->path = arena_str(&checkpoint->table.arena, str_from(path)).data;
    bool ok = (checkpoint->path || FAIL_NO_MEMORY(error)) &&
              (safetensors ? open_safetensors(checkpoint, safetensors, error)
                           : open_gguf(checkpoint, checkpoint->path, error)) &&
              list_readable(checkpoint, error);
    checkpoint->table.remote = NULL;
    if (ok) return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

void checkpoint_adopt_mtp(Checkpoint *preview, Checkpoint *mtp) {
    preview->mtp = mtp;
}

const Checkpoint *checkpoint_adopted_mtp(const Checkpoint *checkpoint) {
    return checkpoint->mtp;
}

void checkpoint_close(Checkpoint *checkpoint) {
    if (!checkpoint) return;
    checkpoint_close(checkpoint->mtp);
    gguf_close(checkpoint->gguf);
    tensor_table_free(&checkpoint->table);
    free(checkpoint);
}

const char *checkpoint_path(const Checkpoint *checkpoint) {
    return checkpoint->path;
}

size_t checkpoint_file_count(const Checkpoint *checkpoint) {
    return BUFFER_COUNT(&checkpoint->table.files, HeldFile);
}

const FileStamp *checkpoint_file_stamp(const Checkpoint *checkpoint, size_t index) {
    return &BUFFER_ITEMS(&checkpoint->table.files, HeldFile)[index].stamp;
}

bool checkpoint_check_unchanged(const Checkpoint *checkpoint, Error *error) {
    for (size_t i = 0; checkpoint && i < checkpoint_file_count(checkpoint); i++) {
        const HeldFile *file = &BUFFER_ITEMS(&checkpoint->table.files, HeldFile)[i];
        if (!file_stamp_check(&file->stamp, file->descriptor, file->path, error)) return false;
    }
    return true;
}

const Tensor *checkpoint_tensor(const Checkpoint *checkpoint, const char *name) {
    const TensorEntry *entry = tensor_table_find(&checkpoint->table, name);
    return entry && !entry->problem ? &entry->tensor : NULL;
}

const Tensor *checkpoint_require_tensor(const Checkpoint *checkpoint, const char *name, Error *error) {
    const TensorEntry *entry = tensor_table_find(&checkpoint->table, name);
    if (!entry) return FAIL_NULL(error, STATUS_INVALID, "the tensor %s is missing", name);
    return !entry->problem || refuse_entry(entry, error) ? &entry->tensor : NULL;
}

bool checkpoint_read_integers(const Checkpoint *checkpoint, const char *name, size_t count, uint64_t *out,
                              Error *error) {
    const TensorEntry *entry = tensor_table_find(&checkpoint->table, name);
    if (!entry) return true;
    if (!entry->is_int64 || entry->tensor.stored_bytes != count * sizeof *out)
        return FAIL(error, STATUS_INVALID, "the tensor %s must be %zu integers of the type I64", name, count);
    const TensorBytes *data = &entry->tensor.data;
    return data->descriptor < 0 ||
           file_read_at(data->descriptor, data->path, data->offset, out, count * sizeof *out, error);
}

size_t checkpoint_tensor_count(const Checkpoint *checkpoint) {
    return checkpoint->readable_count;
}

const Tensor *checkpoint_tensor_at(const Checkpoint *checkpoint, size_t index) {
    return checkpoint->readable[index];
}

const Gguf *checkpoint_gguf(const Checkpoint *checkpoint) {
    return checkpoint->gguf;
}

const Json *checkpoint_config(const Checkpoint *checkpoint) {
    return checkpoint->config;
}

const Json *checkpoint_generation_config(const Checkpoint *checkpoint) {
    return checkpoint->generation_config;
}
