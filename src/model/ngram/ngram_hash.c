#include "model/ngram/ngram_hash.h"

#include "model/blocks/loader.h"
#include "model/config/config_json.h"

#include <stdio.h>

#define GOLDEN_GAMMA UINT64_C(0x9e3779b97f4a7c15)

static bool set_shape(NgramHash *hash, int size, int taps, int heads_per_ngram, int boundary, Error *error) {
    if (size != NGRAM_SIZE || taps != NGRAM_TAPS)
        return FAIL(error, STATUS_UNSUPPORTED, "n-grams need a size of %d and a convolution of %d, not %d and %d",
                    NGRAM_SIZE, NGRAM_TAPS, size, taps);
    if (!config_check_range("number of heads an n-gram", heads_per_ngram, 1, NGRAM_HEADS_MAX / 2., error) ||
        !config_check_range("token that ends n-grams", boundary, 0, INT32_MAX, error))
        return false;
    hash->head_count = (NGRAM_SIZE - 1) * heads_per_ngram;
    hash->boundary = boundary;
    return true;
}

static bool check_ranges(const NgramHash *hash, Error *error) {
    for (int head = 0; head < hash->head_count; head++)
        if (!config_check_range("size of an n-gram head", (double)hash->row_counts[head], 1, INT32_MAX, error) ||
            !config_check_range("offset of an n-gram head", (double)hash->first_rows[head], 0, 0x1p40, error))
            return false;
    return config_check_range("width of the n-gram table", hash->row_width, 1,
                              (double)CONFIG_WIDTH_MAX / NGRAM_HEADS_MAX, error);
}

static uint64_t prime_from(uint64_t number) {
    for (;; number++) {
        uint64_t divisor = 2;
        while (divisor * divisor <= number && number % divisor) divisor++;
        if (divisor * divisor > number) return number;
    }
}

// As transformers makes them: odd multipliers from SplitMix64, small enough that no token overflows one, and heads
// whose sizes are consecutive primes.
static void derive_constants(NgramHash *hash, uint64_t seed, int vocabulary, int least_size) {
    uint64_t half_bound = (uint64_t)INT64_MAX / (uint64_t)MAX(vocabulary, 1) / 2;
    for (uint64_t i = 0; i < NGRAM_SIZE; i++)
        hash->multipliers[i] = 2 * (mix64(seed + GOLDEN_GAMMA * (i + 2)) % half_bound) + 1;
    uint64_t size = (uint64_t)least_size - 1, first = 0;
    for (int head = 0; head < hash->head_count; head++, first += size) {
        hash->row_counts[head] = size = prime_from(size + 1);
        hash->first_rows[head] = first;
    }
}

static bool read_constants(const Loader *loader, const char *name, int count, uint64_t *out, Error *error) {
    char full_name[NAME_MAX_BYTES];
    snprintf(full_name, sizeof full_name, "%sple.ple_embedding.%s", loader->prefix, name);
    return checkpoint_read_integers(loader->checkpoint, full_name, (size_t)count, out, error);
}

// The constants follow from the settings, but those that a checkpoint stores come first.
bool ngram_hash_from_json(const Checkpoint *checkpoint, const Json *text, const Config *config, int layer,
                          NgramHash *hash, Error *error) {
    const Json *ends = json_get(text, "eos_token_id");
    int boundary = config_count(json_integer_or(json_is(ends, JSON_ARRAY) ? json_at(ends, 0) : ends, -1));
    int least_size = setting_count(text, "ngram_vocab_size_base", 20000000);
    if (!set_shape(hash, setting_count(text, "ngram_size", NGRAM_SIZE),
                   setting_count(text, "ple_conv_kernel_size", NGRAM_TAPS), setting_count(text, "heads_per_ngram", 8),
                   boundary, error) ||
        !config_check_range("size of an n-gram head", least_size, 2, INT32_MAX, error))
        return false;
    hash->row_width = setting_count(text, "ple_embed_dim", config->hidden_size) / hash->head_count;
    derive_constants(hash, (uint64_t)json_integer_or(json_get(text, "seed"), 1234), config->vocabulary, least_size);

    Loader loader = {.checkpoint = checkpoint, .config = config};
    loader_begin(&loader);
    loader_enter_layer(&loader, layer);
    return read_constants(&loader, "layer_multipliers", NGRAM_SIZE, hash->multipliers, error) &&
           read_constants(&loader, "ngram_heads_offsets", hash->head_count, hash->first_rows, error) &&
           read_constants(&loader, "ngram_heads_vocab_sizes", hash->head_count, hash->row_counts, error) &&
           check_ranges(hash, error);
}

static bool read_array(GgufSection model, const char *key, int count, uint64_t *out, Error *error) {
    for (int i = 0; i < count; i++) {
        int64_t value = gguf_integer_at(section_find(model, key), (size_t)i, -1);
        if (value < 0) return FAIL(error, STATUS_INVALID, "the key %s.%s needs %d integers", model.prefix, key, count);
        out[i] = (uint64_t)value;
    }
    return true;
}

bool ngram_hash_from_gguf(GgufSection model, NgramHash *hash, Error *error) {
    hash->row_width = section_count(model, "embedding_length_per_layer_input", -1);
    return set_shape(hash, section_count(model, "ple.ngram_size", -1), section_count(model, "ple.conv_kernel", -1),
                     section_count(model, "ple.heads_per_ngram", -1), section_count(model, "ple.eos_token_id", -1),
                     error) &&
           read_array(model, "ple.layer_multipliers", NGRAM_SIZE, hash->multipliers, error) &&
           read_array(model, "ple.head_offsets", hash->head_count, hash->first_rows, error) &&
           read_array(model, "ple.head_vocab_sizes", hash->head_count, hash->row_counts, error) &&
           check_ranges(hash, error);
}

uint64_t ngram_hash_digest(const NgramHash *hash) {
    uint64_t digest = mix64((uint64_t)hash->boundary + 1);
    for (int i = 0; i < NGRAM_SIZE; i++) digest = mix64(digest + hash->multipliers[i]);
    for (int head = 0; head < hash->head_count; head++)
        digest = mix64(mix64(digest + hash->first_rows[head]) + hash->row_counts[head]);
    return digest;
}

Ngram ngram_at(const NgramHash *hash, const Span *span, int index) {
    Ngram ngram = {{span->tokens[index], hash->boundary, hash->boundary}};
    for (int back = 1; back < NGRAM_SIZE && back <= span->first_position + index; back++) {
        ngram.tokens[back] = back <= index ? span->tokens[index - back] : span->previous_tokens[back - index - 1];
        if (ngram.tokens[back] == hash->boundary) break;
    }
    return ngram;
}

uint64_t ngram_row(const NgramHash *hash, const Ngram *ngram, int head) {
    int length = 2 + head / (hash->head_count / (NGRAM_SIZE - 1));
    uint64_t mixed = 0;
    for (int i = 0; i < length; i++) mixed ^= (uint64_t)ngram->tokens[i] * hash->multipliers[i];
    return hash->first_rows[head] + mixed % hash->row_counts[head];
}
