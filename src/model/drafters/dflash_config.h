// A DFlash drafter's settings, from either format.
#pragma once

#include "model/config/config.h"

enum { DFLASH_LAYERS_MAX = 16, DFLASH_TAPS_MAX = 16 };

typedef struct {
    Config stack; // a small Qwen3
    int block_size, mask_token;
    int tap_count, taps[DFLASH_TAPS_MAX]; // the model's layers whose outputs it reads
    int windows[DFLASH_LAYERS_MAX];       // 0 for none
    bool sees_ahead[DFLASH_LAYERS_MAX];
    int selector_rank, candidates; // DFlash2's; a rank of 0 means the first version
    int markov_rank;               // DSpark's; 0 for none
    bool drafts_from_anchor;
} DflashConfig;

bool dflash_is_in(const Checkpoint *checkpoint);

// Checks that it was made for `model`.
bool dflash_config_read(const Checkpoint *checkpoint, const Config *model, DflashConfig *config, Error *error);
