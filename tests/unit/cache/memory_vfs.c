// SQLite's view of a MemoryDisk, with the locks and the shared memory that its write-ahead log needs.
#include "memory_disk.h"
#include "support/testing.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    sqlite3_file base;
    MemoryDisk *disk;
    DiskFile *file;
    int lock;
    bool uses_regions;
    unsigned region_locks;
} Connection;

#define CONNECTION(handle) ((Connection *)(handle))

static int translate(int result) {
    return result == 0 ? SQLITE_OK : result == -ENOSPC ? SQLITE_FULL : SQLITE_IOERR;
}

static int file_read(sqlite3_file *handle, void *out, int size, sqlite3_int64 offset) {
    if (disk_call(CONNECTION(handle)->disk, false)) return SQLITE_IOERR_READ;
    const Buffer *data = &CONNECTION(handle)->file->data;
    size_t present = MIN((size_t)size, data->size - MIN(data->size, (size_t)offset));
    if (present) memcpy(out, data->data + offset, present);
    memset((char *)out + present, 0, (size_t)size - present);
    return present == (size_t)size ? SQLITE_OK : SQLITE_IOERR_SHORT_READ;
}

static int file_write(sqlite3_file *handle, const void *data, int size, sqlite3_int64 offset) {
    Connection *connection = CONNECTION(handle);
    int result = disk_call(connection->disk, true);
    return translate(result ? result
                            : disk_write(connection->disk, connection->file, (size_t)offset, data, (size_t)size));
}

static int file_truncate(sqlite3_file *handle, sqlite3_int64 size) {
    int result = disk_call(CONNECTION(handle)->disk, true);
    if (result == 0) disk_resize(CONNECTION(handle)->disk, CONNECTION(handle)->file, (size_t)size);
    return translate(result);
}

static int file_sync(sqlite3_file *handle, int flags) {
    (void)flags;
    DiskFile *file = CONNECTION(handle)->file;
    if (disk_call(CONNECTION(handle)->disk, true)) return SQLITE_IOERR_FSYNC;
    disk_sync(file);
    file->is_durably_linked |= file->is_linked; // SQLite's own VFS syncs the folder of a new journal
    return SQLITE_OK;
}

static int file_size(sqlite3_file *handle, sqlite3_int64 *size) {
    *size = (sqlite3_int64)CONNECTION(handle)->file->data.size;
    return translate(disk_call(CONNECTION(handle)->disk, false));
}

static int file_lock(sqlite3_file *handle, int level) {
    Connection *connection = CONNECTION(handle);
    DiskFile *file = connection->file;
    if (level <= connection->lock) return SQLITE_OK;
    if (file->is_exclusive || (level == SQLITE_LOCK_EXCLUSIVE && file->readers > 1) ||
        (level > SQLITE_LOCK_SHARED && connection->lock == SQLITE_LOCK_SHARED && file->is_locked))
        return SQLITE_BUSY;
    file->readers += connection->lock == SQLITE_LOCK_NONE;
    file->is_locked |= level > SQLITE_LOCK_SHARED;
    file->is_exclusive = level == SQLITE_LOCK_EXCLUSIVE;
    connection->lock = level;
    return SQLITE_OK;
}

static int file_unlock(sqlite3_file *handle, int level) {
    Connection *connection = CONNECTION(handle);
    if (level >= connection->lock) return SQLITE_OK;
    if (connection->lock > SQLITE_LOCK_SHARED) connection->file->is_locked = connection->file->is_exclusive = false;
    connection->file->readers -= level == SQLITE_LOCK_NONE;
    connection->lock = level;
    return SQLITE_OK;
}

static int file_is_reserved(sqlite3_file *handle, int *is_reserved) {
    *is_reserved = CONNECTION(handle)->file->is_locked;
    return SQLITE_OK;
}

static int file_control(sqlite3_file *handle, int operation, void *argument) {
    if (operation != SQLITE_FCNTL_HAS_MOVED) return SQLITE_NOTFOUND;
    *(int *)argument = !CONNECTION(handle)->file->is_linked;
    return SQLITE_OK;
}

static int file_sector_size(sqlite3_file *handle) {
    (void)handle;
    return 512;
}

static int file_characteristics(sqlite3_file *handle) {
    (void)handle;
    return SQLITE_IOCAP_POWERSAFE_OVERWRITE;
}

static int region_map(sqlite3_file *handle, int index, int size, int extends, void volatile **region) {
    Connection *connection = CONNECTION(handle);
    DiskFile *file = connection->file;
    assert_true(index < DISK_REGIONS_MAX);
    file->region_users += !connection->uses_regions;
    connection->uses_regions = true;
    if (!file->regions[index] && extends) file->regions[index] = calloc(1, (size_t)size);
    *region = file->regions[index];
    return SQLITE_OK;
}

static int region_lock(sqlite3_file *handle, int first, int count, int flags) {
    Connection *connection = CONNECTION(handle);
    int *locks = connection->file->region_locks;
    for (int i = first; flags & SQLITE_SHM_LOCK && i < first + count; i++)
        if (!(connection->region_locks >> i & 1) && (flags & SQLITE_SHM_EXCLUSIVE ? locks[i] != 0 : locks[i] < 0))
            return SQLITE_BUSY;
    for (int i = first; i < first + count; i++) {
        bool is_held = connection->region_locks >> i & 1;
        if (is_held == ((flags & SQLITE_SHM_LOCK) != 0)) continue;
        connection->region_locks ^= 1U << i;
        if (is_held)
            locks[i] = MAX(locks[i] - 1, 0);
        else
            locks[i] = flags & SQLITE_SHM_EXCLUSIVE ? -1 : locks[i] + 1;
    }
    return SQLITE_OK;
}

static void region_barrier(sqlite3_file *handle) {
    (void)handle;
}

static int region_unmap(sqlite3_file *handle, int deletes) {
    (void)deletes;
    Connection *connection = CONNECTION(handle);
    region_lock(handle, 0, SQLITE_SHM_NLOCK, SQLITE_SHM_UNLOCK);
    connection->file->region_users -= connection->uses_regions;
    connection->uses_regions = false;
    for (int i = 0; connection->file->region_users == 0 && i < DISK_REGIONS_MAX; i++) {
        free(connection->file->regions[i]);
        connection->file->regions[i] = NULL;
    }
    return SQLITE_OK;
}

static int file_close(sqlite3_file *handle) {
    file_unlock(handle, SQLITE_LOCK_NONE);
    disk_close(CONNECTION(handle)->disk, CONNECTION(handle)->file);
    return SQLITE_OK;
}

static const sqlite3_io_methods file_methods = {
    .iVersion = 2,
    .xClose = file_close,
    .xRead = file_read,
    .xWrite = file_write,
    .xTruncate = file_truncate,
    .xSync = file_sync,
    .xFileSize = file_size,
    .xLock = file_lock,
    .xUnlock = file_unlock,
    .xCheckReservedLock = file_is_reserved,
    .xFileControl = file_control,
    .xSectorSize = file_sector_size,
    .xDeviceCharacteristics = file_characteristics,
    .xShmMap = region_map,
    .xShmLock = region_lock,
    .xShmBarrier = region_barrier,
    .xShmUnmap = region_unmap,
};

static int vfs_open(sqlite3_vfs *vfs, const char *path, sqlite3_file *handle, int flags, int *out_flags) {
    MemoryDisk *disk = vfs->pAppData;
    handle->pMethods = NULL;
    if (!path) return SQLITE_CANTOPEN; // the store keeps its temporary data in memory
    bool is_new = !disk_find(disk, path);
    if ((is_new && !(flags & SQLITE_OPEN_CREATE)) || disk_call(disk, is_new)) return SQLITE_CANTOPEN;
    *CONNECTION(handle) = (Connection){.base = {&file_methods}, .disk = disk, .file = disk_open(disk, path)};
    if (out_flags) *out_flags = flags;
    return SQLITE_OK;
}

static int vfs_delete(sqlite3_vfs *vfs, const char *path, int syncs_folder) {
    MemoryDisk *disk = vfs->pAppData;
    if (disk_call(disk, true)) return SQLITE_IOERR_DELETE;
    DiskFile *file = disk_find(disk, path);
    if (!file) return SQLITE_IOERR_DELETE_NOENT;
    (syncs_folder ? disk_delete_file : disk_unlink)(disk, file);
    return SQLITE_OK;
}

static int vfs_access(sqlite3_vfs *vfs, const char *path, int flags, int *exists) {
    (void)flags;
    const DiskFile *file = disk_find(vfs->pAppData, path);
    *exists = file && file->data.size;
    return translate(disk_call(vfs->pAppData, false));
}

static int vfs_full_path(sqlite3_vfs *vfs, const char *path, int size, char *out) {
    (void)vfs;
    snprintf(out, (size_t)size, "%s", path);
    return SQLITE_OK;
}

static int vfs_sleep(sqlite3_vfs *vfs, int microseconds) {
    (void)vfs;
    return microseconds;
}

void disk_register_vfs(MemoryDisk *disk) {
    disk->vfs = *sqlite3_vfs_find(NULL);
    disk->vfs.zName = disk->table.sqlite_vfs = "memory-disk";
    disk->vfs.szOsFile = sizeof(Connection);
    disk->vfs.pAppData = disk;
    disk->vfs.xOpen = vfs_open;
    disk->vfs.xDelete = vfs_delete;
    disk->vfs.xAccess = vfs_access;
    disk->vfs.xFullPathname = vfs_full_path;
    disk->vfs.xSleep = vfs_sleep;
    assert_int_equal(sqlite3_vfs_register(&disk->vfs, 0), SQLITE_OK);
    // The log's salts come from SQLite's generator, which must follow the seed too.
    sqlite3_test_control(SQLITE_TESTCTRL_PRNG_SEED, (int)(random_bits(&disk->random) >> 33 | 1), NULL);
}
