// Chooses a row's best blocks. It finds the bits of the lowest chosen score digit by digit, and then lists the blocks
// above it, with the first of those at it. A workgroup takes a row, and has a thread for each value of a digit.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/sparse/arguments.h"
#include "backend/portable/kernels/spans.h"

#define DIGITS 256u
#define IN_FLIGHT 4u

struct Shared {
    uint tally[DIGITS];
    uvec2 counts[DIGITS];
    uvec2 found;
};

KERNEL_BEGIN(IndexArguments, Shared)

struct Scores {
    uvec4 quads[IN_FLIGHT];
};

// Quads past the row's last repeat it.
Scores load_scores(uint first_quad, uint stride, uint count) {
    Scores scores;
    UNROLL for (uint i = 0u; i < IN_FLIGHT; i++)
        scores.quads[i] = load_uvec4(args.scores, group_id.x * (args.score_stride / 4u) + min(first_quad + i * stride, (count - 1u) / 4u));
    return scores;
}

// Returns the bits, and how many of the blocks with that very score are chosen.
uvec2 find_threshold(uint count) {
    uvec2 known = uvec2(0u, args.most);
    NO_UNROLL for (uint round = 0u; round < 4u; round++) {
        uint shift = 24u - 8u * round;
        group.tally[thread_index] = 0u;
        group_barrier();
        for (uint quad = thread_index; 4u * quad < count; quad += IN_FLIGHT * THREADS) {
            Scores scores = load_scores(quad, THREADS, count);
            UNROLL for (uint i = 0u; i < 4u * IN_FLIGHT; i++) {
                uint digit = (scores.quads[i / 4u][i % 4u] ^ known.x) >> shift;
                if (digit < DIGITS && 4u * (quad + i / 4u * THREADS) + i % 4u < count) shared_atomic_add(group.tally[digit], 1u);
            }
        }
        group_barrier();
        uint above = 0u;
        for (uint digit = 0u; digit < DIGITS; digit++) above += digit > thread_index ? group.tally[digit] : 0u;
        if (above < known.y && known.y <= above + group.tally[thread_index]) group.found = uvec2(known.x | thread_index << shift, known.y - above);
        group_barrier();
        known = group.found;
    }
    return known;
}

// Goes on counting the blocks above the threshold and those at it, over the thread's own run.
uvec2 sweep(uvec2 counted, uvec2 threshold, uint count, bool lists) {
    uint share = CEIL_DIV(count, 4u * IN_FLIGHT * THREADS) * IN_FLIGHT;
    for (uint quad = thread_index * share; quad < (thread_index + 1u) * share && 4u * quad < count; quad += IN_FLIGHT) {
        Scores scores = load_scores(quad, 1u, count);
        UNROLL for (uint i = 0u; i < 4u * IN_FLIGHT; i++) {
            uint block = 4u * quad + i, bits = scores.quads[i / 4u][i % 4u];
            bool is_above = block < count && bits > threshold.x, is_at = block < count && bits == threshold.x;
            if (lists && (is_above || (is_at && counted.y < threshold.y)))
                store_float(args.blocks, (args.first_row + group_id.x) * args.most + counted.x + min(counted.y, threshold.y), float(block));
            counted += uvec2(is_above ? 1u : 0u, is_at ? 1u : 0u);
        }
    }
    return counted;
}

void run() {
    uint row = args.first_row + group_id.x, count = (load_row(args.rows, row).position + 1u) / BLOCK_KEYS;
    if (count <= args.most) {
        for (uint block = thread_index; block < count; block += THREADS) store_float(args.blocks, row * args.most + block, float(block));
        return;
    }
    uvec2 threshold = find_threshold(count), before = uvec2(0u);
    group.counts[thread_index] = sweep(before, threshold, count, false);
    group_barrier();
    for (uint other = 0u; other < DIGITS; other++) before += other < thread_index ? group.counts[other] : uvec2(0u);
    sweep(before, threshold, count, true);
}

KERNEL_END
