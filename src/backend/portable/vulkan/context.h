// What the Vulkan driver's files share.
#pragma once

#include "backend/portable/vulkan/vulkan.h"
#include "base/buffer.h"

#include <pthread.h>

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

// clang-format off
#define VULKAN_FUNCTIONS(X) \
    X(DestroyInstance) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) \
    X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceQueueFamilyProperties) X(CreateDevice) X(DestroyDevice) \
    X(DeviceWaitIdle) X(GetDeviceQueue) X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) \
    X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory) X(GetBufferDeviceAddress) X(CreateSemaphore) \
    X(DestroySemaphore) X(WaitSemaphores) X(GetSemaphoreCounterValue) X(CreateCommandPool) X(DestroyCommandPool) \
    X(AllocateCommandBuffers) X(FreeCommandBuffers) X(BeginCommandBuffer) X(EndCommandBuffer) X(QueueSubmit) \
    X(CmdCopyBuffer) X(CmdFillBuffer) X(CmdPipelineBarrier) X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
    X(CreateComputePipelines) X(DestroyPipeline) X(CreatePipelineCache) X(DestroyPipelineCache) \
    X(GetPipelineCacheData)
// clang-format on

// The public queues, and one more for write and read.
enum { QUEUE_STAGING = GPU_QUEUE_COUNT, QUEUE_COUNT };

typedef struct VulkanCommands VulkanCommands;

// Several of these may share one VkQueue.
typedef struct {
    VkQueue queue;
    uint32_t family;
    VkCommandPool pool;
    VkSemaphore timeline;        // reaches a submission's serial when it is done
    uint64_t submitted;          // under submit_lock
    uint64_t after[QUEUE_COUNT]; // the serials that its next submission waits for
    VulkanCommands *discarded;   // but perhaps still running
} Queue;

typedef struct {
    PortableDevice portable;
    struct {
        PFN_vkGetInstanceProcAddr GetInstanceProcAddr;
#define DECLARE(name) PFN_vk##name name;
        VULKAN_FUNCTIONS(DECLARE)
#undef DECLARE
    } vk;
    VkInstance instance;
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkDevice device;
    bool has_budget, sets_subgroup_size;

    pthread_mutex_t submit_lock;
    Queue queues[QUEUE_COUNT];
    _Atomic double last_wait_seconds; // for the compute queue

    pthread_mutex_t memory_lock;
    VkPhysicalDeviceMemoryProperties memory;
    GpuBuffer *buffers;

    pthread_mutex_t staging_lock; // also of QUEUE_STAGING
    GpuMemory staging;

    pthread_mutex_t pipeline_lock;
    VkPipelineLayout layout;
    VkPipelineCache cache;
    Buffer cache_path;
    size_t saved_bytes; // of the cache, as its file has it
    Pipeline *pipelines;
} Vulkan;

struct GpuBuffer {
    GpuBuffer *next;
    GpuMemoryKind kind;
    VkBuffer buffer;
    VkDeviceMemory memory;
    uint32_t heap;
    GpuMemory whole;
    size_t used;
    Buffer gaps; // of Gap, in order and never touching
};

struct Pipeline {
    Pipeline *next;
    Kernel kernel;
    VkPipeline pipeline;
};

// result.c. `action` completes "the GPU failed to".
bool vulkan_check(VkResult result, const char *action, Error *error);

// memory.c
bool vulkan_allocate(GpuDevice *device, GpuMemoryKind kind, size_t size, const char *purpose, GpuMemory *memory,
                     Error *error);
void vulkan_release(GpuDevice *device, GpuMemory memory);
size_t vulkan_available_bytes(GpuDevice *device);
bool vulkan_write(GpuDevice *device, GpuMemory memory, const void *from, Error *error);
bool vulkan_read(GpuDevice *device, GpuMemory memory, void *to, Error *error);
void vulkan_memory_close(Vulkan *vulkan);

// commands.c
bool vulkan_queues_open(Vulkan *vulkan, Error *error);
void vulkan_queues_close(Vulkan *vulkan);
GpuCommands *vulkan_begin(GpuDevice *device, GpuQueue queue, bool replays, Error *error);
void vulkan_copy(GpuCommands *base, GpuMemory to, GpuMemory from);
void vulkan_fill(GpuCommands *base, GpuMemory memory, uint8_t byte);
void vulkan_barrier(GpuCommands *base);
void vulkan_dispatch(GpuCommands *base, const Pipeline *pipeline, const Dispatch *dispatch);
bool vulkan_submit(GpuCommands *base, GpuTicket *ticket, Error *error);
void vulkan_discard(GpuCommands *base);
bool vulkan_order(GpuDevice *device, GpuQueue queue, GpuTicket after, Error *error);
bool vulkan_wait(GpuDevice *device, GpuTicket ticket, Error *error);

// pipelines.c
bool vulkan_pipelines_open(Vulkan *vulkan, const char *cache_folder, Error *error);
void vulkan_pipelines_close(Vulkan *vulkan);
const Pipeline *vulkan_pipeline(PortableDevice *device, const Kernel *kernel, Error *error);
bool vulkan_save_pipelines(PortableDevice *device, Error *error);
