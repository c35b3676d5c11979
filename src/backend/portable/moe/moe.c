// With few rows on a matrix unit, or with one, each chosen expert multiplies all rows, which costs no more than one.
// Otherwise the rows are copied to slots that are grouped by expert.
#include "backend/portable/moe/moe.h"

#include "backend/operations.h"
#include "backend/portable/kernels/moe/arguments.h"
#include "backend/portable/matmul/plan.h"

#include <stdio.h>

_Static_assert(EXPERTS_MAX == MOE_EXPERTS_MAX && CHOSEN_EXPERTS_MAX < MOE_CHOICES, "as the kernels have them");

enum { MOVE_GROUPS = 32 }; // half a megabyte in flight, which fills any link

// Activations of the shared expert by row, or of the routed ones by slot.
typedef struct {
    GpuMemory inputs, hidden; // operands
    GpuMemory factors;        // f32 results of an up whose format is not the gate's
    GpuMemory results;        // f32
} Activations;

typedef struct {
    GpuMemory scores, choices, members, starts, tickets, moves;
    Activations shared, routed;
    size_t size;
} Scratch;

typedef struct {
    GpuCommands *commands;
    const PortableMoe *moe;
    const MoeStep *step;
    Scratch scratch;
    MoeArguments arguments; // what all kernels have in common
} Job;

bool portable_moe_lay_out(PortableMoe *moe, Error *error) {
    moe->gate.address = 0;
    moe->up.address = portable_matrix_bytes(&moe->gate);
    moe->down.address = moe->up.address + portable_matrix_bytes(&moe->up);
    size_t size = ROUND_UP(moe->down.address + portable_matrix_bytes(&moe->down), GPU_ALIGNMENT);
    if (size > UINT32_MAX)
        return FAIL(error, STATUS_UNSUPPORTED, "an expert of %zu MiB is above this device's limit of 4 GiB",
                    size >> 20);
    moe->expert_bytes = (uint32_t)size;
    return true;
}

static GpuMemory take(Scratch *scratch, GpuMemory memory, size_t size) {
    size_t offset = scratch->size;
    scratch->size += ROUND_UP(size, GPU_ALIGNMENT);
    return gpu_memory_slice(memory, offset, size);
}

static Activations take_activations(Scratch *scratch, GpuMemory memory, const PortableMatrix *gate,
                                    const PortableMatrix *up, uint32_t rows, size_t least_hidden_bytes) {
    Activations parts;
    parts.hidden = take(scratch, memory, MAX(portable_operand_bytes(rows, gate->outputs), least_hidden_bytes));
    parts.factors = take(scratch, memory, gate->format == up->format ? 0 : sizeof(float) * rows * up->outputs);
    // The inputs are spent before the results come.
    size_t size = MAX(sizeof(float) * rows * gate->columns, portable_operand_bytes(rows, gate->columns));
    parts.inputs = parts.results = take(scratch, memory, size);
    return parts;
}

// Each expert in use may waste all but one slot of a panel, and all but one row of a ticket.
static uint32_t most_units(const PortableMoe *moe, uint32_t rows, uint32_t unit) {
    uint32_t choices = rows * moe->chosen, experts = MIN(choices, moe->count);
    return experts + (choices - experts) / unit;
}

static Scratch scratch_of(const PortableMoe *moe, uint32_t rows, GpuMemory memory) {
    Scratch scratch = {0};
    // The hidden values come first, since they are spent before the normed results take their place.
    scratch.routed =
        take_activations(&scratch, memory, &moe->gate, &moe->up, most_units(moe, rows, OPERAND_ROWS) * OPERAND_ROWS,
                         portable_operand_bytes(rows, moe->gate.columns));
    scratch.scores = take(&scratch, memory, sizeof(float) * rows * (moe->count + 1));
    scratch.choices = take(&scratch, memory, sizeof(uint32_t[4]) * rows * MOE_CHOICES);
    scratch.members = take(&scratch, memory, sizeof(uint32_t) * (MOE_EXPERTS_MAX + 1));
    scratch.starts = take(&scratch, memory, sizeof(uint32_t) * moe->count);
    scratch.tickets = take(&scratch, memory, sizeof(uint32_t[4]) * most_units(moe, rows, 1));
    scratch.moves = take(&scratch, memory, sizeof(Address[2]) * (MOE_EXPERTS_MAX + 1));
    PortableMatrix none = {.columns = moe->gate.columns};
    scratch.shared = take_activations(&scratch, memory, moe->shared.gate ? moe->shared.gate : &none,
                                      moe->shared.up ? moe->shared.up : &none, rows, 0);
    return scratch;
}

size_t portable_moe_scratch_bytes(const PortableMoe *moe, uint32_t rows) {
    return scratch_of(moe, rows, (GpuMemory){0}).size;
}

// A power of two near an expert's share of the rows, or 0 if they are not to be grouped.
static uint32_t ticket_rows_of(const PortableMoe *moe, const MoeStep *step) {
    bool has_tiles = step->method != MATMUL_FMA;
    if (step->rows <= (has_tiles ? OPERAND_ROWS : 1)) return 0;
    uint32_t share = step->rows * moe->chosen / moe->count;
    if (!has_tiles) return share >= 24 ? 64 : share >= 2 ? 4 : 1;
    return share >= 40 ? 64 : share >= 12 ? 32 : share >= 4 ? 16 : 8;
}

static void launch_part(const Job *job, const Kernel *kernel, uint32_t x, uint32_t y, const MoeArguments *arguments,
                        double work) {
    launch(job->commands, kernel, &(Dispatch){{x, y}, arguments, sizeof *arguments, work});
}

static void launch_router(const Job *job) {
    MoeArguments arguments = job->arguments;
    arguments.from = job->step->input;
    arguments.first = job->moe->router;
    arguments.has_shared &= !job->moe->lacks_shared_gate;
    arguments.second = job->moe->router_norm_weight;
    Kernel kernel = {"moe_router", 256, {8, 8, 1}};
    if (arguments.rows <= 128 || job->commands->device->is_software) kernel = (Kernel){"moe_router", 128, {4, 2, 2}};
    if (arguments.rows <= 4) kernel = (Kernel){"moe_router", MOE_TEAM, {1, 1, 8}};
    uint32_t outputs = arguments.count + arguments.has_shared,
             group_outputs = kernel.threads / MOE_TEAM * kernel.constants[1];
    uint32_t most = (uint32_t)MIN(DISPATCH_WORK_MAX / 2 / outputs / arguments.width, arguments.rows);
    for (uint32_t left = arguments.rows; left; left -= arguments.rows) {
        arguments.rows = MIN(left, most);
        launch_part(job, &kernel, CEIL_DIV(outputs, group_outputs), CEIL_DIV(arguments.rows, kernel.constants[0]),
                    &arguments, (double)outputs * arguments.width * MAX(2 * arguments.rows, 64));
        arguments.from += sizeof(float) * arguments.rows * arguments.width;
        arguments.scores += sizeof(float) * arguments.rows * (arguments.count + 1);
    }
}

static void launch_choice(const Job *job) {
    MoeArguments arguments = job->arguments;
    arguments.from = job->step->input;
    arguments.first = job->moe->expert_scales;
    arguments.second = job->moe->router_norm_weight;
    arguments.to = job->moe->choice_bias;
    launch_part(job, &(Kernel){"moe_choose", 256, {arguments.count, arguments.to != 0, job->moe->lacks_shared_gate}},
                arguments.rows, 1, &arguments,
                arguments.rows * (64.0 * arguments.width + 4.0 * arguments.count * arguments.count));
}

static void launch_grouping(const Job *job) {
    MoeArguments arguments = job->arguments;
    launch_part(job, &(Kernel){.name = "moe_tickets", .threads = 256}, 1, 1, &arguments, 0);
    launch_barrier(job->commands);
    arguments.from = job->scratch.shared.inputs.address;
    arguments.to = job->scratch.routed.inputs.address;
    launch_part(job, &(Kernel){.name = "moe_scatter", .threads = 256}, arguments.rows, 1, &arguments,
                32.0 * arguments.rows * arguments.chosen * arguments.width);
}

static void launch_placement(const Job *job) {
    const ExpertResidence *residence = job->step->residence;
    PlaceArguments arguments = {.home = job->moe->home,
                                .slots = residence->slots,
                                .staging = residence->staging,
                                .slot_of = residence->slot_of,
                                .host_slot_of = residence->host_slot_of,
                                .ages = residence->ages,
                                .places = residence->places,
                                .members = job->arguments.members,
                                .moves = job->scratch.moves.address,
                                .traffic = residence->traffic,
                                .count = job->moe->count,
                                .expert_bytes = job->moe->expert_bytes,
                                .staging_count = residence->staging_count,
                                .is_prefetched = residence->is_prefetched};
    // Compiling can fail, and must not once slots have been given away.
    Kernel move = {"moe_move", 256, {MOVE_GROUPS}};
    PortableDevice *device = portable_device_of(job->commands);
    if (job->commands->error.status == STATUS_OK) device->table->pipeline(device, &move, &job->commands->error);
    launch(job->commands, &(Kernel){.name = "moe_place", .threads = 256},
           &(Dispatch){{1}, &arguments, sizeof arguments, 0});
    if (residence->is_prefetched) return;
    launch_barrier(job->commands);
    double work = 32.0 * MIN(job->step->rows * job->moe->chosen, job->moe->count) * job->moe->expert_bytes;
    launch(job->commands, &move,
           &(Dispatch){{MOVE_GROUPS}, &arguments, sizeof arguments, MIN(work, DISPATCH_WORK_MAX)});
}

// The plan is as for one matrix of all that a row chooses.
static MatmulPlan plan_experts(const Job *job, const PortableMatrix *matrix, MatmulArguments *arguments) {
    MatmulMethod method = job->step->method;
    arguments->outputs = matrix->outputs * job->moe->chosen;
    matmul_cut(arguments, matmul_slices(method, arguments));
    MatmulPlan plan = matmul_plan(portable_device_of(job->commands), method, matrix->format, arguments);
    arguments->outputs = matrix->outputs;
    if (method == MATMUL_DIRECT && job->arguments.ticket_rows) // there are tickets enough to fill the device
        plan = matmul_plan_direct(matrix->format, arguments, (DirectShape){false, 2, arguments->rows / 8, 4});
    return plan;
}

// `arguments` has the kind, the input and what the epilogue needs.
static void launch_experts(const Job *job, const PortableMatrix *matrix, MatmulArguments arguments) {
    const MoeStep *step = job->step;
    arguments.matrix = matrix->address;
    arguments.second = arguments.kind == MATMUL_PAIRED ? job->moe->up.address : matrix->address;
    arguments.codebooks = step->codebooks;
    arguments.activation = job->moe->activation;
    arguments.rows = job->arguments.ticket_rows ? job->arguments.ticket_rows : step->rows;
    arguments.records = portable_records(matrix->columns);
    Address places = step->residence ? step->residence->places : step->places;
    arguments.places = places ? places : job->moe->home;
    arguments.expert_bytes = places ? 0 : job->moe->expert_bytes;
    MatmulPlan plan = plan_experts(job, matrix, &arguments);
    char name[64];
    snprintf(name, sizeof name, "grouped_%s", plan.kernel.name);
    plan.kernel.name = name;
    arguments.group_rows = plan.group_rows;
    double weights = (double)matrix->outputs * matrix->columns * (arguments.kind == MATMUL_PAIRED ? 2 : 1);
    double work = weights * MAX(step->method == MATMUL_FMA ? arguments.rows : arguments.rows / 4, 16);
    uint32_t most = (uint32_t)MAX(MIN(DISPATCH_WORK_MAX / work, KERNEL_GROUPS_MAX), 1);
    for (uint32_t first = 0; first < job->arguments.ticket_count; first += most) {
        uint32_t count = MIN(job->arguments.ticket_count - first, most);
        arguments.tickets = job->arguments.tickets + first * sizeof(uint32_t[4]);
        launch(job->commands, &plan.kernel,
               &(Dispatch){{CEIL_DIV(arguments.rows, plan.group_rows),
                            CEIL_DIV(matrix->outputs, plan.group_panels * PANEL_OUTPUTS), count},
                           &arguments,
                           sizeof arguments,
                           work * count});
    }
}

static MatmulInput shared_input(const Job *job, GpuMemory operand) {
    return (MatmulInput){job->step->method, job->step->codebooks, operand.address, job->step->rows, 0};
}

static void launch_gates_and_ups(const Job *job) {
    const PortableMoe *moe = job->moe;
    const Activations *routed = &job->scratch.routed, *shared = &job->scratch.shared;
    bool is_gathered = job->arguments.ticket_rows;
    MatmulArguments arguments = {
        .kind = MATMUL_PAIRED, .operand = (is_gathered ? routed : shared)->inputs.address, .is_gathered = is_gathered};
    if (!moe->up.outputs) {
        arguments.kind = MATMUL_FACTORS;
    } else if (moe->gate.format != moe->up.format) {
        arguments.kind = MATMUL_PLAIN;
        arguments.results = routed->factors.address;
        launch_experts(job, &moe->up, arguments);
        launch_barrier(job->commands);
        arguments.kind = MATMUL_FACTORS;
        arguments.other = routed->factors.address;
        arguments.other_stride = moe->up.outputs;
    }
    arguments.results = routed->hidden.address;
    launch_experts(job, &moe->gate, arguments);
    if (!moe->shared.gate) return;
    MatmulInput input = shared_input(job, shared->inputs);
    launch_matmul_gated(job->commands, &input,
                        &(GatedMatmul){moe->shared.gate, moe->shared.up, moe->activation,
                                       moe->shared.up ? shared->factors.address : 0, moe->shared.gate->outputs,
                                       shared->hidden.address});
}

static void launch_downs(const Job *job) {
    const Activations *routed = &job->scratch.routed, *shared = &job->scratch.shared;
    launch_experts(job, &job->moe->down,
                   (MatmulArguments){.kind = MATMUL_PLAIN,
                                     .operand = routed->hidden.address,
                                     .results = routed->results.address,
                                     .is_gathered = true});
    MatmulInput input = shared_input(job, shared->hidden);
    if (job->moe->shared.down) launch_matmul(job->commands, &input, job->moe->shared.down, 0, shared->results.address);
}

static void launch_sum(const Job *job) {
    MoeArguments arguments = job->arguments;
    arguments.from = job->scratch.routed.results.address;
    arguments.first = job->scratch.shared.results.address;
    arguments.to = job->step->results;
    arguments.second = job->step->next_norm_weight;
    arguments.epsilon = job->step->next_epsilon;
    arguments.operand = job->step->scratch.address;
    launch_part(job, &(Kernel){"moe_sum", norm_threads(arguments.width), {arguments.width, arguments.chosen}},
                arguments.rows, 1, &arguments, 64.0 * arguments.rows * (arguments.chosen + 3) * arguments.width);
}

// The columns that pad an operand must be finite, and no matmul writes them.
static void clear_padding(GpuCommands *commands, const PortableMatrix *down, GpuMemory hidden) {
    if (down && down->columns % RECORD_COLUMNS) commands->device->table->fill(commands, hidden, 0);
}

static Job job_of(GpuCommands *commands, const PortableMoe *moe, const MoeStep *step) {
    Scratch scratch = scratch_of(moe, step->rows, step->scratch);
    uint32_t ticket_rows = ticket_rows_of(moe, step);
    return (Job){commands,
                 moe,
                 step,
                 scratch,
                 {.scores = scratch.scores.address,
                  .choices = scratch.choices.address,
                  .members = scratch.members.address,
                  .starts = scratch.starts.address,
                  .tickets = scratch.tickets.address,
                  .rows = step->rows,
                  .width = moe->gate.columns,
                  .count = moe->count,
                  .chosen = moe->chosen,
                  .ticket_count = ticket_rows ? most_units(moe, step->rows, ticket_rows)
                                              : MIN(step->rows * moe->chosen, moe->count),
                  .ticket_rows = ticket_rows,
                  .renormalizes = moe->renormalizes,
                  .has_shared = moe->shared.gate != NULL,
                  .adds = step->input == step->results,
                  .epsilon = moe->router_epsilon}};
}

void launch_moe_routing(GpuCommands *commands, const PortableMoe *moe, const MoeStep *step) {
    Job job = job_of(commands, moe, step);
    clear_padding(commands, &moe->down, job.scratch.routed.hidden);
    clear_padding(commands, moe->shared.down, job.scratch.shared.hidden);
    launch_router(&job);
    launch_norm(commands, step->input, moe->gate.columns, moe->norm_weight, moe->epsilon, 0, step->rows,
                job.scratch.shared.inputs.address);
    launch_barrier(commands);
    launch_choice(&job);
    if (job.arguments.ticket_rows || step->residence) launch_barrier(commands);
    if (job.arguments.ticket_rows) launch_grouping(&job);
    if (step->residence) launch_placement(&job);
}

void launch_moe_experts(GpuCommands *commands, const PortableMoe *moe, const MoeStep *step) {
    Job job = job_of(commands, moe, step);
    launch_gates_and_ups(&job);
    launch_barrier(commands);
    launch_downs(&job);
    launch_barrier(commands);
    launch_sum(&job);
}

void launch_moe(GpuCommands *commands, const PortableMoe *moe, const MoeStep *step) {
    launch_moe_routing(commands, moe, step);
    launch_barrier(commands);
    launch_moe_experts(commands, moe, step);
}

GpuMemory portable_moe_members(const PortableMoe *moe, const MoeStep *step) {
    return gpu_memory_slice(scratch_of(moe, step->rows, step->scratch).members, 0, sizeof(int) * moe->count);
}
