// Each rule rounds just where its model's processor in transformers does, since a pixel more can mean other tokens.
#include "model/vision/image_layout.h"

#include "base/common.h"

#include <math.h>

enum { QWEN_ASPECT_MAX = 200 };

// Each side goes to the nearest whole number of tokens, with halves to the even one, unless the area is out of range.
static ImageSize qwen_size(const VisionInfo *vision, ImageSize size) {
    double side = vision->token_side, area = (double)size.width * size.height;
    double columns = nearbyint(size.width / side), rows = nearbyint(size.height / side);
    if (columns * rows > vision->most_tokens) {
        double shrink = sqrt(area / (vision->most_tokens * side * side));
        columns = fmin(fmax(floor(size.width / shrink / side), 1), vision->most_tokens);
        rows = fmin(fmax(floor(size.height / shrink / side), 1), vision->most_tokens);
    } else if (columns * rows < vision->least_tokens) {
        double growth = sqrt(vision->least_tokens * side * side / area);
        columns = ceil(size.width * growth / side);
        rows = ceil(size.height * growth / side);
    }
    // Rounding up can pass a limit that is near the least area.
    double *longer = columns > rows ? &columns : &rows;
    *longer = fmin(*longer, floor(vision->most_tokens / fmin(columns, rows)));
    return (ImageSize){(int)(columns * side), (int)(rows * side)};
}

// Scaled, up or down, to nearly the most tokens.
static ImageSize gemma_size(const VisionInfo *vision, ImageSize size) {
    int side = vision->token_side, most = vision->most_tokens;
    double scale = sqrt((double)most * side * side / ((double)size.width * size.height));
    int columns = (int)floor(scale * size.width / side), rows = (int)floor(scale * size.height / side);
    if (rows == 0) return (ImageSize){MIN(size.width / size.height, most) * side, side};
    if (columns == 0) return (ImageSize){side, MIN(size.height / size.width, most) * side};
    return (ImageSize){columns * side, rows * side};
}

// Gives the longer side a length, and the other the next multiple of `unit` from its share of that.
static ImageSize with_longer_side(ImageSize size, int length, int unit) {
    double aspect = (double)size.width / size.height;
    if (size.width >= size.height) return (ImageSize){length, MAX(ROUND_UP((int)(length / aspect), unit), 1)};
    return (ImageSize){MAX(ROUND_UP((int)(length * aspect), unit), 1), length};
}

static ImageLayout smolvlm_layout(const VisionInfo *vision, ImageSize size) {
    int tile = vision->tile_side;
    ImageLayout layout = {RESIZE_LANCZOS, 1, {{tile, tile}}, .piece_count = 1, .piece = {tile, tile}};
    if (!vision->longest_side) return layout;
    layout.step_count = 2;
    layout.steps[0] = with_longer_side(size, vision->longest_side, 2);
    ImageSize whole = with_longer_side(layout.steps[0], ROUND_UP(vision->longest_side, tile), tile);
    layout.steps[1] = (ImageSize){MAX(whole.width, tile), MAX(whole.height, tile)};
    int tiles = layout.steps[1].width / tile * (layout.steps[1].height / tile);
    if (tiles == 1) return layout;
    layout.overview = layout.piece;
    layout.piece_count = tiles + 1;
    return layout;
}

bool image_layout(const VisionInfo *vision, ImageSize size, ImageLayout *layout, Error *error) {
    int shorter = MIN(size.width, size.height), longer = MAX(size.width, size.height);
    if (vision->kind == TOWER_NONE) return FAIL(error, STATUS_INVALID, "the model cannot see images");
    if (shorter < 1) return FAIL(error, STATUS_INVALID, "an image of %dx%d has no pixels", size.width, size.height);
    if (vision->kind == TOWER_QWEN && longer > (int64_t)shorter * QWEN_ASPECT_MAX)
        return FAIL(error, STATUS_INVALID, "an image of %dx%d is too narrow: the model takes sides of up to %d to 1",
                    size.width, size.height, QWEN_ASPECT_MAX);
    if (vision->kind == TOWER_SMOLVLM) {
        *layout = smolvlm_layout(vision, size);
    } else {
        ImageSize whole = vision->kind == TOWER_QWEN ? qwen_size(vision, size) : gemma_size(vision, size);
        *layout = (ImageLayout){RESIZE_BICUBIC, 1, {whole}, .piece_count = 1, .piece = whole};
    }
    layout->piece_tokens = layout->piece.width / vision->token_side * (layout->piece.height / vision->token_side);
    return true;
}

size_t image_pixel_bytes(const ImageLayout *layout) {
    ImageSize whole = layout->steps[layout->step_count - 1];
    return 3 * ((size_t)whole.width * whole.height + (size_t)layout->overview.width * layout->overview.height);
}

static void write_smolvlm_text(const ImageLayout *layout, Buffer *text) {
    const char *mark = "<fake_token_around_image>";
    int tiles = layout->piece_count - 1, columns = layout->steps[layout->step_count - 1].width / layout->piece.width;
    for (int i = 0; i < tiles; i++)
        buffer_printf(text, "%s<row_%d_col_%d><image>%s", mark, i / columns + 1, i % columns + 1,
                      i % columns == columns - 1 ? "\n" : "");
    buffer_printf(text, "%s%s<global-img><image>%s", tiles ? "\n" : "", mark, mark);
}

void image_write_text(const VisionInfo *vision, const ImageLayout *layout, Buffer *text) {
    if (vision->kind == TOWER_SMOLVLM)
        write_smolvlm_text(layout, text);
    else
        buffer_printf(text, vision->kind == TOWER_GEMMA4 ? "<|image>%s<image|>" : "%s", vision->placeholder);
}
