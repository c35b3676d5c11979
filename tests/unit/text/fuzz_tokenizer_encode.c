// Any bytes encode; the tokens spell the normalized text; and literal text yields no added token.
#include "base/utf8.h"
#include "support/testing.h"
#include "text/tokenizer.h"

#include <stdlib.h>
#include <utf8proc.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const Tokenizer *kindling(void) {
    static Tokenizer *tokenizer;
    if (tokenizer) return tokenizer;
    Error error;
    Checkpoint *checkpoint = checkpoint_open(KINDLING "/kindling-Q4_K_M.gguf", &error);
    tokenizer = checkpoint ? tokenizer_load(checkpoint, &error) : NULL;
    if (!tokenizer) abort();
    checkpoint_close(checkpoint);
    return tokenizer;
}

static void check_normal_form(Str text, Str spelled) {
    // Some versions of utf8proc drop U+11A7 after a Hangul syllable.
    if (!utf8_valid(text) || str_find(text, STR("\u11a7")) != STR_NOT_FOUND) return;
    utf8proc_uint8_t *normal;
    utf8proc_ssize_t size = utf8proc_map((const utf8proc_uint8_t *)text.data, (utf8proc_ssize_t)text.size, &normal,
                                         UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    if (size < 0 || !str_equal(spelled, (Str){(const char *)normal, (size_t)size})) abort();
    free(normal);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Str text = {(const char *)data, size};
    Buffer tokens = {0}, spelled = {0};
    Error error;
    if (!tokenizer_encode(kindling(), text, &(TextRange){0, size}, 1, &tokens, &error)) abort();
    for (size_t i = 0; i < BUFFER_COUNT(&tokens, int32_t); i++) {
        int32_t token = BUFFER_ITEMS(&tokens, int32_t)[i];
        if (tokenizer_kind(kindling(), token) != TOKEN_ORDINARY) abort();
        buffer_append_str(&spelled, tokenizer_bytes(kindling(), token));
    }
    check_normal_form(text, buffer_str(&spelled));
    if (!tokenizer_encode(kindling(), text, &(TextRange){size / 3, size / 2}, 1, &tokens, &error)) abort();
    buffer_free(&tokens);
    buffer_free(&spelled);
    return 0;
}
