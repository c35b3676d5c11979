// The delta rule's arithmetic. The kernels for short and for long spans both use it, and so give the same bits.
#pragma once

#include "backend/cuda/matmul/operand.cuh"
#include "backend/cuda/warp.cuh"

constexpr int HEAD = DELTA_HEAD_SIZE, HEAD_QUADS = HEAD / 4, HISTORY = DELTA_CONV_WIDTH - 1;
constexpr int SHORT_SPAN_ROWS = 16; // up to here, one kernel does it all
static_assert(SHORT_SPAN_ROWS < INLINE_SNAPSHOT_ROWS_MIN, "that kernel takes no inline snapshots");

// A state is [layer] of f32 { matrices [value head][value][key], history [HISTORY][channel], oldest first }.
// A journal is [layer][position % RING_POSITIONS] of a tentative row's inputs: f32 { qkv, [value head] of (a, b) }.
struct DeltaJob {
    int key_heads, value_heads;
    int ratio;                          // the value heads of a key head, its members
    int key_head_stride, member_stride; // among the value heads
    int layer;
    const float4 *convolution, *norm_weight;
    const float *decay_rate, *decay_bias;
    float epsilon;
    bool gates_by_sigmoid;
    const float4 *qkv, *z;
    const float *a, *b;
    Rows output;
    unsigned *history_readers; // [span][key head], zero between kernels
    float4 *results;           // of long spans, before the norm: [row][value head]

    __host__ __device__ int row_heads() const {
        return 2 * key_heads + value_heads;
    }

    // The index of a head of qkv, in float4.
    __device__ size_t at(int row, int head) const {
        return ((size_t)row * row_heads() + head) * HEAD_QUADS;
    }

    __device__ int value_head(int key_head, int member) const {
        return key_head * key_head_stride + member * member_stride;
    }

    __host__ __device__ size_t state_quads() const { // of a layer
        return (value_heads * HEAD + HISTORY * row_heads()) * HEAD_QUADS;
    }

    __host__ __device__ size_t journal_row_quads() const {
        return row_heads() * HEAD_QUADS + ROUND_UP(value_heads, 16) / 2;
    }

    __device__ float4 *matrix(void *state, int head) const {
        return (float4 *)state + layer * state_quads() + head * HEAD * HEAD_QUADS;
    }

    __device__ float4 *matrix(const DeviceSpan &span, int head) const {
        return matrix(span.state, head);
    }

    __device__ float4 *history(void *state) const {
        return matrix(state, value_heads);
    }

    __device__ float4 *history(const DeviceSpan &span) const {
        return history(span.state);
    }

    // From here on rows count from the span's first. The `unfolded_count` rows before it are in the journal, and those
    // before them in the history.
    __device__ float4 *journal_row(const DeviceSpan &span, int row) const {
        unsigned position = span.first_position + row;
        return (float4 *)span.journal + (layer * RING_POSITIONS + position % RING_POSITIONS) * journal_row_quads();
    }

    __device__ float2 *journal_gates(const DeviceSpan &span, int row) const {
        return (float2 *)(journal_row(span, row) + row_heads() * HEAD_QUADS);
    }

    __device__ float4 raw_quad(const DeviceSpan &span, int row, int quad) const {
        const float4 *from = row >= 0                      ? qkv + at(span.first_row + row, 0)
                             : row >= -span.unfolded_count ? journal_row(span, row)
                                                           : history(span) + at(row + span.unfolded_count + HISTORY, 0);
        return row >= 0 || span.first_position > 0 ? from[quad] : float4{};
    }

    __device__ float2 raw_gates(const DeviceSpan &span, int row, int head) const {
        if (row < 0) return journal_gates(span, row)[head];
        int index = (span.first_row + row) * value_heads + head;
        return {a[index], b[index]};
    }
};

__device__ __forceinline__ float silu(float x) {
    return x * logistic(x);
}

__device__ __forceinline__ float squares_over_warp(float4 x) {
    return sum_over_warp(fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, x.w * x.w))));
}

// Convolution and SiLU of four channels of qkv. A query or key head is normed too, and so takes a whole warp.
struct Mixer {
    float4 taps[4];
    float length; // that a query or key head is scaled to

    __device__ __forceinline__ Mixer(const DeltaJob &job, int head, int quad) {
#pragma unroll
        for (int i = 0; i < 4; i++) taps[i] = job.convolution[head * HEAD + 4 * quad + i];
        constexpr float INVERSE_ROOT_OF_HEAD = 0.088388347648F;
        length = head < job.key_heads ? INVERSE_ROOT_OF_HEAD : 1;
    }

    __device__ __forceinline__ float channel(int i, float a, float b, float c, float d) const {
        return silu(fmaf(taps[i].w, d, fmaf(taps[i].z, c, fmaf(taps[i].y, b, taps[i].x * a))));
    }

    // Takes four rows, oldest first.
    __device__ __forceinline__ float4 mix(float4 a, float4 b, float4 c, float4 d) const {
        return {channel(0, a.x, b.x, c.x, d.x), channel(1, a.y, b.y, c.y, d.y), channel(2, a.z, b.z, c.z, d.z),
                channel(3, a.w, b.w, c.w, d.w)};
    }

    __device__ __forceinline__ float4 normed(float4 x) const {
        float scale = inverse_root(squares_over_warp(x) + 1e-6F) * length;
        return {x.x * scale, x.y * scale, x.z * scale, x.w * scale};
    }
};

// The state's decay, and the strength of the update.
__device__ __forceinline__ float2 gates_of(float2 raw, float decay_rate, float decay_bias) {
    float x = raw.x + decay_bias;
    return {expf(decay_rate * (x > 20 ? x : log1pf(expf(x)))), logistic(raw.y)};
}

// A warp works on four rows of a matrix at a time: lane % 4 picks the row, and lane / 4 one of eight shares of it.
struct Share {
    float4 quads[4];

    __device__ __forceinline__ static int place(int i) {
        return 8 * i + threadIdx.x % 32 / 4;
    }

    __device__ __forceinline__ static Share load(const float4 *row) {
        return {{row[place(0)], row[place(1)], row[place(2)], row[place(3)]}};
    }

    __device__ __forceinline__ void store(float4 *row) const {
#pragma unroll
        for (int i = 0; i < 4; i++) row[place(i)] = quads[i];
    }

    __device__ __forceinline__ float dot(const Share &other) const {
        float2 sums = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float4 a = quads[i], b = other.quads[i];
            sums = {fmaf(a.z, b.z, fmaf(a.x, b.x, sums.x)), fmaf(a.w, b.w, fmaf(a.y, b.y, sums.y))};
        }
        return sums.x + sums.y;
    }

    // `recalled` is the whole row times the key, before the decay.
    __device__ __forceinline__ void update(const Share &key, float recalled, float value, float2 gates) {
        float decay = gates.x, change = gates.y * fmaf(-decay, recalled, value);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float4 s = quads[i], k = key.quads[i];
            quads[i] = {fmaf(change, k.x, decay * s.x), fmaf(change, k.y, decay * s.y), fmaf(change, k.z, decay * s.z),
                        fmaf(change, k.w, decay * s.w)};
        }
    }
};

// These two add in the same order.
__device__ __forceinline__ float sum_over_shares(float own) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) own += __shfl_xor_sync(ALL_LANES, own, distance);
    return own;
}

__device__ __forceinline__ float sum_of_shares(const float (&s)[8]) {
    return ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
}

__device__ __forceinline__ float4 load_norm_weight(const DeltaJob &job) {
    return job.norm_weight ? job.norm_weight[threadIdx.x % 32] : float4{1, 1, 1, 1};
}

// The gated norm of one head's result, by a warp.
__device__ __forceinline__ void store_output(const DeltaJob &job, int row, int head, float4 x, float4 weight,
                                             float4 z) {
    float scale = job.norm_weight ? inverse_root(squares_over_warp(x) / HEAD + job.epsilon) : 1;
    auto gate = [&](float value) { return job.gates_by_sigmoid ? logistic(value) : silu(value); };
    float result[4] = {x.x * scale * weight.x * gate(z.x), x.y * scale * weight.y * gate(z.y),
                       x.z * scale * weight.z * gate(z.z), x.w * scale * weight.w * gate(z.w)};
    operand_store(job.output, row, head * HEAD + threadIdx.x % 32 * 4, result);
}

cudaError_t delta_long_spans_launch(const Launch *launch, const DeviceStep &step, const DeltaJob &job);
