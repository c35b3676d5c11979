// The engine for grouped experts on Hopper: wgmma, as narrow as the ticket's rows allow.
#include "backend/cuda/mixture_grouped.cuh"

namespace {

constexpr int ROWS = 96, STAGES = 12;
using Shared = GroupedShared<ROWS, STAGES>;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Engine {
    uint32_t slots;
    Ring ring;
    int rows;

    __device__ __forceinline__ void multiply(uint32_t (&fragments)[4][4], float (&sums)[ROWS / 8][4]) {
        uint32_t lines = slots + ring.stage * Shared::STAGE_BYTES;
        settle_fragments(fragments);
        ring.await_data();
        if (rows > 64)
            rows > 80 ? multiply_quarter<12>(sums, fragments, lines) : multiply_quarter<10>(sums, fragments, lines);
        else if (rows > 32)
            rows > 48 ? multiply_quarter<8>(sums, fragments, lines) : multiply_quarter<6>(sums, fragments, lines);
        else
            rows > 16 ? multiply_quarter<4>(sums, fragments, lines) : multiply_quarter<2>(sums, fragments, lines);
    }
};

#endif

__global__ void __launch_bounds__(GROUPED_THREADS, 1)
    hopper_experts_kernel(const __grid_constant__ MixtureJob job, bool is_down) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Shared &shared = start_grouped<Shared>();
    int warp = warp_index();
    if (warp >= ITEM_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        Gatherer<ROWS, STAGES>{job, is_down, shared}.run();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
        work_through_tickets<Engine>(job, is_down, shared, warp);
    }
#endif
}

} // namespace

cudaError_t grouped_experts_hopper(const Launch *launch, const MixtureJob &job) {
    return launch_grouped<hopper_experts_kernel, Shared>(launch, job);
}
