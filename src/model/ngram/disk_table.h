// A table whose rows stay in their files and are read one by one, through the system's page cache. It keeps the files
// open, so it outlives their checkpoint. Reading is safe from several threads.
#pragma once

#include "formats/tensor.h"

typedef struct DiskTable DiskTable;

// The table is the shards' rows, in order.
DiskTable *disk_table_open(const Tensor *const *shards, int count, Error *error);
void disk_table_close(DiskTable *table); // takes NULL

// Rows that are all asked for before the first is read come from the disk side by side.
void disk_table_prefetch(const DiskTable *table, uint64_t row);
bool disk_table_read(const DiskTable *table, uint64_t row, float *out, Error *error);

// Fails if a file has been written since it was opened, so that what was read may be of another model.
bool disk_table_check_unchanged(const DiskTable *table, Error *error);
