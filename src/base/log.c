#include "base/log.h"

#include "base/utf8.h"

#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

static _Atomic LogLevel lowest_level = LOG_INFO;

void log_set_level(LogLevel lowest_shown) {
    lowest_level = lowest_shown;
}

static void append_escaped(Buffer *line, Str text) {
    for (size_t offset = 0; offset < text.size;) {
        size_t start = offset;
        int32_t c = utf8_next(text, &offset);
        if (c >= 0x20 && (c < 0x7f || c >= 0xa0)) {
            buffer_append_str(line, str_slice(text, start, offset));
            continue;
        }
        for (size_t i = start; i < offset; i++) buffer_printf(line, "\\x%02x", (uint8_t)text.data[i]);
    }
}

void log_line(LogLevel level, const char *format, ...) {
    static const char *const labels[] = {[LOG_INFO] = "", [LOG_WARNING] = "warning: ", [LOG_ERROR] = "error: "};
    if (level < lowest_level) return;
    char text[2048], stamp[32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    time_t now = time(NULL);
    struct tm local;
    strftime(stamp, sizeof stamp, "%F %T", localtime_r(&now, &local));
    Buffer line = {0};
    buffer_printf(&line, "%s %s", stamp, labels[level]);
    append_escaped(&line, str_from(text));
    buffer_append_char(&line, '\n');
    if (!line.failed) fwrite(line.data, 1, line.size, stderr);
    buffer_free(&line);
}
