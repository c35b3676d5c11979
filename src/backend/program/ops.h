// What is known of an op from its kind: the handles that it names, the shapes that it needs, and the state that it
// keeps. Everything else in the shared layer is a loop over ops that asks these questions.
#pragma once

#include "backend/operations.h"
#include "base/buffer.h"

typedef enum {
    OPERAND_READ = 1, // rows
    OPERAND_CONSUMED, // rows that are read, and then hold anything
    OPERAND_WRITTEN,  // rows that are replaced
    OPERAND_UPDATED,  // rows that are added to, or written in part
    OPERAND_NAMED,    // rows whose use, if any, is listed as another operand
    OPERAND_VECTOR,
    OPERAND_WEIGHTS, // a Matrix, or Experts
} OperandUse;

// One of an op's handles. The handle itself may be NULL.
typedef struct {
    OperandUse use;
    size_t offset; // in the Op
} Operand;

enum { OPERANDS_MAX = 2 + 3 * PROJECTION_PARTS_MAX };

Op op_of_host_call(const HostCall *call);

const char *op_name(const Op *op);
const Operand *op_operands(const Op *op); // ends with one whose use is 0

const void *operand_get(const Op *op, const Operand *operand);
void operand_set(Op *op, const Operand *operand, const void *handle);

static inline bool operand_reads(const Operand *operand) {
    return operand->use == OPERAND_READ || operand->use == OPERAND_CONSUMED || operand->use == OPERAND_UPDATED;
}

static inline bool operand_writes(const Operand *operand) {
    return operand->use == OPERAND_WRITTEN || operand->use == OPERAND_UPDATED;
}

// Checks that the op's shapes fit each other. Limits of particular kernels are left to the back ends.
bool op_check(const Op *op, Error *error);

// What an op keeps of a sequence from step to step, and in which slab. A drafter's state ends its slab.
typedef enum {
    STATE_NONE,
    STATE_PAGED,           // keys and values of every position, in SLAB_PAGE
    STATE_WINDOWED,        // keys and values of the last `window` positions, in SLAB_WINDOW
    STATE_RECURRENT,       // in SLAB_STATE, with the tentative rows in SLAB_JOURNAL
    STATE_DRAFTER_PAGED,   // a drafter's keys and values, in SLAB_PAGE
    STATE_DRAFTER_RING,    // a drafter's last RING_POSITIONS rows, in SLAB_STATE
    STATE_INDEXED,         // an indexer's keys of blocks in SLAB_PAGE, and a ring of its last inputs in SLAB_STATE
    STATE_DRAFTER_INDEXED, // the same of a drafter
    STATE_HISTORY,         // a ring of the n-gram convolution's last inputs, in SLAB_STATE
    STATE_KIND_COUNT,
} StateKind;

typedef struct {
    StateKind kind;
    bool is_borrowed; // the op keeps nothing of its own, and reads what the last op that keeps this kind has stored
    int key_heads, value_heads, head_size; // a ring has one head, which is a whole row
    int window;
    MambaShape mamba; // all 0 unless it is Mamba-2's, whose groups count as key heads
    size_t bytes;     // of a position's keys and values as f16, or of the rest as f32; without a back end's padding
} OpState;

OpState op_state(const Op *op);

// Where the op holds its number among the layers with its kind of state. NULL if it needs none.
int *op_layer(Op *op);

static inline bool state_is_drafters(StateKind kind) {
    return kind == STATE_DRAFTER_PAGED || kind == STATE_DRAFTER_RING || kind == STATE_DRAFTER_INDEXED;
}

// Such state is kept beside a layer's own, and program/side_state.h lays it out.
static inline bool state_is_side(StateKind kind) {
    return kind == STATE_INDEXED || kind == STATE_DRAFTER_INDEXED || kind == STATE_HISTORY;
}

static inline SlabKind state_slab_kind(StateKind kind) {
    if (kind == STATE_WINDOWED) return SLAB_WINDOW;
    return kind == STATE_PAGED || kind == STATE_DRAFTER_PAGED ? SLAB_PAGE : SLAB_STATE;
}

// A forward pass that is being recorded.
struct Pass {
    Buffer ops;
};
