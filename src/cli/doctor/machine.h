// The doctor's checks of the disk and of memory.
#pragma once

#include "cli/doctor/report.h"
#include "engine/engine.h"

void machine_describe(Report *report);

typedef struct {
    double write_rate, read_rate; // bytes a second, past the system's cache where it lets us
} DiskSpeed;

bool machine_time_disk(const char *folder, DiskSpeed *speed, Error *error);

// `kv_rate` is how many bytes of KV a second the prefill makes.
void machine_judge_disk(Report *report, DiskSpeed speed, double kv_rate);

// `peak` is the process's, after requests that held at most `tokens` in `sequences` at once.
void machine_judge_memory(Report *report, const MemoryPlan *plan, size_t peak, int tokens, int sequences);
