// The engine for many rows on Hopper: wgmma, with inputs that a fifth warpgroup has the copy engine bring in.
// A warpgroup unpacks, multiplies and waits in turn; the other three keep the tensor cores busy meanwhile.
#include "backend/cuda/product_many.cuh"

namespace {

constexpr int STAGES = 12, THREADS = (ITEM_WARPS + 4) * 32;
constexpr int SWIZZLE_BYTES = 8 * OPERAND_LINE_BYTES; // the swizzle repeats after this, and slots are aligned to it

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define SUMS_1(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_4(i) SUMS_1(i), SUMS_1(i + 1), SUMS_1(i + 2), SUMS_1(i + 3)
#define FACTORS "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(inputs)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_48 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(rows, sum_list, factor_list)                                                                             \
    "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.f16.f16 {" sum_list "}, " factor_list ", 1, 1, 1, 0;"

template <int GROUPS>
__device__ __forceinline__ void start_step(float (&sums)[GROUPS][4], const uint32_t (&weights)[4], uint64_t inputs) {
    if constexpr (GROUPS == 4)
        asm volatile(WGMMA(32, FIRST_16, "{%16, %17, %18, %19}, %20") : SUMS_4(0) : FACTORS);
    else if constexpr (GROUPS == 8)
        asm volatile(WGMMA(64, FIRST_32, "{%32, %33, %34, %35}, %36") : SUMS_4(0), SUMS_4(4) : FACTORS);
    else
        asm volatile(WGMMA(128, FIRST_64, "{%64, %65, %66, %67}, %68")
                     : SUMS_4(0), SUMS_4(4), SUMS_4(8), SUMS_4(12)
                     : FACTORS);
}

template <int ROWS> struct Engine {
    static constexpr int STAGE_BYTES = ROWS * OPERAND_LINE_BYTES;
    uint32_t slots;
    Ring ring = {slots + STAGES * STAGE_BYTES, STAGES};

    __device__ __forceinline__ void fill(const uint8_t *from) {
        ring.await_room();
        ring.full().start_bulk_copy(slots + ring.stage * STAGE_BYTES, from, STAGE_BYTES);
        ring.full().arrive();
        ring.advance();
    }

    __device__ __forceinline__ void begin(const Product &, const Item &) {
    }

    __device__ __forceinline__ void skip() {
        ring.await_data();
        ring.release();
    }

    template <typename Work>
    __device__ __forceinline__ void multiply(uint32_t (&fragments)[4][4], float (&sums)[ROWS / 8][4], Work meanwhile) {
        // A matrix descriptor, in units of 16 bytes: 128-byte swizzle, the stride between groups of 8 rows, the start.
        constexpr uint64_t SHAPE = 1ULL << 62 | (uint64_t)(SWIZZLE_BYTES / 16) << 32 | 1 << 16;
        uint32_t start = (slots + ring.stage * STAGE_BYTES) / 16 & 0x3fff;
#pragma unroll
        for (int i = 0; i < 16; i++) asm volatile("" : "+r"(fragments[i / 4][i % 4])); // unpacked before the fence
        meanwhile();
        ring.await_data();
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int step = 0; step < 4; step++) start_step(sums, fragments[step], SHAPE | (start + 2 * step));
        asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
        for (int group = 0; group < ROWS / 8; group++) asm volatile("" : SUMS_1(group)); // read only after the wait
        ring.release();
    }
};

template <int ROWS>
__device__ __forceinline__ void fill_ring(Engine<ROWS> &engine, const Product &product, const Schedule &schedule) {
#pragma unroll 1
    for (int index = blockIdx.x; index < schedule.item_count; index += gridDim.x) {
        Item item = item_at(product, schedule, index);
#pragma unroll 1
        for (int pass = 0; pass < pass_count(&product); pass++) {
            const uint8_t *from = item_inputs<ROWS>(product, item);
#pragma unroll 1
            for (int left = 4 * item.records; left > 0; left--, from += quarter_stride(product)) engine.fill(from);
        }
    }
}

#endif

template <int ROWS>
__global__ void __launch_bounds__(THREADS, 1)
    hopper_kernel(const __grid_constant__ Product product, const __grid_constant__ Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ uint8_t shared[];
    Engine<ROWS> engine = {ROUND_UP(shared_offset(shared), SWIZZLE_BYTES)};
    if (threadIdx.x == 0) engine.ring.create(1, ITEM_WARPS);
    __syncthreads();
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int warp = warp_index();
    if (warp >= ITEM_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        if (threadIdx.x == ITEM_WARPS * 32) fill_ring(engine, product, schedule);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
        work_through_items<ROWS>(engine, product, schedule, warp);
    }
#endif
}

template <int ROWS> cudaError_t launch_rows(const Launch *launch, const Product &product) {
    Schedule schedule = schedule_items(*launch, product, ROWS);
    size_t shared_bytes = SWIZZLE_BYTES + STAGES * (ROWS * OPERAND_LINE_BYTES + Ring::BARRIER_BYTES);
    Grid grid = {(unsigned)MIN(schedule.item_count, launch->multiprocessors), THREADS, shared_bytes};
    return launch_kernel<hopper_kernel<ROWS>>(launch, grid, product, schedule);
}

} // namespace

LAUNCHER product_many_hopper(const Launch *launch, const Product *product) {
    if (product->row_count <= 32) return launch_rows<32>(launch, *product);
    return product->row_count <= 64 ? launch_rows<64>(launch, *product) : launch_rows<128>(launch, *product);
}
