// The input's lines are config.json, the index, the header, and then the data. The header gets its true length, which
// the fuzzer could not keep up; with no header, the data is the whole file.
#include "read_everything.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Str input = {(const char *)data, size};
    Str config = take_line(&input), index = take_line(&input), header = take_line(&input);
    temporary_write(fuzz_folder(), "config.json", config);
    remove(path_in(fuzz_folder(), "model.safetensors.index.json"));
    if (index.size) temporary_write(fuzz_folder(), "model.safetensors.index.json", index);
    Buffer file = {0};
    if (header.size) put_u64(&file, header.size);
    buffer_append_str(&file, header);
    buffer_append_str(&file, input);
    write_model_file(fuzz_folder(), "model.safetensors", &file);
    checkpoint_close(open_and_read_everything(""));
    return 0;
}
