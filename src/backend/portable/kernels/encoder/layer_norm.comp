// Adds a bias to a row, and then norms it by its mean and variance. A workgroup takes a row, and a thread writes only
// what it alone reads.
#include "backend/portable/kernels/prelude.h"

#include "backend/portable/kernels/encoder/arguments.h"

struct Shared {
    float sums[2u * SUBGROUPS];
};

KERNEL_BEGIN(LayerNormArguments, Shared)

vec4 quad_or(Address values, uint quad, float otherwise) {
    vec4 loaded = load_vec4(values != Address(0u) ? values : args.rows, values != Address(0u) ? quad : 0u);
    return values != Address(0u) ? loaded : vec4(otherwise);
}

vec4 biased(Address row, uint quad) {
    return load_vec4(row, quad) + quad_or(args.input_bias, quad, 0.0f);
}

// Each `use` has its own place in shared memory.
float mean_over_row(vec4 own, uint use) {
    float sum = lanes_sum((own.x + own.y) + (own.z + own.w), SUBGROUP_SIZE);
    if (lane == 0u) group.sums[use * SUBGROUPS + subgroup] = sum;
    group_barrier();
    sum = 0.0f;
    for (uint i = 0u; i < SUBGROUPS; i++) sum += group.sums[use * SUBGROUPS + i];
    return sum / float(args.width);
}

void run() {
    Address offset = Address(group_id.x) * Address(4u * args.width), row = args.rows + offset;
    vec4 sum = vec4(0.0f), squares = vec4(0.0f);
    for (uint quad = thread_index; quad < args.width / 4u; quad += THREADS) sum += biased(row, quad);
    float mean = mean_over_row(sum, 0u);
    for (uint quad = thread_index; quad < args.width / 4u; quad += THREADS) {
        vec4 x = biased(row, quad) - mean;
        squares = fma(x, x, squares);
    }
    float scale = inverse_sqrt(mean_over_row(squares, 1u) + args.epsilon);
    for (uint quad = thread_index; quad < args.width / 4u; quad += THREADS) {
        vec4 x = biased(row, quad);
        if (args.input_bias != Address(0u) && args.results != args.rows) store_vec4(row, quad, x);
        store_vec4(args.results + offset, quad, fma((x - mean) * scale, quad_or(args.weight, quad, 1.0f), quad_or(args.bias, quad, 0.0f)));
    }
}

KERNEL_END
