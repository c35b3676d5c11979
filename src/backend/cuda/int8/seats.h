// The kernels of a MoE block beside its matmuls. A seat is one row's choice of one expert: row * chosen + its rank.
#pragma once

#include "backend/cuda/int8/job.h"
#include "backend/cuda/moe/expert_moves.h"
#include "backend/cuda/moe/job.h"

// The experts that the CPU is to compute, in pinned memory. Its results follow the order of `rows`.
typedef struct Misses {
    int count;
    struct Miss {
        int expert, seat_count;
    } experts[EXPERTS_MAX];
    int rows[MAIL_ROWS_MAX * CHOSEN_EXPERTS_MAX]; // of each expert's seats in turn
} Misses;

// Beside the job's scratch, whose `members` hold seats and whose `weights` are [seat].
typedef struct {
    int *used;            // the experts that have seats; the job's counters end with how many
    const float *results; // [seat][width]; NULL if other kernels have added the routed experts to the output
    const float *shared;  // [row][width]; may be NULL

    // If the CPU helps:
    Exchange *exchange;
    Mailbox *mailbox;
    const MailTask *task;
    Misses *misses;
    int *host_places; // [seat] among the CPU's results, or -1
    const float *host_results;
    const int *slot_of; // these two are the StreamedLayer's
    int *ages;
    ExpertTraffic *traffic;
} Seats;

// Follows moe_route. Rounds the rows, and gives them their seats.
LAUNCHER int8_choose(const Launch *launch, const MoeJob *job, const Seats *seats, const Int8Rows *rows);

// Gives the CPU its share of the chosen experts that are not in the cache. They are left with no seats on the device.
LAUNCHER int8_share_misses(const Launch *launch, const MoeJob *job, const Seats *seats);

// Adds each row's results from the highest score down, and the shared expert's last.
LAUNCHER int8_add_results(const Launch *launch, const MoeJob *job, const Seats *seats);
