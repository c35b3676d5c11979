// Puts a model's own tokens for each picture in the place of its mark, once the template has rendered the marks as
// text. So an image can stand wherever text can, also in a tool's result under a template that would drop it there.
#pragma once

#include "chat/pictures/pictures.h"
#include "text/marked_text.h"

#define MEDIA_MARKER "<__media__>" // what llama-server's clients write for an image in a plain prompt

// Set the first three members, and leave the rest zero. A place is an offset in the text, and later a position among
// the tokens; a buffer of places holds size_t pointers, and they are moved with what they point at.
typedef struct {
    const ChatModel *model;
    const Pictures *pictures; // may be NULL
    bool as_markers;          // each becomes MEDIA_MARKER, and is not listed
    Buffer shown;             // in the text's order
} Placeholders;

static inline void places_add(Buffer *places, size_t *place) {
    buffer_append(places, (const void *)&place, sizeof place);
}

// Replaces the marks by text that is the template's own, with the placeholder token once for each piece.
bool placeholders_write(Placeholders *self, MarkedText *text, const Buffer *places, Error *error);

// Adds where each picture begins. A replayed reply may have the placeholder token too, and these tell the two apart.
// If they are not asked for, every such token must be a picture's.
void placeholders_add_places(Placeholders *self, Buffer *places);

// Repeats each placeholder token for all the rows of its piece, and appends JobImage items.
bool placeholders_repeat(Placeholders *self, Buffer *tokens, const Buffer *places, Buffer *images, Error *error);

void placeholders_free(Placeholders *self);
