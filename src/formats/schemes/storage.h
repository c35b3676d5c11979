// Reading tensors whose Storage is not plain.
#pragma once

#include "base/os/file.h"
#include "formats/tensor.h"

static inline bool tensor_bytes_read(const TensorBytes *bytes, size_t skip, void *out, size_t size, Error *error) {
    if (!bytes->memory) return file_read_at(bytes->descriptor, bytes->path, bytes->offset + skip, out, size, error);
    memcpy(out, (const char *)bytes->memory + bytes->offset + skip, size);
    return true;
}

static inline bool storage_is_transposed(Storage storage) {
    return storage.kind >= STORAGE_GPTQ;
}

bool storage_is_alike(Storage a, Storage b);

// The extents of a view of a transposed tensor are those of the whole.
int storage_extents(const Tensor *tensor, TensorExtent extents[TENSOR_EXTENTS_MAX]);

// Moves the start of a view down by some rows.
void storage_skip_rows(Tensor *view, int64_t count);

// Writes the codes, scales and offsets of `count` weights from `first` on, counting through the rows. Both are whole
// groups of the layout.
bool storage_read(const Tensor *tensor, size_t first, size_t count, const TensorRows *rows, Error *error);
