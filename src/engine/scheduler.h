// The running jobs, and their steps: plan, run, commit. Only the engine's thread uses it.
#pragma once

#include "engine/job.h"
#include "engine/planner.h"

typedef struct {
    Backend *backend;
    bool has_state;
    Planner planner;
    Job *jobs[ENGINE_PARALLEL_MAX]; // oldest first
    int job_count;
} Scheduler;

void scheduler_admit(Scheduler *scheduler, Job *job);

// Jobs that end stay in `jobs` until they are removed. Returns false if the device is lost.
bool scheduler_step(Scheduler *scheduler, Error *error);

Job *scheduler_remove(Scheduler *scheduler, int index);
