#include "backend/cpu/simd/kernels.h"

#include "base/os/host.h"

#include <string.h>

extern const Kernels kernels_scalar, kernels_avx2, kernels_avx512, kernels_neon;

enum { SETS_MAX = 4 };

#if defined(__x86_64__)
#include "backend/cpu/simd/amx/amx.h"

#include <cpuid.h>

static bool has_amx(void) {
    enum { TILES_AND_INT8 = 3 << 24 };
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & TILES_AND_INT8) == TILES_AND_INT8 &&
           host_permit_amx();
}

static int list_vector_sets(const Kernels **sets) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    int count = 0;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
        if (has_amx()) sets[count++] = amx_kernels();
        sets[count++] = &kernels_avx512;
    }
    sets[count++] = &kernels_avx2;
    return count;
}
#elif defined(__aarch64__)
static int list_vector_sets(const Kernels **sets) {
    sets[0] = &kernels_neon;
    return host_has_arm_dot_product() ? 1 : 0;
}
#else
static int list_vector_sets(__attribute__((unused)) const Kernels **sets) {
    return 0;
}
#endif

// A Xeon reads a fifth faster from two places than from one. Zen 5 gains a tenth from one place, and Zen 3 from
// four, with little asked for ahead. Zen 4 has Zen 3's family number, and only AVX-512 tells them apart.
ReadPattern kernels_read_pattern(void) {
#if defined(__x86_64__)
    enum { ZEN_5_FAMILY = 26 };
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    bool is_amd = __builtin_cpu_is("amd");
    if (is_amd && (eax >> 8 & 15) + (eax >> 20 & 255) >= ZEN_5_FAMILY) return (ReadPattern){1, 8192};
    if (is_amd && !__builtin_cpu_supports("avx512f")) return (ReadPattern){4, 2048};
#endif
    return (ReadPattern){2, 8192};
}

const Kernels *kernels_choose(const char *name, Error *error) {
    const Kernels *best_first[SETS_MAX];
    int count = list_vector_sets(best_first);
    best_first[count++] = &kernels_scalar;
    if (!name || strcmp(name, "auto") == 0) return best_first[0];
    for (int i = 0; i < count; i++)
        if (strcmp(name, best_first[i]->name) == 0) return best_first[i];

    static const char *const known[] = {"avx2", "avx512", "amx", "neon"};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(name, known[i]) == 0)
            return FAIL_NULL(error, STATUS_UNSUPPORTED, "this processor cannot run the %s kernels; its best are %s",
                             name, best_first[0]->name);
    return FAIL_NULL(error, STATUS_INVALID,
                     "unknown CPU kernels \"%s\": choose auto, scalar, avx2, avx512, amx or neon", name);
}
