// A PDF as a model reads it: page by page, the page's picture and then its text.
#pragma once

#include "chat/pictures/pictures.h"

// Appends it to the text. A model that cannot see gets only the text. A PDF that cannot be read gives a note and a
// warning, so that an agent can go on; this fails only if the request must.
bool document_append(Pictures *pictures, const ChatModel *model, Key scope, PictureFile file, Warnings *warnings,
                     Buffer *text, Error *error);
