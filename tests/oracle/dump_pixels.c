// dump_pixels [WIDTH HEIGHT bicubic|lanczos]...: decodes the image on standard input, resizes it by each step in turn,
// and writes it as a PPM file.
#include "base/buffer.h"
#include "image/image.h"
#include "image/resize.h"

#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    Buffer file = {0};
    Raster raster = {0};
    Error error;
    char part[1 << 16];
    for (size_t size; (size = fread(part, 1, sizeof part, stdin));) buffer_append(&file, part, size);
    bool ok = image_decode(buffer_str(&file), &raster, &error);
    for (int i = 1; ok && i + 2 < count; i += 3) {
        Raster result = {(int)strtol(arguments[i], NULL, 10), (int)strtol(arguments[i + 1], NULL, 10), NULL};
        ResizeFilter filter = strcmp(arguments[i + 2], "bicubic") == 0 ? RESIZE_BICUBIC : RESIZE_LANCZOS;
        if (i + 3 < count) {
            ok = raster_resize(&raster, result.width, result.height, filter, &error);
            continue;
        }
        ok = raster_create(&result, result.width, result.height, &error) &&
             raster_resize_into(&raster, &result, filter, &error);
        raster_free(&raster);
        raster = result;
    }
    if (ok) {
        printf("P6 %d %d 255\n", raster.width, raster.height);
        fwrite(raster.pixels, RGB, (size_t)raster.width * (size_t)raster.height, stdout);
    } else {
        fprintf(stderr, "%s\n", error.message);
    }
    raster_free(&raster);
    buffer_free(&file);
    return !ok;
}
