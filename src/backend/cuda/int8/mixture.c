#include "backend/cuda/int8/mixture.h"

#include "backend/cuda/driver.h"
#include "backend/cuda/int8/dense.h"

// The arguments of a block's kernels.
typedef struct {
    Int8Rows input, hidden[2]; // of the routed experts, and of the shared one
    int hidden_count;
    Int8Matmul ups, downs; // the former has the gates too
    Seats seats;
    uint8_t *room; // in the scratch
} Mixture;

static void *take(Mixture *mixture, size_t size) {
    void *start = mixture->room;
    mixture->room = (uint8_t *)((uintptr_t)start + ROUND_UP(size, GPU_ALIGNMENT));
    return start;
}

static float *add_part(Mixture *mixture, Int8Matmul *matmul, Int8Rows *input, const Panels *panels, int rows,
                       bool is_routed) {
    Int8Part *part = &matmul->parts[matmul->part_count++];
    *part = (Int8Part){.panels = *panels, .is_routed = is_routed, .reads_seats = input != &mixture->input};
    if (part->reads_seats) part->source = (int)(input - mixture->hidden);
    part->operand = int8_operand_for(input, panels, &mixture->room);
    return part->output = take(mixture, (size_t)rows * (size_t)panels->outputs * sizeof(float));
}

// Returns where its results will be. `parts` lacks an up that is absent.
static float *add_expert(Mixture *mixture, const Moe *moe, const Int8Matrix *const *parts, int rows, bool is_routed) {
    Int8Rows *hidden = &mixture->hidden[mixture->hidden_count++];
    int width = parts[EXPERT_GATE]->panels.outputs;
    *hidden = (Int8Rows){
        .width = width, .row_count = rows, .activates = true, .activation = moe->activation, .factor_stride = width};
    hidden->values = add_part(mixture, &mixture->ups, &mixture->input, &parts[EXPERT_GATE]->panels, rows, is_routed);
    if (parts[EXPERT_UP])
        hidden->factors = add_part(mixture, &mixture->ups, &mixture->input, &parts[EXPERT_UP]->panels, rows, is_routed);
    return add_part(mixture, &mixture->downs, hidden, &parts[EXPERT_DOWN]->panels, rows, is_routed);
}

static const Int8Matrix *routed_part(const Int8Experts *experts, int part) {
    return experts->parts[part].panels.outputs ? &experts->parts[part] : NULL;
}

// With no `scratch`, it only measures.
static void lay_out(Mixture *mixture, const Moe *moe, int rows, uint8_t *scratch) {
    const Int8Experts *experts = int8_experts(moe->experts);
    *mixture = (Mixture){.input = {.width = moe->experts->width,
                                   .row_count = rows,
                                   .norm = moe->norm.weight ? moe->norm.weight->values : NULL},
                         .ups.row_count = rows,
                         .downs.row_count = rows};
    mixture->room = scratch;
    mixture->seats.used = take(mixture, EXPERTS_MAX * sizeof(int));
    mixture->seats.host_places = take(mixture, (size_t)MAIL_ROWS_MAX * CHOSEN_EXPERTS_MAX * sizeof(int));
    const Int8Matrix *routed[] = {routed_part(experts, EXPERT_GATE), routed_part(experts, EXPERT_UP),
                                  routed_part(experts, EXPERT_DOWN)};
    const Int8Matrix *shared[] = {int8_matrix(moe->shared.gate), int8_matrix(moe->shared.up),
                                  int8_matrix(moe->shared.down)};
    mixture->seats.results = add_expert(mixture, moe, routed, rows * moe->chosen, true);
    if (moe->shared.gate) mixture->seats.shared = add_expert(mixture, moe, shared, rows, false);
}

// On the mail server's thread.
static size_t compute_misses(const MailTask *task, int row_count, int share) {
    (void)row_count, (void)share;
    const Int8Call *call = (const Int8Call *)task;
    const Int8 *int8 = call->int8;
    const Moe *moe = &call->op->moe;
    const Int8Experts *experts = int8_experts(moe->experts);
    const Misses *misses = int8->misses;
    const Int8Matrix *parts = experts->parts, *up = routed_part(experts, EXPERT_UP);
    int width = moe->experts->width, inner = parts[EXPERT_GATE].panels.outputs, count = misses->count;
    HelperMatmul ups[EXPERTS_MAX], downs[EXPERTS_MAX];
    for (ptrdiff_t i = 0, seat = 0; i < count; seat += misses->experts[i++].seat_count) {
        const uint8_t *home = (const uint8_t *)moe->experts->streamed->home.host +
                              (size_t)misses->experts[i].expert * moe->experts->expert_bytes;
        ups[i] = (HelperMatmul){.matrix = {&parts[EXPERT_GATE].shape, home + experts->offsets[EXPERT_GATE]},
                                .up = {up ? &up->shape : NULL, home + experts->offsets[EXPERT_UP]},
                                .activates = true,
                                .activation = moe->activation,
                                .outputs = inner,
                                .row_count = misses->experts[i].seat_count,
                                .input = int8->inputs,
                                .input_rows = misses->rows + seat,
                                .input_stride = width,
                                .output = int8->hidden + seat * inner,
                                .output_stride = inner};
        downs[i] = (HelperMatmul){.matrix = {&parts[EXPERT_DOWN].shape, home + experts->offsets[EXPERT_DOWN]},
                                  .outputs = width,
                                  .row_count = ups[i].row_count,
                                  .input = ups[i].output,
                                  .input_stride = inner,
                                  .output = int8->results + seat * width,
                                  .output_stride = width};
    }
    if (!count) return 0;
    cpu_helper_multiply(int8->helper, ups, count);
    cpu_helper_multiply(int8->helper, downs, count);
    return (size_t)count * moe->experts->expert_bytes;
}

void int8_plan_mixture(Int8Call *call) {
    const Moe *moe = &call->op->moe;
    if (!int8_experts(moe->experts)) return;
    Int8Needs *needs = &call->int8->needs;
    Mixture mixture;
    lay_out(&mixture, moe, call->int8->backend->workload.max_rows, NULL);
    needs->mixture = MAX(needs->mixture, (uintptr_t)mixture.room);
    if (!moe->experts->streamed || !int8_cpu_helps(call->int8, 1)) return;
    call->task = (MailTask){MAIL_EXPERTS, compute_misses};
    int seats = MAIL_ROWS_MAX * moe->chosen, width = moe->experts->width, inner = mixture.hidden->width;
    needs->inputs = MAX(needs->inputs, (size_t)MAIL_ROWS_MAX * (size_t)width * sizeof(float));
    needs->hidden = MAX(needs->hidden, (size_t)seats * (size_t)inner * sizeof(float));
    needs->results = MAX(needs->results, (size_t)seats * (size_t)width * sizeof(float));
    size_t operands = cpu_helper_operand_bytes(MIN(seats, moe->experts->count), seats, MAX(width, inner));
    needs->host_operands = MAX(needs->host_operands, operands);
}

static void bind(Mixture *mixture, const Int8Call *call, const MoeJob *job, const MoeStreaming *streaming) {
    const Int8 *int8 = call->int8;
    const StreamedLayer *layer = call->op->moe.experts->streamed;
    Seats *seats = &mixture->seats;
    mixture->input.values = job->input;
    mixture->ups.routes = mixture->downs.routes = (Routes){.used = seats->used,
                                                           .used_count = job->scratch.counters + EXPERTS_MAX,
                                                           .used_max = MIN(job->count, job->row_count * job->chosen),
                                                           .counts = job->scratch.counters,
                                                           .seats = job->scratch.members,
                                                           .chosen = job->chosen,
                                                           .expert_bytes = job->expert_bytes,
                                                           .shifts = job->shifts};
    mixture->downs.routes.are_settled = job->row_count == 1;
    if (call->shared) seats->shared = call->shared->data;
    if (!layer || !int8_cpu_helps(int8, job->row_count)) {
        seats->host_places = NULL;
        return;
    }
    mixture->input.copy = int8->inputs;
    seats->exchange = cuda_pointer(int8->backend->mail.exchange);
    seats->mailbox = cuda_pointer(int8->backend->mail.mailbox);
    seats->task = &call->task;
    seats->misses = int8->misses;
    seats->host_results = int8->results;
    seats->slot_of = cuda_pointer(layer->slot_of);
    seats->ages = cuda_pointer(layer->ages);
    seats->traffic = &streaming->moves->traffic;
}

static cudaError_t mix_floats(const Int8Call *call, const MoeCall *moe, const MoeJob *job,
                              const MoeStreaming *streaming) {
    cudaError_t status = moe_launch(call->int8->launch, moe, job, streaming);
    return status == cudaSuccess ? int8_add_results(call->int8->launch, job, &(Seats){.shared = call->shared->data})
                                 : status;
}

static cudaError_t multiply_downs(const Launch *launch, const Mixture *mixture, int expert_count) {
    if (mixture->downs.row_count == 1)
        return int8_gemv_row(launch, &mixture->downs, mixture->hidden, mixture->hidden_count, NULL);
    cudaError_t status = int8_round(launch, mixture->hidden, mixture->hidden_count);
    return status == cudaSuccess ? int8_multiply(launch, &mixture->downs, expert_count) : status;
}

cudaError_t int8_mix(const Int8Call *call, const MoeCall *moe, const MoeJob *job, const MoeStreaming *streaming) {
    if (!int8_experts(moe->moe->experts)) return mix_floats(call, moe, job, streaming);
    const Launch *launch = call->int8->launch;
    bool streams = moe->moe->experts->streamed != NULL;
    Mixture mixture;
    lay_out(&mixture, moe->moe, job->row_count, call->int8->mixture);
    bind(&mixture, call, job, streaming);
    cudaError_t status = moe_route(launch, job);
    if (status == cudaSuccess) status = int8_choose(launch, job, &mixture.seats, &mixture.input);
    if (status == cudaSuccess && mixture.seats.exchange) status = int8_share_misses(launch, job, &mixture.seats);
    if (status == cudaSuccess && streams) status = moe_fetch(launch, &moe->use, job, streaming);
    if (status == cudaSuccess) status = int8_multiply(launch, &mixture.ups, job->count);
    if (status == cudaSuccess) status = multiply_downs(launch, &mixture, job->count);
    if (status == cudaSuccess && streams) moe_release(&moe->use, job, streaming);
    return status == cudaSuccess ? int8_add_results(launch, job, &mixture.seats) : status;
}
