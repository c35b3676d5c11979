// The digest of a model's weights names its records on disk, so it must stay what released versions computed.
#include "cache/digest.h"
#include "support/temporary.h"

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

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_gguf_file_keeps_its_digest),
                                       cmocka_unit_test(an_mlx_folder_keeps_its_digest)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
