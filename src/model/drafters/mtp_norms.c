#include "model/drafters/mtp_norms.h"

#include <math.h>

// In published models an MTP norm with its 1 has a mean from 0.1 below that of the trunk's norms of its kind to 0.6
// above it. Without, it is therefore at least 0.4 below.
#define BARE_GAP 0.3F
// The two norms before the join have no such kin. They damp their inputs: with the 1 their means are 0.27 or more, and
// without it mostly negative.
#define JOIN_MEAN_MIN 0.25F

typedef enum { IN_LAYER, AT_END, BEFORE_JOIN } NormPlace;

static const struct {
    TensorName name;
    NormPlace place;
} norms[MTP_NORM_COUNT] = {
    {{"attn_norm.weight", "input_layernorm.weight"}, IN_LAYER},
    {{"post_attention_norm.weight", "post_attention_layernorm.weight"}, IN_LAYER},
    {{"attn_q_norm.weight", "self_attn.q_norm.weight"}, IN_LAYER},
    {{"attn_k_norm.weight", "self_attn.k_norm.weight"}, IN_LAYER},
    {{"output_norm.weight", "norm.weight"}, AT_END},
    {{"", "pre_fc_norm_embedding.weight"}, BEFORE_JOIN},
    {{"", "pre_fc_norm_hidden.weight"}, BEFORE_JOIN},
};

// The mean of the trunk's weights for one norm, over all the layers that have it. It includes the 1 that some files
// leave out of their norms.
static float trunk_mean(Loader *trunk, TensorName name, NormPlace place) {
    float sum = 0;
    int count = 0;
    for (int layer = 0; layer < (place == IN_LAYER ? trunk->config->layers : 1); layer++) {
        if (place == IN_LAYER)
            loader_enter_layer(trunk, layer);
        else
            loader_enter_trunk(trunk);
        float mean = loader_mean(trunk, name);
        sum += isnan(mean) ? 0 : mean;
        count += !isnan(mean);
    }
    return sum / (float)count + (trunk->norms_lack_one ? 1.F : 0.F);
}

BareNorms mtp_find_bare_norms(Loader *mtp, const Loader *model) {
    Loader trunk = *model;
    BareNorms bare = {0};
    // The makers' own files have a bare trunk, and add the 1 nowhere.
    bool may_be_original = model->norms_lack_one && model->checkpoint == mtp->checkpoint;
    for (int i = 0, count = 0; i < MTP_NORM_COUNT; i++) {
        if (norms[i].place == IN_LAYER)
            loader_enter_layer(mtp, 0);
        else
            loader_enter_trunk(mtp);
        float mean = loader_mean(mtp, norms[i].name);
        bool is_first_bare = bare.mask & 1;
        bool is_bare = norms[i].place == BEFORE_JOIN
                           ? mean < (is_first_bare ? JOIN_MEAN_MIN : 0)
                           : mean < trunk_mean(&trunk, norms[i].name, norms[i].place) - BARE_GAP;
        if (!is_bare && !(may_be_original && is_first_bare)) continue;
        bare.names[count++] = norms[i].name.safetensors;
        bare.mask |= 1U << i;
    }
    mtp->failed |= trunk.failed;
    return bare;
}
