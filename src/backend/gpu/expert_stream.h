// Experts that stay in pinned host memory, and pass through a cache on the device.
//
// Each layer has an equal share of the cache. In a small step the back end's own kernels bring in the experts that are
// missing and keep the layer's tables, so that the step can be replayed. A step so large that it will need nearly every
// expert leaves the cache as it is: the load queue brings a layer's other experts into one of two staging buffers while
// the layer before it computes.
//
// Invariants:
// 1. Between steps, a layer's `host_slot_of` equals its `slot_of`, and each slot holds the expert that they give it.
// 2. A staging buffer is filled only after `spent` of that buffer, and read only after `filled`.
#pragma once

#include "backend/backend.h"
#include "backend/gpu/gpu.h"

enum { PREFETCH_ROWS_LEAST = 128, EXPERT_AGE_MAX = 1 << 20 };

// An age settles at a few times the usual gap between two uses, so the cache keeps what is used often, and not only
// what was used last.
PORTABLE_INLINE int expert_next_age(int age, bool is_chosen) {
    return is_chosen ? age * 3 / 4 : MIN(age + 1, (int)EXPERT_AGE_MAX);
}

typedef struct StreamedLayer {
    int count;
    size_t expert_bytes;
    GpuMemory home; // pinned: [count][expert_bytes], and then the stream's `overread_bytes`

    // Once the stream is prepared:
    GpuMemory slots; // this layer's share of the cache
    int slot_count;
    GpuMemory slot_of;      // int [count]: -1 for an expert that is not in the cache
    GpuMemory host_slot_of; // a pinned copy
    GpuMemory ages;         // int [count], zeroed: they grow while an expert is not chosen
    GpuMemory shifts;       // ptrdiff_t [count], zeroed: from its home to where the kernels are to read it
    struct StreamedLayer *next;
} StreamedLayer;

typedef struct {
    Gpu *gpu;
    size_t overread_bytes; // the back end sets how far past an expert its kernels load
    GpuMemory traffic;     // the back end may set where its kernels keep an ExpertTraffic
    StreamedLayer *layers;
    size_t cache_bytes; // on the device, with the staging buffers
    size_t host_bytes;  // of the homes
    GpuMemory staging;  // [2][staging_bytes]
    size_t staging_bytes;
    int prefetch_rows; // the fewest of a step that prefetches; at least PREFETCH_ROWS_LEAST
    GpuTicket filled[2], spent[2];
} ExpertStream;

// A layer's place among those of a program that stream.
typedef struct {
    const StreamedLayer *layer, *following; // the latter may be NULL
    int index;
} StreamUse;

// The caller fills the home.
StreamedLayer *expert_stream_add_layer(ExpertStream *stream, int count, size_t expert_bytes, Error *error);

// A row chooses `chosen` of the layer's experts. `last` is the use before this one in the same program, or NULL.
void expert_stream_add_use(ExpertStream *stream, const StreamedLayer *layer, int chosen, StreamUse *last,
                           StreamUse *use);

// Divides the cache and fills it. What it keeps on the device beside the cache is added to `*scratch_bytes`.
bool expert_stream_prepare(ExpertStream *stream, size_t cache_bytes, size_t *scratch_bytes, Error *error);

// Where a step's use of a layer finds room for the experts that the cache has none for.
typedef struct {
    GpuMemory memory;
    int count;          // of experts that fit
    bool is_prefetched; // it holds the first of all that are not in the cache, and nothing is to move
} StreamStaging;

StreamStaging expert_stream_staging(const ExpertStream *stream, const StreamUse *use, int row_count);

// In a step that prefetches, these go before and after the kernels that read a layer's experts. They keep a failure in
// the encoder's commands.
bool expert_stream_await(ExpertStream *stream, GpuEncoder *encoder, const StreamUse *use);
bool expert_stream_release(ExpertStream *stream, GpuEncoder *encoder, const StreamUse *use);

// Between steps. Loading fills each layer's slots with its youngest experts, unless the bytes are of another size.
bool expert_stream_save_ages(ExpertStream *stream, Buffer *bytes, Error *error);
bool expert_stream_load_ages(ExpertStream *stream, Str bytes, Error *error);

ExpertTraffic expert_stream_traffic(const ExpertStream *stream);
