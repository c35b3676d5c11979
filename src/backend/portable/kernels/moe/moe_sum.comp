// Adds up the experts' results `from`, from the highest score down, and then the shared expert's, `first`. A workgroup takes
// one of the rows `to`. If there is a weight `second`, it norms that row too.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/moe/arguments.h"
#include "backend/portable/kernels/operand.h"

CONSTANT(0, WIDTH, 2048u);
CONSTANT(1, CHOSEN, 8u);

struct Shared {
    float sums[SUBGROUPS];
};

struct Terms {
    uint slots[CHOSEN];
    float weights[CHOSEN + 1u]; // the last is the shared expert's
};

KERNEL_BEGIN(MoeArguments, Shared)
#include "backend/portable/kernels/matmul/norm.h"

Address row_at(Address rows, uint row) {
    return rows + Address(row) * Address(WIDTH * 4u);
}

vec4 total(Terms terms, uint quad, vec4 before) {
    if (WIDTH % (4u * THREADS) != 0u && quad >= WIDTH / 4u) return vec4(0.0f);
    vec4 results[CHOSEN], last = load_vec4(row_at(args.first, group_id.x), quad), sum = vec4(0.0f);
    UNROLL for (uint i = 0u; i < CHOSEN; i++) results[i] = load_vec4(row_at(args.from, terms.slots[i]), quad);
    UNROLL for (uint i = 0u; i < CHOSEN; i++) sum = fma(results[i], vec4(terms.weights[i]), sum);
    if (args.has_shared != 0u) sum = fma(last, vec4(terms.weights[CHOSEN]), sum);
    return args.adds != 0u ? before + sum : sum;
}

void run() {
    Address row = row_at(args.to, group_id.x);
    Held values, weights;
    hold(values, weights, row, args.second);
    Terms terms;
    UNROLL for (uint i = 0u; i <= CHOSEN; i++) {
        uvec4 choice = load_uvec4(args.choices, group_id.x * MOE_CHOICES + i);
        terms.weights[i] = float_from_bits(choice.z);
        if (i < CHOSEN) terms.slots[i % CHOSEN] = load_uint(args.starts, choice.x) + choice.y;
    }
    UNROLL for (uint i = 0u; i < HELD; i++) values.quads[i] = total(terms, i * THREADS + thread_index, values.quads[i]);
    UNROLL for (uint i = 0u; i < HELD; i++) {
        if (i * THREADS + thread_index < WIDTH / 4u) store_vec4(row, i * THREADS + thread_index, values.quads[i]);
    }
    for (uint quad = HELD * THREADS + thread_index; quad < WIDTH / 4u; quad += THREADS) store_vec4(row, quad, total(terms, quad, quad_at(row, quad)));
    if (args.second != Address(0u)) norm_row(values, weights, row, args.second, group_id.x);
}

KERNEL_END
