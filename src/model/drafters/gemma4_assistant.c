// Gemma 4's own drafter: a few narrow layers that keep no KV, and read that of the model's last layer of each kind. A
// draft step joins a token with the hidden state before it, and leaves its own state in that one's place in the ring.
// All steps of a round see the same keys, so all stand at the last position that the model has computed.
//
// The small variants can also narrow the vocabulary by centroids. That only saves time, and is not done here.
#include "model/drafters/gemma4_assistant.h"

#include "model/config/config_gguf.h"
#include "model/config/config_json.h"
#include "model/families/families.h"
#include "model/families/gemma4.h"

enum { ASSISTANT_WIDTH = 7 };

typedef struct {
    Drafter base;
    Config config;
    int last_model_layer;
    Trunk *stack;
    Rows *hidden; // as wide as the model's
    RowCopy take_hidden;
    RowCopy token_half, hidden_half; // into the rows that `narrow` reads
    Projection narrow, widen;        // into the stack's residual, and from it into `hidden`
} Assistant;

static void observe(const Drafter *drafter, Pass *pass, int layer) {
    const Assistant *assistant = (const Assistant *)drafter;
    if (layer != assistant->last_model_layer) return;
    op_copy(pass, &assistant->take_hidden);
    op_store_ring(pass, assistant->hidden);
}

static void forward(const void *model, Pass *pass) {
    const Assistant *assistant = model;
    const Trunk *trunk = assistant->base.trunk, *stack = assistant->stack;

    op_embed(pass, trunk->embedding, trunk->residual);
    op_sum(pass, &trunk->scale_embedding);
    op_copy(pass, &assistant->token_half);
    op_recall(pass, &assistant->hidden_half);
    op_project(pass, assistant->token_half.to, &assistant->narrow);
    for (int i = 0; i < assistant->config.layers; i++) gemma4_layer(stack, pass, i);

    op_project(pass, stack->residual, &assistant->widen);
    op_store_ring(pass, assistant->hidden);
    op_sample(pass, stack->residual, &stack->head);
}

// The shared checks want a layer that stores KV, so the layers are said to share it only after those.
static bool read_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    bool ok = family_gemma4.read_json(checkpoint, text, config, error);
    config->shared_kv_layers = 0;
    return ok;
}

// GGUF counts all its layers as draft layers.
static bool read_gguf(const Checkpoint *checkpoint, Config *config, Error *error) {
    config->layers = section_count(config_section(checkpoint, config), "block_count", -1);
    bool ok = family_gemma4.read_gguf(checkpoint, config, error);
    config->shared_kv_layers = 0;
    return ok;
}

bool gemma4_assistant_is_in(const Checkpoint *checkpoint) {
    Str name = families_name_in(checkpoint);
    return str_is(name, "gemma4-assistant") || str_is(name, "gemma4_assistant") ||
           str_is(name, "gemma4_unified_assistant");
}

static bool check_fit(const Checkpoint *checkpoint, const Config *config, const Config *model, Error *error) {
    if (model->family != &family_gemma4)
        return FAIL(error, STATUS_INVALID, "it was made for Gemma 4, and this model is a %s", model->family->name);
    int made_for = checkpoint_gguf(checkpoint)
                       ? section_count(config_section(checkpoint, config), "embedding_length_out", -1)
                       : setting_count(checkpoint_config(checkpoint), "backbone_hidden_size", -1);
    if (made_for != model->hidden_size || config->vocabulary != model->vocabulary)
        return FAIL(error, STATUS_INVALID,
                    "it was made for a model of hidden size %d and %d tokens, and this one has %d and %d", made_for,
                    config->vocabulary, model->hidden_size, model->vocabulary);
    bool window_fits =
        !config->window.size || (model->window.size && config->window.head_size == model->window.head_size);
    return (window_fits && config->head_size == model->head_size) ||
           FAIL(error, STATUS_INVALID, "its heads are not of the sizes of this model's, whose keys it reads");
}

static bool read_config(Loader *loader, const Config *model, Config *config) {
    Family *family = loader_allocate(loader, sizeof *family);
    if (!family) return false;
    *family = family_gemma4;
    family->gguf_architecture = "gemma4-assistant";
    family->read_json = read_json;
    family->read_gguf = read_gguf;
    if (!family_read_config(family, loader->checkpoint, loader->arena, config, loader->error) ||
        !check_fit(loader->checkpoint, config, model, loader->error))
        return false;
    config->shared_kv_layers = config->layers;
    config->kv_heads = model->kv_heads;
    config->window.kv_heads = model->window.kv_heads;
    if (config->window.size) config->window.size = model->window.size;
    config->logit_cap = 0;
    return true;
}

Drafter *gemma4_assistant_load(Loader *loader, const Trunk *trunk, DrafterInfo *info) {
    const Config *model = loader->config;
    Assistant *assistant = loader_allocate(loader, sizeof *assistant);
    if (!assistant || !read_config(loader, model, &assistant->config)) {
        loader->failed = true;
        return NULL;
    }
    *info = (DrafterInfo){
        .kind = DRAFTER_MTP, .name = "Gemma 4 assistant", .width = ASSISTANT_WIDTH, .reads_models_kv = true};
    loader->config = &assistant->config;
    Trunk *stack = assistant->stack = family_gemma4.load(loader);
    if (loader->failed) return NULL;
    gemma4_borrow_kv(stack);

    int width = model->hidden_size, narrow = assistant->config.hidden_size;
    assistant->base = (Drafter){.trunk = trunk, .observe = observe, .forward = forward};
    assistant->last_model_layer = model->layers - 1;
    Rows *hidden = assistant->hidden = loader_rows(loader, ROWS_RESIDUAL, width);
    Rows *joined = loader_rows(loader, ROWS_RESIDUAL, 2 * width);
    assistant->take_hidden = (RowCopy){.from = trunk->residual, .norm = trunk->head.norm, .to = hidden};
    assistant->token_half = (RowCopy){.from = trunk->residual, .to = joined};
    assistant->hidden_half = (RowCopy){.from = hidden, .to = joined, .first_column = width};
    loader_enter_head(loader);
    const Matrix *in =
        load_matrix(loader, (TensorName){"nextn.pre_projection.weight", "pre_projection.weight"}, narrow, 2 * width);
    const Matrix *out =
        load_matrix(loader, (TensorName){"nextn.post_projection.weight", "post_projection.weight"}, width, narrow);
    assistant->narrow = (Projection){.part_count = 1, .parts = {{in, NULL, stack->residual}}};
    assistant->widen = (Projection){.norm = stack->head.norm, .part_count = 1, .parts = {{out, NULL, hidden}}};
    return &assistant->base;
}
