// The text between two replayed replies comes again with each request of its conversation, so its tokens are kept.
#pragma once

#include "chat/notebook.h"
#include "text/tokenizer.h"

// As tokenizer_encode_cut, into an empty buffer. `memo` has no store, and serves only this tokenizer.
bool token_memo_encode(Notebook *memo, const Tokenizer *tokenizer, const MarkedText *text, size_t *cuts,
                       size_t cut_count, Buffer *tokens, Error *error);
