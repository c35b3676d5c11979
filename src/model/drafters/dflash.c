// DFlash, DFlash2 and DSpark: a small stack that drafts a whole block in one step. Its keys and values for the tokens
// so far come from some of the model's layers, and not from its own.
#include "model/drafters/dflash.h"

#include "model/blocks/streams.h"
#include "model/drafters/dflash_config.h"

#include <stdio.h>

// DFlash2 mixes neighbouring rows on the way into and out of each sublayer.
typedef struct {
    Projection kernels;
    RowMix before, after;
} Mixing;

typedef struct {
    StoreBlock store;
    AttentionBlock attention;
    FeedForwardBlock ffn;
    Mixing attention_mixing, ffn_mixing;
} DflashLayer;

typedef struct {
    Drafter base;
    DflashConfig config;
    int last_model_layer;
    RowCopy taps[DFLASH_TAPS_MAX];
    Projection context; // of the taps, into `inner`
    Rows *inner;        // also what a sublayer reads and then writes, in DFlash2
    DflashLayer layers[DFLASH_LAYERS_MAX];
    Projection features;
    Head head;
} Dflash;

static void observe(const Drafter *drafter, Pass *pass, int model_layer) {
    const Dflash *dflash = (const Dflash *)drafter;
    for (int i = 0; i < dflash->config.tap_count; i++) {
        if (dflash->config.taps[i] != model_layer) continue;
        if (drafter->trunk->streams) streams_average(pass, drafter->trunk->streams);
        op_copy(pass, &dflash->taps[i]);
    }
    if (model_layer != dflash->last_model_layer) return;

    op_project(pass, dflash->taps[0].to, &dflash->context);
    for (const DflashLayer *layer = dflash->layers; layer < dflash->layers + dflash->config.stack.layers; layer++) {
        if (layer->store.input.part_count) op_project(pass, dflash->inner, &layer->store.input);
        op_attend(pass, &layer->store.attention);
    }
}

static const Rows *enter_sublayer(const Dflash *dflash, Pass *pass, const Mixing *mixing) {
    Rows *residual = dflash->base.trunk->residual;
    if (!dflash->config.selector_rank) return residual;
    op_project(pass, residual, &mixing->kernels);
    op_mix(pass, &mixing->before);
    return dflash->inner;
}

static void leave_sublayer(const Dflash *dflash, Pass *pass, const Mixing *mixing, const Rows *operand,
                           const Matrix *matrix) {
    if (!dflash->config.selector_rank) {
        op_project_add(pass, operand, matrix, dflash->base.trunk->residual);
        return;
    }
    op_project_set(pass, operand, matrix, dflash->inner);
    op_mix(pass, &mixing->after);
}

// The block's own keys and values land in the pages too, where the model's next step replaces them.
static void forward(const void *model, Pass *pass) {
    const Dflash *dflash = model;
    Rows *residual = dflash->base.trunk->residual;

    op_embed(pass, dflash->base.trunk->embedding, residual);
    if (dflash->base.trunk->scales_embedding) op_sum(pass, &dflash->base.trunk->scale_embedding);
    for (const DflashLayer *layer = dflash->layers; layer < dflash->layers + dflash->config.stack.layers; layer++) {
        op_project(pass, enter_sublayer(dflash, pass, &layer->attention_mixing), &layer->attention.input);
        op_attend(pass, &layer->attention.attention);
        leave_sublayer(dflash, pass, &layer->attention_mixing, layer->attention.attention.output,
                       layer->attention.output);

        op_project_gated(pass, enter_sublayer(dflash, pass, &layer->ffn_mixing), &layer->ffn.input);
        leave_sublayer(dflash, pass, &layer->ffn_mixing, layer->ffn.input.output, layer->ffn.output);
    }
    if (dflash->config.selector_rank) op_project(pass, residual, &dflash->features);
    op_sample(pass, residual, &dflash->head);
}

static int kernel_width(const Loader *loader) {
    return 4 * loader->config->hidden_size / MIX_GROUP;
}

// Takes over the sublayer's norm, which comes before the mixing.
static Mixing load_mixing(Loader *loader, const Dflash *dflash, TensorName base_name, TensorName projection_name,
                          Rows *kernels, Norm *norm) {
    Rows *residual = dflash->base.trunk->residual;
    const Vector *base = load_vector(loader, base_name, 4 * loader->config->hidden_size);
    Mixing mixing = {
        .kernels.norm = *norm,
        .before = {residual, *norm, kernels, base, 0, dflash->inner},
        .after = {dflash->inner, {0}, kernels, base, 1, residual},
    };
    load_projection_part(loader, &mixing.kernels, projection_name, kernel_width(loader), kernels);
    *norm = (Norm){0};
    return mixing;
}

// A projection takes as long as one chain of its columns, so two layers' keys and values are made by one.
static void join_stores(StoreBlock *first, StoreBlock *second, Rows *keys, Rows *values) {
    second->attention.keys = second->input.parts[0].output = keys;
    second->attention.values = second->input.parts[1].output = values;
    for (int i = 0; i < second->input.part_count; i++)
        first->input.parts[first->input.part_count++] = second->input.parts[i];
    second->input.part_count = 0;
}

static void load_layers(Loader *loader, Dflash *dflash, Norm context_norm, int model_ffn_size) {
    const DflashConfig *config = &dflash->config;
    Attention attention = load_shared_attention(loader, false);
    attention.is_drafters = true;
    Rows *ffn_hidden = config->stack.ffn_size == model_ffn_size
                           ? dflash->base.trunk->ffn_hidden
                           : loader_rows(loader, ROWS_OPERAND, config->stack.ffn_size);
    Rows *kernels = config->selector_rank ? loader_rows(loader, ROWS_PROJECTED, kernel_width(loader)) : NULL;
    int kv_width = attention.kv_heads * attention.head_size;
    Rows *keys = loader_rows(loader, ROWS_PROJECTED, kv_width), *values = loader_rows(loader, ROWS_PROJECTED, kv_width);
    for (int i = 0; i < config->stack.layers; i++) {
        DflashLayer *layer = &dflash->layers[i];
        loader_enter_layer(loader, i);
        attention.window = config->windows[i];
        attention.sees_ahead = config->sees_ahead[i];
        layer->attention = load_attention_block(loader, &attention, true);
        layer->store = store_block(&layer->attention, context_norm);
        if (i % 2) join_stores(&layer[-1].store, &layer->store, keys, values);
        layer->ffn = load_feed_forward_block(loader, "ffn_norm.weight", false, ffn_hidden);
        if (!config->selector_rank) continue;
        layer->attention_mixing =
            load_mixing(loader, dflash, (TensorName){"attn_conv_base", "attention_conv.base_kernel"},
                        (TensorName){"attn_conv_proj.weight", "attention_conv.kernel_projection.weight"}, kernels,
                        &layer->attention.input.norm);
        layer->ffn_mixing = load_mixing(loader, dflash, (TensorName){"ffn_conv_base", "mlp_conv.base_kernel"},
                                        (TensorName){"ffn_conv_proj.weight", "mlp_conv.kernel_projection.weight"},
                                        kernels, &layer->ffn.input.norm);
    }
}

// A token's score gains the product of its row of one table and the row of the token before it in the other.
static void load_pair_tables(Loader *loader, Drafter *drafter, TensorName before, TensorName after, int rank,
                             DrafterInfo *info) {
    drafter->predecessors = load_host_table(loader, before, loader->config->vocabulary, rank);
    drafter->successors = load_host_table(loader, after, loader->config->vocabulary, rank);
    info->host_bytes = drafter->predecessors.stored_bytes + drafter->successors.stored_bytes;
    info->rescores = true;
}

static void load_selector(Loader *loader, Dflash *dflash, DrafterInfo *info) {
    int rank = dflash->config.selector_rank;
    Rows *features = loader_rows(loader, ROWS_PROJECTED, rank);
    dflash->features.norm = dflash->head.norm;
    dflash->head.features = features;
    load_projection_part(loader, &dflash->features,
                         (TensorName){"selector_hidden.weight", "candidate_selector.hidden_projection.weight"}, rank,
                         features);
    load_pair_tables(loader, &dflash->base,
                     (TensorName){"selector_predecessor.weight", "candidate_selector.predecessor_codebook"},
                     (TensorName){"selector_successor.weight", "candidate_selector.successor_codebook"}, rank, info);
}

static void describe(const DflashConfig *config, DrafterInfo *info) {
    *info = (DrafterInfo){
        .kind = DRAFTER_DFLASH,
        .name = config->selector_rank ? "DFlash2"
                : config->markov_rank ? "DSpark"
                                      : "DFlash",
        .width = config->block_size - !config->drafts_from_anchor,
        .drafts_from_anchor = config->drafts_from_anchor,
        .mask_token = config->mask_token,
        .candidates = config->candidates,
        .feature_count = config->selector_rank,
    };
    size_t size = config_write_signature(&config->stack, info->signature, sizeof info->signature);
    for (int i = 0; i < config->tap_count && size < sizeof info->signature; i++)
        size += (size_t)snprintf(info->signature + size, sizeof info->signature - size, " %d", config->taps[i]);
}

Drafter *dflash_load(Loader *loader, const Trunk *trunk, DrafterInfo *info) {
    const Config *model = loader->config;
    Dflash *dflash = loader_allocate(loader, sizeof *dflash);
    if (!dflash || !dflash_config_read(loader->checkpoint, model, &dflash->config, loader->error)) {
        loader->failed = true;
        return NULL;
    }
    const DflashConfig *config = &dflash->config;
    int width = model->hidden_size;
    describe(config, info);
    loader->config = &config->stack;
    loader->trunk_prefix = "";
    loader_enter_trunk(loader);

    dflash->base = (Drafter){.trunk = trunk, .observe = observe, .forward = forward};
    dflash->last_model_layer = model->layers - 1;
    dflash->inner = loader_rows(loader, ROWS_RESIDUAL, width);
    Rows *tapped = loader_rows(loader, ROWS_RESIDUAL, config->tap_count * width);
    for (int i = 0; i < config->tap_count; i++) dflash->taps[i] = (RowCopy){trunk->residual, {0}, tapped, i * width};
    const Matrix *context =
        load_matrix(loader, (TensorName){"fc.weight", "fc.weight"}, width, config->tap_count * width);
    dflash->context = (Projection){.part_count = 1, .parts = {{context, NULL, dflash->inner}}};
    Norm context_norm = load_norm(loader, (TensorName){"enc.output_norm.weight", "hidden_norm.weight"}, width);
    dflash->head = (Head){.norm = load_norm(loader, (TensorName){"output_norm.weight", "norm.weight"}, width),
                          .matrix = trunk->head.matrix,
                          .cap = config->stack.logit_cap};
    if (config->selector_rank) load_selector(loader, dflash, info);
    if (config->markov_rank)
        load_pair_tables(loader, &dflash->base, (TensorName){"markov_w1.weight", "markov_head.markov_w1.weight"},
                         (TensorName){"markov_w2.weight", "markov_head.markov_w2.weight"}, config->markov_rank, info);
    load_layers(loader, dflash, context_norm, model->ffn_size);
    return &dflash->base;
}
