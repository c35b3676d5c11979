// Recording and submitting. Commands are cut into pieces of bounded work, and each piece is a submission of its own,
// since that is what a watchdog times.
#include "backend/portable/vulkan/context.h"
#include "base/os/clock.h"

#include <stdlib.h>

struct VulkanCommands {
    GpuCommands base;
    Buffer pieces;        // of VkCommandBuffer
    VkCommandBuffer open; // the last piece, until it is ended
    double work;          // in it
    const Pipeline *bound;
    // The stages of the commands since the last barrier, and those that still have to wait for the ones before it.
    VkPipelineStageFlags stages, owed_by, owed_to;
    uint64_t serial; // of its last submission
    VulkanCommands *next;
};

#define KERNELS VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
#define COPIES VK_PIPELINE_STAGE_TRANSFER_BIT
#define POLL_SECONDS 250e-6

static Vulkan *vulkan_of(const VulkanCommands *commands) {
    return (Vulkan *)commands->base.device;
}

bool vulkan_queues_open(Vulkan *vulkan, Error *error) {
    for (Queue *queue = vulkan->queues; queue < vulkan->queues + QUEUE_COUNT; queue++) {
        VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = queue->family};
        VkSemaphoreTypeCreateInfo type = {VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
        VkSemaphoreCreateInfo semaphore = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &type};
        VkResult result = vulkan->vk.CreateCommandPool(vulkan->device, &pool, NULL, &queue->pool);
        if (result == VK_SUCCESS)
            result = vulkan->vk.CreateSemaphore(vulkan->device, &semaphore, NULL, &queue->timeline);
        if (!vulkan_check(result, "create its queues", error)) return false;
    }
    return true;
}

static void free_discarded(const Vulkan *vulkan, Queue *queue, uint64_t done) {
    for (VulkanCommands **link = &queue->discarded; *link;) {
        VulkanCommands *commands = *link;
        if (commands->serial > done) {
            link = &commands->next;
            continue;
        }
        *link = commands->next;
        uint32_t count = (uint32_t)BUFFER_COUNT(&commands->pieces, VkCommandBuffer);
        if (count)
            vulkan->vk.FreeCommandBuffers(vulkan->device, queue->pool, count,
                                          BUFFER_ITEMS(&commands->pieces, VkCommandBuffer));
        buffer_free(&commands->pieces);
        free(commands);
    }
}

void vulkan_queues_close(Vulkan *vulkan) {
    for (Queue *queue = vulkan->queues; queue < vulkan->queues + QUEUE_COUNT; queue++) {
        free_discarded(vulkan, queue, UINT64_MAX);
        vulkan->vk.DestroyCommandPool(vulkan->device, queue->pool, NULL);
        vulkan->vk.DestroySemaphore(vulkan->device, queue->timeline, NULL);
    }
}

static void record_barrier(const VulkanCommands *commands, VkPipelineStageFlags before, VkPipelineStageFlags after) {
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                               .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
    if (before == KERNELS && after == KERNELS) { // the usual case, in which drivers flush less
        barrier.srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT;
        barrier.dstAccessMask = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    }
    vulkan_of(commands)->vk.CmdPipelineBarrier(commands->open, before, after, 0, 1, &barrier, 0, NULL, 0, NULL);
}

static bool end_piece(VulkanCommands *commands) {
    record_barrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_HOST_BIT);
    VkResult result = vulkan_of(commands)->vk.EndCommandBuffer(commands->open);
    commands->open = NULL;
    return vulkan_check(result, "record commands", &commands->base.error);
}

static bool begin_piece(VulkanCommands *commands) {
    Vulkan *vulkan = vulkan_of(commands);
    Error *error = &commands->base.error;
    VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                        .commandPool = vulkan->queues[commands->base.queue].pool,
                                        .commandBufferCount = 1};
    VkCommandBufferBeginInfo begin = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                      .flags =
                                          commands->base.replays ? 0 : VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    VkCommandBuffer piece;
    if (!buffer_reserve(&commands->pieces, sizeof(VkCommandBuffer))) return FAIL_NO_MEMORY(error);
    if (!vulkan_check(vulkan->vk.AllocateCommandBuffers(vulkan->device, &info, &piece), "record commands", error))
        return false;
    buffer_append(&commands->pieces, (const void *)&piece, sizeof(VkCommandBuffer));
    if (!vulkan_check(vulkan->vk.BeginCommandBuffer(piece, &begin), "record commands", error)) return false;
    commands->open = piece;
    commands->work = 0;
    commands->bound = NULL;
    commands->stages = commands->owed_by = commands->owed_to = 0;
    record_barrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT);
    return true;
}

// Makes way for a command. A barrier is recorded only now, when it is known which stage has to wait.
static bool admit(VulkanCommands *commands, VkPipelineStageFlags stage, double work) {
    if (commands->base.error.status != STATUS_OK) return false;
    if (commands->work > 0 && commands->work + work > DISPATCH_WORK_MAX &&
        !(end_piece(commands) && begin_piece(commands)))
        return false;
    if (commands->owed_to & stage) record_barrier(commands, commands->owed_by, stage);
    commands->owed_to &= ~stage;
    commands->stages |= stage;
    commands->work += work;
    return true;
}

void vulkan_barrier(GpuCommands *base) {
    VulkanCommands *commands = (VulkanCommands *)base;
    if (!commands->stages) return;
    // Once a copy has been recorded, the barriers of this piece all cover copies, so that none is left out of a chain.
    commands->owed_by |= commands->stages;
    commands->owed_to = KERNELS | COPIES;
    commands->stages = 0;
}

GpuCommands *vulkan_begin(GpuDevice *device, GpuQueue queue, bool replays, Error *error) {
    VulkanCommands *commands = calloc(1, sizeof *commands);
    if (!commands) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    commands->base = (GpuCommands){.device = device, .queue = queue, .replays = replays};
    if (begin_piece(commands)) return &commands->base;
    *error = commands->base.error;
    vulkan_discard(&commands->base);
    return NULL;
}

void vulkan_copy(GpuCommands *base, GpuMemory to, GpuMemory from) {
    VulkanCommands *commands = (VulkanCommands *)base;
    if (!to.size || !admit(commands, COPIES, 32 * (double)to.size)) return;
    VkBufferCopy region = {from.offset, to.offset, to.size};
    vulkan_of(commands)->vk.CmdCopyBuffer(commands->open, from.buffer->buffer, to.buffer->buffer, 1, &region);
}

void vulkan_fill(GpuCommands *base, GpuMemory memory, uint8_t byte) {
    VulkanCommands *commands = (VulkanCommands *)base;
    if (!memory.size || !admit(commands, COPIES, 16 * (double)memory.size)) return;
    vulkan_of(commands)->vk.CmdFillBuffer(commands->open, memory.buffer->buffer, memory.offset, memory.size,
                                          byte * 0x01010101U);
}

void vulkan_dispatch(GpuCommands *base, const Pipeline *pipeline, const Dispatch *dispatch) {
    VulkanCommands *commands = (VulkanCommands *)base;
    const Vulkan *vulkan = vulkan_of(commands);
    const uint32_t *groups = dispatch->groups;
    if (!groups[0] || !admit(commands, KERNELS, dispatch->work)) return;
    if (!dispatch_check(&pipeline->kernel, dispatch, &base->error)) return;
    if (commands->bound != pipeline)
        vulkan->vk.CmdBindPipeline(commands->open, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->pipeline);
    commands->bound = pipeline;
    vulkan->vk.CmdPushConstants(commands->open, vulkan->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                (uint32_t)dispatch->argument_bytes, dispatch->arguments);
    vulkan->vk.CmdDispatch(commands->open, groups[0], MAX(groups[1], 1), MAX(groups[2], 1));
}

static VkResult submit_piece(Vulkan *vulkan, Queue *queue, VkCommandBuffer piece) {
    VkSemaphore semaphores[QUEUE_COUNT];
    VkPipelineStageFlags stages[QUEUE_COUNT];
    uint64_t serials[QUEUE_COUNT], serial = queue->submitted + 1;
    uint32_t count = 0;
    for (int i = 0; i < QUEUE_COUNT; i++) {
        if (!queue->after[i]) continue;
        semaphores[count] = vulkan->queues[i].timeline;
        stages[count] = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
        serials[count++] = queue->after[i];
    }
    VkTimelineSemaphoreSubmitInfo values = {
        VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, NULL, count, serials, 1, &serial};
    VkSubmitInfo info = {
        VK_STRUCTURE_TYPE_SUBMIT_INFO, &values, count, semaphores, stages, 1, &piece, 1, &queue->timeline};
    VkResult result = vulkan->vk.QueueSubmit(queue->queue, 1, &info, VK_NULL_HANDLE);
    if (result != VK_SUCCESS) return result;
    queue->submitted = serial;
    for (int i = 0; i < QUEUE_COUNT; i++) queue->after[i] = 0;
    return VK_SUCCESS;
}

bool vulkan_submit(GpuCommands *base, GpuTicket *ticket, Error *error) {
    VulkanCommands *commands = (VulkanCommands *)base;
    Vulkan *vulkan = vulkan_of(commands);
    Queue *queue = &vulkan->queues[base->queue];
    *ticket = (GpuTicket){0};
    if (base->error.status != STATUS_OK || (commands->open && !end_piece(commands))) {
        *error = base->error;
        return false;
    }
    VkResult result = VK_SUCCESS;
    pthread_mutex_lock(&vulkan->submit_lock);
    uint64_t before = queue->submitted;
    for (size_t i = 0; result == VK_SUCCESS && i < BUFFER_COUNT(&commands->pieces, VkCommandBuffer); i++)
        result = submit_piece(vulkan, queue, BUFFER_ITEMS(&commands->pieces, VkCommandBuffer)[i]);
    commands->serial = queue->submitted;
    pthread_mutex_unlock(&vulkan->submit_lock);
    if (commands->serial > before) *ticket = (GpuTicket){base->queue, commands->serial};
    if (result == VK_SUCCESS) return true;
    (void)vulkan_wait(base->device, *ticket, error); // the caller may free what the first pieces use
    return vulkan_check(result, "take in commands", error);
}

void vulkan_discard(GpuCommands *base) {
    VulkanCommands *commands = (VulkanCommands *)base;
    if (!commands) return;
    Vulkan *vulkan = vulkan_of(commands);
    Queue *queue = &vulkan->queues[base->queue];
    commands->next = queue->discarded;
    queue->discarded = commands;
    uint64_t done;
    if (vulkan->vk.GetSemaphoreCounterValue(vulkan->device, queue->timeline, &done) == VK_SUCCESS)
        free_discarded(vulkan, queue, done);
}

bool vulkan_order(GpuDevice *device, GpuQueue queue, GpuTicket after, Error *error) {
    (void)error;
    uint64_t *serial = &((Vulkan *)device)->queues[queue].after[after.queue];
    if (after.queue != queue) *serial = MAX(*serial, after.serial);
    return true;
}

static VkResult wait_for(const Vulkan *vulkan, GpuTicket ticket, uint64_t nanoseconds) {
    VkSemaphoreWaitInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, .semaphoreCount = 1,
                                .pSemaphores = &vulkan->queues[ticket.queue].timeline, .pValues = &ticket.serial};
    return vulkan->vk.WaitSemaphores(vulkan->device, &info, nanoseconds);
}

// A thread that sleeps to the end of a step wakes some 50 microseconds late. One step of decode takes as long as the
// last, so this sleeps until just before then, and polls only around that time.
bool vulkan_wait(GpuDevice *device, GpuTicket ticket, Error *error) {
    Vulkan *vulkan = (Vulkan *)device;
    if (!ticket.serial) return true;
    bool polls = ticket.queue == GPU_QUEUE_COMPUTE && !device->is_software;
    double start = clock_seconds(), expected = vulkan->last_wait_seconds;
    VkResult result = VK_TIMEOUT;
    if (polls) result = wait_for(vulkan, ticket, (uint64_t)(MAX(expected - POLL_SECONDS, 0) * 1e9));
    while (polls && result == VK_TIMEOUT && clock_seconds() < start + expected + POLL_SECONDS)
        result = wait_for(vulkan, ticket, 0);
    if (result == VK_TIMEOUT) result = wait_for(vulkan, ticket, UINT64_MAX);
    if (polls) vulkan->last_wait_seconds = clock_seconds() - start;
    return vulkan_check(result, "run commands", error);
}
