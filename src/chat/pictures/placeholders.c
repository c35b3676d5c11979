#include "chat/pictures/placeholders.h"

#include "base/allowance.h"
#include "chat/picture_marks.h"

typedef struct {
    JobImage image;
    ImageLayout layout;
    size_t begin; // of its text, and then of its tokens
    bool has_place;
} ShownPicture;

// Something at `before` or later has moved to `after` or as much later.
typedef struct {
    size_t before, after;
} Shift;

static void move_places(const Buffer *places, const Buffer *shifts) {
    const Shift *all = BUFFER_ITEMS(shifts, Shift);
    for (size_t i = 0; i < BUFFER_COUNT(places, size_t *); i++) {
        size_t *place = BUFFER_ITEMS(places, size_t *)[i], low = 0, high = BUFFER_COUNT(shifts, Shift);
        while (low < high) {
            size_t middle = low + (high - low) / 2;
            if (all[middle].before <= *place)
                low = middle + 1;
            else
                high = middle;
        }
        if (low) *place = all[low - 1].after + (*place - all[low - 1].before);
        if (low < BUFFER_COUNT(shifts, Shift)) *place = MIN(*place, all[low].after);
    }
}

static bool is_space(const MarkedText *text, size_t offset) {
    return str_trim((Str){text->text.data + offset, 1}).size == 0;
}

// The mark, with the white space that the model's template leaves out when it is given an image as a part. Gemma's
// trims the text on both sides. SmolVLM's has no space between the role and an image that opens the message.
static TextRange replaced_part(TowerKind kind, const MarkedText *text, size_t done, size_t mark) {
    TextRange part = {mark, mark + PICTURE_MARK_BYTES};
    size_t index = marked_text_range_after(text, mark);
    if (index == marked_text_range_count(text)) return part;
    TextRange content = marked_text_range(text, index);
    if (kind == TOWER_GEMMA4) {
        while (part.begin > MAX(content.begin, done) && is_space(text, part.begin - 1)) part.begin--;
        while (part.end < content.end && is_space(text, part.end)) part.end++;
    }
    if (kind == TOWER_SMOLVLM && mark == content.begin && mark > done && text->text.data[mark - 1] == ' ') part.begin--;
    return part;
}

static bool write_picture(Placeholders *self, JobImage image, Buffer *text, Error *error) {
    if (self->as_markers) {
        buffer_append_text(text, MEDIA_MARKER);
        return true;
    }
    const VisionInfo *vision = &engine_info(self->model->engine)->vision;
    ShownPicture shown = {.image = image, .begin = text->size};
    if (!image_layout(vision, image.size, &shown.layout, error)) return false;
    if (vision->kind == TOWER_QWEN) buffer_append_text(text, "<|vision_start|>");
    image_write_text(vision, &shown.layout, text);
    if (vision->kind == TOWER_QWEN) buffer_append_text(text, "<|vision_end|>");
    buffer_append(&self->shown, &shown, sizeof shown);
    return true;
}

bool placeholders_write(Placeholders *self, MarkedText *text, const Buffer *places, Error *error) {
    if (!self->pictures || !self->pictures->items.size) return true;
    Str whole = buffer_str(&text->text);
    MarkedText written = {0};
    Buffer shifts = {0};
    size_t done = 0;
    bool ok = true;
    for (size_t at = 0, found; ok && (found = picture_mark_find(str_slice(whole, at, whole.size))) != STR_NOT_FOUND;) {
        JobImage image;
        size_t mark = at + found;
        at = mark + 1;
        if (!pictures_find(self->pictures, picture_mark_digest(str_slice(whole, mark, whole.size)), &image)) continue;
        TextRange part = replaced_part(engine_info(self->model->engine)->vision.kind, text, done, mark);
        marked_text_append(&written, text, (TextRange){done, part.begin});
        buffer_append(&shifts, &(Shift){mark, written.text.size}, sizeof(Shift));
        ok = allowance_goes_on(error) && write_picture(self, image, &written.text, error);
        buffer_append(&shifts, &(Shift){part.end, written.text.size}, sizeof(Shift));
        at = done = part.end;
    }
    marked_text_append(&written, text, (TextRange){done, whole.size});
    move_places(places, &shifts);
    bool failed = marked_text_failed(&written) || shifts.failed || self->shown.failed || places->failed;
    buffer_free(&shifts);
    marked_text_free(text);
    *text = written;
    return ok && (!failed || FAIL_NO_MEMORY(error));
}

void placeholders_add_places(Placeholders *self, Buffer *places) {
    for (size_t i = 0; i < BUFFER_COUNT(&self->shown, ShownPicture); i++) {
        ShownPicture *shown = &BUFFER_ITEMS(&self->shown, ShownPicture)[i];
        shown->has_place = true;
        places_add(places, &shown->begin);
    }
}

bool placeholders_repeat(Placeholders *self, Buffer *tokens, const Buffer *places, Buffer *images, Error *error) {
    if (!self->shown.size) return true;
    const char *spelling = engine_info(self->model->engine)->vision.placeholder;
    const int32_t placeholder = tokenizer_find_added(self->model->tokenizer, str_from(spelling));
    const int32_t *old = BUFFER_ITEMS(tokens, int32_t);
    size_t count = BUFFER_COUNT(tokens, int32_t), done = 0;
    Buffer repeated = {0}, shifts = {0};
    bool is_found = true;
    for (size_t i = 0; is_found && i < BUFFER_COUNT(&self->shown, ShownPicture); i++) {
        ShownPicture *shown = &BUFFER_ITEMS(&self->shown, ShownPicture)[i];
        for (int piece = 0; is_found && piece < shown->layout.piece_count; piece++) {
            size_t at = MAX(done, shown->has_place ? shown->begin : 0);
            while (at < count && old[at] != placeholder) at++;
            if (!(is_found = at < count)) break;
            buffer_append(&repeated, old + done, (at - done) * sizeof *old);
            if (piece == 0) shown->image.first_token = (int)BUFFER_COUNT(&repeated, int32_t);
            int32_t *rows = buffer_extend(&repeated, (size_t)shown->layout.piece_tokens * sizeof *rows);
            for (int row = 0; rows && row < shown->layout.piece_tokens; row++) rows[row] = placeholder;
            done = at + 1;
            buffer_append(&shifts, &(Shift){done, BUFFER_COUNT(&repeated, int32_t)}, sizeof(Shift));
        }
        buffer_append(images, &shown->image, sizeof shown->image);
    }
    bool is_typed = false;
    for (size_t at = done; !BUFFER_ITEMS(&self->shown, ShownPicture)->has_place && at < count; at++)
        is_typed |= old[at] == placeholder;
    buffer_append(&repeated, old + done, (count - done) * sizeof *old);
    move_places(places, &shifts);
    bool failed = repeated.failed || shifts.failed || images->failed;
    buffer_free(&shifts);
    buffer_free(tokens);
    *tokens = repeated;
    if (!is_found)
        return FAIL(error, STATUS_UNSUPPORTED, "the model's tokenizer lacks %s, its token for images", spelling);
    if (is_typed)
        return FAIL(error, STATUS_INVALID, "a prompt with images may not have %s; write " MEDIA_MARKER " for each",
                    spelling);
    return !failed || FAIL_NO_MEMORY(error);
}

void placeholders_free(Placeholders *self) {
    buffer_free(&self->shown);
}
