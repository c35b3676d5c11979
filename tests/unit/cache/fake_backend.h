// A back end whose slabs hold a function of the tokens, so that any wrong byte that the cache serves is seen. It also
// fails the test if the cache breaks a rule of backend.h.
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"

enum { DRAFTER_BYTES = PAGE_TOKENS * sizeof(uint32_t) };

typedef struct {
    Backend base;                   // as a device, it makes its transfers only when they are waited for
    size_t page_bytes, state_bytes; // the model's parts
    int window;                     // if not 0, there are window pages as large as the pages
    uint32_t drafter;               // unless it is 0, slabs end in DRAFTER_BYTES that depend on it too
    int64_t blank_drafter_parts;    // seen in checks; they are allowed, as they only cost speed
    size_t slab_bytes, host_bytes, peak_slab_bytes, peak_host_bytes;
    Buffer transfers;
    _Atomic int64_t copies;              // to or from the host
    _Atomic int64_t calls, failing_call; // of those that can fail, from 1
} FakeBackend;

// A page's bytes are a multiple of 4 * PAGE_TOKENS, and a state's of 4.
FakeBackend fake_backend(bool is_device, size_t page_bytes, size_t state_bytes, uint32_t drafter);
void fake_backend_finish(FakeBackend *backend); // checks that all was freed

// In these, hashes[p] stands for the first p tokens.
void fake_backend_step(const FakeBackend *backend, const Span *span, const uint32_t *hashes);
void fake_backend_check(FakeBackend *backend, const Span *span, const uint32_t *hashes); // all before the span
