// Divides the memory for models among several of them. Every figure is a part of the whole, from 0 to 1.
#pragma once

#include "model/config/info.h"

#define ENCODER_SHARE 0.125 // the most that an encoder gets beside a chat model, unless it needs more to load

typedef struct {
    double least;  // to load at all; INFINITY if it never can
    double wanted; // for its whole context; from `least` to 1
    bool is_pinned;
    ModelPurpose purpose;
} ShareDemand;

// If all the models fit together, they divide the whole in proportion. Otherwise each gets what it wants, so that as
// many as possible stay loaded, but the pinned ones leave room for the largest other one that can fit beside them.
// Before all that, chat models leave room for the largest embedding model and the largest reranker, if they can.
double share_of(const ShareDemand *demands, size_t count, size_t index);

// An encoder's demand is met on a GPU or on the CPU, whichever takes the smaller share. This puts in its place what it
// asks of a GPU, if it can load there in ENCODER_SHARE, or in what no chat model wants. It returns whether a chat model
// then still fits: the one of `index`, or for an encoder any.
bool shares_prefer_gpus(ShareDemand *demands, const ShareDemand *on_gpus, size_t count, size_t index);
