// The arithmetic of writing to the residual streams and norming them, in blocks that take one stream each.
#pragma once

#include "backend/cuda/rows/row_block.cuh"
#include "backend/cuda/rows/streams.h"

constexpr int STREAM_THREADS_MAX = STREAM_WIDTH_MAX / COLUMNS;

__device__ __forceinline__ void store(float *to, const Eight &x) {
    ((float4 *)to)[0] = {x.at[0], x.at[1], x.at[2], x.at[3]};
    ((float4 *)to)[1] = {x.at[4], x.at[5], x.at[6], x.at[7]};
}

__device__ __forceinline__ float dot(const Eight &a, const Eight &b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) sum = fmaf(a.at[i], b.at[i], sum);
    return sum;
}

__device__ __forceinline__ void add_scaled(Eight &sum, const Eight &x, float scale) {
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) sum.at[i] = fmaf(x.at[i], scale, sum.at[i]);
}

__device__ __forceinline__ Eight scaled(Eight x, float scale) {
#pragma unroll
    for (float &value : x.at) value *= scale;
    return x;
}

inline float *floats_of(const Rows *rows) {
    return rows ? (float *)rows->data : nullptr;
}

struct StreamJob {
    float *streams;
    int width, row_count;
    const float *branch, *old_shares; // of the write, if there is one
    const float *weight, *inject;     // of the norm, if there is one
    float epsilon;
    float *new_shares;
    Rows normed;
};

inline StreamJob stream_job(const DeviceStep *step, const StreamWrite *write, const StreamNorm *norm) {
    static_assert(STREAM_COUNT == 4);
    const Rows *streams = write ? write->streams : norm->streams;
    StreamJob job = {floats_of(streams), streams->width / STREAM_COUNT, step->shape.row_count};
    if (write) job.branch = floats_of(write->branch), job.old_shares = floats_of(write->shares);
    if (norm) {
        job.weight = norm->norm.weight->values, job.epsilon = norm->norm.epsilon;
        job.inject = norm->inject ? norm->inject->values : nullptr, job.new_shares = floats_of(norm->shares);
        job.normed = *norm->output;
    }
    return job;
}

inline unsigned stream_threads(int width) {
    return ROUND_UP(width / COLUMNS, 32);
}

// A thread's columns of the branch, and the shares that weigh them for one stream.
struct BranchPart {
    Eight values;
    float shares[STREAM_COUNT];

    __device__ __forceinline__ BranchPart(const StreamJob &job, int row, int stream, bool present) {
        values = load_or(present, job.branch + (size_t)row * job.width + threadIdx.x * COLUMNS, 0);
#pragma unroll
        for (int s = 0; s < STREAM_COUNT; s++)
            shares[s] = job.old_shares ? __ldcg(job.old_shares + (row * STREAM_COUNT + s) * STREAM_COUNT + stream) : 0;
    }

    __device__ __forceinline__ void add_to(Eight &x) const {
        float sum = 0;
#pragma unroll
        for (float share : shares) sum += share;
        add_scaled(x, values, 2 * logistic(sum));
    }
};

__device__ __forceinline__ float stream_scale(const StreamJob &job, float squares) {
    return inverse_rms(squares, job.width, job.epsilon) / STREAM_COUNT;
}
