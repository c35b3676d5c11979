#include "base/os/host.h"

#include "base/os/file.h"
#include "base/os/pressure.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

bool host_has_arm_dot_product(void) {
#if defined(__aarch64__) && defined(__APPLE__)
    return true;
#elif defined(__aarch64__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

bool host_permit_amx(void) {
#if defined(__x86_64__) && defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

// Reads up to two leading numbers of a kernel file. "max", -1 and a missing file give zeros.
static void read_numbers(const char *folder, const char *name, double numbers[2]) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    Buffer text = {0};
    Error ignored;
    file_read_all(path, 4 * KIB, &text, &ignored);
    char *rest;
    numbers[0] = fmax(strtod(buffer_str(&text).data, &rest), 0);
    numbers[1] = fmax(strtod(rest, NULL), 0);
    buffer_free(&text);
}

static double cpu_quota(const char *folder) {
    double quota[2], period[2];
    read_numbers(folder, "cpu.max", quota);
    if (quota[0] > 0 && quota[1] > 0) return quota[0] / quota[1];
    read_numbers(folder, "cpu.cfs_quota_us", quota);
    read_numbers(folder, "cpu.cfs_period_us", period);
    return quota[0] > 0 && period[0] > 0 ? quota[0] / period[0] : INFINITY;
}

static double memory_limit(const char *folder) {
    double limit[2];
    read_numbers(folder, "memory.max", limit);
    if (limit[0] == 0) read_numbers(folder, "memory.limit_in_bytes", limit);
    return limit[0] > 0 ? limit[0] : INFINITY;
}

// The tightest limit on this process's cgroups and their ancestors, in either version of the hierarchy.
static double cgroup_limit(const char *root, double (*limit_of)(const char *folder)) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/proc/self/cgroup", root);
    Buffer groups = {0};
    Error ignored;
    double limit = INFINITY;
    if (file_read_all(folder, 64 * KIB, &groups, &ignored) && groups.data) {
        char *rest;
        for (char *line = strtok_r(groups.data, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
            char *controllers = strchr(line, ':'); // a line is ID:CONTROLLERS:PATH
            char *path = controllers ? strchr(++controllers, ':') : NULL;
            if (!path) continue;
            *path++ = '\0';
            for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
                *end = '\0';
                snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, path);
                limit = fmin(limit, limit_of(folder));
            }
        }
    }
    buffer_free(&groups);
    return limit;
}

HostLimits host_cgroup_limits(const char *root) {
    return (HostLimits){cgroup_limit(root, cpu_quota), cgroup_limit(root, memory_limit)};
}

#ifdef __linux__ // macos/machine.c has the other

// Two threads on one core share its vector units, so the second only adds waiting.
static int affinity_core_count(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        CPU_ZERO(&cores);
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            if (!CPU_ISSET(cpu, &allowed)) continue;
            char folder[64], list[96];
            snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
            snprintf(list, sizeof list, "%s/thread_siblings_list", folder);
            double siblings[2] = {cpu};
            if (access(list, R_OK) == 0) read_numbers(folder, "thread_siblings_list", siblings);
            CPU_SET((int)siblings[0], &cores);
        }
        return CPU_COUNT(&cores);
    }
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

int host_core_count(void) {
    return (int)fmax(1, fmin(affinity_core_count(), floor(host_cgroup_limits("").cores)));
}

size_t host_memory_bytes(void) {
    double machine = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (size_t)fmin(machine, host_cgroup_limits("").memory_bytes);
}

static size_t status_bytes(const char *status, const char *label) {
    const char *found = strstr(status, label);
    return found ? strtoull(found + strlen(label), NULL, 10) * KIB : 0;
}

size_t host_available_bytes(void) {
    Buffer info = {0};
    Error ignored;
    file_read_all("/proc/meminfo", 64 * KIB, &info, &ignored);
    size_t available = status_bytes(buffer_str(&info).data, "\nMemAvailable:"), whole = host_memory_bytes();
    bool is_known = info.size > 0;
    buffer_free(&info);
    return is_known ? MIN(available, whole) : whole;
}

ResidentBytes host_resident_bytes(void) {
    Buffer status = {0};
    Error ignored;
    file_read_all("/proc/self/status", 64 * KIB, &status, &ignored);
    const char *text = buffer_str(&status).data;
    ResidentBytes bytes = {status_bytes(text, "\nVmRSS:"), status_bytes(text, "\nVmHWM:")};
    buffer_free(&status);
    return bytes;
}

// Left alone, glibc gives each thread an arena that keeps its own peak, and raises both thresholds to 32 MiB and more.
void host_prepare_process(void) {
#ifdef __GLIBC__
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, (int)(256 * KIB));
    mallopt(M_TRIM_THRESHOLD, (int)MIB);
#endif
}

void host_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

MemoryPressure memory_pressure(void) {
    return PRESSURE_UNREPORTED;
}

#endif
