// What a kind of tower provides, and what it is given. A piece's patches are in the order of its tokens, and each
// token's patches row by row, so those that merge are consecutive rows.
#pragma once

#include "model/blocks/blocks.h"
#include "model/blocks/modules.h"
#include "model/vision/settings.h"

typedef struct {
    const char *prefixes[3]; // of its tensors in safetensors: as transformers saves them, and as MLX does
    TensorName patches;      // the module that embeds a patch
    bool has_two_frames;     // which GGUF stores apart
    bool keeps_pixel_range;  // from 0 to 1, rather than from -1
    void (*load)(Tower *tower, Loader *loader); // a failure is left in the loader
    // Which entries of its table a patch's learned position is the sum of, as RowLookup has them.
    void (*find_taps)(const Tower *tower, int down, int across, float *taps);
    Forward *vision, *projector; // take the Tower as their model
} TowerFamily;

extern const TowerFamily tower_smolvlm, tower_qwen, tower_gemma4, tower_gemma4_embedder;

struct Tower {
    const TowerFamily *family;
    TowerSettings settings;
    Arena arena;
    size_t host_bytes; // in the arena
    Backend *backend;
    Workload workload;
    Rows *pixels, *residual, *output;
    RowLookup positions; // the family's load sets the table
    const void *network;
    const float *output_bias; // may be NULL

    // Of the piece that is being encoded.
    ImageRow *places;         // [patch]
    const int32_t *rotations; // all 0
    ImageSize grid;           // in patches
    const uint8_t *corner;    // its first pixel
    size_t pixel_row_bytes;
    float *results;
    const atomic_bool *is_unwanted;
};

static inline int tower_patch_count(const Tower *tower) {
    return tower->grid.width * tower->grid.height;
}

static inline int tower_token_patches(const Tower *tower) {
    return tower->settings.merged_side * tower->settings.merged_side;
}

// The host's parts of the programs.
void tower_take_pixels(const Tower *tower, Pass *pass);   // into `pixels`, as [down][across][channel] of each patch
void tower_add_positions(const Tower *tower, Pass *pass); // to `residual`
void tower_pause(const Tower *tower, Pass *pass);
void tower_give_output(const Tower *tower, Pass *pass); // with its bias

// Loading.
void *tower_keep(Tower *tower, Loader *loader, size_t size); // zeroed; NULL if the tower is only described
void tower_enter_layer(Loader *loader, const char *layers, int index);
void tower_enter_projector(Loader *loader);           // its names lie beside the tower's, not within them
int tower_patch_width(const TowerSettings *settings); // with padding

// Reads values that a file has for each pixel and channel of a patch, for `rows` outputs, in the order of
// tower_take_pixels. The frames of a video's patch are added up, since an image is the same in each. To be freed.
float *tower_read_patch_weights(const Tower *tower, Loader *loader, TensorName name, int rows);
Projection tower_load_patches(const Tower *tower, Loader *loader, bool has_bias); // into `residual`
Attention tower_load_attention(Loader *loader, bool rotates);
