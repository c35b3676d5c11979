#include "formats/tensor_table.h"

#include "base/os/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define WEIGHTS_MAX ((int64_t)1 << 48)
enum { TENSOR_NAME_BYTES = 512 }; // no model has a longer one

// Names what failed downloads and other programs leave where a model should be.
static const char *foreign_content(const ModelFile *file) {
    static const struct {
        const char *start, *what;
    } kinds[] = {
        {"version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull`"},
        {"<!doctype", "an HTML page, not a model; download it again"},
        {"<html", "an HTML page, not a model; download it again"},
        {"<?xml", "an XML page, not a model; download it again"},
        {"PK\3\4", "a ZIP archive or a PyTorch checkpoint; Hearth reads GGUF and safetensors"},
    };
    const char *start = file->start + strspn(file->start, " \t\r\n");
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strncasecmp(start, kinds[i].start, strlen(kinds[i].start)) == 0) return kinds[i].what;
    return NULL;
}

static bool open_on_disk(TensorTable *table, ModelFile *file, Error *error) {
    const char *path = file->path;
    if (BUFFER_COUNT(&table->files, HeldFile) == MODEL_FILES_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "%s: the model has more than %d files", path, MODEL_FILES_MAX);
    if (!buffer_reserve(&table->files, sizeof(HeldFile))) return FAIL_NO_MEMORY(error);

    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a pipe must not make it wait
    if (file->descriptor < 0)
        return FAIL(error, errno == ENOENT ? STATUS_NOT_FOUND : STATUS_IO, "%s: %s", path, strerror(errno));
    HeldFile held = {.path = file->path, .descriptor = file->descriptor};
    bool is_stamped = file_stamp_take(held.descriptor, path, &held.stamp, error);
    buffer_append(&table->files, &held, sizeof held);
    if (!is_stamped) return false;

    struct stat info;
    if (fstat(file->descriptor, &info) != 0) return FAIL(error, STATUS_IO, "%s: %s", path, strerror(errno));
    file->size = (uint64_t)info.st_size;
    return S_ISREG(info.st_mode) || FAIL(error, STATUS_INVALID, "%s: not a regular file", path);
}

static bool find_remote(const TensorTable *table, const char *path, uint64_t *size) {
    return table->remote && table->remote->find(table->remote->context, path, size);
}

bool tensor_table_has_file(const TensorTable *table, const char *path) {
    uint64_t size;
    return find_remote(table, path, &size) || file_exists(path);
}

bool model_file_read(const ModelFile *file, uint64_t offset, void *out, size_t size, Error *error) {
    if (file->remote) return file->remote->read(file->remote->context, file->path, offset, out, size, error);
    return file_read_at(file->descriptor, file->path, offset, out, size, error);
}

bool tensor_table_open_file(TensorTable *table, const char *path, ModelFile *file, Error *error) {
    *file = (ModelFile){.path = arena_str(&table->arena, str_from(path)).data, .descriptor = -1};
    if (!file->path) return FAIL_NO_MEMORY(error);
    if (find_remote(table, path, &file->size))
        file->remote = table->remote;
    else if (!open_on_disk(table, file, error))
        return false;
    if (file->size == 0) return FAIL(error, STATUS_INVALID, "%s: the file is empty", path);
    if (!model_file_read(file, 0, file->start, MIN(file->size, sizeof file->start - 1), error)) return false;
    const char *foreign = foreign_content(file);
    return !foreign || FAIL(error, STATUS_INVALID, "%s: this is %s", path, foreign);
}

bool tensor_count_rows(Tensor *tensor) {
    int64_t extent = 1; // empty dimensions do not count, so that they cannot hide a huge one
    tensor->rows = tensor->columns = 1;
    for (int i = 0; i < tensor->rank; i++) {
        int64_t size = tensor->shape[i];
        if (size < 0 || size > WEIGHTS_MAX / extent) return false;
        extent *= MAX(size, 1);
        tensor->rows *= tensor->columns;
        tensor->columns = size;
    }
    return true;
}

bool tensor_table_add(TensorTable *table, const ModelFile *file, const TensorEntry *entry, Error *error) {
    const Tensor *tensor = &entry->tensor;
    if (tensor->data.offset > file->size || tensor->stored_bytes > file->size - tensor->data.offset)
        return FAIL(error, STATUS_INVALID, "%s: the file is cut short: tensor %s lies past its %" PRIu64 " bytes",
                    file->path, tensor->name, file->size);
    if (BUFFER_COUNT(&table->entries, TensorEntry) == MODEL_TENSORS_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "%s: more than %d tensors", file->path, MODEL_TENSORS_MAX);
    TensorEntry placed = *entry;
    placed.tensor.data.path = file->path;
    placed.tensor.data.descriptor = file->descriptor;
    buffer_append(&table->entries, &placed, sizeof placed);
    return !table->entries.failed || FAIL_NO_MEMORY(error);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const TensorEntry *)left)->tensor.name, ((const TensorEntry *)right)->tensor.name);
}

bool tensor_table_sort(TensorTable *table, Error *error) {
    TensorEntry *entries = BUFFER_ITEMS(&table->entries, TensorEntry);
    size_t count = BUFFER_COUNT(&table->entries, TensorEntry);
    if (count == 0) return true;
    qsort(entries, count, sizeof *entries, compare_names);
    for (size_t i = 1; i < count; i++) {
        const Tensor *tensor = &entries[i].tensor;
        if (compare_names(&entries[i - 1], &entries[i]) == 0)
            return FAIL(error, STATUS_INVALID, "%s: the model has two tensors named %s", tensor->data.path,
                        tensor->name);
    }
    return true;
}

TensorEntry *tensor_table_find(const TensorTable *table, const char *name) {
    TensorEntry key = {.tensor.name = name};
    size_t count = BUFFER_COUNT(&table->entries, TensorEntry);
    return count ? bsearch(&key, table->entries.data, count, sizeof key, compare_names) : NULL;
}

bool tensor_table_join_factors(TensorTable *table, Tensor *tensor, const TensorEntry *source, float unit,
                               Error *error) {
    const Tensor *values = &source->tensor;
    int64_t count = values->rows * values->columns;
    if (source->problem || values->layout.code_bits || (count != 1 && (tensor->rank != 3 || count != tensor->shape[0])))
        return FAIL(error, STATUS_INVALID, "%s: tensor %s is not one float for each matrix of %s", values->data.path,
                    values->name, tensor->name);
    float *factors = ARENA_NEW(&table->arena, float, (size_t)count);
    if (!factors) return FAIL_NO_MEMORY(error);
    if (!table->remote && !tensor_read_floats(values, 0, values->rows, factors, error)) return false;
    for (int64_t i = 0; i < count; i++) factors[i] *= unit;
    tensor->factors = factors;
    tensor->factor_rows = tensor->rows / count;
    return true;
}

TensorEntry *tensor_table_find_ending(const TensorTable *table, const char *name, size_t cut, const char *ending) {
    char other[TENSOR_NAME_BYTES];
    size_t kept = strlen(name) - cut;
    if (kept + strlen(ending) >= sizeof other) return NULL;
    snprintf(other, sizeof other, "%.*s%s", (int)kept, name, ending);
    return tensor_table_find(table, other);
}

TensorEntry *tensor_table_find_beside(const TensorTable *table, const char *weight_name, const char *part) {
    if (!str_ends_with(str_from(weight_name), STR(".weight"))) return NULL;
    return tensor_table_find_ending(table, weight_name, strlen("weight"), part);
}

void tensor_table_free(TensorTable *table) {
    for (size_t i = 0; i < BUFFER_COUNT(&table->files, HeldFile); i++)
        close(BUFFER_ITEMS(&table->files, HeldFile)[i].descriptor);
    buffer_free(&table->files);
    buffer_free(&table->entries);
    arena_free(&table->arena);
}

bool shard_name_parse(const char *path, const char *extension, ShardName *shard) {
    static const char form[] = "-#####-of-#####";
    Str whole = str_from(path);
    size_t ending = strlen(form) + strlen(extension);
    if (whole.size < ending || !str_ends_with(whole, str_from(extension))) return false;
    const char *numbers = path + whole.size - ending;
    for (size_t i = 0; form[i]; i++)
        if (form[i] == '#' ? numbers[i] < '0' || numbers[i] > '9' : numbers[i] != form[i]) return false;
    *shard = (ShardName){str_slice(whole, 0, whole.size - ending), (int)strtol(numbers + 1, NULL, 10),
                         (int)strtol(numbers + 10, NULL, 10)};
    return true;
}

const char *shard_path(Arena *arena, ShardName shard, int number, const char *extension) {
    return arena_printf(arena, "%.*s-%05d-of-%05d%s", STR_ARGS(shard.stem), number, shard.count, extension);
}
