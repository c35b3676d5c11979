// Every layout and operation has the same bits on each instruction set of this host, with any threads and chunks.
#include "backend/cpu/simd/kernels.h"
#include "exercise.h"
#include "support/testing.h"

static const char *const sets[] = {"scalar", "avx2", "avx512", "amx", "neon"};

static void compare(const Exercise *exercise, const Digests *expected, const char *set, int threads, int chunk) {
    Digests actual = exercise_run(exercise, &(BackendOptions){.kernels = set, .threads = threads}, chunk);
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        if (actual.of[stage] != expected->of[stage])
            fail_msg("%s: %s differs on %s with %d threads in chunks of %d", exercise->name, stage_names[stage], set,
                     threads, chunk);
}

TEST(every_set_thread_count_and_chunk_gives_the_same_bits) {
    static const int chunks[] = {1, 2, 3, 5, 7, 13, 1000};
    for (int i = 0; i < exercise_count; i++) {
        Digests expected = exercise_run(&exercises[i], &(BackendOptions){.kernels = "scalar", .threads = 1}, 1000);
        compare(&exercises[i], &expected, "scalar", 2, 1 + i % 5);
        for (size_t set = 1; set < COUNT_OF(sets); set++) {
            Error error;
            if (!kernels_choose(sets[set], &error)) continue;
            for (int c = 0; c < (int)COUNT_OF(chunks); c++)
                compare(&exercises[i], &expected, sets[set], 1 + (i + c) % 3, chunks[c]);
        }
    }
}

// Stored caches are keyed by the arithmetic id. If the kernels change this digest, change the id in cpu.c too.
TEST(the_arithmetic_id_names_these_bits) {
    uint64_t all = 0;
    for (int i = 0; i < exercise_count; i++) {
        Digests digests = exercise_run(&exercises[i], &(BackendOptions){.threads = 1}, 1000);
        for (int stage = 0; stage < STAGE_COUNT; stage++)
            if (stage <= STAGE_SAMPLE || digests.of[stage]) all = mix64(all + digests.of[stage]);
        // So that adding exercises cannot hide a change in the earlier ones.
        if (strcmp(exercises[i].name, "delta 2/4") == 0) assert_int_equal(all, 0x46d1d9d9c86172b7);
    }
    assert_int_equal(all, 0xb28d1647fa80ed53);
}

TEST(a_set_that_is_unknown_or_absent_is_refused) {
    Error error;
    assert_null(kernels_choose("mmx", &error));
    assert_contains(error.message, "unknown CPU kernels \"mmx\"");
    const char *foreign = kernels_choose("neon", &error) ? "avx2" : "neon";
    assert_null(kernels_choose(foreign, &error));
    assert_int_equal(error.status, STATUS_UNSUPPORTED);
    assert_contains(error.message, foreign);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_set_thread_count_and_chunk_gives_the_same_bits),
        cmocka_unit_test(the_arithmetic_id_names_these_bits),
        cmocka_unit_test(a_set_that_is_unknown_or_absent_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
