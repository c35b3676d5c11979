// dump_weights MODEL: for each tensor, a line "NAME SHAPE..." and then its weights as raw f32.
#include "formats/checkpoint.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static bool dump(const Tensor *tensor, Error *error) {
    printf("%s", tensor->name);
    for (int i = 0; i < tensor->rank; i++) printf(" %" PRId64, tensor->shape[i]);
    putchar('\n');
    size_t count = (size_t)(tensor->rows * tensor->columns);
    float *values = calloc(count, sizeof *values);
    bool ok = (values || FAIL_NO_MEMORY(error)) && tensor_read_floats(tensor, 0, tensor->rows, values, error);
    if (ok) fwrite(values, sizeof *values, count, stdout);
    free(values);
    return ok;
}

int main(int argc, char **argv) {
    Error error = {.message = "usage: dump_weights MODEL"};
    Checkpoint *checkpoint = argc == 2 ? checkpoint_open(argv[1], &error) : NULL;
    bool ok = checkpoint != NULL;
    for (size_t i = 0; ok && i < checkpoint_tensor_count(checkpoint); i++)
        ok = dump(checkpoint_tensor_at(checkpoint, i), &error);
    if (!ok) fprintf(stderr, "%s\n", error.message);
    checkpoint_close(checkpoint);
    return !ok;
}
