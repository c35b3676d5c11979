// Turns a row of WIDTH f32 into a matmul's operand, through an RMS norm if there is a weight. The whole workgroup takes
// the row, and Shared has `float sums[SUBGROUPS]`. Include this inside the kernel.
#define RECORDS CEIL_DIV(WIDTH, RECORD_COLUMNS)
#define HELD MIN(CEIL_DIV(WIDTH, 4u * THREADS), 8u) // quads that a thread keeps; it reads any others twice

struct Held {
    vec4 quads[HELD]; // the ith is quad i * THREADS + thread_index
};

vec4 quad_at(Address values, uint quad) {
    if (quad >= WIDTH / 4u) return vec4(0.0);
    return load_vec4(values, quad);
}

vec4 weight_at(Address weight, uint quad) {
    if (weight == Address(0u)) return vec4(1.0);
    return quad_at(weight, quad);
}

void hold(INOUT(Held) values, INOUT(Held) weights, Address row, Address weight) {
    UNROLL for (uint i = 0u; i < HELD; i++) {
        values.quads[i] = quad_at(row, i * THREADS + thread_index);
        weights.quads[i] = weight_at(weight, i * THREADS + thread_index);
    }
}

void put(uint target, uint quad, vec4 values) {
    if (quad < RECORDS * 64u) store_operand4(args.operand, RECORDS, target, 4u * quad, values);
}

void norm_row(Held values, Held weights, Address row, Address weight, uint target) {
    vec4 squares = vec4(0.0);
    UNROLL for (uint i = 0u; i < HELD; i++) squares = fma(values.quads[i], values.quads[i], squares);
    for (uint quad = HELD * THREADS + thread_index; quad < WIDTH / 4u; quad += THREADS)
        squares = fma(quad_at(row, quad), quad_at(row, quad), squares);
    float sum = lanes_sum((squares.x + squares.y) + (squares.z + squares.w), SUBGROUP_SIZE);
    if (lane == 0u) group.sums[subgroup] = sum;
    group_barrier();
    sum = 0.0;
    for (uint i = 0u; i < SUBGROUPS; i++) sum += group.sums[i];
    float scale = weight != Address(0u) ? inverse_sqrt(sum / float(WIDTH) + args.epsilon) : 1.0;
    UNROLL for (uint i = 0u; i < HELD; i++) put(target, i * THREADS + thread_index, values.quads[i] * scale * weights.quads[i]);
    for (uint quad = HELD * THREADS + thread_index; quad < RECORDS * 64u; quad += THREADS)
        put(target, quad, quad_at(row, quad) * scale * weight_at(weight, quad));
}
