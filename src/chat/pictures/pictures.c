// Invariants:
// 1. A picture is held by its Pictures and by each job that has it, and is freed by the last of them.
// 2. Its `file` is read only under its lock, and is emptied when its Pictures are freed.
#include "chat/pictures/pictures.h"

#include "base/allowance.h"
#include "base/base64.h"
#include "base/os/parallel.h"
#include "chat/picture_marks.h"
#include "chat/replay/note_fields.h"
#include "image/image.h"

#include <pthread.h>
#include <sodium/randombytes.h>
#include <stdlib.h>
#include <xxhash.h>

enum { SECRET_BYTES = 192, HASHING_THREADS = 8, HASHED_AHEAD_MIN = 4 };

typedef struct {
    Key digest;
    ImageSize size;
    size_t peak_bytes; // of making the pixels, as in ImageFacts
} PictureFacts;

typedef struct {
    int number; // 0 for an image
    Notebook *memo;
    Key failure_name; // of the note there, if it cannot be drawn
} Page;

struct Picture {
    ImageSource source; // first, for the callbacks
    PictureFacts facts;
    Page page;
    atomic_int holders;
    pthread_mutex_t lock;
    PictureFile file;
};

static uint8_t secret[SECRET_BYTES];

static void make_secret(void) {
    randombytes_buf(secret, sizeof secret);
}

// XXH3 is ten times as fast as the digest. With a secret that no client knows, none can aim at another file's name.
static XXH128_hash_t hash_of(Str text) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_secret);
    return XXH3_128bits_withSecret(text.data, text.size, secret, sizeof secret);
}

typedef struct {
    Str text;
    XXH128_hash_t hash;
} Hashed;

static bool hash_share(void *hashed, size_t share, Error *error) {
    (void)error;
    Hashed *items = BUFFER_ITEMS((Buffer *)hashed, Hashed);
    for (size_t i = share; i < BUFFER_COUNT((Buffer *)hashed, Hashed); i += HASHING_THREADS)
        items[i].hash = hash_of(items[i].text);
    return true;
}

void pictures_hash_ahead(Pictures *pictures, const Buffer *texts) {
    if (BUFFER_COUNT(texts, Str) < HASHED_AHEAD_MIN) return;
    for (size_t i = 0; i < BUFFER_COUNT(texts, Str); i++)
        buffer_append(&pictures->hashed, &(Hashed){.text = BUFFER_ITEMS(texts, Str)[i]}, sizeof(Hashed));
    parallel_for(HASHING_THREADS, hash_share, &pictures->hashed, &(Error){0});
}

static int compare_places(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const Hashed *)left)->text.data, b = (uintptr_t)((const Hashed *)right)->text.data;
    return (a > b) - (a < b);
}

Key picture_file_name(const Pictures *pictures, PictureFile file, Str kind, Key scope) {
    size_t count = BUFFER_COUNT(&pictures->hashed, Hashed);
    const Hashed *known =
        count ? bsearch(&(Hashed){.text = file.sent}, pictures->hashed.data, count, sizeof(Hashed), compare_places)
              : NULL;
    XXH128_hash_t hash = known ? known->hash : hash_of(file.sent);
    const Str parts[] = {kind, BYTES_OF(hash), BYTES_OF(file.data.size)};
    return key_in_scope(key_of(parts, COUNT_OF(parts)), scope);
}

bool picture_file_bytes(PictureFile file, Buffer *room, Str *bytes, Error *error) {
    *bytes = file.data;
    if (!file.is_base64) return true;
    char *decoded = buffer_extend(room, base64_decoded_bytes_max(file.data));
    bytes->data = decoded;
    return decoded ? base64_decode(file.data, decoded, &bytes->size, error) : FAIL_NO_MEMORY(error);
}

// The lock is held only for this, so that a request that ends need not wait for a decoder.
static bool copy_file(Picture *self, Buffer *room, Str *bytes, Error *error) {
    pthread_mutex_lock(&self->lock);
    bool ok = self->file.data.data ? picture_file_bytes(self->file, room, bytes, error)
                                   : FAIL(error, STATUS_BUSY, "the request that had the image has ended");
    if (ok && !self->file.is_base64) {
        buffer_append_str(room, *bytes);
        *bytes = buffer_str(room);
    }
    pthread_mutex_unlock(&self->lock);
    return ok && (!room->failed || FAIL_NO_MEMORY(error));
}

// The prompt has the page already, so this request fails. Its status makes clients retry, and the note lets that work.
static void note_failure(Picture *self, Error *error) {
    pthread_mutex_lock(&self->lock); // the model, and so its memo, lasts as long as the file
    if (self->file.data.data) notebook_put(self->page.memo, self->page.failure_name, str_from(error->message));
    pthread_mutex_unlock(&self->lock);
    error_prefix(error, "send the request again, to go on with the PDF's text");
}

static bool decode(Picture *self, Raster *raster, Error *error) {
    Buffer room = {0};
    Str bytes;
    PdfPage page = {self->facts.size.width, self->facts.size.height};
    bool ok = copy_file(self, &room, &bytes, error) &&
              (self->page.number ? pdf_draw(bytes, self->page.number, page, raster, error)
                                 : image_decode(bytes, raster, error));
    if (!ok && self->page.number && error->status == STATUS_IO) note_failure(self, error);
    buffer_free(&room);
    return ok;
}

// The last resizing writes straight into `pixels`. If it makes an overview, the whole image is copied there first.
static bool draw(ImageSource *source, const ImageLayout *layout, uint8_t *pixels, Error *error) {
    Raster raster = {0};
    bool ok = decode((Picture *)source, &raster, error), has_overview = layout->overview.width > 0;
    for (int i = 0; ok && i < layout->step_count - !has_overview; i++)
        ok = raster_resize(&raster, layout->steps[i].width, layout->steps[i].height, layout->filter, error);
    size_t whole = ok && has_overview ? (size_t)raster.width * (size_t)raster.height * RGB : 0;
    if (whole) memcpy(pixels, raster.pixels, whole);
    ImageSize last = has_overview ? layout->overview : layout->steps[layout->step_count - 1];
    ok = ok && raster_resize_into(&raster, &(Raster){last.width, last.height, pixels + whole}, layout->filter, error);
    raster_free(&raster);
    return ok;
}

static size_t drawing_bytes(PictureFile file, const PictureFacts *facts, const ImageLayout *layout) {
    size_t most = file.data.size + facts->peak_bytes;
    ImageSize from = facts->size;
    for (int i = 0; i < layout->step_count + (layout->overview.width > 0); i++) {
        ImageSize to = i < layout->step_count ? layout->steps[i] : layout->overview;
        most = MAX(most, resize_peak_bytes(from.width, from.height, to.width, to.height));
        from = to;
    }
    return most;
}

static void hold(ImageSource *source) {
    ((Picture *)source)->holders++;
}

static void release(ImageSource *source) {
    Picture *self = (Picture *)source;
    if (--self->holders) return;
    pthread_mutex_destroy(&self->lock);
    free(self);
}

bool pictures_find(const Pictures *pictures, Key digest, JobImage *image) {
    for (size_t i = 0; i < BUFFER_COUNT(&pictures->items, Picture *); i++) {
        Picture *picture = BUFFER_ITEMS(&pictures->items, Picture *)[i];
        if (!key_equal(picture->facts.digest, digest)) continue;
        *image = (JobImage){.digest = digest, .size = picture->facts.size, .source = &picture->source};
        return true;
    }
    return false;
}

static bool add(Pictures *pictures, const ChatModel *model, PictureFile file, const PictureFacts *facts, Page page,
                Buffer *text, Error *error) {
    ImageLayout layout;
    if (!image_layout(&engine_info(model->engine)->vision, facts->size, &layout, error)) return false;
    picture_mark_append(text, facts->digest);
    if (pictures_find(pictures, facts->digest, &(JobImage){0})) return true;
    if (BUFFER_COUNT(&pictures->items, Picture *) == PICTURES_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "a conversation may have at most %d images", PICTURES_MAX);
    size_t bytes = MAX(drawing_bytes(file, facts, &layout), pictures->decoding_bytes);
    if (!allowance_take(bytes - pictures->decoding_bytes)) return FAIL_NO_MEMORY(error);
    pictures->decoding_bytes = bytes;
    Picture *picture = buffer_reserve(&pictures->items, sizeof(Picture *)) ? malloc(sizeof *picture) : NULL;
    if (!picture) return FAIL_NO_MEMORY(error);
    *picture = (Picture){{draw, hold, release}, *facts, page, .holders = 1, .file = file};
    pthread_mutex_init(&picture->lock, NULL);
    buffer_append(&pictures->items, (const void *)&picture, sizeof(Picture *));
    return true;
}

static bool inspect(PictureFile file, PictureFacts *facts, Error *error) {
    Buffer room = {0};
    Str bytes;
    ImageFacts image;
    bool ok = picture_file_bytes(file, &room, &bytes, error) && image_inspect(bytes, &image, error);
    if (ok)
        *facts = (PictureFacts){key_of((Str[]){STR("image"), bytes}, 2), {image.width, image.height}, image.peak_bytes};
    buffer_free(&room);
    return ok;
}

bool pictures_add_image(Pictures *pictures, const ChatModel *model, Key scope, PictureFile file, Buffer *text,
                        Error *error) {
    if (!allowance_goes_on(error)) return false;
    Key name = picture_file_name(pictures, file, STR("image"), scope);
    PictureFacts facts;
    Buffer note = {0};
    bool is_known = notebook_get(model->memo, name, &note) && note.size == sizeof facts;
    if (is_known) memcpy(&facts, note.data, sizeof facts);
    buffer_free(&note);
    if (!is_known) {
        if (!inspect(file, &facts, error)) return false;
        notebook_put(model->memo, name, BYTES_OF(facts));
    }
    return add(pictures, model, file, &facts, (Page){0}, text, error);
}

static Key page_digest(Key digest, int number) {
    return key_of((Str[]){STR("page"), BYTES_OF(digest), BYTES_OF(number)}, 3);
}

bool picture_page_failed(const ChatModel *model, Key scope, Key digest, int number, Buffer *cause) {
    return notebook_get(model->memo, key_in_scope(page_digest(digest, number), scope), cause);
}

bool pictures_add_page(Pictures *pictures, const ChatModel *model, Key scope, PictureFile file, Key digest, int number,
                       PdfPage page, Buffer *text, Error *error) {
    PictureFacts facts = {page_digest(digest, number), {page.width, page.height}, pdf_drawing_bytes(page)};
    return add(pictures, model, file, &facts, (Page){number, model->memo, key_in_scope(facts.digest, scope)}, text,
               error);
}

void pictures_free(Pictures *pictures) {
    for (size_t i = 0; i < BUFFER_COUNT(&pictures->items, Picture *); i++) {
        Picture *picture = BUFFER_ITEMS(&pictures->items, Picture *)[i];
        pthread_mutex_lock(&picture->lock);
        picture->file = (PictureFile){0};
        pthread_mutex_unlock(&picture->lock);
        release(&picture->source);
    }
    buffer_free(&pictures->items);
    buffer_free(&pictures->hashed);
    allowance_give_back(pictures->decoding_bytes);
    pictures->decoding_bytes = 0;
}
