#include "text/grammar/vocabulary.h"

#include "base/utf8.h"

#include <stdlib.h>

typedef struct {
    Str text;
    int32_t token;
} Entry;

bool vocabulary_is_stop(const GrammarVocabulary *vocabulary, int32_t token) {
    const TokenizerSettings *settings = tokenizer_settings(vocabulary->tokenizer);
    for (size_t i = 0; i < settings->stop_token_count; i++)
        if (settings->stop_tokens[i] == token) return true;
    return false;
}

Str vocabulary_text(const GrammarVocabulary *vocabulary, int32_t token) {
    if (token < 0 || token >= vocabulary->head_size || vocabulary_is_stop(vocabulary, token)) return STR("");
    TokenKind kind = tokenizer_kind(vocabulary->tokenizer, token);
    Str text = tokenizer_bytes(vocabulary->tokenizer, token);
    return (kind == TOKEN_ORDINARY || kind == TOKEN_ADDED) && text.size <= TOKEN_BYTES_MAX ? text : STR("");
}

// In characters; 0 if the text is not plain.
static size_t plain_length(Str text) {
    size_t length = 0;
    for (size_t offset = 0; offset < text.size; length++) {
        int32_t c = utf8_next(text, &offset);
        if (c < 0 || (c < 0x80 && !is_plain_ascii((unsigned)c))) return 0;
    }
    return length <= PLAIN_LENGTH_MAX ? length : 0;
}

static int compare_entries(const void *left, const void *right) {
    Str a = ((const Entry *)left)->text, b = ((const Entry *)right)->text;
    int order = memcmp(a.data, b.data, MIN(a.size, b.size));
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static void build_trie(Buffer *trie, Buffer *entries, uint32_t no_token) {
    size_t count = BUFFER_COUNT(entries, Entry);
    if (count) qsort(entries->data, count, sizeof(Entry), compare_entries);
    size_t path[TOKEN_BYTES_MAX] = {0};
    Str previous = STR("");
    trie->failed = entries->failed;
    for (size_t i = 0; i < count && !trie->failed; i++) {
        Entry entry = BUFFER_ITEMS(entries, Entry)[i];
        // The last byte is never shared, so two tokens with the same text get a node each.
        size_t depth = 0;
        while (depth < MIN(previous.size, entry.text.size - 1) && previous.data[depth] == entry.text.data[depth])
            depth++;
        for (; depth < entry.text.size; depth++) {
            TrieNode node = {.token = depth + 1 == entry.text.size ? (uint32_t)entry.token : no_token,
                             .depth = (uint16_t)depth,
                             .byte = (uint8_t)entry.text.data[depth]};
            path[depth] = BUFFER_COUNT(trie, TrieNode);
            buffer_append(trie, &node, sizeof(node));
        }
        while (depth-- && !trie->failed)
            BUFFER_ITEMS(trie, TrieNode)[path[depth]].end = (uint32_t)BUFFER_COUNT(trie, TrieNode);
        previous = entry.text;
    }
    buffer_free(entries);
}

static bool arrange_tokens(GrammarVocabulary *vocabulary) {
    size_t words = vocabulary->mask_words;
    uint32_t *masks = vocabulary->plain_masks = calloc((PLAIN_LENGTH_MAX + 1) * words, sizeof(uint32_t));
    if (!masks) return false;
    Buffer plain = {0}, other = {0};
    for (int32_t token = 0; token < vocabulary->head_size; token++) {
        Entry entry = {vocabulary_text(vocabulary, token), token};
        if (entry.text.size == 0) continue;
        size_t length = plain_length(entry.text);
        buffer_append(length ? &plain : &other, &entry, sizeof(entry));
        if (length) masks[length * words + (size_t)token / 32] |= 1U << (token % 32);
    }
    for (size_t i = words; i < (PLAIN_LENGTH_MAX + 1) * words; i++) masks[i] |= masks[i - words];
    build_trie(&vocabulary->plain_trie, &plain, (uint32_t)(words - 1) * 32);
    build_trie(&vocabulary->other_trie, &other, (uint32_t)(words - 1) * 32);
    return !vocabulary->plain_trie.failed && !vocabulary->other_trie.failed;
}

GrammarVocabulary *grammar_vocabulary_create(const Tokenizer *tokenizer, int32_t head_size, Error *error) {
    GrammarVocabulary *vocabulary = malloc(sizeof(*vocabulary));
    if (!vocabulary) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *vocabulary = (GrammarVocabulary){
        .tokenizer = tokenizer, .head_size = head_size, .mask_words = CEIL_DIV((size_t)head_size, 32) + 1};
    if (arrange_tokens(vocabulary)) return vocabulary;
    grammar_vocabulary_destroy(vocabulary);
    return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
}

void grammar_vocabulary_destroy(GrammarVocabulary *vocabulary) {
    if (!vocabulary) return;
    buffer_free(&vocabulary->plain_trie);
    buffer_free(&vocabulary->other_trie);
    free(vocabulary->plain_masks);
    free(vocabulary);
}
