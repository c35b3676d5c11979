// Chooses where a model's layers and experts live. The choice follows from the model, the options and the memory that
// the devices had when the process started, and never from what else is loaded.
#pragma once

#include "engine/placement/memory_plan.h"

// What becomes of the experts that a GPU has no room for.
typedef enum {
    EXPERTS_AUTO, // they stream if RAM can hold them
    EXPERTS_STREAM,
    EXPERTS_CPU,
} ExpertChoice;

// Of a GPU that has a choice.
typedef enum {
    ARITHMETIC_AUTO, // int8 if that is the card's faster one, or if the model spills
    ARITHMETIC_F16,
    ARITHMETIC_INT8,
    ARITHMETIC_FP8, // as F16, but for the matrices of backend/fp8_scaling.h
} Arithmetic;

typedef struct {
    int gpu_layers;  // 0 for as many as fit
    int cpu_experts; // the first layers whose experts the CPU computes; 0 for as few as need be
    ExpertChoice experts;
    Arithmetic arithmetic;
} PlaceOptions;

static inline bool place_needs_cpu(const PlaceOptions *options) {
    return options->gpu_layers || options->cpu_experts || options->experts == EXPERTS_CPU;
}

// The slowest thing that a step passes through, which decides how many rows a step should have.
typedef enum {
    PACE_GPU,
    PACE_CPU,  // the CPU has whole layers
    PACE_DISK, // the CPU has all layers, and their experts stream from disk
    PACE_LINK, // each step brings weights from RAM to the GPU
    PACE_COUNT,
} Pace;

typedef struct {
    const ModelInfo *info;
    Devices devices;
    PlaceOptions options;
    ModelLimits steps[PACE_COUNT];
    MemoryLimits limits;
    bool has_disk;
    int context; // that must fit; 0 to leave room for a useful one
} PlaceProblem;

typedef struct {
    ModelSizes sizes; // with the placement, and only the devices that it uses
    Pace pace;
    int longest_context; // were it the only model; 0 if it does not fit
} PlacedModel;

// A model that fits nowhere is given the placement for which plan_memory's refusal is the most informative.
PlacedModel place_model(const PlaceProblem *problem);

// Whether all of it is computed on its first device, from weights that stay there.
static inline bool place_is_whole(const ModelSizes *sizes) {
    return sizes->part_count == 1 && !sizes->placement.streamed_layers && !sizes->spilled;
}

static inline bool place_streams_from_ram(const ModelSizes *sizes) {
    const Placement *placement = &sizes->placement;
    return placement->streamed_layers &&
           !device_streams_from_disk(&sizes->parts[placement_moe_part(placement, 0)].device);
}

static inline bool place_streams_from_disk(const ModelSizes *sizes) {
    return sizes->placement.streamed_layers && !place_streams_from_ram(sizes);
}
