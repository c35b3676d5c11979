// Plain file access. Errors name the path.
#pragma once

#include "base/buffer.h"

bool file_exists(const char *path);
bool file_is_folder(const char *path);

// Appends the whole file to `out`; refuses one over `size_limit` bytes.
bool file_read_all(const char *path, size_t size_limit, Buffer *out, Error *error);

// Reads exactly `size` bytes. Safe from several threads on one descriptor.
bool file_read_at(int descriptor, const char *path, uint64_t offset, void *out, size_t size, Error *error);

// Readers see the old content or the new, which is private to the user. A crash of the system may leave neither.
bool file_replace(const char *path, const void *bytes, size_t size, Error *error);

// Makes the folder and any missing parents.
bool file_make_folders(const char *path, unsigned mode, Error *error);

// Waits until what was written is on the medium. Sets errno when it fails.
bool file_sync(int descriptor);

// Asks the system to drop a range of the file from its page cache; a `size` of 0 means to the end. macOS cannot, and
// instead caches nothing of a file after file_avoid_cache, which does nothing elsewhere.
void file_drop_cached(int descriptor, uint64_t offset, uint64_t size);
void file_avoid_cache(int descriptor);

// Asks the system to start reading a short range into its page cache, and does not wait for it.
void file_prefetch(int descriptor, uint64_t offset, size_t size);
