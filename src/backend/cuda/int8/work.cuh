// What gemv and gemm share: dealing a matmul's parts to blocks, scaling a block's dot, and writing an output.
#pragma once

#include "backend/cuda/int8/unpack.cuh"

// Numbers the blocks by part, then by expert, by tiles and by rows, so that those which read the same weights run
// together. Each part has its `block_tiles` and `row_blocks`. Returns how many there are.
inline unsigned deal_blocks(Int8Matmul &matmul) {
    int blocks = 0;
    for (Int8Part *part = matmul.parts; part < matmul.parts + matmul.part_count; part++) {
        part->first_block = blocks;
        part->tile_blocks = divisor_of(CEIL_DIV(int8_tiles(&part->panels), part->block_tiles));
        blocks += part->row_blocks.value * part->tile_blocks.value * (part->is_routed ? matmul.routes.used_max : 1);
    }
    for (int i = matmul.part_count; i < PROJECTION_PARTS_MAX; i++) matmul.parts[i].first_block = blocks;
    return blocks;
}

// A block's tiles, and the rows of which it takes every `row_blocks`th run.
struct Work {
    const Int8Part &part;
    int row_block, row_count, first_tile;
    int host_tiles = 0;
    const int *seats = nullptr;
    ptrdiff_t shift = 0;

    __device__ __forceinline__ static const Int8Part &find_part(const Int8Matmul &matmul) {
        int part = 0;
#pragma unroll
        for (int i = 1; i < PROJECTION_PARTS_MAX; i++)
            if (blockIdx.x >= matmul.parts[i].first_block) part = i;
        return matmul.parts[part];
    }

    // Unless the work follows from the arguments alone, this waits for the earlier kernels.
    __device__ __forceinline__ explicit Work(const Int8Matmul &matmul) : part(find_part(matmul)) {
        unsigned own = blockIdx.x - part.first_block, run = divide(own, part.row_blocks);
        unsigned block = divide(run, part.tile_blocks);
        row_block = own - run * part.row_blocks.value;
        first_tile = (run - block * part.tile_blocks.value) * part.block_tiles;
        row_count = matmul.row_count;
        if ((part.is_routed && !matmul.routes.are_settled) || matmul.exchange) wait_for_earlier_kernels();
        if (matmul.exchange) host_tiles = share_part(part.panels.spilled_tiles, __ldcg(&matmul.exchange->share));
        if (!part.is_routed) return;
        const Routes &routes = matmul.routes;
        int used_count = __ldcg(routes.used_count), expert = __ldcg(routes.used + block);
        expert = block < used_count ? expert : 0;
        row_count = block < used_count ? __ldcg(routes.counts + expert) : 0;
        seats = routes.seats + (size_t)expert * matmul.row_count;
        shift = routes.shifts ? __ldcg(routes.shifts + expert) : (ptrdiff_t)(expert * routes.expert_bytes);
    }

    __device__ __forceinline__ bool has_tile(int tile) const {
        return tile >= host_tiles && tile < int8_tiles(&part.panels);
    }

    // What an output's sum is multiplied by last.
    __device__ __forceinline__ float last_factor(int output) const {
        return part.panels.scales == SCALES_EACH_16 ? Reader(part.panels, shift, output).factor() : 1;
    }

    __device__ __forceinline__ int output_row(int row) const {
        return seats ? __ldcg(seats + row) : row;
    }

    __device__ __forceinline__ int operand_row(const Int8Matmul &matmul, int output_row) const {
        return seats && !part.reads_seats ? (unsigned)output_row / matmul.routes.chosen : output_row;
    }
};

// A block's dot, before the operand's scale. `floats` are the weights' scale and offset.
__device__ __forceinline__ float scaled_dot(float total, float offset_total, float2 floats) {
    return fmaf(offset_total, floats.y, total * floats.x);
}

// What is added to a sum is loaded first, so that a kernel can do other work meanwhile.
struct Output {
    float *to = nullptr;
    float bias = -0.F, old = -0.F; // adding that changes no bit

    Output() = default;

    __device__ __forceinline__ Output(const Int8Part &part, int row, int output) {
        if (output >= part.panels.outputs) return;
        to = part.output + (size_t)row * part.panels.outputs + output;
        if (part.bias) bias = __ldg(part.bias + output);
        if (part.adds) old = __ldcg(to);
    }

    __device__ __forceinline__ void write(float sum) const {
        if (to) *to = sum + bias + old;
    }
};

__device__ __forceinline__ void write_output(const Int8Part &part, int row, int output, float sum) {
    Output(part, row, output).write(sum);
}
