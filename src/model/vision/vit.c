// The vision transformer of SmolVLM and of Qwen: learned positions, and layers that norm before each block. SmolVLM's
// has tiles of one size and projects with one matrix. Qwen's takes any size, rotates by the grid, and merges by an MLP.
#include "formats/tensor_view.h"
#include "model/vision/network.h"

#include <stdlib.h>

// A block's last bias is added by the norm that follows it.
typedef struct {
    LayerNorm attention_norm;
    Projection qkv;
    const Matrix *attention_output;
    LayerNorm ffn_norm;
    Projection up;
    const Matrix *down;
} VitLayer;

typedef struct {
    Projection patches;
    Attention attention;
    Rows *normed, *hidden, *merged;
    LayerNorm last_norm;
    Projection merger;           // into the output, or with GELU into the rows that `merger_output` reads
    const Matrix *merger_output; // may be NULL
    VitLayer layers[];
} Vit;

static void vision(const void *model, Pass *pass) {
    const Tower *tower = model;
    const Vit *vit = tower->network;
    Rows *residual = tower->residual;

    tower_take_pixels(tower, pass);
    op_project(pass, tower->pixels, &vit->patches);
    tower_add_positions(tower, pass);
    for (const VitLayer *layer = vit->layers; layer < vit->layers + tower->settings.stack.layers; layer++) {
        op_layer_norm(pass, residual, &layer->attention_norm);
        op_project(pass, vit->normed, &layer->qkv);
        op_attend_spans(pass, &vit->attention);
        op_project_add(pass, vit->attention.output, layer->attention_output, residual);

        op_layer_norm(pass, residual, &layer->ffn_norm);
        op_project_gelu(pass, vit->normed, &layer->up);
        op_project_add(pass, vit->hidden, layer->down, residual);
        tower_pause(tower, pass);
    }
    op_layer_norm(pass, residual, &vit->last_norm);
}

static void projector(const void *model, Pass *pass) {
    const Tower *tower = model;
    const Vit *vit = tower->network;

    op_fold(pass, tower->residual, vit->merged);
    if (vit->merger_output) {
        op_project_gelu(pass, vit->merged, &vit->merger);
        op_project_set(pass, vit->merger.parts->output, vit->merger_output, tower->output);
    } else {
        op_project(pass, vit->merged, &vit->merger);
    }
    tower_give_output(tower, pass);
}

static void find_smolvlm_taps(const Tower *tower, int down, int across, float *taps) {
    taps[0] = (float)(down * tower->settings.table_side + across);
    taps[1] = 1;
}

// The table is stretched over the grid, corner to corner, and read bilinearly.
static void find_qwen_taps(const Tower *tower, int down, int across, float *taps) {
    int last = tower->settings.table_side - 1;
    double y = (double)down * last / MAX(tower->grid.height - 1, 1),
           x = (double)across * last / MAX(tower->grid.width - 1, 1);
    for (int k = 0; k < LOOKUP_TAPS; k++, taps += 2) {
        int below = k / 2, right = k % 2;
        taps[0] = (float)(MIN((int)y + below, last) * (last + 1) + MIN((int)x + right, last));
        taps[1] = (float)((below ? y - (int)y : 1 - (y - (int)y)) * (right ? x - (int)x : 1 - (x - (int)x)));
    }
}

// Loading.

typedef struct {
    const char *layers;
    TensorName positions, attention_norm, attention_output, ffn_norm, up, down, last_norm;
} VitNames;

static const VitNames SMOLVLM_NAMES = {
    .layers = "encoder.layers",
    .positions = {"position_embd", "embeddings.position_embedding"},
    .attention_norm = {"ln1", "layer_norm1"},
    .attention_output = {"attn_out", "self_attn.out_proj"},
    .ffn_norm = {"ln2", "layer_norm2"},
    .up = {"ffn_up", "mlp.fc1"},
    .down = {"ffn_down", "mlp.fc2"},
    .last_norm = {"post_ln", "post_layernorm"},
};
static const VitNames QWEN_NAMES = {
    .layers = "blocks",
    .positions = {"position_embd", "pos_embed"},
    .attention_norm = {"ln1", "norm1"},
    .attention_output = {"attn_out", "attn.proj"},
    .ffn_norm = {"ln2", "norm2"},
    .up = {"ffn_up", "mlp.linear_fc1"},
    .down = {"ffn_down", "mlp.linear_fc2"},
    .last_norm = {"post_ln", "merger.norm"},
};

static void load_separate_qkv(Loader *loader, const Attention *attention, Projection *qkv) {
    int width = attention->query_heads * attention->head_size;
    load_biased_part(loader, qkv, (TensorName){"attn_q", "self_attn.q_proj"}, width, attention->queries);
    load_biased_part(loader, qkv, (TensorName){"attn_k", "self_attn.k_proj"}, width, attention->keys);
    load_biased_part(loader, qkv, (TensorName){"attn_v", "self_attn.v_proj"}, width, attention->values);
}

static void load_fused_qkv(Loader *loader, const Attention *attention, Projection *qkv) {
    TensorName module = {"attn_qkv", "attn.qkv"};
    int width = attention->query_heads * attention->head_size;
    Rows *const outputs[] = {attention->queries, attention->keys, attention->values};
    Tensor fused = loader_matrix(loader, WEIGHT_OF(module), 3 * width, loader->config->hidden_size);
    float *biases = loader->backend ? loader_borrow(loader, 3 * (size_t)width * sizeof *biases) : NULL;
    loader_read_floats(loader, BIAS_OF(module), 3 * width, biases);
    for (int i = 0; i < 3 && !loader->failed; i++, qkv->part_count++) {
        Tensor view = tensor_view_rows(&fused, i * width, width);
        qkv->parts[i].matrix = loader_hand_over(loader, &view);
        qkv->parts[i].bias = loader_vector(loader, biases ? biases + i * width : NULL, width);
        qkv->parts[i].output = outputs[i];
    }
    free(biases);
}

// Takes the bias that the layer before has left, and returns its own.
static const Vector *load_layer(Loader *loader, const VitNames *names, const Vit *vit, VitLayer *layer,
                                const Vector *bias) {
    int width = loader->config->hidden_size, ffn = loader->config->ffn_size;
    const Attention *attention = &vit->attention;
    layer->attention_norm = load_layer_norm(loader, names->attention_norm, bias);
    (names == &QWEN_NAMES ? load_fused_qkv : load_separate_qkv)(loader, attention, &layer->qkv);
    layer->attention_output =
        load_matrix(loader, WEIGHT_OF(names->attention_output), width, attention->query_heads * attention->head_size);
    layer->ffn_norm =
        load_layer_norm(loader, names->ffn_norm, load_vector(loader, BIAS_OF(names->attention_output), width));
    layer->attention_norm.normed = layer->ffn_norm.normed = vit->normed;

    const Tensor *named_up = loader_find(loader, WEIGHT_OF(names->up));
    bool is_swapped = loader->is_gguf && named_up && named_up->columns != width; // as older converters left them
    TensorName up = is_swapped ? names->down : names->up, down = is_swapped ? names->up : names->down;
    load_biased_part(loader, &layer->up, up, ffn, vit->hidden);
    layer->up.gelu_by_tanh = true;
    layer->down = load_matrix(loader, WEIGHT_OF(down), width, ffn);
    return load_vector(loader, BIAS_OF(down), width);
}

static Vit *load_vit(Tower *tower, Loader *loader, const VitNames *names) {
    const Config *config = loader->config;
    int width = config->hidden_size, entries = tower->settings.table_side * tower->settings.table_side;
    Vit *vit = loader_allocate(loader, sizeof *vit + (size_t)config->layers * sizeof(VitLayer));
    if (!vit) return NULL;
    tower->network = vit;
    vit->patches = tower_load_patches(tower, loader, true);
    tower->positions.table = load_vector(loader, WEIGHT_OF(names->positions), entries * width);
    vit->attention = tower_load_attention(loader, names == &QWEN_NAMES);
    vit->normed = loader_rows(loader, ROWS_RESIDUAL, width);
    vit->hidden = loader_rows(loader, ROWS_OPERAND, config->ffn_size);
    vit->merged = loader_rows(loader, ROWS_RESIDUAL, tower_token_patches(tower) * width);

    const Vector *bias = NULL;
    for (int i = 0; i < config->layers; i++) {
        tower_enter_layer(loader, names->layers, i);
        bias = load_layer(loader, names, vit, &vit->layers[i], bias);
    }
    loader_enter_trunk(loader);
    vit->last_norm = load_layer_norm(loader, names->last_norm, bias);
    return loader->failed ? NULL : vit;
}

static void load_smolvlm(Tower *tower, Loader *loader) {
    Vit *vit = load_vit(tower, loader, &SMOLVLM_NAMES);
    if (!vit) return;
    tower_enter_projector(loader);
    TensorName name = {"mm.model.fc.weight", "connector.modality_projection.proj.weight"};
    const Matrix *matrix = load_matrix(loader, name, tower->settings.output_width, rows_width(vit->merged));
    vit->merger = (Projection){.part_count = 1, .parts = {{matrix, .output = tower->output}}};
}

static void load_qwen(Tower *tower, Loader *loader) {
    Vit *vit = load_vit(tower, loader, &QWEN_NAMES);
    if (!vit) return;
    if (loader->is_gguf) tower_enter_projector(loader);
    TensorName first = {"mm.0", "merger.linear_fc1"}, second = {"mm.2", "merger.linear_fc2"};
    int width = rows_width(vit->merged), outputs = tower->settings.output_width;
    vit->merger.part_count = 1;
    vit->merger.parts->matrix = load_matrix(loader, WEIGHT_OF(first), width, width);
    vit->merger.parts->bias = load_vector(loader, BIAS_OF(first), width);
    vit->merger.parts->output = loader_rows(loader, ROWS_OPERAND, width);
    vit->merger_output = load_matrix(loader, WEIGHT_OF(second), outputs, width);
    float *bias = tower_keep(tower, loader, (size_t)outputs * sizeof *bias);
    if (loader_read_floats(loader, BIAS_OF(second), outputs, bias)) tower->output_bias = bias;
}

const TowerFamily tower_smolvlm = {
    .prefixes = {"model.vision_model.", "vision_model."},
    .patches = {"patch_embd", "embeddings.patch_embedding"},
    .load = load_smolvlm,
    .find_taps = find_smolvlm_taps,
    .vision = vision,
    .projector = projector,
};
const TowerFamily tower_qwen = {
    .prefixes = {"model.visual.", "vision_tower.", "visual."},
    .patches = {"patch_embd", "patch_embed.proj"},
    .has_two_frames = true,
    .load = load_qwen,
    .find_taps = find_qwen_taps,
    .vision = vision,
    .projector = projector,
};
