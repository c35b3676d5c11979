// What the readers of model files share: the open files, and the tensors found in them.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/os/file_stamp.h"
#include "formats/tensor.h"

enum { MODEL_FILES_MAX = 1000, MODEL_TENSORS_MAX = 1 << 20 };

// Files that are not on disk yet, by the paths that they will have. Only their headers are read.
typedef struct {
    void *context;
    bool (*find)(void *context, const char *path, uint64_t *size); // false for any other file
    bool (*read)(void *context, const char *path, uint64_t offset, void *out, size_t size, Error *error);
} RemoteFiles;

typedef struct {
    const char *path;
    const RemoteFiles *remote; // NULL for a file on disk
    int descriptor;            // -1 for a remote one
    uint64_t size;
    char start[64]; // the first bytes, padded with NULs
} ModelFile;

// The types of safetensors that quantized matrices are made of.
typedef enum { DTYPE_OTHER, DTYPE_FLOAT, DTYPE_U32, DTYPE_I32, DTYPE_U8, DTYPE_I8, DTYPE_E4M3, DTYPE_E8M0 } Dtype;

typedef struct {
    Tensor tensor;
    Dtype dtype;         // in safetensors. With DTYPE_OTHER the tensor's shape is not set
    const char *problem; // NULL, or why Hearth cannot read it: "has the type I64, which ..."
    bool is_int64;
} TensorEntry;

typedef struct {
    const char *path;
    int descriptor;
    FileStamp stamp; // from before its first read
} HeldFile;

typedef struct {
    Arena arena;               // names and paths
    Buffer entries;            // TensorEntry items
    Buffer files;              // HeldFile items
    const RemoteFiles *remote; // may be NULL
} TensorTable;

// The file stays open until the table is freed. Refuses what no reader could take, such as an empty file or a web page.
bool tensor_table_open_file(TensorTable *table, const char *path, ModelFile *file, Error *error);
bool tensor_table_has_file(const TensorTable *table, const char *path);
bool model_file_read(const ModelFile *file, uint64_t offset, void *out, size_t size, Error *error);

// Sets `rows` and `columns` from the shape. False if a dimension is negative, or the size is beyond any file.
bool tensor_count_rows(Tensor *tensor);

// Refuses an entry whose stored bytes do not all lie in `file`.
bool tensor_table_add(TensorTable *table, const ModelFile *file, const TensorEntry *entry, Error *error);

// Sorts the entries by name, for tensor_table_find. Refuses two with one name; sharing bytes is allowed.
bool tensor_table_sort(TensorTable *table, Error *error);
TensorEntry *tensor_table_find(const TensorTable *table, const char *name);
TensorEntry *tensor_table_find_beside(const TensorTable *table, const char *weight_name, const char *part); // X.part
// The tensor whose name is `name` without its last `cut` bytes, and then `ending`.
TensorEntry *tensor_table_find_ending(const TensorTable *table, const char *name, size_t cut, const char *ending);

// Gives an NVFP4 tensor the values of `source`, times `unit`, as its factors: one, or one for each matrix of a stack.
bool tensor_table_join_factors(TensorTable *table, Tensor *tensor, const TensorEntry *source, float unit, Error *error);

void tensor_table_free(TensorTable *table);

// Recognises a path that ends in "-00002-of-00005" and then `extension`.
typedef struct {
    Str stem;
    int number, count;
} ShardName;

bool shard_name_parse(const char *path, const char *extension, ShardName *shard);
const char *shard_path(Arena *arena, ShardName shard, int number, const char *extension);
