// The parts of matrices that stay in pinned RAM. In a small step the kernels and the CPU read them where they are. In a
// larger one the load queue brings each op's to a slot on the device, while the ops before it compute.
//
// Invariants:
// 1. Use i of a program has slot i % SPILL_SLOTS, which is filled only after the kernels of use i - SPILL_SLOTS.
// 2. Between steps no slot is in use.
#pragma once

#include "backend/gpu/gpu.h"
#include "backend/operations.h"

enum { SPILL_SLOTS = 4 }; // the matmuls of a usual layer

typedef struct {
    Gpu *gpu;
    int share;         // of the outputs of the matrices that are being made
    size_t host_bytes; // of the homes
    size_t slot_bytes[SPILL_SLOTS];
    GpuMemory slots[SPILL_SLOTS];
    GpuTicket filled[SPILL_SLOTS];
} Spill;

// An op's place among those of a program that have spilled weights.
typedef struct SpillUse {
    GpuMemory homes[PROJECTION_PARTS_MAX]; // the caller sets them; any may be none
    int index;
    const struct SpillUse *next;
} SpillUse;

// Pinned memory that lives as long as the back end. The caller fills it.
bool spill_add_home(Spill *spill, size_t size, GpuMemory *home, Error *error);

// `last` is the use before this one in the same program, or NULL.
void spill_add_use(Spill *spill, SpillUse *last, SpillUse *use);

// Allocates the slots, and adds their size to `*scratch_bytes`.
bool spill_prepare(Spill *spill, size_t *scratch_bytes, Error *error);

// Where the kernels of a large step find one of the homes' bytes.
GpuMemory spill_place(const Spill *spill, const SpillUse *use, int home);

// These go before and after those kernels, for each use of the program in turn. They keep a failure in the encoder's
// commands.
bool spill_await(Spill *spill, GpuEncoder *encoder, const SpillUse *use);
bool spill_release(Spill *spill, GpuEncoder *encoder, const SpillUse *use);
