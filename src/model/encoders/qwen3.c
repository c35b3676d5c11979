// Qwen3-Embedding and Qwen3-Reranker: Qwen3's causal layers, of which only the last row's result is used. The
// reranker's score is the logit of "yes" less that of "no", whose sigmoid is the softmax over the two.
#include "model/encoders/network.h"
#include "text/tokenizer.h"

extern const Family family_qwen3;

typedef struct {
    AttentionBlock attention;
    FeedForwardBlock ffn;
} Qwen3Layer;

typedef struct {
    const Matrix *embedding;
    RowSum output_norm;
    Qwen3Layer layers[];
} Qwen3;

static const TensorName EMBEDDING = {"token_embd.weight", "embed_tokens.weight"};

static void forward(const void *model, Pass *pass) {
    const Encoder *encoder = model;
    const Qwen3 *qwen = encoder->network;
    Rows *residual = encoder->residual;

    op_embed(pass, qwen->embedding, residual);
    for (const Qwen3Layer *layer = qwen->layers; layer < qwen->layers + encoder->config.layers; layer++) {
        op_project(pass, residual, &layer->attention.input);
        op_attend_spans(pass, &layer->attention.attention);
        op_project_add(pass, layer->attention.attention.output, layer->attention.output, residual);
        feed_forward(pass, &layer->ffn, residual);
        encoder_end_layer(encoder, pass, (int)(layer - qwen->layers));
    }
    op_sum(pass, &qwen->output_norm);
    encoder_pool(encoder, pass);
}

// The ids of "yes" and of "no".
static bool find_answers(const Checkpoint *checkpoint, int32_t answers[2], Error *error) {
    Tokenizer *tokenizer = tokenizer_load(checkpoint, error);
    Buffer ids = {0};
    bool ok = tokenizer && tokenizer_encode(tokenizer, STR("yes"), NULL, 0, &ids, error) &&
              tokenizer_encode(tokenizer, STR("no"), NULL, 0, &ids, error) &&
              (BUFFER_COUNT(&ids, int32_t) == 2 ||
               FAIL(error, STATUS_UNSUPPORTED, "\"yes\" and \"no\" are not single tokens"));
    if (ok) memcpy(answers, ids.data, ids.size);
    buffer_free(&ids);
    tokenizer_destroy(tokenizer);
    return ok;
}

static bool read_answer_rows(Loader *loader, const Tensor *head, float *rows) {
    int32_t answers[2];
    if (!find_answers(loader->checkpoint, answers, loader->error)) return false;
    if (!head || head->columns != loader->config->hidden_size || head->rows <= MAX(answers[0], answers[1]))
        return FAIL(loader->error, STATUS_INVALID,
                    "the model's head is missing, or has no rows for \"yes\" and \"no\"");
    return tensor_read_floats(head, answers[0], 1, rows, loader->error) &&
           tensor_read_floats(head, answers[1], 1, rows + head->columns, loader->error);
}

// A GGUF file has the two rows as a tensor of their own, unless it was converted as a chat model.
static void load_head(Encoder *encoder, Loader *loader) {
    int width = loader->config->hidden_size;
    TensorName answers = {"cls.output.weight", ""};
    float *rows = NULL;
    if (loader->is_gguf && loader_find(loader, answers)) {
        rows = load_host_floats(loader, answers, 2, width);
    } else if (loader->backend) {
        if (!loader->config->tied_head) loader_enter_head(loader);
        const Tensor *head = loader_find(
            loader, loader->config->tied_head ? EMBEDDING : (TensorName){"output.weight", "lm_head.weight"});
        rows = loader_allocate(loader, 2 * (size_t)width * sizeof *rows);
        if (rows && !loader->failed) loader->failed = !read_answer_rows(loader, head, rows);
    }
    for (int i = 0; rows && i < width; i++) rows[i] -= rows[width + i];
    encoder->head.output = rows;
}

static void load(Encoder *encoder, Loader *loader) {
    const Config *config = loader->config;
    Qwen3 *qwen = loader_allocate(loader, sizeof *qwen + (size_t)config->layers * sizeof(Qwen3Layer));
    if (!qwen) return;
    encoder->network = qwen;
    if (!loader_find(loader, EMBEDDING)) loader->trunk_prefix = ""; // saved without a head
    loader_enter_trunk(loader);
    if (encoder->info.purpose == PURPOSE_RERANKING) load_head(encoder, loader); // first, as it may read the tokenizer
    loader_enter_trunk(loader);
    qwen->embedding = load_matrix(loader, EMBEDDING, config->vocabulary, config->hidden_size);
    Norm norm = load_norm(loader, (TensorName){"output_norm.weight", "norm.weight"}, config->hidden_size);
    qwen->output_norm = (RowSum){{{.input = encoder->residual, .norm = norm, .scale = 1}}, encoder->residual};
    Attention attention = load_shared_attention(loader, false);
    Rows *hidden = loader_rows(loader, ROWS_OPERAND, config->ffn_size);
    for (int i = 0; i < config->layers; i++) {
        loader_enter_layer(loader, i);
        qwen->layers[i].attention = load_attention_block(loader, &attention, true);
        qwen->layers[i].ffn = load_feed_forward_block(loader, "ffn_norm.weight", false, hidden);
    }
}

extern const EncoderFamily encoder_qwen3;
const EncoderFamily encoder_qwen3 = {&family_qwen3, POOLING_LAST, POOLING_LAST, load, forward};
