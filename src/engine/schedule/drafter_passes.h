// Runs the steps of the model's drafter for the jobs that are to draft from it.
#pragma once

#include "engine/schedule/speculation.h"

typedef struct {
    Job *job;  // gets up to `draft_count` drafts after its tokens
    Span span; // from its newest token on, with room for the drafter's rows
} DraftRequest;

// Room for the edits of one step's samples, which lasts until the next call. NULL without memory.
LogitEdit *drafter_passes_edit_room(Speculation *speculation, size_t count);

// It samples with each job's own noise and filters, or most sampled drafts would be lost.
bool drafter_passes_run(Speculation *speculation, const DraftRequest *requests, int count, Error *error);
