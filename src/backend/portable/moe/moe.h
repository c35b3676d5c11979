// A mixture of experts, as operations.h describes it.
//
// A row has the same bits in any batch. Its scores are f32 chains in a fixed order, each expert's three products are
// matmuls whose slices depend on the layer's shape alone, and the results are added in f32 from the highest score down.
#pragma once

#include "backend/portable/matmul/matmul.h"

enum { MOE_ARITHMETIC_VERSION = 1 };

typedef struct {
    uint32_t count, chosen;
    // f32 [count][width], and then the shared expert's gate if there is one. The width is a multiple of 4.
    Address router;
    Address expert_scales, choice_bias; // f32 [count], or 0
    // Expert e is the `expert_bytes` at home + e * expert_bytes, and these three addresses are offsets in it. An up
    // that is absent has no outputs, and the gate's format.
    PortableMatrix gate, up, down;
    Address home;
    uint32_t expert_bytes; // a multiple of 16
    struct {
        const PortableMatrix *gate, *up, *down; // all NULL for none
    } shared;
    Address norm_weight, router_norm_weight; // 0 for no norm
    float epsilon, router_epsilon;
    bool renormalizes;
    bool lacks_shared_gate; // the shared expert is added whole
    Activation activation;
} PortableMoe;

// Where the experts of a layer that streams are now. The arrays are [count], as in a StreamedLayer.
typedef struct {
    Address slots, slot_of, host_slot_of, ages;
    Address places; // each step sets the address at which each expert is read
    Address staging;
    uint32_t staging_count; // of experts that fit
    bool is_prefetched; // the staging buffer holds the first of all that are not in the cache, and nothing is to move
    Address traffic;    // an ExpertTraffic, which is added to
} ExpertResidence;

typedef struct {
    MatmulMethod method;
    Address codebooks;
    uint32_t rows;                    // at most KERNEL_GROUPS_MAX
    Address input, results;           // f32 [row][width]; if they are the same, the result is added to the input
    GpuMemory scratch;                // may hold anything
    const ExpertResidence *residence; // NULL unless the kernels bring the experts in
    Address places; // if not 0, the address of each expert; otherwise, with no residence, they are read at home
    // If not 0, the results are also normed, to an operand at the start of the scratch, with launch_norm's bits.
    Address next_norm_weight;
    float next_epsilon;
} MoeStep;

// Sets the offsets of the three matrices, which portable_describe has filled in, and `expert_bytes`.
bool portable_moe_lay_out(PortableMoe *moe, Error *error);

// For any step of up to this many rows.
size_t portable_moe_scratch_bytes(const PortableMoe *moe, uint32_t rows);

void launch_moe(GpuCommands *commands, const PortableMoe *moe, const MoeStep *step);

// The two halves of launch_moe, which has a barrier between them. Only the second reads the experts.
void launch_moe_routing(GpuCommands *commands, const PortableMoe *moe, const MoeStep *step);
void launch_moe_experts(GpuCommands *commands, const PortableMoe *moe, const MoeStep *step);

// After the routing, int [count]: how many rows chose each expert.
GpuMemory portable_moe_members(const PortableMoe *moe, const MoeStep *step);
