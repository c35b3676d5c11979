#include "backend/devices.h"

#include "base/log.h"
#include "base/str.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { DIGITS_MAX = 4, REMEMBERED_MAX = 64 };

static DeviceFacts device_of(const DeviceKind *kind, int index) {
    DeviceFacts device = {.kind = kind, .index = index, .is_device = kind->is_gpu, .proportion = NO_PROPORTION};
    if (kind->is_gpu)
        snprintf(device.name, sizeof device.name, "%s:%d", kind->name, index);
    else
        snprintf(device.name, sizeof device.name, "%s", kind->name);
    return device;
}

bool devices_is_auto(const char *choice) {
    return !choice || strcmp(choice, "auto") == 0;
}

static bool skip(const char **text, const char *word) {
    bool is_there = str_starts_with(str_from(*text), str_from(word));
    if (is_there) *text += strlen(word);
    return is_there;
}

static bool read_number(const char **text, int *number) {
    size_t digits = strspn(*text, "0123456789");
    if (digits < 1 || digits > DIGITS_MAX) return false;
    for (*number = 0; digits--; (*text)++) *number = 10 * *number + (**text - '0');
    return true;
}

static bool read_device(const char **text, DeviceFacts *device) {
    const DeviceKind *kind = device_kinds;
    for (; !skip(text, kind->name); kind++)
        if (kind == registry_cpu()) return false;
    int index = 0;
    bool is_numbered = kind->is_gpu && skip(text, ":");
    if (is_numbered && !read_number(text, &index)) return false;
    *device = device_of(kind, index);
    device->choice = is_numbered ? DEVICE_NUMBERED : DEVICE_NAMED;
    return (!skip(text, "=") || read_number(text, &device->proportion)) && (**text == ',' || !**text);
}

static void explain_names(const char *text, Error *error) {
    char gpus[128] = "";
    for (const DeviceKind *kind = device_kinds; kind->is_gpu; kind++)
        snprintf(gpus + strlen(gpus), sizeof gpus - strlen(gpus), ", %s or %s:N", kind->name, kind->name);
    const char *first = device_kinds->name;
    error_set(error, STATUS_INVALID, "--device is auto, cpu%s, or a list such as %s:0,%s:1,cpu, not \"%s\"", gpus,
              first, first, text);
}

bool devices_parse(const char *text, Devices *devices, Error *error) {
    *devices = (Devices){0};
    const char *rest = text;
    do {
        if (devices->count == PARTS_MAX)
            return FAIL(error, STATUS_INVALID, "--device takes at most %d devices", PARTS_MAX);
        DeviceFacts *device = &devices->items[devices->count++], *first = devices->items;
        if (!read_device(&rest, device)) {
            explain_names(text, error);
            return false;
        }
        if (device > first && device->is_device && !device[-1].is_device)
            return FAIL(error, STATUS_INVALID, "--device %s: the CPU comes after the GPUs", text);
        if ((device->proportion == NO_PROPORTION) != (first->proportion == NO_PROPORTION) || first->proportion == 0)
            return FAIL(error, STATUS_INVALID,
                        "--device %s: give a proportion for every device or for none, and not 0 for the first", text);
    } while (skip(&rest, ","));
    return true;
}

BackendOptions devices_options(const BackendOptions *options, const Devices *devices, int index) {
    BackendOptions own = *options;
    own.device = devices->items[index].name;
    bool is_mixed = devices->items[0].is_device != devices->items[devices->count - 1].is_device;
    if (is_mixed && devices->items[index].is_device != registry_is_gpu_kernels(options->kernels)) own.kernels = NULL;
    return own;
}

static Backend *open_device(const DeviceFacts *device, const BackendOptions *options, bool is_for_work, Error *error) {
    const DeviceKind *kind = device->kind;
    BackendOptions own = *options;
    if (self_test_applies(kind, options)) {
        own.kernels = self_test_choose(kind, device->index, device->choice, error);
        if (!own.kernels) return NULL;
    } else {
        own.compiles_lazily = true;
        if (device->choice != DEVICE_NUMBERED && kind->check_gpu && !kind->check_gpu(device->index, error)) return NULL;
    }
    own.only_describes = !is_for_work;
    if (kind->is_portable && is_for_work) own.pipeline_folder = self_test_folder();
    return kind->open(device->index, &own, error);
}

Backend *devices_open(const BackendOptions *options, const Devices *devices, int index, Error *error) {
    const DeviceFacts *device = &devices->items[index];
    BackendOptions own = devices_options(options, devices, index);
    return open_device(device, &own, true, error);
}

static size_t available_at_start(const DeviceFacts *device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static DeviceFacts seen[REMEMBERED_MAX];
    static int count;
    pthread_mutex_lock(&lock);
    int i = 0;
    while (i < count && strcmp(seen[i].name, device->name) != 0) i++;
    if (i == count && count < REMEMBERED_MAX) seen[count++] = *device;
    size_t bytes = i < count ? seen[i].available : device->available;
    pthread_mutex_unlock(&lock);
    return bytes;
}

static bool probe(BackendOptions options, DeviceFacts *device, Error *error) {
    options.device = device->name;
    Backend *backend = open_device(device, &options, false, error);
    if (!backend) return false;
    device->available = backend->table->memory(backend).available;
    device->available_at_start = available_at_start(device);
    device->shares_host_memory = backend->shares_host_memory;
    device->has_int8 = backend->has_int8;
    device->prefers_int8 = backend->prefers_int8;
    device->has_fp8 = backend->has_fp8;
    device->preferred_rows = backend->preferred_rows;
    device->threads = backend->threads;
    backend->table->destroy(backend);
    return true;
}

bool devices_add_cpu(const BackendOptions *options, Devices *devices, Error *error) {
    if (devices->count == PARTS_MAX)
        return FAIL(error, STATUS_INVALID, "at most %d GPUs can work with the CPU", PARTS_MAX - 1);
    int last = devices->count++;
    devices->items[last] = device_of(registry_cpu(), 0);
    if (devices->items[0].proportion != NO_PROPORTION) devices->items[last].proportion = 0;
    return probe(devices_options(options, devices, last), &devices->items[last], error);
}

static pthread_mutex_t miss_lock = PTHREAD_MUTEX_INITIALIZER;
static MissedGpu last_miss;

static void note_miss(const MissedGpu *miss) {
    pthread_mutex_lock(&miss_lock);
    last_miss = *miss;
    pthread_mutex_unlock(&miss_lock);
}

MissedGpu devices_missed_gpu(void) {
    pthread_mutex_lock(&miss_lock);
    MissedGpu miss = last_miss;
    pthread_mutex_unlock(&miss_lock);
    return miss;
}

// Fails, with the first one's cause, if the kind has no GPU that can be used. A portable GPU that fails its self-test
// does not stand in the way of the next, but a driver that crashes or hangs as it opens is not tried again.
static bool probe_gpus(const DeviceKind *kind, const BackendOptions *options, bool wants_all, Devices *devices,
                       Error *error) {
    for (int index = 0; !devices->is_partial && index < PARTS_MAX - 1; index++) {
        DeviceFacts *gpu = &devices->items[devices->count];
        *gpu = device_of(kind, index);
        gpu->choice = devices->count ? DEVICE_FURTHER : DEVICE_FIRST;
        Error later, *cause = index ? &later : error;
        if (probe(*options, gpu, cause)) {
            devices->count++;
            devices->is_partial = !wants_all;
            continue;
        }
        if (devices->count && cause->status != STATUS_NOT_FOUND)
            log_warning("using fewer GPUs, as %s failed: %s", gpu->name, cause->message);
        if (!kind->is_portable || cause->status != STATUS_UNSUPPORTED) break;
    }
    return devices->count > 0;
}

static void say_passed_over(const DeviceFacts *chosen, const Error *cause) {
    static atomic_bool has_said; // the devices are probed again for each model
    if (!atomic_exchange(&has_said, true))
        log_warning("using %s, and not the first choice: %s", chosen->name, cause->message);
}

static bool probe_machine(const BackendOptions *options, bool wants_all, Devices *devices, Error *error) {
    *devices = (Devices){0};
    MissedGpu miss = {0};
    for (const DeviceKind *kind = device_kinds; kind->is_gpu && !devices->count; kind++) {
        if (!devices_is_auto(options->kernels) && !registry_has_kernels(kind, options->kernels)) continue;
        if (probe_gpus(kind, options, wants_all, devices, error)) {
            if (miss.has_driver || devices->items->index)
                say_passed_over(devices->items, miss.has_driver ? &miss.cause : error);
            miss = (MissedGpu){0};
            continue;
        }
        // Of several causes the user is told the first, unless only a later kind was to be expected.
        bool is_expected = kind->is_portable ? error->status != STATUS_NOT_FOUND : kind->has_driver();
        if (miss.cause.status == STATUS_OK || (!miss.has_driver && is_expected))
            miss = (MissedGpu){*error, is_expected};
        else if (!miss.has_driver && kind->has_driver())
            error_set(&miss.cause, miss.cause.status, "%s; and %s", miss.cause.message, error->message);
    }
    if (!devices->count && registry_is_gpu_kernels(options->kernels)) {
        *error = miss.cause;
        return false;
    }
    note_miss(&miss);
    return devices_add_cpu(options, devices, error);
}

bool devices_probe(const BackendOptions *options, bool wants_all, Devices *devices, Error *error) {
    if (devices_is_auto(options->device)) return probe_machine(options, wants_all, devices, error);
    if (!devices_parse(options->device, devices, error)) return false;
    for (int i = 0; i < devices->count; i++) {
        DeviceFacts *device = &devices->items[i];
        if (probe(devices_options(options, devices, i), device, error)) continue;
        if (device->is_device && (error->status == STATUS_NOT_FOUND || error->status == STATUS_UNSUPPORTED))
            error_set(error, error->status, "--device %s: %s. --device cpu needs no GPU.", device->name,
                      error->message);
        return false;
    }
    return true;
}
