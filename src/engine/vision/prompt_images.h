// The images of one sequence: the keys by which the cache knows their rows, the positions that follow from them, and
// the sequence's hold on the rows that it is about to compute with.
#pragma once

#include "engine/vision/image_encoder.h"

typedef struct {
    ImageRequest request;
    int begin, end;     // from its first row to past its last
    Encoding *encoding; // NULL unless it is held
    const float *rows;  // NULL until those are ready
} PromptImage;

typedef struct {
    int begin, end;
    int image, first_row; // within that image's rows
} ImagePiece;

// `{0}` is a sequence without images.
typedef struct {
    PromptImage *images;
    ImagePiece *pieces;
    int image_count, piece_count;
    int width;                // of a row
    int token_side;           // in pixels; 0 unless the rows have places in a grid
    int32_t *keys;            // up to the sequence's limit. A reply's tokens are added by their job
    int32_t *rotations;       // likewise; NULL unless the rows have places in a grid
    int first_held, end_held; // the images whose encodings it holds
} PromptImages;

// Checks the request's images against its tokens. `tokens` is the job's copy, and gets the ids that the model wants for
// images' rows. Whether or not it succeeds, prompt_images_free undoes it.
bool prompt_images_create(PromptImages *images, const JobRequest *request, const EngineInfo *info, int32_t *tokens,
                          int token_limit, Error *error);
void prompt_images_free(PromptImages *images); // once it holds no encoding

// Lets go of the images before `position`, and holds up to `count` of those after it, as far as there is room. Fails if
// one cannot be encoded.
bool prompt_images_hold(PromptImages *images, ImageEncoder *encoder, int position, int count, Error *error);
void prompt_images_release(PromptImages *images, ImageEncoder *encoder);

static inline bool prompt_images_wait_for_room(const PromptImages *images) {
    return images->first_held == images->end_held && images->end_held < images->image_count;
}

// The first position, from the one that was last given to prompt_images_hold, whose row is not ready; or INT32_MAX.
int prompt_images_ready_end(const PromptImages *images);

// The piece that a step would be cut within if it ended at `position`, where rows see the whole of theirs; or NULL.
const ImagePiece *prompt_images_cut(const PromptImages *images, int position);

// Gives a span the positions that it is rotated to and, in `rows`, what it has of images. `rows` has room for the span,
// and may be NULL for a span past the prompt.
void prompt_images_place(const PromptImages *images, Span *span, ImageRow *rows);
