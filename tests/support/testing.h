// What every unit test includes. Tests run from the repository's root.
#pragma once

#include "base/error.h"
#include "base/str.h"
#include "support/random.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define KINDLING "tests/models/kindling"
#define EXIT_SKIPPED 77

#define TEST(name) static void name(__attribute__((unused)) void **state)

#define assert_ok(result, error)                                                                                       \
    do {                                                                                                               \
        if (!(result)) {                                                                                               \
            fail_msg("%s", (error).message);                                                                           \
            __builtin_unreachable();                                                                                   \
        }                                                                                                              \
    } while (0)

#define assert_contains(text, part)                                                                                    \
    do {                                                                                                               \
        if (!strstr(text, part)) fail_msg("\"%s\" lacks \"%s\"", text, part);                                          \
    } while (0)

#define assert_str(actual, expected)                                                                                   \
    do {                                                                                                               \
        Str actual_str = (actual);                                                                                     \
        if (!str_is(actual_str, expected)) fail_msg("\"%.*s\" is not \"%s\"", STR_ARGS(actual_str), expected);         \
    } while (0)
