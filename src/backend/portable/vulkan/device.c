// Finding a device, checking what it offers, and opening it.
#include "backend/portable/vulkan/cooperative_matrix.h"

#include "base/os/shared_library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES_MAX = 32, FAMILIES_MAX = 16, TILE_SHAPES_MAX = 256 };

typedef struct {
    VkPhysicalDeviceFeatures2 core;
    VkPhysicalDeviceVulkan11Features v11;
    VkPhysicalDeviceVulkan12Features v12;
    VkPhysicalDeviceVulkan13Features v13;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix;
} Features;

// clang-format off
#define NEEDED_FEATURES(X) \
    X(core.features, shaderInt64) X(core.features, shaderInt16) X(v11, storageBuffer16BitAccess) X(v12, shaderFloat16) \
    X(v12, storageBuffer8BitAccess) X(v12, bufferDeviceAddress) X(v12, timelineSemaphore) X(v12, vulkanMemoryModel) \
    X(v12, vulkanMemoryModelDeviceScope) X(v13, subgroupSizeControl) X(v13, computeFullSubgroups)
// clang-format on

static bool open_instance(Vulkan *vulkan, Error *error) {
    void *loader = shared_library_open(SHARED_LIBRARY_VULKAN);
    if (!loader) return FAIL(error, STATUS_NOT_FOUND, "there is no Vulkan loader (libvulkan1 on Debian and Ubuntu)");
    PFN_vkGetInstanceProcAddr find = (PFN_vkGetInstanceProcAddr)shared_library_symbol(loader, "vkGetInstanceProcAddr");
    PFN_vkCreateInstance create = find ? (PFN_vkCreateInstance)find(NULL, "vkCreateInstance") : NULL;
    if (!create) return FAIL(error, STATUS_UNSUPPORTED, "the Vulkan loader lacks vkCreateInstance");
    vulkan->vk.GetInstanceProcAddr = find;

    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "Hearth",
                                     .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    VkResult result = create(&info, NULL, &vulkan->instance);
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER) return FAIL(error, STATUS_NOT_FOUND, "no Vulkan driver is installed");
    if (!vulkan_check(result, "start Vulkan", error)) return false;

    const char *missing = NULL;
#define LOAD(name)                                                                                                     \
    vulkan->vk.name = (PFN_vk##name)find(vulkan->instance, "vk" #name);                                                \
    missing = vulkan->vk.name ? missing : #name;
    VULKAN_FUNCTIONS(LOAD)
#undef LOAD
    return !missing || FAIL(error, STATUS_UNSUPPORTED, "the Vulkan loader is too old: it lacks vk%s", missing);
}

enum { RANK_DISCRETE, RANK_OTHER, RANK_SOFTWARE, RANK_COUNT };

static int rank_of(const Vulkan *vulkan, VkPhysicalDevice device) {
    VkPhysicalDeviceProperties properties;
    vulkan->vk.GetPhysicalDeviceProperties(device, &properties);
    if (properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) return RANK_SOFTWARE;
    return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? RANK_DISCRETE : RANK_OTHER;
}

static bool find_device(Vulkan *vulkan, int index, Error *error) {
    VkPhysicalDevice devices[DEVICES_MAX];
    uint32_t count = DEVICES_MAX;
    VkResult result = vulkan->vk.EnumeratePhysicalDevices(vulkan->instance, &count, devices);
    if (result == VK_ERROR_INITIALIZATION_FAILED) // the loader's answer where no driver has a device
        count = 0;
    else if (!vulkan_check(result, "list its devices", error))
        return false;
    for (int rank = 0, number = 0; rank < RANK_COUNT; rank++)
        for (uint32_t i = 0; i < count; i++)
            if (rank_of(vulkan, devices[i]) == rank && number++ == index) vulkan->physical = devices[i];
    return vulkan->physical ||
           FAIL(error, STATUS_NOT_FOUND, "there is no Vulkan device %d: %u were found", index, count);
}

static bool check_version(Vulkan *vulkan, Error *error) {
    vulkan->vk.GetPhysicalDeviceProperties(vulkan->physical, &vulkan->properties);
    snprintf(vulkan->portable.gpu.name, sizeof vulkan->portable.gpu.name, "%.127s", vulkan->properties.deviceName);
    uint32_t version = vulkan->properties.apiVersion;
    return version >= VK_API_VERSION_1_3 ||
           FAIL(error, STATUS_UNSUPPORTED, "%s has Vulkan %u.%u, and Hearth needs 1.3", vulkan->portable.gpu.name,
                VK_API_VERSION_MAJOR(version), VK_API_VERSION_MINOR(version));
}

static bool has_extension(const Vulkan *vulkan, const char *name) {
    uint32_t count = 0;
    if (vulkan->vk.EnumerateDeviceExtensionProperties(vulkan->physical, NULL, &count, NULL) < 0) return false;
    VkExtensionProperties *extensions = calloc(count + 1, sizeof *extensions);
    bool found = false;
    if (extensions && vulkan->vk.EnumerateDeviceExtensionProperties(vulkan->physical, NULL, &count, extensions) >= 0)
        for (uint32_t i = 0; i < count; i++) found |= strcmp(extensions[i].extensionName, name) == 0;
    free(extensions);
    return found;
}

static bool read_properties(Vulkan *vulkan, const VulkanOptions *options, Error *error) {
    VkPhysicalDeviceVulkan13Properties v13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
    VkPhysicalDeviceVulkan12Properties v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, .pNext = &v13};
    VkPhysicalDeviceVulkan11Properties v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &v12};
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &v11};
    vulkan->vk.GetPhysicalDeviceProperties2(vulkan->physical, &all);
    VkPhysicalDeviceMemoryProperties2 memory = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    vulkan->vk.GetPhysicalDeviceMemoryProperties2(vulkan->physical, &memory);
    vulkan->memory = memory.memoryProperties;
    vulkan->has_budget = has_extension(vulkan, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);

    GpuDevice *gpu = &vulkan->portable.gpu;
    snprintf(gpu->driver, sizeof gpu->driver, "%.32s %.80s (%x)", v12.driverName, v12.driverInfo,
             all.properties.driverVersion);
    gpu->is_software = all.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    gpu->shares_host_memory = !options->hides_mapping &&
                              (gpu->is_software || all.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU);
    gpu->allocation_max = MIN(v11.maxMemoryAllocationSize, v13.maxBufferSize) / GPU_ALIGNMENT * GPU_ALIGNMENT;

    // Intel's matrix unit works at the smallest size, 8 or 16. AMD's take 32 or 64, and have more registers at 32.
    vulkan->sets_subgroup_size = v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
    uint32_t size =
        vulkan->sets_subgroup_size ? MIN(MAX(16, v13.minSubgroupSize), v13.maxSubgroupSize) : v11.subgroupSize;
    vulkan->portable.traits.subgroup_size = size = options->traits.subgroup_size ? options->traits.subgroup_size : size;

    const VkPhysicalDeviceLimits *limits = &all.properties.limits;
    VkSubgroupFeatureFlags operations =
        VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT | VK_SUBGROUP_FEATURE_VOTE_BIT;
    if ((v11.subgroupSupportedOperations & operations) != operations)
        return FAIL(error, STATUS_UNSUPPORTED, "%s lacks subgroup shuffles or votes", gpu->name);
    if (size < 4 || size > 64)
        return FAIL(error, STATUS_UNSUPPORTED, "%s has subgroups of %u, and Hearth needs 4 to 64", gpu->name, size);
    uint32_t threads = MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]);
    if (threads < KERNEL_THREADS_MAX || limits->maxComputeSharedMemorySize < KERNEL_SHARED_BYTES_MAX)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s has workgroups of %u threads and %u bytes of shared memory, and Hearth needs %d and %d",
                    gpu->name, threads, limits->maxComputeSharedMemorySize, KERNEL_THREADS_MAX,
                    KERNEL_SHARED_BYTES_MAX);
    return true;
}

static void chain_features(Features *features, bool with_matrix) {
    *features = (Features){
        .core = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &features->v11},
        .v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, .pNext = &features->v12},
        .v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .pNext = &features->v13},
        .v13 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES, .pNext = with_matrix ? &features->matrix : NULL},
        .matrix = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR}};
}

// Takes the first of these that has f16 operands and f32 sums. A narrow N wastes the least on steps of few rows.
static void choose_tile(Vulkan *vulkan) {
    static const uint32_t wanted[][3] = {{16, 8, 16}, {16, 16, 16}, {8, 16, 16}, {8, 8, 16}, {8, 8, 8}};
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)vulkan->vk.GetInstanceProcAddr(
            vulkan->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR shapes[TILE_SHAPES_MAX];
    uint32_t count = TILE_SHAPES_MAX;
    for (uint32_t i = 0; i < count; i++)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    if (!list || list(vulkan->physical, &count, shapes) < 0) return;
    for (size_t choice = 0; choice < COUNT_OF(wanted); choice++) {
        for (const VkCooperativeMatrixPropertiesKHR *shape = shapes; shape < shapes + count; shape++) {
            if (shape->MSize != wanted[choice][0] || shape->NSize != wanted[choice][1] ||
                shape->KSize != wanted[choice][2] || shape->scope != VK_SCOPE_SUBGROUP_KHR ||
                shape->AType != VK_COMPONENT_TYPE_FLOAT16_KHR || shape->BType != VK_COMPONENT_TYPE_FLOAT16_KHR ||
                shape->CType != VK_COMPONENT_TYPE_FLOAT32_KHR || shape->ResultType != VK_COMPONENT_TYPE_FLOAT32_KHR)
                continue;
            DeviceTraits *traits = &vulkan->portable.traits;
            traits->tile_m = shape->MSize;
            traits->tile_n = shape->NSize;
            traits->tile_k = shape->KSize;
            return;
        }
    }
}

static bool choose_features(Vulkan *vulkan, const VulkanOptions *options, Features *enabled, Error *error) {
    Features offered;
    chain_features(&offered, !options->plain_fma && has_extension(vulkan, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME));
    vulkan->vk.GetPhysicalDeviceFeatures2(vulkan->physical, &offered.core);
    DeviceTraits *traits = &vulkan->portable.traits;
    if (offered.matrix.cooperativeMatrix) choose_tile(vulkan);
    if (traits->tile_m && options->traits.tile_m) {
        traits->tile_m = options->traits.tile_m;
        traits->tile_n = options->traits.tile_n;
        traits->tile_k = options->traits.tile_k;
    }
    chain_features(enabled, traits->tile_m);
    enabled->matrix.cooperativeMatrix = VK_TRUE;
    const char *missing = NULL;
#define ENABLE(group, name)                                                                                            \
    enabled->group.name = VK_TRUE;                                                                                     \
    missing = offered.group.name ? missing : #name;
    NEEDED_FEATURES(ENABLE)
#undef ENABLE
    return !missing ||
           FAIL(error, STATUS_UNSUPPORTED, "%s lacks the Vulkan feature %s", vulkan->portable.gpu.name, missing);
}

// The first family with all of `with` and none of `without`, or else `fallback`.
static uint32_t find_family(const VkQueueFamilyProperties *families, uint32_t count, VkQueueFlags with,
                            VkQueueFlags without, uint32_t fallback) {
    for (uint32_t i = 0; i < count; i++)
        if ((families[i].queueFlags & (with | without)) == with) return i;
    return fallback;
}

// Kernels keep off the display's queue where they can, and transfers go to the copy engines.
static bool create_device(Vulkan *vulkan, const Features *features, Error *error) {
    VkQueueFamilyProperties families[FAMILIES_MAX];
    uint32_t count = FAMILIES_MAX;
    vulkan->vk.GetPhysicalDeviceQueueFamilyProperties(vulkan->physical, &count, families);
    uint32_t compute = find_family(families, count, VK_QUEUE_COMPUTE_BIT, VK_QUEUE_GRAPHICS_BIT,
                                   find_family(families, count, VK_QUEUE_COMPUTE_BIT, 0, count));
    if (compute == count) return FAIL(error, STATUS_UNSUPPORTED, "%s has no compute queue", vulkan->portable.gpu.name);
    VkQueueFlags others = ~(VkQueueFlags)(VK_QUEUE_TRANSFER_BIT | VK_QUEUE_SPARSE_BINDING_BIT | VK_QUEUE_PROTECTED_BIT);
    uint32_t transfer = find_family(families, count, VK_QUEUE_TRANSFER_BIT, others, compute);

    static const float priorities[QUEUE_COUNT] = {0.5F, 0.5F, 0.5F, 0.5F};
    VkDeviceQueueCreateInfo queues[2];
    uint32_t indices[QUEUE_COUNT];
    for (int i = 0; i < 2; i++)
        queues[i] =
            (VkDeviceQueueCreateInfo){VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = i ? transfer : compute, .pQueuePriorities = priorities};
    for (int i = 0; i < QUEUE_COUNT; i++) {
        VkDeviceQueueCreateInfo *info = &queues[i != GPU_QUEUE_COMPUTE && transfer != compute];
        if (info->queueCount < families[info->queueFamilyIndex].queueCount) info->queueCount++;
        vulkan->queues[i].family = info->queueFamilyIndex;
        indices[i] = info->queueCount - 1;
    }

    const char *extensions[2];
    uint32_t extension_count = 0;
    if (vulkan->has_budget) extensions[extension_count++] = VK_EXT_MEMORY_BUDGET_EXTENSION_NAME;
    if (vulkan->portable.traits.tile_m) extensions[extension_count++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = features,
                               .queueCreateInfoCount = transfer == compute ? 1 : 2,
                               .pQueueCreateInfos = queues,
                               .enabledExtensionCount = extension_count,
                               .ppEnabledExtensionNames = extensions};
    if (!vulkan_check(vulkan->vk.CreateDevice(vulkan->physical, &info, NULL, &vulkan->device), "open", error))
        return false;
    for (int i = 0; i < QUEUE_COUNT; i++)
        vulkan->vk.GetDeviceQueue(vulkan->device, vulkan->queues[i].family, indices[i], &vulkan->queues[i].queue);
    return true;
}

static void vulkan_close(GpuDevice *device) {
    Vulkan *vulkan = (Vulkan *)device;
    // The loader unloads the driver with its last instance. But a thread that has used it may live on, and would run
    // the driver's destructors as it ends.
    if (vulkan->physical) shared_library_keep_all();
    if (vulkan->device) {
        if (vulkan->queues[QUEUE_COUNT - 1].timeline)
            (void)vulkan->vk.DeviceWaitIdle(vulkan->device); // a lost device is idle too
        vulkan_pipelines_close(vulkan);
        vulkan_queues_close(vulkan);
        vulkan_memory_close(vulkan);
        vulkan->vk.DestroyDevice(vulkan->device, NULL);
    }
    if (vulkan->instance && vulkan->vk.DestroyInstance) vulkan->vk.DestroyInstance(vulkan->instance, NULL);
    free(vulkan);
}

static const GpuDeviceTable device_table = {
    .allocate = vulkan_allocate,
    .release = vulkan_release,
    .available_bytes = vulkan_available_bytes,
    .write = vulkan_write,
    .read = vulkan_read,
    .begin = vulkan_begin,
    .copy = vulkan_copy,
    .fill = vulkan_fill,
    .barrier = vulkan_barrier,
    .submit = vulkan_submit,
    .discard = vulkan_discard,
    .order = vulkan_order,
    .wait = vulkan_wait,
    .close = vulkan_close,
};

static const PortableTable portable_table = {vulkan_pipeline, vulkan_dispatch, vulkan_save_pipelines};

static bool start_device(Vulkan *vulkan, const VulkanOptions *options, const Features *features, Error *error) {
    return create_device(vulkan, features, error) && (options->only_compiles || vulkan_queues_open(vulkan, error)) &&
           vulkan_pipelines_open(vulkan, options->cache_folder, error);
}

PortableDevice *vulkan_open(const VulkanOptions *options, Error *error) {
    Vulkan *vulkan = malloc(sizeof *vulkan);
    if (!vulkan) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *vulkan = (Vulkan){.portable = {.gpu.table = &device_table, .table = &portable_table},
                       .submit_lock = PTHREAD_MUTEX_INITIALIZER,
                       .memory_lock = PTHREAD_MUTEX_INITIALIZER,
                       .staging_lock = PTHREAD_MUTEX_INITIALIZER,
                       .pipeline_lock = PTHREAD_MUTEX_INITIALIZER};
    Features features;
    if (open_instance(vulkan, error) && find_device(vulkan, options->index, error) && check_version(vulkan, error) &&
        read_properties(vulkan, options, error) && choose_features(vulkan, options, &features, error) &&
        (options->only_describes || start_device(vulkan, options, &features, error)))
        return &vulkan->portable;
    vulkan_close(&vulkan->portable.gpu);
    return NULL;
}

bool vulkan_check_gpu(int index, Error *error) {
    Vulkan *vulkan = calloc(1, sizeof *vulkan);
    if (!vulkan) return FAIL_NO_MEMORY(error);
    bool ok = open_instance(vulkan, error) && find_device(vulkan, index, error);
    if (ok && rank_of(vulkan, vulkan->physical) == RANK_SOFTWARE)
        ok = FAIL(error, STATUS_NOT_FOUND,
                  "Vulkan has only a software device, which is slower than the CPU and is used only as vulkan:%d",
                  index);
    vulkan_close(&vulkan->portable.gpu);
    return ok;
}
