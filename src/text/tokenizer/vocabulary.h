// Each token's bytes and kind, and finding a token by its bytes.
#pragma once

#include "text/tokenizer.h"

enum { TOKEN_ID_BITS = 21, TOKENS_MAX = 2000000, TOKEN_BYTES_MAX = UINT16_MAX };

typedef struct {
    uint32_t offset;
    uint16_t size;
    uint8_t kind;
    bool indexed; // vocabulary_find may return it
} TokenEntry;

typedef struct {
    Buffer entries; // TokenEntry items, by id
    Buffer bytes;
    uint32_t *slots; // a hash table of (hash bits, id + 1); 0 is free
    size_t slot_count;
    // Set before any token: they are spelled as SentencePiece does, in characters, with <0xXX> for a lone byte.
    bool has_byte_fallback;
    int32_t fallbacks[256]; // the id of <0xXX>, plus 1
} Vocabulary;

// Appends the bytes that `spelling` stands for; false, with nothing appended, if no text is spelled so.
bool vocabulary_decode(const Vocabulary *vocabulary, Str spelling, Buffer *out);

// Ids may come in any order; those never set are unused.
bool vocabulary_set(Vocabulary *vocabulary, int64_t id, Str bytes, TokenKind kind, bool indexed, Error *error);
bool vocabulary_set_spelled(Vocabulary *vocabulary, int64_t id, Str spelling, Error *error); // an ordinary token

bool vocabulary_build_index(Vocabulary *vocabulary, Error *error);
int32_t vocabulary_find(const Vocabulary *vocabulary, Str bytes); // -1 if absent; an ordinary token comes first
void vocabulary_free(Vocabulary *vocabulary);

static inline int32_t vocabulary_size(const Vocabulary *vocabulary) {
    return (int32_t)BUFFER_COUNT(&vocabulary->entries, TokenEntry);
}

static inline TokenKind vocabulary_kind(const Vocabulary *vocabulary, int64_t id) {
    if (id < 0 || id >= vocabulary_size(vocabulary)) return TOKEN_UNUSED;
    return (TokenKind)BUFFER_ITEMS(&vocabulary->entries, TokenEntry)[id].kind;
}

static inline Str vocabulary_bytes(const Vocabulary *vocabulary, int32_t id) {
    if (vocabulary_kind(vocabulary, id) == TOKEN_UNUSED) return STR("");
    TokenEntry entry = BUFFER_ITEMS(&vocabulary->entries, TokenEntry)[id];
    return (Str){vocabulary->bytes.data + entry.offset, entry.size};
}

// Maps a hash's high bits onto [0, slot_count).
static inline size_t slot_for(uint64_t hash, size_t slot_count) {
    return (hash >> 32) * slot_count >> 32;
}
