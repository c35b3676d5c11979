#include "synthetic.h"

#include "base/buffer.h"
#include "support/random_tensor.h"
#include "support/testing.h"

#include <math.h>
#include <stdio.h>

enum { NGRAM_HEAD_ROWS = 1009, NGRAM_LAYER = 1 };
enum { ALIGNMENT = 32, DISTINCT_ROWS_MAX = 8191, GGUF_UINT32 = 4, GGUF_FLOAT32 = 6, GGUF_STRING = 8, GGUF_ARRAY = 9 };

typedef struct {
    WeightType type;
    int rows, columns;
    float mean, deviation; // only F32 takes a mean
    int still;             // RoPE divisors: this many at the end stop their pairs
    uint64_t offset;
    float skew; // of F32 rows, as SyntheticShape's router_skew
} Content;

typedef struct {
    const SyntheticShape *shape;
    WeightType type;
    bool share_bytes;
    Buffer metadata, tensors, contents;
    uint64_t metadata_count, tensor_count, data_size;
    int layer, next_type;
} Writer;

static void put_u32(Buffer *out, uint32_t value) {
    buffer_append(out, &value, sizeof value);
}

static void put_u64(Buffer *out, uint64_t value) {
    buffer_append(out, &value, sizeof value);
}

static void put_str(Buffer *out, Str text) {
    put_u64(out, text.size);
    buffer_append_str(out, text);
}

static void put_string(Buffer *out, const char *text) {
    put_str(out, str_from(text));
}

static void begin_key(Writer *writer, const char *key, uint32_t type) {
    put_string(&writer->metadata, key);
    put_u32(&writer->metadata, type);
    writer->metadata_count++;
}

static void add_setting(Writer *writer, const char *key, uint32_t type, uint32_t bits) {
    char name[128];
    snprintf(name, sizeof name, "%s.%s", writer->shape->architecture, key);
    begin_key(writer, name, type);
    put_u32(&writer->metadata, bits);
}

static void begin_array(Writer *writer, const char *key, int count) {
    add_setting(writer, key, GGUF_ARRAY, GGUF_UINT32);
    put_u64(&writer->metadata, (uint64_t)count);
}

static bool is(const Writer *writer, const char *architecture) {
    return strcmp(writer->shape->architecture, architecture) == 0;
}

static bool is_gemma4(const Writer *writer) {
    return is(writer, "gemma4") || is(writer, "gemma4-assistant");
}

static bool is_hybrid(const Writer *writer) {
    return is(writer, "qwen35") || is(writer, "qwen35moe") || is(writer, "qwen3next") || writer->shape->flash.rank;
}

static bool has_window(const SyntheticShape *shape, int layer) {
    return shape->gemma.period && (layer + 1) % shape->gemma.period != 0;
}

static bool shares_kv(const SyntheticShape *shape, int layer) {
    return layer < shape->layers && layer >= shape->layers - shape->gemma.shared_kv_layers;
}

static int ffn_at(const SyntheticShape *shape, int layer) {
    return shape->ffn * (shape->gemma.doubles_ffn && shares_kv(shape, layer) ? 2 : 1);
}

static int kv_heads_at(const SyntheticShape *shape, int layer) {
    return has_window(shape, layer) ? shape->gemma.kv_heads : shape->kv_heads;
}

static void add_count(Writer *writer, const char *key, int value) {
    add_setting(writer, key, GGUF_UINT32, (uint32_t)value);
}

static void add_gemma_settings(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    begin_array(writer, "attention.sliding_window_pattern", shape->layers);
    for (int i = 0; i < shape->layers; i++) put_u32(&writer->metadata, has_window(shape, i));
    begin_array(writer, "feed_forward_length", shape->layers);
    for (int i = 0; i < shape->layers; i++) put_u32(&writer->metadata, (uint32_t)ffn_at(shape, i));
    begin_array(writer, "attention.head_count_kv", shape->layers);
    for (int i = 0; i < shape->layers; i++) put_u32(&writer->metadata, (uint32_t)kv_heads_at(shape, i));
    add_count(writer, "attention.sliding_window", shape->gemma.window);
    add_count(writer, "attention.key_length_swa", shape->gemma.head_size);
    add_count(writer, "attention.shared_kv_layers", shape->gemma.shared_kv_layers);
    add_count(writer, "embedding_length_per_layer_input", shape->gemma.per_layer_width);
    add_setting(writer, "final_logit_softcapping", GGUF_FLOAT32, float_bits(3));
}

static void add_nemotron_settings(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    begin_array(writer, "attention.head_count_kv", shape->layers);
    for (int i = 0; i < shape->layers; i++)
        put_u32(&writer->metadata, shape->nemotron.pattern[i] == '*' ? (uint32_t)shape->kv_heads : 0);
    add_count(writer, "expert_weights_norm", 1);
    add_setting(writer, "expert_weights_scale", GGUF_FLOAT32, float_bits(2.5F));
}

static void add_flash_settings(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    int heads = shape->flash.ngram_heads;
    add_count(writer, "hyper_connection.count", 4);
    add_count(writer, "hyper_connection.low_rank", shape->flash.rank);
    add_count(writer, "attention.indexer.head_count", 4);
    add_count(writer, "attention.indexer.key_length", 128);
    add_count(writer, "attention.indexer.top_k", shape->flash.budget);
    add_count(writer, "ple.ngram_size", 3);
    add_count(writer, "ple.heads_per_ngram", heads / 2);
    add_count(writer, "ple.conv_kernel", 4);
    add_count(writer, "ple.eos_token_id", 7);
    add_count(writer, "embedding_length_per_layer_input", shape->flash.ngram_width);
    begin_array(writer, "ple.layers", 1);
    put_u32(&writer->metadata, NGRAM_LAYER);
    begin_array(writer, "ple.layer_multipliers", 3);
    for (uint64_t i = 1; i <= 3; i++) put_u32(&writer->metadata, (uint32_t)mix64(i) | 1);
    begin_array(writer, "ple.head_offsets", heads);
    for (int i = 0; i < heads; i++) put_u32(&writer->metadata, (uint32_t)(i * NGRAM_HEAD_ROWS));
    begin_array(writer, "ple.head_vocab_sizes", heads);
    for (int i = 0; i < heads; i++) put_u32(&writer->metadata, (uint32_t)(NGRAM_HEAD_ROWS - 2 * i));
}

static void add_settings(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    bool is_nemotron = shape->nemotron.pattern != NULL;
    begin_key(writer, "general.architecture", GGUF_STRING);
    put_string(&writer->metadata, shape->architecture);
    const struct {
        const char *key;
        int value;
    } counts[] = {
        {"block_count", shape->layers},
        {"context_length", 262144},
        {"embedding_length", shape->hidden},
        {"attention.head_count", shape->query_heads},
        {"attention.key_length", shape->head_size},
        {"rope.dimension_count", shape->rotated},
        {"ssm.conv_kernel", 4},
        {"ssm.state_size", is_nemotron ? shape->nemotron.state_size : 128},
        {"ssm.group_count", is_nemotron ? shape->nemotron.groups : shape->delta_key_heads},
        {"ssm.time_step_rank", is_nemotron ? shape->nemotron.heads : shape->delta_value_heads},
        {"ssm.inner_size",
         is_nemotron ? shape->nemotron.heads * shape->nemotron.head_size : 128 * shape->delta_value_heads},
        {"expert_count", shape->experts.count},
        {"expert_used_count", shape->experts.chosen},
        {"expert_feed_forward_length", shape->experts.width},
        {"expert_shared_feed_forward_length", shape->experts.width * (is_nemotron ? 2 : 1)},
    };
    for (size_t i = 0; i < COUNT_OF(counts); i++) add_count(writer, counts[i].key, counts[i].value);
    if (is_gemma4(writer)) {
        add_gemma_settings(writer);
    } else if (is_nemotron) {
        add_nemotron_settings(writer);
    } else {
        add_count(writer, "feed_forward_length", shape->ffn);
        add_count(writer, "attention.head_count_kv", shape->kv_heads);
    }
    if (shape->flash.rank) add_flash_settings(writer);
    if (is(writer, "gemma3")) {
        add_count(writer, "attention.sliding_window", shape->gemma.window);
        add_count(writer, "attention.sliding_window_pattern", shape->gemma.period);
    }
    add_setting(writer, "rope.freq_base", GGUF_FLOAT32, float_bits(1e6F));
    add_setting(writer, "attention.layer_norm_rms_epsilon", GGUF_FLOAT32, float_bits(1e-6F));
}

static size_t stored_size(const Content *content, int rows) {
    return tensor_stored_bytes(content->type, weight_type_layout(content->type), (size_t)rows * content->columns);
}

// Vectors and routers, which are F32, keep their own bytes.
static uint64_t place(Writer *writer, Content content) {
    bool shares = writer->share_bytes && content.rows > 1 && (content.type != WEIGHT_F32 || writer->type == WEIGHT_F32);
    for (size_t i = 0; shares && i < BUFFER_COUNT(&writer->contents, Content); i++) {
        const Content *old = &BUFFER_ITEMS(&writer->contents, Content)[i];
        if (old->type == content.type && old->rows == content.rows && old->columns == content.columns &&
            old->deviation == content.deviation)
            return old->offset;
    }
    content.offset = writer->data_size;
    writer->data_size += ROUND_UP(stored_size(&content, content.rows), ALIGNMENT);
    buffer_append(&writer->contents, &content, sizeof content);
    return content.offset;
}

static void add_tensor(Writer *writer, const char *name, Content content) {
    char full_name[128];
    snprintf(full_name, sizeof full_name, "blk.%d.%s", writer->layer, name);
    put_string(&writer->tensors, writer->layer < 0 ? name : full_name);
    put_u32(&writer->tensors, 2);
    put_u64(&writer->tensors, (uint64_t)content.columns);
    put_u64(&writer->tensors, (uint64_t)content.rows);
    put_u32(&writer->tensors, (uint32_t)weight_type_gguf_id(content.type));
    put_u64(&writer->tensors, place(writer, content));
    writer->tensor_count++;
}

static void add_vector(Writer *writer, const char *name, int count, float mean, float deviation) {
    add_tensor(writer, name, (Content){WEIGHT_F32, 1, count, .mean = mean, .deviation = deviation});
}

static void add_norm(Writer *writer, const char *name, int count) {
    add_vector(writer, name, count, 1, 0.2F);
}

// Rows that a type's blocks do not divide fall back to Q8_0.
static WeightType fitting_type(Writer *writer, WeightType type, int columns) {
    static const WeightType published[] = {WEIGHT_Q4_K, WEIGHT_Q5_K, WEIGHT_Q6_K, WEIGHT_IQ4_XS, WEIGHT_Q8_0};
    if (type == PUBLISHED_MIX) type = published[writer->next_type++ % COUNT_OF(published)];
    while (type == MIXED_TYPES) {
        WeightType next = (WeightType)(writer->next_type++ % (WEIGHT_Q6_K + 1));
        if (columns % MAX(weight_type_layout(next).block, 1) == 0) type = next;
    }
    return columns % weight_column_multiple(type, weight_type_layout(type)) == 0 ? type : WEIGHT_Q8_0;
}

static void add_typed_matrix(Writer *writer, const char *name, WeightType type, int rows, int columns, float gain) {
    add_tensor(
        writer, name,
        (Content){fitting_type(writer, type, columns), rows, columns, .deviation = gain / sqrtf((float)columns)});
}

// Flash-Next's published Q2_0 mix has that type in its routed experts alone.
static void add_matrix(Writer *writer, const char *name, int rows, int columns) {
    bool is_dense_of_mix = writer->shape->flash.rank && writer->type == WEIGHT_Q2_0 && !strstr(name, "_exps");
    add_typed_matrix(writer, name, is_dense_of_mix ? WEIGHT_Q4_K : writer->type, rows, columns, 1);
}

static void add_attention(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    bool slides = has_window(shape, writer->layer), stores = !shares_kv(shape, writer->layer);
    int head_size = slides ? shape->gemma.head_size : shape->head_size;
    int queries = shape->query_heads * head_size, keys = kv_heads_at(shape, writer->layer) * head_size;
    add_matrix(writer, "attn_q.weight", is_hybrid(writer) ? 2 * queries : queries, shape->hidden);
    if (stores) add_matrix(writer, "attn_k.weight", keys, shape->hidden);
    if (stores && (slides || !shape->gemma.keys_are_values)) add_matrix(writer, "attn_v.weight", keys, shape->hidden);
    add_matrix(writer, "attn_output.weight", shape->hidden, queries);
    if (is(writer, "qwen2")) {
        add_vector(writer, "attn_q.bias", queries, 0, 0.5F);
        add_vector(writer, "attn_k.bias", keys, 0, 0.5F);
        add_vector(writer, "attn_v.bias", keys, 0, 0.5F);
    } else if (!is(writer, "llama") && !shape->nemotron.pattern) {
        float scale = is_gemma4(writer) ? 1 / sqrtf((float)head_size) : 1; // Gemma's attention has none of its own
        add_vector(writer, "attn_q_norm.weight", head_size, scale, 0.2F * scale);
        if (stores) add_norm(writer, "attn_k_norm.weight", head_size);
    }
}

static void add_delta(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    int heads = shape->delta_value_heads, channels = (heads + 2 * shape->delta_key_heads) * 128;
    if (is(writer, "qwen3next")) { // as in its older files, which leave the most to the loader
        add_matrix(writer, "ssm_in.weight", channels + heads * 128, shape->hidden);
        add_matrix(writer, "ssm_ba.weight", 2 * heads, shape->hidden);
    } else {
        add_matrix(writer, "attn_qkv.weight", channels, shape->hidden);
        add_matrix(writer, "attn_gate.weight", heads * 128, shape->hidden);
        add_matrix(writer, "ssm_alpha.weight", heads, shape->hidden);
        add_matrix(writer, "ssm_beta.weight", heads, shape->hidden);
    }
    add_matrix(writer, "ssm_out.weight", shape->hidden, heads * 128);
    add_vector(writer, "ssm_conv1d.weight", channels * 4, 0, 0.5F);
    add_vector(writer, "ssm_a", heads, -1, 0.4F);
    add_vector(writer, "ssm_dt.bias", heads, -3, 1);
    add_norm(writer, "ssm_norm.weight", 128);
}

static void add_experts(Writer *writer) {
    int hidden = writer->shape->hidden, count = writer->shape->experts.count, width = writer->shape->experts.width;
    add_tensor(writer, "ffn_gate_inp.weight",
               (Content){WEIGHT_F32, count, hidden, .deviation = 2 / sqrtf((float)hidden),
                         .skew = writer->shape->router_skew});
    if (is_gemma4(writer)) {
        add_matrix(writer, "ffn_gate_up_exps.weight", count * 2 * width, hidden);
    } else {
        add_matrix(writer, "ffn_gate_exps.weight", count * width, hidden);
        add_matrix(writer, "ffn_up_exps.weight", count * width, hidden);
    }
    add_matrix(writer, "ffn_down_exps.weight", count * hidden, width);
    if (!is_hybrid(writer)) return;
    add_typed_matrix(writer, "ffn_gate_inp_shexp.weight", WEIGHT_F32, 1, hidden, 1);
    add_matrix(writer, "ffn_gate_shexp.weight", width, hidden);
    add_matrix(writer, "ffn_up_shexp.weight", width, hidden);
    add_matrix(writer, "ffn_down_shexp.weight", hidden, width);
}

// Left alone, the many random layers of a published shape pull all tokens one way, and the routers with them.
static bool lets_tokens_dominate(const Writer *writer) {
    return writer->shape->experts.count >= 128;
}

static void add_gemma_layer(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    int hidden = shape->hidden, width = shape->gemma.per_layer_width;
    float gain = lets_tokens_dominate(writer) ? 0.25F / (float)shape->layers : 1;
    add_vector(writer, "post_attention_norm.weight", hidden, gain, 0.2F * gain);
    add_vector(writer, "post_ffw_norm.weight", hidden, gain, 0.2F * gain);
    if (is(writer, "gemma3")) return;
    add_vector(writer, "layer_output_scale.weight", 1, 1 - 0.2F * gain, 0.1F * gain);
    if (shape->experts.count) {
        add_vector(writer, "ffn_gate_inp.scale", hidden, sqrtf((float)hidden), 0.2F * sqrtf((float)hidden));
        add_norm(writer, "ffn_down_exps.scale", shape->experts.count);
        add_norm(writer, "pre_ffw_norm_2.weight", hidden);
        add_norm(writer, "post_ffw_norm_1.weight", hidden);
        add_norm(writer, "post_ffw_norm_2.weight", hidden);
    }
    if (!width) return;
    add_matrix(writer, "inp_gate.weight", width, hidden);
    add_matrix(writer, "proj.weight", hidden, width);
    add_norm(writer, "post_norm.weight", hidden);
}

// As in published files, only a Q2_0 mix has floats here.
static void add_stream_mixer(Writer *writer, const char *stem, bool injects) {
    int wide = 4 * writer->shape->hidden, rank = writer->shape->flash.rank;
    WeightType type = writer->type == WEIGHT_Q2_0 ? WEIGHT_BF16 : writer->type;
    char name[64];
    snprintf(name, sizeof name, "%s_norm.weight", stem);
    add_norm(writer, name, wide);
    snprintf(name, sizeof name, "%s_down.weight", stem);
    add_typed_matrix(writer, name, type, rank, wide, 4);
    snprintf(name, sizeof name, "%s_up.weight", stem);
    add_typed_matrix(writer, name, type, wide, rank, 1);
    snprintf(name, sizeof name, "%s_inject.weight", stem);
    if (injects) add_typed_matrix(writer, name, type, 4, wide, 4);
}

static void add_flash_layer(Writer *writer, bool is_delta) {
    const SyntheticShape *shape = writer->shape;
    int hidden = shape->hidden, ngram_width = shape->flash.ngram_heads * shape->flash.ngram_width;
    add_stream_mixer(writer, "hc_attn", true);
    add_stream_mixer(writer, "hc_ffn", true);
    (is_delta ? add_delta : add_attention)(writer);
    add_experts(writer);
    if (!is_delta) {
        add_matrix(writer, "indexer.q_proj.weight", 4 * 128, hidden);
        add_matrix(writer, "indexer.k_proj.weight", 128, hidden);
        add_norm(writer, "indexer.q_norm.weight", 128);
        add_norm(writer, "indexer.k_norm.weight", 128);
    }
    if (writer->layer != NGRAM_LAYER) return;
    add_matrix(writer, "ple_key.weight", 4 * hidden, ngram_width);
    add_matrix(writer, "ple_value.weight", hidden, ngram_width);
    add_norm(writer, "ple_norm_key.weight", 4 * hidden);
    add_norm(writer, "ple_norm_query.weight", 4 * hidden);
    add_norm(writer, "ple_norm_conv.weight", 4 * hidden);
    add_vector(writer, "ple_conv1d.weight", 4 * hidden * 4, 0, 0.5F);
}

static void add_flash_trunk(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    add_stream_mixer(writer, "output_hc", false);
    add_typed_matrix(writer, "per_layer_token_embd.weight", WEIGHT_IQ4_NL, shape->flash.ngram_heads * NGRAM_HEAD_ROWS,
                     shape->flash.ngram_width, sqrtf((float)shape->flash.ngram_width));
}

static void add_layer(Writer *writer, bool is_delta) {
    const SyntheticShape *shape = writer->shape;
    if (shape->flash.rank) {
        add_flash_layer(writer, is_delta);
        return;
    }
    int ffn = ffn_at(shape, writer->layer);
    add_norm(writer, "attn_norm.weight", shape->hidden);
    (is_delta ? add_delta : add_attention)(writer);
    add_norm(writer, is_hybrid(writer) ? "post_attention_norm.weight" : "ffn_norm.weight", shape->hidden);
    if (ffn) {
        add_matrix(writer, "ffn_gate.weight", ffn, shape->hidden);
        add_matrix(writer, "ffn_up.weight", ffn, shape->hidden);
        add_matrix(writer, "ffn_down.weight", shape->hidden, ffn);
    }
    if (shape->experts.count) add_experts(writer);
    if (is_gemma4(writer) || is(writer, "gemma3")) add_gemma_layer(writer);
}

static void add_mamba(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    int heads = shape->nemotron.heads, width = heads * shape->nemotron.head_size;
    int channels = width + 2 * shape->nemotron.groups * shape->nemotron.state_size;
    add_matrix(writer, "ssm_in.weight", width + channels + heads, shape->hidden);
    add_matrix(writer, "ssm_out.weight", shape->hidden, width);
    add_vector(writer, "ssm_conv1d.weight", channels * 4, 0, 0.5F);
    add_vector(writer, "ssm_conv1d.bias", channels, 0, 0.3F);
    add_vector(writer, "ssm_a", heads, -1, 0.3F);
    add_vector(writer, "ssm_d", heads, 1, 0.3F);
    add_vector(writer, "ssm_dt.bias", heads, -3, 1);
    add_norm(writer, "ssm_norm.weight", width);
}

static void add_nemotron_layer(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    int hidden = shape->hidden, count = shape->experts.count, width = shape->experts.width;
    char kind = shape->nemotron.pattern[writer->layer];
    add_norm(writer, "attn_norm.weight", hidden);
    if (kind == '-') {
        add_matrix(writer, "ffn_up.weight", shape->ffn, hidden);
        add_matrix(writer, "ffn_down.weight", hidden, shape->ffn);
    } else if (kind == 'E') {
        add_typed_matrix(writer, "ffn_gate_inp.weight", WEIGHT_F32, count, hidden, 1);
        add_vector(writer, "exp_probs_b.bias", count, 3, lets_tokens_dominate(writer) ? 0.01F : 0.1F);
        add_matrix(writer, "ffn_up_exps.weight", count * width, hidden);
        add_typed_matrix(writer, "ffn_down_exps.weight", writer->type, count * hidden, width, 0.3F);
        add_matrix(writer, "ffn_up_shexp.weight", 2 * width, hidden);
        add_matrix(writer, "ffn_down_shexp.weight", hidden, 2 * width);
    } else {
        (kind == 'M' ? add_mamba : add_attention)(writer);
    }
}

static void add_gemma_trunk(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    int pairs = shape->rotated / 2, width = shape->gemma.per_layer_width;
    add_tensor(writer, "rope_freqs.weight", (Content){WEIGHT_F32, 1, pairs, .mean = 1, .still = pairs * 3 / 4});
    if (!width) return;
    add_matrix(writer, "per_layer_token_embd.weight", shape->vocabulary, shape->layers * width);
    add_matrix(writer, "per_layer_model_proj.weight", shape->layers * width, shape->hidden);
    add_norm(writer, "per_layer_proj_norm.weight", width);
}

static void add_tensors(Writer *writer) {
    const SyntheticShape *shape = writer->shape;
    bool is_mix = writer->type == WEIGHT_Q4_K || (shape->flash.rank && writer->type == WEIGHT_Q2_0);
    WeightType head_type = is_mix ? WEIGHT_Q6_K : writer->type;
    bool is_loud = lets_tokens_dominate(writer) && !shape->tied_head;
    writer->layer = -1;
    add_typed_matrix(writer, "token_embd.weight", shape->tied_head ? head_type : writer->type, shape->vocabulary,
                     shape->hidden, is_loud ? 32 * (float)shape->layers * sqrtf((float)shape->hidden) : 1);
    if (!shape->tied_head) add_typed_matrix(writer, "output.weight", head_type, shape->vocabulary, shape->hidden, 1);
    if (shape->flash.rank)
        add_flash_trunk(writer);
    else
        add_norm(writer, "output_norm.weight", shape->hidden);
    if (is_gemma4(writer)) add_gemma_trunk(writer);
    for (writer->layer = 0; writer->layer < shape->layers; writer->layer++)
        if (shape->nemotron.pattern)
            add_nemotron_layer(writer);
        else
            add_layer(writer, is_hybrid(writer) && writer->layer % 4 != 3);
}

static void add_mtp(Writer *writer) {
    int hidden = writer->shape->hidden;
    writer->layer = writer->shape->layers;
    add_layer(writer, false);
    add_matrix(writer, "nextn.eh_proj.weight", hidden, 2 * hidden);
    add_norm(writer, "nextn.enorm.weight", hidden);
    add_norm(writer, "nextn.hnorm.weight", writer->shape->flash.rank ? 4 * hidden : hidden);
    if (writer->shape->flash.rank)
        add_stream_mixer(writer, "nextn.hc_head", false);
    else
        add_norm(writer, "nextn.shared_head_norm.weight", hidden);
}

static void add_dflash_settings(Writer *writer, const SyntheticShape *model, const SyntheticDrafter *drafter) {
    add_setting(writer, "block_size", GGUF_UINT32, (uint32_t)drafter->block_size);
    add_setting(writer, "attention.sliding_window", GGUF_UINT32, (uint32_t)drafter->window);
    begin_array(writer, "attention.sliding_window_pattern", drafter->stack.layers);
    for (int i = 1; i <= drafter->stack.layers; i++)
        put_u32(&writer->metadata, drafter->selector_rank || i < drafter->stack.layers);
    begin_array(writer, "target_layers", drafter->tap_count);
    for (int i = 0; i < drafter->tap_count; i++)
        put_u32(&writer->metadata, (uint32_t)(1 + i * model->layers / drafter->tap_count));
    begin_key(writer, "tokenizer.ggml.mask_token_id", GGUF_UINT32);
    put_u32(&writer->metadata, (uint32_t)model->vocabulary - 1);
    if (!drafter->selector_rank) return;
    add_setting(writer, "attention.causal", GGUF_UINT32, 0);
    add_setting(writer, "selector_rank", GGUF_UINT32, (uint32_t)drafter->selector_rank);
    add_setting(writer, "selector_top_k", GGUF_UINT32, 16);
    add_setting(writer, "conv_kernel_size", GGUF_UINT32, 2);
    add_setting(writer, "conv_group_size", GGUF_UINT32, 16);
}

static void add_dflash(Writer *writer, const SyntheticShape *model, const SyntheticDrafter *drafter) {
    int hidden = model->hidden, rank = drafter->selector_rank;
    add_dflash_settings(writer, model, drafter);
    writer->layer = -1;
    add_matrix(writer, "fc.weight", hidden, drafter->tap_count * hidden);
    add_norm(writer, "enc.output_norm.weight", hidden);
    add_norm(writer, "output_norm.weight", hidden);
    if (rank) {
        add_matrix(writer, "selector_hidden.weight", rank, hidden);
        add_matrix(writer, "selector_predecessor.weight", model->vocabulary, rank);
        add_matrix(writer, "selector_successor.weight", model->vocabulary, rank);
    }
    if (drafter->stack.markov_rank) {
        add_matrix(writer, "markov_w1.weight", model->vocabulary, drafter->stack.markov_rank);
        add_matrix(writer, "markov_w2.weight", model->vocabulary, drafter->stack.markov_rank);
    }
    for (writer->layer = 0; writer->layer < drafter->stack.layers; writer->layer++) {
        add_layer(writer, false);
        if (!rank) continue;
        add_vector(writer, "attn_conv_base", 4 * hidden, 0.5F, 0.3F);
        add_vector(writer, "ffn_conv_base", 4 * hidden, 0.5F, 0.3F);
        add_matrix(writer, "attn_conv_proj.weight", hidden / 4, hidden);
        add_matrix(writer, "ffn_conv_proj.weight", hidden / 4, hidden);
    }
}

static void add_assistant(Writer *writer, const SyntheticShape *model) {
    add_count(writer, "nextn_predict_layers", writer->shape->layers);
    add_count(writer, "embedding_length_out", model->hidden);
    add_tensors(writer);
    writer->layer = -1;
    add_matrix(writer, "nextn.pre_projection.weight", writer->shape->hidden, 2 * model->hidden);
    add_matrix(writer, "nextn.post_projection.weight", model->hidden, writer->shape->hidden);
}

static void copy_array(Writer *writer, const Gguf *source, const char *key, uint32_t type) {
    const GgufValue *array = gguf_find(source, key);
    begin_key(writer, key, GGUF_ARRAY);
    put_u32(&writer->metadata, type);
    put_u64(&writer->metadata, gguf_array_count(array));
    for (size_t i = 0; i < gguf_array_count(array); i++) {
        if (type == GGUF_STRING)
            put_str(&writer->metadata, gguf_string_at(array, i, STR("")));
        else
            put_u32(&writer->metadata, (uint32_t)gguf_integer_at(array, i, 0));
    }
}

static void copy_tokenizer(Writer *writer, const Gguf *source) {
    static const char *const texts[] = {"tokenizer.ggml.model", "tokenizer.ggml.pre", "tokenizer.chat_template"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        begin_key(writer, texts[i], GGUF_STRING);
        put_str(&writer->metadata, gguf_string_or(gguf_find(source, texts[i]), STR("")));
    }
    copy_array(writer, source, "tokenizer.ggml.tokens", GGUF_STRING);
    copy_array(writer, source, "tokenizer.ggml.token_type", GGUF_UINT32);
    copy_array(writer, source, "tokenizer.ggml.merges", GGUF_STRING);
    begin_key(writer, "tokenizer.ggml.eos_token_id", GGUF_UINT32);
    put_u32(&writer->metadata, (uint32_t)gguf_integer_or(gguf_find(source, "tokenizer.ggml.eos_token_id"), 0));
}

static void write_aligned(FILE *file, const void *data, size_t size) {
    assert_int_equal(fwrite(data, 1, size, file), size);
    while (ftell(file) % ALIGNMENT) fputc(0, file);
}

static void write_content(FILE *file, Random *random, const Content *content) {
    int distinct = MIN(content->rows, DISTINCT_ROWS_MAX);
    Tensor tensor = random_tensor(random, content->type, distinct, content->columns, content->deviation);
    for (int i = 0; content->mean != 0 && i < content->columns; i++) ((float *)tensor.data.memory)[i] += content->mean;
    for (int i = 1; i <= content->still; i++) ((float *)tensor.data.memory)[content->columns - i] = 1e30F;
    for (int row = 0; content->skew != 0 && row < distinct; row++) {
        float *values = (float *)tensor.data.memory + (ptrdiff_t)row * content->columns;
        for (int i = 0; i < content->columns; i++) values[i] *= powf((float)(distinct - row), -content->skew);
    }
    int left = content->rows;
    for (; left > distinct; left -= distinct)
        assert_int_equal(fwrite(tensor.data.memory, tensor.stored_bytes, 1, file), 1);
    write_aligned(file, tensor.data.memory, stored_size(content, left));
    random_tensor_free(&tensor);
}

static void write_file(Writer writer, const char *path) {
    Buffer header = {0};
    buffer_append_text(&header, "GGUF");
    put_u32(&header, 3);
    put_u64(&header, writer.tensor_count);
    put_u64(&header, writer.metadata_count);
    buffer_append_str(&header, buffer_str(&writer.metadata));
    buffer_append_str(&header, buffer_str(&writer.tensors));

    FILE *file = fopen(path, "wb");
    if (!file) abort();
    write_aligned(file, header.data, header.size);
    Random random = {0};
    for (size_t i = 0; i < BUFFER_COUNT(&writer.contents, Content); i++)
        write_content(file, &random, &BUFFER_ITEMS(&writer.contents, Content)[i]);
    assert_int_equal(fclose(file), 0);
    buffer_free(&header);
    buffer_free(&writer.metadata);
    buffer_free(&writer.tensors);
    buffer_free(&writer.contents);
}

void synthetic_write(const char *path, const SyntheticShape *shape, WeightType type, bool share_bytes) {
    Writer writer = {.shape = shape, .type = type, .share_bytes = share_bytes};
    add_settings(&writer);
    add_tensors(&writer);
    write_file(writer, path);
}

void synthetic_write_with_tokenizer(const char *path, SyntheticShape shape, WeightType type, const Gguf *source) {
    shape.vocabulary = MAX(shape.vocabulary, (int)gguf_array_count(gguf_find(source, "tokenizer.ggml.tokens")));
    Writer writer = {.shape = &shape, .type = type};
    add_settings(&writer);
    copy_tokenizer(&writer, source);
    add_tensors(&writer);
    write_file(writer, path);
}

void synthetic_write_drafter(const char *path, const SyntheticShape *model, const SyntheticDrafter *drafter,
                             WeightType type, bool share_bytes) {
    bool is_assistant = strcmp(drafter->stack.architecture, "gemma4-assistant") == 0;
    bool is_mtp = !is_assistant && strcmp(drafter->stack.architecture, "dflash") != 0;
    Writer writer = {.shape = is_mtp ? model : &drafter->stack, .type = type, .share_bytes = share_bytes};
    add_settings(&writer);
    if (is_mtp)
        add_mtp(&writer);
    else if (is_assistant)
        add_assistant(&writer, model);
    else
        add_dflash(&writer, model, drafter);
    write_file(writer, path);
}

static void add_module(Writer *writer, const char *module, int outputs, int inputs, bool has_bias) {
    char name[96];
    snprintf(name, sizeof name, "%s.weight", module);
    if (inputs)
        add_typed_matrix(writer, name, inputs % 32 ? WEIGHT_F16 : writer->type, outputs, inputs, 1);
    else
        add_norm(writer, name, outputs);
    snprintf(name, sizeof name, "%s.bias", module);
    if (has_bias) add_vector(writer, name, outputs, 0, 0.3F);
}

static void add_tower_layer(Writer *writer, const SyntheticTower *tower, int layer) {
    static const char *const bounds[] = {"input_min", "input_max", "output_min", "output_max"};
    bool is_gemma = strcmp(tower->projector, "gemma4v") == 0, is_qwen = tower->projector[0] == 'q';
    int width = tower->width, ffn = tower->ffn, head = is_gemma ? width / tower->heads : 0, apart = is_qwen ? 0 : width;
    const struct {
        const char *name;
        int outputs, inputs; // a norm has no inputs, and what this tower lacks no outputs
    } modules[] = {
        {"ln1", width, 0},
        {"attn_qkv", is_qwen * 3 * width, width},
        {"attn_q", apart, width},
        {"attn_k", apart, width},
        {"attn_v", apart, width},
        {"attn_k_norm", head, 0},
        {"attn_out", width, width},
        {"attn_post_norm", is_gemma * width, 0},
        {"ln2", width, 0},
        {"ffn_gate", is_gemma * ffn, width},
        {"ffn_up", ffn, width},
        {"ffn_down", width, ffn},
        {"ffn_post_norm", is_gemma * width, 0},
    };
    char name[80];
    for (size_t i = 0; i < COUNT_OF(modules); i++) {
        snprintf(name, sizeof name, "v.blk.%d.%s", layer, modules[i].name);
        if (modules[i].outputs) add_module(writer, name, modules[i].outputs, modules[i].inputs, !is_gemma);
        for (size_t k = 0; tower->clamps && modules[i].outputs && modules[i].inputs && k < COUNT_OF(bounds); k++) {
            snprintf(name, sizeof name, "v.blk.%d.%s.%s", layer, modules[i].name, bounds[k]);
            add_vector(writer, name, 1, k % 2 ? 1.5F : -1.5F, 0.1F);
        }
    }
    snprintf(name, sizeof name, "v.blk.%d.attn_q_norm.weight", layer);
    if (head) add_vector(writer, name, head, 1 / sqrtf((float)head), 0.02F);
}

static void add_tower_ends(Writer *writer, const SyntheticTower *tower) {
    int width = tower->width, merged = tower->merged_side * tower->merged_side * width, side = tower->image_side / 16;
    bool is_embedder = strcmp(tower->projector, "gemma4uv") == 0, is_gemma = tower->projector[0] == 'g';
    int pixels = 3 * 16 * 16 * (is_embedder ? tower->merged_side * tower->merged_side : 1);
    add_module(writer, "v.patch_embd", width, pixels, is_embedder || !is_gemma);
    add_tensor(writer, "v.position_embd.weight",
               (Content){WEIGHT_F32, is_gemma ? 2 * tower->image_side : side * side, width, .deviation = 0.5F});
    if (is_embedder) {
        add_module(writer, "v.patch_norm.1", pixels, 0, true);
        add_module(writer, "v.patch_norm.2", width, 0, true);
        add_module(writer, "v.patch_norm.3", width, 0, true);
    } else if (is_gemma && !tower->clamps) {
        add_vector(writer, "v.std_bias", width, 0, 3);
        add_norm(writer, "v.std_scale", width);
    }
    if (is_gemma) {
        add_module(writer, "mm.input_projection", tower->output_width, width, false);
        return;
    }
    add_module(writer, "v.post_ln", width, 0, true);
    if (tower->projector[0] != 'q') {
        add_module(writer, "mm.model.fc", tower->output_width, merged, false);
        return;
    }
    add_matrix(writer, "v.patch_embd.weight.1", width, pixels);
    add_module(writer, "mm.0", merged, merged, true);
    add_module(writer, "mm.2", tower->output_width, merged, true);
}

void synthetic_write_tower(const char *path, const SyntheticTower *tower, WeightType type) {
    Writer writer = {.shape = &(SyntheticShape){.architecture = "clip.vision"}, .type = type, .layer = -1};
    begin_key(&writer, "general.architecture", GGUF_STRING);
    put_string(&writer.metadata, "clip");
    begin_key(&writer, "clip.projector_type", GGUF_STRING);
    put_string(&writer.metadata, tower->projector);
    add_count(&writer, "block_count", tower->layers);
    add_count(&writer, "embedding_length", tower->width);
    add_count(&writer, "feed_forward_length", tower->ffn);
    add_count(&writer, "attention.head_count", tower->heads);
    add_count(&writer, "patch_size", 16);
    add_count(&writer, "image_size", tower->image_side);
    add_count(&writer, "spatial_merge_size", tower->merged_side);
    add_count(&writer, "projection_dim", tower->output_width);
    add_tower_ends(&writer, tower);
    for (int layer = 0; layer < tower->layers; layer++) add_tower_layer(&writer, tower, layer);
    write_file(writer, path);
}
