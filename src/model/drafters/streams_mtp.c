// Flash-Next's multi-token prediction layer. It works as Qwen3.5's does in mtp.c, but its hidden state is all the
// streams before the head's mixer, and each of them is joined with the token by itself.
#include "model/drafters/streams_mtp.h"

#include "base/os/file.h"
#include "model/blocks/indexed_attention.h"
#include "model/blocks/streams.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    Drafter base;
    int last_layer;
    Streams streams; // the model's rows, but for the values
    Norm hidden_norm;
    Projection join_token, join_hidden; // of the input, into the branch
    StreamMixer attention_mixer, moe_mixer, head_mixer;
    IndexedAttention attention;
    Moe moe;
} StreamsMtp;

// Leaves the attention's input.
static void join_inputs(const StreamsMtp *mtp, Pass *pass) {
    const Trunk *trunk = mtp->base.trunk;
    const Streams *own = &mtp->streams;
    op_shift(pass, &(RowCopy){trunk->streams->values, mtp->hidden_norm, own->values, 0});
    for (int i = 0; i < STREAM_COUNT; i++) {
        StreamRead one = {.streams = own->values, .output = own->input};
        one.scales[i] = 1;
        op_read_streams(pass, &one);
        op_project(pass, own->input, &mtp->join_hidden);
        op_copy(pass, &(RowCopy){own->branch, {0}, own->values, i * rows_width(own->branch)});
    }
    op_embed(pass, trunk->embedding, own->input);
    op_project(pass, own->input, &mtp->join_token);
    op_write_streams(pass, &(StreamWrite){.branch = own->branch, .streams = own->values});
    streams_read(pass, &mtp->attention_mixer);
}

static void observe(const Drafter *drafter, Pass *pass, int layer) {
    const StreamsMtp *mtp = (const StreamsMtp *)drafter;
    if (layer != mtp->last_layer) return;
    join_inputs(mtp, pass);
    op_store_ring(pass, drafter->trunk->streams->values);
    indexed_attention_store(pass, &mtp->attention, mtp->streams.input);
}

static void forward(const void *model, Pass *pass) {
    const StreamsMtp *mtp = model;
    const Streams *own = &mtp->streams;
    join_inputs(mtp, pass);
    indexed_attention(pass, &mtp->attention, own->input, own->branch);
    streams_write(pass, &mtp->attention_mixer);

    streams_read(pass, &mtp->moe_mixer);
    op_mix_experts(pass, own->input, &mtp->moe);
    streams_write(pass, &mtp->moe_mixer);

    // The next draft step takes these in place of the model's streams.
    op_store_ring(pass, own->values);
    streams_read(pass, &mtp->head_mixer);
    op_sample(pass, own->input, &mtp->base.trunk->head);
}

// GGUF has the two matrices side by side, the token's first. Their rows are parted as they are stored.
static void load_joins_from_gguf(Loader *loader, const Matrix **halves[2]) {
    int width = loader->config->hidden_size;
    Quantization quantization = loader->quantization;
    loader->quantization = QUANTIZE_NONE;
    Tensor both = loader_matrix(loader, (TensorName){"nextn.eh_proj.weight", NULL}, width, 2 * width);
    loader->quantization = quantization;
    if (loader->failed) return;
    if (both.factors || width % weight_column_multiple(both.type, both.layout)) {
        loader->failed = !FAIL(loader->error, STATUS_UNSUPPORTED, "the tensor %s cannot be cut in halves as %s",
                               both.name, weight_type_name(both.type));
        return;
    }
    size_t row_bytes = tensor_data_bytes(&both, (size_t)width);
    char *bytes = loader->backend ? loader_borrow(loader, (size_t)width * row_bytes) : NULL;
    for (size_t half = 0; half < 2; half++) {
        for (size_t row = 0; bytes && !loader->failed && row < (size_t)width; row++)
            loader->failed =
                !file_read_at(both.data.descriptor, both.data.path, both.data.offset + (2 * row + half) * row_bytes,
                              bytes + row * row_bytes, row_bytes, loader->error);
        Tensor matrix = tensor_in_memory(both.name, both.type, both.layout, width, width, bytes);
        *halves[half] = loader_hand_over(loader, &matrix);
    }
    free(bytes);
}

static void load_joins(Loader *loader, StreamsMtp *mtp) {
    int width = loader->config->hidden_size;
    mtp->join_token = mtp->join_hidden = (Projection){.part_count = 1, .parts = {{.output = mtp->streams.branch}}};
    mtp->join_token.norm = load_norm(loader, (TensorName){"nextn.enorm.weight", "pre_fc_norm_embedding.weight"}, width);
    mtp->hidden_norm =
        load_norm(loader, (TensorName){"nextn.hnorm.weight", "pre_fc_norm_hidden.weight"}, STREAM_COUNT * width);
    const Matrix **halves[] = {&mtp->join_token.parts[0].matrix, &mtp->join_hidden.parts[0].matrix};
    if (loader->is_gguf) {
        load_joins_from_gguf(loader, halves);
    } else {
        *halves[0] = load_matrix(loader, (TensorName){NULL, "fc_embedding.weight"}, width, width);
        *halves[1] = load_matrix(loader, (TensorName){NULL, "fc_hidden.weight"}, width, width);
    }
}

// Older GGUF files of the layer alone name its last mixer as a model's, or that mixer's norm as Qwen3.5's last one.
static StreamMixer load_last_mixer(Loader *loader, const Streams *streams) {
    if (!loader->is_gguf || loader_find(loader, (TensorName){"nextn.hc_head_down.weight", NULL}))
        return load_head_mixer(loader, streams, "nextn.hc_head", "nextn.shared_head_norm.weight");
    char norm[NAME_MAX_BYTES];
    snprintf(norm, sizeof norm, "%snextn.shared_head_norm.weight", loader->prefix);
    loader_enter_trunk(loader);
    return load_head_mixer(loader, streams, "output_hc", norm);
}

Drafter *streams_mtp_load(Loader *loader, const Loader *model, const Trunk *trunk) {
    StreamsMtp *mtp = loader_allocate(loader, sizeof *mtp);
    if (!mtp) return NULL;
    mtp->base = (Drafter){.trunk = trunk, .observe = observe, .forward = forward};
    mtp->last_layer = loader->config->layers - 1;
    mtp->streams = *trunk->streams;
    mtp->streams.values = loader_rows(loader, ROWS_RESIDUAL, STREAM_COUNT * loader->config->hidden_size);
    if (!loader->is_gguf) {
        loader->norms_lack_one =
            model->checkpoint == loader->checkpoint ? model->norms_lack_one : stream_norms_lack_one(loader, 1);
        loader_enter_trunk(loader);
    }
    load_joins(loader, mtp);
    mtp->head_mixer = load_last_mixer(loader, &mtp->streams);

    loader_enter_layer(loader, loader->is_gguf ? loader->config->layers : 0);
    Attention attention = trunk->attention;
    attention.is_drafters = true;
    Indexer indexer = load_shared_indexer(loader, attention.rope);
    mtp->attention_mixer = load_stream_mixer(loader, &mtp->streams, MIXER_ATTENTION);
    mtp->attention = load_indexed_attention(loader, &attention, &indexer);
    mtp->moe_mixer = load_stream_mixer(loader, &mtp->streams, MIXER_FFN);
    mtp->moe = load_feed_forward_block(loader, NULL, true, NULL).moe;
    mtp->moe.output = mtp->streams.branch;
    return &mtp->base;
}
