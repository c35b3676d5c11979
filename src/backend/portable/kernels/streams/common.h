// Include this after KERNEL_BEGIN. Shared has `vec4 sums[SUBGROUPS]`.

Address row_at(Address rows, uint row, uint width) {
    return rows + Address(row) * Address(width * 4u);
}

vec4 logistic(vec4 x) {
    return 1.0f / (1.0f + exp(min(-x, vec4(80.0f))));
}

float sum_of(vec4 x) {
    return (x.x + x.y) + (x.z + x.w);
}

// Four sums over the workgroup, all of which calls it.
vec4 group_sums(vec4 values) {
    UNROLL for (uint i = 0u; i < 4u; i++) values[i] = lanes_sum(values[i], SUBGROUP_SIZE);
    if (lane == 0u) group.sums[subgroup] = values;
    group_barrier();
    values = vec4(0.0f);
    for (uint i = 0u; i < SUBGROUPS; i++) values += group.sums[i];
    group_barrier();
    return values;
}
