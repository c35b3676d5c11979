// Checks a step, and writes its rows, spans, pages and samples as the tables of device_step.h. They lie in one run of
// bytes, so that they reach the device in one copy.
#pragma once

#include "backend/gpu/device_step.h"
#include "backend/program/workload.h"

// What the host layer needs to know of a program, read once from its ops.
typedef struct {
    int token_count;      // in the embedding table; 0 if it has none
    int vocabulary;       // 0 if it does not sample
    const Rows *features; // that a sample may ask for, or NULL
    int cut_count;        // the ops that always end a section: host calls and folds
    size_t host_bytes;    // of the largest rows that go to or from the host
    int image_width;      // of the rows that images' rows are placed in; 0 if there are none
    bool sees_whole_images;
} ProgramFacts;

ProgramFacts step_program_facts(const Workload *workload, const Program *program);

// Finds the step's shape, or refuses it. A stray index in a kernel would cost the whole device, so all are checked
// here.
bool step_check(const Workload *workload, const ProgramFacts *facts, const Step *step, StepShape *shape, Error *error);

// Enough for any step of the workload that has no more than a usual number of logit edits.
size_t step_tables_usual_bytes(const Workload *workload, const ProgramFacts *facts);

typedef struct {
    uint8_t *host;    // where to write the tables, or NULL to measure them only
    uint64_t address; // at which they will lie on the device
    size_t size;      // grows as they are written
} TableWriter;

// Sets all of the result but `sampled` and `key_weights`.
DeviceStep step_tables_write(TableWriter *writer, const Workload *workload, const ProgramFacts *facts, const Step *step,
                             StepShape shape);
