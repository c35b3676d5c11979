// Prints the digests of every exercise, for comparison between machines.
#include "exercise.h"
#include "layout_digest.h"

#include <inttypes.h>
#include <stdio.h>

int main(int argc, char **argv) {
    static const int chunks[] = {1, 2, 4, 1000};
    if (argc != 2) {
        fputs("usage: cpu_digests auto|scalar|avx2|avx512|amx|neon\n", stderr);
        return 2;
    }
    for (int i = 0; i < exercise_count; i++) {
        for (size_t c = 0; c < COUNT_OF(chunks); c++) {
            Digests digests =
                exercise_run(&exercises[i], &(BackendOptions){.kernels = argv[1], .threads = 2}, chunks[c]);
            for (int stage = 0; stage < STAGE_COUNT; stage++)
                printf("%s, chunk %d, %s: %016" PRIx64 "\n", exercises[i].name, chunks[c], stage_names[stage],
                       digests.of[stage]);
        }
    }
    Error error;
    const Kernels *kernels = kernels_choose(argv[1], &error);
    for (int i = 0; kernels && i < WEIGHT_KIND_COUNT; i++)
        for (int batch = 1; batch <= 42; batch *= batch + 1)
            printf("%s, batch %d: %016" PRIx64 "\n", weight_kind(i).name, batch,
                   layout_digest(i, kernels, batch, LAYOUT_OUTPUTS));
    return 0;
}
