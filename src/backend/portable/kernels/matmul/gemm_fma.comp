// Plain FMA for many rows. 128 threads take 128 outputs by 64 rows, 8 by 8 each, and run gemv_fma's chains one after
// another. With MATMUL_PAIRED the second 64 outputs are the second matrix's.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/matmul/arguments.h"
#include "backend/portable/kernels/operand.h"
#include "backend/portable/kernels/unpack.h"

CONSTANT(0, FORMAT, 16u);
CONSTANT(1, UNROLLED, 8u); // columns in the inner loop; divides 32

DERIVED uint LINE = 192u; // a column's weights and then its inputs

struct Shared {
    float data[32u * LINE]; // half a quarter's columns, and later 32 rows of sums
};

KERNEL_BEGIN(MatmulArguments, Shared)
#include "backend/portable/kernels/matmul/epilogue.h"

void stage_octet(uint octet, uint place, uvec4 halves) {
    UNROLL for (uint i = 0u; i < 4u; i++) {
        vec2 pair = vec2(halves_from_bits(halves[i]));
        group.data[(8u * octet + 2u * i) * LINE + place] = pair.x;
        group.data[(8u * octet + 2u * i + 1u) * LINE + place] = pair.y;
    }
}

// A compiler that sees the alignment makes this one load.
vec4 staged_quad(uint quad) {
    return vec4(group.data[4u * quad], group.data[4u * quad + 1u], group.data[4u * quad + 2u], group.data[4u * quad + 3u]);
}

void run() {
    if (!begin_group()) return;
    uint width = args.kind == MATMUL_PAIRED ? 64u : 128u, own = group_id.y * width + thread_index % width;
    // Of four neighbouring threads, two always read the same quad, which halves the passes over the banks.
    uint across = thread_index / 2u % 8u + thread_index / 64u * 8u, down = thread_index % 2u + thread_index / 16u % 4u * 2u;
    Address panel = panel_address(thread_index >= width, own / PANEL_OUTPUTS);
    Address inputs = operand_address(min(group_id.x * 64u + thread_index % 64u, args.rows - 1u)) +
                     Address(thread_index / 64u * 2u * OPERAND_SLAB_BYTES);
    vec4 totals[16], sums[16]; // [row 8][half of the outputs 2]
    UNROLL for (uint i = 0u; i < 16u; i++) totals[i] = vec4(0.0);
    NO_UNROLL for (uint chain = 0u; chain < 4u * args.slices; chain++) {
        uint first = chain / 4u * args.slice_records, end = min(first + args.slice_records, args.records);
        uint item = own % PANEL_OUTPUTS * 4u + chain % 4u;
        Address chain_inputs = inputs + Address(chain % 4u * 16u);
        UNROLL for (uint i = 0u; i < 16u; i++) sums[i] = vec4(0.0);
        Quarter quarter = load_quarter(FORMAT, panel + Address(first * FORMAT_RECORD_BYTES(FORMAT)), item);
        uvec4 x[2];
        UNROLL for (uint i = 0u; i < 2u; i++) x[i] = load_uvec4(chain_inputs + Address(first * OPERAND_RECORD_BYTES), 64u * i);
        NO_UNROLL for (uint phase = 2u * first; phase < 2u * end; phase++) {
            if (phase % 2u == 0u) {
                UNROLL for (uint i = 0u; i < 4u; i++) stage_octet(i, thread_index, unpack_octet(FORMAT, quarter, i, args.codebooks));
            } else {
                UNROLL for (uint i = 0u; i < 4u; i++) stage_octet(i, thread_index, unpack_octet(FORMAT, quarter, 4u + i, args.codebooks));
                quarter = load_quarter(FORMAT, panel + Address(min(phase / 2u + 1u, end - 1u) * FORMAT_RECORD_BYTES(FORMAT)), item);
            }
            UNROLL for (uint i = 0u; i < 2u; i++) stage_octet(thread_index / 64u * 2u + i, 128u + thread_index % 64u, x[i]);
            UNROLL for (uint i = 0u; i < 2u; i++)
                x[i] = load_uvec4(chain_inputs + Address(min(phase + 1u, 2u * end - 1u) * 4u * OPERAND_SLAB_BYTES), 64u * i);
            group_barrier();
            NO_UNROLL for (uint start = 0u; start < 32u; start += UNROLLED) {
                UNROLL for (uint k = 0u; k < UNROLLED; k++) {
                    uint line = (start + k) * (LINE / 4u);
                    vec4 left = staged_quad(line + across), right = staged_quad(line + 16u + across);
                    UNROLL for (uint part = 0u; part < 2u; part++) {
                        vec4 rows = staged_quad(line + 32u + 8u * part + down);
                        UNROLL for (uint i = 0u; i < 4u; i++) {
                            uint at = 8u * part + 2u * i;
                            sums[at] = fma(left, vec4(rows[i]), sums[at]);
                            sums[at + 1u] = fma(right, vec4(rows[i]), sums[at + 1u]);
                        }
                    }
                }
            }
            group_barrier();
        }
        UNROLL for (uint i = 0u; i < 16u; i++) totals[i] += sums[i];
    }
    NO_UNROLL for (uint part = 0u; part < 2u; part++) {
        UNROLL for (uint i = 0u; i < 32u; i++)
            group.data[(4u * down + i / 8u) * 128u + i / 4u % 2u * 64u + 4u * across + i % 4u] =
                part == 0u ? totals[i / 4u][i % 4u] : totals[8u + i / 4u][i % 4u];
        group_barrier();
        for (uint i = thread_index; i < 32u * width; i += THREADS) {
            uint at = i / width * 128u + i % width;
            fetch_and_finish(group_id.x * 64u + 32u * part + i / width, group_id.y * width + i % width,
                   group.data[at], group.data[at + 64u]);
        }
        group_barrier();
    }
}

KERNEL_END
