// The running jobs, and their steps: admit, divide the rows, run, commit. Only the engine's thread uses it.
//
// Invariants between two steps:
// 1. A job is ready, or has drafts to fold in, only while it has a lease.
// 2. A job that waits for a leader has no lease, and its leader has one.
// 3. A background job runs alone.
#pragma once

#include "engine/load/hot_experts.h"
#include "engine/schedule/row_budget.h"
#include "engine/schedule/sparse.h"
#include "engine/schedule/speculation.h"

typedef struct {
    Backend *backend;
    Model *model;
    Cache *cache;
    int max_samples; // of a step
    RowBudget row_budget;
    Speculation speculation;
    Sparse sparse;
    HotExperts hot_experts;
    ImageEncoder *image_encoder;    // NULL if the model cannot see
    ImageRow *image_rows;           // [row of a step]
    Job *jobs[ENGINE_PARALLEL_MAX]; // oldest first
    int job_count;
    uint64_t released_leases;
    Error failure; // set once the device is lost
} Scheduler;

typedef enum {
    TICK_WORKED,
    TICK_WAITING, // every job waits for the disk, or for an image
} Tick;

// Starts the jobs that can start, and runs one step. A job that ends stays in `jobs`, with its lease, until released.
Tick scheduler_tick(Scheduler *scheduler);

// Gives the job's work to the cache, and its memory to those that wait.
void scheduler_release(Scheduler *scheduler, Job *job, LeaseEnd end);
