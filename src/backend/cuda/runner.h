// Running a step: its tables go to the device in one copy, and small steps replay a graph kept for their shape.
#pragma once

#include "backend/cuda/program.h"

enum { GRAPHS_MAX = 48 };

typedef struct {
    const Program *program;
    uint8_t *host_tables, *device_tables;
    size_t table_capacity;
    Drawn *drawn;    // pinned
    float *features; // pinned, [draw][width]
    uint64_t step_count;
    struct Graph {
        StepShape shape;
        cudaGraphExec_t launches; // NULL until the shape comes a second time
        uint64_t last_step;
    } graphs[GRAPHS_MAX];
} Runner;

// After a failure too, runner_destroy frees what there is.
bool runner_create(Runner *runner, const Program *program, Error *error);
void runner_destroy(Runner *runner);

bool runner_run(Runner *runner, const Step *step, Error *error);
bool runner_redraw(Runner *runner, const Step *step, int index, Error *error);
