// Launching a kernel so that its start overlaps the end of the kernel before it.
//
// Every kernel calls wait_for_earlier_kernels() before it reads anything that the step writes, and before it writes
// anything at all; at least one block must call it even if it has no work, since the next kernel waits only for this
// one. Weights, the step's tables and what earlier steps left may be read sooner.
#pragma once

#include "backend/cuda/launch.h"

#include <cuda_runtime.h>

__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start, and fetch its weights, once every block has called this or ended.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
    dim3 blocks, threads;
    size_t shared_bytes = 0;
    unsigned cluster = 1; // blocks along x; more than one needs Launch.hopper
};

template <auto kernel, typename... Arguments>
cudaError_t launch_kernel(const Launch *launch, Grid grid, const Arguments &...arguments) {
    cudaFuncAttributes now;
    cudaError_t status = cudaFuncGetAttributes(&now, kernel);
    // Kernels that differ in how they divide L1 and shared memory cannot share a multiprocessor.
    if (status == cudaSuccess && now.preferredShmemCarveout != 100)
        status = cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
    // The limit only grows, since graphs hold earlier launches.
    if (status == cudaSuccess && grid.shared_bytes > (size_t)now.maxDynamicSharedSizeBytes)
        status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)grid.shared_bytes);
    if (status != cudaSuccess) return status;

    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (launch->dependent_launch) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
    }
    cudaLaunchConfig_t config = {grid.blocks, grid.threads, grid.shared_bytes, launch->stream, attributes, count};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}
