#include "base/os/child.h"

#include "base/allowance.h"
#include "base/common.h"
#include "base/os/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <uv.h>

#define REAP_SECONDS 5.0 // a process that is stuck in a driver may never end, even when killed
enum { REAP_POLL_MICROSECONDS = 1000 };

extern char **environ; // NOLINT(readability-redundant-declaration): macOS declares it in no header

static bool find_program(char path[PATH_MAX], Error *error) {
    size_t size = PATH_MAX;
    int result = uv_exepath(path, &size);
    return result == 0 || FAIL(error, STATUS_IO, "the program's own file cannot be found: %s", uv_strerror(result));
}

bool child_program_stamp(FileStamp *stamp, Error *error) {
    char path[PATH_MAX];
    if (!find_program(path, error)) return false;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return FAIL(error, STATUS_IO, "the program's own file cannot be opened: %s", strerror(errno));
    bool ok = file_stamp_take(file, "the program's own file", stamp, error);
    close(file);
    return ok;
}

// Returns 0 or an errno. The child blocks no signal, whichever thread starts it. `input` is -1 to leave the
// standard input and error as they are; otherwise the error is dropped.
static int spawn(const char *path, const char *const *arguments, int input, int output, pid_t *child) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    int cause = posix_spawn_file_actions_init(&actions);
    if (cause) return cause;
    cause = posix_spawnattr_init(&attributes);
    if (!cause) {
        posix_spawnattr_setsigmask(&attributes, &none);
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
        cause = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
        if (!cause && input >= 0) cause = posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
        if (!cause && input >= 0)
            cause = posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
        if (!cause) cause = posix_spawnp(child, path, &actions, &attributes, (char *const *)arguments, environ);
        posix_spawnattr_destroy(&attributes);
    }
    posix_spawn_file_actions_destroy(&actions);
    return cause;
}

// Reads until the child's end closes the pipe. False if that takes too long. What exceeds `capacity` is only counted.
static bool read_answer(int input, int seconds_max, char *answer, size_t capacity, size_t *size) {
    double end_time = clock_seconds() + seconds_max;
    for (char excess[256];;) {
        int ready = poll(&(struct pollfd){input, POLLIN, 0}, 1, (int)(1000 * MAX(end_time - clock_seconds(), 0)));
        if (ready == 0) return false;
        ssize_t count = ready < 0          ? -1
                        : *size < capacity ? read(input, answer + *size, capacity - *size)
                                           : read(input, excess, sizeof excess);
        if (count > 0)
            *size += (size_t)count;
        else if (count == 0 || errno != EINTR)
            return true;
    }
}

// Returns its status, as waitpid gives it.
static int reap(pid_t child) {
    int status = 0;
    double end_time = clock_seconds() + REAP_SECONDS;
    while (waitpid(child, &status, WNOHANG) == 0 && clock_seconds() < end_time) usleep(REAP_POLL_MICROSECONDS);
    return status;
}

static ChildEnd judge(bool has_ended, bool is_whole, int signal_number, int seconds_max, Error *error) {
    if (!has_ended || signal_number == SIGALRM) {
        error_set(error, STATUS_COMPUTE, "it hung, and was ended after %d s",
                  has_ended ? CHILD_STALL_SECONDS : seconds_max);
        return CHILD_HUNG;
    }
    if (is_whole && !signal_number) return CHILD_ANSWERED;
    if (signal_number == SIGINT || signal_number == SIGTERM || signal_number == SIGHUP || signal_number == SIGKILL) {
        error_set(error, STATUS_BUSY, "it was ended by signal %d", signal_number);
        return CHILD_INTERRUPTED;
    }
    if (signal_number)
        error_set(error, STATUS_COMPUTE, "it crashed with signal %d", signal_number);
    else
        error_set(error, STATUS_COMPUTE, "it ended without an answer");
    return CHILD_CRASHED;
}

ChildEnd child_run(const char *const *arguments, int seconds_max, void *answer, size_t answer_size, Error *error) {
    char path[PATH_MAX];
    if (!find_program(path, error)) return CHILD_INTERRUPTED;
    uv_file ends[2];
    pid_t child = 0;
    int cause = -uv_pipe(ends, 0, 0);
    if (!cause) {
        cause = spawn(path, arguments, -1, ends[1], &child);
        close(ends[1]);
        if (cause) close(ends[0]);
    }
    if (cause) {
        error_set(error, STATUS_BUSY, "its process cannot be started: %s", strerror(cause));
        return CHILD_INTERRUPTED;
    }
    size_t size = 0;
    bool has_ended = read_answer(ends[0], seconds_max, answer, answer_size, &size);
    close(ends[0]);
    if (!has_ended) kill(child, SIGKILL);
    int status = reap(child);
    return judge(has_ended, size == answer_size, WIFSIGNALED(status) ? WTERMSIG(status) : 0, seconds_max, error);
}

// Sends the input, and reads the output up to its end. A tool may end without reading all of its input.
static bool converse(int socket, Str input, ToolLimits limits, Buffer *output, Error *error) {
    enum { POLL_MILLISECONDS = 100 };
    double end_time = clock_seconds() + limits.seconds;
    size_t first = output->size;
    for (bool is_sending = true;;) {
        if (!allowance_goes_on(error)) return false;
        if (clock_seconds() > end_time) return FAIL(error, STATUS_TOO_LARGE, "it takes over %d s", limits.seconds);
        poll(&(struct pollfd){socket, POLLIN | (is_sending ? POLLOUT : 0), 0}, 1, POLL_MILLISECONDS);
        if (is_sending) {
            ssize_t sent = send(socket, input.data, input.size, MSG_NOSIGNAL);
            if (sent > 0) input = str_slice(input, (size_t)sent, input.size);
            is_sending = input.size && (sent >= 0 || errno == EAGAIN || errno == EINTR);
            if (!is_sending) shutdown(socket, SHUT_WR);
        }
        char part[16 * KIB];
        ssize_t size = read(socket, part, sizeof part);
        if (size < 0 && (errno == EAGAIN || errno == EINTR)) continue;
        if (size <= 0) return !output->failed || FAIL_NO_MEMORY(error);
        buffer_append(output, part, (size_t)size);
        if (output->size - first > limits.output_bytes)
            return FAIL(error, STATUS_TOO_LARGE, "it gives over %zu KiB", limits.output_bytes / KIB);
    }
}

bool child_run_tool(const char *const *arguments, Str input, ToolLimits limits, Buffer *output, Error *error) {
    uv_os_sock_t ends[2];
    pid_t child = 0;
    int cause = -uv_socketpair(SOCK_STREAM, 0, ends, UV_NONBLOCK_PIPE, 0);
    if (!cause) {
        cause = spawn(arguments[0], arguments, ends[1], ends[1], &child);
        close(ends[1]);
        if (cause) close(ends[0]);
    }
    if (cause)
        return FAIL(error, cause == ENOENT ? STATUS_NOT_FOUND : STATUS_BUSY, "%s cannot be started: %s", arguments[0],
                    strerror(cause));
#ifndef __APPLE__
    // The tool has no input yet, so this is in time.
    prlimit(child, RLIMIT_AS, &(struct rlimit){limits.memory_bytes, limits.memory_bytes}, NULL);
    rlim_t seconds = (rlim_t)limits.seconds + 1; // so it also ends if this process is killed
    prlimit(child, RLIMIT_CPU, &(struct rlimit){seconds, seconds}, NULL);
    prlimit(child, RLIMIT_CORE, &(struct rlimit){0}, NULL);
#endif
    bool has_ended = converse(ends[0], input, limits, output, error);
    close(ends[0]);
    if (!has_ended) kill(child, SIGKILL);
    int status = reap(child);
    return has_ended && (status == 0 || FAIL(error, STATUS_INVALID, "%s failed", arguments[0]));
}

void child_note_progress(void) {
    alarm(CHILD_STALL_SECONDS);
}

int child_begin(void) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    signal(SIGALRM, SIG_DFL);
    child_note_progress();
    int answer = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    return answer;
}
