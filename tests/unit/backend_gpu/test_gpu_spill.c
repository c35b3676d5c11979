// The host layer's parts for weights that stay in RAM, over the strict device: the slots through which they stream, the
// mailbox, and the experts' ages.
#include "backend/gpu/expert_stream.h"
#include "backend/gpu/mail_server.h"
#include "backend/gpu/spill.h"
#include "strict_device.h"
#include "support/testing.h"

#include <sched.h>

enum { USES = 11, HOMES = 2 };

typedef struct {
    GpuMemory place;
    uint8_t expected;
    int *matches;
} Reading;

static void read_place(GpuDevice *device, const void *arguments) {
    const Reading *reading = arguments;
    const uint8_t *bytes = strict_bytes(device, (void *)(uintptr_t)reading->place.address, reading->place.size);
    *reading->matches += bytes[0] == reading->expected && bytes[reading->place.size - 1] == reading->expected;
}

static uint8_t byte_of(int use, int home) {
    return (uint8_t)(1 + use * HOMES + home);
}

// Returns how many of the homes' copies the kernels found right, or -1 if the step failed.
static int stream_once(Gpu *gpu, Spill *spill, const SpillUse *uses) {
    Error error;
    int matches = 0;
    GpuEncoder encoder = {gpu, gpu_begin(gpu, GPU_QUEUE_COMPUTE, &error)};
    for (int i = 0; encoder.commands && i < USES && spill_await(spill, &encoder, &uses[i]); i++) {
        for (int home = 0; home < HOMES; home++)
            strict_launch(encoder.commands, read_place,
                          &(Reading){spill_place(spill, &uses[i], home), byte_of(i, home), &matches}, sizeof(Reading));
        spill_release(spill, &encoder, &uses[i]);
    }
    bool ok = encoder.commands && gpu_submit(gpu, encoder.commands, &error) && gpu_wait(gpu, GPU_QUEUE_COMPUTE, &error);
    while (!gpu_wait_all(gpu, &error)) ok = false;
    return ok ? matches : -1;
}

TEST(each_op_finds_its_weights_in_its_slot_also_after_a_failure) {
    for (unsigned eager = 0; eager < 1U << GPU_QUEUE_COUNT; eager++) {
        StrictSettings settings = {.eager_queues = eager};
        Gpu gpu = {.device = strict_device_open(&settings)};
        Spill spill = {.gpu = &gpu};
        SpillUse uses[USES] = {0};
        Error error;
        for (int i = 0; i < USES; i++) {
            for (int home = 0; home < HOMES; home++) {
                GpuMemory *memory = &uses[i].homes[home];
                assert_ok(spill_add_home(&spill, 100 + (size_t)(i * 37 % 11) * 100, memory, &error), error);
                memset(memory->host, byte_of(i, home), memory->size);
            }
            spill_add_use(&spill, i ? &uses[i - 1] : NULL, &uses[i]);
        }
        size_t scratch = 0;
        assert_ok(spill_prepare(&spill, &scratch, &error) && gpu_wait(&gpu, GPU_QUEUE_COMPUTE, &error), error);
        assert_true(scratch < spill.host_bytes);
        assert_int_equal(scratch, settings.device_bytes);
        for (int call = 1; settings.calls_until_failure == 0; call++) {
            settings.calls_until_failure = call;
            int matches = stream_once(&gpu, &spill, uses);
            assert_true(matches == -1 || matches == USES * HOMES);
            if (!settings.calls_until_failure) assert_int_equal(stream_once(&gpu, &spill, uses), USES * HOMES);
        }
        settings.calls_until_failure = 0;
        gpu_close(&gpu);
    }
}

typedef struct {
    MailTask task;
    size_t bytes;
    int *sum;
} Adding;

static size_t add_rows(const MailTask *task, int row_count, __attribute__((unused)) int share) {
    const Adding *adding = (const Adding *)task;
    *adding->sum += row_count;
    return adding->bytes;
}

// As a kernel does.
static void post(Mailbox *mailbox, const Adding *adding, int row_count) {
    mailbox->request = (struct MailRequest){&adding->task, row_count, 0};
    __atomic_store_n(&mailbox->posted, mailbox->posted + 1, __ATOMIC_RELEASE);
}

static void ask(MailServer *server, const Adding *adding, int row_count) {
    Mailbox *mailbox = server->mailbox.host;
    mail_server_open(server);
    post(mailbox, adding, row_count);
    while (__atomic_load_n(&mailbox->answered, __ATOMIC_ACQUIRE) != mailbox->posted) sched_yield();
    mail_server_close(server);
}

TEST(the_mail_is_answered_and_the_shares_follow_the_rates) {
    for (int fixed_share = 0; fixed_share <= 100; fixed_share += 100) {
        StrictSettings settings = {0};
        Gpu gpu = {.device = strict_device_open(&settings)};
        MailServer server = {0};
        Error error;
        assert_ok(mail_server_start(&server, &gpu, fixed_share, &error), error);
        Mailbox *mailbox = server.mailbox.host;
        int sum = 0;
        // No link is as fast as the first.
        Adding fast = {{MAIL_MATMUL, add_rows}, SIZE_MAX, &sum}, slow = {{MAIL_EXPERTS, add_rows}, 1, &sum};
        ask(&server, &fast, 1);
        for (int i = 0; i < 3; i++) ask(&server, &slow, MAIL_ROWS_MAX);
        assert_int_equal(sum, 1 + 3 * MAIL_ROWS_MAX);
        assert_int_equal(mailbox->shares[MAIL_MATMUL][1], fixed_share ? fixed_share : WHOLE_SHARE * 15 / 16);
        assert_in_range(mailbox->shares[MAIL_EXPERTS][MAIL_ROWS_MAX], 1, WHOLE_SHARE * 15 / 16);
        assert_int_equal(mailbox->shares[MAIL_MATMUL][2], fixed_share ? fixed_share : WHOLE_SHARE / 2);

        // A request that a failed step has left must not run in the next.
        post(mailbox, &fast, 5);
        mail_server_close(&server);
        sum = 0;
        ask(&server, &fast, 2);
        assert_int_equal(sum, 2);
        mail_server_stop(&server);
        assert_ok(gpu_wait_all(&gpu, &error), error);
        gpu_close(&gpu);
    }
}

TEST(the_youngest_experts_are_brought_back) {
    enum { COUNT = 8, BYTES = 256 };
    const int ages[COUNT] = {9, 2, INT32_MAX, 7, -5, 2, 8, 30};
    StrictSettings settings = {0};
    Gpu gpu = {.device = strict_device_open(&settings)};
    ExpertStream stream = {.gpu = &gpu};
    Error error;
    StreamedLayer *layer = expert_stream_add_layer(&stream, COUNT, BYTES, &error);
    assert_ok(layer, error);
    for (size_t i = 0; i < COUNT; i++) memset((char *)layer->home.host + i * BYTES, (int)i, BYTES);
    size_t scratch = 0;
    assert_ok(expert_stream_prepare(&stream, 5 * (size_t)BYTES, &scratch, &error), error);
    assert_int_equal(layer->slot_count, 3);
    const int *slot_of = layer->host_slot_of.host;
    assert_ok(expert_stream_load_ages(&stream, (Str){(const char *)ages, sizeof ages - 1}, &error), error);
    assert_memory_equal(slot_of, ((int[]){0, 1, 2, -1, -1, -1, -1, -1}), sizeof ages);

    assert_ok(expert_stream_load_ages(&stream, (Str){(const char *)ages, sizeof ages}, &error), error);
    assert_memory_equal(slot_of, ((int[]){-1, 1, -1, -1, 0, 2, -1, -1}), sizeof ages);
    assert_memory_equal(strict_bytes(gpu.device, (void *)(uintptr_t)layer->slot_of.address, sizeof ages), slot_of,
                        sizeof ages);
    const uint8_t *slots = strict_bytes(gpu.device, (void *)(uintptr_t)layer->slots.address, layer->slots.size);
    for (int i = 0; i < COUNT; i++)
        if (slot_of[i] >= 0) assert_int_equal(slots[slot_of[i] * BYTES + BYTES - 1], i);
    Buffer saved = {0};
    assert_ok(expert_stream_save_ages(&stream, &saved, &error), error);
    assert_int_equal(saved.size, sizeof ages);
    assert_memory_equal(saved.data, ((int[]){9, 2, EXPERT_AGE_MAX, 7, 0, 2, 8, 30}), sizeof ages);
    buffer_free(&saved);
    gpu_close(&gpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_op_finds_its_weights_in_its_slot_also_after_a_failure),
        cmocka_unit_test(the_mail_is_answered_and_the_shares_follow_the_rates),
        cmocka_unit_test(the_youngest_experts_are_brought_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
