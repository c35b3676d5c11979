// Recorded commands, kept by the shape of the step. A small step is over sooner than its kernels could be encoded, so a
// shape that comes a second time is recorded, and from then on replayed at any depth.
#pragma once

#include "backend/gpu/device.h"
#include "backend/gpu/device_step.h"

enum {
    REPLAY_SHAPES_MAX = 48,
    REPLAY_ROWS_MAX = 64, // a larger step may bring weights to the device on another queue
    REPLAY_DECODE_ROWS_MAX =
        256, // where none does, of a step that only decodes or drafts; a prefill seldom comes again
};

typedef struct {
    int section_count;      // the most that a program has
    GpuCommands **sections; // [REPLAY_SHAPES_MAX][section_count]; each is NULL until it is recorded
    uint64_t step_count;
    struct {
        StepShape shape;
        uint64_t last_step; // 0 for a free place
    } shapes[REPLAY_SHAPES_MAX];
} Replays;

bool replays_create(Replays *replays, int section_count, Error *error);
void replays_destroy(Replays *replays); // takes `{0}` too

// Returns the places of the shape's sections, or NULL if it is new. A new shape is remembered in
// place of the one that has been unused for longest.
GpuCommands **replays_find(Replays *replays, StepShape shape);

// Call it when an address that the commands hold changes.
void replays_forget_all(Replays *replays);
