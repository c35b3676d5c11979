// Memory straight from the system. It is zeroed, and takes no RAM until it is touched.
#pragma once

#include "base/common.h"
#include "base/error.h"

// Huge pages make long or strided reads faster, but are touched 2 MiB at a time.
void *pages_map(size_t size, bool huge, Error *error);
void pages_unmap(void *pages, size_t size);

// Allocations that are freed together, each aligned to a cache line. `{0}` is empty.
typedef struct {
    struct Mapping *newest;
    bool huge;
    size_t used; // bytes handed out
} Region;

void *region_alloc(Region *region, size_t size, Error *error);
void region_free(Region *region);
