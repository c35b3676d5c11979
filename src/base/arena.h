// Allocations that are freed together. `{0}` is empty. Every function returns NULL, and sets `failed`, when memory
// runs out or `limit` would be passed.
#pragma once

#include "base/error.h"
#include "base/str.h"

typedef struct {
    struct ArenaBlock *newest;
    size_t reserved; // bytes taken from the system
    size_t limit;    // on `reserved`; 0 for none
    bool failed;
} Arena;

#define ARENA_NEW(arena, type, count) ((type *)arena_array(arena, count, sizeof(type)))

void *arena_alloc(Arena *arena, size_t size); // zeroed, and aligned for any type
void *arena_array(Arena *arena, size_t count, size_t item_size);
void *arena_copy(Arena *arena, const void *data, size_t size);
Str arena_str(Arena *arena, Str str); // a NUL-terminated copy; {NULL, 0} on failure
PRINTF_LIKE(2) char *arena_printf(Arena *arena, const char *format, ...);
void arena_free(Arena *arena); // leaves it empty and usable
