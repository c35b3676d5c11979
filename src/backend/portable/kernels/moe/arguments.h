#include "backend/portable/kernels/arguments.h"

#define MOE_EXPERTS_MAX 512u
#define MOE_CHOICES 17u // of a row: the chosen experts, and then the shared one
#define MOE_TEAM 64u    // threads that share a score

// A row's activations for one expert lie in a slot, which is starts[expert] + the choice's index.
SHARED_STRUCT(MoeArguments) {
    Address scores;  // f32 [row][count + 1], before the norm's scale
    Address choices; // uvec4 [row][MOE_CHOICES]: the expert, the index, the weight's bits, and nothing
    Address members; // [MOE_EXPERTS_MAX]: how many rows chose each; and then how many tickets have been taken
    Address starts;  // [count]
    Address tickets; // [ticket_count], as grouped.h reads them
    Address from, to;
    Address first, second; // each kernel says what these four are
    Address operand;       // for the normed results
    uint32_t rows, width, count, chosen;
    uint32_t ticket_count;
    uint32_t ticket_rows; // the most of a ticket, or 0 if rows are not grouped
    uint32_t renormalizes, has_shared, adds;
    float epsilon;
};

// Brings a streaming layer's chosen experts to the device. The arrays are those of a StreamedLayer.
SHARED_STRUCT(PlaceArguments) {
    Address home, slots, staging;
    Address slot_of, host_slot_of, ages, places;
    Address members;
    Address moves;   // how many there are, and then from 16 bytes on a source and a target for each
    Address traffic; // the host's ExpertTraffic
    uint32_t count, expert_bytes, staging_count, is_prefetched;
};
