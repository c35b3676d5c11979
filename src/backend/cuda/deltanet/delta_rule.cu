// The delta rule's sizes and its launcher.
extern "C" {
#include "base/error.h"
}

#include "backend/cuda/deltanet/chunk.cuh"
#include "backend/cuda/deltanet/delta_rule.h"

namespace {

DeltaJob heads_of(const Workload *workload) {
    return {workload->delta_key_heads, workload->delta_value_heads};
}

DeltaJob job_for(const Workload *workload, ScratchParts &parts) {
    DeltaJob job = heads_of(workload);
    job.history_readers = parts.take<unsigned>((size_t)workload->max_spans * job.key_heads);
    job.zeros = parts.take<float4>(HEAD_QUADS);
    size_t chunks = long_span_chunks(workload->max_rows, workload->max_spans);
    job.chunk_readers = parts.take<int>(chunks * job.key_heads);
    job.tiles = parts.take<KeyTile>(chunks * job.key_heads);
    job.chunk_weights = parts.take<ChunkWeights>(chunks * job.value_heads);
    return job;
}

} // namespace

size_t delta_rule_state_bytes(const Workload *workload) {
    return sizeof(float4) * workload->delta_layers * heads_of(workload).state_quads();
}

size_t delta_rule_journal_bytes(const Workload *workload) {
    return sizeof(float4) * workload->delta_layers * RING_POSITIONS * heads_of(workload).journal_row_quads();
}

size_t delta_rule_scratch_bytes(const Workload *workload) {
    ScratchParts parts = {};
    job_for(workload, parts);
    return parts.bytes;
}

cudaError_t delta_rule_launch(const Launch *launch, const DeviceStep *step, const Workload *workload,
                              const DeltaRule *rule, void *scratch) {
    ScratchParts parts = {scratch};
    DeltaJob job = job_for(workload, parts);
    job.ratio = job.value_heads / job.key_heads;
    job.key_head_stride = rule->tiled_heads ? 1 : job.ratio;
    job.member_stride = rule->tiled_heads ? job.key_heads : 1;
    job.state_offset = (size_t)rule->layer * job.state_quads();
    job.journal_offset = (size_t)rule->layer * RING_POSITIONS * job.journal_row_quads();
    job.convolution = (const float4 *)rule->convolution->values;
    job.norm_weight = rule->output_norm.weight ? (const float4 *)rule->output_norm.weight->values : nullptr;
    job.epsilon = rule->output_norm.epsilon;
    job.gates_by_sigmoid = rule->gates_by_sigmoid;
    job.decay_rate = rule->decay_rate->values;
    job.decay_bias = rule->decay_bias->values;
    job.qkv = (const float4 *)rule->qkv->data;
    job.z = (const float4 *)rule->z->data;
    job.a = (const float *)rule->a->data;
    job.b = (const float *)rule->b->data;
    job.output = *rule->output;

    cudaError_t status = cudaSuccess;
    if (step->shape.shortest_span <= short_span_rows(step->shape))
        status = delta_short_spans_launch(launch, *step, job);
    if (!status && step->shape.longest_span > short_span_rows(step->shape))
        status = delta_long_spans_launch(launch, *step, job);
    return status;
}
