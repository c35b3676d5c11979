// Memory straight from the system. It is zeroed, and takes no RAM until it is touched.
#pragma once

#include "base/common.h"
#include "base/error.h"

// Huge pages make long or strided reads faster, but are touched 2 MiB at a time.
void *pages_map(size_t size, bool huge, Error *error);
void pages_unmap(void *pages, size_t size); // takes NULL

#define HUGE_PAGE_BYTES (2 * MIB)

// For a large allocation that is about to be filled, which takes far fewer page faults with huge pages.
void pages_prefer_huge(void *memory, size_t size);
