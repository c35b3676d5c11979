#include "base/os/file.h"

#include "base/os/io_limit.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <uv.h>

static bool fail_with_errno(Error *error, const char *path) {
    return FAIL(error, errno == ENOENT ? STATUS_NOT_FOUND : STATUS_IO, "%s: %s", path, strerror(errno));
}

bool file_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool file_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

static bool read_to_end(int descriptor, const char *path, size_t size_limit, Buffer *out, Error *error) {
    for (size_t total = 0;;) {
        char chunk[32 * KIB];
        ssize_t got = read(descriptor, chunk, sizeof chunk);
        if (got == 0) return true;
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return fail_with_errno(error, path);
        total += (size_t)got;
        if (total > size_limit) return FAIL(error, STATUS_TOO_LARGE, "%s: larger than %zu bytes", path, size_limit);
        buffer_append(out, chunk, (size_t)got);
        if (out->failed) return FAIL_NO_MEMORY(error);
    }
}

bool file_read_all(const char *path, size_t size_limit, Buffer *out, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return fail_with_errno(error, path);
    bool ok = read_to_end(descriptor, path, size_limit, out, error);
    close(descriptor);
    return ok;
}

bool file_read_at(int descriptor, const char *path, uint64_t offset, void *out, size_t size, Error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(descriptor, (char *)out + done, MIN(size - done, IO_BYTES_MAX), (off_t)(offset + done));
        if (got == 0) return FAIL(error, STATUS_INVALID, "%s: the file is cut short", path);
        if (got < 0 && errno != EINTR) return fail_with_errno(error, path);
        if (got > 0) done += (size_t)got;
    }
    return true;
}

bool file_make_folders(const char *path, unsigned mode, Error *error) {
    char *partial = strdup(path);
    if (!partial) return FAIL_NO_MEMORY(error);
    bool ok = true;
    for (size_t end = 1, size = strlen(path); ok && end <= size; end++) {
        if (end < size && path[end] != '/') continue;
        partial[end] = '\0';
        if (mkdir(partial, (mode_t)mode) != 0) {
            int cause = errno;
            ok = file_is_folder(partial) || FAIL(error, STATUS_IO, "%s: %s", partial, strerror(cause));
        }
        partial[end] = path[end];
    }
    free(partial);
    return ok;
}

// On macOS, fsync leaves the data in the drive's cache, and libuv makes the call that flushes that too.
bool file_sync(int descriptor) {
    uv_fs_t request;
    int result = uv_fs_fsync(NULL, &request, descriptor, NULL);
    uv_fs_req_cleanup(&request);
    if (result < 0) errno = -result;
    return result == 0;
}

#ifdef __APPLE__

void file_drop_cached(int descriptor, uint64_t offset, uint64_t size) {
    (void)descriptor, (void)offset, (void)size;
}

void file_avoid_cache(int descriptor) {
    fcntl(descriptor, F_NOCACHE, 1);
}

void file_prefetch(int descriptor, uint64_t offset, size_t size) {
    fcntl(descriptor, F_RDADVISE, &(struct radvisory){.ra_offset = (off_t)offset, .ra_count = (int)size});
}

#else

void file_drop_cached(int descriptor, uint64_t offset, uint64_t size) {
    posix_fadvise(descriptor, (off_t)offset, (off_t)size, POSIX_FADV_DONTNEED);
}

void file_avoid_cache(int descriptor) {
    (void)descriptor;
}

void file_prefetch(int descriptor, uint64_t offset, size_t size) {
    posix_fadvise(descriptor, (off_t)offset, (off_t)size, POSIX_FADV_WILLNEED);
}

#endif

bool file_replace(const char *path, const void *bytes, size_t size, Error *error) {
    Buffer temporary = {0};
    buffer_printf(&temporary, "%s.XXXXXX", path);
    if (temporary.failed) return FAIL_NO_MEMORY(error);
    int file = mkstemp(temporary.data);
    bool ok = file >= 0 && write(file, bytes, size) == (ssize_t)size && rename(temporary.data, path) == 0;
    if (!ok) error_set(error, STATUS_IO, "cannot write %s: %s", path, strerror(errno));
    if (file >= 0) close(file);
    if (file >= 0 && !ok) unlink(temporary.data);
    buffer_free(&temporary);
    return ok;
}
