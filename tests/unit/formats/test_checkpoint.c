#include "formats/checkpoint.h"
#include "formats/model_folder.h"
#include "support/model_files.h"

#include <sys/stat.h>
#include <unistd.h>

#define TENSOR(name, dtype, shape, offsets)                                                                            \
    "'" name "':{'dtype':'" dtype "','shape':" shape ",'data_offsets':" offsets "}"
#define ONE_FLOAT(name) "{" TENSOR(name, "F32", "[1]", "[0,4]") "}"
#define MLX_MATRIX(name, scales)                                                                                       \
    "{" TENSOR(name ".weight", "U32", "[2,8]", "[0,64]") "," TENSOR(                                                   \
        name ".scales", scales, "[2,1]", "[64,68]") "," TENSOR(name ".biases", scales, "[2,1]", "[68,72]") "}"

static Temporary folder;

static int set_up(__attribute__((unused)) void **state) {
    folder = temporary_create();
    return 0;
}

static int tear_down(__attribute__((unused)) void **state) {
    temporary_destroy(&folder);
    return 0;
}

static Checkpoint *must_open(const char *path) {
    Error error;
    Checkpoint *checkpoint = checkpoint_open(path, &error);
    assert_ok(checkpoint, error);
    return checkpoint;
}

static void assert_tensor_count(const char *name, size_t count) {
    Checkpoint *checkpoint = must_open(path_in(&folder, name));
    assert_int_equal(checkpoint_tensor_count(checkpoint), count);
    checkpoint_close(checkpoint);
}

static void assert_refused(const char *name, const char *cause) {
    Error error;
    assert_null(checkpoint_open(path_in(&folder, name), &error));
    assert_contains(error.message, folder.path);
    assert_contains(error.message, name);
    assert_contains(error.message, cause);
}

static void assert_gguf_refused(Buffer file, const char *cause) {
    write_model_file(&folder, "bad.gguf", &file);
    assert_refused("bad.gguf", cause);
}

static void put_matrix(Buffer *file, const char *name, uint64_t rows, uint64_t columns, uint32_t type,
                       uint64_t offset) {
    put_gguf_string(file, name);
    put_u32(file, 2);
    put_u64(file, columns);
    put_u64(file, rows);
    put_u32(file, type);
    put_u64(file, offset);
}

static void put_data(Buffer *file, size_t size) {
    put_zeros(file, ROUND_UP(file->size, 32) - file->size + size);
}

static Buffer one_matrix(uint64_t rows, uint64_t columns, uint32_t type, uint64_t offset) {
    Buffer file = begin_gguf(3, 1, 0);
    put_matrix(&file, "w", rows, columns, type, offset);
    put_data(&file, 256);
    return file;
}

static Buffer varied_gguf(uint32_t version) {
    Buffer file = begin_gguf(version, 1, 5);
    put_gguf_text(&file, "name", "tiny");
    put_gguf_key(&file, "signed", 5);
    put_u32(&file, (uint32_t)-7);
    put_gguf_key(&file, "float", 6);
    put_u32(&file, 0x3f000000);
    put_gguf_texts(&file, "words", (const char *[]){"a", "", "ccc"}, 3);
    put_gguf_array(&file, "shorts", 3, 2);
    put_u32(&file, 0xfffe0001);
    put_matrix(&file, "w", 2, 32, 8, 0);
    put_data(&file, 68);
    return file;
}

TEST(gguf_values_and_tensors_read_back) {
    for (uint32_t version = 2; version <= 3; version++) {
        Buffer file = varied_gguf(version);
        write_model_file(&folder, "model.gguf", &file);
        Checkpoint *checkpoint = must_open(folder.path);
        const Gguf *gguf = checkpoint_gguf(checkpoint);
        assert_str(gguf_string_or(gguf_find(gguf, "name"), STR("")), "tiny");
        assert_int_equal(gguf_integer_or(gguf_find(gguf, "signed"), 0), -7);
        assert_true(gguf_number_or(gguf_find(gguf, "signed"), 0) == -7);
        assert_true(gguf_number_or(gguf_find(gguf, "float"), 0) == 0.5);
        assert_int_equal(gguf_integer_or(gguf_find(gguf, "float"), 9), 9);
        assert_int_equal(gguf_integer_or(gguf_find(gguf, "shorts"), 9), 9);
        assert_int_equal(gguf_integer_or(gguf_find(gguf, "absent"), 9), 9);
        assert_int_equal(gguf_integer_at(gguf_find(gguf, "shorts"), 1, 0), -2);
        assert_str(gguf_string_at(gguf_find(gguf, "words"), 2, STR("")), "ccc");
        assert_str(gguf_string_at(gguf_find(gguf, "words"), 3, STR("none")), "none");
        const Tensor *tensor = checkpoint_tensor(checkpoint, "w");
        assert_true(tensor && tensor->type == WEIGHT_Q8_0 && tensor->shape[0] == 2 && tensor->columns == 32);
        checkpoint_close(checkpoint);
    }
}

TEST(a_file_cut_anywhere_is_refused) {
    Buffer file = varied_gguf(3);
    write_json(&folder, "config.json", "{}");
    write_model_file(&folder, "model.gguf", &file);
    write_safetensors(&folder, "model.safetensors", ONE_FLOAT("w"), 4);
    const char *names[] = {"model.gguf", "model.safetensors"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct stat info;
        assert_int_equal(stat(path_in(&folder, names[i]), &info), 0);
        for (off_t size = info.st_size - 1; size >= 0; size--) {
            assert_int_equal(truncate(path_in(&folder, names[i]), size), 0);
            assert_refused(names[i], size ? "cut short" : "empty");
        }
    }
}

TEST(foreign_files_are_named) {
    const char *cases[][2] = {{"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
                              {"\n<!DOCTYPE html>", "HTML page"},
                              {"PK\3\4", "PyTorch"},
                              {"some other kind of file", "not a "}};
    const char *names[] = {"model.gguf", "model.safetensors"};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        for (size_t j = 0; j < COUNT_OF(names); j++) {
            temporary_write(&folder, names[j], str_from(cases[i][0]));
            assert_refused(names[j], cases[i][1]);
        }
    }
    assert_refused("absent.gguf", "No such file");
    assert_int_equal(mkfifo(path_in(&folder, "pipe"), 0600), 0);
    assert_refused("pipe", "not a regular file");
}

TEST(bad_gguf_headers_are_refused) {
    assert_gguf_refused(begin_gguf(1, 0, 0), "version 1");
    assert_gguf_refused(begin_gguf(3U << 24, 0, 0), "big-endian");
    assert_gguf_refused(begin_gguf(3, UINT64_MAX, 0), "more than");
    assert_gguf_refused(begin_gguf(3, 0, UINT64_MAX), "more than");
    assert_gguf_refused(one_matrix(1, 256, 35, 0), "tensor w has the type TQ2_0");
    assert_gguf_refused(one_matrix(1, 32, UINT32_MAX, 0), "tensor w has the unknown type 4294967295");
    assert_gguf_refused(one_matrix(1, 32, 12, 0), "Q4_K has blocks of 256");
    assert_gguf_refused(one_matrix(1ULL << 32, 1ULL << 32, 0, 0), "impossible shape");
    assert_gguf_refused(one_matrix(UINT64_MAX, 1, 0, 0), "impossible shape");
    assert_gguf_refused(one_matrix(1, 1, 0, 4), "not aligned");
    assert_gguf_refused(one_matrix(1, 1, 0, UINT64_MAX - 31), "lies past");

    Buffer file = begin_gguf(3, 0, 1);
    put_gguf_array(&file, "huge", 10, 1ULL << 61);
    assert_gguf_refused(file, "runs past its end");
    file = begin_gguf(3, 0, 1);
    put_gguf_u32(&file, "general.alignment", 0);
    assert_gguf_refused(file, "alignment 0");
    file = begin_gguf(3, 0, 2);
    for (int i = 0; i < 2; i++) put_gguf_u32(&file, "same", 1);
    assert_gguf_refused(file, "key same appears twice");
}

static void write_part(const char *name, uint32_t index, const char *tensor, uint32_t tensor_count) {
    Buffer file = begin_gguf(3, 1, 3);
    put_gguf_u32(&file, "split.tensors.count", tensor_count);
    put_gguf_u32(&file, "split.no", index);
    put_gguf_u32(&file, "split.count", 2);
    put_matrix(&file, tensor, 1, 1, 0, 0);
    put_data(&file, 4);
    write_model_file(&folder, name, &file);
}

TEST(a_model_may_be_named_after_its_importance_matrix) {
    assert_int_equal(gguf_role("Qwen3.5-4B-IQ4_XS-imatrix.gguf"), GGUF_ROLE_MODEL);
    assert_int_equal(gguf_role("imatrix-m-q8_0.gguf"), GGUF_ROLE_MODEL);
    assert_int_equal(gguf_role("Qwen3.5-4B-imatrix.gguf"), GGUF_ROLE_OTHER);
    assert_int_equal(gguf_role("mmproj-Q8_0.gguf"), GGUF_ROLE_OTHER);
}

TEST(a_split_gguf_needs_all_its_parts) {
    assert_refused("", "no GGUF or safetensors model");
    write_part("m-00001-of-00002.gguf", 0, "a", 2);
    assert_refused("", "m-00002-of-00002.gguf: part 2 of the model's 2 is missing");
    write_part("m-00002-of-00002.gguf", 0, "b", 2);
    assert_refused("", "its split.no is 0");
    write_part("m-00002-of-00002.gguf", 1, "a", 2);
    assert_refused("", "two tensors named a");
    write_part("m-00002-of-00002.gguf", 1, "b", 3);
    assert_refused("", "m-00002-of-00002.gguf: its split.tensors.count is 3 and not 2");
    write_part("m-00001-of-00002.gguf", 0, "a", 3);
    assert_refused("", "m-00001-of-00002.gguf: its split.tensors.count is 3 and not 2");
    write_part("m-00001-of-00002.gguf", 0, "a", 2);
    write_part("m-00002-of-00002.gguf", 1, "b", 2);
    const char *companions[] = {"mmproj-F16.gguf", "m.MMPROJ.gguf", "imatrix.gguf", "m.imatrix.gguf", "MTP-m.gguf"};
    for (size_t i = 0; i < COUNT_OF(companions); i++) temporary_write(&folder, companions[i], STR("not the model"));
    assert_tensor_count("", 2);
    assert_tensor_count("m-00002-of-00002.gguf", 2);
    write_part("renamed.gguf", 0, "a", 2);
    assert_refused("renamed.gguf", "parts must keep names");
    assert_refused("", "2 GGUF models");
}

TEST(bad_safetensors_headers_are_refused) {
    const char *cases[][2] = {
        {"{'w':", "the header is damaged"},
        {"{'w':3}", "tensor w lacks"},
        {"{" TENSOR("w", "F32", "[1]", "[4,0]") "}", "tensor w lacks"},
        {"{" TENSOR("w", "F32", "[3]", "[0,8]") "}", "its shape needs 12"},
        {"{" TENSOR("w", "F32", "[-1]", "[0,8]") "}", "impossible shape"},
        {"{" TENSOR("w", "F32", "[4294967296,4294967296]", "[0,0]") "}", "impossible shape"},
        {"{" TENSOR("w", "I16", "[1]", "[0,9223372036854775807]") "}", "lies past"},
        {"{" TENSOR("lm_head.weight", "F8_E4M3", "[8]", "[0,8]") "}", "tensor lm_head.weight has the type F8_E4M3"},
    };
    write_json(&folder, "config.json", "{}");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_safetensors(&folder, "model.safetensors", cases[i][0], 8);
        assert_refused("model.safetensors", cases[i][1]);
    }
}

TEST(unused_tensors_of_other_types_do_not_stop_a_model) {
    write_json(&folder, "config.json", "{}");
    write_safetensors(
        &folder, "model.safetensors",
        "{" TENSOR("ids", "I64", "[1]", "[0,8]") "," TENSOR("model.visual.x.weight", "F8_E4M3", "[4]",
                                                            "[8,12]") "," TENSOR("scalar", "F32", "[]", "[12,16]") "}",
        16);
    assert_tensor_count("", 1);
    Checkpoint *checkpoint = must_open(folder.path);
    Error error;
    assert_null(checkpoint_tensor(checkpoint, "ids"));
    assert_null(checkpoint_require_tensor(checkpoint, "ids", &error));
    assert_contains(error.message, "tensor ids has the type I64");
    assert_null(checkpoint_require_tensor(checkpoint, "other", &error));
    assert_contains(error.message, "tensor other is missing");
    checkpoint_close(checkpoint);
}

TEST(shards_are_found_with_or_without_an_index) {
    write_safetensors(&folder, "model-00002-of-00002.safetensors", ONE_FLOAT("b"), 4);
    assert_refused("", "model-00001-of-00002.safetensors: No such file");
    write_safetensors(&folder, "model-00001-of-00002.safetensors", ONE_FLOAT("a"), 4);
    assert_refused("", "no config.json");
    write_json(&folder, "config.json", "{}");
    write_safetensors(&folder, "extra.safetensors", ONE_FLOAT("c"), 4);
    assert_tensor_count("config.json", 2);
    assert_refused("extra.safetensors", "not part of the model");

    const char *index = "model.safetensors.index.json";
    write_json(&folder, index, "{'weight_map':{'c':'extra.safetensors'}}");
    assert_tensor_count("extra.safetensors", 1);
    write_json(&folder, index, "{'weight_map':{'c':'../extra.safetensors'}}");
    assert_refused(index, "not in a file of this folder");
    write_json(&folder, index, "{'weight_map':{'c':'extra.safetensors','d':'gone.safetensors'}}");
    assert_refused("", "gone.safetensors: No such file");
}

TEST(a_stale_index_gives_way_to_the_files_that_are_there) {
    write_json(&folder, "config.json", "{}");
    write_json(&folder, "model.safetensors.index.json", "{'weight_map':{'a':'model-00001-of-00013.safetensors'}}");
    write_safetensors(&folder, "extra.safetensors", ONE_FLOAT("c"), 4);
    assert_refused("", "model-00001-of-00013.safetensors: No such file");
    write_safetensors(&folder, "model-00001-of-00002.safetensors", ONE_FLOAT("a"), 4);
    assert_refused("", "model-00002-of-00002.safetensors: No such file");
    write_safetensors(&folder, "model-00002-of-00002.safetensors", ONE_FLOAT("b"), 4);
    assert_tensor_count("", 2);
    write_safetensors(&folder, "model.safetensors", ONE_FLOAT("c"), 4);
    assert_tensor_count("", 1);
}

#define METHOD(name, rest) "{'quantization_config':{'quant_method':'" name "'," rest "}}"

TEST(other_quantization_schemes_are_named) {
    const char *cases[][2] = {
        {"{'text_config':{'quantization_config':{'quant_method':'bitsandbytes'}}}", "quantized with bitsandbytes"},
        {METHOD("fp8", "'fmt':'e5m2'"), "fp8 and the format e5m2"},
        {METHOD("awq", "'version':'GEMV'"), "awq and version GEMV"},
        {METHOD("awq", "'bits':8"), "awq at other than 4 bits"},
        {METHOD("gptq", "'group_size':128,'desc_act':true"), "gptq and desc_act"},
        {METHOD("gptq", "'group_size':128,'dynamic':{'+:.*':{'desc_act':true}}"), "gptq and desc_act"},
        {METHOD("gptq", "'checkpoint_format':'marlin'"), "gptq and the format marlin"},
        {METHOD("gptq", "'group_size':16"), "gptq at 4 bits in groups of 16"},
        {METHOD("compressed-tensors", "'config_groups':{'g':{'format':'marlin-24'}}"), "the format marlin-24"},
        {METHOD("compressed-tensors", "'config_groups':{'g':{'weights':{'actorder':'group'}}}"), "actorder"},
        {METHOD("compressed-tensors", "'config_groups':{'g':{'weights':{'num_bits':0}}}"), "at 0 bits"},
        {METHOD("compressed-tensors", "'sparsity_config':{'format':'sparse-24-bitmask'}"), "sparse-24-bitmask"},
        {METHOD("compressed-tensors", "'transform_config':{'config_groups':{'R1':{}}}"), "rotations"},
        {METHOD("modelopt", "'quantized_layers':{'m':{'quant_algo':'NVFP4_AWQ'}}"), "modelopt NVFP4_AWQ"},
        {"{'quantization_config':{'quant_method':'mxfp4'}}", "quantized with mxfp4"},
        {"{'quantization':{'mode':'nf4'}}", "quantized with nf4"},
        {"{'quantization':{'bits':4,'m':{'bits':1}}}", "tensor m.weight is MLX affine with 1 bits"},
        {"{'quantization':{'bits':8}}", "do not fit config.json's 8 bits"},
    };
    write_safetensors(&folder, "model.safetensors", MLX_MATRIX("m", "BF16"), 72);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_json(&folder, "config.json", cases[i][0]);
        assert_refused("", cases[i][1]);
    }
    Buffer patterns = {0};
    buffer_printf(&patterns,
                  "{'quantization_config':{'quant_method':'compressed-tensors','config_groups':{'g':{'targets':[");
    for (int i = 0; i < 1024; i++) buffer_printf(&patterns, "'re:',");
    buffer_printf(&patterns, "'re:']}}}}");
    write_json(&folder, "config.json", patterns.data);
    buffer_free(&patterns);
    assert_refused("", "more than 1024 patterns");
    write_json(&folder, "config.json", "{'quantization':{'bits':4,'m':{'bits':8,'group_size':32}}}");
    assert_tensor_count("", 1);
}

#define GPTQ_MATRIX(zeros_shape, rest)                                                                                 \
    "{" TENSOR("m.qweight", "I32", "[8,8]", "[0,256]") "," TENSOR("m.scales", "F16", "[2,8]", "[0,32]") "," TENSOR(    \
        "m.qzeros", "I32", zeros_shape, "[0,8]") rest "}"
#define FP8_MATRIX(scales_shape, rest)                                                                                 \
    "{" TENSOR("m.weight", "F8_E4M3", "[4,64]", "[0,256]") "," TENSOR("m.weight_scale", "F32", scales_shape, "[0,16]") \
        rest "}"

// The data are all zeros, so g_idx puts the second group's columns in the first.
TEST(a_quantized_matrix_is_read_only_if_all_its_parts_are_understood) {
    const char *gptq = METHOD("gptq", "'group_size':32"), *modelopt = METHOD("modelopt", "'quant_algo':'FP8'");
    const char *cases[][3] = {
        {gptq, GPTQ_MATRIX("[2,1]", ""), NULL},
        {gptq, GPTQ_MATRIX("[1,2]", ""), "tensor m.weight has scales or zero points that do not fit"},
        {gptq, GPTQ_MATRIX("[2,1]", "," TENSOR("m.g_idx", "I32", "[64]", "[0,256]")), "activation order"},
        {"{}", GPTQ_MATRIX("[2,1]", ""), "tensor m.weight has the type I32, and no scales of a scheme"},
        {modelopt, FP8_MATRIX("[4,1]", ""), NULL},
        {modelopt, FP8_MATRIX("[1,4]", ""), "do not fit"},
        {METHOD("fp8", "'weight_block_size':[2,32]"), FP8_MATRIX("[2,2]", ""), "not a multiple of 64"},
        {modelopt, FP8_MATRIX("[4]", "," TENSOR("m.pre_quant_scale", "F32", "[64]", "[0,256]")), "corrects its input"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_json(&folder, "config.json", cases[i][0]);
        write_safetensors(&folder, "model.safetensors", cases[i][1], 256);
        if (cases[i][2])
            assert_refused("", cases[i][2]);
        else
            assert_tensor_count("", 1);
    }
}

#define SMALL_FLOATS(scales_shape, scales_end, rest)                                                                   \
    "{" TENSOR("m.weight", "U32", "[2,8]", "[0,64]") "," TENSOR("m.scales", "U8", scales_shape, "[64," scales_end "]") \
        rest "}"

TEST(mlx_scales_of_bytes_must_fit_a_mode) {
    write_json(&folder, "config.json", "{'quantization':{'mode':'nvfp4','bits':4,'group_size':16}}");
    write_safetensors(&folder, "model.safetensors", SMALL_FLOATS("[2,4]", "72", ""), 80);
    assert_tensor_count("", 1);
    write_safetensors(&folder, "model.safetensors", SMALL_FLOATS("[2,3]", "70", ""), 80);
    assert_refused("", "tensor m.weight has scales or biases that fit none of");
    write_safetensors(&folder, "model.safetensors",
                      SMALL_FLOATS("[2,4]", "72", "," TENSOR("m.global_scale", "F32", "[2]", "[72,80]")), 80);
    assert_refused("", "tensor m.global_scale is not one float for each matrix of m.weight");
}

TEST(an_mlx_matrix_is_one_tensor) {
    Checkpoint *checkpoint = must_open(KINDLING "/mlx-4bit/");
    const Tensor *tensor = checkpoint_tensor(checkpoint, "language_model.model.embed_tokens.weight");
    assert_true(tensor && tensor->type == WEIGHT_MLX_AFFINE && tensor->rows == 4096 && tensor->shape[1] == 256 &&
                tensor->stored_bytes == 4096 * (128 + 16));
    assert_null(checkpoint_tensor(checkpoint, "language_model.model.embed_tokens.scales"));
    assert_string_equal(checkpoint_path(checkpoint), KINDLING "/mlx-4bit");
    assert_int_equal(json_integer_or(json_get(checkpoint_generation_config(checkpoint), "top_k"), 0), 20);
    checkpoint_close(checkpoint);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(gguf_values_and_tensors_read_back),
        IN_FOLDER(a_file_cut_anywhere_is_refused),
        IN_FOLDER(foreign_files_are_named),
        IN_FOLDER(bad_gguf_headers_are_refused),
        cmocka_unit_test(a_model_may_be_named_after_its_importance_matrix),
        IN_FOLDER(a_split_gguf_needs_all_its_parts),
        IN_FOLDER(bad_safetensors_headers_are_refused),
        IN_FOLDER(unused_tensors_of_other_types_do_not_stop_a_model),
        IN_FOLDER(shards_are_found_with_or_without_an_index),
        IN_FOLDER(a_stale_index_gives_way_to_the_files_that_are_there),
        IN_FOLDER(other_quantization_schemes_are_named),
        IN_FOLDER(a_quantized_matrix_is_read_only_if_all_its_parts_are_understood),
        IN_FOLDER(mlx_scales_of_bytes_must_fit_a_mode),
        cmocka_unit_test(an_mlx_matrix_is_one_tensor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
