#include "base/os/pages.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

void *pages_map(size_t size, bool huge, Error *error) {
    void *pages = mmap(NULL, MAX(size, 1), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return FAIL_NULL(error, STATUS_NO_MEMORY, "cannot allocate %zu bytes: %s", size, strerror(errno));
#ifdef MADV_HUGEPAGE
    madvise(pages, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE); // It is only advice, so a failure does not matter.
#else
    (void)huge;
#endif
    return pages;
}

void pages_unmap(void *pages, size_t size) {
    if (pages) munmap(pages, MAX(size, 1));
}

void pages_prefer_huge(void *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    const size_t huge = HUGE_PAGE_BYTES, before = -(uintptr_t)memory % huge;
    if (size >= before + huge) madvise((char *)memory + before, (size - before) / huge * huge, MADV_HUGEPAGE);
#else
    (void)memory;
    (void)size;
#endif
}
