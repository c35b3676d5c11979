#include "text/tokenizer/space_mark.h"

static size_t next_mark(Str text, size_t from) {
    size_t found = str_find(str_slice(text, from, text.size), STR(SPACE_MARK));
    return found == STR_NOT_FOUND ? text.size : from + found;
}

static void decode(Piece piece, Buffer *text, Buffer *literal) {
    for (size_t done = 0; done < piece.text.size;) {
        size_t mark = next_mark(piece.text, done), found = mark < piece.text.size;
        buffer_append_str(text, str_slice(piece.text, done, mark));
        if (found) buffer_append_char(text, ' ');
        if (piece.literal) buffer_append(literal, piece.literal + done, mark + found - done);
        done = mark + strlen(SPACE_MARK);
    }
}

void space_mark_decode(Str text, Buffer *out) {
    decode((Piece){.text = text}, out, NULL);
}

bool space_mark_normalize(Unmarked *storage, Piece *piece) {
    if (next_mark(piece->text, 0) == piece->text.size) return true;
    buffer_truncate(&storage->text, 0);
    buffer_truncate(&storage->literal, 0);
    decode(*piece, &storage->text, &storage->literal);
    *piece = (Piece){buffer_str(&storage->text), piece->literal ? storage->literal.data : NULL};
    return !storage->text.failed && !storage->literal.failed;
}

void unmarked_free(Unmarked *storage) {
    buffer_free(&storage->text);
    buffer_free(&storage->literal);
}
