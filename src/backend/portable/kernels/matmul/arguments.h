#include "backend/portable/kernels/arguments.h"

// What becomes of an output's sum.
#define MATMUL_PLAIN 0u   // result = other + sum, as f32
#define MATMUL_PAIRED 1u  // result = activation(sum) * the second matrix's sum, as an operand
#define MATMUL_FACTORS 2u // result = activation(sum) * other, as an operand
#define MATMUL_GELU 3u    // result = GELU(other + sum), as an operand; by erf unless the activation is the tanh form

// The activations other than SiLU, as the host numbers them. The square is multiplied by nothing.
#define MATMUL_GELU_TANH 1u
#define MATMUL_RELU_SQUARED 2u

SHARED_STRUCT(MatmulArguments) {
    Address matrix, second, codebooks;
    Address operand, results;
    Address other; // 0, or f32 [row][other_stride]: the bias, the results themselves, or the factors
    uint32_t kind, activation;
    uint32_t rows, outputs, records;
    uint32_t slices, slice_records; // the last slice may be shorter
    uint32_t other_stride;
    Address tickets, places; // from here on, only for grouped kernels
    uint32_t expert_bytes, group_rows, is_gathered, unused;
};

SHARED_STRUCT(NormArguments) {
    Address rows, weight, step_rows, operand;
    float epsilon;
    uint32_t unused;
};
