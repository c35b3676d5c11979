#include "engine/vision/prompt_images.h"

#include <assert.h>
#include <stdlib.h>

static Key name_rows(const EngineInfo *info, const JobImage *image, const ImageLayout *layout) {
    Str parts[] = {
        {(const char *)info->tower_key.bytes, sizeof info->tower_key.bytes},
        {(const char *)image->digest.bytes, sizeof image->digest.bytes},
        {(const char *)layout, sizeof *layout},
    };
    return key_of(parts, COUNT_OF(parts));
}

// Every row's key has bits of its image's, so that two images part at their first row.
static void write_keys(PromptImages *images, const ImagePiece *piece, Key name, bool are_joined) {
    uint64_t halves[2];
    memcpy(halves, name.bytes, sizeof halves);
    for (int i = 0; i < piece->end - piece->begin; i++)
        images->keys[piece->begin + i] =
            image_row_key(mix64(halves[0] ^ mix64(halves[1] + (uint64_t)(piece->first_row + i))), are_joined && i > 0);
}

static bool add_pieces(PromptImages *images, const JobRequest *request, const EngineInfo *info, int index,
                       Error *error) {
    const JobImage *given = &request->images[index];
    PromptImage *image = &images->images[index];
    const ImageLayout *layout = &image->request.layout;
    Key name = name_rows(info, given, layout);
    image->request.key = key_in_scope(name, request->scope);
    image->begin = image->end = given->first_token;
    int count = (int)request->prompt_count;
    bool fits = image->begin >= (index ? image[-1].end : 0) && image->begin < count;
    for (int i = 0; fits && i < layout->piece_count; i++) {
        int32_t placeholder = request->prompt[image->begin];
        int begin = image->end;
        while (begin < count && request->prompt[begin] != placeholder) begin++;
        image->end = begin + layout->piece_tokens;
        for (int at = begin; fits && at < image->end; at++) fits = at < count && request->prompt[at] == placeholder;
        if (!fits) break;
        ImagePiece *piece = &images->pieces[images->piece_count++];
        *piece = (ImagePiece){begin, image->end, index, i * layout->piece_tokens};
        write_keys(images, piece, name, info->vision.sees_whole_images);
    }
    return fits || FAIL(error, STATUS_INVALID, "the prompt lacks the tokens that stand for image %d", index + 1);
}

static int columns_of(const PromptImages *images, const ImagePiece *piece) {
    return images->images[piece->image].request.layout.piece.width / images->token_side;
}

// All rows of a piece start from one position, and the text after it from past the longer of its sides.
static void write_rotations(PromptImages *images, int token_limit) {
    int at = 0, rotation = 0;
    for (const ImagePiece *piece = images->pieces; piece < images->pieces + images->piece_count; piece++) {
        while (at < piece->begin) images->rotations[at++] = rotation++;
        while (at < piece->end) images->rotations[at++] = rotation;
        rotation += MAX(columns_of(images, piece), (piece->end - piece->begin) / columns_of(images, piece));
    }
    while (at < token_limit) images->rotations[at++] = rotation++;
}

static bool take_images(PromptImages *images, const JobRequest *request, const EngineInfo *info, size_t *piece_count,
                        Error *error) {
    images->images = calloc(request->image_count, sizeof *images->images);
    if (!images->images) return FAIL_NO_MEMORY(error);
    for (const JobImage *given = request->images; given < request->images + request->image_count; given++) {
        ImageRequest *own = &images->images[images->image_count].request;
        *own = (ImageRequest){.source = given->source, .epoch = request->epoch};
        if (!image_layout(&info->vision, given->size, &own->layout, error)) return false;
        given->source->hold(given->source);
        images->image_count++;
        *piece_count += (size_t)own->layout.piece_count;
    }
    return true;
}

bool prompt_images_create(PromptImages *images, const JobRequest *request, const EngineInfo *info, int32_t *tokens,
                          int token_limit, Error *error) {
    const VisionInfo *vision = &info->vision;
    *images = (PromptImages){.width = info->model.hidden_size,
                             .token_side = vision->has_grid_positions ? vision->token_side : 0};
    size_t piece_count = 0, size = (size_t)token_limit * sizeof(int32_t);
    if (request->image_count == 0) return true;
    if (!take_images(images, request, info, &piece_count, error)) return false;
    images->pieces = malloc(piece_count * sizeof *images->pieces);
    images->keys = malloc(size);
    images->rotations = images->token_side ? malloc(size) : NULL;
    if (!images->pieces || !images->keys || (images->token_side && !images->rotations)) return FAIL_NO_MEMORY(error);
    memcpy(images->keys, request->prompt, request->prompt_count * sizeof *images->keys);
    for (int i = 0; i < images->image_count; i++)
        if (!add_pieces(images, request, info, i, error)) return false;
    if (images->rotations) write_rotations(images, token_limit);
    for (size_t i = 0; vision->rows_are_padding && i < request->prompt_count; i++)
        if (images->keys[i] < 0) tokens[i] = 0;
    return true;
}

void prompt_images_free(PromptImages *images) {
    assert(images->first_held == images->end_held);
    for (int i = 0; i < images->image_count; i++)
        images->images[i].request.source->release(images->images[i].request.source);
    free(images->images);
    free(images->pieces);
    free(images->keys);
    free(images->rotations);
}

static void release_first(PromptImages *images, ImageEncoder *encoder) {
    PromptImage *image = &images->images[images->first_held++];
    if (image->encoding) encoding_release(encoder, image->encoding);
    image->encoding = NULL;
    image->rows = NULL;
    images->end_held = MAX(images->end_held, images->first_held);
}

bool prompt_images_hold(PromptImages *images, ImageEncoder *encoder, int position, int count, Error *error) {
    while (images->first_held < images->image_count && images->images[images->first_held].end <= position)
        release_first(images, encoder);
    for (; images->end_held < MIN(images->first_held + count, images->image_count); images->end_held++) {
        PromptImage *image = &images->images[images->end_held];
        image->encoding = encoding_hold(encoder, &image->request, error);
        if (!image->encoding && error->status != STATUS_BUSY) return false;
        if (!image->encoding) break;
    }
    for (PromptImage *image = images->images + images->first_held; image < images->images + images->end_held; image++)
        if (!image->rows && !encoding_poll(encoder, image->encoding, image->request.source, &image->rows, error))
            return false;
    return true;
}

// The sequence may resume from anywhere.
void prompt_images_release(PromptImages *images, ImageEncoder *encoder) {
    while (images->first_held < images->end_held) release_first(images, encoder);
    images->first_held = images->end_held = 0;
}

int prompt_images_ready_end(const PromptImages *images) {
    for (int i = images->first_held; i < images->image_count; i++)
        if (!images->images[i].rows) return images->images[i].begin;
    return INT32_MAX;
}

// Or the end of the pieces, if none reaches past the position.
static const ImagePiece *first_piece_past(const PromptImages *images, int position) {
    int low = 0;
    for (int high = images->piece_count; low < high;) {
        int middle = (low + high) / 2;
        if (images->pieces[middle].end > position)
            high = middle;
        else
            low = middle + 1;
    }
    return images->pieces + low;
}

const ImagePiece *prompt_images_cut(const PromptImages *images, int position) {
    if (!images->piece_count || position >= images->pieces[images->piece_count - 1].end) return NULL;
    return key_is_joined(images->keys[position]) ? first_piece_past(images, position) : NULL;
}

void prompt_images_place(const PromptImages *images, Span *span, ImageRow *rows) {
    if (!images->piece_count) return;
    int first = span->first_position, end = first + span->row_count;
    if (images->rotations) span->rotations = images->rotations + first;
    const ImagePiece *piece = first_piece_past(images, first), *last = images->pieces + images->piece_count;
    if (!rows || piece == last || piece->begin >= end) return;
    span->image_rows = memset(rows, 0, (size_t)span->row_count * sizeof *rows);
    for (; piece < last && piece->begin < end; piece++) {
        const float *values = images->images[piece->image].rows + (size_t)piece->first_row * images->width;
        assert(images->images[piece->image].rows);
        for (int at = MAX(first, piece->begin); at < MIN(end, piece->end); at++) {
            int index = at - piece->begin, columns = images->token_side ? columns_of(images, piece) : 0;
            rows[at - first] = (ImageRow){.values = values + (size_t)index * images->width,
                                          .down = columns ? index / columns : 0,
                                          .across = columns ? index % columns : 0,
                                          .rows_after = MIN(end, piece->end) - 1 - at};
        }
    }
}
