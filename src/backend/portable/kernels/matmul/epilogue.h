// What all matmul kernels share, included after KERNEL_BEGIN. Work past the last output or row repeats the last, and is
// dropped at the end, so that no loop has to check.

#include "backend/portable/kernels/activation.h"

// A grouped kernel serves many matrices. There each workgroup has its own `args`.
#ifdef GROUPED
#include "backend/portable/kernels/moe/grouped.h"
#else
#define begin_group() true
#endif

Address panel_address(bool is_second, uint panel) {
    uint last = (args.outputs - 1u) / PANEL_OUTPUTS;
    return record_address(FORMAT, is_second ? args.second : args.matrix, args.records, min(panel, last), 0u);
}

// Of the row's first octet.
Address operand_address(uint row) {
    return args.operand + Address(row / OPERAND_ROWS * args.records) * Address(OPERAND_RECORD_BYTES) +
           Address(row % OPERAND_ROWS * 64u);
}

// What an output needs beside its sums. With few rows a kernel fetches it first, so as not to wait for it last.
struct Ending {
    float scale, second_scale;
    float other; // the bias, the result so far, or the factor
};

Ending fetch_ending(uint kind, uint row, uint column) {
    row = min(row, args.rows - 1u);
    column = min(column, args.outputs - 1u);
    Address scales = output_scales_address(FORMAT, Address(0u), args.records, args.outputs);
    Ending ending;
    ending.scale = load_float(args.matrix + scales, column);
    ending.second_scale = kind == MATMUL_PAIRED ? load_float(args.second + scales, column) : 0.0;
    ending.other = 0.0;
    if (kind != MATMUL_PAIRED && args.other != Address(0u))
        ending.other = load_float(args.other + Address(row) * Address(args.other_stride * 4u), column);
    return ending;
}

void finish(uint kind, uint row, uint column, Ending ending, float sum, float second_sum) {
    if (row >= args.rows || column >= args.outputs) return;
    float value = sum * (ending.scale * (1.0 / OPERAND_SCALE));
    if (kind == MATMUL_PLAIN) {
        store_float(args.results + Address(row) * Address(args.outputs * 4u), column, ending.other + value);
        return;
    }
    float up = kind == MATMUL_PAIRED ? second_sum * (ending.second_scale * (1.0 / OPERAND_SCALE)) : ending.other;
    if (kind == MATMUL_GELU)
        value = args.activation == MATMUL_GELU_TANH ? silu_or_gelu(ending.other + value, true) : gelu_by_erf(ending.other + value);
    else if (args.activation == MATMUL_RELU_SQUARED)
        value *= max(value, 0.0);
    else
        value = silu_or_gelu(value, args.activation == MATMUL_GELU_TANH) * up;
    store_operand(args.results, CEIL_DIV(args.outputs, RECORD_COLUMNS), row, column, value);
}

void fetch_and_finish(uint row, uint column, float sum, float second_sum) {
    finish(args.kind, row, column, fetch_ending(args.kind, row, column), sum, second_sum);
}
