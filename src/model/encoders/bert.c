// BERT, and two relatives. XLM-R's positions begin after its padding token's, and its reranker's head has other names.
// nomic has RoPE in place of learned positions, and SwiGLU in place of GELU. All norm after each block, not before it.
#include "formats/tensor_view.h"
#include "model/blocks/modules.h"
#include "model/config/config_gguf.h"
#include "model/config/config_json.h"
#include "model/encoders/network.h"

#include <stdio.h>
#include <stdlib.h>

extern const EncoderFamily encoder_bert, encoder_xlm_roberta, encoder_nomic_bert;

enum { NOMIC_CONTEXT = 2048, TYPES_MAX = 64, TAPS_WIDTH = 16 };

typedef struct {
    Projection qkv;
    const Matrix *attention_output;
    LayerNorm attention_norm;
    Projection up;         // with GELU, or else
    GatedProjection gated; // with SwiGLU
    const Matrix *down;
    LayerNorm ffn_norm;
} BertLayer;

typedef struct {
    const Matrix *embedding;
    LayerNorm embedding_norm;
    Attention attention;
    Rows *hidden;
    BertLayer layers[];
} Bert;

static void forward(const void *model, Pass *pass) {
    const Encoder *encoder = model;
    const Bert *bert = encoder->network;
    Rows *residual = encoder->residual;

    encoder_find_positions(encoder, pass);
    op_embed(pass, bert->embedding, residual);
    encoder_add_positions(encoder, pass);
    op_layer_norm(pass, residual, &bert->embedding_norm);
    for (const BertLayer *layer = bert->layers; layer < bert->layers + encoder->config.layers; layer++) {
        op_project(pass, residual, &layer->qkv);
        op_attend_spans(pass, &bert->attention);
        op_project_add(pass, bert->attention.output, layer->attention_output, residual);
        op_layer_norm(pass, residual, &layer->attention_norm);

        if (layer->gated.gate)
            op_project_gated(pass, residual, &layer->gated);
        else
            op_project_gelu(pass, residual, &layer->up);
        op_project_add(pass, bert->hidden, layer->down, residual);
        op_layer_norm(pass, residual, &layer->ffn_norm);
        encoder_end_layer(encoder, pass, (int)(layer - bert->layers));
    }
    encoder_pool(encoder, pass);
}

// Loading.

typedef struct {
    TensorName embedding_norm, attention_output, attention_norm, down, ffn_norm;
    const char *layers;
} ModuleNames;

static const ModuleNames BERT_NAMES = {
    .embedding_norm = {"token_embd_norm", "embeddings.LayerNorm"},
    .attention_output = {"attn_output", "attention.output.dense"},
    .attention_norm = {"attn_output_norm", "attention.output.LayerNorm"},
    .down = {"ffn_down", "output.dense"},
    .ffn_norm = {"layer_output_norm", "output.LayerNorm"},
    .layers = "encoder.layer",
};
static const ModuleNames NOMIC_NAMES = {
    .embedding_norm = {"token_embd_norm", "emb_ln"},
    .attention_output = {"attn_output", "attn.out_proj"},
    .attention_norm = {"attn_output_norm", "norm1"},
    .down = {"ffn_down", "mlp.fc2"},
    .ffn_norm = {"layer_output_norm", "norm2"},
    .layers = "encoder.layers",
};
static const TensorName WORDS = {"token_embd.weight", "embeddings.word_embeddings.weight"};

static void load_bert_inputs(Loader *loader, const Bert *bert, BertLayer *layer) {
    int width = loader->config->hidden_size;
    const Attention *attention = &bert->attention;
    load_biased_part(loader, &layer->qkv, (TensorName){"attn_q", "attention.self.query"}, width, attention->queries);
    load_biased_part(loader, &layer->qkv, (TensorName){"attn_k", "attention.self.key"}, width, attention->keys);
    load_biased_part(loader, &layer->qkv, (TensorName){"attn_v", "attention.self.value"}, width, attention->values);
    load_biased_part(loader, &layer->up, (TensorName){"ffn_up", "intermediate.dense"}, loader->config->ffn_size,
                     bert->hidden);
}

static void load_nomic_inputs(Loader *loader, const Bert *bert, BertLayer *layer) {
    int width = loader->config->hidden_size, ffn = loader->config->ffn_size;
    Rows *const outputs[] = {bert->attention.queries, bert->attention.keys, bert->attention.values};
    Tensor fused = loader_matrix(loader, (TensorName){"attn_qkv.weight", "attn.Wqkv.weight"}, 3 * width, width);
    for (int i = 0; i < 3 && !loader->failed; i++, layer->qkv.part_count++) {
        Tensor view = tensor_view_rows(&fused, i * width, width);
        layer->qkv.parts[i].matrix = loader_hand_over(loader, &view);
        layer->qkv.parts[i].output = outputs[i];
    }
    layer->gated = (GatedProjection){.output = bert->hidden, .activation = ACTIVATION_SILU};
    layer->gated.gate = load_matrix(loader, (TensorName){"ffn_gate.weight", "mlp.fc12.weight"}, ffn, width);
    layer->gated.up = load_matrix(loader, (TensorName){"ffn_up.weight", "mlp.fc11.weight"}, ffn, width);
    loader_refuse(loader, (TensorName){"attn_qkv.bias", "attn.Wqkv.bias"});
    loader_refuse(loader, (TensorName){"ffn_up.bias", "mlp.fc11.bias"});
}

// The matmul that ends a block, and the norm after it, which adds the matmul's bias.
static const Matrix *load_block_end(Loader *loader, TensorName module, int inputs, TensorName norm_module,
                                    LayerNorm *norm) {
    int width = loader->config->hidden_size;
    const Vector *bias = loader_find(loader, BIAS_OF(module)) ? load_vector(loader, BIAS_OF(module), width) : NULL;
    *norm = load_layer_norm(loader, norm_module, bias);
    return load_matrix(loader, WEIGHT_OF(module), width, inputs);
}

// GGUF's converter has already cut XLM-R's unused rows off the positions.
static void load_positions(Encoder *encoder, Loader *loader) {
    Config *config = &encoder->config;
    TensorName types = {"token_types.weight", "embeddings.token_type_embeddings.weight"};
    const Tensor *stored = loader_find(loader, types);
    encoder->type_count = stored ? (int)MIN(stored->rows, TYPES_MAX) : 0;
    int skipped = config->own ? *(const int *)config->own : 0, width = config->hidden_size;
    int position_count = encoder->family == &encoder_nomic_bert ? 0 : config->context + skipped;
    encoder->first_position = position_count ? encoder->type_count + skipped : -1;
    size_t type_values = (size_t)encoder->type_count * width, count = type_values + (size_t)position_count * width;
    if (count == 0) return;
    if (count > INT32_MAX && !loader->failed) {
        error_set(loader->error, STATUS_TOO_LARGE, "a table of %d positions by %d is too large", position_count, width);
        loader->failed = true;
    }

    TensorName positions = {"position_embd.weight", "embeddings.position_embeddings.weight"};
    float *table = loader->backend ? loader_borrow(loader, count * sizeof *table) : NULL;
    if (stored) loader_read_matrix(loader, types, encoder->type_count, width, table);
    if (position_count)
        loader_read_matrix(loader, positions, position_count, width, table ? table + type_values : NULL);
    encoder->positions.table = loader_vector(loader, table, (int)count);
    encoder->positions.taps = loader_rows(loader, ROWS_RESIDUAL, TAPS_WIDTH);
    free(table);
}

static void load_head(Encoder *encoder, Loader *loader) {
    int width = loader->config->hidden_size;
    bool has_pooler = encoder->family != &encoder_xlm_roberta;
    TensorName dense = {"cls", has_pooler ? "pooler.dense" : "classifier.dense"};
    TensorName output = {"cls.output", has_pooler ? "classifier" : "classifier.out_proj"};
    (has_pooler ? loader_enter_trunk : loader_enter_head)(loader);
    if (!loader->failed && loader->is_gguf && !loader_find(loader, WEIGHT_OF(dense))) {
        error_set(loader->error, STATUS_UNSUPPORTED,
                  "this reranker lost its pooler when it was converted to GGUF, so its scores would be wrong; use its "
                  "safetensors");
        loader->failed = true;
    }
    encoder->head.dense = load_host_floats(loader, WEIGHT_OF(dense), width, width);
    encoder->head.dense_bias = load_host_floats(loader, BIAS_OF(dense), 1, width);
    loader_enter_head(loader);
    const Tensor *labels = loader_find(loader, WEIGHT_OF(output));
    if (!loader->failed && labels && labels->rows != 1) {
        error_set(loader->error, STATUS_UNSUPPORTED,
                  "this is a classifier with %lld labels, but a reranker has one score", (long long)labels->rows);
        loader->failed = true;
    }
    encoder->head.output = load_host_floats(loader, WEIGHT_OF(output), 1, width);
    encoder->head.bias = load_host_floats(loader, BIAS_OF(output), 1, 1);
}

static void find_trunk(Loader *loader) {
    static const char *const prefixes[] = {"bert.", "roberta.", "nomic_bert.", ""};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        loader->trunk_prefix = prefixes[i];
        loader_enter_trunk(loader);
        if (loader_find(loader, WORDS)) return;
    }
}

static void load(Encoder *encoder, Loader *loader) {
    const Config *config = loader->config;
    bool is_nomic = encoder->family == &encoder_nomic_bert;
    const ModuleNames *names = is_nomic ? &NOMIC_NAMES : &BERT_NAMES;
    Bert *bert = loader_allocate(loader, sizeof *bert + (size_t)config->layers * sizeof(BertLayer));
    if (!bert) return;
    encoder->network = bert;
    find_trunk(loader);
    bert->embedding = load_matrix(loader, WORDS, config->vocabulary, config->hidden_size);
    load_positions(encoder, loader);
    bert->embedding_norm = load_layer_norm(loader, names->embedding_norm, NULL);
    bert->attention = load_shared_attention(loader, false);
    bert->attention.sees_ahead = true;
    if (!is_nomic) bert->attention.rope = (Rope){0};
    bert->hidden = loader_rows(loader, ROWS_OPERAND, config->ffn_size);

    for (int i = 0; i < config->layers; i++) {
        BertLayer *layer = &bert->layers[i];
        snprintf(loader->prefix, sizeof loader->prefix, "%s%s.%d.", loader->trunk_prefix,
                 loader->is_gguf ? "blk" : names->layers, i);
        (is_nomic ? load_nomic_inputs : load_bert_inputs)(loader, bert, layer);
        layer->attention_output = load_block_end(loader, names->attention_output, config->hidden_size,
                                                 names->attention_norm, &layer->attention_norm);
        layer->down = load_block_end(loader, names->down, config->ffn_size, names->ffn_norm, &layer->ffn_norm);
    }
    if (encoder->info.purpose == PURPOSE_RERANKING) load_head(encoder, loader);
}

// Settings.

static bool require_text(const Json *text, const char *key, const char *usual, Error *error) {
    Str found = json_string_or(json_get(text, key), str_from(usual));
    return str_is(found, usual) ||
           FAIL(error, STATUS_UNSUPPORTED, "%s \"%.*s\" is not supported", key, STR_ARGS(found));
}

static bool read_bert_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    (void)checkpoint;
    config->epsilon = (float)setting_number(text, "layer_norm_eps", 1e-12);
    return require_text(text, "hidden_act", "gelu", error) &&
           require_text(text, "position_embedding_type", "absolute", error) &&
           config_refuse_flag(text, "is_decoder", error);
}

// Its own setting is the first row of the positions that it uses.
static bool read_xlm_roberta_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    int padding = setting_count(text, "pad_token_id", 1);
    if (!config_check_range("padding token", padding, 0, config->context - 1.0, error)) return false;
    *(int *)config->own = padding + 1;
    config->context -= padding + 1;
    return read_bert_json(checkpoint, text, config, error);
}

// The published files have GPT-2's names for the settings, and transformers writes BERT's.
static bool read_nomic_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    (void)checkpoint;
    config->layers = setting_count(text, "n_layer", config->layers);
    config->hidden_size = setting_count(text, "n_embd", config->hidden_size);
    config->ffn_size = setting_count(text, "n_inner", config->ffn_size);
    config->query_heads = config->kv_heads = setting_count(text, "n_head", config->query_heads);
    config->head_size = config->rope.dimensions = config->hidden_size / MAX(config->query_heads, 1);
    config->context = setting_count(text, "max_trained_positions", config->context);
    config->rope.base = setting_number(text, "rotary_emb_base", config->rope.base);
    config->epsilon = (float)setting_number(text, "layer_norm_epsilon", setting_number(text, "layer_norm_eps", 1e-12));
    if (setting_number(text, "moe_every_n_layers", 0) != 0 || setting_number(text, "rotary_emb_fraction", 1) != 1)
        return FAIL(error, STATUS_UNSUPPORTED, "nomic models with experts, or without whole RoPE, are not supported");
    return require_text(text, "activation_function", "swiglu", error) && config_require_silu(text, error) &&
           config_refuse_flag(text, "prenorm", error) && config_refuse_flag(text, "rotary_emb_interleaved", error);
}

static bool read_gguf(const Checkpoint *checkpoint, Config *config, Error *error) {
    (void)error;
    config->epsilon = (float)section_number(config_section(checkpoint, config), "attention.layer_norm_epsilon", 0);
    return true;
}

static const Family family_bert = {
    .name = "bert", .gguf_architecture = "bert", .read_json = read_bert_json, .read_gguf = read_gguf};
// GGUF calls it BERT, and holds it in BERT's form.
static const Family family_xlm_roberta = {.name = "xlm-roberta",
                                          .model_types = {"xlm-roberta"},
                                          .gguf_architecture = "bert",
                                          .own_config_size = sizeof(int),
                                          .read_json = read_xlm_roberta_json};
static const Family family_nomic_bert = {.name = "nomic-bert",
                                         .model_types = {"nomic_bert"},
                                         .gguf_architecture = "nomic-bert",
                                         .defaults = {.context = NOMIC_CONTEXT, .rope_base = 1000},
                                         .read_json = read_nomic_json,
                                         .read_gguf = read_gguf};

const EncoderFamily encoder_bert = {&family_bert, POOLING_MEAN, POOLING_FIRST, load, forward};
const EncoderFamily encoder_xlm_roberta = {&family_xlm_roberta, POOLING_MEAN, POOLING_FIRST, load, forward};
const EncoderFamily encoder_nomic_bert = {&family_nomic_bert, POOLING_MEAN, POOLING_FIRST, load, forward};
