// How much of a file the system holds in its page cache.
#pragma once

#include "support/testing.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

// Counts whole pages. `offset` is the start of one.
static inline size_t cached_bytes(int descriptor, size_t offset, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), pages = CEIL_DIV(size, page), count = 0;
    unsigned char *is_cached = calloc(pages, 1);
    void *mapped = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, (off_t)offset);
    assert_true(is_cached && mapped != MAP_FAILED);
    assert_int_equal(mincore(mapped, size, (void *)is_cached), 0);
    munmap(mapped, size);
    for (size_t i = 0; i < pages; i++) count += is_cached[i] & 1;
    free(is_cached);
    return count * page;
}
