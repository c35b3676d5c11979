// Keeps which experts a GPU's cache favours from one load of a model to the next, in a note on the disk. It changes no
// bit, so a note that is missing or cannot be written costs only speed.
#pragma once

#include "backend/backend.h"
#include "cache/store/store.h"

typedef struct {
    Store *store; // NULL if there is nothing to keep, or nowhere
    Key key;
} HotExperts;

// `store` and `model_name` may be NULL. The store must outlive the result.
HotExperts hot_experts_recall(Backend *backend, Store *store, const char *model_name);

void hot_experts_remember(const HotExperts *hot, Backend *backend);
