// What a placed model takes on each of its devices: estimated from its files' headers, or measured once it is loaded.
#pragma once

#include "backend/devices.h"
#include "model/model.h"
#include "model/vision/tower.h"

typedef struct {
    DeviceFacts device; // `available` is as if this model were not loaded
    size_t weights, drafter, expert_cache, scratch;
    size_t scorer;                   // all of it, with its own KV; only on the first part
    size_t tower;                    // likewise, with its largest image; set aside until the first one comes
    size_t slab_bytes[SLAB_JOURNAL]; // its part of each kind that the cache keeps
} PartSizes;

typedef struct {
    bool is_estimate;
    int layers;
    Placement placement;
    int part_count;
    PartSizes parts[PARTS_MAX];
    int gpu_count; // that the process has opened, for this model or not

    bool on_device; // the first part is
    // Over all parts:
    size_t weights, drafter, expert_cache, scratch;
    size_t page_bytes, state_bytes, window_bytes;

    // On the host, beside the parts:
    size_t for_devices; // the weights that GPUs read from RAM, and rows on their way between parts
    size_t spilled;     // of those, as stored: the matrices that are no routed experts
    size_t images;      // their pixels and their rows
    size_t tokenizer;   // with the template, and the tables for token masks

    // An encoder has no cache. Its `page_bytes` are the activations of PAGE_TOKENS rows, which a plan adds to its
    // scratch.
    struct {
        int context, rows; // the longest input, and the largest step, that it has use for; 0 for a chat model
        PartSizes
            on_cpu; // what a plan may put in place of its one part, a GPU; it has no weights if there is no choice
    } encoder;

    int window_pages; // the most that a running request holds
    int spare_states; // to leave room for, beside one request's
} ModelSizes;

// Each of the devices is a part.
ModelSizes sizes_estimate(const ModelInfo *info, const Devices *devices, const ModelLimits *limits);
ModelSizes sizes_measure(const ModelSizes *estimate, const ModelInfo *info, const Backend *backend); // once prepared

// An encoder with `rows` in its largest step, on one of the devices: the first, or else the last, which is the CPU.
ModelSizes sizes_estimate_encoder(const ModelInfo *info, const Devices *devices, int rows);
ModelSizes sizes_with_encoder_on_cpu(const ModelSizes *sizes);
void sizes_measure_encoder(ModelSizes *sizes, const Backend *backend); // once prepared

// All that a scorer takes on its one device.
size_t sizes_estimate_scorer(const ModelInfo *info, const DeviceFacts *device, int context);
size_t sizes_measure_scorer(const Backend *backend);

size_t sizes_estimate_tower(const TowerInfo *tower, const DeviceFacts *device); // it is never measured, so it errs high

size_t sizes_widening(const ModelInfo *info); // the most that BackendOptions.may_widen adds to the weights

size_t sizes_of_sequence(const ModelSizes *sizes, int context); // its slabs, with those that it needs to resume
int sizes_longest_context(const ModelSizes *sizes, size_t slab_bytes);

static inline size_t part_fixed_bytes(const PartSizes *part) {
    return part->weights + part->drafter + part->scorer + part->tower + part->expert_cache + part->scratch;
}

// The most of the slabs' bytes, from 0 to 1, that can lie on a part, whatever their kinds.
double part_slab_share(const ModelSizes *sizes, const PartSizes *part);
