// An op runs on the part that has its weights, or else where the op before it ran. Consecutive ops on one part form a
// stage, which the main part runs through a host call. A result that is read on another part travels by way of the
// host: it is exported right after the op that writes it, and imported right before the first op there that reads it.
#include "backend/split/partition.h"

#include "backend/program/liveness.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { PARTITION_VERSION = 1 }; // raise it whenever the same placement would compute something on another part

#define FNV_BASIS UINT64_C(0xcbf29ce484222325)
#define FNV_PRIME UINT64_C(0x100000001b3)

// What a part does in one step of its own.
typedef struct PartStage {
    SplitPart *part;
    int first_op; // in the part's program
    Program ops;  // which has its place once that program is whole
    struct PartStage *older;
} PartStage;

typedef struct {
    Split *split;
    ProgramKind kind;
    const Op *ops;
    int count;
    Liveness *liveness; // [count]
    int *parts;         // [count], where each op runs
    Buffer part_ops[PARTS_MAX];
    PartStage *newest_stage;
    uint64_t digest; // of which part computes what
    Error *error;
    bool ok;
} Partitioner;

// The functions of the host calls, which run during a step.

static bool run_stage(void *context, __attribute__((unused)) float *values, Error *error) {
    const PartStage *stage = context;
    SplitPart *part = stage->part;
    part->step.stage = part->backend->is_device ? NULL : &stage->ops; // a device has only one
    return backend_run(part->backend, &part->step, error);
}

static size_t step_bytes(const SplitRows *rows) {
    return (size_t)rows->split->row_count * (size_t)rows->width * sizeof(float);
}

static bool export_rows(void *context, float *values, __attribute__((unused)) Error *error) {
    const SplitRows *rows = context;
    memcpy(rows->host, values, step_bytes(rows));
    return true;
}

static bool import_rows(void *context, float *values, __attribute__((unused)) Error *error) {
    const SplitRows *rows = context;
    memcpy(values, rows->host, step_bytes(rows));
    return true;
}

static void *allocate(Partitioner *p, size_t size) {
    void *memory = p->ok ? arena_alloc(&p->split->arena, size) : NULL;
    if (!memory && p->ok) p->ok = FAIL_NO_MEMORY(p->error);
    return memory;
}

static void refuse(Partitioner *p, const char *reason) {
    if (p->ok) p->ok = FAIL(p->error, STATUS_INVALID, "the model cannot be divided there: %s", reason);
}

// Choosing each op's part.

// Stored caches are keyed by this digest, so its words must stay as they are.
static void digest(Partitioner *p, const char *text, int number) {
    for (; *text; text++) p->digest = (p->digest ^ (uint8_t)*text) * FNV_PRIME;
    p->digest = (p->digest ^ (uint64_t)number) * FNV_PRIME;
}

// -1 if it has none.
static int weights_part(const Op *op) {
    for (const Operand *operand = op_operands(op); operand->use; operand++)
        if (operand->use == OPERAND_WEIGHTS) return ((const SplitWeights *)operand_get(op, operand))->part;
    return -1;
}

// After a MoE block on a CPU other than the main part, its layer goes on where it was. A GPU has only whole layers,
// of which the first may be nothing but such a block.
static bool is_offloaded(const Partitioner *p, const Op *op, int part) {
    return op->kind == OP_MIX_EXPERTS && part != MAIN_PART && !p->split->parts[part].backend->is_device;
}

static void choose_parts(Partitioner *p) {
    int home = MAIN_PART, *keepers = p->split->keepers;
    for (int i = 0; i < p->count; i++) {
        const Op *op = &p->ops[i];
        OpState state = op_state(op);
        int part = op->kind == OP_SAMPLE || state_is_drafters(state.kind) ? MAIN_PART : weights_part(op);
        if (op->kind == OP_NORM_STREAMS) part = weights_part(op + 1); // an operand cannot pass between parts
        p->parts[i] = part = part < 0 ? home : part;
        if (!is_offloaded(p, op, part)) home = part;

        if (!state.is_borrowed) keepers[state.kind] = part;
        if (keepers[state.kind] != part) refuse(p, "layers that share keys and values must be on one device");
        if (op->kind == OP_MIX_EXPERTS) digest(p, "experts", part);
        if (state.kind == STATE_PAGED || state.kind == STATE_WINDOWED) digest(p, "attention", part);
        if (state.kind == STATE_RECURRENT) digest(p, "delta", part);
    }
}

// Handles, as a part knows them.

static Rows *rows_on(Partitioner *p, SplitRows *rows, const SplitPart *part) {
    Rows **real = &rows->on[part->index];
    if (*real || !p->ok) return *real;
    *real = part->backend->table->rows_create(part->backend, rows->role, rows->width, p->error);
    p->ok = *real;
    return *real;
}

static const Vector *vector_on(Partitioner *p, SplitVector *vector, const SplitPart *part) {
    const Vector **real = &vector->on[part->index];
    if (*real || !p->ok) return *real;
    *real = part->backend->table->vector_create(part->backend, vector->values, vector->count, p->error);
    p->ok = *real;
    return *real;
}

static const void *weights_on(Partitioner *p, const SplitWeights *weights, const SplitPart *part) {
    if (weights->part != part->index) refuse(p, "an operation has weights on two devices");
    return weights->real;
}

// Writing the parts' programs.

// Takes an op in the split's handles.
static void emit(Partitioner *p, PartStage *stage, Op op) {
    const SplitPart *part = stage->part;
    for (const Operand *operand = op_operands(&op); operand->use; operand++) {
        void *handle = (void *)operand_get(&op, operand);
        if (!handle) continue;
        if (operand->use == OPERAND_WEIGHTS)
            operand_set(&op, operand, weights_on(p, handle, part));
        else if (operand->use == OPERAND_VECTOR)
            operand_set(&op, operand, vector_on(p, handle, part));
        else
            operand_set(&op, operand, rows_on(p, handle, part));
    }
    buffer_append(&p->part_ops[part->index], &op, sizeof op);
    stage->ops.count++;
}

// A part's stages never overlap, so each is a run of its program.
static PartStage *begin_stage(Partitioner *p, int part) {
    PartStage *stage = allocate(p, sizeof *stage);
    if (!stage) return NULL;
    *stage = (PartStage){&p->split->parts[part], (int)BUFFER_COUNT(&p->part_ops[part], Op), .older = p->newest_stage};
    p->newest_stage = stage;
    return stage;
}

// Returns the caller if it fails. A host call must name rows, so it names the stream that the stage's first op uses.
static PartStage *call_part(Partitioner *p, PartStage *caller, int part, const Op *first) {
    if (p->kind != PROGRAM_MAIN) refuse(p, "the drafter must be on the first device");
    if (p->split->parts[part].backend->is_device && p->part_ops[part].size)
        refuse(p, "a GPU's layers must be consecutive");
    PartStage *stage = begin_stage(p, part);
    if (!stage) return caller;
    Rows *rows = first->output ? first->output : (Rows *)first->input;
    emit(p, caller, op_of_host_call(&(HostCall){rows, .function = run_stage, .context = stage}));
    return stage;
}

static void import_inputs(Partitioner *p, PartStage *stage, int index) {
    const Operand *operands = op_operands(&p->ops[index]);
    unsigned here = 1U << stage->part->index;
    for (int k = 0; operands[k].use; k++) {
        if (p->liveness[index].sources[k] < 0) continue;
        SplitRows *rows = (SplitRows *)operand_get(&p->ops[index], &operands[k]);
        if (rows->holders & here) continue;
        rows->holders |= here;
        emit(p, stage,
             op_of_host_call(&(HostCall){(Rows *)rows, .writes = true, .function = import_rows, .context = rows}));
    }
}

// Looks only as far as the result is live.
static bool is_read_elsewhere(const Partitioner *p, int source, const SplitRows *rows) {
    for (int i = source + 1; i < p->count; i++) {
        const Operand *operands = op_operands(&p->ops[i]);
        bool is_replaced = false;
        for (int k = 0; operands[k].use; k++) {
            if (operand_get(&p->ops[i], &operands[k]) != rows) continue;
            if (p->liveness[i].sources[k] == source && p->parts[i] != p->parts[source]) return true;
            is_replaced |= operand_writes(&operands[k]);
        }
        if (is_replaced) break;
    }
    return false;
}

static void export_results(Partitioner *p, PartStage *stage, int index) {
    for (const Operand *operand = op_operands(&p->ops[index]); operand->use; operand++) {
        SplitRows *rows = operand_writes(operand) ? (SplitRows *)operand_get(&p->ops[index], operand) : NULL;
        if (!rows) continue;
        rows->holders = 1U << stage->part->index;
        if (!is_read_elsewhere(p, index, rows)) continue;
        if (rows->role != ROWS_RESIDUAL) refuse(p, "only the stream between layers can pass between devices");
        if (!rows->host)
            rows->host = allocate(p, (size_t)p->split->workload.max_rows * (size_t)rows->width * sizeof(float));
        emit(p, stage,
             op_of_host_call(&(HostCall){(Rows *)rows, .reads = true, .function = export_rows, .context = rows}));
    }
}

static void write_stages(Partitioner *p) {
    PartStage *root = begin_stage(p, MAIN_PART), *home = root;
    for (int i = 0; p->ok && i < p->count; i++) {
        const Op *op = &p->ops[i];
        int part = p->parts[i];
        PartStage *stage = home;
        if (part != home->part->index && is_offloaded(p, op, part))
            stage = call_part(p, home, part, op);
        else if (part != home->part->index)
            stage = home = part == MAIN_PART ? root : call_part(p, root, part, op);
        import_inputs(p, stage, i);
        emit(p, stage, *op);
        export_results(p, stage, i);
    }
}

// Adding a program numbers the part's layers from 0, and so sizes its slabs.
static void hand_over(Partitioner *p, SplitPart *part) {
    const Buffer *written = &p->part_ops[part->index];
    if (written->failed && p->ok) p->ok = FAIL_NO_MEMORY(p->error);
    Op *ops = written->size ? allocate(p, written->size) : NULL;
    if (!ops) return;
    memcpy(ops, written->data, written->size);
    for (PartStage *stage = p->newest_stage; stage; stage = stage->older)
        if (stage->part == part) stage->ops.ops = ops + stage->first_op;
    p->ok = workload_add(&part->workload, p->kind, ops, (int)BUFFER_COUNT(written, Op), p->error);
}

static void name_arithmetic(Partitioner *p) {
    Backend *backend = &p->split->base;
    for (int i = 0; i < backend->part_count; i++) digest(p, backend->parts[i]->arithmetic_id, i);
    snprintf(backend->arithmetic_id, sizeof backend->arithmetic_id, "split-%d-%016" PRIx64 "-%.38s", PARTITION_VERSION,
             p->digest, backend->parts[MAIN_PART]->arithmetic_id);
}

static bool partition_program(Split *split, ProgramKind kind, Error *error) {
    const Program *program = &split->workload.programs[kind];
    Partitioner p = {split, kind, program->ops, program->count, .digest = FNV_BASIS, .error = error};
    p.liveness = liveness_find(p.ops, p.count, error);
    p.ok = p.liveness;
    p.parts = allocate(&p, (size_t)p.count * sizeof *p.parts);
    if (p.ok) {
        choose_parts(&p);
        write_stages(&p);
    }
    for (int i = 0; i < split->base.part_count; i++) {
        hand_over(&p, &split->parts[i]);
        buffer_free(&p.part_ops[i]);
    }
    if (kind == PROGRAM_MAIN) name_arithmetic(&p); // a drafter changes none of the model's bits
    free(p.liveness);
    return p.ok;
}

bool split_partition(Split *split, Error *error) {
    for (ProgramKind kind = PROGRAM_MAIN; kind < PROGRAM_COUNT; kind++)
        if (split->workload.programs[kind].count && !partition_program(split, kind, error)) return false;
    return true;
}
