#include "base/os/parallel.h"

#include "base/common.h"
#include "base/os/host.h"
#include "base/os/thread.h"

#include <stdatomic.h>

enum { HELPERS_MAX = 31 };

typedef struct {
    bool (*work)(void *context, size_t index, Error *error);
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_bool failed;
    Error *error;
} Shared;

static void *take_items(void *argument) {
    Shared *shared = argument;
    Error error;
    for (size_t index; !shared->failed && (index = shared->next++) < shared->count;)
        if (!shared->work(shared->context, index, &error) && !atomic_exchange(&shared->failed, true))
            *shared->error = error;
    return NULL;
}

// Finding it reads several files for each core, which takes as long as some of the work does.
static size_t core_count(void) {
    static atomic_int count;
    if (!count) count = host_core_count();
    return (size_t)count;
}

bool parallel_for(size_t count, bool (*work)(void *context, size_t index, Error *error), void *context, Error *error) {
    Shared shared = {.work = work, .context = context, .count = count, .error = error};
    Thread helpers[HELPERS_MAX];
    size_t started = 0, threads = MIN(MIN(core_count(), HELPERS_MAX + 1), count);
    while (started + 1 < threads && thread_start(&helpers[started], "parallel", take_items, &shared) == 0) started++;
    take_items(&shared);
    while (started) thread_join(&helpers[--started]);
    return !shared.failed;
}
