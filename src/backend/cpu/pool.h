// Threads that share out a numbered list of items. A run waits for its items and not for threads, so a thread that the
// system has put aside holds nobody up unless it is in the middle of an item.
#pragma once

#include "base/error.h"

typedef struct Pool Pool;

// Does items [begin, end). No two calls at once have the same `thread`, which is below the pool's thread count.
typedef void PoolWork(void *context, int thread, int begin, int end);

Pool *pool_create(int thread_count, Error *error); // the caller of a run counts as one
void pool_destroy(Pool *pool);

// For items of like cost. Threads take long stretches first and short ones last.
void pool_run(Pool *pool, int item_count, PoolWork *work, void *context);

// For items of unlike cost, which threads take one by one.
void pool_run_singly(Pool *pool, int item_count, PoolWork *work, void *context);
