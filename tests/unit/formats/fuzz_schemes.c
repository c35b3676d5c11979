// The input chooses a scheme's settings, and the type and shape of each part that a quantized matrix may have. The
// header is always sound, which fuzz_safetensors.c seldom manages once a shape has changed.
#include "read_everything.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define GROUP(bits, rest) "{'targets':['Linear','re:m$'],'weights':{'num_bits':" bits rest "}}"

static const char *const settings[] = {
    "'fp8','weight_block_size':[2,64]",
    "'fp8'",
    "'awq','group_size':32",
    "'gptq','group_size':64",
    "'gptq','checkpoint_format':'gptq_v2'",
    "'modelopt'",
    "'compressed-tensors','config_groups':{'a':" GROUP("4", ",'group_size':32") ",'b':" GROUP("8", "") "}",
    "'compressed-tensors','config_groups':{'a':" GROUP("3", ",'block_structure':[3,64]") "}",
};
static const char *const parts[] = {
    "weight",
    "weight_packed",
    "qweight",
    "weight_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "weight_scale_2",
    "weight_global_scale",
    "scales",
    "qzeros",
    "g_idx",
    "weight_g_idx",
};
static const struct {
    const char *name;
    size_t size;
} types[] = {{"F32", 4}, {"BF16", 2}, {"I32", 4}, {"U8", 1}, {"I8", 1}, {"F8_E4M3", 1}, {"F8_E8M0", 1}};
static const size_t dimensions[] = {1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 96};

enum { PART_BYTES_MAX = 1 << 16 };

static size_t take_byte(Str *input) {
    size_t byte = input->size ? (uint8_t)input->data[0] : 0;
    *input = str_slice(*input, MIN(1, input->size), input->size);
    return byte;
}

// Appends the part's entry, and returns its size. A first byte up to a space leaves it out.
static size_t describe_part(Buffer *header, const char *name, size_t offset, Str *input) {
    size_t choice = take_byte(input), size = types[choice % COUNT_OF(types)].size;
    if (choice <= ' ') return 0;
    buffer_printf(header, ",'m.%s':{'dtype':'%s','shape':[", name, types[choice % COUNT_OF(types)].name);
    for (size_t i = 0; i < choice / COUNT_OF(types) % 5; i++) {
        size_t dimension = dimensions[take_byte(input) % COUNT_OF(dimensions)];
        if (size * dimension > PART_BYTES_MAX) dimension = 1;
        buffer_printf(header, "%s%zu", i ? "," : "", dimension);
        size *= dimension;
    }
    buffer_printf(header, "],'data_offsets':[%zu,%zu]}", offset, offset + size);
    return size;
}

// A matrix that opens must be made of whole parts, or it would read its neighbours' bytes.
static void check_extents(const Tensor *tensor, uint64_t data_start, const size_t *offsets) {
    TensorExtent extents[TENSOR_EXTENTS_MAX];
    for (int e = tensor ? tensor_extents(tensor, extents) : 0; e-- > 0;) {
        bool is_part = false;
        for (size_t i = 0; i < COUNT_OF(parts); i++)
            is_part |=
                extents[e].at.offset == data_start + offsets[i] && extents[e].size == offsets[i + 1] - offsets[i];
        if (!is_part) abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Str input = {(const char *)data, size};
    Buffer config = {0}, header = {0};
    buffer_printf(&config, "{'quantization_config':{'quant_method':%s}}",
                  settings[take_byte(&input) % COUNT_OF(settings)]);
    write_json(fuzz_folder(), "config.json", buffer_str(&config).data);
    size_t offsets[COUNT_OF(parts) + 1] = {0};
    buffer_append_text(&header, "{'__metadata__':{}");
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        offsets[i + 1] = offsets[i] + describe_part(&header, parts[i], offsets[i], &input);
    buffer_append_char(&header, '}');
    write_safetensors(fuzz_folder(), "model.safetensors", buffer_str(&header).data, offsets[COUNT_OF(parts)]);

    Checkpoint *checkpoint = open_and_read_everything("");
    if (checkpoint) check_extents(checkpoint_tensor(checkpoint, "m.weight"), sizeof(uint64_t) + header.size, offsets);
    checkpoint_close(checkpoint);
    buffer_free(&config);
    buffer_free(&header);
    return 0;
}
