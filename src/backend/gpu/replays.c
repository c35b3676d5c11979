#include "backend/gpu/replays.h"

#include <stdlib.h>
#include <string.h>

bool replays_create(Replays *replays, int section_count, Error *error) {
    GpuCommands **sections = (GpuCommands **)calloc((size_t)REPLAY_SHAPES_MAX * section_count, sizeof *sections);
    if (!sections) return FAIL_NO_MEMORY(error);
    *replays = (Replays){.section_count = section_count, .sections = sections};
    return true;
}

void replays_destroy(Replays *replays) {
    if (replays->sections) replays_forget_all(replays);
    free((void *)replays->sections);
}

static GpuCommands **sections_of(const Replays *replays, int place) {
    return replays->sections + (size_t)place * replays->section_count;
}

static void forget(Replays *replays, int place) {
    GpuCommands **sections = sections_of(replays, place);
    for (int i = 0; i < replays->section_count; i++) {
        if (sections[i]) sections[i]->device->table->discard(sections[i]);
        sections[i] = NULL;
    }
    memset(&replays->shapes[place], 0, sizeof replays->shapes[place]);
}

void replays_forget_all(Replays *replays) {
    for (int place = 0; place < REPLAY_SHAPES_MAX; place++) forget(replays, place);
}

GpuCommands **replays_find(Replays *replays, StepShape shape) {
    int oldest = 0;
    replays->step_count++;
    for (int place = 0; place < REPLAY_SHAPES_MAX; place++) {
        if (memcmp(&replays->shapes[place].shape, &shape, sizeof shape) == 0) {
            replays->shapes[place].last_step = replays->step_count;
            return sections_of(replays, place);
        }
        if (replays->shapes[place].last_step < replays->shapes[oldest].last_step) oldest = place;
    }
    forget(replays, oldest);
    replays->shapes[oldest].shape = shape;
    replays->shapes[oldest].last_step = replays->step_count;
    return NULL;
}
