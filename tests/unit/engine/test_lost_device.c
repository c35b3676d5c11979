#include "base/log.h"
#include "engine_rig.h"
#include "rig.h"
#include "support/temporary.h"

#include <unistd.h>

enum { PROMPT = 2 * PAGE_TOKENS + 5, POLLS = 6000, POLL_MICROSECONDS = 10000 };

// The steps still work here, so only the cache's write can tell.
TEST(a_loss_met_by_a_transfer_needs_no_further_request) {
    Temporary folder = temporary_create();
    Error error;
    Store *store = store_open(&(StoreOptions){.folder = folder.path, .cap_bytes = GIB}, &error);
    assert_ok(store, error);
    Engine *engine = rig_engine(KINDLING "/kindling-Q4_K_M.gguf",
                                (EngineOptions){.draft.source = "none", .context = 1024, .store = store});
    static const int32_t prompt[PROMPT];
    Run run = {.request = {.prompt = prompt, .prompt_count = PROMPT, .max_tokens = 1, .sampling.repeat_penalty = 1}};
    transfers_lose_device = true;
    run_alone(engine, &run);

    for (int i = 0; i < POLLS && engine_healthy(engine, &error); i++) usleep(POLL_MICROSECONDS);
    assert_int_equal(error.status, STATUS_DEVICE_LOST);
    assert_contains(error.message, "planted loss");
    engine_stop(engine);
    store_close(store);
    temporary_destroy(&folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_loss_met_by_a_transfer_needs_no_further_request)};
    log_set_level(LOG_ERROR);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
