// Bringing a layer's experts to the device, or to pinned host memory: a thread repacks a whole expert at a time.
#pragma once

#include "backend/cuda/moe/experts.h"
#include "backend/gpu/expert_stream.h"
#include "backend/gpu/upload.h"

// Experts that stream become a layer of `stream`.
// What does not depend on the layout: the router, and room for the experts. The caller has set `expert_bytes` and the
// parts' shapes.
bool experts_allocate(Uploader *uploader, ExpertStream *stream, const ExpertWeights *source, Experts *experts,
                      GpuMemory *home, Error *error);

Experts *experts_load(Uploader *uploader, ExpertStream *stream, const ExpertWeights *source, Error *error);
