#include "strict_device.h"

#include "base/buffer.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) ((condition) ? (void)0 : breach(#condition))
#define ADDRESS_STRIDE (1ULL << 32) // an address is its allocation's number times this, plus an offset
#define ADDRESS_BASE (1ULL << 62)

enum { GARBAGE = 0x5b, ARGUMENT_BYTES_MAX = 256 };

struct GpuBuffer {
    uint8_t *bytes; // NULL once it is freed
    size_t size;
    GpuMemoryKind kind;
    bool is_released;
};

typedef struct {
    enum { COPY, FILL, BARRIER, KERNEL, SPOIL, FREE } kind;
    GpuMemory to, from;
    uint8_t byte;
    StrictKernel *kernel;
    uint64_t arguments[ARGUMENT_BYTES_MAX / 8];
} Command;

typedef struct {
    Buffer commands;
    uint64_t after[GPU_QUEUE_COUNT];
} Submission;

typedef struct {
    GpuCommands base;
    Buffer commands;
    uint64_t serial; // of its last submission
} StrictCommands;

typedef struct {
    Buffer submissions; // all so far
    uint64_t done;
    uint64_t after[GPU_QUEUE_COUNT];
    StrictCommands *recording;
} StrictQueue;

typedef struct {
    GpuDevice gpu;
    StrictSettings *settings;
    pthread_mutex_t lock; // over the calls that any thread may make
    Buffer buffers;       // of GpuBuffer *
    Buffer upkeep;        // the SPOIL and FREE commands that open the compute queue's next submission
    StrictQueue queues[GPU_QUEUE_COUNT];
    int live_commands;
    bool is_lost;
} Strict;

static _Noreturn void breach(const char *rule) {
    fprintf(stderr, "the strict device requires %s\n", rule);
    abort();
}

static void add(Buffer *list, const void *item, size_t size) {
    buffer_append(list, item, size);
    REQUIRE(!list->failed);
}

static Strict *lock(GpuDevice *device) {
    pthread_mutex_lock(&((Strict *)device)->lock);
    return (Strict *)device;
}

static bool unlock(Strict *strict, bool result) {
    pthread_mutex_unlock(&strict->lock);
    return result;
}

static bool succeeds(Strict *strict, Status status, Error *error) {
    StrictSettings *settings = strict->settings;
    bool is_due = settings->calls_until_failure > 0 && --settings->calls_until_failure == 0;
    strict->is_lost |= is_due && settings->failure_is_loss;
    if (strict->is_lost) return FAIL(error, STATUS_DEVICE_LOST, "planted loss");
    return !is_due || FAIL(error, status, "planted failure");
}

void *strict_bytes(GpuDevice *device, const void *address, size_t size) {
    const Strict *strict = (Strict *)device;
    uint64_t number = ((uintptr_t)address - ADDRESS_BASE) / ADDRESS_STRIDE,
             offset = (uintptr_t)address % ADDRESS_STRIDE;
    REQUIRE(number < BUFFER_COUNT(&strict->buffers, GpuBuffer *));
    const GpuBuffer *buffer = BUFFER_ITEMS(&strict->buffers, GpuBuffer *)[number];
    REQUIRE(buffer->bytes && offset + size <= buffer->size);
    return buffer->bytes + offset;
}

static uint8_t *bytes_of(Strict *strict, GpuMemory memory) {
    uint8_t *bytes = strict_bytes(&strict->gpu, (void *)(uintptr_t)memory.address, memory.size);
    REQUIRE(memory.buffer && bytes == memory.buffer->bytes + memory.offset);
    return bytes;
}

static void free_bytes(GpuBuffer *buffer) {
    free(buffer->bytes);
    buffer->bytes = NULL;
}

static void execute(Strict *strict, const Command *command) {
    GpuMemory to = command->to;
    switch (command->kind) {
    case COPY: memcpy(bytes_of(strict, to), bytes_of(strict, command->from), to.size); break;
    case FILL: memset(bytes_of(strict, to), command->byte, to.size); break;
    case KERNEL: command->kernel(&strict->gpu, command->arguments); break;
    case SPOIL: memset(bytes_of(strict, to), GARBAGE + 1, to.size); break;
    case FREE: free_bytes(to.buffer); break;
    case BARRIER: break;
    }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the chain of waits between queues
static void run_until(Strict *strict, GpuQueue index, uint64_t serial) {
    StrictQueue *queue = &strict->queues[index];
    REQUIRE(serial <= BUFFER_COUNT(&queue->submissions, Submission));
    for (; queue->done < serial && !strict->is_lost; queue->done++) {
        Submission *submission = BUFFER_ITEMS(&queue->submissions, Submission) + queue->done;
        for (GpuQueue other = 0; other < GPU_QUEUE_COUNT; other++) run_until(strict, other, submission->after[other]);
        const Command *commands = BUFFER_ITEMS(&submission->commands, Command);
        size_t count = BUFFER_COUNT(&submission->commands, Command);
        for (size_t first = 0, end; first < count; first = end + 1) {
            for (end = first; end < count && commands[end].kind != BARRIER;) end++;
            for (size_t i = end; i > first; i--) execute(strict, &commands[i - 1]);
        }
        buffer_free(&submission->commands);
    }
}

static void add_upkeep(Strict *strict, const Command *command) {
    add(&strict->upkeep, command, sizeof *command);
    add(&strict->upkeep, &(Command){.kind = BARRIER}, sizeof(Command));
}

static size_t *usage_of(const Strict *strict, GpuMemoryKind kind) {
    return kind == GPU_MEMORY_HOST ? &strict->settings->pinned_bytes : &strict->settings->device_bytes;
}

static size_t room(const Strict *strict) {
    return strict->settings->capacity ? strict->settings->capacity - strict->settings->device_bytes : SIZE_MAX;
}

static bool allocate(GpuDevice *device, GpuMemoryKind kind, size_t size, const char *purpose, GpuMemory *memory,
                     Error *error) {
    Strict *strict = lock(device);
    if (!succeeds(strict, STATUS_NO_MEMORY, error)) return unlock(strict, false);
    if (kind == GPU_MEMORY_DEVICE && size > room(strict))
        return unlock(strict, FAIL(error, STATUS_NO_MEMORY, "no room for %s", purpose));
    GpuBuffer *buffer = malloc(sizeof *buffer);
    REQUIRE(buffer);
    *buffer = (GpuBuffer){.bytes = malloc(MAX(size, 1)), .size = size, .kind = kind};
    REQUIRE(buffer->bytes);
    memset(buffer->bytes, GARBAGE, size);
    *memory = (GpuMemory){buffer, 0, size, ADDRESS_BASE + BUFFER_COUNT(&strict->buffers, GpuBuffer *) * ADDRESS_STRIDE,
                          kind == GPU_MEMORY_HOST || device->shares_host_memory ? buffer->bytes : NULL};
    add(&strict->buffers, (const void *)&buffer, sizeof(GpuBuffer *));
    if (kind == GPU_MEMORY_DEVICE) add_upkeep(strict, &(Command){.kind = SPOIL, .to = *memory});
    *usage_of(strict, kind) += size;
    return unlock(strict, true);
}

static void release(GpuDevice *device, GpuMemory memory) {
    GpuBuffer *buffer = memory.buffer;
    if (!buffer) return;
    Strict *strict = lock(device);
    REQUIRE(!buffer->is_released && memory.offset == 0 && memory.size == buffer->size);
    buffer->is_released = true;
    *usage_of(strict, buffer->kind) -= buffer->size;
    if (buffer->kind == GPU_MEMORY_HOST)
        free_bytes(buffer);
    else
        add_upkeep(strict, &(Command){.kind = FREE, .to = memory});
    unlock(strict, true);
}

static size_t available_bytes(GpuDevice *device) {
    Strict *strict = lock(device);
    size_t bytes = room(strict);
    unlock(strict, true);
    return bytes;
}

static bool write_memory(GpuDevice *device, GpuMemory memory, const void *from, Error *error) {
    Strict *strict = lock(device);
    bool ok = succeeds(strict, STATUS_COMPUTE, error);
    if (ok) memcpy(bytes_of(strict, memory), from, memory.size);
    return unlock(strict, ok);
}

static bool read_memory(GpuDevice *device, GpuMemory memory, void *to, Error *error) {
    Strict *strict = lock(device);
    bool ok = succeeds(strict, STATUS_COMPUTE, error);
    if (ok) memcpy(to, bytes_of(strict, memory), memory.size);
    return unlock(strict, ok);
}

static GpuCommands *begin(GpuDevice *device, GpuQueue queue, bool replays, Error *error) {
    Strict *strict = lock(device);
    REQUIRE(!strict->queues[queue].recording);
    if (!unlock(strict, succeeds(strict, STATUS_NO_MEMORY, error))) return NULL;
    StrictCommands *commands = malloc(sizeof *commands);
    REQUIRE(commands);
    *commands = (StrictCommands){.base = {.device = device, .queue = queue, .replays = replays}};
    if (replays && strict->settings->refuses_replays) error_set(&commands->base.error, STATUS_NO_MEMORY, "no replays");
    strict->queues[queue].recording = commands;
    strict->settings->recordings += replays;
    strict->live_commands++;
    return &commands->base;
}

static void record(GpuCommands *base, const Command *command) {
    if (base->error.status != STATUS_OK) return;
    REQUIRE(((Strict *)base->device)->queues[base->queue].recording == (StrictCommands *)base);
    add(&((StrictCommands *)base)->commands, command, sizeof *command);
}

static void copy(GpuCommands *commands, GpuMemory to, GpuMemory from) {
    REQUIRE(to.size == from.size);
    record(commands, &(Command){.kind = COPY, .to = to, .from = from});
}

static void fill(GpuCommands *commands, GpuMemory memory, uint8_t byte) {
    REQUIRE(memory.offset % 4 == 0 && memory.size % 4 == 0);
    record(commands, &(Command){.kind = FILL, .to = memory, .byte = byte});
}

static void barrier(GpuCommands *commands) {
    record(commands, &(Command){.kind = BARRIER});
}

void strict_launch(GpuCommands *commands, StrictKernel *kernel, const void *arguments, size_t size) {
    REQUIRE(commands->queue == GPU_QUEUE_COMPUTE && size <= ARGUMENT_BYTES_MAX);
    Command command = {.kind = KERNEL, .kernel = kernel};
    memcpy(command.arguments, arguments, size);
    record(commands, &command);
}

static GpuTicket enqueue(Strict *strict, StrictCommands *commands) {
    StrictQueue *queue = &strict->queues[commands->base.queue];
    Submission submission = {0};
    if (commands->base.queue == GPU_QUEUE_COMPUTE) {
        submission.commands = strict->upkeep;
        strict->upkeep = (Buffer){0};
    }
    if (commands->commands.size) add(&submission.commands, commands->commands.data, commands->commands.size);
    memcpy(submission.after, queue->after, sizeof submission.after);
    add(&queue->submissions, &submission, sizeof submission);
    commands->serial = BUFFER_COUNT(&queue->submissions, Submission);
    return (GpuTicket){commands->base.queue, commands->serial};
}

static bool end(GpuCommands *base, Error *error) {
    Strict *strict = lock(base->device);
    REQUIRE(base->replays && strict->queues[base->queue].recording == (StrictCommands *)base);
    strict->queues[base->queue].recording = NULL;
    if (base->error.status != STATUS_OK) *error = base->error;
    return unlock(strict, base->error.status == STATUS_OK);
}

// A planted failure comes at the worst time, once the commands have run.
static bool submit(GpuCommands *base, GpuTicket *ticket, Error *error) {
    StrictCommands *commands = (StrictCommands *)base;
    Strict *strict = lock(base->device);
    StrictQueue *queue = &strict->queues[base->queue];
    if (queue->recording == commands) queue->recording = NULL;
    *ticket = (GpuTicket){0};
    if (base->error.status != STATUS_OK) {
        *error = base->error;
        return unlock(strict, false);
    }
    REQUIRE(!commands->serial || (base->replays && (commands->serial <= queue->done || strict->is_lost)));
    *ticket = enqueue(strict, commands);
    strict->settings->replays += base->replays;
    bool ok = succeeds(strict, STATUS_COMPUTE, error);
    if (!ok || strict->settings->eager_queues >> base->queue & 1) run_until(strict, base->queue, ticket->serial);
    return unlock(strict, ok);
}

static void discard(GpuCommands *base) {
    Strict *strict = (Strict *)base->device;
    StrictCommands *commands = (StrictCommands *)base;
    if (strict->queues[base->queue].recording == commands) strict->queues[base->queue].recording = NULL;
    strict->live_commands--;
    buffer_free(&commands->commands);
    free(commands);
}

static bool order(GpuDevice *device, GpuQueue queue, GpuTicket after, Error *error) {
    Strict *strict = lock(device);
    REQUIRE(!strict->queues[queue].recording);
    bool ok = succeeds(strict, STATUS_COMPUTE, error);
    uint64_t *serial = &strict->queues[queue].after[after.queue];
    if (ok && after.queue != queue) *serial = MAX(*serial, after.serial);
    return unlock(strict, ok);
}

static bool wait_for(GpuDevice *device, GpuTicket ticket, Error *error) {
    Strict *strict = lock(device);
    run_until(strict, ticket.queue, ticket.serial);
    return unlock(strict, succeeds(strict, STATUS_COMPUTE, error));
}

static void close_device(GpuDevice *device) {
    Strict *strict = (Strict *)device;
    REQUIRE(strict->live_commands == 0);
    for (GpuQueue i = 0; i < GPU_QUEUE_COUNT; i++)
        run_until(strict, i, BUFFER_COUNT(&strict->queues[i].submissions, Submission));
    for (StrictQueue *queue = strict->queues; queue < strict->queues + GPU_QUEUE_COUNT; queue++) {
        for (size_t i = 0; i < BUFFER_COUNT(&queue->submissions, Submission); i++)
            buffer_free(&BUFFER_ITEMS(&queue->submissions, Submission)[i].commands);
        buffer_free(&queue->submissions);
    }
    for (size_t i = 0; i < BUFFER_COUNT(&strict->buffers, GpuBuffer *); i++) {
        GpuBuffer *buffer = BUFFER_ITEMS(&strict->buffers, GpuBuffer *)[i];
        REQUIRE(buffer->is_released);
        free_bytes(buffer);
        free(buffer);
    }
    buffer_free(&strict->buffers);
    buffer_free(&strict->upkeep);
    pthread_mutex_destroy(&strict->lock);
    free(strict);
}

GpuDevice *strict_device_open(StrictSettings *settings) {
    static const GpuDeviceTable table = {
        .allocate = allocate,
        .release = release,
        .available_bytes = available_bytes,
        .write = write_memory,
        .read = read_memory,
        .begin = begin,
        .copy = copy,
        .fill = fill,
        .barrier = barrier,
        .end = end,
        .submit = submit,
        .discard = discard,
        .order = order,
        .wait = wait_for,
        .close = close_device,
    };
    Strict *strict = malloc(sizeof *strict);
    REQUIRE(strict);
    *strict = (Strict){.gpu = {.table = &table,
                               .name = "Strict",
                               .shares_host_memory = settings->shares_host_memory,
                               .is_software = true,
                               .allocation_max = ADDRESS_STRIDE},
                       .settings = settings};
    pthread_mutex_init(&strict->lock, NULL);
    return &strict->gpu;
}
