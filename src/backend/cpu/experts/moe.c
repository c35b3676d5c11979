// A mixture of experts. Each choice of an expert by a row gets a seat, and an expert's seats lie together, so that it
// is read once for them all. A row's results are summed only at the end, so the experts may run in any order.
#include "backend/cpu/experts/moe.h"

#include "backend/cpu/experts/experts.h"
#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/multiply.h"

// An expert and its seats.
typedef struct {
    Expert expert;
    int first_seat, seat_count;
} ExpertGroup;

// Lies in the shared scratch.
typedef struct {
    Rows scores;             // [row]
    Route *routes, *guesses; // [row]
    int *seats;              // [row][chosen]; the shared expert's follow all those, in row order
    int *seat_rows;          // [seat]
    Rows hidden, results;    // [seat]
    ExpertGroup *groups;
    MatmulTask *tasks; // [group]
    Matrix *arrived;   // [group][EXPERT_MATRICES], if the experts stream
    size_t bytes;
} Scratch;

typedef struct {
    const CpuPass *pass;
    const Moe *moe;
    const Rows *residual;
    Scratch scratch;
    int group_count;
    bool is_down; // which half of the experts is running
} MoeWork;

static void *carve(const Cpu *cpu, Scratch *scratch, size_t size) {
    void *start = cpu->shared ? cpu->shared + scratch->bytes : NULL;
    scratch->bytes += ROUND_UP(size, 64);
    return start;
}

static Rows carve_rows(const Cpu *cpu, Scratch *scratch, size_t count, int width) {
    ptrdiff_t stride = row_stride(width);
    return (Rows){.width = width, .stride = stride, .values = carve(cpu, scratch, sizeof(float) * count * stride)};
}

static Scratch lay_out(const Cpu *cpu, const Moe *moe, int row_count) {
    const Experts *experts = moe->experts;
    const Matrix *shared = moe->shared.gate;
    size_t rows = (size_t)row_count, seats = rows * (size_t)(moe->chosen + (shared != NULL));
    size_t groups = (size_t)MIN(experts->count, row_count * moe->chosen) + 1;
    Scratch scratch = {0};
    scratch.scores = carve_rows(cpu, &scratch, rows, EXPERTS_MAX + 1);
    scratch.routes = carve(cpu, &scratch, rows * sizeof(Route));
    scratch.guesses = carve(cpu, &scratch, rows * sizeof(Route));
    scratch.seats = carve(cpu, &scratch, seats * sizeof(int));
    scratch.seat_rows = carve(cpu, &scratch, seats * sizeof(int));
    scratch.hidden = carve_rows(cpu, &scratch, seats, MAX(experts->each->gate->outputs, shared ? shared->outputs : 0));
    scratch.results = carve_rows(cpu, &scratch, seats, experts->each->down->outputs);
    scratch.groups = carve(cpu, &scratch, groups * sizeof(ExpertGroup));
    scratch.tasks = carve(cpu, &scratch, groups * sizeof(MatmulTask));
    scratch.arrived = carve(cpu, &scratch, experts->stored ? groups * EXPERT_MATRICES * sizeof(Matrix) : 0);
    return scratch;
}

static Expert shared_expert(const Moe *moe) {
    return (Expert){moe->shared.gate, moe->shared.up, moe->shared.down};
}

// The bytes that the operands take when `seats` rows are divided among `groups` experts. In the worst case each group
// ends in a bundle that holds only one row.
static size_t operands_bytes(const Cpu *cpu, Expert expert, int seats, int groups) {
    int bundle = cpu->kernels->bundle_rows;
    size_t up = cpu_operand_bytes(cpu, expert.gate, bundle), down = cpu_operand_bytes(cpu, expert.down, bundle);
    if (expert.up && !cpu_share_operand(expert.gate, expert.up)) up += cpu_operand_bytes(cpu, expert.up, bundle);
    return MAX(up, down) * (size_t)MIN(seats / bundle + groups, seats);
}

Needs cpu_moe_needs(const Cpu *cpu, const Moe *moe) {
    int rows = cpu->workload.max_rows;
    size_t operands = operands_bytes(cpu, *moe->experts->each, rows * moe->chosen, moe->experts->count);
    if (moe->shared.gate) operands += operands_bytes(cpu, shared_expert(moe), rows, 1);
    Needs needs = cpu_routing_needs(cpu, moe);
    needs.operands = MAX(needs.operands, operands);
    needs.shared = lay_out(cpu, moe, rows).bytes;
    return needs;
}

static void give_seats(const MoeWork *work, const int *chosen_by, int *first_seats) {
    const Scratch *scratch = &work->scratch;
    int rows = work->pass->step->row_count, chosen = work->moe->chosen, next_seats[EXPERTS_MAX];
    for (int expert = 0, seat = 0; expert < work->moe->experts->count; seat += chosen_by[expert++])
        first_seats[expert] = next_seats[expert] = seat;
    for (int row = 0; row < rows; row++) {
        for (int i = 0; i < chosen; i++) {
            int seat = scratch->seats[row * chosen + i] = next_seats[scratch->routes[row].experts[i]]++;
            scratch->seat_rows[seat] = row;
        }
        if (work->moe->shared.gate) scratch->seat_rows[rows * chosen + row] = row;
    }
}

static void make_seat_operands(const MoeWork *work, int thread, const PanelMatmul *matmul, int seat, int index) {
    const Cpu *cpu = work->pass->cpu;
    const float *values = work->is_down
                              ? row_at(&work->scratch.hidden, seat)
                              : apply_norm(cpu, work->moe->norm, row_at(work->residual, work->scratch.seat_rows[seat]),
                                           work->residual->width, private_scratch(cpu, thread));
    cpu->kernels->make_operand(matmul->matrix, values, index, (uint8_t *)matmul->operand);
    if (matmul->up && matmul->up_operand != matmul->operand)
        cpu->kernels->make_operand(matmul->up, values, index, (uint8_t *)matmul->up_operand);
}

// An item is a tile of one group's seats.
static void make_operands(void *context, int thread, int begin, int end) {
    const MoeWork *work = context;
    int tile_rows = work->pass->cpu->kernels->tile_rows;
    for (int i = 0; end > 0; i++) {
        const ExpertGroup *group = &work->scratch.groups[i];
        for (int index = MAX(begin, 0) * tile_rows; index < MIN(end * tile_rows, group->seat_count); index++)
            make_seat_operands(work, thread, &work->scratch.tasks[i].matmul, group->first_seat + index, index);
        begin -= CEIL_DIV(group->seat_count, tile_rows);
        end -= CEIL_DIV(group->seat_count, tile_rows);
    }
}

static void run_half(MoeWork *work, bool is_down) {
    const Cpu *cpu = work->pass->cpu;
    const Rows *output = is_down ? &work->scratch.results : &work->scratch.hidden;
    const uint8_t *operands = cpu->operands;
    int tiles = 0;
    for (int i = 0; i < work->group_count; i++) {
        const ExpertGroup *group = &work->scratch.groups[i];
        PanelMatmul matmul = {
            .matrix = is_down ? group->expert.down : group->expert.gate,
            .up = is_down ? NULL : group->expert.up,
            .operand = operands,
            .up_operand = operands,
            .activates = !is_down,
            .activation = work->moe->activation,
            .output = row_at(output, group->first_seat),
            .output_stride = output->stride,
        };
        operands += cpu_operand_bytes(cpu, matmul.matrix, group->seat_count);
        if (matmul.up && !cpu_share_operand(matmul.matrix, matmul.up)) {
            matmul.up_operand = operands;
            operands += cpu_operand_bytes(cpu, matmul.up, group->seat_count);
        }
        work->scratch.tasks[i] = (MatmulTask){.matmul = matmul, .row_count = group->seat_count};
        tiles += CEIL_DIV(group->seat_count, cpu->kernels->tile_rows);
    }
    work->is_down = is_down;
    pool_run(cpu->pool, tiles, make_operands, work);
    cpu_multiply(cpu, work->scratch.tasks, work->group_count);
}

static void add_group(MoeWork *work, Expert expert, int first_seat, int seat_count) {
    work->scratch.groups[work->group_count++] = (ExpertGroup){expert, first_seat, seat_count};
}

static void run_groups(MoeWork *work) {
    run_half(work, false);
    run_half(work, true);
    work->group_count = 0;
}

// The stream between layers changes slowly, so the next router is likely to choose much as it would from this one.
static void guess_next_layer(CpuPass *pass, MoeWork *work) {
    const Moe *next = work->moe->experts->next;
    int chosen_by[EXPERTS_MAX], ids[EXPERTS_MAX];
    cpu_route(pass, work->residual, next, &work->scratch.scores, work->scratch.guesses, chosen_by);
    int count = cpu_rank_experts(work->scratch.guesses, work->pass->step->row_count, next, ids);
    stream_guess(work->pass->cpu->stream, next->experts->stored, ids, count);
}

// For the group that is added next.
static Expert expert_in_slot(const MoeWork *work, uint8_t *slot) {
    const Experts *experts = work->moe->experts;
    const Matrix *shapes[EXPERT_MATRICES] = {experts->each->gate, experts->each->up, experts->each->down};
    Matrix *matrices = work->scratch.arrived + (size_t)work->group_count * EXPERT_MATRICES;
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        if (!shapes[i]) continue;
        matrices[i] = *shapes[i];
        matrices[i].panels = slot + experts->stored->shape.matrices[i].first_byte;
    }
    return (Expert){&matrices[0], shapes[1] ? &matrices[1] : NULL, &matrices[2]};
}

// Runs the experts that have arrived from the disk, while the others are still being read.
static bool run_streamed(CpuPass *pass, MoeWork *work, const int *chosen_by, const int *first_seats) {
    Stream *stream = work->pass->cpu->stream;
    stream_want(stream, work->moe->experts->stored, chosen_by, work->pass->step->row_count);
    if (work->moe->experts->next) guess_next_layer(pass, work);
    for (Arrivals arrivals; stream_take(stream, work->group_count == 0, &arrivals, work->pass->error);) {
        for (int i = 0; i < arrivals.count; i++)
            add_group(work, expert_in_slot(work, stream_slot(stream, arrivals.slots[i])), first_seats[arrivals.ids[i]],
                      chosen_by[arrivals.ids[i]]);
        if (work->group_count == 0) return true;
        run_groups(work);
    }
    return false;
}

static void sum_results(void *context, int thread, int begin, int end) {
    const MoeWork *work = context;
    const Moe *moe = work->moe;
    const Scratch *scratch = &work->scratch;
    const Kernels *kernels = work->pass->cpu->kernels;
    int width = work->residual->width, first_shared_seat = work->pass->step->row_count * moe->chosen;
    for (int row = begin; row < end; row++) {
        const Route *route = &scratch->routes[row];
        float *total = moe->output ? row_at(moe->output, row) : private_scratch(work->pass->cpu, thread);
        memset(total, 0, padded_bytes(width));
        for (int i = 0; i < moe->chosen; i++)
            kernels->add_scaled(total, row_at(&scratch->results, scratch->seats[row * moe->chosen + i]),
                                route->weights[i], width);
        if (moe->shared.gate)
            kernels->add_scaled(total, row_at(&scratch->results, first_shared_seat + row), route->shared_weight, width);
        if (!moe->output) kernels->add_scaled(row_at(work->residual, row), total, 1, width);
    }
}

void cpu_mix_experts(CpuPass *pass, const Rows *residual, const Moe *moe) {
    int rows = pass->step->row_count, chosen_by[EXPERTS_MAX], first_seats[EXPERTS_MAX] = {0};
    if (rows == 0) return;
    MoeWork work = {.pass = pass, .moe = moe, .residual = residual, .scratch = lay_out(pass->cpu, moe, rows)};
    cpu_route(pass, residual, moe, &work.scratch.scores, work.scratch.routes, chosen_by);
    give_seats(&work, chosen_by, first_seats);
    if (moe->shared.gate) add_group(&work, shared_expert(moe), rows * moe->chosen, rows);
    if (!moe->experts->stored) {
        for (int i = 0; i < moe->experts->count; i++)
            if (chosen_by[i]) add_group(&work, moe->experts->each[i], first_seats[i], chosen_by[i]);
        run_groups(&work);
    } else if (!run_streamed(pass, &work, chosen_by, first_seats)) {
        pass->failed = true;
        return;
    }
    pool_run(pass->cpu->pool, pass->step->row_count, sum_results, &work);
}
