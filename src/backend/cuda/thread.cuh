// A thread's warp, and its addresses in shared memory.
#pragma once

#include <stdint.h>

// Through a shuffle, so that the compiler knows it to be the same in all lanes.
__device__ __forceinline__ int warp_index() {
    return __shfl_sync(~0U, threadIdx.x / 32, 0);
}

__device__ __forceinline__ uint32_t shared_offset(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}
