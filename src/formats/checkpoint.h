// A model's files, whatever their format: tensors by name, and the settings stored with them.
// Opening reads and checks every header; weights stay on disk until they are asked for.
#pragma once

#include "base/json/json.h"
#include "base/os/file_stamp.h"
#include "formats/gguf.h"
#include "formats/tensor.h"

typedef struct Checkpoint Checkpoint;

// `path` is a GGUF file, a folder of safetensors (sharded or not, MLX too), a file in such a folder, or a folder
// with one GGUF model.
Checkpoint *checkpoint_open(const char *path, Error *error);
void checkpoint_close(Checkpoint *checkpoint);

const char *checkpoint_path(const Checkpoint *checkpoint); // the GGUF file, or the folder

// The files that hold tensors, as they were when they were opened.
size_t checkpoint_file_count(const Checkpoint *checkpoint);
const FileStamp *checkpoint_file_stamp(const Checkpoint *checkpoint, size_t index);

// Fails if one has been written since, so that what was read of it may be a mixture. Takes NULL.
bool checkpoint_check_unchanged(const Checkpoint *checkpoint, Error *error);

// A quantized matrix is one tensor, named X.weight, that includes its scales. Tensors that Hearth cannot
// read and the text model does not use, such as integer buffers, count as absent.
const Tensor *checkpoint_tensor(const Checkpoint *checkpoint, const char *name); // NULL if absent
const Tensor *checkpoint_require_tensor(const Checkpoint *checkpoint, const char *name, Error *error);
size_t checkpoint_tensor_count(const Checkpoint *checkpoint);
const Tensor *checkpoint_tensor_at(const Checkpoint *checkpoint, size_t index); // in the order of their names

// Reads a tensor of exactly `count` 64-bit integers. It leaves `out` as it is if there is none of that name, or if the
// file is not on disk yet.
bool checkpoint_read_integers(const Checkpoint *checkpoint, const char *name, size_t count, uint64_t *out,
                              Error *error);

const Gguf *checkpoint_gguf(const Checkpoint *checkpoint);              // NULL for a folder of safetensors
const Json *checkpoint_config(const Checkpoint *checkpoint);            // config.json; NULL for GGUF
const Json *checkpoint_generation_config(const Checkpoint *checkpoint); // generation_config.json; NULL if absent

// Parses another JSON object in a folder of safetensors. `*settings` is NULL if there is no such file.
bool checkpoint_read_settings(const Checkpoint *checkpoint, const char *name, Arena *arena, const Json **settings,
                              Error *error);
