// What this process may use of the machine: affinity and cgroup limits count.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// For facts about other programs, such as where they keep their files. A difference in calls belongs in this folder.
#ifdef __APPLE__
#define HOST_IS_MACOS true
#else
#define HOST_IS_MACOS false
#endif

// Whether this is an Arm processor with the dot product instructions of ARMv8.2.
bool host_has_arm_dot_product(void);

// Asks the system to let all threads of this process use the tile registers of a processor with AMX.
bool host_permit_amx(void);

// Threads that can compute at once: physical cores in the affinity mask, or the cgroup's quota if that is less. On a
// Mac, its performance cores.
int host_core_count(void);

size_t host_memory_bytes(void);

// Of those, what could be taken now without swapping. The page cache counts as available.
size_t host_available_bytes(void);

typedef struct {
    size_t now, peak; // on macOS, of the footprint; 0 where the system does not tell
} ResidentBytes;

ResidentBytes host_resident_bytes(void);

// Mends the system's defaults: glibc's heap is made to give back what is freed, so that resident memory follows use,
// and macOS's limits on open files and on a GPU's time are raised. Call it before any thread starts.
void host_prepare_process(void);
void host_trim_heap(void); // gives back the free pages in the heap's middle too

typedef struct {
    double cores, memory_bytes; // INFINITY for no limit
} HostLimits;

// Reads /proc and /sys below `root`, which is "" for this machine's.
HostLimits host_cgroup_limits(const char *root);
