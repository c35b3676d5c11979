// The images that go with a conversation. In a message's text each stands as a mark that names its content, so that
// all that works on text, from the template to the keys of a history, needs to know nothing of them.
//
// An agent sends all its images again with every turn. So a file that is known costs only a fast hash, and is decoded
// only if the engine has to compute it.
#pragma once

#include "chat/chat_model.h"
#include "image/pdf.h"

enum { PICTURES_MAX = 4096 }; // different ones, in one conversation

// It must last until its Pictures are freed.
typedef struct {
    Str data;
    Str sent; // the whole string that holds it, such as a data URL
    bool is_base64;
} PictureFile;

typedef struct Picture Picture;

// `{0}` is empty.
typedef struct Pictures {
    Buffer items;          // Picture pointers
    Buffer hashed;         // see pictures_hash_ahead
    size_t decoding_bytes; // the most that drawing one takes, which has been taken from the allowance
} Pictures;

// Hashes many texts side by side, each of which may later come as a file that was `sent`. `texts` holds Str items in
// the order of their addresses.
void pictures_hash_ahead(Pictures *pictures, const Buffer *texts);

// Checks an image without decoding it, and appends its mark to the text.
bool pictures_add_image(Pictures *pictures, const ChatModel *model, Key scope, PictureFile file, Buffer *text,
                        Error *error);

// Whether drawing a page of a PDF has failed before. If so, it appends the cause.
bool picture_page_failed(const ChatModel *model, Key scope, Key digest, int number, Buffer *cause);

// As pictures_add_image, for a page of a PDF, which is named by the digest of its bytes.
bool pictures_add_page(Pictures *pictures, const ChatModel *model, Key scope, PictureFile file, Key digest, int number,
                       PdfPage page, Buffer *text, Error *error);

bool pictures_find(const Pictures *pictures, Key digest, JobImage *image); // fills all but its `first_token`

// The engine may still hold some of them, but can no longer draw them.
void pictures_free(Pictures *pictures);

// The file's own bytes, which are put in `room` if they have to be decoded.
bool picture_file_bytes(PictureFile file, Buffer *room, Str *bytes, Error *error);

// Names the file as it was sent, for a note in memory. The name is fast to compute, and differs in another process.
Key picture_file_name(const Pictures *pictures, PictureFile file, Str kind, Key scope);
