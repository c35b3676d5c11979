#include "backend/cpu/region.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#define ALIGNMENT ((size_t)64)
#define SMALLEST_MAPPING (256 * MIB)

// Stands at the start of its own pages.
typedef struct Mapping {
    struct Mapping *older;
    size_t used, size;
} Mapping;

void *pages_map(size_t size, bool huge, Error *error) {
    void *pages = mmap(NULL, MAX(size, 1), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return FAIL_NULL(error, STATUS_NO_MEMORY, "cannot allocate %zu bytes: %s", size, strerror(errno));
#ifdef MADV_HUGEPAGE
    madvise(pages, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE); // only a wish
#else
    (void)huge;
#endif
    return pages;
}

void pages_unmap(void *pages, size_t size) {
    if (pages) munmap(pages, MAX(size, 1));
}

void *region_alloc(Region *region, size_t size, Error *error) {
    size = ROUND_UP(size, ALIGNMENT);
    Mapping *mapping = region->newest;
    if (!mapping || size > mapping->size - mapping->used) {
        size_t mapping_size = MAX(size + ALIGNMENT, SMALLEST_MAPPING);
        mapping = pages_map(mapping_size, region->huge, error);
        if (!mapping) return NULL;
        *mapping = (Mapping){.older = region->newest, .used = ALIGNMENT, .size = mapping_size};
        region->newest = mapping;
    }
    mapping->used += size;
    region->used += size;
    return (char *)mapping + mapping->used - size;
}

void region_free(Region *region) {
    for (Mapping *mapping = region->newest, *older; mapping; mapping = older) {
        older = mapping->older;
        pages_unmap(mapping, mapping->size);
    }
    *region = (Region){.huge = region->huge};
}
