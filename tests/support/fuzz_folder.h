// One scratch folder for all of a fuzzer's inputs, removed at exit.
#pragma once

#include "support/model_files.h"

static Temporary the_fuzz_folder;

static inline void remove_fuzz_folder(void) {
    temporary_destroy(&the_fuzz_folder);
}

static inline const Temporary *fuzz_folder(void) {
    if (!the_fuzz_folder.path[0]) {
        the_fuzz_folder = temporary_create();
        atexit(remove_fuzz_folder);
    }
    return &the_fuzz_folder;
}

// Takes the first line off `input`.
static inline Str take_line(Str *input) {
    size_t end = MIN(str_find(*input, STR("\n")), input->size);
    Str line = str_slice(*input, 0, end);
    *input = str_slice(*input, MIN(end + 1, input->size), input->size);
    return line;
}
