#include "chat/pictures/document.h"

#include "base/allowance.h"

enum { MEMO_SHARE = 4 }; // the most of the memo that one PDF may take

// The start of a PDF's note in the memo, which its text follows. A failure is noted too, since it may have taken long.
typedef struct {
    Key digest;
    PdfFacts facts;
    Error failure;
} Reading;

static bool read_anew(PictureFile file, Buffer *note, Error *error) {
    Reading reading = {0};
    Buffer room = {0};
    Str bytes;
    bool ok = (buffer_extend(note, sizeof reading) || FAIL_NO_MEMORY(error)) &&
              picture_file_bytes(file, &room, &bytes, error);
    if (ok) {
        reading.digest = key_of((Str[]){STR("PDF"), bytes}, 2);
        pdf_read(bytes, &reading.facts, note, &reading.failure);
        memcpy(note->data, &reading, sizeof reading);
    }
    buffer_free(&room);
    if (!ok || (reading.failure.status != STATUS_BUSY && reading.failure.status != STATUS_NO_MEMORY)) return ok;
    *error = reading.failure;
    return false;
}

static bool find_reading(const ChatModel *model, Key name, PictureFile file, Buffer *note, Error *error) {
    if (notebook_get(model->memo, name, note) && !note->failed) return true;
    if (!read_anew(file, note, error)) return false;
    // Poppler may be installed while the server runs.
    if (BUFFER_ITEMS(note, Reading)->failure.status != STATUS_NOT_FOUND &&
        note->size <= notebook_capacity(model->memo) / MEMO_SHARE)
        notebook_put(model->memo, name, buffer_str(note));
    return true;
}

// The pages after one that has failed are not tried, since each could cost the client another request.
static int count_drawn(const ChatModel *model, Key scope, const Reading *reading, Warnings *warnings) {
    Buffer cause = {0};
    int count = 0, most = reading->facts.page_count;
    while (count < most && !picture_page_failed(model, scope, reading->digest, count + 1, &cause)) count++;
    if (cause.size) warnings_add(warnings, "%s; from there on only the text was read", cause.data);
    buffer_free(&cause);
    return count;
}

static bool append_pages(Pictures *pictures, const ChatModel *model, Key scope, PictureFile file, const Buffer *note,
                         Warnings *warnings, Buffer *text, Error *error) {
    const Reading *reading = BUFFER_ITEMS(note, Reading);
    Str rest = str_slice(buffer_str(note), sizeof *reading, note->size);
    int drawn = chat_model_sees(model) ? count_drawn(model, scope, reading, warnings) : 0, number = 0;
    while (rest.size || number < drawn) {
        size_t end = MIN(str_find(rest, STR("\f")), rest.size);
        buffer_printf(text, "%s[Page %d]\n", number ? "\n\n" : "", number + 1);
        if (number < drawn && !pictures_add_page(pictures, model, scope, file, reading->digest, number + 1,
                                                 reading->facts.pages[number], text, error))
            return false;
        buffer_append_str(text, str_trim(str_slice(rest, 0, end)));
        rest = str_slice(rest, MIN(end + 1, rest.size), rest.size);
        number++;
    }
    buffer_append_char(text, '\n');
    if (!chat_model_sees(model))
        warnings_add(warnings, "only the text of a PDF was read: this model cannot see its pages");
    else if (number > drawn && drawn == reading->facts.page_count)
        warnings_add(warnings, "a PDF has %d pages, and only the text of those after the first %d was read", number,
                     drawn);
    return true;
}

bool document_append(Pictures *pictures, const ChatModel *model, Key scope, PictureFile file, Warnings *warnings,
                     Buffer *text, Error *error) {
    Buffer note = {0};
    bool ok = allowance_goes_on(error) &&
              find_reading(model, picture_file_name(pictures, file, STR("PDF"), scope), file, &note, error);
    if (ok && BUFFER_ITEMS(&note, Reading)->failure.status) {
        const char *cause = BUFFER_ITEMS(&note, Reading)->failure.message;
        warnings_add(warnings, "a PDF was left out: %s", cause);
        buffer_printf(text, "[A PDF was left out here: %s.]", cause);
    } else if (ok) {
        ok = append_pages(pictures, model, scope, file, &note, warnings, text, error);
    }
    buffer_free(&note);
    return ok;
}
