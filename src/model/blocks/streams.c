#include "model/blocks/streams.h"

#include <stdio.h>
#include <stdlib.h>

// Published norms have a mean of 0.2 without their 1.
#define BARE_MEAN_MAX 0.7

static const TensorName mixer_stems[] = {[MIXER_ATTENTION] = {"hc_attn", "attn_hyper_connection"},
                                         [MIXER_FFN] = {"hc_ffn", "mlp_hyper_connection"}};

typedef struct {
    char gguf[NAME_MAX_BYTES], safetensors[NAME_MAX_BYTES];
} NameRoom;

static TensorName part_name(NameRoom *room, TensorName stem, const char *gguf, const char *safetensors) {
    snprintf(room->gguf, sizeof room->gguf, "%s_%s.weight", stem.gguf, gguf);
    snprintf(room->safetensors, sizeof room->safetensors, "%s.%s.weight", stem.safetensors, safetensors);
    return (TensorName){room->gguf, room->safetensors};
}

static int streams_width(const Loader *loader) {
    return STREAM_COUNT * loader->config->hidden_size;
}

Streams load_streams(Loader *loader, Rows *input) {
    int width = streams_width(loader), rank = loader->config->stream_rank;
    Streams streams = {.input = input};
    streams.values = loader_rows(loader, ROWS_RESIDUAL, width);
    streams.branch = loader_rows(loader, ROWS_RESIDUAL, loader->config->hidden_size);
    streams.normed = loader_rows(loader, ROWS_OPERAND, width);
    streams.low = loader_rows(loader, ROWS_RESIDUAL, rank);
    streams.activated = loader_rows(loader, ROWS_OPERAND, rank);
    streams.gates = loader_rows(loader, ROWS_RESIDUAL, width);
    for (size_t i = 0; i < COUNT_OF(streams.shares); i++)
        streams.shares[i] = loader_rows(loader, ROWS_PROJECTED, STREAM_COUNT * STREAM_COUNT);
    return streams;
}

static StreamMixer load_mixer(Loader *loader, const Streams *streams, TensorName stem, const char *gguf_norm) {
    int width = streams_width(loader), rank = loader->config->stream_rank;
    NameRoom room;
    TensorName norm = part_name(&room, stem, "norm", "hc_norm");
    if (gguf_norm && !loader_find(loader, norm)) norm.gguf = gguf_norm;
    StreamMixer mixer = {
        streams, {streams->values, load_norm(loader, norm, width), .output = streams->normed}, NULL, NULL};
    mixer.down = load_matrix(loader, part_name(&room, stem, "down", "input_mix_weight_down"), rank, width);
    mixer.up = load_matrix(loader, part_name(&room, stem, "up", "input_mix_weight_up"), width, rank);
    return mixer;
}

StreamMixer load_stream_mixer(Loader *loader, const Streams *streams, MixerPlace place) {
    StreamMixer mixer = load_mixer(loader, streams, mixer_stems[place], NULL);
    NameRoom room;
    mixer.norm.inject = load_vector(loader, part_name(&room, mixer_stems[place], "inject", "block_inject_weight"),
                                    STREAM_COUNT * streams_width(loader));
    mixer.norm.shares = streams->shares[place];
    return mixer;
}

StreamMixer load_head_mixer(Loader *loader, const Streams *streams, const char *gguf_stem, const char *gguf_norm) {
    return load_mixer(loader, streams, (TensorName){gguf_stem, "hyper_connection_mixer"}, gguf_norm);
}

bool stream_norms_lack_one(Loader *loader, int layers) {
    double sum = 0;
    for (int i = 0; loader->backend && i < layers; i++) {
        loader_enter_layer(loader, i);
        for (size_t place = 0; place < COUNT_OF(mixer_stems); place++) {
            NameRoom room;
            sum += loader_mean(loader, part_name(&room, mixer_stems[place], "norm", "hc_norm"));
        }
    }
    return sum < BARE_MEAN_MAX * layers * (int)COUNT_OF(mixer_stems);
}

void streams_fill(Pass *pass, const Streams *streams) {
    op_copy(pass, &(RowCopy){.to = streams->values});
    op_write_streams(pass, &(StreamWrite){.branch = streams->input, .streams = streams->values});
}

static void read_sum(Pass *pass, const Rows *from, const Rows *gates, float scale, Rows *to) {
    StreamRead read = {from, gates, .output = to};
    for (int i = 0; i < STREAM_COUNT; i++) read.scales[i] = scale;
    op_read_streams(pass, &read);
}

void streams_average(Pass *pass, const Streams *streams) {
    read_sum(pass, streams->values, NULL, 1.F / STREAM_COUNT, streams->input);
}

void streams_read(Pass *pass, const StreamMixer *mixer) {
    const Streams *streams = mixer->streams;
    op_norm_streams(pass, &mixer->norm);
    op_project_set(pass, streams->normed, mixer->down, streams->low);
    op_silu(pass, streams->low, streams->activated);
    op_project_set(pass, streams->activated, mixer->up, streams->gates);
    read_sum(pass, streams->normed, streams->gates, 1, streams->input); // the norm has divided by their count
}

void streams_write(Pass *pass, const StreamMixer *mixer) {
    op_write_streams(pass, &(StreamWrite){mixer->streams->branch, mixer->norm.shares, mixer->streams->values});
}
