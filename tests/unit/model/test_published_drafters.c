#include "model/drafters/published.h"
#include "support/model_files.h"
#include "support/testing.h"

// `stored_name` is the GGUF's own, and `expected` is empty for none.
static void expect(const char *file_name, const char *stored_name, const ModelInfo *info, const char *expected) {
    Temporary folder = temporary_create();
    Buffer file = begin_gguf(3, 0, 1);
    put_gguf_text(&file, "general.name", stored_name);
    write_model_file(&folder, file_name, &file);
    Error error;
    Checkpoint *checkpoint = checkpoint_open(path_in(&folder, file_name), &error);
    assert_ok(checkpoint, error);
    const char *found = drafter_published_for(checkpoint, info);
    assert_string_equal(found ? found : "", expected);
    checkpoint_close(checkpoint);
    temporary_destroy(&folder);
}

TEST(a_model_is_told_by_its_shape_and_its_name) {
    static ModelInfo info = {.layers = 64, .hidden_size = 5120};
    expect("Qwen3.8-27B-UD-Q4_K_M.gguf", "", &info, "z-lab/Qwen3.8-27B-DFlash2");
    expect("sha256-0123", "Qwen3.6 27B", &info, "z-lab/Qwen3.6-27B-DFlash");
    expect("model.gguf", "27B", &info, "");
    expect("Qwen3.5-4B.gguf", "", &info, "");
    info.drafter = (DrafterInfo){.kind = DRAFTER_MTP, .name = "MTP"};
    expect("qwen3_5_27b.gguf", "", &info, "z-lab/Qwen3.5-27B-DFlash");
    info.drafter = (DrafterInfo){.kind = DRAFTER_DFLASH, .name = "DFlash2"};
    expect("Qwen3.8-27B.gguf", "", &info, "");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_model_is_told_by_its_shape_and_its_name)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
