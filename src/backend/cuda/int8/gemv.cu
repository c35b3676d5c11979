// Few rows, of any layouts at once. A warp loads one record of a tile, unpacks it into registers, and finds each row's
// scaled dots, with dp4a or on the tensor cores. They wait in shared memory, where one warp for each row then adds them
// in order.
#include "backend/cuda/int8/tensor.cuh"
#include "backend/cuda/int8/work.cuh"

namespace {

constexpr int WARPS = 8, ROWS_MAX = 16, OPERAND_BYTES = 2 * HALF_BYTES;
constexpr int ROW_BYTES = OPERAND_BYTES + 16; // odd in 16 bytes, so that ldmatrix meets no conflict
constexpr int TENSOR_ROWS_MIN = 3, LINES_BYTES = INT8_TILE * INT8_UNIT;
constexpr int DOT_FLOATS = INT8_TILE + 1; // the outputs' scaled dots, and the operand's scale
constexpr int USUAL_SHARED_BYTES = (49 << 10) - WARPS * LINES_BYTES; // so that a GeForce runs two blocks at once

struct GemvShape {
    int rows;        // at a time
    int round_items; // records, over a block's tiles, between two additions; a multiple of WARPS
    int row_dots;    // that a row has room for in a round
};

__host__ __device__ int record_blocks(const Panels &panels) {
    return panels.scales == SCALES_EACH_16 ? 2 * RECORD_UNITS : RECORD_UNITS >> panels.unit_shift;
}

struct Record {
    uint32_t codes[RECORD_UNITS][8], factors[RECORD_UNITS][2];
    uint32_t suboffsets[4]; // u8 [16]
    float2 floats;
};

template <typename Coding>
__device__ __forceinline__ void load_record(Coding, const Reader &reader, int index, Record &record) {
    Header header = {};
    PackedUnit packed[RECORD_UNITS];
    Coding::load_header(reader, index, header);
#pragma unroll
    for (int i = 0; i < RECORD_UNITS; i++) Coding::load(reader, index, i, packed[i]);
#pragma unroll
    for (int i = 0; i < RECORD_UNITS; i++) {
        Unit unit = Coding::unpack(reader, header, packed[i], i);
        memcpy(record.codes[i], unit.codes, sizeof unit.codes);
        memcpy(record.factors[i], unit.factors, sizeof unit.factors);
        uint32_t both = unit.suboffsets[0] + (unit.suboffsets[1] << 8);
        record.suboffsets[i / 2] = i % 2 ? record.suboffsets[i / 2] + (both << 16) : both;
    }
    record.floats = header.floats();
}

__device__ __forceinline__ int add_dot(int dot, const uint32_t *codes, int4 inputs) {
    dot = __dp4a((int)codes[0], inputs.x, dot);
    dot = __dp4a((int)codes[1], inputs.y, dot);
    dot = __dp4a((int)codes[2], inputs.z, dot);
    return __dp4a((int)codes[3], inputs.w, dot);
}

template <Scales SCALES>
__device__ __forceinline__ void multiply_row(const Panels &panels, const Record &record, const uint8_t *operand,
                                             float *dots) {
    auto keep = [&](float dot, float scale) {
        dots[threadIdx.x % 32] = dot, dots[INT8_TILE] = scale;
        dots += DOT_FLOATS;
    };
    int total = 0;
#pragma unroll
    for (int unit = 0; unit < RECORD_UNITS; unit++) {
        const uint8_t *half = operand + unit / HALF_UNITS * HALF_BYTES;
        const int4 *inputs = (const int4 *)half + unit % HALF_UNITS * 2;
        const uint32_t *factors = record.factors[unit];
        int first = add_dot(SCALES == SCALES_ANY ? total : 0, record.codes[unit], inputs[0]);
        int second = add_dot(has_two_groups(SCALES) ? 0 : first, record.codes[unit] + 4, inputs[1]);
        if constexpr (is_nested(SCALES)) {
            total += second * (int)factors[1] + (has_two_groups(SCALES) ? first * (int)factors[0] : 0);
        } else {
            float2 own = {__uint_as_float(factors[0]), __uint_as_float(factors[1])};
            float2 rows = ((const float2 *)(half + HALF_CODE_BYTES))[unit % HALF_UNITS];
            if constexpr (SCALES == SCALES_EACH_16)
                keep((float)first * own.x, rows.x), keep((float)second * own.y, rows.y);
            if constexpr (SCALES == SCALES_EACH_32) keep((float)second * own.x, rows.x);
            if constexpr (SCALES == SCALES_ANY) {
                bool ends_block = ((unit + 1) & ((1 << panels.unit_shift) - 1)) == 0;
                if (ends_block) keep(scaled_dot(fmaf(rows.y, panels.lowered, (float)second), rows.y, own), rows.x);
                total = ends_block ? 0 : second;
            }
        }
    }
    if constexpr (is_nested(SCALES)) {
        int offset_total = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int2 sums = ((const int2 *)(operand + HALF_CODE_BYTES))[i];
            offset_total = __dp2a_hi(sums.y, (int)record.suboffsets[i],
                                     __dp2a_lo(sums.x, (int)record.suboffsets[i], offset_total));
        }
        keep(scaled_dot((float)total, (float)offset_total, record.floats),
             *(const float *)(operand + HALF_SCALE_PLACE));
    }
}

// Turns 32 bytes of each lane's output into the tensor cores' fragments, through the warp's lines in shared memory.
__device__ __forceinline__ void transpose(const uint32_t (&words)[8], uint8_t *lines, uint32_t (&fragments)[2][4]) {
    unsigned lane = threadIdx.x % 32, swap = lane / 4 % 2;
    __syncwarp();
    ((uint4 *)lines)[2 * lane + swap] = {words[0], words[1], words[2], words[3]};
    ((uint4 *)lines)[2 * lane + 1 - swap] = {words[4], words[5], words[6], words[7]};
    __syncwarp();
#pragma unroll
    for (int pair = 0; pair < 2; pair++)
        load_matrices(fragments[pair], (uint4 *)lines + 32 * pair + lane % 16 * 2 + (lane / 16 ^ swap));
}

// Up to eight rows, with two levels of scales. Lane 4g + t gets outputs g, g + 8 and so on.
template <Scales SCALES>
__device__ __forceinline__ void multiply_eight(const Record &record, const uint8_t *operands, int count, uint8_t *lines,
                                               float *dots, int row_floats) {
    int lane = threadIdx.x % 32, totals[2][4] = {};
    auto of_output = [&](auto value, int output) { return __shfl_sync(ALL_LANES, value, lane / 4 + 8 * output); };
    const uint8_t *own = operands + min(lane % 8, count - 1) * ROW_BYTES;
    uint32_t weights[2][4], inputs[4];
#pragma unroll
    for (int unit = 0; unit < RECORD_UNITS; unit++) {
        if (unit % 2 == 0)
            load_matrices(inputs, own + unit / HALF_UNITS * HALF_BYTES + unit % HALF_UNITS * INT8_UNIT + lane / 8 * 16);
        transpose(record.codes[unit], lines, weights);
#pragma unroll
        for (int at = 0; at < (has_two_groups(SCALES) ? 4 : 2); at++) {
            int pair = at % 2, group = at / 2, found[4] = {};
            if constexpr (has_two_groups(SCALES))
                multiply_group(found, weights[pair] + 2 * group, inputs[unit % 2 * 2 + group]);
            else
                multiply_unit(found, weights[pair], inputs + unit % 2 * 2);
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                int factor = of_output(record.factors[unit][has_two_groups(SCALES) ? group : 1], 2 * pair + i / 2);
                totals[pair][i] += found[i] * factor, totals[pair][i + 1] += found[i + 1] * factor;
            }
        }
    }
    uint32_t suboffsets[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        suboffsets[i] = small_halves(__byte_perm(record.suboffsets[i / 2], 0, i % 2 ? 0x4342 : 0x4140));
    load_matrices(inputs, own + HALF_BYTES + HALF_CODE_BYTES + lane / 8 % 2 * 16);
    transpose(suboffsets, lines, weights);
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
        float offset_totals[4] = {};
        multiply_halves(offset_totals, weights[pair], inputs);
#pragma unroll
        for (int output = 2 * pair; output < 2 * pair + 2; output++) {
            float2 floats = {of_output(record.floats.x, output), of_output(record.floats.y, output)};
#pragma unroll
            for (int i = output % 2 * 2, row = lane % 4 * 2; i < output % 2 * 2 + 2; i++, row++)
                if (row < count)
                    dots[row * row_floats + lane / 4 + 8 * output] =
                        scaled_dot((float)totals[pair][i], offset_totals[i], floats);
        }
    }
    if (lane < count) dots[lane * row_floats + INT8_TILE] = *(const float *)(own + HALF_SCALE_PLACE);
}

// Up to ROWS_MAX rows, of which each lane knows one.
struct SomeRows {
    int count, output_row, operand_row;

    __device__ __forceinline__ void start_copies(const Int8Part &part, int record, uint8_t *to) const {
        int piece = threadIdx.x % 32 * 16;
        size_t stride = int8_operand_stride(part.panels.columns);
#pragma unroll 1
        for (int row = 0; row < count; row++, to += ROW_BYTES) {
            const uint8_t *from = part.operand + __shfl_sync(ALL_LANES, operand_row, row) * stride;
            if (piece < OPERAND_BYTES) start_copy(to + piece, from + (record * OPERAND_BYTES + piece));
        }
    }
};

// A warp's first weights are loaded while the kernel before it still runs.
__device__ __forceinline__ void multiply_record(const Work &work, const SomeRows &rows, int tile, int index,
                                                bool is_first, uint8_t *operands, float *dots, int row_dots) {
    const Panels &panels = work.part.panels;
    __syncwarp();
    if (!is_first) rows.start_copies(work.part, index, operands);
    Reader reader(panels, work.shift, tile * INT8_TILE + threadIdx.x % 32);
    with_scales(panels.scales, [&](auto scales) {
        Record record;
        with_coding<scales.VALUE>(panels.coding, [&](auto coding) { load_record(coding, reader, index, record); });
        if (is_first) wait_for_earlier_kernels(), rows.start_copies(work.part, index, operands);
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncwarp();
        int row = 0, row_floats = row_dots * DOT_FLOATS;
        if constexpr (is_nested(scales.VALUE)) {
#pragma unroll 1
            for (; rows.count - row >= TENSOR_ROWS_MIN; row += 8)
                multiply_eight<scales.VALUE>(record, operands + row * ROW_BYTES, min(rows.count - row, 8),
                                             operands - LINES_BYTES, dots + row * row_floats, row_floats);
        }
#pragma unroll 1
        for (; row < rows.count; row++)
            multiply_row<scales.VALUE>(panels, record, operands + row * ROW_BYTES, dots + row * row_floats);
    });
}

__global__ void __launch_bounds__(WARPS * 32, 2)
    int8_gemv_kernel(const __grid_constant__ Int8Matmul matmul, const __grid_constant__ GemvShape shape) {
    // Each warp's lines and its operands, [row][ROW_BYTES], then the sums so far, [row][output], and the dots,
    // [row][dot].
    extern __shared__ __align__(16) uint8_t shared[];
    let_next_kernel_start();
    Work work(matmul);
    const Int8Part &part = work.part;
    int warp = warp_index(), lane = threadIdx.x % 32;
    int warp_bytes = LINES_BYTES + shape.rows * ROW_BYTES;
    float *sums = (float *)(shared + WARPS * warp_bytes), *dots = sums + shape.rows * INT8_TILE;
    int records = int8_records(part.panels.columns), items = part.block_tiles * records;
    int blocks = record_blocks(part.panels);
    bool is_first = true;
    for (int first_row = work.row_block * shape.rows; first_row < work.row_count;
         first_row += part.row_blocks * shape.rows) {
        SomeRows rows = {min(shape.rows, work.row_count - first_row)};
        rows.output_row = work.output_row(first_row + min(lane, rows.count - 1));
        rows.operand_row = work.operand_row(matmul, rows.output_row);
        // With several tiles there is only one round.
        for (int first = 0; first < items; first += shape.round_items) {
            int end = min(first + shape.round_items, items);
#pragma unroll 1
            for (int item = first + warp; item < end; item += WARPS) {
                int tile = part.block_tiles > 1 ? item / records : 0;
                if (!work.has_tile(work.first_tile + tile)) continue;
                multiply_record(work, rows, work.first_tile + tile, item - tile * records, is_first,
                                shared + warp * warp_bytes + LINES_BYTES, dots + (item - first) * blocks * DOT_FLOATS,
                                shape.row_dots);
                is_first = false;
            }
            wait_for_earlier_kernels();
            __syncthreads();
            int count =
                min(min(end - first, records) * blocks, part.panels.columns * blocks / INT8_RECORD - first * blocks);
#pragma unroll 1
            for (int chain = warp; chain < part.block_tiles * rows.count; chain += WARPS) {
                int tile = chain / rows.count, row = chain % rows.count;
                if (!work.has_tile(work.first_tile + tile)) continue;
                const float *dot = dots + (row * shape.row_dots + tile * records * blocks) * DOT_FLOATS;
                float sum = first ? sums[row * INT8_TILE + lane] : 0;
#pragma unroll 8
                for (int i = 0; i < count; i++, dot += DOT_FLOATS) sum = fmaf(dot[lane], dot[INT8_TILE], sum);
                int output = (work.first_tile + tile) * INT8_TILE + lane;
                if (end < items) {
                    sums[row * INT8_TILE + lane] = sum;
                    continue;
                }
                if (part.panels.scales == SCALES_EACH_16) sum *= Reader(part.panels, work.shift, output).factor();
                write_output(part, __shfl_sync(ALL_LANES, rows.output_row, row), output, sum);
            }
            __syncthreads();
        }
    }
}

} // namespace

LAUNCHER int8_gemv(const Launch *launch, const Int8Matmul *original) {
    Int8Matmul matmul = *original;
    int blocks = 1, items = 1;
    bool has_routes = false;
    for (Int8Part *part = matmul.parts; part < matmul.parts + matmul.part_count; part++) {
        int records = int8_records(part->panels.columns);
        part->block_tiles = MAX(WARPS / records, 1);
        blocks = MAX(blocks, record_blocks(part->panels));
        items = MAX(items, ROUND_UP(records, WARPS));
        has_routes |= part->is_routed;
    }
    int item_bytes = blocks * DOT_FLOATS * sizeof(float), row_bytes = WARPS * ROW_BYTES + INT8_TILE * sizeof(float);
    int most_rows = MIN(has_routes ? ROWS_MAX / 2 : ROWS_MAX,
                        (launch->shared_bytes_max - WARPS * LINES_BYTES) / (row_bytes + WARPS * item_bytes));
    GemvShape shape = {CEIL_DIV(matmul.row_count, CEIL_DIV(matmul.row_count, most_rows))};
    int room = (USUAL_SHARED_BYTES / shape.rows - row_bytes) / item_bytes / WARPS * WARPS;
    shape.round_items = MIN(MAX(room, WARPS), items);
    shape.row_dots = shape.round_items * blocks;
    for (Int8Part *part = matmul.parts; part < matmul.parts + matmul.part_count; part++)
        part->row_blocks = part->is_routed ? 1 : CEIL_DIV(matmul.row_count, shape.rows);
    Grid grid = {deal_blocks(matmul), WARPS * 32,
                 WARPS * LINES_BYTES + (size_t)shape.rows * (row_bytes + shape.round_items * item_bytes)};
    return launch_kernel<int8_gemv_kernel>(launch, grid, matmul, shape);
}
