// A workgroup chooses a row's experts. `from` is the rows, `first` the experts' scales or 0, and `second` is not 0 if the
// router has a norm. Counters give a choice its slot, in any order: a slot has no bearing on a row's bits.
//
// If rows are not grouped, an expert that anyone chose gets one ticket for all of them.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/layout.h"
#include "backend/portable/kernels/moe/arguments.h"
#include "backend/portable/kernels/ranks.h"

CONSTANT(0, COUNT, 256u);
CONSTANT(1, IS_BIASED, 0u); // the choice is by sigmoids and the bias `to`
CONSTANT(2, LACKS_SHARED_GATE, 0u);
DERIVED uint HELD = CEIL_DIV(COUNT, THREADS);

struct Shared {
    Rank candidates[COUNT], chosen[MOE_CHOICES];
    uint tops[MOE_CHOICES], candidate_count;
    float sums[SUBGROUPS];
};

struct Ranks {
    Rank ranks[HELD];
};

KERNEL_BEGIN(MoeArguments, Shared)

float sum_over_group(float value) {
    value = lanes_sum(value, SUBGROUP_SIZE);
    if (lane == 0u) group.sums[subgroup] = value;
    group_barrier();
    value = 0.0f;
    for (uint i = 0u; i < SUBGROUPS; i++) value += group.sums[i];
    group_barrier();
    return value;
}

float norm_scale() {
    Address row = args.from + Address(group_id.x) * Address(args.width * 4u);
    vec4 squares = vec4(0.0f);
    for (uint quad = thread_index; quad < args.width / 4u; quad += THREADS) squares = fma(load_vec4(row, quad), load_vec4(row, quad), squares);
    float sum = sum_over_group((squares.x + squares.y) + (squares.z + squares.w));
    return args.second != Address(0u) ? inverse_sqrt(sum / float(args.width) + args.epsilon) : 1.0f;
}

float sigmoid_of(float score) {
    return 1.0f / (1.0f + exp(min(-score, 80.0f)));
}

float mass_of(Rank rank, float scale) {
    if (IS_BIASED != 0u) return sigmoid_of(load_float(args.scores, group_id.x * (COUNT + 1u) + id_of(rank)) * scale);
    return exp((value_of(rank) - value_of(group.chosen[0])) * scale);
}

uint take_slot(uint expert) {
    uint index = atomic_add(args.members, expert, 1u);
    if (args.ticket_rows != 0u) return index;
    uint ticket = thread_index;
    if (args.rows > 1u) {
        if (index != 0u) return group_id.x;
        ticket = atomic_add(args.members, MOE_EXPERTS_MAX, 1u);
    }
    store_uint(args.starts, expert, ticket * OPERAND_ROWS);
    store_uvec4(args.tickets, ticket, uvec4(expert, ticket * OPERAND_ROWS, args.rows, 0u));
    return group_id.x;
}

// The experts are dealt into as many hands as are chosen. No chosen one can be below the best of every hand, which leaves
// few to put in order.
void order_the_best(Ranks own) {
    UNROLL for (uint i = 0u; i < HELD; i++) shared_atomic_max(group.tops[(i * THREADS + thread_index) % args.chosen], uint(own.ranks[i] >> 32));
    group_barrier();
    uint least = 0xffffffffu;
    for (uint i = 0u; i < args.chosen; i++) least = min(least, group.tops[i]);
    UNROLL for (uint i = 0u; i < HELD; i++) {
        if (i * THREADS + thread_index < COUNT && uint(own.ranks[i] >> 32) >= least)
            group.candidates[shared_atomic_add(group.candidate_count, 1u)] = own.ranks[i];
    }
    group_barrier();
    uint count = group.candidate_count;
    for (uint i = thread_index; i < count; i += THREADS) {
        Rank rank = group.candidates[i];
        uint place = 0u;
        for (uint other = 0u; other < count; other++) place += group.candidates[other] > rank ? 1u : 0u;
        if (place < args.chosen) group.chosen[place] = rank;
    }
    group_barrier();
}

void run() {
    Address scores = args.scores + Address(group_id.x * (COUNT + 1u) * 4u);
    uint bits[HELD];
    UNROLL for (uint i = 0u; i < HELD; i++) bits[i] = load_uint(scores, min(i * THREADS + thread_index, COUNT - 1u));
    if (thread_index < MOE_CHOICES) group.tops[thread_index] = 0u;
    if (thread_index == 0u) group.candidate_count = 0u;
    float gate = load_float(scores, COUNT), scale = norm_scale();
    Ranks own;
    UNROLL for (uint i = 0u; i < HELD; i++) { // a NaN comes last, but keeps its id
        uint expert = i * THREADS + thread_index;
        if (IS_BIASED != 0u) bits[i] = bits_from_float(sigmoid_of(float_from_bits(bits[i]) * scale) + load_float(args.to, min(expert, COUNT - 1u)));
        own.ranks[i] = expert < COUNT ? max(rank_of(bits[i], expert), Rank(0x7fffffffu - expert)) : Rank(0u);
    }
    order_the_best(own);
    float total = 0.0f;
    if (args.renormalizes != 0u) {
        for (uint i = 0u; i < args.chosen; i++) total += mass_of(group.chosen[i], scale);
    } else if (IS_BIASED != 0u) {
        total = 1.0f;
    } else {
        UNROLL for (uint i = 0u; i < HELD; i++) {
            if (i * THREADS + thread_index < COUNT) total += mass_of(own.ranks[i], scale);
        }
        total = sum_over_group(total);
    }
    if (thread_index > args.chosen) return;
    uvec4 choice = uvec4(0u, 0u, bits_from_float(LACKS_SHARED_GATE != 0u ? 1.0f : sigmoid_of(gate * scale)), 0u);
    if (thread_index < args.chosen) {
        uint expert = id_of(group.chosen[thread_index]);
        float weight = mass_of(group.chosen[thread_index], scale) / total;
        if (args.first != Address(0u)) weight *= load_float(args.first, expert);
        choice = uvec4(expert, take_slot(expert), bits_from_float(weight), 0u);
    }
    store_uvec4(args.choices, group_id.x * MOE_CHOICES + thread_index, choice);
}

KERNEL_END
