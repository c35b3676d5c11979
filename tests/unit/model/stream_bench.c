// Times a mixture whose experts stream from disk, against the limit that the disk sets.
#include "base/clock.h"
#include "base/direct_file.h"
#include "base/half.h"
#include "base/host.h"
#include "rig.h"
#include "support/testing.h"
#include "synthetic.h"

#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char usage[] =
    "usage: stream_bench FILE SHAPE LAYERS SHARE...\n"
    "  Writes so many layers of a shape, such as 35B-A3B, to FILE, with that part of its "
    "vocabulary.\n  Each SHARE, such as 0.5, is the part of its size that the CPU runs it in.\n";

enum { READERS = 16, PROMPT_TOKENS = 1024, REPLY_TOKENS = 128 };
#define READ_BYTES MIB
#define READ_SECONDS 1.0

typedef struct {
    const DirectFile *file;
    uint64_t file_bytes, read_bytes;
    Random random;
    pthread_t thread;
} Reader;

static void *read_randomly(void *context) {
    Reader *reader = context;
    void *buffer = aligned_alloc(DIRECT_BLOCK, direct_buffer_bytes(READ_BYTES));
    Error error;
    for (double end = clock_seconds() + READ_SECONDS; clock_seconds() < end; reader->read_bytes += READ_BYTES) {
        uint64_t offset = random_bits(&reader->random) % (reader->file_bytes / READ_BYTES) * READ_BYTES;
        assert_ok(direct_file_read(reader->file, offset, READ_BYTES, buffer, &error), error);
    }
    free(buffer);
    return NULL;
}

static double disk_rate(int descriptor, const char *path) {
    Error error;
    DirectFile *file = direct_file_open(descriptor, path, &error);
    assert_ok(file, error);
    Reader readers[READERS];
    double start = clock_seconds(), bytes = 0;
    for (int i = 0; i < READERS; i++) {
        readers[i] = (Reader){file, (uint64_t)lseek(descriptor, 0, SEEK_END), .random = {(uint64_t)i}};
        assert_int_equal(pthread_create(&readers[i].thread, NULL, read_randomly, &readers[i]), 0);
    }
    for (int i = 0; i < READERS; i++) {
        pthread_join(readers[i].thread, NULL);
        bytes += (double)readers[i].read_bytes;
    }
    direct_file_close(file);
    return bytes / (clock_seconds() - start);
}

// Returns the last logits, to be freed.
static float *time_steps(const Rig *rig, Sequence *sequence, const char *name, int steps, int rows, double rate) {
    float *logits = rig_floats((size_t)rig->vocabulary);
    ExpertTraffic before = rig->backend->table->expert_traffic(rig->backend);
    double start = clock_seconds();
    for (int i = 0; i < steps; i++) rig_logits(rig, &(Piece){sequence, rows, 1}, 1, logits);
    double seconds = clock_seconds() - start;
    ExpertTraffic after = rig->backend->table->expert_traffic(rig->backend);
    double missed = (double)(after.missed_bytes - before.missed_bytes);
    printf("  %-8s %7.1f tokens/s", name, steps * rows / seconds);
    if (missed > 0)
        printf("; MiB a step: used %.0f, missed %.0f, read %.0f; %.0f%% of the disk's limit",
               (double)(after.used_bytes - before.used_bytes) / steps / MIB, missed / steps / MIB,
               (double)(after.read_bytes - before.read_bytes) / steps / MIB, 100 * missed / rate / seconds);
    putchar('\n');
    return logits;
}

static Rig open_rig(const char *path, Placement placement) {
    return rig_open_placed(path, NULL, rig_backend((BackendOptions){.device = "cpu"}), &placement, PROMPT_TOKENS,
                           PROMPT_TOKENS + REPLY_TOKENS);
}

// Closes the rig, and returns a digest of the last logits.
static uint64_t time_model(Rig rig, double rate) {
    Sequence sequence = rig_sequence(&rig, 1, PROMPT_TOKENS + REPLY_TOKENS);
    free(time_steps(&rig, &sequence, "prefill", 1, PROMPT_TOKENS, rate));
    float *logits = time_steps(&rig, &sequence, "decode", REPLY_TOKENS, 1, rate);
    uint64_t digest = 0;
    for (int i = 0; i < rig.vocabulary; i++) digest = mix64(digest + float_bits(logits[i]));
    printf("  %s; %zu MiB resident\n", rig.backend->description, host_resident_bytes().now / MIB);
    free(logits);
    rig_sequence_free(&rig, &sequence);
    rig_close(&rig);
    return digest;
}

// All that the back end takes beside the cache of experts.
static size_t other_bytes(const char *path, int layers) {
    Rig rig = open_rig(path, (Placement){.streamed_layers = layers, .expert_cache_bytes = 64 * MIB});
    BackendMemory memory = rig.backend->table->memory(rig.backend);
    rig_close(&rig);
    return memory.weights + memory.scratch;
}

int main(int argc, char **argv) {
    const SyntheticShape *whole = argc > 4 ? synthetic_shape(argv[2]) : NULL;
    int layers = whole ? (int)strtol(argv[3], NULL, 10) : 0;
    if (layers < 1 || !whole->experts.count) return fputs(usage, stderr), 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    const char *path = argv[1];
    SyntheticShape shape = *whole;
    shape.layers = layers;
    shape.vocabulary = whole->vocabulary / whole->layers * layers;
    synthetic_write(path, &shape, WEIGHT_Q4_K, false);
    int descriptor = open(path, O_RDONLY);
    assert_true(descriptor >= 0 && fsync(descriptor) == 0);
    size_t size = (size_t)lseek(descriptor, 0, SEEK_END), others = other_bytes(path, layers);

    printf("all of its %zu MiB in memory\n", size / MIB);
    uint64_t expected = time_model(open_rig(path, (Placement){0}), INFINITY);
    bool same = true;
    for (int i = 4; i < argc; i++) {
        size_t budget = (size_t)(strtod(argv[i], NULL) * (double)size);
        double rate = disk_rate(descriptor, path);
        printf("in %zu MiB, from a disk that reads %.2f GB/s\n", budget / MIB, rate / 1e9);
        Placement placement = {.streamed_layers = layers, .expert_cache_bytes = budget - MIN(budget, others)};
        same &= time_model(open_rig(path, placement), rate) == expected;
    }
    puts(same ? "same bits" : "DIFFERENT BITS");
    close(descriptor);
    remove(path);
    return !same;
}
