// What the doctor finds. Lines are printed as they come, and never hold a path, a name or an error's own words, so
// that the whole can be pasted in public.
#pragma once

#include "base/buffer.h"

#include <stdio.h>

typedef enum { VERDICT_OK, VERDICT_SKIPPED, VERDICT_WARNING, VERDICT_FAILED } Verdict;

typedef struct {
    FILE *stream;
    Buffer advice;
    int warnings, failures;
} Report;

PRINTF_LIKE(3) void report_fact(Report *report, const char *subject, const char *format, ...);
PRINTF_LIKE(4) void report_check(Report *report, Verdict verdict, const char *check, const char *format, ...);
PRINTF_LIKE(2) void report_advise(Report *report, const char *format, ...); // the same advice is given once

// A failed check. The error's message, which may name files, goes to standard error instead.
void report_error(Report *report, const char *check, const Error *error);

void report_finish(Report *report); // prints the advice and the outcome, and frees the report
