#include "base/log.h"
#include "support/temporary.h"

#include <sys/wait.h>
#include <unistd.h>

enum { WRITERS = 2, LINE_BYTES = 2000, LINES = LOG_FILE_BYTES_MAX / LINE_BYTES * 3 / 4 };

static void write_lines(const char *folder) {
    Error error;
    if (!freopen("/dev/null", "w", stderr) || !log_to_file(folder, "test", &error)) _exit(1);
    for (int i = 0; i < LINES; i++) log_info("%0*d.", LINE_BYTES, i);
    _exit(0);
}

static int count_whole_lines(const Temporary *folder, const char *name) {
    char path[128];
    snprintf(path, sizeof path, "%s/%s", folder->path, name);
    Buffer text = {0};
    Error error;
    assert_ok(file_read_all(path, LOG_FILE_BYTES_MAX + MIB, &text, &error), error);
    int count = 0;
    Str rest = buffer_str(&text);
    for (size_t end; (end = str_find(rest, STR(".\n"))) != STR_NOT_FOUND; count++) {
        assert_int_equal(end - str_find(rest, STR("] ")), LINE_BYTES + 2);
        rest = str_slice(rest, end + 2, rest.size);
    }
    buffer_free(&text);
    return count;
}

TEST(processes_share_the_file_and_rotate_it_once) {
    Temporary folder = temporary_create();
    for (int i = 0; i < WRITERS; i++)
        if (fork() == 0) write_lines(folder.path);
    for (int i = 0; i < WRITERS; i++) {
        int status = 1;
        assert_true(wait(&status) > 0 && status == 0);
    }
    assert_int_equal(count_whole_lines(&folder, "test.1.log") + count_whole_lines(&folder, "test.log"),
                     WRITERS * LINES);
    temporary_destroy(&folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(processes_share_the_file_and_rotate_it_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
