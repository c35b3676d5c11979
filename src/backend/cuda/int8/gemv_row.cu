// One row, of any layouts at once. A block takes a run of tiles, and deals their records to its warps in turn. When a
// round ends, a warp for each tile adds its dots.
//
// A step has hundreds of these kernels, so what they do before and after the weights flow counts. Each block rounds
// the row for itself while its first weights are on their way, and each layout has a loop of its own.
#include "backend/cuda/int8/round.cuh"
#include "backend/cuda/int8/slot.cuh"

namespace {

constexpr int WARPS_MAX = 16;
constexpr int AHEAD_BYTES = 3 << 20;      // of the next matmul; more would hold up this kernel's end
constexpr int HELD_MAX = 3;               // records of the row that a warp rounds at a time
constexpr int DOT_FLOATS = INT8_TILE + 1; // the outputs' scaled dots, and the operand's scale

// What a block makes its operand from. Only the last may have factors, or be an expert's.
enum class RowKind { ROUNDED, NORMED, HALVES, ACTIVATED };

constexpr __host__ __device__ int held_records(RowKind kind) {
    return kind == RowKind::HALVES ? HELD_MAX : kind == RowKind::NORMED ? 2 : 1;
}

// Where the blocks of the next matmul begin to read. Asking L2 for that keeps memory busy between the two kernels.
struct Ahead {
    int blocks, bytes; // the latter of each
    struct {
        const uint8_t *start;
        int first_block;
        unsigned block_bytes;
        size_t bytes;
    } parts[PROJECTION_PARTS_MAX];
};

// Shared memory has the operand, each warp's slot, the sums that pass between rounds, [2][output], and the dots.
struct RowPlan {
    int warps, round_items;
    int slots_place, slot_bytes, sums_place;
    RowKind kind;
    // The first warps ask for their weights only behind the row, whose loads would otherwise wait for all of them.
    int late_warps;
    int blocks, shared_bytes;
    Ahead ahead;
};

struct Record {
    uint32_t codes[RECORD_UNITS][8], factors[RECORD_UNITS][2];
    uint32_t suboffsets[4]; // u8 [16]
    float2 floats;
};

// Calls `meanwhile` once the slot has been read.
template <typename Coding, typename Meanwhile>
__device__ __forceinline__ void load_record(Coding, const SlotReader<false> &reader, Record &record,
                                            Meanwhile meanwhile) {
    Header header = {};
    PackedUnit packed[RECORD_UNITS];
    Coding::load_header(reader, 0, header);
#pragma unroll
    for (int i = 0; i < RECORD_UNITS; i++) Coding::load(reader, 0, i, packed[i]);
    meanwhile();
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

// Adds `count` dots that follow each other.
__device__ __forceinline__ float add_dots(float sum, const float *dots, int count) {
#pragma unroll 8
    for (int i = 0; i < count; i++, dots += DOT_FLOATS) sum = fmaf(dots[threadIdx.x % 32], dots[INT8_TILE], sum);
    return sum;
}

// How many a tile has, from record `first` to `end`, which may lie past its last.
__device__ __forceinline__ int count_dots(const Panels &panels, unsigned first, unsigned end) {
    unsigned blocks = panels.record_blocks;
    return min(end * blocks, panels.columns * blocks / INT8_RECORD) - first * blocks;
}

// By the whole block, in one pass. `meanwhile` is called behind the loads.
template <RowKind KIND, typename Meanwhile>
__device__ __forceinline__ void round_whole_row(const Int8Rows &rows, unsigned row, Rounding rounding, unsigned warp,
                                                uint8_t *operand, Meanwhile meanwhile) {
    constexpr unsigned HELD = held_records(KIND);
    unsigned width = rows.width, record = warp * HELD, column = record * INT8_RECORD + threadIdx.x % 32 * 8;
    Columns<HELD> columns = {};
    auto load = [&](float (&to)[HELD][8], const float *from) {
        const float4 *own = (const float4 *)(from + column);
        asm volatile("" : "+l"(own));
#pragma unroll
        for (unsigned i = 0; i < 2 * HELD; i++)
            if (column + i / 2 * INT8_RECORD < width)
                ((float4 *)to[i / 2])[i % 2] = __ldcg(own + i / 2 * INT8_RECORD / 4 + i % 2);
    };
    if constexpr (KIND == RowKind::HALVES) {
#pragma unroll
        for (unsigned i = 0; i < HELD; i++)
            if (column + i * INT8_RECORD < width) columns.load_halves(i, rows, 0, column + i * INT8_RECORD);
    } else {
        load(columns.x, rows.values + (size_t)row * width);
        if (KIND == RowKind::NORMED || rows.factors) load(columns.other, multipliers(rows, row));
    }
    meanwhile();
    if constexpr (KIND == RowKind::NORMED) {
        static_assert(WARPS_MAX * HELD <= SQUARE_PARTS);
        __shared__ float parts[SQUARE_PARTS];
#pragma unroll
        for (unsigned i = 0; i < HELD; i++) parts[record + i] = record_squares(columns.x[i]);
        columns.norm(norm_scale(mean_of_parts(parts, width), rows.epsilon));
    }
    if (record * INT8_RECORD >= width) return;
    if (KIND == RowKind::HALVES) columns.widen_halves();
    if (KIND == RowKind::ACTIVATED) columns.activate(rows.activation);
    if (KIND == RowKind::ACTIVATED && rows.factors) columns.multiply();
    columns.round(rounding, operand + record * OPERAND_BYTES);
}

__device__ __forceinline__ void prefetch_ahead(const Ahead &ahead) {
#pragma unroll 1
    for (int block = blockIdx.x; block < ahead.blocks; block += gridDim.x) {
        int index = 0;
#pragma unroll
        for (int i = 1; i < PROJECTION_PARTS_MAX; i++) index += block >= ahead.parts[i].first_block;
        const auto &part = ahead.parts[index];
        size_t start = (size_t)(block - part.first_block) * part.block_bytes;
#pragma unroll 1
        for (int at = threadIdx.x * 64; at < ahead.bytes && start + at < part.bytes; at += blockDim.x * 64)
            prefetch(part.start + start + at);
    }
}

__global__ void __launch_bounds__(WARPS_MAX * 32, 1)
    int8_gemv_row_kernel(const __grid_constant__ Int8Matmul matmul, const __grid_constant__ RowPlan plan,
                         const __grid_constant__ RowSets sources) {
    extern __shared__ __align__(128) uint8_t shared[];
    Work work(matmul);
    let_next_kernel_start(); // only now, so that the routes are settled for it
    const Int8Part &part = work.part;
    const Panels &panels = part.panels;
    TileRun tiles(work);
    int first_tile = tiles.first, items = tiles.count * panels.records.value, warp = warp_index();
    int row = work.output_row(0);
    if (!work.row_count || items <= 0) return wait_for_earlier_kernels();
    uint8_t *slot = shared + plan.slots_place + warp * plan.slot_bytes;
    SlotFiller<false> filler(work, slot);
    auto fill = [&](int item) {
        int tile = divide(item, panels.records);
        if (item < items) filler.start(panels, first_tile + tile, item - tile * panels.records.value);
    };
    bool is_early = warp >= plan.late_warps;
    if (is_early) fill(warp);
    wait_for_earlier_kernels();
    auto fill_late = [&] {
        if (!is_early) fill(warp);
    };
    int operand_row = part.reads_seats ? row : 0;
    const Int8Rows &source = sources.of[part.source];
    if (plan.kind == RowKind::ROUNDED) {
        int bytes = panels.records.value * OPERAND_BYTES;
#pragma unroll 1
        for (int at = threadIdx.x * 16; at < bytes; at += blockDim.x * 16)
            start_copy(shared + at, part.operand + (operand_row * bytes + at));
        asm volatile("cp.async.commit_group;" ::: "memory");
        fill_late();
        asm volatile("cp.async.wait_group 0;" ::: "memory");
    } else if (plan.kind == RowKind::NORMED) {
        round_whole_row<RowKind::NORMED>(*sources.of, 0, panels.rounding, warp, shared, fill_late);
    } else if (plan.kind == RowKind::HALVES) {
        round_whole_row<RowKind::HALVES>(*sources.of, 0, panels.rounding, warp, shared, fill_late);
    } else {
        round_whole_row<RowKind::ACTIVATED>(source, operand_row, panels.rounding, warp, shared, fill_late);
    }
    float *sums = (float *)(shared + plan.sums_place), *dots = sums + 2 * INT8_TILE;
    unsigned lane = threadIdx.x % 32, item_floats = panels.record_blocks * DOT_FLOATS;
#pragma unroll 1
    for (int first = 0, item = warp, parity = 0; first < items; first += plan.round_items, parity ^= INT8_TILE) {
        int end = min(first + plan.round_items, items);
        __syncthreads();
        with_any_coding(panels, [&](auto coding) __attribute__((always_inline)) {
            SlotReader<false> reader(panels, slot, lane);
            reader.forget_addresses();
#pragma unroll 1
            for (; item < end; item += plan.warps) {
                asm volatile("cp.async.wait_all;" ::: "memory");
                __syncwarp();
                Record record;
                if (!is_nested(coding.SCALES)) reader.forget_addresses();
                load_record(coding, reader, record, [&] { __syncwarp(), fill(item + plan.warps); });
                unsigned index = item - divide(item, panels.records) * panels.records.value;
                multiply_row<coding.SCALES>(panels, record, shared + index * OPERAND_BYTES,
                                            dots + (item - first) * item_floats);
            }
        });
        // The last warps have the fewest items, so they take the first tiles.
#pragma unroll 1
        for (int chain = plan.warps - 1 - warp;; chain += plan.warps) {
            int tile = divide(first, panels.records) + chain, own_first = tile * panels.records.value;
            bool ends = own_first + (int)panels.records.value <= end;
            Output output = ends ? Output(part, row, (first_tile + tile) * INT8_TILE + lane) : Output();
            if (chain < plan.warps) __syncthreads();
            if (own_first >= end) break;
            int from = max(first, own_first);
            float sum = add_dots(own_first < first ? sums[parity + lane] : 0, dots + (from - first) * item_floats,
                                 count_dots(panels, from - own_first, end - own_first));
            if (ends)
                output.write(sum * work.last_factor((first_tile + tile) * INT8_TILE + lane));
            else
                sums[(parity ^ INT8_TILE) + lane] = sum;
        }
    }
    prefetch_ahead(plan.ahead);
}

// A block rounds only what takes it one pass, since all blocks read all of it. No block may write what another has yet
// to read.
RowKind kind_of(const Int8Matmul &matmul, const Int8Rows *sources, int count, int warps) {
    if (!count) return RowKind::ROUNDED;
    RowKind kind = sources->norm        ? RowKind::NORMED
                   : sources->activates ? RowKind::ACTIVATED
                   : sources->values    ? RowKind::ROUNDED
                                        : RowKind::HALVES;
    for (const Int8Rows *rows = sources; rows < sources + count; rows++) {
        bool suits = int8_records(rows->width) <= held_records(kind) * warps &&
                     ((uintptr_t)rows->factors | rows->factor_stride * sizeof(float)) % 16 == 0;
        for (int i = 0; i < matmul.part_count; i++) suits &= matmul.parts[i].output != rows->values;
        if (!suits) return RowKind::ROUNDED;
    }
    return kind;
}

// Whether whole tiles leave so many multiprocessors idle that the others could not draw the memory's rate, and blocks
// of one tile could share them instead. A GeForce's have too little shared memory for that, and less to draw.
bool wants_single_tiles(const Launch *launch, const Int8Matmul &matmul, unsigned blocks) {
    int device = 0, bytes = 0;
    return matmul.parts->block_tiles == 2 && 4 * blocks < 3U * launch->multiprocessors && !cudaGetDevice(&device) &&
           !cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) &&
           bytes > 2 * SHARED_BYTES_MAX;
}

// Gives the matmul its blocks. The plan has no warps if the row leaves no room for enough of them.
RowPlan plan_row(const Launch *launch, Int8Matmul &matmul, const Int8Rows *sources, int source_count) {
    constexpr int SUMS_BYTES = 2 * INT8_TILE * sizeof(float);
    int records = 0, item_bytes = 0, items = 0;
    for (const Int8Part *part = matmul.parts; part < matmul.parts + matmul.part_count; part++) {
        records = MAX(records, (int)part->panels.records.value);
        item_bytes = MAX(item_bytes, (int)(part->panels.record_blocks * DOT_FLOATS * sizeof(float)));
    }
    // A warp may round a few records of zeros past the row's end.
    RowPlan plan = {.slots_place = (records + HELD_MAX - 1) * OPERAND_BYTES,
                    .slot_bytes = SlotFiller<false>::slot_bytes(matmul)};
    int room = SHARED_BYTES_MAX - plan.slots_place - SUMS_BYTES;
    plan.warps = MIN(room / (plan.slot_bytes + 2 * item_bytes), WARPS_MAX);
    if (plan.warps < WARPS_MAX / 4) return {};
    plan.kind = kind_of(matmul, sources, source_count, plan.warps);
    plan.blocks = deal_tiles(matmul, 1, launch->multiprocessors);
    if (wants_single_tiles(launch, matmul, plan.blocks) &&
        kind_of(matmul, sources, source_count, MIN(plan.warps, WARPS_MAX / 2)) == plan.kind) {
        plan.warps = MIN(plan.warps, WARPS_MAX / 2);
        plan.blocks = deal_tiles(matmul, 1, 2 * launch->multiprocessors);
    }
    for (int i = 0; i < matmul.part_count; i++)
        items = MAX(items, matmul.parts[i].block_tiles * (int)matmul.parts[i].panels.records.value);
    int turns = (room - plan.warps * plan.slot_bytes) / (plan.warps * item_bytes);
    plan.round_items = MIN(turns * plan.warps, items);
    plan.sums_place = plan.slots_place + plan.warps * plan.slot_bytes;
    plan.shared_bytes = plan.sums_place + SUMS_BYTES + plan.round_items * item_bytes;
    plan.late_warps = launch->dependent_launch ? 0 : plan.warps - plan.warps / 4;
    return plan;
}

Ahead plan_ahead(const Launch *launch, Int8Matmul next, const Int8Rows *source) {
    Ahead ahead = {plan_row(launch, next, source, 1).blocks};
    for (int i = 0; i < PROJECTION_PARTS_MAX && ahead.blocks; i++) {
        const Int8Part &part = next.parts[MIN(i, next.part_count - 1)];
        size_t tile_bytes = int8_tile_bytes(&part.panels);
        ahead.bytes = AHEAD_BYTES / ahead.blocks;
        ahead.parts[i] = {part.panels.resident, next.parts[i].first_block, (unsigned)(part.block_tiles * tile_bytes),
                          int8_tiles(&part.panels) * tile_bytes};
    }
    return ahead;
}

} // namespace

LAUNCHER int8_gemv_row(const Launch *launch, const Int8Matmul *original, const Int8Rows *sources, int source_count,
                       const Int8Next *next) {
    Int8Matmul matmul = *original;
    RowPlan plan = plan_row(launch, matmul, sources, source_count);
    cudaError_t status =
        source_count && plan.kind == RowKind::ROUNDED ? int8_round(launch, sources, source_count) : cudaSuccess;
    if (status != cudaSuccess || !plan.warps) return status ? status : int8_gemv(launch, original);
    if (next) plan.ahead = plan_ahead(launch, next->matmul, &next->source);
    RowSets sets = source_count ? RowSets{{sources[0], sources[source_count - 1]}} : RowSets{};
    Grid grid = {(unsigned)plan.blocks, plan.warps * 32U, (size_t)plan.shared_bytes};
    return launch_kernel<int8_gemv_row_kernel>(launch, grid, matmul, plan, sets);
}
