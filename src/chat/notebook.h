// Small records that outlive a request. The newest stay in memory; with a store, all are written to it in the
// background, and so outlive the process. Safe from any thread.
#pragma once

#include "cache/store.h"

typedef struct Notebook Notebook;

// `store` may be NULL, and must outlive the notebook.
Notebook *notebook_create(Store *store, size_t memory_bytes, Error *error);
void notebook_destroy(Notebook *notebook); // first writes what is unwritten; takes NULL

size_t notebook_capacity(const Notebook *notebook); // its bytes of memory

// Never waits for the disk. The first content of a key stays.
void notebook_put(Notebook *notebook, Key key, Str content);
void notebook_replace(Notebook *notebook, Key key, Str content); // the same, but the last stays

bool notebook_get(Notebook *notebook, Key key, Buffer *out); // appends; may read the disk
