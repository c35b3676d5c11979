// The experts of many rows: the choice of a kernel for them, and adding up each row's results.
#include "backend/cuda/matmul/staging.cuh"
#include "backend/cuda/moe/moe.cuh"

namespace {

constexpr int ADDING_THREADS = 256;

// A block takes a row.
__global__ void __launch_bounds__(ADDING_THREADS, 2) add_results_kernel(const __grid_constant__ MoeJob job) {
    constexpr int BATCH = 9; // of loads in flight
    let_next_kernel_start();
    size_t row = blockIdx.x;
    for (int column = threadIdx.x * 8; job.staging.weight && row == 0 && column < job.width;
         column += ADDING_THREADS * 8)
        prefetch_line((const uint8_t *)(job.staging.weight + column));
    wait_for_earlier_kernels();
    stage_row(job.staging, row, job.width, [&](int column, float (&x)[8]) {
        float *output = job.output + row * job.width + column;
        alignas(16) float before[8] = {};
        if (job.output == job.input) load_eight(before, output);
        float2 sums[4] = {};
#pragma unroll 1
        for (int first = 0; first < job.slots; first += BATCH) {
            float weights[BATCH];
            uint4 results[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                size_t entry = row * job.slots + min(first + i, job.slots - 1);
                weights[i] = __ldcg(job.scratch.weights + entry);
                results[i] = __ldcg((const uint4 *)(job.scratch.results + entry * job.width + column));
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                uint32_t pairs[4] = {results[i].x, results[i].y, results[i].z, results[i].w};
#pragma unroll
                for (int j = 0; j < 4; j++)
                    if (first + i < job.slots) sums[j] = add_result(sums[j], weights[i], pairs[j]);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) ((float2 *)x)[i] = moe_output(((float2 *)before)[i], sums[i]);
        *(float4 *)output = *(float4 *)x, *(float4 *)(output + 4) = *(float4 *)(x + 4);
    });
}

} // namespace

LAUNCHER moe_grouped(const Launch *launch, const MoeJob *job) {
    constexpr int BAND_MEMBERS_MAX = 17; // of an expert on average; with more, wgmma is quicker
    bool has_many = launch->hopper && job->row_count * job->chosen > BAND_MEMBERS_MAX * job->count;
    cudaError_t status = has_many ? experts_by_wgmma(launch, *job) : experts_by_bands(launch, *job);
    Grid grid = {(unsigned)job->row_count, ADDING_THREADS};
    return status ? status : launch_kernel<add_results_kernel>(launch, grid, *job);
}
