#include "model/ngram/disk_table.h"

#include "base/arena.h"
#include "base/os/file.h"
#include "base/os/file_stamp.h"
#include "formats/tensor_view.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct TableFile {
    int borrowed, descriptor; // the checkpoint's, and its own
    const char *path;
    FileStamp stamp;
    struct TableFile *older;
} TableFile;

struct DiskTable {
    Arena arena;
    TableFile *newest_file;
    int shard_count;
    struct Shard {
        uint64_t first_row;
        Tensor tensor;
    } shards[];
};

// Points the bytes at the table's own hold on their file.
static bool hold_file(DiskTable *table, TensorBytes *bytes, Error *error) {
    if (!bytes->path) return true;
    TableFile *file = table->newest_file;
    while (file && file->borrowed != bytes->descriptor) file = file->older;
    if (!file) {
        file = ARENA_NEW(&table->arena, TableFile, 1);
        const char *path = arena_str(&table->arena, str_from(bytes->path)).data;
        if (!file || !path) return FAIL_NO_MEMORY(error);
        *file = (TableFile){bytes->descriptor, fcntl(bytes->descriptor, F_DUPFD_CLOEXEC, 0), path,
                            .older = table->newest_file};
        if (file->descriptor < 0) return FAIL(error, STATUS_IO, "cannot keep %s open: %s", path, strerror(errno));
        table->newest_file = file;
        if (!file_stamp_take(file->descriptor, path, &file->stamp, error)) return false;
    }
    bytes->path = file->path;
    bytes->descriptor = file->descriptor;
    return true;
}

static bool hold_tensor(DiskTable *table, Tensor *tensor, Error *error) {
    tensor->name = "of n-grams";
    if (tensor->factors) {
        size_t size = (size_t)CEIL_DIV(tensor->rows, tensor->factor_rows) * sizeof(float);
        tensor->factors = arena_copy(&table->arena, tensor->factors, size);
        if (!tensor->factors) return FAIL_NO_MEMORY(error);
    }
    return hold_file(table, &tensor->data, error) && hold_file(table, &tensor->scales, error) &&
           hold_file(table, &tensor->offsets, error);
}

DiskTable *disk_table_open(const Tensor *const *shards, int count, Error *error) {
    DiskTable *table = calloc(1, sizeof *table + (size_t)count * sizeof *table->shards);
    if (!table) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    table->shard_count = count;
    uint64_t first_row = 0;
    for (int i = 0; i < count; first_row += (uint64_t)shards[i++]->rows) {
        table->shards[i] = (struct Shard){first_row, *shards[i]};
        if (hold_tensor(table, &table->shards[i].tensor, error)) continue;
        disk_table_close(table);
        return NULL;
    }
    return table;
}

void disk_table_close(DiskTable *table) {
    if (!table) return;
    for (const TableFile *file = table->newest_file; file; file = file->older) close(file->descriptor);
    arena_free(&table->arena);
    free(table);
}

static const struct Shard *shard_of(const DiskTable *table, uint64_t row) {
    int low = 0, high = table->shard_count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(table->shards[middle].first_row <= row ? &low : &high) = middle;
    }
    return &table->shards[low];
}

void disk_table_prefetch(const DiskTable *table, uint64_t row) {
    const struct Shard *shard = shard_of(table, row);
    Tensor view = tensor_view_rows(&shard->tensor, (int64_t)(row - shard->first_row), 1);
    TensorExtent extents[TENSOR_EXTENTS_MAX];
    for (int i = 0, count = tensor_extents(&view, extents); i < count; i++)
        file_prefetch(extents[i].at.descriptor, extents[i].at.offset, extents[i].size);
}

bool disk_table_read(const DiskTable *table, uint64_t row, float *out, Error *error) {
    const struct Shard *shard = shard_of(table, row);
    return tensor_read_floats(&shard->tensor, (int64_t)(row - shard->first_row), 1, out, error);
}

bool disk_table_check_unchanged(const DiskTable *table, Error *error) {
    for (const TableFile *file = table->newest_file; file; file = file->older)
        if (!file_stamp_check(&file->stamp, file->descriptor, file->path, error)) return false;
    return true;
}
