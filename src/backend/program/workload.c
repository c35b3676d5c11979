#include "backend/program/workload.h"

#include "backend/program/liveness.h"

#include <stdlib.h>

// An update may be the first write of its rows. A shift reads its rows only in spans of several, which a draft step
// need not have.
static bool check_reads(const Op *op, const Liveness *liveness, Error *error) {
    const Operand *operands = op_operands(op);
    for (int k = 0; operands[k].use; k++) {
        if (!operand_reads(&operands[k]) || !operand_get(op, &operands[k])) continue;
        if (liveness->sources[k] == SOURCE_CONSUMED)
            return FAIL(error, STATUS_INVALID, "it reads rows that an earlier op may have overwritten");
        if (liveness->sources[k] == SOURCE_NONE && operands[k].use != OPERAND_UPDATED && op->kind != OP_SHIFT)
            return FAIL(error, STATUS_INVALID, "it reads rows that no op has written");
    }
    return true;
}

// The first op with a kind of state sets each of its dimensions, and the others must match it.
static bool agree(int *known, int declared) {
    if (!*known) *known = declared;
    return *known == declared;
}

// `layers` counts the ops of its program so far that keep this kind.
static bool add_state(Workload *w, const OpState *state, int layers) {
    w->state_bytes[state->kind] = MAX(w->state_bytes[state->kind], state->bytes * (size_t)layers);
    switch (state->kind) {
    case STATE_PAGED:
        w->attention_layers = MAX(w->attention_layers, layers);
        return agree(&w->kv_heads, state->key_heads) && agree(&w->head_size, state->head_size);
    case STATE_WINDOWED:
        w->window.layers = MAX(w->window.layers, layers);
        return agree(&w->window.kv_heads, state->key_heads) && agree(&w->window.head_size, state->head_size) &&
               agree(&w->window.size, state->window);
    case STATE_RECURRENT:
        if (!w->delta_layers) w->mamba = state->mamba;
        w->delta_layers = MAX(w->delta_layers, layers);
        return agree(&w->delta_key_heads, state->key_heads) && agree(&w->delta_value_heads, state->value_heads) &&
               memcmp(&w->mamba, &state->mamba, sizeof w->mamba) == 0;
    case STATE_DRAFTER_PAGED:
        w->drafter.attention_layers = MAX(w->drafter.attention_layers, layers);
        return agree(&w->drafter.kv_heads, state->key_heads) && agree(&w->drafter.head_size, state->head_size);
    case STATE_DRAFTER_RING: return agree(&w->drafter.ring_width, state->head_size);
    case STATE_INDEXED: w->index_layers = MAX(w->index_layers, layers); return true;
    case STATE_DRAFTER_INDEXED: w->drafter.index_layers = MAX(w->drafter.index_layers, layers); return true;
    default: return true;
    }
}

static bool declare_state(Workload *workload, Op *op, int layers[STATE_KIND_COUNT], Error *error) {
    OpState state = op_state(op);
    int *layer = op_layer(op);
    layers[state.kind] += !state.is_borrowed;
    if ((state.kind == STATE_DRAFTER_RING || state.kind == STATE_HISTORY) && layers[state.kind] > 1)
        return FAIL(error, STATUS_UNSUPPORTED, "a sequence has only one ring of a kind");
    if (state.kind == STATE_INDEXED && workload->weighs_keys)
        return FAIL(error, STATUS_UNSUPPORTED, "a model with sparse attention cannot weigh keys");
    if (layer) *layer = layers[state.kind] - 1;
    if (op->kind == OP_ATTEND && op->attention.is_lent)
        op->attention.layer = (state.window ? workload->window.layers : workload->attention_layers) - 1;
    if (layer && *layer < 0) return FAIL(error, STATUS_INVALID, "it reads keys and values that no layer has stored");
    if (op->kind == OP_ATTEND && state.kind == STATE_PAGED && workload->weighs_keys)
        workload->weighed_heads = MAX(workload->weighed_heads, op->attention.query_heads);
    return add_state(workload, &state, layers[state.kind]) ||
           FAIL(error, STATUS_UNSUPPORTED, "its state has another shape than that of the layers before it");
}

bool workload_add(Workload *workload, ProgramKind kind, Op *ops, int count, Error *error) {
    Liveness *liveness = liveness_find(ops, count, error);
    int layers[STATE_KIND_COUNT] = {0};
    bool ok = liveness;
    for (int i = 0; ok && i < count; i++) {
        ok = op_check(&ops[i], error) && check_reads(&ops[i], &liveness[i], error) &&
             declare_state(workload, &ops[i], layers, error);
        if (!ok) error_prefix(error, "op %d (%s)", i, op_name(&ops[i]));
    }
    free(liveness);
    workload->programs[kind] = (Program){ops, count};
    return ok;
}

bool workload_record(Workload *workload, ProgramKind kind, Forward *forward, const void *model, Arena *arena,
                     Error *error) {
    Pass pass = {0};
    forward(model, &pass);
    int count = (int)BUFFER_COUNT(&pass.ops, Op);
    Op *ops = pass.ops.failed ? NULL : arena_copy(arena, pass.ops.data, pass.ops.size);
    buffer_free(&pass.ops);
    return ops ? workload_add(workload, kind, ops, count, error) : FAIL_NO_MEMORY(error);
}

static bool program_names(const Program *program, const Rows *rows) {
    for (const Op *op = program->ops; op < program->ops + program->count; op++)
        for (const Operand *operand = op_operands(op); operand->use; operand++)
            if (operand_get(op, operand) == rows) return true;
    return false;
}

int workload_row_capacity(const Workload *workload, const Rows *rows) {
    bool is_projectors = workload->max_projector_rows && !program_names(&workload->programs[PROGRAM_VISION], rows);
    return is_projectors ? workload->max_projector_rows : workload->max_rows;
}

uint64_t workload_state_digest(const Workload *workload) {
    const Program *program = &workload->programs[PROGRAM_MAIN];
    uint64_t digest = 0;
    for (int i = 0; i < program->count; i++) {
        OpState state = op_state(&program->ops[i]);
        if (state.kind == STATE_NONE || state_is_drafters(state.kind)) continue;
        int facts[] = {(int)state.kind,   state.is_borrowed, state.key_heads,
                       state.value_heads, state.head_size,   state.window};
        for (size_t k = 0; k < COUNT_OF(facts); k++) digest = mix64(digest + (uint64_t)facts[k] + 1);
    }
    return digest;
}
