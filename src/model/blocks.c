#include "model/blocks.h"

#include "model/rope.h"

#include <math.h>

Trunk load_trunk(Loader *loader, bool gates_attention) {
    const Config *config = loader->config;
    int vocabulary = config->vocabulary, hidden = config->hidden_size;
    Trunk trunk = {.residual = loader_rows(loader, ROWS_RESIDUAL, hidden)};
    loader_enter_trunk(loader);
    trunk.embedding = load_matrix(loader, (TensorName){"token_embd.weight", "embed_tokens.weight"}, vocabulary, hidden);
    trunk.head.norm = load_norm(loader, (TensorName){"output_norm.weight", "norm.weight"}, hidden);
    loader_enter_head(loader);
    trunk.head.matrix = config->tied_head
                            ? trunk.embedding
                            : load_matrix(loader, (TensorName){"output.weight", "lm_head.weight"}, vocabulary, hidden);
    trunk.attention = load_shared_attention(loader, gates_attention);
    trunk.ffn_hidden = loader_rows(loader, ROWS_OPERAND, config->ffn_size);
    return trunk;
}

Norm load_input_norm(Loader *loader) {
    return load_norm(loader, (TensorName){"attn_norm.weight", "input_layernorm.weight"}, loader->config->hidden_size);
}

void load_projection_part(Loader *loader, Projection *projection, TensorName name, int outputs, Rows *output) {
    projection->parts[projection->part_count].matrix = load_matrix(loader, name, outputs, loader->config->hidden_size);
    projection->parts[projection->part_count++].output = output;
}

static int query_width(const Attention *attention) {
    return attention->query_heads * attention->head_size * (attention->gated ? 2 : 1);
}

Attention load_shared_attention(Loader *loader, bool gated) {
    const Config *config = loader->config;
    Attention attention = {
        .query_heads = config->query_heads,
        .kv_heads = config->kv_heads,
        .head_size = config->head_size,
        .scale = 1 / sqrtf((float)config->head_size),
        .gated = gated,
        .rope = load_rope(loader),
    };
    attention.queries = loader_rows(loader, ROWS_PROJECTED, query_width(&attention));
    attention.keys = loader_rows(loader, ROWS_PROJECTED, config->kv_heads * config->head_size);
    attention.values = loader_rows(loader, ROWS_PROJECTED, config->kv_heads * config->head_size);
    attention.output = loader_rows(loader, ROWS_OPERAND, config->query_heads * config->head_size);
    return attention;
}

static Projection load_attention_input(Loader *loader, const Attention *attention) {
    int kv_width = attention->kv_heads * attention->head_size;
    const struct {
        TensorName weight, bias;
        int width;
        Rows *rows;
    } parts[] = {
        {{"attn_q.weight", "self_attn.q_proj.weight"},
         {"attn_q.bias", "self_attn.q_proj.bias"},
         query_width(attention),
         attention->queries},
        {{"attn_k.weight", "self_attn.k_proj.weight"},
         {"attn_k.bias", "self_attn.k_proj.bias"},
         kv_width,
         attention->keys},
        {{"attn_v.weight", "self_attn.v_proj.weight"},
         {"attn_v.bias", "self_attn.v_proj.bias"},
         kv_width,
         attention->values},
    };
    Projection input = {.norm = load_input_norm(loader)};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        load_projection_part(loader, &input, parts[i].weight, parts[i].width, parts[i].rows);
        if (loader_find(loader, parts[i].bias))
            input.parts[i].bias = load_vector(loader, parts[i].bias, parts[i].width);
    }
    return input;
}

AttentionBlock load_attention_block(Loader *loader, const Attention *shared, bool norms_heads) {
    int head_size = shared->head_size;
    AttentionBlock block = {.input = load_attention_input(loader, shared), .attention = *shared};
    block.attention.layer = loader->info->attention_layers++;
    if (norms_heads) {
        block.attention.query_norm =
            load_norm(loader, (TensorName){"attn_q_norm.weight", "self_attn.q_norm.weight"}, head_size);
        block.attention.key_norm =
            load_norm(loader, (TensorName){"attn_k_norm.weight", "self_attn.k_norm.weight"}, head_size);
    }
    block.output = load_matrix(loader, (TensorName){"attn_output.weight", "self_attn.o_proj.weight"},
                               loader->config->hidden_size, shared->query_heads * head_size);
    loader_refuse(loader, (TensorName){"attn_output.bias", "self_attn.o_proj.bias"});
    return block;
}

FeedForwardBlock load_feed_forward_block(Loader *loader, const char *gguf_norm_name, Rows *hidden) {
    int narrow = loader->config->hidden_size, wide = loader->config->ffn_size;
    FeedForwardBlock block = {.input.output = hidden};
    block.input.norm = load_norm(loader, (TensorName){gguf_norm_name, "post_attention_layernorm.weight"}, narrow);
    block.input.gate = load_matrix(loader, (TensorName){"ffn_gate.weight", "mlp.gate_proj.weight"}, wide, narrow);
    block.input.up = load_matrix(loader, (TensorName){"ffn_up.weight", "mlp.up_proj.weight"}, wide, narrow);
    block.output = load_matrix(loader, (TensorName){"ffn_down.weight", "mlp.down_proj.weight"}, narrow, wide);
    loader_refuse(loader, (TensorName){"ffn_down.bias", "mlp.down_proj.bias"});
    return block;
}
