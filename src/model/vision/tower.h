// A vision tower turns an image's pixels into rows for a model. It has a back end to itself, and each step is one piece
// of one image, so the rows' bits depend on the image alone.
#pragma once

#include "formats/checkpoint.h"
#include "model/vision/image_layout.h"

#include <stdatomic.h>

typedef struct Tower Tower;

enum { IMAGE_TOKENS_MAX = 16000 }; // so that a step's patches can be counted in 16 bits

typedef struct {
    int most_tokens; // of an image; 0 for the default. A tower may give fewer
    Quantization quantization;
} TowerOptions;

typedef struct {
    VisionInfo vision;
    int image_rows;     // the most that one image has, over all its pieces
    size_t pixel_bytes; // the most that one image has
    size_t weight_bytes;
    // Of its largest step, as f32:
    size_t row_bytes;     // all the rows
    size_t operand_bytes; // of those, the ones that a GPU keeps as f16
    size_t staging_bytes; // the widest input of a matmul
    size_t passing_bytes; // the widest rows that go to or from the host
    size_t host_bytes;    // that the tower itself holds
    char signature[160];  // all but the tensors and the layout that decides the numbers
} TowerInfo;

// Whether a model's own files have the tensors of a tower that suits it.
bool tower_is_in(const Checkpoint *files, const ModelInfo *model);

// Checks the settings, and every tensor's presence and shape, without reading weights. `files` is an mmproj file, or
// the model's own. A kind of tower that Hearth lacks fails with STATUS_UNSUPPORTED.
bool tower_describe(const Checkpoint *files, const ModelInfo *model, TowerOptions options, TowerInfo *info,
                    Error *error);

// Loads the weights and prepares the back end. Keeps nothing of the files.
Tower *tower_load(const Checkpoint *files, const ModelInfo *model, TowerOptions options, Backend *backend,
                  Error *error);
void tower_destroy(Tower *tower); // after the back end's last step; takes NULL

// `layout` is one of this tower's, and `rows` receives [piece][token][the model's hidden size]. Once `is_unwanted`,
// which may be NULL, is set, it fails within a layer.
bool tower_encode(Tower *tower, const ImageLayout *layout, const uint8_t *pixels, float *rows,
                  const atomic_bool *is_unwanted, Error *error);
