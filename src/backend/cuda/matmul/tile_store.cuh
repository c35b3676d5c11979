// What a warp of a kernel for many rows does with the finished sums of its tile.
#pragma once

#include "backend/cuda/matmul/matmul.cuh"

// A tile of outputs for a tile of rows.
struct TilePlace {
    int part, tile, slice;
    int first_row, rows;
    bool has_shares; // then only the first slice goes to the output
};

__device__ __forceinline__ float2 output_scale_pair(const Matrix &matrix, int tile, int lane) {
    return __ldg((const float2 *)(matrix.output_scales + tile * TILE_OUTPUTS) + lane / 4);
}

__device__ __forceinline__ void await_value(const int *flag, int value) {
    for (int now = !value; now != value;)
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(now) : "l"(flag) : "memory");
}

__device__ __forceinline__ void release_value(int *flag, int value) {
    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// The stores below are predicated here, since the compiler would branch around each.
#define IF_WANTED(instruction) "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %0, 0;\n@wanted " instruction "\n}"

__device__ __forceinline__ void store_if(bool wanted, void *to, uint32_t pair) {
    asm volatile(IF_WANTED("st.global.b32 [%1], %2;")::"r"((int)wanted), "l"(to), "r"(pair));
}

__device__ __forceinline__ void store_if(bool wanted, void *to, float2 values) {
    asm volatile(IF_WANTED("st.global.v2.f32 [%1], {%2, %3};")::"r"((int)wanted), "l"(to), "f"(values.x),
                 "f"(values.y));
}

__device__ __forceinline__ void add_if(bool wanted, void *to, float2 values) {
#if __CUDA_ARCH__ >= 900
#define ADD_PAIR "red.global.add.v2.f32 [%1], {%2, %3};"
#else
#define ADD_PAIR "red.global.add.f32 [%1], %2;\n@wanted red.global.add.f32 [%1 + 4], %3;"
#endif
    asm volatile(IF_WANTED(ADD_PAIR)::"r"((int)wanted), "l"(to), "f"(values.x), "f"(values.y));
#undef ADD_PAIR
}

#undef IF_WANTED

// A lane has two outputs of two rows in each group of 8. It stores them in batches of 32 rows, in a loop that moves the
// later sums down, because this code runs once and every line of it must be fetched.
template <int GROUPS> struct TileStore {
    static constexpr int BATCH_GROUPS = MIN(GROUPS, 4), BATCH = 2 * BATCH_GROUPS, BATCH_ROWS = 8 * BATCH_GROUPS;
    const Matmul &matmul;
    const TilePlace &place;
    float (&sums)[GROUPS][4];
    float2 scales;
    const float *row_scales; // from the tile's first row
    int lane;
    int first_row = place.first_row + lane % 4 * 2, rows_left = place.rows - lane % 4 * 2;
    int output = place.tile * TILE_OUTPUTS + lane / 4 * 2;

    __device__ __forceinline__ static int row_of(int i) {
        return i / 2 * 8 + i % 2;
    }

    __device__ __forceinline__ bool has(int i) const {
        return row_of(i) < rows_left;
    }

    __device__ __forceinline__ float2 values(int i) const {
        return pair_values(sums[i / 2], i % 2, scales);
    }

    __device__ __forceinline__ float row_scale(int i) const {
        float2 two = *(const float2 *)(row_scales + (first_row - place.first_row) + row_of(i & ~1));
        return i % 2 ? two.y : two.x;
    }

    __device__ __forceinline__ uint32_t *gated(int i) const {
        return (uint32_t *)operand_address(matmul.gated, first_row + i % 2, output) +
               i / 2 * 8 * OPERAND_LINE_BYTES / 4;
    }

    template <typename Body> __device__ __forceinline__ static void for_each_row(Body body) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) body(i);
    }

    template <typename Body> __device__ __forceinline__ void for_each_batch(Body body) {
#pragma unroll 1
        for (int left = place.rows;;) {
            body();
            if (GROUPS == BATCH_GROUPS || (left -= BATCH_ROWS) <= 0) return;
            first_row += BATCH_ROWS, rows_left -= BATCH_ROWS;
#pragma unroll
            for (int i = 0; i < 4 * (GROUPS - BATCH_GROUPS); i++)
                sums[i / 4][i % 4] = sums[i / 4 + BATCH_GROUPS][i % 4];
        }
    }

    // Calls body(i, address) for f32 [row][outputs].
    template <typename Body>
    __device__ __forceinline__ void for_each_address(float *rows, int outputs, Body body) const {
        char *first = (char *)(rows + (size_t)first_row * outputs + output);
        for_each_row([&](int i) { body(i, first + (uint64_t)(4U * outputs) * row_of(i)); });
    }

    __device__ __forceinline__ void add() {
        const MatmulPart &part = matmul.parts[0];
        bool is_share = place.has_shares && place.slice > 0, sets = is_share || (matmul.replaces && place.slice == 0);
        float zero = is_share ? -0.0F : 0.0F; // adding the first changes nothing
        float *rows =
            is_share ? matmul.shares + (place.slice - 1) * matmul.row_count * part.matrix.outputs : part.output;
        for_each_batch([&] {
            if (sets)
                for_each_address(rows, part.matrix.outputs, [&](int i, void *to) {
                    store_if(has(i), to,
                             float2{add_to_residual(zero, values(i).x), add_to_residual(zero, values(i).y)});
                });
            else
                for_each_address(rows, part.matrix.outputs, [&](int i, void *to) { add_if(has(i), to, values(i)); });
        });
    }

    __device__ __forceinline__ void set() {
        const MatmulPart &part = matmul.parts[place.part];
        float2 bias = bias_pair(part, output);
        int outputs = part.matrix.outputs;
        if (output >= outputs) rows_left = 0;
        for_each_batch([&] {
            if (outputs % 2 == 0)
                for_each_address(part.output, outputs, [&](int i, void *to) {
                    store_if(has(i), to, plain_pair(values(i), row_scale(i), bias));
                });
            else
                for_each_address(part.output, outputs, [&](int i, char *to) {
                    float2 pair = plain_pair(values(i), row_scale(i), bias);
                    store_if(has(i), to, __float_as_uint(pair.x));
                    store_if(has(i) && output + 1 < outputs, to + sizeof(float), __float_as_uint(pair.y));
                });
        });
    }

    __device__ __forceinline__ void multiply_gates() {
        for_each_batch([&] {
            uint32_t gates[BATCH];
            for_each_row([&](int i) { gates[i] = has(i) ? __ldcg(gated(i)) : 0; });
            for_each_row([&](int i) { store_if(has(i), gated(i), gated_pair(gates[i], values(i), row_scale(i))); });
        });
    }

    __device__ __forceinline__ void activate_gates() {
        float2 bias = matmul.kind == MATMUL_GELU ? bias_pair(matmul.parts[0], output) : float2{};
        for_each_batch([&] {
            uint32_t pairs[BATCH];
            auto gates = [&](Activation activation) {
                for_each_row([&](int i) { pairs[i] = gate_pair(activation, values(i), row_scale(i)); });
            };
            auto gelus = [&](Activation activation) {
                for_each_row([&](int i) { pairs[i] = gelu_pair(activation, values(i), row_scale(i), bias); });
            };
            if (matmul.kind == MATMUL_GELU)
                matmul.activation == ACTIVATION_GELU_TANH ? gelus(ACTIVATION_GELU_TANH) : gelus(ACTIVATION_SILU);
            else if (matmul.activation == ACTIVATION_SILU)
                gates(ACTIVATION_SILU);
            else
                matmul.activation == ACTIVATION_GELU_TANH ? gates(ACTIVATION_GELU_TANH)
                                                          : gates(ACTIVATION_RELU_SQUARED);
            if (matmul.factors)
                for_each_row([&](int i) {
                    if (has(i)) pairs[i] = gated_pair(pairs[i], factor_pair(matmul, first_row + row_of(i), output), 1);
                });
            for_each_row([&](int i) { store_if(has(i), gated(i), pairs[i]); });
        });
    }

    __device__ __forceinline__ void run() {
        if (matmul.kind == MATMUL_ADD)
            add();
        else if (matmul.kind == MATMUL_PLAIN)
            set();
        else if (place.part == 0)
            activate_gates();
        else
            multiply_gates();
        asm volatile("" ::: "memory");
    }
};
