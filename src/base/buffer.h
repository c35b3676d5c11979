// A growing run of bytes, or array of one type. `{0}` is empty.
// A failed allocation sets `failed` and turns later appends into no-ops, so check once, at the end.
#pragma once

#include "base/error.h"
#include "base/str.h"

#include <stdarg.h>

typedef struct {
    char *data; // NULL, or followed by a NUL
    size_t size, capacity;
    bool failed;
} Buffer;

#define BUFFER_ITEMS(buffer, type) ((type *)(void *)(buffer)->data)
#define BUFFER_COUNT(buffer, type) ((buffer)->size / sizeof(type))

bool buffer_reserve(Buffer *buffer, size_t extra);
void *buffer_extend(Buffer *buffer, size_t size); // the added bytes, uninitialised, or NULL
void buffer_append(Buffer *buffer, const void *data, size_t size);
void buffer_append_str(Buffer *buffer, Str str);
void buffer_append_text(Buffer *buffer, const char *text);
void buffer_append_char(Buffer *buffer, char c);
PRINTF_LIKE(2) void buffer_printf(Buffer *buffer, const char *format, ...);
__attribute__((format(printf, 2, 0))) void buffer_vprintf(Buffer *buffer, const char *format, va_list arguments);
void buffer_truncate(Buffer *buffer, size_t size);
void buffer_drop_front(Buffer *buffer, size_t size);
Str buffer_str(const Buffer *buffer); // NUL-terminated, even when empty
void buffer_free(Buffer *buffer);     // leaves it empty and usable
