// A block moves one row, four columns to a thread.
#include "backend/cuda/rows/row_moves.h"
#include "backend/cuda/warp.cuh"

namespace {

constexpr int THREADS = 512;

struct Quads {
    float4 *data;
    int width; // in quads

    Quads(const Rows *rows) : data(rows ? (float4 *)rows->data : nullptr), width(rows ? rows->width / 4 : 0) {
    }

    __device__ float4 *row(int index) const {
        return data ? data + (size_t)index * width : nullptr;
    }
};

struct DeviceNorm {
    const float4 *weight;
    float epsilon;

    DeviceNorm(Norm norm) : weight(norm.weight ? (const float4 *)norm.weight->values : nullptr), epsilon(norm.epsilon) {
    }
};

// A row as read through a norm, or zeros where there is no row. The whole block constructs it.
struct NormedRow {
    const float4 *values, *weight;
    float scale = 1;

    __device__ NormedRow(const float4 *row, int width, DeviceNorm norm) : values(row), weight(norm.weight) {
        __shared__ float sums[THREADS / 32];
        if (!values || !weight) return;
        float sum = 0;
#pragma unroll 4
        for (int i = threadIdx.x; i < width; i += THREADS) {
            float4 x = values[i];
            sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
        }
        sum = sum_over_warp(sum);
        if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
        __syncthreads();
        sum = sum_over_warp(threadIdx.x % 32 < THREADS / 32 ? sums[threadIdx.x % 32] : 0);
        scale = rsqrtf(sum / (4.0F * width) + norm.epsilon);
        __syncthreads();
    }

    __device__ float4 operator[](int i) const {
        if (!values) return {};
        float4 x = values[i];
        if (!weight) return x;
        float4 w = weight[i];
        return {x.x * scale * w.x, x.y * scale * w.y, x.z * scale * w.z, x.w * scale * w.w};
    }
};

__device__ float4 *ring_slot(void *state, size_t ring_offset, int position, int width) {
    return (float4 *)((char *)state + ring_offset) + position % RING_POSITIONS * width;
}

__device__ void write_row(float4 *__restrict__ to, const NormedRow &from, int width) {
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += THREADS) to[i] = from[i];
}

__global__ void __launch_bounds__(THREADS) copy_kernel(Quads from, DeviceNorm norm, Quads to, int first_quad) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    if (from.data)
        write_row(to.row(blockIdx.x) + first_quad, {from.row(blockIdx.x), from.width, norm}, from.width);
    else
        write_row(to.row(blockIdx.x), {nullptr, 0, norm}, to.width);
}

__global__ void __launch_bounds__(THREADS) shift_kernel(DeviceStep step, Quads from, DeviceNorm norm, Quads to,
                                                        int first_quad, size_t ring_offset, int distance) {
    let_next_kernel_start();
    DeviceRow row = step.rows[blockIdx.x];
    const DeviceSpan &span = step.spans[row.span];
    const float4 *before = row.position > span.first_position ? from.row(blockIdx.x - 1)
                           : row.position >= distance
                               ? ring_slot(span.state, ring_offset, row.position - distance, from.width)
                               : nullptr;
    wait_for_earlier_kernels();
    write_row(to.row(blockIdx.x) + first_quad, {before, from.width, norm}, from.width);
}

__global__ void __launch_bounds__(THREADS)
    store_ring_kernel(DeviceStep step, Quads from, DeviceNorm no_norm, size_t ring_offset) {
    let_next_kernel_start();
    DeviceRow row = step.rows[blockIdx.x];
    DeviceSpan span = step.spans[row.span];
    wait_for_earlier_kernels();
    for (int i = 0; i <= span.snapshot_count; i++) {
        if (void *state = ring_owner(span, i, row.position))
            write_row(ring_slot(state, ring_offset, row.position, from.width),
                      {from.row(blockIdx.x), from.width, no_norm}, from.width);
    }
}

Grid grid_of(const DeviceStep *step) {
    return {(unsigned)step->shape.row_count, THREADS};
}

} // namespace

LAUNCHER rows_copy(const Launch *launch, const DeviceStep *step, const RowCopy *copy) {
    return launch_kernel<copy_kernel>(launch, grid_of(step), copy->from, copy->norm, copy->to, copy->first_column / 4);
}

LAUNCHER rows_shift(const Launch *launch, const DeviceStep *step, const RowCopy *copy, size_t ring_offset,
                    int distance) {
    return launch_kernel<shift_kernel>(launch, grid_of(step), *step, copy->from, copy->norm, copy->to,
                                       copy->first_column / 4, ring_offset, distance);
}

LAUNCHER rows_store_ring(const Launch *launch, const DeviceStep *step, const Rows *rows, size_t ring_offset) {
    return launch_kernel<store_ring_kernel>(launch, grid_of(step), *step, rows, Norm{}, ring_offset);
}
