// GGUF stores tokens with their merges or scores, but only a name for the rest of the original tokenizer.
#include "text/tokenizer/subwords_read.h"

#include <math.h>
#include <stdlib.h>

// The Qwen and Llama 3 patterns differ only in what makes a word and how many digits go together.
#define WORD_PATTERN(word, letters, digits)                                                                            \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" word "+|\\p{N}" digits "| ?[^\\s" letters                    \
    "\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define QWEN35_PATTERN WORD_PATTERN("[\\p{L}\\p{M}]", "\\p{L}\\p{M}", "")
#define QWEN2_PATTERN WORD_PATTERN("\\p{L}", "\\p{L}", "")
#define LLAMA3_PATTERN WORD_PATTERN("\\p{L}", "\\p{L}", "{1,3}")

// Tekken, which Nemotron-H has from Mistral, also ends a word where a capital follows a small letter.
#define CAPITALS "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define SMALLS "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define TEKKEN_PATTERN                                                                                                 \
    "[^\\r\\n\\p{L}\\p{N}]?" CAPITALS "*" SMALLS "+|[^\\r\\n\\p{L}\\p{N}]?" CAPITALS "+" SMALLS                        \
    "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

typedef struct {
    const char *names[8];
    const char *patterns[2];
    bool uses_nfc, ignore_merges, adds_bos;
} Preset;

static const Preset presets[] = {
    {{"qwen35"}, {QWEN35_PATTERN}, .uses_nfc = true},
    {{"qwen2", "deepseek-r1-qwen"}, {QWEN2_PATTERN}, .uses_nfc = true},
    {{"stablelm2", "megrez"}, .patterns = {QWEN2_PATTERN}},
    {{"llama-bpe", "llama3", "llama-v3", "falcon3"}, {LLAMA3_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {{"tekken", "pixtral"}, {TEKKEN_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {{"dbrx", "smaug-bpe"}, .patterns = {LLAMA3_PATTERN}},
    {{"smollm", "starcoder", "refact", "codeshell", "minerva-7b"}, .patterns = {"\\p{N}", GPT2_PATTERN}},
    {{"gpt-2", "default", "phi-2", "mellum"}, .patterns = {GPT2_PATTERN}},
    {{"mpt", "olmo"}, {GPT2_PATTERN}, .uses_nfc = true},
};

enum { LLAMA3_END_OF_TURN = 128009 };
static const Preset *find_preset(Str name) {
    for (size_t i = 0; i < COUNT_OF(presets); i++)
        for (size_t j = 0; j < COUNT_OF(presets[i].names) && presets[i].names[j]; j++)
            if (str_is(name, presets[i].names[j])) return &presets[i];
    return NULL;
}

// Ollama's files call Gemma 4's tokenizer "llama", though it has merges.
static Str model_of(const Gguf *gguf) {
    Str model = gguf_string_or(gguf_find(gguf, "tokenizer.ggml.model"), STR(""));
    Str pre = gguf_string_or(gguf_find(gguf, "tokenizer.ggml.pre"), STR(""));
    return str_is(model, "llama") && str_is(pre, "gemma4") && gguf_find(gguf, "tokenizer.ggml.merges") ? pre : model;
}

// Some of Ollama's files of Llama 3 name none.
static Str pre_tokenizer_of(const Gguf *gguf) {
    Str name = gguf_string_or(gguf_find(gguf, "tokenizer.ggml.pre"), STR("default"));
    Str ending = gguf_string_at(gguf_find(gguf, "tokenizer.ggml.tokens"), LLAMA3_END_OF_TURN, STR(""));
    return str_is(name, "default") && str_is(ending, "<|eot_id|>") ? STR("llama-bpe") : name;
}

// GGUF names SentencePiece after the first model that had it.
static bool is_sentencepiece(const Gguf *gguf) {
    return str_is(model_of(gguf), "llama");
}

static bool read_preset(Tokenizer *tokenizer, const Gguf *gguf, Error *error) {
    Str model = model_of(gguf), name = pre_tokenizer_of(gguf);
    if (!model.size) return FAIL(error, STATUS_INVALID, "the file has no tokenizer");
    if (str_is(model, "gemma4")) {
        tokenizer->vocabulary.has_byte_fallback = tokenizer->settings.adds_bos = true;
        return true;
    }
    if (is_sentencepiece(gguf)) {
        tokenizer->vocabulary.has_byte_fallback = true;
        tokenizer->settings.adds_bos = gguf_integer_or(gguf_find(gguf, "tokenizer.ggml.add_bos_token"), true);
        // Gemma adds no space, though Ollama's files of it do not say so.
        bool is_gemma = str_is(gguf_string_or(gguf_find(gguf, "general.architecture"), STR("")), "gemma3");
        return !gguf_integer_or(gguf_find(gguf, "tokenizer.ggml.add_space_prefix"), !is_gemma) ||
               FAIL(error, STATUS_UNSUPPORTED, "the tokenizer \"llama\" with add_space_prefix is not supported");
    }
    if (!str_is(model, "gpt2"))
        return FAIL(
            error, STATUS_UNSUPPORTED,
            "the tokenizer \"%.*s\" is not supported, only \"gpt2\", \"gemma4\", \"llama\", \"bert\" and \"t5\"",
            STR_ARGS(model));
    const Preset *preset = find_preset(name);
    if (!preset) return FAIL(error, STATUS_UNSUPPORTED, "the pre-tokenizer \"%.*s\" is not supported", STR_ARGS(name));
    tokenizer->uses_nfc = preset->uses_nfc;
    tokenizer->bpe.ignore_merges = preset->ignore_merges;
    tokenizer->settings.adds_bos = gguf_integer_or(gguf_find(gguf, "tokenizer.ggml.add_bos_token"), preset->adds_bos);
    for (size_t i = 0; i < COUNT_OF(preset->patterns) && preset->patterns[i]; i++)
        if (!splitter_add(&tokenizer->splitter, str_from(preset->patterns[i]), 0, error)) return false;
    return true;
}

static TokenKind kind_of(int64_t type, Str spelling) {
    // Early converters marked some turn endings as normal. No merge would make one with a bar, so it is safe to mend.
    if (spelling.size > 1 && spelling.data[1] == '|' && tokenizer_ends_turn(spelling)) return TOKEN_CONTROL;
    switch (type) {
    case GGUF_TOKEN_UNKNOWN:
    case GGUF_TOKEN_CONTROL: return TOKEN_CONTROL;
    case GGUF_TOKEN_USER_DEFINED: return TOKEN_ADDED;
    case GGUF_TOKEN_UNUSED: return TOKEN_UNUSED;
    default: return TOKEN_ORDINARY;
    }
}

static bool read_token(Tokenizer *tokenizer, int32_t id, Str spelling, TokenKind kind, Error *error) {
    Vocabulary *vocabulary = &tokenizer->vocabulary;
    if (kind == TOKEN_ORDINARY) return vocabulary_set_spelled(vocabulary, id, spelling, error);
    if (kind == TOKEN_UNUSED) return vocabulary_set(vocabulary, id, STR(""), kind, false, error);
    // Indexed, because the file does not say which added tokens the merges refer to.
    return vocabulary_set(vocabulary, id, spelling, kind, true, error) &&
           tokenizer_add_token(tokenizer, (AddedToken){.spelling = spelling, .id = id}, kind, false, error);
}

static bool read_tokens(Tokenizer *tokenizer, const Gguf *gguf, Error *error) {
    const GgufValue *tokens = gguf_find(gguf, "tokenizer.ggml.tokens");
    const GgufValue *types = gguf_find(gguf, "tokenizer.ggml.token_type");
    size_t count = gguf_array_count(tokens);
    if (types && gguf_array_count(types) != count)
        return FAIL(error, STATUS_INVALID, "there are %zu tokens but %zu token types", count, gguf_array_count(types));
    for (size_t i = 0; i < count; i++) {
        Str spelling = gguf_string_at(tokens, i, (Str){0});
        if (!spelling.data) return FAIL(error, STATUS_INVALID, "the tokens are not strings");
        TokenKind kind = kind_of(gguf_integer_at(types, i, GGUF_TOKEN_NORMAL), spelling);
        if (!read_token(tokenizer, (int32_t)i, spelling, kind, error)) return false;
    }
    return tokenizer_finish_tokens(tokenizer, error);
}

static bool read_merges(Tokenizer *tokenizer, const Gguf *gguf, Error *error) {
    const GgufValue *merges = gguf_find(gguf, "tokenizer.ggml.merges");
    if (!merges) return FAIL(error, STATUS_INVALID, "the tokenizer has no merges");
    if (!bpe_prepare(&tokenizer->bpe, &tokenizer->vocabulary, gguf_array_count(merges), error)) return false;
    for (size_t i = 0; i < gguf_array_count(merges); i++)
        if (!bpe_add_joined_merge(&tokenizer->bpe, gguf_string_at(merges, i, STR("")), error)) return false;
    return true;
}

typedef struct {
    float score;
    int32_t id;
} ScoredPiece;

static int compare_pieces(const void *first, const void *second) {
    const ScoredPiece *a = first, *b = second;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : a->id - b->id;
}

// SentencePiece has no list of merges: the pair that spells the normal token of the highest score merges first.
static bool read_scores(Tokenizer *tokenizer, const Gguf *gguf, Error *error) {
    const GgufValue *scores = gguf_find(gguf, "tokenizer.ggml.scores");
    const GgufValue *types = gguf_find(gguf, "tokenizer.ggml.token_type");
    size_t size = (size_t)vocabulary_size(&tokenizer->vocabulary), count = 0;
    ScoredPiece *pieces = calloc(size, sizeof *pieces);
    int32_t *ranked = calloc(size, sizeof *ranked);
    bool ok = (pieces && ranked) || FAIL_NO_MEMORY(error);
    for (size_t i = 0; ok && i < size; i++) {
        ScoredPiece piece = {(float)gguf_number_at(scores, i, NAN), (int32_t)i};
        if (isnan(piece.score)) ok = FAIL(error, STATUS_INVALID, "token %zu has no score", i);
        if (gguf_integer_at(types, i, GGUF_TOKEN_NORMAL) == GGUF_TOKEN_NORMAL &&
            vocabulary_kind(&tokenizer->vocabulary, piece.id) == TOKEN_ORDINARY)
            pieces[count++] = piece;
    }
    if (ok) {
        qsort(pieces, count, sizeof *pieces, compare_pieces);
        for (size_t i = 0; i < count; i++) ranked[i] = pieces[i].id;
        ok = bpe_prepare_ranked(&tokenizer->bpe, &tokenizer->vocabulary, ranked, count, error);
    }
    free(pieces);
    free(ranked);
    return ok;
}

static int32_t read_id(const Tokenizer *tokenizer, const Gguf *gguf, const char *key) {
    return tokenizer_known_id(tokenizer, gguf_integer_or(gguf_find(gguf, key), -1));
}

static Str read_text(Tokenizer *tokenizer, const Gguf *gguf, const char *key) {
    return arena_str(&tokenizer->arena, gguf_string_or(gguf_find(gguf, key), STR("")));
}

static bool read_suppressed(Tokenizer *tokenizer, const Gguf *gguf, Error *error) {
    const GgufValue *ids = gguf_find(gguf, "tokenizer.ggml.suppress_tokens");
    for (size_t i = 0; i < gguf_array_count(ids); i++)
        if (!tokenizer_suppress(tokenizer, gguf_integer_at(ids, i, -1)))
            return FAIL(error, STATUS_INVALID, "tokenizer.ggml.suppress_tokens is not a list of token ids");
    return true;
}

static bool read_bpe(Tokenizer *tokenizer, const Gguf *gguf, Error *error) {
    return read_preset(tokenizer, gguf, error) && read_tokens(tokenizer, gguf, error) &&
           (is_sentencepiece(gguf) ? read_scores : read_merges)(tokenizer, gguf, error) &&
           read_suppressed(tokenizer, gguf, error);
}

bool tokenizer_read_gguf(Tokenizer *tokenizer, const Checkpoint *checkpoint, Error *error) {
    const Gguf *gguf = checkpoint_gguf(checkpoint);
    tokenizer->subwords.kind = subwords_kind_of_gguf(gguf);
    if (!(tokenizer->subwords.kind ? subwords_read_gguf : read_bpe)(tokenizer, gguf, error)) {
        error_prefix(error, "%s", checkpoint_path(checkpoint));
        return false;
    }
    if (tokenizer->subwords.kind) return true;
    TokenizerSettings *settings = &tokenizer->settings;
    settings->bos = read_id(tokenizer, gguf, "tokenizer.ggml.bos_token_id");
    settings->eos = read_id(tokenizer, gguf, "tokenizer.ggml.eos_token_id");
    tokenizer_add_stop(tokenizer, read_id(tokenizer, gguf, "tokenizer.ggml.eot_token_id"));
    tokenizer_add_stop(tokenizer, read_id(tokenizer, gguf, "tokenizer.ggml.eom_token_id"));
    settings->chat_template = read_text(tokenizer, gguf, "tokenizer.chat_template");
    settings->tool_template = read_text(tokenizer, gguf, "tokenizer.chat_template.tool_use");
    return true;
}
