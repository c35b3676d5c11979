// Writes a model of random weights that Hearth can serve.
#include "formats/checkpoint.h"
#include "synthetic.h"

#include <stdio.h>

static const char usage[] = "usage: write_synthetic SHAPE TOKENIZER.gguf OUT.gguf [TYPE]\n"
                            "  SHAPE is a name in synthetic_shapes.c. Its vocabulary grows to the tokenizer's.\n";

int main(int argc, char **argv) {
    const SyntheticShape *shape = argc == 4 || argc == 5 ? synthetic_shape(argv[1]) : NULL;
    WeightType type = 0;
    while (type < WEIGHT_TYPE_COUNT && strcmp(weight_type_name(type), argc == 5 ? argv[4] : "Q4_K") != 0) type++;
    if (!shape || type == WEIGHT_TYPE_COUNT || weight_type_is_mlx(type)) return fputs(usage, stderr), 2;
    Error error;
    Checkpoint *source = checkpoint_open(argv[2], &error);
    bool is_gguf = source && checkpoint_gguf(source);
    if (is_gguf)
        synthetic_write_with_tokenizer(argv[3], *shape, type, checkpoint_gguf(source));
    else
        fprintf(stderr, "%s\n", source ? usage : error.message);
    checkpoint_close(source);
    return !is_gguf;
}
