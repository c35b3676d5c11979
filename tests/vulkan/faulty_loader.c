// A Vulkan loader that hands every call to the real one, whose path is in REAL_LOADER, and plants faults on the way.
// PLANT has words of the form WHERE:WHAT. WHERE is a kernel set, for the process that checks it; `identify` or `race`,
// for those trials; or `main`, for the program itself. WHAT is one of:
//
//     refuse      no pipeline compiles
//     crash       the first pipeline to be compiled crashes the process; in `identify`, opening Vulkan does
//     hang        or that never returns. The process's own alarm is brought forward, so that nobody waits long for it
//     full        no memory can be allocated
//     garble      kernels are not run
//     drift       norms of one row get a larger epsilon
//     idle        kernels are neither compiled nor run, and copies are not made, so the device is as fast as can be
//     lost        the device is lost once a kernel has been recorded
//     slow        each submission takes a while
//     stall       so does each thread's first pipeline
//     integrated, discrete   the device has that type
//     updated     its driver has another version
//
// Each process says on standard error what it is, and the program itself each pipeline and the cache that it is given.
#define _GNU_SOURCE
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vulkan/vulkan_core.h>

#define WRAPPED(X)                                                                                                     \
    X(CreateInstance)                                                                                                  \
    X(GetPhysicalDeviceProperties)                                                                                     \
    X(GetPhysicalDeviceProperties2)                                                                                    \
    X(AllocateMemory)                                                                                                  \
    X(CreatePipelineCache)                                                                                             \
    X(CreateComputePipelines)                                                                                          \
    X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdCopyBuffer) X(QueueSubmit)

#define DECLARE(name) static PFN_vk##name real_##name;
WRAPPED(DECLARE)

static const char *where = "main";
static bool is_idle;
static _Thread_local char constants[128]; // the last that were pushed
static _Thread_local uint32_t constant_bytes;
static _Thread_local VkPipelineLayout layout;

static bool is_planted(const char *what) {
    char word[64];
    snprintf(word, sizeof word, "%s:%s", where, what);
    return strstr(getenv("PLANT"), word) != NULL;
}

// The C library gives a constructor the program's arguments: hearth --self-test-trial TASK KIND INDEX SET.
__attribute__((constructor)) static void find_place(int argc, char **argv) {
    if (argc == 6 && strcmp(argv[1], "--self-test-trial") == 0)
        where = strcmp(argv[2], "check") == 0 ? argv[5] : strcmp(argv[2], "race") == 0 ? "race" : "identify";
    is_idle = is_planted("idle");
    fprintf(stderr, "loader: in %s\n", where);
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *allocator,
                               VkInstance *instance) {
    if (strcmp(where, "identify") == 0 && is_planted("crash")) raise(SIGSEGV);
    return real_CreateInstance(info, allocator, instance);
}

static void disguise(VkPhysicalDeviceProperties *properties) {
    if (is_planted("integrated")) properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    if (is_planted("discrete")) properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    properties->driverVersion += is_planted("updated");
}

static void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties *properties) {
    real_GetPhysicalDeviceProperties(device, properties);
    disguise(properties);
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *properties) {
    real_GetPhysicalDeviceProperties2(device, properties);
    disguise(&properties->properties);
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info,
                               const VkAllocationCallbacks *allocator, VkDeviceMemory *memory) {
    return is_planted("full") ? VK_ERROR_OUT_OF_DEVICE_MEMORY : real_AllocateMemory(device, info, allocator, memory);
}

static VkResult CreatePipelineCache(VkDevice device, const VkPipelineCacheCreateInfo *info,
                                    const VkAllocationCallbacks *allocator, VkPipelineCache *cache) {
    if (info->initialDataSize) fprintf(stderr, "loader: %s is given a cache\n", where);
    return real_CreatePipelineCache(device, info, allocator, cache);
}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos, const VkAllocationCallbacks *allocator,
                                       VkPipeline *pipelines) {
    static _Thread_local bool has_stalled;
    if (strcmp(where, "main") == 0) fputs("loader: a pipeline\n", stderr);
    if (is_planted("crash")) raise(SIGSEGV);
    if (is_planted("hang") && alarm(0)) alarm(1);
    while (is_planted("hang")) pause();
    if (is_planted("stall") && !has_stalled) usleep(2100 * 1000);
    has_stalled = true;
    *pipelines = VK_NULL_HANDLE;
    if (is_planted("refuse")) return VK_ERROR_UNKNOWN;
    return is_idle ? VK_SUCCESS : real_CreateComputePipelines(device, cache, count, infos, allocator, pipelines);
}

static void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint point, VkPipeline pipeline) {
    if (!is_idle) real_CmdBindPipeline(commands, point, pipeline);
}

static void CmdPushConstants(VkCommandBuffer commands, VkPipelineLayout own_layout, VkShaderStageFlags stages,
                             uint32_t offset, uint32_t size, const void *values) {
    layout = own_layout;
    constant_bytes = size;
    memcpy(constants, values, size);
    real_CmdPushConstants(commands, own_layout, stages, offset, size, values);
}

static bool has_dispatched;

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    has_dispatched = true;
    if (x * y * z == 1 && is_planted("drift")) {
        void *epsilon = memmem(constants, constant_bytes, &(float){1e-6F}, sizeof(float));
        if (epsilon) memcpy(epsilon, &(float){1e-4F}, sizeof(float));
        real_CmdPushConstants(commands, layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, constant_bytes, constants);
    }
    if (!is_idle && !is_planted("garble")) real_CmdDispatch(commands, x, y, z);
}

static void CmdCopyBuffer(VkCommandBuffer commands, VkBuffer from, VkBuffer to, uint32_t count,
                          const VkBufferCopy *regions) {
    if (!is_idle) real_CmdCopyBuffer(commands, from, to, count, regions);
}

// A race is lost by a wide margin, even against a CPU that is busy.
static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *submissions, VkFence fence) {
    if (has_dispatched && is_planted("lost")) return VK_ERROR_DEVICE_LOST;
    if (is_planted("slow")) usleep((strcmp(where, "race") == 0 ? 1500 : 10) * 1000);
    return real_QueueSubmit(queue, count, submissions, fence);
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name) {
    static PFN_vkGetInstanceProcAddr find;
    if (!find) find = (PFN_vkGetInstanceProcAddr)dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), __func__);
    PFN_vkVoidFunction real = find(instance, name);
#define WRAP(own)                                                                                                      \
    if (real && strcmp(name, "vk" #own) == 0) return real_##own = (PFN_vk##own)real, (PFN_vkVoidFunction)(own);
    WRAPPED(WRAP)
    return real;
}
