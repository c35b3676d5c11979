// The names of cached things. A key is a digest of all that decides the content: a chain starts from the weights and
// the arithmetic, and each link adds tokens.
#pragma once

#include "base/str.h"

typedef struct {
    uint8_t bytes[16];
} Key;

// The values are stored.
typedef enum {
    RECORD_PAGE = 1,     // the KV of PAGE_TOKENS tokens that follow its parent page
    RECORD_SNAPSHOT = 2, // all else that it takes to resume 0 to PAGE_TOKENS - 1 tokens after its parent page
    RECORD_NOTE = 3,     // small, and outside any chain: a logged reply, say
    RECORD_WINDOW = 4,   // the window page of its parent page's tokens
} RecordKind;

Key key_of(const Str *parts, size_t part_count);
Key key_below(Key parent, RecordKind kind, const int32_t *tokens, int token_count);

// A scope is a key that names whose cache something is in. What one scope has stored, no other can find or measure.
// The owner's scope is all zeros, and leaves a key as it is.
Key key_in_scope(Key key, Key scope);

// What stands for an image's row among a sequence's tokens. It is negative, and has 30 bits of the image's digest. A
// row is joined to the one before it if that one attends to it, so that nothing may end between the two.
enum { ROW_JOINED = 1 << 30 };

static inline int32_t image_row_key(uint64_t digest, bool is_joined) {
    return INT32_MIN + (is_joined ? ROW_JOINED : 0) + (int32_t)(digest % ROW_JOINED);
}

static inline bool key_is_joined(int32_t key) {
    return key < 0 && key >= INT32_MIN + ROW_JOINED;
}

static inline bool key_equal(Key a, Key b) {
    return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}

static inline bool scope_is_owners(Key scope) {
    return key_equal(scope, (Key){0});
}
