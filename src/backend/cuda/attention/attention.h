// Paged causal attention. docs/internals/cuda-attention.md explains its arithmetic.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

// Layers of one kind have the same head counts and size, and keep their keys and values side by side.
typedef enum { ATTENTION_GLOBAL, ATTENTION_WINDOW, ATTENTION_DRAFTER, ATTENTION_KINDS } AttentionKind;

// Layers share scratch only if they lay it out alike, and a drafter that reads the model's keys has other heads.
enum { ATTENTION_SCRATCHES = 2 * ATTENTION_KINDS };

PORTABLE_INLINE AttentionKind attention_kind(const Attention *attention) {
    return attention->is_drafters ? ATTENTION_DRAFTER : attention->window ? ATTENTION_WINDOW : ATTENTION_GLOBAL;
}

PORTABLE_INLINE int attention_scratch_index(const Attention *attention) {
    return (int)attention_kind(attention) + (attention->is_lent ? (int)ATTENTION_KINDS : 0);
}

// The limits of these kernels, for an op that workload_add has accepted.
bool attention_check(const Attention *attention, Error *error);
// What a kind's layers take of a page. `kv_type` is the back end's, and applies to the global layers alone.
size_t attention_page_bytes(const Workload *workload, KvType kv_type, AttentionKind kind);
size_t attention_scratch_bytes(const Workload *workload, const Attention *attention);

// The layers of a kind share one scratch buffer, zeroed once. Of the model's kinds, layer 0 comes first in a step and
// plans the work of all.
cudaError_t attention_launch(const Launch *launch, const DeviceStep *step, const Workload *workload, KvType kv_type,
                             const Attention *attention, void *scratch);

#ifdef __cplusplus
}
#endif
