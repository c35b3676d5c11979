// The rows on either side of a matmul: rounding them, reading them from the embedding, and taking them from the CPU.
#include "backend/cuda/int8/mail.cuh"
#include "backend/cuda/int8/round.cuh"
#include "backend/cuda/int8/work.cuh"

namespace {

constexpr int EMBED_THREADS = 64, COLLECT_THREADS = 256, COLLECT_BLOCKS = 16;

__global__ void __launch_bounds__(ROUND_THREADS) round_kernel(const __grid_constant__ RowSets sets) {
    let_next_kernel_start();
    const Int8Rows &rows = sets.of[blockIdx.z];
    int row = blockIdx.x;
    int to_row = row >= rows.row_count ? -1 : rows.sampling ? rows.sampling[row].sample : row;
    int column = (blockIdx.y * ROUND_THREADS + threadIdx.x) * 8;
    if (rows.norm && column < rows.width) prefetch(rows.norm + column);
    wait_for_earlier_kernels();
    if (to_row < 0) return;
    round_row(rows, row, to_row, blockIdx.y * ROUND_WARPS, gridDim.y * ROUND_WARPS, [&] {
        return rows.norm ? norm_scale(mean_square(rows.values + (size_t)row * rows.width, rows.width), rows.epsilon)
                         : 1;
    });
}

// A thread takes a unit, with the operations of the CPU's read_row.
template <typename Coding>
__device__ __forceinline__ void embed_unit(Coding, const Reader &reader, unsigned index, float *values) {
    constexpr Scales SCALES = Coding::SCALES;
    const Panels &table = reader.panels;
    Header header = {};
    PackedUnit packed;
    Coding::load_header(reader, index / RECORD_UNITS, header);
    Coding::load(reader, index / RECORD_UNITS, index % RECORD_UNITS, packed);
    Unit unit = Coding::unpack(reader, header, packed, index % RECORD_UNITS);
    float factor = SCALES == SCALES_EACH_16 ? reader.factor() : 1;
    wait_for_earlier_kernels();
#pragma unroll
    for (int step = 0; step < 8; step++) {
        int group = has_two_groups(SCALES) ? step / 4 : 0;
        float scale = __uint_as_float(unit.factors[group]) * table.rounding.unit;
        float offset = SCALES == SCALES_ANY ? __uint_as_float(unit.factors[1]) : 0;
        if constexpr (is_nested(SCALES)) {
            scale = header.floats().x * table.rounding.unit * (float)(int)unit.factors[group];
            offset = header.floats().y * (float)unit.suboffsets[group];
        }
        auto value = [&](int i) {
            return (scale * ((float)(int8_t)(unit.codes[step] >> 8 * i) + table.lowered) + offset) * factor;
        };
        ((float4 *)values)[step] = {value(0), value(1), value(2), value(3)};
    }
}

__global__ void __launch_bounds__(EMBED_THREADS)
    int8_embed_kernel(DeviceStep step, const __grid_constant__ Panels table, float *residual) {
    let_next_kernel_start();
    unsigned unit = blockIdx.y * EMBED_THREADS + threadIdx.x;
    if (unit >= table.columns / INT8_UNIT) return;
    Reader reader(table, 0, step.rows[blockIdx.x].token);
    float *values = residual + (size_t)blockIdx.x * table.columns + unit * INT8_UNIT;
    with_any_coding(table, [&](auto coding) { embed_unit(coding, reader, unit, values); });
}

__global__ void post_kernel(Exchange *exchange, Mailbox *mailbox, const MailTask *task, int row_count) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    exchange->share = mail_read_share(mailbox, MAIL_MATMUL, row_count);
    mail_post(exchange, mailbox, task, row_count, exchange->share);
}

__global__ void __launch_bounds__(COLLECT_THREADS)
    collect_kernel(const __grid_constant__ Int8Matmul matmul, Mailbox *mailbox, const float *sums) {
    wait_for_earlier_kernels();
    mail_await(matmul.exchange, mailbox);
    let_next_kernel_start();
    int row = blockIdx.y;
    for (const Int8Part *part = matmul.parts; part < matmul.parts + matmul.part_count; part++) {
        int stride = part->panels.spilled_tiles * INT8_TILE;
        int end = share_part(part->panels.spilled_tiles, __ldcg(&matmul.exchange->share)) * INT8_TILE;
        for (int first = (blockIdx.x * COLLECT_THREADS + threadIdx.x) * 4; first < end;
             first += gridDim.x * COLLECT_THREADS * 4) {
            float4 four = __ldcv((const float4 *)(sums + (size_t)row * stride + first));
            write_output(*part, row, first, four.x);
            write_output(*part, row, first + 1, four.y);
            write_output(*part, row, first + 2, four.z);
            write_output(*part, row, first + 3, four.w);
        }
        sums += (size_t)matmul.row_count * stride;
    }
}

} // namespace

LAUNCHER int8_round(const Launch *launch, const Int8Rows *rows, int count) {
    RowSets sets = {{rows[0], rows[count - 1]}};
    int row_count = MAX(rows[0].row_count, rows[count - 1].row_count);
    int records = int8_records(MAX(rows[0].width, rows[count - 1].width));
    // Each block of a row finds the norm for itself, which only few rows repay.
    dim3 blocks(row_count, row_count < launch->multiprocessors || !rows->norm ? CEIL_DIV(records, ROUND_WARPS) : 1,
                count);
    return launch_kernel<round_kernel>(launch, {blocks, ROUND_THREADS}, sets);
}

LAUNCHER int8_embed(const Launch *launch, const DeviceStep *step, const Panels *table, const Rows *residual) {
    dim3 blocks(step->shape.row_count, CEIL_DIV(table->columns / INT8_UNIT, EMBED_THREADS));
    return launch_kernel<int8_embed_kernel>(launch, {blocks, EMBED_THREADS}, *step, *table, (float *)residual->data);
}

LAUNCHER int8_post(const Launch *launch, Exchange *exchange, Mailbox *mailbox, const MailTask *task, int row_count) {
    return launch_kernel<post_kernel>(launch, {1, 1}, exchange, mailbox, task, row_count);
}

LAUNCHER int8_collect(const Launch *launch, const Int8Matmul *matmul, Mailbox *mailbox, const float *sums) {
    dim3 blocks(MAX(COLLECT_BLOCKS / matmul->row_count, 4), matmul->row_count);
    return launch_kernel<collect_kernel>(launch, {blocks, COLLECT_THREADS}, *matmul, mailbox, sums);
}
