// Qwen3.8-Flash-Next: Qwen3.5's hybrid layers with experts, on four residual streams. Its attention is sparse, and one
// early layer adds embeddings of hashed n-grams.
#include "model/blocks/delta_block.h"
#include "model/blocks/indexed_attention.h"
#include "model/blocks/streams.h"
#include "model/config/config_json.h"
#include "model/config/family.h"
#include "model/ngram/ngram_table.h"

#include <inttypes.h>

enum { CHOSEN_BLOCKS_MAX = 4096 };

typedef struct {
    bool gates_by_sigmoid;
    int ngram_layer; // -1 for none
    NgramHash hash;
} FlashConfig;

typedef struct {
    Rows *embeddings;
    Projection input;
    NgramMix mix;
} NgramBlock;

typedef struct {
    bool is_delta;
    StreamMixer attention_mixer, moe_mixer;
    union {
        DeltaBlock delta;
        IndexedAttention attention;
    };
    Moe moe;
} FlashLayer;

typedef struct {
    Trunk trunk;
    Streams streams;
    StreamMixer head_mixer;
    NgramBlock ngrams;
    int ngram_layer, layer_count;
    FlashLayer layers[];
} FlashNext;

static void forward(const void *model, Pass *pass) {
    const FlashNext *flash = model;
    Rows *input = flash->streams.input, *branch = flash->streams.branch;

    // A GPU stops for a host call, so this one comes before it has started.
    if (flash->ngram_layer >= 0) op_fill_on_host(pass, flash->ngrams.embeddings, ngram_table_fill, flash->trunk.ngrams);
    op_embed(pass, flash->trunk.embedding, input);
    trunk_place_images(&flash->trunk, pass);
    streams_fill(pass, &flash->streams);
    for (int i = 0; i < flash->layer_count; i++) {
        const FlashLayer *layer = &flash->layers[i];
        if (i == flash->ngram_layer) {
            op_project(pass, flash->ngrams.embeddings, &flash->ngrams.input);
            op_mix_ngrams(pass, &flash->ngrams.mix);
        }

        streams_read(pass, &layer->attention_mixer);
        if (layer->is_delta) {
            op_project(pass, input, &layer->delta.input);
            op_delta_rule(pass, &layer->delta.rule);
            op_project_set(pass, layer->delta.rule.output, layer->delta.output, branch);
        } else {
            indexed_attention(pass, &layer->attention, input, branch);
        }
        streams_write(pass, &layer->attention_mixer);

        streams_read(pass, &layer->moe_mixer);
        op_mix_experts(pass, input, &layer->moe);
        streams_write(pass, &layer->moe_mixer);
        drafter_observe(flash->trunk.drafter, pass, i);
    }
    streams_read(pass, &flash->head_mixer);
    op_sample(pass, input, &flash->trunk.head);
}

// Its keys and its value take rows that no sublayer is using at that point.
static NgramBlock load_ngram_block(Loader *loader, const NgramHash *hash, const Streams *streams) {
    int hidden = loader->config->hidden_size, wide = STREAM_COUNT * hidden, width = hash->head_count * hash->row_width;
    NgramBlock block = {
        .embeddings = loader_rows(loader, ROWS_RESIDUAL, width),
        .input = {.part_count = 2, .parts = {{.output = streams->gates}, {.output = streams->branch}}},
        .mix = {.keys = streams->gates, .value = streams->branch, .streams = streams->values},
    };
    block.input.parts[0].matrix =
        load_matrix(loader, (TensorName){"ple_key.weight", "ple.key_proj.weight"}, wide, width);
    block.input.parts[1].matrix =
        load_matrix(loader, (TensorName){"ple_value.weight", "ple.value_proj.weight"}, hidden, width);
    block.mix.key_norm = load_norm(loader, (TensorName){"ple_norm_key.weight", "ple.norm_key.weight"}, wide);
    block.mix.query_norm = load_norm(loader, (TensorName){"ple_norm_query.weight", "ple.norm_query.weight"}, wide);
    block.mix.convolution_norm = load_norm(loader, (TensorName){"ple_norm_conv.weight", "ple.norm_conv.weight"}, wide);
    block.mix.convolution =
        load_vector(loader, (TensorName){"ple_conv1d.weight", "ple.conv1d.weight"}, NGRAM_TAPS * wide);
    return block;
}

static Trunk *load(Loader *loader) {
    const Config *config = loader->config;
    const FlashConfig *own = config->own;
    FlashNext *flash = loader_allocate(loader, sizeof *flash + (size_t)config->layers * sizeof(FlashLayer));
    if (!flash) return NULL;
    loader->norms_lack_one =
        !loader->is_gguf && (hybrid_is_unconverted(loader) || stream_norms_lack_one(loader, config->layers));
    flash->trunk = load_trunk(loader, true);
    flash->streams = load_streams(loader, flash->trunk.residual);
    flash->trunk.streams = &flash->streams;
    loader_enter_trunk(loader);
    flash->head_mixer = load_head_mixer(loader, &flash->streams, "output_hc", NULL);
    flash->layer_count = config->layers;
    flash->ngram_layer = own->ngram_layer;
    if (own->ngram_layer >= 0) flash->trunk.ngrams = load_ngram_table(loader, own->ngram_layer, &own->hash);

    DeltaRule rule = load_shared_delta_rule(loader);
    rule.gates_by_sigmoid = own->gates_by_sigmoid;
    Indexer indexer = load_shared_indexer(loader, flash->trunk.attention.rope);
    for (int i = 0; i < config->layers; i++) {
        FlashLayer *layer = &flash->layers[i];
        loader_enter_layer(loader, i);
        if (i == own->ngram_layer) flash->ngrams = load_ngram_block(loader, &own->hash, &flash->streams);
        layer->attention_mixer = load_stream_mixer(loader, &flash->streams, MIXER_ATTENTION);
        layer->is_delta = config->is_delta_layer[i];
        if (layer->is_delta)
            layer->delta = load_delta_block(loader, rule);
        else
            layer->attention = load_indexed_attention(loader, &flash->trunk.attention, &indexer);
        layer->moe_mixer = load_stream_mixer(loader, &flash->streams, MIXER_FFN);
        layer->moe = load_feed_forward_block(loader, NULL, true, NULL).moe;
        layer->moe.output = flash->streams.branch;
    }
    return &flash->trunk;
}

typedef struct {
    int streams, rank;
    int index_heads, index_head_size, block, budget;
    size_t ngram_layers;
    int ngram_layer;
} Shape;

static bool set_shape(Config *config, Shape shape, Error *error) {
    if (shape.streams != STREAM_COUNT)
        return FAIL(error, STATUS_UNSUPPORTED, "%d residual streams are not supported (%d are)", shape.streams,
                    STREAM_COUNT);
    if (shape.index_heads != INDEX_HEADS || shape.index_head_size != INDEX_HEAD_SIZE || shape.block != INDEX_BLOCK)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "the indexer needs %d heads of %d and blocks of %d tokens, not %d heads of %d and blocks of %d",
                    INDEX_HEADS, INDEX_HEAD_SIZE, INDEX_BLOCK, shape.index_heads, shape.index_head_size, shape.block);
    if (shape.ngram_layers > 1)
        return FAIL(error, STATUS_UNSUPPORTED, "n-grams in %zu layers are not supported (in one they are)",
                    shape.ngram_layers);
    config->stream_rank = shape.rank;
    config->chosen_blocks = shape.budget / INDEX_BLOCK;
    ((FlashConfig *)config->own)->ngram_layer = shape.ngram_layers ? shape.ngram_layer : -1;
    return config_check_range("rank of the streams' mixers", shape.rank, 1, CONFIG_WIDTH_MAX, error) &&
           config_check_range("indexer's budget", shape.budget, INDEX_BLOCK, INDEX_BLOCK * CHOSEN_BLOCKS_MAX, error) &&
           (!shape.ngram_layers ||
            config_check_range("layer of the n-grams", shape.ngram_layer, 0, config->layers - 1, error));
}

static bool read_json(const Checkpoint *checkpoint, const Json *text, Config *config, Error *error) {
    FlashConfig *own = config->own;
    own->gates_by_sigmoid = str_is(json_string_or(json_get(text, "output_gate_type"), STR("")), "sigmoid");
    config->experts.renormalizes = json_bool_or(json_get(text, "norm_topk_prob"), true);
    const Json *ngram_layers = json_get(text, "ple_layer_ids"); // which count from 1
    Shape shape = {.streams = setting_count(text, "hc_count", STREAM_COUNT),
                   .rank = setting_count(text, "hc_lowrank", 320),
                   .index_heads = setting_count(text, "indexer_n_heads", 0),
                   .index_head_size = setting_count(text, "indexer_head_dim", 0),
                   .block = setting_count(text, "indexer_compress_ratio", 0),
                   .budget = setting_count(text, "indexer_budget", -1),
                   .ngram_layers = json_count(ngram_layers),
                   .ngram_layer = config_count(json_integer_or(json_at(ngram_layers, 0), 0)) - 1};
    return (own->gates_by_sigmoid ? config_require_hidden_silu : config_require_silu)(text, error) &&
           hybrid_read_json(text, config, error) && set_shape(config, shape, error) &&
           (own->ngram_layer < 0 ||
            ngram_hash_from_json(checkpoint, text, config, own->ngram_layer, &own->hash, error));
}

// With transformers 5.17, llama.cpp's converter writes 0 for every layer, and llama.cpp then attends to all tokens. The
// file still has its indexers, and the model was trained with them, so a 0 stands for the published size.
static int block_in_gguf(GgufSection model, const Config *config) {
    for (int i = 0; i < MIN(config->layers, LAYERS_MAX); i++) {
        int block = section_count_at(model, "attention.compress_ratios", i);
        if (!config->is_delta_layer[i] && block > 0 && block != INDEX_BLOCK) return block;
    }
    return INDEX_BLOCK;
}

static bool read_gguf(const Checkpoint *checkpoint, Config *config, Error *error) {
    if (!hybrid_read_gguf(checkpoint, config, error)) return false;
    FlashConfig *own = config->own;
    own->gates_by_sigmoid = true; // GGUF has no key for it
    GgufSection model = config_section(checkpoint, config);
    const GgufValue *ngram_layers = section_find(model, "ple.layers");
    if (!gguf_array_count(ngram_layers) && checkpoint_tensor(checkpoint, "per_layer_token_embd.weight"))
        return FAIL(error, STATUS_INVALID, "there is an n-gram table, but no key %s.ple.layers", model.prefix);
    Shape shape = {.streams = section_count(model, "hyper_connection.count", 0),
                   .rank = section_count(model, "hyper_connection.low_rank", -1),
                   .index_heads = section_count(model, "attention.indexer.head_count", 0),
                   .index_head_size = section_count(model, "attention.indexer.key_length", 0),
                   .block = block_in_gguf(model, config),
                   .budget = section_count(model, "attention.indexer.top_k", -1),
                   .ngram_layers = gguf_array_count(ngram_layers),
                   .ngram_layer = config_count(gguf_integer_at(ngram_layers, 0, -1))};
    return set_shape(config, shape, error) && (own->ngram_layer < 0 || ngram_hash_from_gguf(model, &own->hash, error));
}

// The cache gives a sequence a state only if the model has delta layers, and the rings lie in it.
static bool check(const Config *config, Error *error) {
    return hybrid_check(config, error) &&
           (memchr(config->is_delta_layer, true, (size_t)config->layers) ||
            FAIL(error, STATUS_UNSUPPORTED, "a model with an indexer needs a delta-rule layer"));
}

static void sign(const Config *config, Signature *signature) {
    const FlashConfig *own = config->own;
    config_sign(signature, " blocks %d sigmoid %d n-grams %d %" PRIx64, config->chosen_blocks, own->gates_by_sigmoid,
                own->ngram_layer, ngram_hash_digest(&own->hash));
}

const Family family_flash_next = {
    .name = "qwen3.8-flash-next",
    .model_types = {"qwen4_exp", "qwen4_exp_text"},
    .gguf_architecture = "qwen4exp",
    .tower = TOWER_QWEN,
    .experts = EXPERTS_REPLACE_FFN,
    .may_have_mtp = true,
    .sampling = &hybrid_sampling,
    .own_config_size = sizeof(FlashConfig),
    .read_json = read_json,
    .read_gguf = read_gguf,
    .check = check,
    .sign = sign,
    .load = load,
    .forward = forward,
};
