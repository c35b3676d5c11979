// What a model makes of an image, found from its width and height alone: how it is resized and cut, and the tokens
// that stand for it in a prompt.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "image/resize.h"
#include "model/config/info.h"

typedef struct {
    TowerKind kind;          // TOWER_NONE if the model cannot see
    const char *placeholder; // the control token that its chat template writes for an image
    int token_side;          // in pixels, of the square that one token stands for
    int least_tokens;        // of one piece
    int most_tokens;
    int longest_side; // to which SmolVLM scales an image before it cuts tiles; 0 if it cuts none
    int tile_side;
    bool rows_are_padding;   // an image's rows have the id 0 in the model, and not the placeholder's
    bool has_grid_positions; // an image's tokens have positions in two dimensions, and take up only its longer side
    bool sees_whole_images;  // an image's tokens attend to each other, so they are computed in one step
} VisionInfo;

typedef struct {
    int width, height;
} ImageSize;

// A piece is what the tower encodes alone: a whole image, or a tile, or the overview that follows the tiles.
typedef struct {
    ResizeFilter filter;
    int step_count;
    ImageSize steps[2]; // each resizes the result of the one before
    ImageSize overview; // resized from the last step's result; all zeros if there are no tiles
    int piece_count, piece_tokens;
    ImageSize piece; // in pixels
} ImageLayout;

// Fails with STATUS_INVALID for a shape that the model does not take.
bool image_layout(const VisionInfo *vision, ImageSize size, ImageLayout *layout, Error *error);

// Of the last step's pixels and then the overview's, each as rows of RGB without padding.
size_t image_pixel_bytes(const ImageLayout *layout);

// Appends the text that takes the place of the template's placeholder, and is tokenized with the template's own text
// around it. It has the placeholder once for each piece, and the prompt has that token `piece_tokens` times there.
void image_write_text(const VisionInfo *vision, const ImageLayout *layout, Buffer *text);
