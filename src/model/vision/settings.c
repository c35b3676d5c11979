#include "model/vision/settings.h"

#include "model/config/config_gguf.h"
#include "model/config/config_json.h"

#include <math.h>

enum {
    PATCHES_MAX = 65535, // of a step
    PATCH_SIDE_MAX = 64,
    MERGED_SIDE_MAX = 8,
    SIDE_MAX = 16384,
    SMOLVLM_TILES_MAX = 6, // along a side, as far as its tokens number them
    QWEN_LEAST_TOKENS = 64,
    QWEN_USUAL_TOKENS = 4096, // a quarter of its makers' limit, since memory is set aside for the largest image
    GEMMA_USUAL_TOKENS = 280,
    GEMMA_TOKENS_MAX = 1120,
};

// What the image processor says, with its defaults.
typedef struct {
    int64_t least, most; // Qwen's areas. SmolVLM's longest side and Gemma's tokens are `most`
    bool has_usual_range;
} Processing;

static bool require_text(const Json *json, const char *key, const char *usual, Error *error) {
    Str found = json_string_or(json_get(json, key), str_from(usual));
    return str_is(found, usual) ||
           FAIL(error, STATUS_UNSUPPORTED, "a tower with %s \"%.*s\" is not supported", key, STR_ARGS(found));
}

static int usual_merged_side(TowerKind kind) {
    return kind == TOWER_GEMMA4 ? 3 : 2;
}

static double usual_rope_base(TowerKind kind) {
    return kind == TOWER_GEMMA4 ? 100 : 10000;
}

// Each kind has its own names for these settings, and no name has two meanings.
static int count_by_either(const Json *json, const char *key, const char *other_key, int fallback) {
    return setting_count(json, key, setting_count(json, other_key, fallback));
}

static bool read_json(const Checkpoint *files, TowerSettings *settings, Error *error) {
    static const struct {
        int layers, width, ffn, heads;
    } defaults[] = {[TOWER_SMOLVLM] = {12, 1152, 3072, 16},
                    [TOWER_QWEN] = {27, 1152, 4304, 16},
                    [TOWER_GEMMA4] = {16, 768, 3072, 12}};
    TowerKind kind = settings->vision.kind;
    const Json *whole = checkpoint_config(files), *json = json_get(whole, "vision_config");
    Config *stack = &settings->stack;
    stack->layers = count_by_either(json, "depth", "num_hidden_layers", defaults[kind].layers);
    stack->hidden_size = count_by_either(json, "mm_embed_dim", "hidden_size", defaults[kind].width);
    stack->ffn_size = setting_count(json, "intermediate_size", defaults[kind].ffn);
    stack->query_heads = count_by_either(json, "num_heads", "num_attention_heads", defaults[kind].heads);
    stack->head_size = setting_count(json, "head_dim", 0);
    stack->epsilon = (float)setting_number(json, "layer_norm_eps", setting_number(json, "rms_norm_eps", 1e-6));
    stack->rope.base = setting_number(json_get(json, "rope_parameters"), "rope_theta", usual_rope_base(kind));
    settings->patch_side = setting_count(json, "patch_size", 16);
    settings->merged_side = count_by_either(json, "spatial_merge_size", "pooling_kernel_size",
                                            setting_count(whole, "scale_factor", usual_merged_side(kind)));
    settings->vision.tile_side = kind == TOWER_SMOLVLM ? setting_count(json, "image_size", 224) : 0;
    settings->table_side = (int)sqrt(MAX(setting_count(json, "num_position_embeddings", 2304), 0));
    settings->is_embedder =
        str_starts_with(json_string_or(json_get(whole, "model_type"), STR("")), STR("gemma4_unified"));
    if (json_count(json_get(json, "deepstack_visual_indexes")))
        return FAIL(error, STATUS_UNSUPPORTED, "a tower with deepstack layers is not supported");
    return require_text(json, "hidden_act", "gelu_pytorch_tanh", error) && config_require_gelu_tanh(json, error);
}

// Newer files hold the image processor's settings within the processor's.
static bool read_processing(const Checkpoint *files, TowerKind kind, Processing *processing, Error *error) {
    Arena arena = {0};
    const Json *own = NULL, *whole = NULL;
    bool ok = checkpoint_read_settings(files, "preprocessor_config.json", &arena, &own, error) &&
              checkpoint_read_settings(files, "processor_config.json", &arena, &whole, error);
    const Json *json = json_get(whole, "image_processor") ? json_get(whole, "image_processor") : own;
    const Json *size = json_get(json, "size");
    processing->least = json_integer_or(json_get(size, "shortest_edge"), 0);
    processing->most =
        json_integer_or(kind == TOWER_GEMMA4 ? json_get(json, "max_soft_tokens") : json_get(size, "longest_edge"), 0);
    if (!json_bool_or(json_get(json, "do_image_splitting"), true)) processing->most = -1;
    for (size_t i = 0; i < 3; i++)
        processing->has_usual_range &= json_number_or(json_at(json_get(json, "image_mean"), i), 0.5) == 0.5 &&
                                       json_number_or(json_at(json_get(json, "image_std"), i), 0.5) == 0.5;
    arena_free(&arena);
    return ok;
}

static bool read_gguf(const Gguf *gguf, TowerSettings *settings, Processing *processing, Error *error) {
    GgufSection section = {gguf, "clip.vision"};
    Str type = gguf_string_or(section_find(section, "projector_type"),
                              gguf_string_or(gguf_find(gguf, "clip.projector_type"), STR("")));
    settings->is_embedder = str_is(type, "gemma4uv");
    TowerKind kind = str_is(type, "gemma4v") || settings->is_embedder ? TOWER_GEMMA4 : TOWER_NONE;
    if (str_is(type, "idefics3")) kind = TOWER_SMOLVLM;
    if (str_is(type, "qwen3vl_merger")) kind = TOWER_QWEN;
    if (!type.size) return FAIL(error, STATUS_INVALID, "this is no mmproj file, since it names no projector");
    if (kind == TOWER_NONE)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "the projector \"%.*s\" is not supported (those of Qwen3.5 to 3.8, Gemma 4 and SmolVLM are)",
                    STR_ARGS(type));
    int width = section_count(section, "projection_dim", settings->output_width);
    if (kind != settings->vision.kind || width != settings->output_width)
        return FAIL(error, STATUS_INVALID, "this is another model's tower: a \"%.*s\" with rows of %d", STR_ARGS(type),
                    width);
    const GgufValue *deepstack = section_find(section, "is_deepstack_layers");
    for (size_t i = 0; i < gguf_array_count(deepstack); i++)
        if (gguf_integer_at(deepstack, i, 0))
            return FAIL(error, STATUS_UNSUPPORTED, "a tower with deepstack layers is not supported");

    Config *stack = &settings->stack;
    stack->layers = section_count(section, "block_count", -1);
    stack->hidden_size = section_count(section, "embedding_length", -1);
    stack->ffn_size = section_count(section, "feed_forward_length", -1);
    stack->query_heads = section_count(section, "attention.head_count", -1);
    // The converter gives Qwen's tower the text model's epsilon, though transformers has a fixed one.
    stack->epsilon = kind == TOWER_QWEN ? 1e-6F : (float)section_number(section, "attention.layer_norm_epsilon", 1e-6);
    stack->rope.base = usual_rope_base(kind);
    settings->patch_side = section_count(section, "patch_size", -1);
    settings->merged_side = section_count(section, "spatial_merge_size",
                                          section_count(section, "projector.scale_factor", usual_merged_side(kind)));
    int image_side = section_count(section, "image_size", -1);
    settings->table_side = image_side / MAX(settings->patch_side, 1);
    settings->vision.tile_side = kind == TOWER_SMOLVLM ? image_side : 0;
    if (kind == TOWER_SMOLVLM) processing->most = section_count(section, "preproc_image_size", 0);
    for (size_t i = 0; i < 3; i++)
        processing->has_usual_range &= gguf_number_at(section_find(section, "image_mean"), i, 0.5) == 0.5 &&
                                       gguf_number_at(section_find(section, "image_std"), i, 0.5) == 0.5;
    return true;
}

static bool check_stack(TowerSettings *settings, Error *error) {
    Config *stack = &settings->stack;
    if (!config_check_range("patch size", settings->patch_side, 1, PATCH_SIDE_MAX, error) ||
        !config_check_range("merge size", settings->merged_side, 1, MERGED_SIDE_MAX, error) ||
        !config_check_range("tower's width", stack->hidden_size, 1, SIDE_MAX, error) ||
        !config_check_range("tower's epsilon", stack->epsilon, 1e-20, 1, error))
        return false;
    if (settings->is_embedder) {
        settings->patch_side *= settings->merged_side;
        settings->merged_side = 1;
        *stack = (Config){.hidden_size = stack->hidden_size, .epsilon = stack->epsilon};
        return config_check_range("patch size", settings->patch_side, 1, PATCH_SIDE_MAX, error);
    }
    stack->kv_heads = stack->query_heads;
    if (!stack->head_size) stack->head_size = stack->hidden_size / MAX(stack->query_heads, 1);
    return config_check_range("tower's layer count", stack->layers, 1, LAYERS_MAX, error) &&
           config_check_range("tower's feed-forward size", stack->ffn_size, 1, CONFIG_WIDTH_MAX, error) &&
           config_check_range("tower's head count", stack->query_heads, 1, HEAD_SIZE_MAX, error) &&
           config_check_range("tower's head size", stack->head_size, 4, HEAD_SIZE_MAX, error) &&
           config_check_grouping("tower's head size", stack->head_size, 4, error) &&
           config_check_range("tower's RoPE base", stack->rope.base, 1, 1e12, error);
}

// A limit on tokens leaves it fewer tiles.
static bool size_smolvlm(TowerSettings *settings, Processing processing, int most_tokens, Error *error) {
    VisionInfo *vision = &settings->vision;
    int tile = vision->tile_side, side = tile / vision->token_side;
    if (!config_check_range("tile size", tile, vision->token_side, (int)sqrt(PATCHES_MAX) * settings->patch_side,
                            error))
        return false;
    settings->table_side = tile / settings->patch_side;
    vision->placeholder = "<image>";
    vision->least_tokens = vision->most_tokens = side * side;
    int tiles = most_tokens ? (int)sqrt(MAX(most_tokens / (side * side) - 1, 1)) : SMOLVLM_TILES_MAX;
    int64_t longest = processing.most ? MAX(processing.most, 0) : 4 * (int64_t)tile;
    vision->longest_side = (int)MIN(longest, (int64_t)MIN(tiles, SMOLVLM_TILES_MAX) * tile);
    return true;
}

static bool size_images(TowerSettings *settings, Processing processing, int most_tokens, Error *error) {
    VisionInfo *vision = &settings->vision;
    vision->token_side = settings->patch_side * settings->merged_side;
    if (vision->kind == TOWER_SMOLVLM) return size_smolvlm(settings, processing, most_tokens, error);
    int64_t area = (int64_t)vision->token_side * vision->token_side, most = most_tokens;
    int limit = MIN(PATCHES_MAX / (settings->merged_side * settings->merged_side), IMAGE_TOKENS_MAX);
    if (vision->kind == TOWER_GEMMA4) {
        if (!most) most = processing.most > 0 ? processing.most : GEMMA_USUAL_TOKENS;
        vision->placeholder = "<|image|>";
        vision->rows_are_padding = true;
        vision->least_tokens = 1;
        vision->most_tokens = (int)MIN(most, MIN(limit, GEMMA_TOKENS_MAX));
        return true;
    }
    if (!most) most = processing.most >= area ? MIN(processing.most / area, QWEN_USUAL_TOKENS) : QWEN_USUAL_TOKENS;
    vision->placeholder = "<|image_pad|>";
    vision->has_grid_positions = true;
    vision->most_tokens = (int)MIN(most, limit);
    vision->least_tokens =
        (int)MIN(processing.least >= area ? processing.least / area : QWEN_LEAST_TOKENS, vision->most_tokens);
    return config_check_range("side of the tower's positions", settings->table_side, 1, 256, error);
}

bool tower_read_settings(const Checkpoint *files, const ModelInfo *model, int most_tokens, TowerSettings *settings,
                         Error *error) {
    *settings = (TowerSettings){.output_width = model->hidden_size,
                                .vision = {.kind = model->tower, .sees_whole_images = model->sees_whole_images}};
    if (model->tower == TOWER_NONE)
        return FAIL(error, STATUS_UNSUPPORTED, "images are not supported for this %s model", model->family);
    Processing processing = {.has_usual_range = true};
    const Gguf *gguf = checkpoint_gguf(files);
    if (gguf ? !read_gguf(gguf, settings, &processing, error)
             : !read_json(files, settings, error) || !read_processing(files, model->tower, &processing, error))
        return false;
    if (model->tower != TOWER_GEMMA4 && !processing.has_usual_range)
        return FAIL(error, STATUS_UNSUPPORTED, "a tower whose pixels do not range from -1 to 1 is not supported");
    return check_stack(settings, error) && size_images(settings, processing, most_tokens, error);
}
