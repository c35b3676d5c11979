// Runs jobs on an engine, on the back end under test, with ways to watch its steps and to make things fail.
#pragma once

#include "engine/engine.h"

#include <pthread.h>
#include <stdatomic.h>

enum { REPLY_MAX = 128 };

typedef struct {
    // Set these first. The rig fills in the listener.
    JobRequest request;
    bool is_masked;   // by a mask that depends on the tokens so far
    int cancel_after; // tokens; 0 for never
    int stop_after;   // likewise

    Engine *engine;
    _Atomic JobId id;
    ScoredToken tokens[REPLY_MAX];
    int count;
    uint32_t mask[128];
    JobResult result;
    bool has_ended;
} Run;

Engine *rig_engine(const char *model, EngineOptions options);
bool run_submit(Engine *engine, Run *run, Error *error);
void run_wait(Run *run);
void run_alone(Engine *engine, Run *run);

// Each counts down, fails the call that takes it to 0, and does nothing while it is 0.
extern atomic_int allocations_until_failure; // of the heap, slabs and host buffers
extern atomic_int steps_until_failure, steps_until_not_finite;

extern atomic_bool transfers_lose_device;

extern atomic_int live_slabs;
extern void (*on_step)(const Step *step); // before it runs
