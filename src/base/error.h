// How library code reports failure: return false or NULL, and fill the caller's Error.
#pragma once

#include <stdbool.h>

typedef enum {
    STATUS_OK,
    STATUS_INVALID,     // malformed input
    STATUS_UNSUPPORTED, // well-formed input that Hearth does not handle
    STATUS_NOT_FOUND,
    STATUS_TOO_LARGE, // past a stated limit
    STATUS_BUSY,      // may work later
    STATUS_NO_MEMORY,
    STATUS_IO,
    STATUS_COMPUTE,     // a step failed; the next one may work
    STATUS_DEVICE_LOST, // no later step can work
} Status;

typedef struct {
    Status status;
    char message[512]; // names the cause; always valid UTF-8
} Error;

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

PRINTF_LIKE(3) void error_set(Error *error, Status status, const char *format, ...);

// Puts "PREFIX: " before the message, to name the file or field that it is about.
PRINTF_LIKE(2) void error_prefix(Error *error, const char *format, ...);

// For `return FAIL(error, STATUS_INVALID, "...")`. Macros, so that analysers see the constant result.
#define FAIL(...) (error_set(__VA_ARGS__), false)
#define FAIL_NULL(...) (error_set(__VA_ARGS__), (void *)0)
#define FAIL_NO_MEMORY(error) FAIL(error, STATUS_NO_MEMORY, "out of memory")
