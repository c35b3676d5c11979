// Many rows, on the int8 tensor cores. A block takes four tiles and 96 rows, half a record at a time. Four warps each
// unpack a tile into shared memory for the next stage, while twelve each multiply a tile by 32 rows of this one.
//
// Lane 4g + t holds outputs 4g to 4g + 3 of its tile, for rows 2t and 2t + 1 of each eight.
#include "backend/cuda/barrier.cuh"
#include "backend/cuda/int8/tensor.cuh"
#include "backend/cuda/int8/work.cuh"

namespace {

constexpr int TILES = 4, OUTPUTS = TILES * INT8_TILE, WARP_ROWS = 32, EIGHTS = WARP_ROWS / 8;
constexpr int ROWS = 3 * WARP_ROWS, FEEDERS = TILES * 32, THREADS = FEEDERS + TILES * ROWS;
constexpr int LINE_BYTES = HALF_CODE_BYTES + 16; // both strides are odd in 16 bytes, so ldmatrix meets no conflict
constexpr int ROUTED_ROW_BLOCKS = 2;

// A tile's line 8i + g has output 4g + i.
struct Stage {
    uint8_t codes[OUTPUTS][LINE_BYTES];
    uint32_t factors[HALF_UNITS][2][OUTPUTS];
    uint8_t operand[ROWS][HALF_USED_BYTES];
};

struct RecordScales {
    __half2 suboffsets[OUTPUTS][RECORD_UNITS]; // by line
    float scales[OUTPUTS], offsets[OUTPUTS];
};

// A multiplying thread's addresses in the arrays of the first stage. In registers they would spill to local memory,
// whose loads wait behind the feeders'.
enum Place { LINE_PLACE, SUBOFFSET_PLACE, INPUT_PLACE, OUTPUT_PLACE, ROW_PLACE, PLACE_COUNT };

struct Shared {
    Stage stages[2];
    RecordScales records[2];
    unsigned places[PLACE_COUNT][THREADS - FEEDERS];
};

template <typename T> struct alignas(16) Four {
    T of[4];
};

// Of a thread that multiplies.
struct Role {
    unsigned thread = opaque(threadIdx.x) - FEEDERS;
    unsigned lane = thread % 32, tile = thread / 32 % TILES, first_row = thread / 32 / TILES * WARP_ROWS;

    __device__ __forceinline__ unsigned first_output() const {
        return tile * INT8_TILE + lane / 4 * 4;
    }
};

__device__ __forceinline__ void write_places(Shared &shared) {
    Role role;
    unsigned line = role.tile * INT8_TILE + role.lane % 16, places[PLACE_COUNT];
    places[LINE_PLACE] = line * LINE_BYTES + role.lane / 16 * 16;
    places[SUBOFFSET_PLACE] = line * sizeof *RecordScales::suboffsets + role.lane / 16 * 16;
    places[INPUT_PLACE] =
        (role.first_row + role.lane % 8 + role.lane / 16 * 8) * HALF_USED_BYTES + role.lane / 8 % 2 * 16;
    places[OUTPUT_PLACE] = role.first_output() * sizeof(float);
    places[ROW_PLACE] = (role.first_row + role.lane % 4 * 2) * HALF_USED_BYTES;
#pragma unroll
    for (int i = 0; i < PLACE_COUNT; i++) shared.places[i][role.thread] = shared_offset(&shared) + places[i];
}

// Shared memory as a thread sees it from one of its places, so that an array's start is the thread's own part of it.
__device__ __forceinline__ const Shared &seen_from(const Shared &shared, Place place) {
    unsigned address = ((const volatile unsigned *)shared.places[place])[threadIdx.x - FEEDERS];
    return *(const Shared *)__cvta_shared_to_generic(address);
}

// One stage, from each of the places that it is read from.
struct StageViews {
    const Stage &lines, &inputs, &outputs, &rows;

    __device__ __forceinline__ StageViews(const Shared &shared, int half, bool has_rows)
        : lines(seen_from(shared, LINE_PLACE).stages[half]), inputs(seen_from(shared, INPUT_PLACE).stages[half]),
          outputs(seen_from(shared, OUTPUT_PLACE).stages[half]),
          rows(has_rows ? seen_from(shared, ROW_PLACE).stages[half] : lines) {
    }
};

// A warp's tile times its rows. Its arrays are [eight of rows][pair of outputs][2 * output of the pair + row].
template <Scales SCALES> struct Product {
    int totals[EIGHTS][2][4] = {};
    float sums[EIGHTS][2][4] = {};

    template <typename T>
    __device__ __forceinline__ static T row_value(const Stage &rows, int eight, int row, int place) {
        return *(const T *)(rows.operand[eight * 8 + row] + place);
    }

    __device__ __forceinline__ void add_unit(const Panels &panels, const StageViews &stage, int unit) {
        uint32_t weights[2][4], inputs[4];
#pragma unroll
        for (int pair = 0; pair < 2; pair++)
            load_matrices(weights[pair], stage.lines.codes[16 * pair] + unit * INT8_UNIT);
        Four<uint32_t> factors[2];
#pragma unroll
        for (int i = 0; i < (has_two_groups(SCALES) || SCALES == SCALES_ANY ? 2 : 1); i++)
            factors[i] = *(const Four<uint32_t> *)stage.outputs.factors[unit][i];
        bool ends_block = SCALES != SCALES_ANY || ((unit + 1) & ((1 << panels.unit_shift) - 1)) == 0;
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++) {
            if (eight % 2 == 0) load_matrices(inputs, stage.inputs.operand[eight * 8] + unit * INT8_UNIT);
            const uint32_t *own = inputs + eight % 2 * 2;
#pragma unroll
            for (int pair = 0; pair < 2; pair++) {
                if constexpr (SCALES == SCALES_ANY)
                    multiply_unit(totals[eight][pair], weights[pair], own);
                else
                    add_groups(stage, unit, eight, pair, weights[pair], own, factors);
            }
        }
        if (SCALES == SCALES_ANY && ends_block) finish_block(panels, stage, unit, factors);
    }

    __device__ __forceinline__ void add_groups(const StageViews &stage, int unit, int eight, int pair,
                                               const uint32_t *weights, const uint32_t *inputs,
                                               const Four<uint32_t> *factors) {
#pragma unroll
        for (int group = 0; group < (has_two_groups(SCALES) ? 2 : 1); group++) {
            int dots[4] = {};
            if constexpr (has_two_groups(SCALES))
                multiply_group(dots, weights + 2 * group, inputs[group]);
            else
                multiply_unit(dots, weights, inputs);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t factor = factors[group].of[2 * pair + i / 2];
                float &sum = sums[eight][pair][i];
                if constexpr (is_nested(SCALES))
                    totals[eight][pair][i] += dots[i] * (int)factor;
                else
                    sum = fmaf((float)dots[i] * __uint_as_float(factor),
                               row_value<float>(stage.rows, eight, i % 2, HALF_CODE_BYTES + unit * 8 + group * 4), sum);
            }
        }
    }

    __device__ __forceinline__ void finish_block(const Panels &panels, const StageViews &stage, int unit,
                                                 const Four<uint32_t> *factors) {
#pragma unroll
        for (int at = 0; at < EIGHTS * 8; at++) {
            int eight = at / 8, output = at / 2 % 4, i = at % 4;
            float2 row = row_value<float2>(stage.rows, eight, i % 2, HALF_CODE_BYTES + unit * 8);
            float2 floats = {__uint_as_float(factors[0].of[output]), __uint_as_float(factors[1].of[output])};
            int &total = totals[eight][output / 2][i];
            float &sum = sums[eight][output / 2][i];
            sum = fmaf(scaled_dot(fmaf(row.y, panels.lowered, (float)total), row.y, floats), row.x, sum);
            total = 0;
        }
    }

    __device__ __forceinline__ void finish_record(const Shared &shared, const Stage &inputs, unsigned parity) {
        const RecordScales &lines = seen_from(shared, SUBOFFSET_PLACE).records[parity];
        const RecordScales &outputs = seen_from(shared, OUTPUT_PLACE).records[parity];
        const Stage &stage = seen_from(shared, ROW_PLACE).stages[1];
        uint32_t suboffsets[2][4], group_sums[4];
#pragma unroll
        for (int pair = 0; pair < 2; pair++) load_matrices(suboffsets[pair], lines.suboffsets[16 * pair]);
        auto scales = *(const Four<float> *)outputs.scales, offsets = *(const Four<float> *)outputs.offsets;
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++) {
            if (eight % 2 == 0) load_matrices(group_sums, inputs.operand[eight * 8] + HALF_CODE_BYTES);
#pragma unroll
            for (int pair = 0; pair < 2; pair++) {
                float offset_totals[4] = {};
                multiply_halves(offset_totals, suboffsets[pair], group_sums + eight % 2 * 2);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float2 floats = {scales.of[2 * pair + i / 2], offsets.of[2 * pair + i / 2]};
                    float dot = scaled_dot((float)totals[eight][pair][i], offset_totals[i], floats);
                    float &sum = sums[eight][pair][i];
                    sum = fmaf(dot, row_value<float>(stage, eight, i % 2, HALF_SCALE_PLACE), sum);
                    totals[eight][pair][i] = 0;
                }
            }
        }
    }

    // The block's rows begin at `block_row`.
    __device__ __forceinline__ void write(const Work &work, int block_row) const {
        const Int8Part &part = work.part;
        Role role;
        int first = work.first_tile * INT8_TILE + role.first_output(), outputs = part.panels.outputs;
        Four<float> factors = {1, 1, 1, 1};
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (SCALES == SCALES_EACH_16) factors.of[i] = work.last_factor(first + i);
        // All loads come before the first store, or each would wait for the one before it.
        int rows[EIGHTS * 2] = {};
        float4 olds[EIGHTS * 2];
        bool by_fours = outputs % 4 == 0 && !part.bias;
        auto place = [&](int at) { return (float4 *)(part.output + (size_t)rows[at] * outputs + first); };
#pragma unroll
        for (int at = 0; at < EIGHTS * 2; at++) {
            int row = block_row + role.first_row + at / 2 * 8 + role.lane % 4 * 2 + at % 2;
            rows[at] = row < work.row_count && first < outputs ? work.output_row(row) : -1;
        }
#pragma unroll
        for (int at = 0; at < EIGHTS * 2; at++)
            olds[at] = by_fours && part.adds && rows[at] >= 0 ? __ldcg(place(at)) : float4{-0.F, -0.F, -0.F, -0.F};
#pragma unroll
        for (int at = 0; at < EIGHTS * 2; at++) {
            if (rows[at] < 0) continue;
            Four<float> four;
#pragma unroll
            for (int i = 0; i < 4; i++) four.of[i] = sums[at / 2][i / 2][i % 2 * 2 + at % 2] * factors.of[i];
            float4 old = olds[at];
            if (by_fours)
                *place(at) = {four.of[0] + old.x, four.of[1] + old.y, four.of[2] + old.z, four.of[3] + old.w};
            else
                write_singly(part, rows[at], first, four);
        }
    }

    __device__ __forceinline__ static void write_singly(const Int8Part &part, int row, int first, Four<float> four) {
#pragma unroll 1
        for (int i = 0; i < 4; i++) {
            write_output(part, row, first + i, four.of[0]);
            four = {four.of[1], four.of[2], four.of[3]};
        }
    }
};

// Ends a stage. Warps get here from different code, which __syncthreads() does not allow.
__device__ __forceinline__ void meet() {
    asm volatile("barrier.sync 0;" ::: "memory");
}

// Four threads copy a row. A row that is absent keeps any bytes, since none of its sums is written.
struct RowCopies {
    static constexpr int STEP = FEEDERS / 4, COUNT = ROWS / STEP;
    const uint8_t *rows[COUNT];

    __device__ __forceinline__ RowCopies(const Int8Matmul &matmul, const Work &work, int block_row) {
        size_t stride = int8_operand_stride(work.part.panels.columns);
#pragma unroll
        for (int i = 0, row = block_row + threadIdx.x / 4; i < COUNT; i++, row += STEP) {
            int from = work.operand_row(matmul, work.output_row(min(row, work.row_count - 1)));
            rows[i] = row < work.row_count ? work.part.operand + from * stride + threadIdx.x % 4 * 16 : nullptr;
        }
    }

    __device__ __forceinline__ void start(int stage, Stage &into) const {
        unsigned piece = threadIdx.x % 4 * 16, to = shared_offset(into.operand[threadIdx.x / 4] + piece);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const uint8_t *from = rows[i] + stage * HALF_BYTES;
#pragma unroll
            for (int at = 0; at < HALF_USED_BYTES; at += 64)
                start_copy_if(rows[i] && piece + at < HALF_USED_BYTES, to + i * STEP * HALF_USED_BYTES + at, from + at);
        }
        // Loads return in order, so a group that ended after the weights' loads would wait for those too.
        asm volatile("cp.async.commit_group;" ::: "memory");
    }
};

// The output of the block that a feeding thread unpacks. Its line is the thread's own number.
__device__ __forceinline__ int fed_output() {
    return threadIdx.x / 32 * INT8_TILE + threadIdx.x % 8 * 4 + threadIdx.x % 32 / 8;
}

template <Scales SCALES, typename Coding>
__device__ __forceinline__ void store_half(const Reader &reader, const Header &header,
                                           const PackedUnit (&packed)[HALF_UNITS], unsigned half, Stage &stage,
                                           RecordScales &record) {
    Four<uint32_t> suboffsets;
#pragma unroll
    for (int i = 0; i < HALF_UNITS; i++) {
        Unit unit = Coding::unpack(reader, header, packed[i], half * HALF_UNITS + i);
        uint4 *codes = (uint4 *)(stage.codes[threadIdx.x] + i * INT8_UNIT);
        codes[0] = {unit.codes[0], unit.codes[1], unit.codes[2], unit.codes[3]};
        codes[1] = {unit.codes[4], unit.codes[5], unit.codes[6], unit.codes[7]};
        stage.factors[i][0][fed_output()] = unit.factors[0];
        if (has_two_groups(SCALES) || SCALES == SCALES_ANY) stage.factors[i][1][fed_output()] = unit.factors[1];
        suboffsets.of[i] = small_halves(unit.suboffsets[0] + (unit.suboffsets[1] << 16));
    }
    if (!is_nested(SCALES)) return;
    *(uint4 *)(record.suboffsets[threadIdx.x] + half * HALF_UNITS) = *(uint4 *)&suboffsets;
    if (half) record.scales[fed_output()] = header.floats().x, record.offsets[fed_output()] = header.floats().y;
}

// The compiler waits for all loads at once, as a record begins. So the whole of the next is asked for in its first
// stage, unless that would take too many registers. Past the last record, that one is loaded again.
//
// If this run `follows` another, that one's last stage ends while the first weights are on their way.
template <Scales SCALES, typename Coding>
__device__ __forceinline__ void feed(Coding, Reader reader, bool has_tile, const RowCopies &copies, int stages,
                                     bool follows, Shared &shared) {
    constexpr bool LOADS_BOTH = Coding::WORDS <= 6 && SCALES != SCALES_ANY;
    Header next = {};
    PackedUnit packed[2][HALF_UNITS] = {}; // or they would hold their registers through the whole kernel
#pragma unroll 1
    for (int record = -1, last = (stages - 1) / 2; record <= last; record++) {
        Header header = next;
        PackedUnit second[HALF_UNITS];
        memcpy(second, packed[1], sizeof second);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            bool is_due = record >= 0 && 2 * record + half < stages;
            if (is_due) copies.start(2 * record + half, shared.stages[half]);
            if (is_due && has_tile)
                store_half<SCALES, Coding>(reader, header, half ? second : packed[0], half, shared.stages[half],
                                           shared.records[record & 1]);
            auto load = [&](unsigned width) {
                Reader own = reader;
                own.width = width;
                if (half == 0) Coding::load_header(own, min(record + 1, last), next);
#pragma unroll
                for (int i = 0; i < RECORD_UNITS; i++)
                    if (half == (LOADS_BOTH ? 0 : i / HALF_UNITS))
                        Coding::load(own, min(record + 1, last), i, packed[i / HALF_UNITS][i % HALF_UNITS]);
            };
            reader.forget_addresses();
            // With the usual width and layouts, the planes' addresses then take no instructions.
            if (has_tile && is_nested(SCALES) && !Coding::ENTRIES && reader.width == INT8_TILE)
                load(INT8_TILE);
            else if (has_tile)
                load(reader.width);
            asm volatile("cp.async.wait_group 0;" ::: "memory");
            if (is_due || (record < 0 && half == 1 && follows)) meet();
        }
    }
}

template <Scales SCALES>
__device__ __forceinline__ void multiply(const Work &work, int warp, int block_row, int units, const Shared &shared) {
    if (!work.has_tile(work.first_tile + warp % TILES) || block_row + warp / TILES * WARP_ROWS >= work.row_count) {
#pragma unroll 1
        for (int stage = 0; stage <= CEIL_DIV(units, HALF_UNITS); stage++) meet();
        return;
    }
    Product<SCALES> product;
    constexpr int HALVES = is_nested(SCALES) ? 2 : 1; // in a turn of the loop
#pragma unroll 1
    for (unsigned first = 0; first < units; first += HALVES * HALF_UNITS) {
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            StageViews stage(shared, is_nested(SCALES) ? half : first / HALF_UNITS % 2, !is_nested(SCALES));
            meet();
#pragma unroll
            for (int unit = 0; unit < HALF_UNITS; unit++)
                if (is_nested(SCALES) || first + unit < units) product.add_unit(work.part.panels, stage, unit);
            if (half) product.finish_record(shared, stage.inputs, first / RECORD_UNITS % 2);
        }
    }
    meet();
    product.write(work, block_row);
}

template <Scales SCALES>
__global__ void __launch_bounds__(THREADS, 1) int8_gemm_kernel(const __grid_constant__ Int8Matmul matmul) {
    extern __shared__ __align__(16) uint8_t bytes[];
    Shared &shared = *(Shared *)bytes;
    let_next_kernel_start();
    wait_for_earlier_kernels();
    Work work(matmul);
    const Panels &panels = work.part.panels;
    int warp = warp_index(), units = (unsigned)panels.columns / INT8_UNIT;
    int first_row = work.row_block * ROWS, row_step = work.part.row_blocks.value * ROWS;
    if (work.first_tile + TILES <= work.host_tiles || first_row >= work.row_count) return;
    if (warp >= TILES) {
        write_places(shared);
#pragma unroll 1
        for (int row = first_row; row < work.row_count; row += row_step)
            multiply<SCALES>(work, warp - TILES, row, units, shared);
        return;
    }
    Reader reader(panels, work.shift, work.first_tile * INT8_TILE + fed_output());
#pragma unroll 1
    for (int row = first_row; row < work.row_count; row += row_step) {
        RowCopies copies(matmul, work, row);
        with_coding<SCALES>(panels.coding, [&](auto coding) {
            feed<SCALES>(coding, reader, work.has_tile(work.first_tile + warp), copies, CEIL_DIV(units, HALF_UNITS),
                         row > first_row, shared);
        });
    }
    meet();
}

template <Scales SCALES = SCALES_NESTED_32>
cudaError_t launch_gemm(const Launch *launch, Grid grid, const Int8Matmul &matmul) {
    if constexpr (SCALES + 1 < SCALES_COUNT)
        if (matmul.parts->panels.scales != SCALES) return launch_gemm<(Scales)(SCALES + 1)>(launch, grid, matmul);
    return launch_kernel<int8_gemm_kernel<SCALES>>(launch, grid, matmul);
}

} // namespace

LAUNCHER int8_gemm(const Launch *launch, const Int8Matmul *original) {
    static_assert(sizeof(Shared) <= 99 << 10, "a GeForce has no more");
    Int8Matmul matmul = *original;
    for (Int8Part *part = matmul.parts; part < matmul.parts + matmul.part_count; part++) {
        part->block_tiles = TILES;
        part->row_blocks =
            divisor_of(MIN(CEIL_DIV(matmul.row_count, ROWS), part->is_routed ? ROUTED_ROW_BLOCKS : INT32_MAX));
    }
    return launch_gemm(launch, {deal_blocks(matmul), THREADS, sizeof(Shared)}, matmul);
}
