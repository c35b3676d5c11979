#include "model/blocks/blocks.h"

#include "formats/tensor_view.h"
#include "model/blocks/experts.h"
#include "model/blocks/rope.h"

#include <math.h>
#include <stdlib.h>

// In a model with residual streams, their mixers do the work of these norms.
static Norm load_residual_norm(Loader *loader, TensorName name) {
    return loader->config->stream_rank ? (Norm){0} : load_norm(loader, name, loader->config->hidden_size);
}

Trunk load_trunk(Loader *loader, bool gates_attention) {
    const Config *config = loader->config;
    int vocabulary = config->vocabulary, hidden = config->hidden_size;
    Trunk trunk = {.residual = loader_rows(loader, ROWS_RESIDUAL, hidden), .sees = loader->sees};
    loader_enter_trunk(loader);
    trunk.head_weights =
        loader_matrix(loader, (TensorName){"token_embd.weight", "embed_tokens.weight"}, vocabulary, hidden);
    trunk.embedding = (config->tied_head ? loader_hand_over : loader_hand_over_table)(loader, &trunk.head_weights);
    trunk.head.norm = load_residual_norm(loader, (TensorName){"output_norm.weight", "norm.weight"});
    loader_enter_head(loader);
    if (!config->tied_head)
        trunk.head_weights = loader_matrix(loader, (TensorName){"output.weight", "lm_head.weight"}, vocabulary, hidden);
    trunk.head.matrix = config->tied_head ? trunk.embedding : loader_hand_over(loader, &trunk.head_weights);
    trunk.head.cap = config->logit_cap;
    trunk.attention = load_shared_attention(loader, gates_attention);
    if (config->ffn_size) trunk.ffn_hidden = loader_rows(loader, ROWS_OPERAND, config->ffn_size);
    return trunk;
}

void trunk_scale_embedding(Trunk *trunk, float scale) {
    trunk->scales_embedding = true;
    trunk->scale_embedding = (RowSum){{{.input = trunk->residual, .scale = scale}}, trunk->residual};
}

Norm load_input_norm(Loader *loader) {
    return load_residual_norm(loader, (TensorName){"attn_norm.weight", "input_layernorm.weight"});
}

void load_projection_part(Loader *loader, Projection *projection, TensorName name, int outputs, Rows *output) {
    Tensor part = loader_matrix(loader, name, outputs, loader->config->hidden_size);
    part.is_projection_part = true;
    projection->parts[projection->part_count].matrix = loader_hand_over(loader, &part);
    projection->parts[projection->part_count++].output = output;
}

static int query_width(const Attention *attention) {
    return attention->query_heads * attention->head_size * (attention->gated ? 2 : 1);
}

static Attention create_attention(Loader *loader, int kv_heads, int head_size, Rope rope, bool gated) {
    Attention attention = {
        .query_heads = loader->config->query_heads,
        .kv_heads = kv_heads,
        .head_size = head_size,
        .scale = 1 / sqrtf((float)head_size),
        .gated = gated,
        .rope = rope,
    };
    attention.queries = loader_rows(loader, ROWS_PROJECTED, query_width(&attention));
    attention.keys = loader_rows(loader, ROWS_PROJECTED, kv_heads * head_size);
    attention.values = loader_rows(loader, ROWS_PROJECTED, kv_heads * head_size);
    attention.output = loader_rows(loader, ROWS_OPERAND, attention.query_heads * head_size);
    return attention;
}

Attention load_shared_attention(Loader *loader, bool gated) {
    return create_attention(loader, loader->config->kv_heads, loader->config->head_size, load_rope(loader), gated);
}

Attention load_window_attention(Loader *loader) {
    const Config *config = loader->config;
    Attention attention =
        create_attention(loader, config->window.kv_heads, config->window.head_size, load_window_rope(loader), false);
    attention.window = config->window.size;
    attention.sees_whole_images = loader->sees && config->sees_whole_images;
    return attention;
}

static const TensorName FUSED_WEIGHT = {"attn_qkv.weight", NULL}, FUSED_BIAS = {"attn_qkv.bias", NULL};

// A GGUF file may stack the three matrices in one, even in a layer that needs only the first.
static Projection load_fused_attention_input(Loader *loader, const Attention *attention, AttentionInputs inputs) {
    int kv_width = attention->kv_heads * attention->head_size, whole = query_width(attention) + 2 * kv_width;
    Rows *const outputs[] = {attention->queries, attention->keys, attention->values};
    Projection input = {.norm = load_input_norm(loader)};
    Tensor fused = loader_matrix(loader, FUSED_WEIGHT, whole, loader->config->hidden_size);
    bool has_bias = loader_find(loader, FUSED_BIAS) != NULL;
    float *biases = has_bias && loader->backend ? loader_borrow(loader, (size_t)whole * sizeof *biases) : NULL;
    if (has_bias) loader_read_floats(loader, FUSED_BIAS, whole, biases);
    for (int i = 0, first = 0; i < (int)inputs && !loader->failed; i++) {
        int width = i ? kv_width : query_width(attention);
        Tensor view = tensor_view_rows(&fused, first, width);
        input.parts[i].matrix = loader_hand_over(loader, &view);
        input.parts[i].bias = biases ? loader_vector(loader, biases + first, width) : NULL;
        input.parts[i].output = outputs[i];
        input.part_count++;
        first += width;
    }
    free(biases);
    return input;
}

static Projection load_attention_input(Loader *loader, const Attention *attention, AttentionInputs inputs) {
    if (loader->is_gguf && loader_find(loader, FUSED_WEIGHT))
        return load_fused_attention_input(loader, attention, inputs);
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
    for (size_t i = 0; i < inputs; i++) {
        load_projection_part(loader, &input, parts[i].weight, parts[i].width, parts[i].rows);
        if (loader_find(loader, parts[i].bias))
            input.parts[i].bias = load_vector(loader, parts[i].bias, parts[i].width);
    }
    return input;
}

AttentionBlock load_attention_weights(Loader *loader, const Attention *shared, AttentionInputs inputs,
                                      bool norms_heads) {
    int head_size = shared->head_size;
    AttentionBlock block = {.input = load_attention_input(loader, shared, inputs), .attention = *shared};
    Attention *attention = &block.attention;
    if (inputs == PROJECTS_QUERIES) attention->keys = NULL;
    if (inputs != PROJECTS_ALL) attention->values = attention->keys;
    if (norms_heads)
        attention->query_norm =
            load_norm(loader, (TensorName){"attn_q_norm.weight", "self_attn.q_norm.weight"}, head_size);
    if (norms_heads && inputs != PROJECTS_QUERIES)
        attention->key_norm =
            load_norm(loader, (TensorName){"attn_k_norm.weight", "self_attn.k_norm.weight"}, head_size);
    block.output = load_matrix(loader, (TensorName){"attn_output.weight", "self_attn.o_proj.weight"},
                               loader->config->hidden_size, shared->query_heads * head_size);
    loader_refuse(loader, (TensorName){"attn_output.bias", "self_attn.o_proj.bias"});
    return block;
}

AttentionBlock load_attention_block(Loader *loader, const Attention *shared, bool norms_heads) {
    return load_attention_weights(loader, shared, PROJECTS_ALL, norms_heads);
}

StoreBlock store_block(const AttentionBlock *block, Norm norm) {
    StoreBlock store = {.input = {.norm = norm, .part_count = 2}, .attention = block->attention};
    store.input.parts[0] = block->input.parts[1];
    store.input.parts[1] = block->input.parts[2];
    store.attention.only_stores = true;
    store.attention.sees_ahead = false;
    store.attention.blocks = store.attention.queries = store.attention.output = NULL;
    return store;
}

FeedForwardBlock load_dense_block(Loader *loader, Norm norm, int width, Rows *hidden) {
    int narrow = loader->config->hidden_size;
    FeedForwardBlock block = {.input = {.norm = norm, .output = hidden}};
    block.input.gate = load_matrix(loader, (TensorName){"ffn_gate.weight", "mlp.gate_proj.weight"}, width, narrow);
    block.input.up = load_matrix(loader, (TensorName){"ffn_up.weight", "mlp.up_proj.weight"}, width, narrow);
    block.output = load_matrix(loader, (TensorName){"ffn_down.weight", "mlp.down_proj.weight"}, narrow, width);
    loader_refuse(loader, (TensorName){"ffn_down.bias", "mlp.down_proj.bias"});
    return block;
}

static Moe load_qwen_moe(Loader *loader, Norm norm) {
    int narrow = loader->config->hidden_size, width = loader->config->experts.shared_width;
    ExpertNames names = {"mlp.gate.weight", "mlp.experts", "mlp.switch_mlp",
                         .shared_gate = width ? "mlp.shared_expert_gate.weight" : NULL};
    Moe moe = load_moe(loader, &names);
    moe.norm = moe.router_norm = norm;
    if (!width) return moe;
    loader->in_moe = true;
    moe.shared.gate =
        load_matrix(loader, (TensorName){"ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight"}, width, narrow);
    moe.shared.up =
        load_matrix(loader, (TensorName){"ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight"}, width, narrow);
    moe.shared.down =
        load_matrix(loader, (TensorName){"ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight"}, narrow, width);
    loader->in_moe = false;
    return moe;
}

FeedForwardBlock load_feed_forward_block(Loader *loader, const char *gguf_norm_name, bool has_experts, Rows *hidden) {
    const Config *config = loader->config;
    Norm norm = load_residual_norm(loader, (TensorName){gguf_norm_name, "post_attention_layernorm.weight"});
    if (has_experts) return (FeedForwardBlock){.has_experts = true, .moe = load_qwen_moe(loader, norm)};
    return load_dense_block(loader, norm, config->ffn_size, hidden);
}

void feed_forward(Pass *pass, const FeedForwardBlock *block, Rows *residual) {
    if (block->has_experts) {
        op_mix_experts(pass, residual, &block->moe);
    } else {
        op_project_gated(pass, residual, &block->input);
        op_project_add(pass, block->input.output, block->output, residual);
    }
}
