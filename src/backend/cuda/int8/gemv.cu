// A few rows, of any layouts at once, on the tensor cores. A block takes a run of tiles, up to four in a pass. A stage
// of its ring has one record of each of those, and of the rows. A warp multiplies half a tile along the whole row, so
// its sums stay in registers, and it unpacks straight into the tensor cores' fragments.
//
// Lane 4g + t unpacks columns 8t to 8t + 7 of each unit, for outputs 2g and 2g + 1. It holds their sums for rows 2t and
// 2t + 1 of each eight.
#include "backend/cuda/int8/slot.cuh"

namespace {

constexpr int PASS_TILES_MAX = 4, FILLERS = 4, WARP_OUTPUTS = INT8_TILE / 2, EIGHTS = 2;
constexpr int STAGES_LEAST = 3, STAGES_MAX = 8, BARRIERS_BYTES = STAGES_MAX * Ring::BARRIER_BYTES;
constexpr int ROW_BYTES = OPERAND_BYTES + 32; // so that the lanes meet no conflict

using Filler = SlotFiller<true>;

// Shared memory has the ring's barriers and then its stages. A stage has the rows, and then a slot for each tile.
struct GemvPlan {
    int rows, pass_tiles; // at a time
    int crew_shift;       // a crew has 1 << this many fillers
    int stages, stage_bytes, rows_bytes, slot_bytes;
};

// A block's rows and tiles, so many at a time.
struct Pass {
    int first_row, first_tile, rows, tiles;

    __device__ __forceinline__ Pass(const Work &work, const GemvPlan &plan)
        : first_row(work.row_block * plan.rows), first_tile(TileRun(work).first) {
        measure(work, plan);
    }

    __device__ __forceinline__ void measure(const Work &work, const GemvPlan &plan) {
        TileRun run(work);
        rows = min(plan.rows, work.row_count - first_row),
        tiles = min(plan.pass_tiles, run.first + run.count - first_tile);
    }

    __device__ __forceinline__ bool exists() const {
        return rows > 0 && tiles > 0;
    }

    __device__ __forceinline__ void advance(const Work &work, const GemvPlan &plan) {
        first_tile += tiles;
        measure(work, plan);
        if (tiles > 0) return;
        first_row += work.part.row_blocks.value * plan.rows, first_tile = TileRun(work).first;
        measure(work, plan);
    }
};

// The fillers form crews, which take the stages in turn. A crew has a warp for each tile.
__device__ __forceinline__ void fill(const Int8Matmul &matmul, const Work &work, const GemvPlan &plan, int warp,
                                     Ring ring, uint8_t *stages) {
    const Panels &panels = work.part.panels;
    int crews = FILLERS >> plan.crew_shift, member = warp & ((1 << plan.crew_shift) - 1), lane = threadIdx.x % 32;
    int record = ring.stage = warp >> plan.crew_shift;
    unsigned operand_bytes = panels.records.value * OPERAND_BYTES;
    Filler filler(work, stages + plan.rows_bytes + member * plan.slot_bytes);
#pragma unroll 1
    for (Pass pass(work, plan); pass.exists(); pass.advance(work, plan), record -= panels.records.value) {
        unsigned own_row = work.operand_row(matmul, work.output_row(pass.first_row + min(lane, pass.rows - 1)));
#pragma unroll 1
        for (; record < panels.records.value; record += crews) {
            unsigned place = ring.stage * plan.stage_bytes, to = shared_offset(stages) + place + lane * 16;
            ring.await_room();
            if (member < pass.tiles) filler.start(panels, pass.first_tile + member, record, place);
            wait_for_earlier_kernels();
            const uint8_t *from = work.part.operand + (record * OPERAND_BYTES + lane * 16);
#pragma unroll 2
            for (int row = member; row < pass.rows; row += 1 << plan.crew_shift)
                start_copy_if(lane * 16 < OPERAND_BYTES, to + row * ROW_BYTES,
                              from + (size_t)__shfl_sync(ALL_LANES, own_row, row) * operand_bytes);
            ring.full().arrive_after_copies();
            if ((ring.stage += crews) >= ring.stages) ring.stage -= ring.stages, ring.lap ^= 1;
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// One of two neighbouring outputs. Their readers ask for the same loads, which the compiler makes only once.
struct PairReader {
    const Filler::Slot &even;
    const Panels &panels;
    unsigned odd, index;

    __device__ __forceinline__ PairReader(const Filler::Slot &even, unsigned odd)
        : even(even), panels(even.panels), odd(odd), index(even.index + odd) {
    }

    __device__ __forceinline__ unsigned readable(unsigned unit) const {
        return unit;
    }

    template <typename T> __device__ __forceinline__ uint32_t load(unsigned place, int plane = 0) const {
        using Both =
            std::conditional_t<sizeof(T) == 4, uint64_t, std::conditional_t<sizeof(T) == 2, uint32_t, uint16_t>>;
        return (T)(*(const Both *)even.address<T>(place, plane) >> odd * 8 * sizeof(T));
    }

    __device__ __forceinline__ uint32_t load_float(unsigned place) const {
        return *(const uint32_t *)(even.at(place + (even.index * panels.float_bytes & ~3U)) +
                                   (odd * panels.float_bytes & 4));
    }
};

// A warp's outputs times eight rows, of which any that are absent have any bytes.
template <Scales SCALES> struct Product {
    int totals[4] = {};
    float sums[4] = {};

    // What the operand has at this place for the row of the lane's columns, and for the rows of its sums.
    __device__ __forceinline__ static uint2 inputs(const uint8_t *rows, int place) {
        return *(const uint2 *)(rows + place + (threadIdx.x % 32 / 4 * ROW_BYTES + threadIdx.x % 4 * 8));
    }

    template <typename T> __device__ __forceinline__ static T row_value(const uint8_t *rows, int place, int sum) {
        return *(const T *)(rows + place + sum % 2 * ROW_BYTES + threadIdx.x % 4 * 2 * ROW_BYTES);
    }

    // `factors` are each output's, as a Unit has them.
    __device__ __forceinline__ void add_unit(const Panels &panels, const uint8_t *rows, unsigned unit, bool exists,
                                             const uint32_t *codes, const uint32_t (&factors)[2][2]) {
        int half = unit / HALF_UNITS * HALF_BYTES;
        uint2 own = inputs(rows, half + unit % HALF_UNITS * INT8_UNIT);
#pragma unroll
        for (int group = 0; group < 1 + has_two_groups(SCALES); group++) {
            // The lanes that have the other group's columns give zeros.
            bool is_own = !has_two_groups(SCALES) || threadIdx.x / 2 % 2 == group;
            uint32_t words[2] = {is_own ? own.x : 0, is_own ? own.y : 0};
            int dots[4] = {};
            multiply_unit(dots, codes, words);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                totals[i] += is_nested(SCALES) ? dots[i] * (int)factors[i / 2][group] : dots[i];
                if (is_nested(SCALES)) continue;
                float2 row = row_value<float2>(rows, half + HALF_CODE_BYTES + unit % HALF_UNITS * 8, i);
                float2 floats = {__uint_as_float(factors[i / 2][group]), __uint_as_float(factors[i / 2][1])};
                float dot = SCALES == SCALES_ANY
                                ? scaled_dot(fmaf(row.y, panels.lowered, (float)totals[i]), row.y, floats)
                                : (float)totals[i] * floats.x;
                bool ends_block = SCALES != SCALES_ANY || ((unit + 1) & ((1 << panels.unit_shift) - 1)) == 0;
                if (ends_block && exists) sums[i] = fmaf(dot, group ? row.y : row.x, sums[i]);
                if (ends_block) totals[i] = 0;
            }
        }
    }

    // The lane has the suboffsets of units 2t and 2t + 1.
    template <typename Coding>
    __device__ __forceinline__ void finish_record(const uint8_t *rows, const Header (&headers)[2]) {
        uint2 own = inputs(rows, HALF_BYTES + HALF_CODE_BYTES);
        uint32_t suboffsets[4], group_sums[2] = {own.x, own.y};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            auto suboffset = [&](int index) {
                return Coding::suboffset(headers[i % 2], threadIdx.x % 4 * 2 + i / 2, index);
            };
            suboffsets[i] = small_halves(suboffset(0) + (suboffset(1) << 16));
        }
        float offset_totals[4] = {};
        if (Coding::HAS_SUBOFFSETS) multiply_halves(offset_totals, suboffsets, group_sums);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float dot = scaled_dot((float)totals[i], offset_totals[i], headers[i / 2].floats());
            sums[i] = fmaf(dot, row_value<float>(rows, HALF_SCALE_PLACE, i), sums[i]), totals[i] = 0;
        }
    }
};

// The usual layouts are unpacked a whole record at a time, and the others by less, which compiles faster.
template <typename Coding>
__device__ __forceinline__ void multiply_pass(Coding, const Panels &panels, const GemvPlan &plan, int warp, int rows,
                                              Ring &ring, const uint8_t *stages, float (&sums)[EIGHTS][4]) {
    constexpr Scales SCALES = Coding::SCALES;
    constexpr int CHUNK = is_nested(SCALES) && !Coding::ENTRIES ? RECORD_UNITS
                          : SCALES == SCALES_EACH_32            ? HALF_UNITS
                                                                : 2;
    unsigned output = opaque(warp % 2 * WARP_OUTPUTS + threadIdx.x % 32 / 4 * 2);
    typename Coding::Eight columns(opaque(threadIdx.x) % 4);
    Product<SCALES> products[EIGHTS];
#pragma unroll 1
    for (int units = (unsigned)panels.columns / INT8_UNIT; units > 0; units -= RECORD_UNITS) {
        const uint8_t *stage = stages + ring.stage * plan.stage_bytes;
        Filler::Slot slot(panels, stage + plan.rows_bytes + warp / 2 * plan.slot_bytes, output);
        Header headers[2] = {};
        ring.await_data();
#pragma unroll
        for (int i = 0; i < 2; i++) Coding::load_header(PairReader(slot, i), 0, headers[i]);
#pragma unroll 1
        for (unsigned first = 0; first < RECORD_UNITS; first += CHUNK) {
            uint32_t codes[CHUNK][4], factors[CHUNK][2][2];
#pragma unroll
            for (int i = 0; i < 2 * CHUNK; i++) {
                PairReader reader(slot, i % 2);
                auto unit = Coding::find(reader, 0, first + i / 2);
                uint2 eight = Coding::eight_codes(panels, unit, columns);
                codes[i / 2][i % 2] = eight.x, codes[i / 2][2 + i % 2] = eight.y;
#pragma unroll
                for (int index = 0; index < 2; index++)
                    factors[i / 2][i % 2][index] = Coding::factor(reader, headers[i % 2], unit, first + i / 2, index);
            }
#pragma unroll
            for (int eight = 0; eight < EIGHTS && (eight == 0 || 8 * eight < rows); eight++) {
                const uint8_t *own = stage + 8 * eight * ROW_BYTES;
#pragma unroll
                for (int i = 0; i < CHUNK; i++)
                    products[eight].add_unit(panels, own, first + i, first + i < units, codes[i], factors[i]);
                if (is_nested(SCALES) && first + CHUNK == RECORD_UNITS)
                    products[eight].template finish_record<Coding>(own, headers);
            }
        }
        ring.release();
    }
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++) memcpy(sums[eight], products[eight].sums, sizeof *sums);
}

__device__ __forceinline__ void multiply(const Work &work, const GemvPlan &plan, int warp, Ring ring,
                                         const uint8_t *stages) {
    const Panels &panels = work.part.panels;
    wait_for_earlier_kernels();
#pragma unroll 1
    for (Pass pass(work, plan); pass.exists(); pass.advance(work, plan)) {
        if (warp >= 2 * pass.tiles) {
#pragma unroll 1
            for (int record = 0; record < panels.records.value; record++) ring.await_data(), ring.release();
            continue;
        }
        float sums[EIGHTS][4] = {};
        with_any_coding(panels, [&](auto coding) __attribute__((always_inline)) {
            multiply_pass(coding, panels, plan, warp, pass.rows, ring, stages, sums);
        });
        int output = pass.first_tile * INT8_TILE + warp * WARP_OUTPUTS + threadIdx.x % 32 / 4 * 2;
        float factors[2] = {work.last_factor(output), work.last_factor(output + 1)};
        Output outputs[EIGHTS * 4];
#pragma unroll
        for (int i = 0; i < EIGHTS * 4; i++)
            if (int row = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; row < pass.rows)
                outputs[i] = Output(work.part, work.output_row(pass.first_row + row), output + i / 2 % 2);
#pragma unroll
        for (int i = 0; i < EIGHTS * 4; i++) outputs[i].write(sums[i / 4][i % 4] * factors[i / 2 % 2]);
    }
}

__global__ void __launch_bounds__((FILLERS + 2 * PASS_TILES_MAX) * 32, 1)
    int8_gemv_kernel(const __grid_constant__ Int8Matmul matmul, const __grid_constant__ GemvPlan plan) {
    extern __shared__ __align__(128) uint8_t shared[];
    Ring ring = {shared_offset(shared), plan.stages};
    if (threadIdx.x == 0) ring.create(32 << plan.crew_shift, 2 * plan.pass_tiles);
    Work work(matmul);
    let_next_kernel_start(); // only now, so that the routes are settled for it
    __syncthreads();
    int warp = warp_index();
    if (warp < FILLERS)
        fill(matmul, work, plan, warp, ring, shared + BARRIERS_BYTES);
    else
        multiply(work, plan, warp - FILLERS, ring, shared + BARRIERS_BYTES);
}

} // namespace

LAUNCHER int8_gemv(const Launch *launch, const Int8Matmul *original) {
    Int8Matmul matmul = *original;
    int most_rows = matmul.parts->is_routed ? 8 : 8 * EIGHTS, tiles = 0;
    GemvPlan plan = {.rows = CEIL_DIV(matmul.row_count, CEIL_DIV(matmul.row_count, most_rows)),
                     .slot_bytes = Filler::slot_bytes(matmul)};
    unsigned blocks = deal_tiles(matmul, plan.rows, launch->multiprocessors);
    for (int i = 0; i < matmul.part_count; i++) tiles = MAX(tiles, matmul.parts[i].block_tiles);
    plan.rows_bytes = ROUND_UP(plan.rows * ROW_BYTES, Filler::Slot::LINE_BYTES);
    // The last stage's absent rows are read too.
    int spare = BARRIERS_BYTES + (ROUND_UP(plan.rows, 8) - plan.rows) * ROW_BYTES;
    int room = SHARED_BYTES_MAX - spare,
        most_tiles = MIN((room / STAGES_LEAST - plan.rows_bytes) / plan.slot_bytes, PASS_TILES_MAX);
    plan.pass_tiles = CEIL_DIV(tiles, CEIL_DIV(tiles, most_tiles));
    plan.stage_bytes = plan.rows_bytes + plan.pass_tiles * plan.slot_bytes;
    plan.stages = MIN(room / plan.stage_bytes, STAGES_MAX);
    plan.crew_shift = plan.pass_tiles > 2 ? 2 : 1; // so there are fewer crews than stages, and none is two laps ahead
    Grid grid = {blocks, (FILLERS + 2U * plan.pass_tiles) * 32, (size_t)spare + plan.stages * plan.stage_bytes};
    return launch_kernel<int8_gemv_kernel>(launch, grid, matmul, plan);
}
