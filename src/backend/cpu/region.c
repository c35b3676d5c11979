#include "backend/cpu/region.h"

#define ALIGNMENT ((size_t)64)
#define SMALLEST_MAPPING (256 * MIB)

// Stands at the start of its own pages.
typedef struct Mapping {
    struct Mapping *older;
    size_t used, size;
} Mapping;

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
