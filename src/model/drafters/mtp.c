// Qwen3.5's multi-token prediction layer. Its row at position p joins token p with the model's last hidden state at
// p - 1, and predicts token p + 1. So, like the model's own, its KV at p depends on no later token, and can be cached.
#include "model/drafters/mtp.h"

#include "model/config/family.h"
#include "model/drafters/mtp_norms.h"
#include "model/drafters/streams_mtp.h"

#include <stdio.h>

enum { MTP_WIDTH = 7 };

typedef struct {
    Drafter base;
    int last_layer;
    Rows *hidden, *mixed;
    RowCopy take_hidden, keep_own_hidden; // into `hidden`
    RowCopy token_half, hidden_half;      // into the rows that `join` reads
    Projection join;                      // into `mixed`
    StoreBlock store;
    AttentionBlock attention;
    FeedForwardBlock ffn;
    Head head;
} Mtp;

static void join_inputs(const Mtp *mtp, Pass *pass) {
    op_embed(pass, mtp->base.trunk->embedding, mtp->mixed);
    op_copy(pass, &mtp->token_half);
    op_shift(pass, &mtp->hidden_half);
    op_project(pass, mtp->token_half.to, &mtp->join);
}

// One layer's keys and values need only its input, so the rest of the layer is left to draft steps.
static void observe(const Drafter *drafter, Pass *pass, int layer) {
    const Mtp *mtp = (const Mtp *)drafter;
    if (layer != mtp->last_layer) return;
    op_copy(pass, &mtp->take_hidden);
    join_inputs(mtp, pass);
    op_store_ring(pass, mtp->hidden);
    op_project(pass, mtp->mixed, &mtp->store.input);
    op_attend(pass, &mtp->store.attention);
}

static void forward(const void *model, Pass *pass) {
    const Mtp *mtp = model;
    join_inputs(mtp, pass);
    op_project(pass, mtp->mixed, &mtp->attention.input);
    op_attend(pass, &mtp->attention.attention);
    op_project_add(pass, mtp->attention.attention.output, mtp->attention.output, mtp->mixed);
    feed_forward(pass, &mtp->ffn, mtp->mixed);

    // The next draft step takes this in place of the model's hidden state.
    op_copy(pass, &mtp->keep_own_hidden);
    op_store_ring(pass, mtp->hidden);
    op_sample(pass, mtp->mixed, &mtp->head);
}

static const TensorName join_name = {"nextn.eh_proj.weight", "fc.weight"},
                        streams_join_name = {"nextn.eh_proj.weight", "fc_hidden.weight"};

// Points the loader at the MTP layer. GGUF stores it as one more layer, and other files under one of these prefixes.
// The first prefix is that of an unconverted checkpoint, whose norms are stored without their added 1.
static bool enter_mtp(Loader *loader) {
    static const char *const prefixes[] = {"mtp.", "language_model.mtp.", ""};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        loader->trunk_prefix = loader->is_gguf ? "" : prefixes[i];
        loader->norms_lack_one = !loader->is_gguf && i == 0;
        if (loader->is_gguf)
            loader_enter_layer(loader, loader->config->layers);
        else
            loader_enter_trunk(loader);
        if (loader_find(loader, loader->config->stream_rank ? streams_join_name : join_name)) return true;
    }
    return false;
}

// The layer's ring lies in the model's state, which only delta layers give it.
static bool has_state(const Config *model) {
    for (int i = 0; i < model->layers; i++)
        if (model->is_delta_layer[i]) return true;
    return false;
}

bool mtp_is_in(const Checkpoint *checkpoint, const Config *model) {
    Loader loader = {.checkpoint = checkpoint, .config = model};
    loader_begin(&loader);
    return model->family->may_have_mtp && has_state(model) && enter_mtp(&loader);
}

Drafter *mtp_load(Loader *loader, const Loader *model, const Trunk *trunk, DrafterInfo *info) {
    enter_mtp(loader);
    *info = (DrafterInfo){.kind = DRAFTER_MTP, .name = "MTP", .width = MTP_WIDTH};
    if (trunk->streams) return streams_mtp_load(loader, model, trunk);

    int width = loader->config->hidden_size;
    Mtp *mtp = loader_allocate(loader, sizeof *mtp);
    if (!mtp) return NULL;
    mtp->base = (Drafter){.trunk = trunk, .observe = observe, .forward = forward};
    mtp->last_layer = loader->config->layers - 1;
    mtp->hidden = loader_rows(loader, ROWS_RESIDUAL, width);
    mtp->mixed = loader_rows(loader, ROWS_RESIDUAL, width);
    Rows *joined = loader_rows(loader, ROWS_RESIDUAL, 2 * width);

    BareNorms bare;
    if (loader->backend && !loader->is_gguf) {
        bare = mtp_find_bare_norms(loader, model);
        loader->bare_norms = bare.names;
        // The form of the norms decides the cached KV. The prefix implies the usual one, so only another is signed.
        if (bare.mask != (loader->norms_lack_one ? (1U << MTP_NORM_COUNT) - 1 : 0))
            snprintf(info->signature, sizeof info->signature, "bare norms %x", bare.mask);
        loader_enter_trunk(loader);
    }
    Norm token_norm = load_norm(loader, (TensorName){"nextn.enorm.weight", "pre_fc_norm_embedding.weight"}, width);
    Norm hidden_norm = load_norm(loader, (TensorName){"nextn.hnorm.weight", "pre_fc_norm_hidden.weight"}, width);
    Norm last_norm = load_norm(loader, (TensorName){"nextn.shared_head_norm.weight", "norm.weight"}, width);
    mtp->take_hidden = (RowCopy){trunk->residual, trunk->head.norm, mtp->hidden, 0};
    mtp->keep_own_hidden = (RowCopy){mtp->mixed, last_norm, mtp->hidden, 0};
    mtp->token_half = (RowCopy){mtp->mixed, token_norm, joined, 0};
    mtp->hidden_half = (RowCopy){mtp->hidden, hidden_norm, joined, width};
    mtp->join =
        (Projection){.part_count = 1, .parts = {{load_matrix(loader, join_name, width, 2 * width), NULL, mtp->mixed}}};
    mtp->head = (Head){.norm = last_norm, .matrix = trunk->head.matrix};

    loader_enter_layer(loader, loader->is_gguf ? loader->config->layers : 0);
    mtp->attention = load_attention_block(loader, &trunk->attention, true);
    mtp->attention.attention.is_drafters = true;
    mtp->store = store_block(&mtp->attention, mtp->attention.input.norm);
    mtp->ffn = load_feed_forward_block(loader, "post_attention_norm.weight", loader->config->experts.count > 0,
                                       trunk->ffn_hidden);

    loader->bare_norms = NULL;
    return &mtp->base;
}
