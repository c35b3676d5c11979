// A drafter reads the model's whole head in each of its steps, and that is most of what it reads. So it also gets a
// head of only the common tokens.
//
// Byte-level BPE ranks its tokens by how often they were met, and Qwen's has English and code first, other languages
// next, and its added tokens last. The common tokens are the first and the last. The first keep their ids, so that the
// drafter samples them with the model's noise.
#pragma once

#include "model/blocks/blocks.h"

enum {
    COMMON_FIRST_TOKENS = 96 * 1024,
    COMMON_LAST_TOKENS = 512,
    COMMON_TOKENS = COMMON_FIRST_TOKENS + COMMON_LAST_TOKENS
};

// The token's row in that head, or -1.
static inline int32_t common_head_row(int vocabulary, int32_t token) {
    if (token < COMMON_FIRST_TOKENS) return token;
    return token < vocabulary - COMMON_LAST_TOKENS ? -1 : token - vocabulary + COMMON_LAST_TOKENS + COMMON_FIRST_TOKENS;
}

static inline int32_t common_head_token(int vocabulary, int32_t row) {
    return row < COMMON_FIRST_TOKENS ? row : row - COMMON_FIRST_TOKENS + vocabulary - COMMON_LAST_TOKENS;
}

// Sets the drafter's `common_head` where one is worth its memory, and counts that in `info`. `model` is the loader
// that made the trunk.
bool common_head_load(const Loader *model, Drafter *drafter, DrafterInfo *info);
