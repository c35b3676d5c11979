// image_bench FILE [WIDTH HEIGHT bicubic|lanczos]...: the milliseconds that inspecting, decoding and resizing take.
#include "base/os/clock.h"
#include "base/os/file.h"
#include "base/os/host.h"
#include "image/image.h"
#include "image/resize.h"

#include <stdio.h>
#include <stdlib.h>

enum { RUNS = 15, STAGES = 3 };

static int compare_times(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

int main(int count, char **arguments) {
    Buffer file = {0};
    Error error = {.message = "usage: image_bench FILE [WIDTH HEIGHT bicubic|lanczos]..."};
    double times[STAGES][RUNS];
    host_prepare_process();
    bool ok = count > 1 && file_read_all(arguments[1], GIB, &file, &error);
    for (int run = 0; ok && run < RUNS; run++) {
        ImageFacts facts;
        Raster raster = {0};
        double marks[STAGES + 1] = {clock_seconds()};
        ok = image_inspect(buffer_str(&file), &facts, &error);
        marks[1] = clock_seconds();
        ok = ok && image_decode(buffer_str(&file), &raster, &error);
        marks[2] = clock_seconds();
        for (int i = 2; ok && i + 2 < count; i += 3)
            ok = raster_resize(&raster, (int)strtol(arguments[i], NULL, 10), (int)strtol(arguments[i + 1], NULL, 10),
                               strcmp(arguments[i + 2], "bicubic") == 0 ? RESIZE_BICUBIC : RESIZE_LANCZOS, &error);
        raster_free(&raster);
        marks[3] = clock_seconds();
        for (int stage = 0; stage < STAGES; stage++) times[stage][run] = 1e3 * (marks[stage + 1] - marks[stage]);
    }
    buffer_free(&file);
    if (!ok) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    for (int stage = 0; stage < STAGES; stage++) qsort(times[stage], RUNS, sizeof(double), compare_times);
    printf("inspect %.1f ms, decode %.1f ms, resize %.1f ms\n", times[0][RUNS / 2], times[1][RUNS / 2],
           times[2][RUNS / 2]);
    return 0;
}
