// The digest of a model's weights names its records on disk, so it must stay what released versions computed.
#include "cache/digest.h"
#include "support/model_files.h"

#include <sodium/utils.h>

// The second time, the store may have remembered it.
static void check_digest(const char *path, const char *expected) {
    Error error;
    Temporary folder = temporary_create();
    Store *store = store_open(&(StoreOptions){.folder = folder.path, .cap_bytes = GIB}, &error);
    assert_ok(store, error);
    Checkpoint *checkpoint = checkpoint_open(path, &error);
    assert_ok(checkpoint, error);
    for (int round = 0; round < 2; round++) {
        Key digest;
        char hex[2 * sizeof digest.bytes + 1];
        assert_ok(weights_digest(checkpoint, store, &digest, &error), error);
        assert_string_equal(sodium_bin2hex(hex, sizeof hex, digest.bytes, sizeof digest.bytes), expected);
    }
    checkpoint_close(checkpoint);
    store_close(store);
    temporary_destroy(&folder);
}

TEST(a_gguf_file_keeps_its_digest) {
    check_digest(KINDLING "/kindling-Q4_K_M.gguf", "da253e94c53fc3ecbf9f1cd55345241b");
}

TEST(an_mlx_folder_keeps_its_digest) {
    check_digest(KINDLING "/mlx-4bit", "6cc824f81e6dae39a18cec3a74168617");
}

// A large tensor is hashed in pieces, whose size is part of the definition.
TEST(a_tensor_of_several_pieces_keeps_its_digest) {
    Temporary folder = temporary_create();
    write_json(&folder, "config.json", "{}");
    write_safetensors(&folder, "model.safetensors",
                      "{'w': {'dtype': 'F32', 'shape': [4352, 1024], 'data_offsets': [0, 17825792]}}", 17 * MIB);
    check_digest(folder.path, "05bac652d369ed8bed07dbb40e43d9e9");
    temporary_destroy(&folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_gguf_file_keeps_its_digest),
                                       cmocka_unit_test(an_mlx_folder_keeps_its_digest),
                                       cmocka_unit_test(a_tensor_of_several_pieces_keeps_its_digest)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
