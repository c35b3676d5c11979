// Residual streams, which are also called hyper-connections. Each sublayer reads a gated mean of the streams, and adds
// its result to each of them with a weight of its own.
#pragma once

#include "model/blocks/blocks.h"

// The rows that all mixers share.
typedef struct Streams {
    Rows *values;
    Rows *input, *branch; // what a sublayer reads, and what it writes
    Rows *normed, *low, *activated, *gates;
    Rows *shares[2]; // neighbouring sublayers alternate, so that one kernel can end the first and begin the second
} Streams;

typedef struct {
    const Streams *streams;
    StreamNorm norm;
    const Matrix *down, *up;
} StreamMixer;

typedef enum { MIXER_ATTENTION, MIXER_FFN } MixerPlace;

Streams load_streams(Loader *loader, Rows *input);

// The first reads the layer that the loader has entered. The second has no sublayer after it, but the head, and is
// found in GGUF by a stem such as "output_hc". There its norm may have another name, if `gguf_norm` is not NULL.
StreamMixer load_stream_mixer(Loader *loader, const Streams *streams, MixerPlace place);
StreamMixer load_head_mixer(Loader *loader, const Streams *streams, const char *gguf_stem, const char *gguf_norm);

// MLX's converters disagree on whether to add 1 to the norms, and use the same names either way. This tells by the mean
// over the mixers of the first `layers` layers, since single norms stray too far.
bool stream_norms_lack_one(Loader *loader, int layers);

void streams_fill(Pass *pass, const Streams *streams);    // each stream becomes the input
void streams_average(Pass *pass, const Streams *streams); // the input becomes their mean
void streams_read(Pass *pass, const StreamMixer *mixer);  // into the input
void streams_write(Pass *pass, const StreamMixer *mixer); // from the branch
