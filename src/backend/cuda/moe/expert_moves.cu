#include "backend/cuda/launch.cuh"
#include "backend/cuda/moe/expert_moves.h"
#include "backend/gpu/expert_stream.h"

#include <limits.h>

namespace {

constexpr int MOVE_BLOCKS = 32, MOVE_THREADS = 256, MOVE_BATCH = 4; // half a megabyte in flight, which fills any link

// A thread stands for an expert.
__global__ void __launch_bounds__(EXPERTS_MAX) place_kernel(const __grid_constant__ ExpertPlacing placing) {
    __shared__ __align__(16) int claims[EXPERTS_MAX];
    __shared__ int freed[EXPERTS_MAX];
    int expert = threadIdx.x;
    bool exists = expert < placing.count;
    let_next_kernel_start();
    wait_for_earlier_kernels();
    bool is_chosen = exists && __ldcg(placing.members + expert) > 0;
    int old_slot = exists ? __ldcg(placing.slot_of + expert) : -1, slot = old_slot;
    int age = exists ? __ldcg(placing.ages + expert) : 0;
    if (!placing.is_prefetched) age = expert_next_age(age, is_chosen);
    ExpertTraffic traffic = placing.moves->traffic;
    bool is_missing = slot < 0 && (placing.is_prefetched ? exists : is_chosen);
    bool may_leave = slot >= 0 && !is_chosen && !placing.is_prefetched;
    // Those that are missing come by id, and are negative. Those that may leave come by age and then by id.
    int claim = is_missing ? -1 - expert : may_leave ? (age + 1) * EXPERTS_MAX - expert : INT_MIN;
    claims[expert] = claim;
    int missing = __syncthreads_count(is_missing), evictable = __syncthreads_count(may_leave);
    int leaving = min(evictable, missing), rank = is_missing ? -evictable : 0;
#pragma unroll 8
    for (int quad = 0; quad < blockDim.x / 4 && missing > 0; quad++) {
        int4 others = ((const int4 *)claims)[quad];
        rank += (others.x > claim) + (others.y > claim) + (others.z > claim) + (others.w > claim);
    }
    if (may_leave && rank < leaving) freed[rank] = slot, slot = -1;
    __syncthreads();
    if (is_missing && rank < leaving) slot = freed[rank];

    int placed = min(missing, leaving + placing.staging_count);
    uint8_t *home = placing.home + expert * placing.expert_bytes, *place = home;
    if (slot >= 0)
        place = placing.slots + slot * placing.expert_bytes;
    else if (is_missing && rank < placed)
        place = placing.staging + (rank - leaving) * placing.expert_bytes;
    if (is_missing && rank < placed) placing.moves->moves[rank] = {home, place};
    if (exists) placing.shifts[expert] = place - placing.home, placing.ages[expert] = age;
    if (slot != old_slot) placing.slot_of[expert] = slot;
    int used = __syncthreads_count(is_chosen), missed = __syncthreads_count(is_chosen && old_slot < 0);
    int moved = placed + __syncthreads_count(is_chosen && place == home);
    if (expert > 0) return;
    placing.moves->count = placed;
    placing.moves->traffic = {traffic.used_bytes + used * placing.expert_bytes,
                              traffic.missed_bytes + missed * placing.expert_bytes,
                              traffic.read_bytes + moved * placing.expert_bytes};
}

// A warp takes runs of MOVE_BATCH * 512 bytes. The last block tells the host of the slots, which would hold up the
// kernel before.
__global__ void __launch_bounds__(MOVE_THREADS) move_kernel(const __grid_constant__ ExpertPlacing placing) {
    constexpr int RUN_PIECES = MOVE_BATCH * 32;
    const ExpertMoves *moves = placing.moves;
    int pieces = (int)(placing.expert_bytes / sizeof(uint4));
    let_next_kernel_start();
    wait_for_earlier_kernels();
    if (blockIdx.x == MOVE_BLOCKS) {
        for (int expert = threadIdx.x; expert < placing.count && __ldcg(&moves->count); expert += MOVE_THREADS)
            placing.host_slot_of[expert] = __ldcg(placing.slot_of + expert);
        return;
    }
    int runs = CEIL_DIV(pieces, RUN_PIECES), end = __ldcg(&moves->count) * runs;
    for (int run = (blockIdx.x * MOVE_THREADS + threadIdx.x) / 32; run < end; run += MOVE_BLOCKS * MOVE_THREADS / 32) {
        auto move = moves->moves[run / runs];
        int first = run % runs * RUN_PIECES + threadIdx.x % 32;
        uint4 loaded[MOVE_BATCH];
#pragma unroll
        for (int i = 0; i < MOVE_BATCH; i++)
            if (first + 32 * i < pieces) loaded[i] = __ldcs((const uint4 *)move.from + first + 32 * i);
#pragma unroll
        for (int i = 0; i < MOVE_BATCH; i++)
            if (first + 32 * i < pieces) __stcg((uint4 *)move.to + first + 32 * i, loaded[i]);
    }
}

} // namespace

LAUNCHER place_experts(const Launch *launch, const ExpertPlacing *placing) {
    // Loading a kernel can fail for want of memory, and must not once slots have been given away.
    cudaFuncAttributes loaded;
    cudaError_t status = cudaFuncGetAttributes(&loaded, move_kernel);
    if (!status) status = launch_kernel<place_kernel>(launch, {1, (unsigned)ROUND_UP(placing->count, 32)}, *placing);
    if (status || placing->is_prefetched) return status;
    return launch_kernel<move_kernel>(launch, {MOVE_BLOCKS + 1, MOVE_THREADS}, *placing);
}
