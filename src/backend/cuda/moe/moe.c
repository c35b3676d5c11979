#include "backend/cuda/moe/moe.h"

#include "backend/cuda/driver.h"
#include "backend/cuda/int8/weights.h"

enum { SCRATCH_ALIGNMENT = 256 };

// The program's checker knows only the experts' count and width.
bool moe_check(const Moe *moe, const Rows *residual, Error *error) {
    const Matrix *parts = moe->experts->parts;
    const Matrix *gate = parts + EXPERT_GATE, *up = parts + EXPERT_UP, *down = parts + EXPERT_DOWN;
    if (moe->activation == ACTIVATION_RELU_SQUARED) up = gate;
    if (up->columns != gate->columns || up->outputs != gate->outputs || down->outputs != gate->columns ||
        down->columns != gate->outputs)
        return FAIL(error, STATUS_INVALID, "an expert's matrices do not fit each other and a hidden size of %d",
                    residual->width);
    return true;
}

static struct MoeNorm norm_of(Norm norm) {
    return (struct MoeNorm){norm.weight ? norm.weight->values : NULL, norm.epsilon};
}

static MoeJob describe(const Moe *moe, int row_count) {
    const Experts *experts = moe->experts;
    int width = experts->parts[EXPERT_GATE].columns;
    MoeJob job = {.expert_bytes = experts->expert_bytes,
                  .shifts = experts->streamed ? cuda_pointer(experts->streamed->shifts) : NULL,
                  .count = experts->count,
                  .chosen = moe->chosen,
                  .slots = moe->chosen + (moe->shared.gate != NULL),
                  .width = width,
                  .row_count = row_count,
                  .router = experts->router,
                  .router_stride = experts->router_stride,
                  .score_slices = CEIL_DIV(width, SLICE_COLUMNS),
                  .has_shared_gate = experts->has_shared_gate,
                  .renormalizes = moe->renormalizes,
                  .norm = norm_of(moe->norm),
                  .router_norm = norm_of(moe->router_norm),
                  .expert_scales = moe->expert_scales ? moe->expert_scales->values : NULL,
                  .choice_bias = moe->choice_bias ? moe->choice_bias->values : NULL,
                  .activation = moe->activation};
    const Matrix *shared[EXPERT_PARTS] = {moe->shared.gate, moe->shared.up, moe->shared.down};
    for (int part = 0; part < EXPERT_PARTS; part++) {
        job.parts[0][part] = experts->parts[part];
        if (shared[part]) job.parts[1][part] = *shared[part];
    }
    return job;
}

static void *take(uint8_t *scratch, size_t *used, size_t size) {
    void *part = scratch ? scratch + *used : NULL;
    *used += ROUND_UP(size, SCRATCH_ALIGNMENT);
    return part;
}

// Returns the bytes used. With no `scratch`, it only measures.
static size_t lay_out_scratch(MoeJob *job, uint8_t *scratch) {
    size_t rows = (size_t)job->row_count, width = (size_t)job->width, slots = (size_t)job->slots, used = 0;
    MoeScratch *parts = &job->scratch;
    parts->counters = take(scratch, &used, MOE_COUNTERS * sizeof(int));
    parts->inputs = take(scratch, &used, rows * width * sizeof(uint16_t));
    parts->squares = take(scratch, &used, rows * (size_t)job->score_slices * sizeof(float));
    parts->scores = take(scratch, &used, rows * (size_t)(job->score_slices * job->router_stride) * sizeof(float));
    parts->weights = take(scratch, &used, rows * slots * sizeof(float));
    parts->members = take(scratch, &used, rows * (size_t)job->count * sizeof(int));
    if (job->parts[0][EXPERT_GATE].packing == PACKING_PANELS) return used;
    parts->gated = take(scratch, &used, rows * (size_t)gated_columns(job, job->slots) * sizeof(uint16_t));
    parts->results = take(scratch, &used, rows * slots * width * sizeof(uint16_t));
    return used;
}

size_t moe_scratch_bytes(const Moe *moe, int max_rows) {
    MoeJob job = describe(moe, max_rows);
    return lay_out_scratch(&job, NULL);
}

MoeJob moe_job(const Moe *moe, const Rows *residual, int row_count, void *scratch) {
    MoeJob job = describe(moe, row_count);
    lay_out_scratch(&job, scratch);
    job.input = residual->data;
    job.output = moe->output ? moe->output->data : residual->data;
    return job;
}

// The stream's own failures are kept in the encoder's commands, which then ignore the status returned here.
cudaError_t moe_fetch(const Launch *launch, const StreamUse *use, const MoeJob *job, const MoeStreaming *streaming) {
    const StreamedLayer *layer = use->layer;
    StreamStaging staging = expert_stream_staging(streaming->stream, use, job->row_count);
    ExpertPlacing placing = {.count = layer->count,
                             .expert_bytes = layer->expert_bytes,
                             .home = cuda_pointer(layer->home),
                             .slots = cuda_pointer(layer->slots),
                             .slot_of = cuda_pointer(layer->slot_of),
                             .host_slot_of = cuda_pointer(layer->host_slot_of),
                             .ages = cuda_pointer(layer->ages),
                             .shifts = cuda_pointer(layer->shifts),
                             .members = job->scratch.counters,
                             .staging = cuda_pointer(staging.memory),
                             .staging_count = staging.count,
                             .is_prefetched = staging.is_prefetched,
                             .moves = streaming->moves};
    cudaError_t status = place_experts(launch, &placing);
    bool waits = status == cudaSuccess && staging.is_prefetched;
    return waits && !expert_stream_await(streaming->stream, streaming->encoder, use) ? cudaErrorUnknown : status;
}

void moe_release(const StreamUse *use, const MoeJob *job, const MoeStreaming *streaming) {
    if (expert_stream_staging(streaming->stream, use, job->row_count).is_prefetched)
        (void)expert_stream_release(streaming->stream, streaming->encoder, use);
}

cudaError_t moe_launch(const Launch *launch, const MoeCall *call, const MoeJob *job, const MoeStreaming *streaming) {
    bool streams = call->moe->experts->streamed != NULL, is_gemv = moe_gemv_fits(launch, job);
    cudaError_t status = moe_route(launch, job);
    if (status == cudaSuccess && (streams || !is_gemv)) status = choose_experts(launch, job);
    if (status == cudaSuccess && streams) status = moe_fetch(launch, &call->use, job, streaming);
    if (status == cudaSuccess) status = is_gemv ? moe_gemv(launch, job) : moe_grouped(launch, job);
    if (status == cudaSuccess && streams) moe_release(&call->use, job, streaming);
    return status;
}
