// Which files of a commit make up the model that was asked for.
#pragma once

#include "hub/hub.h"
#include "hub/listing.h"

typedef struct {
    const HubRepository *repository;
    const HubListing *listing;
    const HubOptions *options;
    bool may_download;

    const char *path; // for checkpoint_open, once the weights are there
    bool is_gguf;
    Buffer weights;        // HubFile items; to be freed
    const HubFile *mtp;    // an mtp-*.gguf that may suit the model, or NULL
    const HubFile *mmproj; // likewise
} HubSelection;

// Takes the first four members, and fills the others. The configuration and the tokenizer's files are then in the
// cache, but the weights need not be.
bool hub_select(HubSelection *selection, Error *error);

bool hub_is_safetensors_weights(const char *path); // by its name, where no index says

uint64_t hub_missing_bytes(const HubSelection *selection); // of the weights
bool hub_has_weights(const HubSelection *selection);

bool hub_fetch_file(const HubSelection *selection, const HubFile *file, Error *error); // unless the cache has it
