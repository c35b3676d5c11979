#include "backend/cuda/fusion.h"

bool is_matmul(const Instruction *instruction) {
    if (!instruction || instruction->int8 || instruction->fp8 || instruction->only_stages) return false;
    OpKind kind = instruction->op->kind;
    return kind == OP_PROJECT || kind == OP_PROJECT_GATED || kind == OP_PROJECT_ADD || kind == OP_PROJECT_SET ||
           kind == OP_PROJECT_GELU || kind == OP_SAMPLE;
}

bool needs_staging(const Instruction *instruction) {
    return is_matmul(instruction) && instruction->matmul.kind != MATMUL_ADD;
}

bool next_stages_its_rows(const Instruction *instruction) {
    return needs_staging(instruction->next) && instruction->next->residual == instruction->residual;
}

// The blocks of one kernel cannot both read shares and replace them.
bool norm_can_join(const Instruction *instruction) {
    const StreamWrite *write = &instruction->op->stream_write;
    const Op *next = instruction->next ? instruction->next->op : NULL;
    return next && next->kind == OP_NORM_STREAMS && next->stream_norm.streams == write->streams &&
           (!write->shares || next->stream_norm.shares != write->shares);
}

const Staging *staging_after_read(const Instruction *instruction) {
    const Instruction *next = instruction->next;
    bool stages = next_stages_its_rows(instruction) && next->op->kind != OP_SAMPLE && !next->matmul.staging.weight;
    return stages ? &next->matmul.staging : NULL;
}

static const MixerRun *find_mixer(const Instruction *instruction, Arena *arena) {
    static const OpKind kinds[] = {OP_NORM_STREAMS, OP_PROJECT_SET, OP_SILU, OP_PROJECT_SET, OP_READ_STREAMS};
    enum { NORM, DOWN, SILU, UP, READ };
    const StreamWrite *write = NULL;
    if (instruction->op->kind == OP_WRITE_STREAMS && norm_can_join(instruction))
        write = &instruction->op->stream_write, instruction = instruction->next;
    const Instruction *at[COUNT_OF(kinds)];
    for (size_t i = 0; i < COUNT_OF(kinds); i++, instruction = instruction->next) {
        if (!instruction || instruction->int8 || instruction->fp8 || instruction->op->kind != kinds[i]) return NULL;
        at[i] = instruction;
    }
    const StreamNorm *norm = &at[NORM]->op->stream_norm;
    const StreamRead *read = &at[READ]->op->stream_read;
    MixerRun run = {{write, norm, &at[DOWN]->matmul, &at[UP]->matmul, read, staging_after_read(at[READ])}, at[READ]};
    bool is_chain = at[DOWN]->op->input == norm->output && at[SILU]->op->input == at[DOWN]->op->output &&
                    at[UP]->op->input == at[SILU]->op->output && read->gates == at[UP]->op->output &&
                    read->streams == norm->output;
    return is_chain ? arena_copy(arena, &run, sizeof run) : NULL;
}

static const Instruction *find_gates_read(const Instruction *up) {
    const Instruction *next = up->next;
    bool is_pair = is_matmul(up) && up->op->kind == OP_PROJECT_SET && next && next->op->kind == OP_READ_STREAMS &&
                   next->op->stream_read.gates == up->op->output;
    return is_pair ? next : NULL;
}

void find_mixers(Instruction *first, Arena *arena) {
    for (Instruction *instruction = first; instruction; instruction = instruction->next) {
        instruction->mixer = find_mixer(instruction, arena);
        instruction->gates_read = find_gates_read(instruction);
    }
}
