// The gated delta rule, as DeltaRule in operations.h describes it. It runs token by token in f32, and every sum has one
// order, so a row has the same bits however its sequence is cut into steps. Both kernel sets use the same kernels.
#pragma once

#include "backend/portable/driver.h"
#include "backend/portable/span_tables.h"

enum { DELTA_ARITHMETIC_VERSION = 1 };

typedef struct {
    uint32_t layer; // among the delta layers, whose parts of a state and of a journal lie side by side
    uint32_t key_heads, value_heads;
    bool gates_by_sigmoid, tiled_heads;
    Address convolution, decay_rate, decay_bias;
    Address norm_weight; // 0 for no norm
    float epsilon;
    Address qkv, z, a, b; // f32 rows, which are left as they are
    Address output;       // an operand, whose padding is left as it is
} DeltaLayer;

bool portable_delta_check(const DeltaLayer *layer, Error *error);

// What one layer takes of a state and of a journal.
size_t delta_layer_state_bytes(uint32_t value_heads);
size_t delta_layer_journal_bytes(uint32_t key_heads, uint32_t value_heads);

// All layers may share one buffer, also with attention. It may hold any bytes.
size_t portable_delta_scratch_bytes(uint32_t key_heads, uint32_t value_heads, uint32_t max_rows);

void launch_delta_rule(GpuCommands *commands, const SpanTables *step, const DeltaLayer *layer, Address scratch);
