#include "base/log.h"

#include "base/file.h"
#include "base/utf8.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static _Atomic LogLevel lowest_level = LOG_INFO;
static char file_path[PATH_MAX], older_path[PATH_MAX]; // empty without a file

void log_set_level(LogLevel lowest_shown) {
    lowest_level = lowest_shown;
}

static int open_file(void) {
    return open(file_path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
}

bool log_to_file(const char *folder, const char *name, Error *error) {
    if (!file_make_folders(folder, 0700, error)) return false;
    if (snprintf(older_path, sizeof older_path, "%s/%s.1.log", folder, name) >= (int)sizeof older_path)
        return FAIL(error, STATUS_TOO_LARGE, "%s: the path is too long", folder);
    snprintf(file_path, sizeof file_path, "%s/%s.log", folder, name);
    int file = open_file();
    if (file < 0) {
        error_set(error, STATUS_IO, "%s: %s", file_path, strerror(errno));
        file_path[0] = '\0';
        return false;
    }
    close(file);
    return true;
}

// Of the writers that find the file full, one gets the lock while it still has its name.
static void rotate_if_full(int file) {
    struct stat opened, named;
    if (fstat(file, &opened) != 0 || opened.st_size < LOG_FILE_BYTES_MAX || flock(file, LOCK_EX | LOCK_NB) != 0) return;
    if (stat(file_path, &named) == 0 && named.st_ino == opened.st_ino) rename(file_path, older_path);
}

// Opened for each line, so that it follows another process's rotation. A line that cannot be written is dropped.
static void write_to_file(Buffer *line, size_t stamp_size) {
    int file = open_file();
    if (file < 0) return;
    char process[24];
    size_t process_size = (size_t)snprintf(process, sizeof process, " [%d]", (int)getpid());
    const struct iovec parts[] = {
        {line->data, stamp_size}, {process, process_size}, {line->data + stamp_size, line->size - stamp_size}};
    if (writev(file, parts, COUNT_OF(parts)) > 0) rotate_if_full(file);
    close(file);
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
    if (!line.failed && file_path[0]) write_to_file(&line, strlen(stamp));
    if (!line.failed) fwrite(line.data, 1, line.size, stderr);
    buffer_free(&line);
}
