// The delta rule's arithmetic, a chunk at a time. All kernels use it, and so give the same bits.
//
// With S the matrix at the chunk's start, and d[t] the product of its decays up to row t:
//
//     surprise[t] = value[t] - d[t] S key[t]
//     result[t]   = d[t] S query[t] + sum over j <= t of to_result[t][j] surprise[j]
//     change[t]   =                   sum over j <= t of to_change[t][j] surprise[j]
//     next S      = d[last] S + sum over t of change[t] key[t]'
//
// The two triangles follow from the keys, the queries and the gates alone. Their zeros keep each result clear of the
// rows after it, so a chunk that is partly filled, with anything finite, gives the bits that the whole one will.
//
// An operand of the tensor cores is the sum of two f16, which carry 22 bits, and so a product takes three steps.
#pragma once

#include "backend/cuda/attention/mma.cuh"
#include "backend/cuda/deltanet/job.cuh"

static_assert(CHUNK == 16 && HEAD == 128, "a chunk is one step of the tensor cores deep");

constexpr int WARP_VALUES = 16, HEAD_WARPS = HEAD / WARP_VALUES;
constexpr int GRAM_WARPS = 4;
constexpr float WEIGHT_SCALE = 4096; // no weight is above 1, and the small ones so keep their bits in f16
constexpr float VALUE_SCALE = 8;     // of the values, and so of the matrix, for the same reason. They may reach 8,000

// Read anew, so that a loop does not keep all that follows from it in registers.
__device__ __forceinline__ unsigned lane_anew() {
    unsigned lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    __builtin_assume(lane < 32);
    return lane;
}

// Two f32 as a pair of f16, and a pair of what those miss.
__device__ __forceinline__ void split(float first, float second, uint32_t &high, uint32_t &low) {
    __half2 rounded = __floats2half2_rn(first, second);
    __half2 rest = __floats2half2_rn(first - __low2float(rounded), second - __high2float(rounded));
    high = *(uint32_t *)&rounded, low = *(uint32_t *)&rest;
}

// The left operand of a step.
struct Halves {
    uint32_t high[4], low[4];

    // From two tiles of sums that lie side by side.
    __device__ __forceinline__ static Halves of(const float (*tiles)[4]) {
        Halves halves;
#pragma unroll
        for (int i = 0; i < 4; i++)
            split(tiles[i / 2][i % 2 * 2], tiles[i / 2][i % 2 * 2 + 1], halves.high[i], halves.low[i]);
        return halves;
    }

    // `right` has the high halves, and then the low ones.
    __device__ __forceinline__ void multiply(float (&sums)[4], const uint32_t (&right)[4]) const {
        multiply_add(sums, low, right);
        multiply_add(sums, high, right + 2);
        multiply_add(sums, high, right);
    }
};

// A chunk's keys and then its queries as 32 lines of f16, followed by 32 of their low halves. It is cut into two panels
// of 64 columns, each swizzled as wgmma wants.
struct KeyTile {
    static constexpr int LOW = 2 * CHUNK, LINE_BYTES = 128, PANEL_BYTES = 2 * LOW * LINE_BYTES;
    static constexpr int ALIGNMENT = 8 * LINE_BYTES;
    uint4 pieces[2 * PANEL_BYTES / 16];

    __device__ __forceinline__ static int offset(unsigned line, unsigned column) {
        return column / 64 * PANEL_BYTES + line * LINE_BYTES + (column % 64 * 2 ^ line % 8 * 16);
    }

    // By a warp.
    __device__ __forceinline__ void store(int part, int t, float4 x) {
        uint2 high, low;
        split(x.x, x.y, high.x, low.x);
        split(x.z, x.w, high.y, low.y);
        char *to = (char *)pieces + offset(part == KEY ? t : CHUNK + t, threadIdx.x % 32 * 4);
        *(uint2 *)to = high, *(uint2 *)(to + LOW * LINE_BYTES) = low;
    }

    // Loads four squares of 8 lines and 8 columns. The second is `second` lines and columns on from the first, and the
    // last two are `third` on from those.
    template <bool TRANSPOSED = false>
    __device__ __forceinline__ void load(uint32_t (&to)[4], int line, int column, int2 second, int2 third) const {
        int lane = threadIdx.x % 32, is_odd = lane / 8 % 2, is_late = lane / 16;
        int own = offset(lane % 8 + is_odd * second.x + is_late * third.x, is_odd * second.y + is_late * third.y);
        load_matrices<TRANSPOSED>(to, shared_offset(this) + (own ^ column % 64 * 2) + offset(line, column / 64 * 64));
    }

    // The right operand for 8 lines, in a step over their columns.
    __device__ __forceinline__ void load_lines(uint32_t (&to)[4], int line, int step) const {
        load(to, line, 16 * step, {0, 8}, {LOW, 0});
    }
};

// The products of a chunk's keys with its keys. Then come the right sides of the triangular system: the products of the
// queries with the keys up to their own, and the identity.
struct Gram {
    alignas(16) float rows[3 * CHUNK][CHUNK + 4];

    // By each of GRAM_WARPS. The three terms have sums of their own, so that they need not wait for each other.
    __device__ __forceinline__ void compute(const KeyTile &tile, int warp) {
        int lane = threadIdx.x % 32, line = warp / 2 * CHUNK, column = warp % 2 * 8;
        float sums[3][4] = {};
#pragma unroll
        for (int step = 0; step < HEAD / 16; step++) {
            uint32_t high[4], low[4], right[4];
            tile.load(high, line, 16 * step, {8, 0}, {0, 8});
            tile.load(low, KeyTile::LOW + line, 16 * step, {8, 0}, {0, 8});
            tile.load_lines(right, column, step);
            multiply_add(sums[0], low, right);
            multiply_add(sums[1], high, right + 2);
            multiply_add(sums[2], high, right);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int t = 8 * half + lane / 4, j = column + lane % 4 * 2;
            auto sum = [&](int i) { return (sums[0][2 * half + i] + sums[1][2 * half + i]) + sums[2][2 * half + i]; };
            *(float2 *)&rows[line + t][j] = {j <= t ? sum(0) : 0, j < t ? sum(1) : 0};
            if (line == 0) *(float2 *)&rows[2 * CHUNK + t][j] = {j == t ? 1.0F : 0, j + 1 == t ? 1.0F : 0};
        }
    }
};

// The state's decay, and the strength of the update.
__device__ __forceinline__ float2 gates_of(float2 raw, float decay_rate, float decay_bias) {
    float x = raw.x + decay_bias;
    return {expf(decay_rate * (x > 20 ? x : log1pf(expf(x)))), logistic(raw.y)};
}

// The two triangles of one value head and chunk, as right operands.
struct ChunkWeights {
    uint4 rows[2 * CHUNK * 4]; // four to a row of to_change, and then of to_result
    float decays[CHUNK];       // d[t]

    // By a warp, with a lane for each row. The decays factor out of the triangular system, so it is solved without
    // them, and they are products, where differences of their logarithms would lose bits. `gram` may lie in this place.
    __device__ __forceinline__ void solve(const Gram &gram, const float2 (&gates)[CHUNK]) {
        int lane = lane_anew(), t = lane % CHUNK, last = lane < CHUNK ? CHUNK - 1 : t;
        alignas(16) float x[CHUNK];
#pragma unroll
        for (int j = 0; j < CHUNK; j += 4) *(float4 *)&x[j] = *(const float4 *)&gram.rows[CHUNK + (lane ^ CHUNK)][j];
        float decay = WEIGHT_SCALE;
#pragma unroll
        for (int i = CHUNK - 1; i >= 0; i--) {
            float own = x[i] * gates[i].y;
#pragma unroll
            for (int j = 0; j < i; j++) x[j] = fmaf(-own, gram.rows[i][j], x[j]);
            x[i] = own * decay;
            if (i <= last) decay *= gates[i].x;
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint4 halves;
            split(x[2 * i], x[2 * i + 1], halves.x, halves.z);
            split(x[2 * i + 8], x[2 * i + 9], halves.y, halves.w);
            rows[4 * lane + i] = halves;
        }
        if (lane >= CHUNK) decays[t] = decay * (1 / WEIGHT_SCALE);
    }
};

// Takes four rows of a channel, oldest first.
__device__ __forceinline__ float convolve(float4 taps, float a, float b, float c, float d) {
    return silu(fmaf(taps.w, d, fmaf(taps.z, c, fmaf(taps.y, b, taps.x * a))));
}

// Makes a query or a key of length 1 from its raw rows, by a warp.
struct KeyMixer {
    float4 taps[4];

    __device__ __forceinline__ explicit KeyMixer(const float4 *head_taps) {
#pragma unroll
        for (int i = 0; i < 4; i++) taps[i] = head_taps[threadIdx.x % 32 * 4 + i];
    }

    __device__ __forceinline__ float4 mix(float4 a, float4 b, float4 c, float4 d) const {
        float4 x = {convolve(taps[0], a.x, b.x, c.x, d.x), convolve(taps[1], a.y, b.y, c.y, d.y),
                    convolve(taps[2], a.z, b.z, c.z, d.z), convolve(taps[3], a.w, b.w, c.w, d.w)};
        float scale = inverse_root(squares_over_warp(x) + 1e-6F);
        return {x.x * scale, x.y * scale, x.z * scale, x.w * scale};
    }
};

// A warp's WARP_VALUES values for each row of a chunk, as two tiles of sums. In a tile, lane 4g + c has [0] and [1] of
// value 2g, and [2] and [3] of value 2g + 1. [0] and [2] are of row 2c, and the others of the row after it.
struct ChunkRows {
    alignas(16) float tiles[2][4];

    __device__ __forceinline__ static int row(int tile, int odd) {
        return 8 * tile + threadIdx.x % 4 * 2 + odd;
    }

    __device__ __forceinline__ static int first_value(int warp) {
        return warp * WARP_VALUES + threadIdx.x % 32 / 4 * 2;
    }

    __device__ __forceinline__ float2 pair(int tile, int odd) const {
        return {tiles[tile][odd], tiles[tile][2 + odd]};
    }
};

// A head's values in shared memory, padded so that the lanes of ChunkRows meet different banks.
struct PaddedRow {
    float4 quads[HEAD_QUADS + 1];

    __device__ __forceinline__ float2 &pair(int value) {
        return ((float2 *)quads)[value / 2];
    }
};

// What the convolution reads for a lane's part of ChunkRows.
struct RawValues {
    float2 pairs[2][HISTORY + 2];

    // `pair_at` counts rows from HISTORY before the chunk.
    template <typename Pair> __device__ __forceinline__ void load(Pair pair_at) {
#pragma unroll
        for (int tile = 0; tile < 2; tile++)
#pragma unroll
            for (int i = 0; i < HISTORY + 2; i++) pairs[tile][i] = pair_at(ChunkRows::row(tile, 0) + i);
    }

    __device__ __forceinline__ ChunkRows mix(float4 first_taps, float4 second_taps) const {
        ChunkRows values;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 *raw = pairs[i / 2] + i % 2;
            values.tiles[i / 2][i % 2] = VALUE_SCALE * convolve(first_taps, raw[0].x, raw[1].x, raw[2].x, raw[3].x);
            values.tiles[i / 2][2 + i % 2] =
                VALUE_SCALE * convolve(second_taps, raw[0].y, raw[1].y, raw[2].y, raw[3].y);
        }
        return values;
    }
};

// S times a chunk's keys, in two tiles, and times its queries, in two more.
struct Recalled {
    float tiles[4][4] = {};
};

// A chunk's changes and results, from what the matrix recalls.
struct Surprises {
    const ChunkWeights &weights;
    float decays[2][2];
    Halves halves;

    __device__ __forceinline__ explicit Surprises(const ChunkWeights &weights) : weights(weights) {
#pragma unroll
        for (int i = 0; i < 4; i++) decays[i / 2][i % 2] = weights.decays[ChunkRows::row(i / 2, i % 2)];
    }

    __device__ __forceinline__ void compare(ChunkRows values, const Recalled &recalled) {
#pragma unroll
        for (int tile = 0; tile < 2; tile++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                values.tiles[tile][i] = fmaf(-decays[tile][i % 2], recalled.tiles[tile][i], values.tiles[tile][i]);
        halves = Halves::of(values.tiles);
    }

    __device__ __forceinline__ ChunkRows weighted(int first_tile) const {
        ChunkRows sums = {};
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            uint4 right = weights.rows[32 * (first_tile + tile) + threadIdx.x % 32];
            halves.multiply(sums.tiles[tile], {right.x, right.y, right.z, right.w});
#pragma unroll
            for (float &sum : sums.tiles[tile]) sum *= 1 / WEIGHT_SCALE;
        }
        return sums;
    }

    __device__ __forceinline__ Halves changes() const {
        return Halves::of(weighted(0).tiles);
    }

    __device__ __forceinline__ ChunkRows results(const Recalled &recalled) const {
        constexpr float INVERSE_ROOT_OF_HEAD = 0.088388347648F, SCALE = INVERSE_ROOT_OF_HEAD / VALUE_SCALE;
        ChunkRows sums = weighted(2);
#pragma unroll
        for (int tile = 0; tile < 2; tile++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums.tiles[tile][i] =
                    fmaf(decays[tile][i % 2], recalled.tiles[2 + tile][i], sums.tiles[tile][i]) * SCALE;
        return sums;
    }
};

// A warp's rows of a matrix, as tiles of sums that have 8 of the key's columns where ChunkRows has rows. In a state a
// matrix is [warp][tile][lane] of these quads.
struct Cells {
    static constexpr int TILES = HEAD / 8;
    float tiles[TILES][4];

    __device__ __forceinline__ static float4 *place(const DeltaJob &job, void *state, int head, int warp) {
        float4 *own = job.matrix(state, head) + warp * TILES * 32 + threadIdx.x % 32;
        __builtin_assume(__isGlobal(own));
        return own;
    }

    __device__ __forceinline__ void set(int i, float4 quad) {
        tiles[i][0] = quad.x, tiles[i][1] = quad.y, tiles[i][2] = quad.z, tiles[i][3] = quad.w;
    }

    // The addresses are of this lane's first quad.
    __device__ __forceinline__ void load(const float4 *from) {
#pragma unroll
        for (int i = 0; i < TILES; i++) set(i, from[32 * i]);
    }

    __device__ __forceinline__ void store(float4 *to) const {
#pragma unroll
        for (int i = 0; i < TILES; i++) to[32 * i] = {tiles[i][0], tiles[i][1], tiles[i][2], tiles[i][3]};
    }

    __device__ __forceinline__ void resume(const float4 *from, bool continues) {
#pragma unroll
        for (int i = 0; i < TILES; i++) set(i, continues ? __ldcs(from + 32 * i) : float4{});
    }

    __device__ __forceinline__ void recall(const KeyTile &tile, Recalled &recalled) const {
#pragma unroll
        for (int step = 0; step < HEAD / 16; step++) {
            Halves halves = Halves::of(tiles + 2 * step);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t right[4];
                tile.load_lines(right, 8 * i, step);
                halves.multiply(recalled.tiles[i], right);
            }
        }
    }

    __device__ __forceinline__ void decay(const ChunkWeights &weights) {
        float whole = weights.decays[CHUNK - 1];
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) tiles[i / 4][i % 4] *= whole;
    }

    __device__ __forceinline__ void add(const Halves &changes, const KeyTile &tile) {
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            uint32_t right[4];
            tile.load<true>(right, 0, 8 * i, {8, 0}, {KeyTile::LOW, 0});
            changes.multiply(tiles[i], right);
        }
    }
};

// The gated norm of one head's result. Each half of a warp takes a row, with eight values in a lane.
struct OutputGate {
    alignas(16) float weights[8], z[8];

    __device__ __forceinline__ static void load(float (&to)[8], const float4 *head) {
#pragma unroll
        for (int i = 0; i < 2; i++) ((float4 *)to)[i] = head[threadIdx.x % 16 * 2 + i];
    }

    __device__ __forceinline__ void load_weights(const DeltaJob &job, const float4 *from) {
#pragma unroll
        for (float &weight : weights) weight = 1;
        if (job.norm_weight) load(weights, from);
    }

    __device__ __forceinline__ void load_z(const float4 *row) {
        load(z, row);
    }

    __device__ __forceinline__ void store(const DeltaJob &job, bool is_wanted, int step_row, int head,
                                          const float4 *result) const {
        alignas(16) float x[8];
        load(x, result);
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            squares = fmaf(x[i], x[i], squares);
            x[i] *= (job.gates_by_sigmoid ? 1 : z[i]) * weights[i] * logistic(z[i]);
        }
#pragma unroll
        for (int distance = 8; distance > 0; distance /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, distance);
        float scale = job.norm_weight ? inverse_root(squares / HEAD + job.epsilon) : 1;
#pragma unroll
        for (float &value : x) value *= scale;
        if (is_wanted) operand_store(job.output, step_row, head * HEAD + lane_anew() % 16 * 8, x);
    }
};
