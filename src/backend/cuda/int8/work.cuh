// What gemv and gemm share: dealing a matmul's parts to blocks, scaling a block's dot, and writing an output.
#pragma once

#include "backend/cuda/int8/unpack.cuh"

// Numbers the blocks by part, then by expert, by tiles and by rows, so that those which read the same weights run
// together. Each part has its `block_tiles` and `row_blocks`. Returns how many there are.
inline unsigned deal_blocks(Int8Matmul &matmul) {
    int blocks = 0;
    for (Int8Part *part = matmul.parts; part < matmul.parts + matmul.part_count; part++) {
        part->first_block = blocks;
        part->tile_blocks = CEIL_DIV(int8_tiles(&part->panels), part->block_tiles);
        blocks += part->row_blocks * part->tile_blocks * (part->is_routed ? matmul.routes.used_max : 1);
    }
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
            if (i < matmul.part_count && blockIdx.x >= matmul.parts[i].first_block) part = i;
        return matmul.parts[part];
    }

    // Unless the work follows from the arguments alone, this waits for the earlier kernels.
    __device__ __forceinline__ explicit Work(const Int8Matmul &matmul) : part(find_part(matmul)) {
        unsigned block = blockIdx.x - part.first_block;
        row_block = block % part.row_blocks, block /= part.row_blocks;
        first_tile = block % part.tile_blocks * part.block_tiles, block /= part.tile_blocks;
        row_count = matmul.row_count;
        if (part.is_routed || matmul.exchange) wait_for_earlier_kernels();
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

__device__ __forceinline__ void write_output(const Int8Part &part, int row, int output, float sum) {
    if (output >= part.panels.outputs) return;
    float *to = part.output + (size_t)row * part.panels.outputs + output;
    if (part.bias) sum += __ldg(part.bias + output);
    *to = part.adds ? sum + __ldcg(to) : sum;
}
