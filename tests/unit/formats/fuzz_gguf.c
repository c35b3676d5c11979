#include "base/utf8.h"
#include "formats/gguf_reader.h"
#include "read_everything.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void read_value(const GgufValue *value) {
    gguf_integer_or(value, 0);
    gguf_number_or(value, 0);
    utf8_valid(gguf_string_or(value, STR("")));
    for (size_t i = 0; i <= gguf_array_count(value); i++) {
        gguf_integer_at(value, i, 0);
        utf8_valid(gguf_string_at(value, i, STR("")));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    temporary_write(fuzz_folder(), "model.gguf", (Str){(const char *)data, size});
    Checkpoint *checkpoint = open_and_read_everything("model.gguf");
    const Gguf *gguf = checkpoint ? checkpoint_gguf(checkpoint) : NULL;
    for (size_t i = 0; gguf && i < gguf->value_count; i++) {
        if (gguf_find(gguf, gguf->values[i].key) != &gguf->values[i]) abort();
        read_value(&gguf->values[i]);
    }
    checkpoint_close(checkpoint);
    return 0;
}
