// Child processes, for work that may crash or hang: this very program again, or a tool of the system.
#pragma once

#include "base/buffer.h"
#include "base/os/file_stamp.h"

#include <stddef.h>

enum { CHILD_STALL_SECONDS = 90 };

typedef enum {
    CHILD_ANSWERED,
    CHILD_CRASHED,     // it ended without a whole answer
    CHILD_HUNG,        // it made no progress for CHILD_STALL_SECONDS, or ran past its limit, and has been killed
    CHILD_INTERRUPTED, // it could not start, or was ended from outside; that says nothing about its work
} ChildEnd;

// Waits until the child has written `answer_size` bytes to its standard output and ended. `arguments` ends in NULL, and
// begins with the program's name. Fills the error unless the child has answered.
ChildEnd child_run(const char *const *arguments, int seconds_max, void *answer, size_t answer_size, Error *error);

typedef struct {
    int seconds;
    size_t output_bytes;
    size_t memory_bytes; // of its address space; macOS has no such limit
} ToolLimits;

// Runs a program from the PATH with `input` on its standard input, and appends its standard output. It fails with
// STATUS_NOT_FOUND if there is no such program, with STATUS_TOO_LARGE past a limit, and with STATUS_INVALID if the
// program fails.
bool child_run_tool(const char *const *arguments, Str input, ToolLimits limits, Buffer *output, Error *error);

// For the child. Returns the descriptor for its answer, and sends what libraries print to standard error instead. The
// child leaves no core file, and ends by itself if it stalls, also once its parent is gone.
int child_begin(void);
void child_note_progress(void);

bool child_program_stamp(FileStamp *stamp, Error *error); // of the file that would be run
