// RoPE: the angles of one position, and turning a head by them.
#pragma once

#include "backend/cpu/context.h"

// Where a row is rotated to: its own place, and that plus its image's `down` and `across`.
typedef struct {
    float axes[3];
} RopePlace;

typedef struct {
    float cosines[HEAD_SIZE_MAX / 2], sines[HEAD_SIZE_MAX / 2];
} Rotation;

RopePlace rope_place_of(SpanRow at);
void rotation_find(const Rope *rope, RopePlace place, Rotation *rotation);
void rotation_apply(const Rope *rope, const Rotation *rotation, float *head);
