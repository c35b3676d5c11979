// Invariants, under the lock:
// 1. `used_bytes` counts every listed encoding in full, and is at most `budget`, which holds any one image.
// 2. An encoding that nobody holds is running, or is ready and kept. It holds its source until it is one of the others.
// 3. Only the thread touches the running encoding's rows, and ready rows never change.
#include "engine/vision/image_encoder.h"

#include "backend/open.h"
#include "base/allowance.h"
#include "base/log.h"
#include "base/os/clock.h"
#include "base/os/pages.h"
#include "base/os/thread.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { HELD_IMAGES = 2 }; // of the largest size: one is encoded while the model reads the other

typedef enum { ENCODING_QUEUED, ENCODING_RUNNING, ENCODING_READY, ENCODING_FAILED } EncodingState;

struct Encoding {
    Encoding *next;
    ImageRequest request;
    EncodingState state;
    int holders;
    size_t size;
    Buffer rows;
    Error error;
};

struct ImageEncoder {
    ImageEncoderOptions options;
    Arena texts; // of the options
    Key model_root;
    const ModelInfo *model;
    size_t budget;
    Thread thread;

    // The thread's own.
    VisionSetup setup;
    Backend *backend;
    Tower *tower;

    pthread_mutex_t lock; // guards what follows
    pthread_cond_t has_work;
    Encoding *encodings; // the one that was last asked for comes last
    size_t used_bytes;
    bool is_stopping;
    Allowance running; // cancelled if the running encoding is to give way
};

static size_t rows_bytes(int rows, const ModelInfo *model) {
    return (size_t)rows * (size_t)model->hidden_size * sizeof(float);
}

// Rows are copied once more on their way to or from the disk.
size_t image_encoder_host_bytes(const TowerInfo *tower, const ModelInfo *model) {
    return (HELD_IMAGES + 1) * rows_bytes(tower->image_rows, model) + tower->pixel_bytes + tower->host_bytes;
}

static bool was_cleared(const ImageEncoder *encoder, const Encoding *encoding) {
    return store_was_cleared(encoder->options.store, encoder->model_root, encoding->request.epoch);
}

static Encoding **find_link(ImageEncoder *encoder, const Encoding *encoding) {
    Encoding **link = &encoder->encodings;
    while (*link != encoding) link = &(*link)->next;
    return link;
}

static Encoding *first_in_state(const ImageEncoder *encoder, EncodingState state) {
    Encoding *encoding = encoder->encodings;
    while (encoding && encoding->state != state) encoding = encoding->next;
    return encoding;
}

static void drop(ImageEncoder *encoder, Encoding *encoding) {
    *find_link(encoder, encoding) = encoding->next;
    encoder->used_bytes -= encoding->size;
    if (encoding->state == ENCODING_QUEUED) encoding->request.source->release(encoding->request.source);
    buffer_free(&encoding->rows);
    free(encoding);
}

// One that is running goes on, since a client that has given up may well ask again. It ends once another waits for it.
static void let_go(ImageEncoder *encoder, Encoding *encoding) {
    if (--encoding->holders) return;
    if (encoding->state == ENCODING_RUNNING) {
        if (encoder->options.keeps_nothing || first_in_state(encoder, ENCODING_QUEUED))
            encoder->running.is_cancelled = true;
    } else if (encoding->state != ENCODING_READY || encoder->options.keeps_nothing || was_cleared(encoder, encoding)) {
        drop(encoder, encoding);
    }
}

// The thread's work.

static void unload_tower(ImageEncoder *encoder) {
    if (encoder->backend) encoder->backend->table->destroy(encoder->backend);
    tower_destroy(encoder->tower);
    encoder->backend = NULL;
    encoder->tower = NULL;
}

// After a failure, the next image tries again.
static bool load_tower(ImageEncoder *encoder, Error *error) {
    if (encoder->tower) return true;
    double start = clock_seconds();
    const Checkpoint *files = encoder->setup.files;
    encoder->backend = backend_open(&encoder->options.backend, error);
    if (encoder->backend)
        encoder->tower = tower_load(files, encoder->model, encoder->setup.options, encoder->backend, error);
    if (!encoder->tower || !checkpoint_check_unchanged(files, error)) {
        unload_tower(encoder);
        error_prefix(error, "the vision tower cannot be loaded");
        if (error->status < STATUS_NO_MEMORY) error->status = STATUS_IO; // the request is not at fault
        return false;
    }
    BackendMemory used = encoder->backend->table->memory(encoder->backend);
    if (encoder->backend->is_device && used.weights + used.scratch > encoder->options.tower_bytes)
        log_warning("the vision tower takes %zu MiB, but the plan has %zu MiB for it",
                    (used.weights + used.scratch) / MIB, encoder->options.tower_bytes / MIB);
    log_info("loaded the vision tower in %.2f s", clock_seconds() - start);
    vision_setup_close(&encoder->setup);
    return true;
}

// Such rows would taint the cached text before the image too.
static bool check_finite(const Encoding *encoding, Error *error) {
    enum { RUN = 16 };
    const float *values = BUFFER_ITEMS(&encoding->rows, float);
    size_t count = BUFFER_COUNT(&encoding->rows, float);
    float zeros[RUN] = {0}, total = 0;
    for (size_t i = 0; i + RUN <= count; i += RUN)
        for (size_t k = 0; k < RUN; k++) zeros[k] += values[i + k] * 0;
    for (size_t k = 0; k < RUN; k++) total += zeros[k] + values[count - 1 - k % count] * 0;
    return total == 0 || FAIL(error, STATUS_COMPUTE, "the vision tower gave a non-finite value");
}

// The request has been charged for its drawing already.
static bool covers_all(Allowance *allowance, size_t bytes) {
    (void)allowance, (void)bytes;
    return true;
}

static bool draw(ImageEncoder *encoder, const ImageRequest *request, uint8_t *pixels, Error *error) {
    Allowance *before = allowance_enter(&encoder->running);
    bool ok = request->source->draw(request->source, &request->layout, pixels, error) && allowance_goes_on(error);
    allowance_enter(before);
    return ok;
}

static bool compute(ImageEncoder *encoder, Encoding *encoding, Error *error) {
    const ImageRequest *request = &encoding->request;
    size_t size = image_pixel_bytes(&request->layout);
    uint8_t *pixels = pages_map(size, true, error);
    float *rows = buffer_extend(&encoding->rows, encoding->size);
    double drawing_start = clock_seconds();
    bool ok = pixels && (rows || FAIL_NO_MEMORY(error)) && draw(encoder, request, pixels, error);
    double drawing = clock_seconds() - drawing_start;
    ok = ok && load_tower(encoder, error);
    double start = clock_seconds();
    if (ok) pages_prefer_huge(rows, encoding->size);
    ok = ok && tower_encode(encoder->tower, &request->layout, pixels, rows, &encoder->running.is_cancelled, error) &&
         check_finite(encoding, error);
    pages_unmap(pixels, size);
    if (ok)
        log_info("encoded an image as %d tokens in %.1f ms, after %.1f ms of decoding and resizing",
                 request->layout.piece_count * request->layout.piece_tokens, 1000 * (clock_seconds() - start),
                 1000 * drawing);
    return ok;
}

static bool recall(const ImageEncoder *encoder, Encoding *encoding) {
    Store *store = encoder->options.store;
    buffer_free(&encoding->rows); // it may have been begun before
    if (store && store_get_leaf(store, encoding->request.key, &encoding->rows) == STORE_OK &&
        encoding->rows.size == encoding->size)
        return true;
    buffer_free(&encoding->rows);
    return false;
}

// Called with the lock, which it gives up while it works.
static void encode(ImageEncoder *encoder, Encoding *encoding) {
    const ImageEncoderOptions *options = &encoder->options;
    ImageSource *source = encoding->request.source;
    encoding->state = ENCODING_RUNNING;
    encoder->running.is_cancelled = false;
    pthread_mutex_unlock(&encoder->lock);
    bool is_known = recall(encoder, encoding), ok = is_known || compute(encoder, encoding, &encoding->error);

    pthread_mutex_lock(&encoder->lock);
    bool gave_way = !ok && encoding->error.status == STATUS_BUSY && encoder->running.is_cancelled;
    encoding->state = ok ? ENCODING_READY : gave_way ? ENCODING_QUEUED : ENCODING_FAILED;
    encoding->holders++;
    pthread_mutex_unlock(&encoder->lock);
    if (!gave_way) source->release(source);
    options->wake(options->context);
    if (ok && !is_known && options->store)
        store_put_leaf(options->store, encoding->request.key, options->root, encoding->request.epoch,
                       buffer_str(&encoding->rows));

    pthread_mutex_lock(&encoder->lock);
    let_go(encoder, encoding);
}

static void *encoder_main(void *context) {
    ImageEncoder *encoder = context;
    pthread_mutex_lock(&encoder->lock);
    while (!encoder->is_stopping) {
        Encoding *next = first_in_state(encoder, ENCODING_QUEUED);
        if (next)
            encode(encoder, next);
        else
            pthread_cond_wait(&encoder->has_work, &encoder->lock);
    }
    pthread_mutex_unlock(&encoder->lock);
    unload_tower(encoder);
    return NULL;
}

// The engine's calls.

static void encoder_free(ImageEncoder *encoder) {
    while (encoder->encodings) drop(encoder, encoder->encodings);
    vision_setup_close(&encoder->setup);
    arena_free(&encoder->texts);
    pthread_cond_destroy(&encoder->has_work);
    pthread_mutex_destroy(&encoder->lock);
    free(encoder);
}

static bool keep_text(ImageEncoder *encoder, const char **text) {
    if (!*text) return true;
    *text = arena_str(&encoder->texts, str_from(*text)).data;
    return *text;
}

ImageEncoder *image_encoder_start(VisionSetup *setup, const ModelInfo *model, const ImageEncoderOptions *options,
                                  Error *error) {
    ImageEncoder *encoder = malloc(sizeof *encoder);
    if (!encoder) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *encoder = (ImageEncoder){.options = *options,
                              .model = model,
                              .budget = HELD_IMAGES * rows_bytes(setup->info.image_rows, model),
                              .setup = *setup,
                              .running.covers = covers_all};
    setup->files = NULL;
    pthread_mutex_init(&encoder->lock, NULL);
    pthread_cond_init(&encoder->has_work, NULL);
    if (options->store) {
        char name[STORE_NAME_SIZE];
        snprintf(name, sizeof name, "%s" DRAFTER_JOINT "images", options->name);
        store_name_root(options->store, options->root, name, options->arithmetic_id);
        encoder->model_root = store_model_root(options->name);
    }
    BackendOptions *backend = &encoder->options.backend;
    int cause = keep_text(encoder, &backend->device) && keep_text(encoder, &backend->kernels) &&
                        keep_text(encoder, &backend->pipeline_folder)
                    ? thread_start(&encoder->thread, "vision", encoder_main, encoder)
                    : ENOMEM;
    if (cause == 0) return encoder;
    encoder_free(encoder);
    return FAIL_NULL(error, STATUS_NO_MEMORY, "cannot start the thread for images: %s", strerror(cause));
}

void image_encoder_stop(ImageEncoder *encoder) {
    if (!encoder) return;
    pthread_mutex_lock(&encoder->lock);
    encoder->is_stopping = encoder->running.is_cancelled = true;
    pthread_cond_signal(&encoder->has_work);
    pthread_mutex_unlock(&encoder->lock);
    thread_join(&encoder->thread);
    encoder_free(encoder);
}

static Encoding *find_usable(const ImageEncoder *encoder, Key key) {
    Encoding *encoding = encoder->encodings;
    while (encoding && !(key_equal(encoding->request.key, key) && encoding->state != ENCODING_FAILED &&
                         !was_cleared(encoder, encoding)))
        encoding = encoding->next;
    return encoding;
}

static bool make_room(ImageEncoder *encoder, size_t size) {
    for (Encoding *encoding = encoder->encodings, *next; encoding; encoding = next) {
        next = encoding->next;
        if (encoding->holders) continue;
        if (encoding->state == ENCODING_RUNNING)
            encoder->running.is_cancelled = true;
        else if (encoder->used_bytes + size > encoder->budget)
            drop(encoder, encoding);
    }
    return encoder->used_bytes + size <= encoder->budget;
}

static Encoding *create(ImageEncoder *encoder, const ImageRequest *request, Error *error) {
    size_t size = rows_bytes(request->layout.piece_count * request->layout.piece_tokens, encoder->model);
    if (!make_room(encoder, size)) return FAIL_NULL(error, STATUS_BUSY, "other images hold all the room");
    Encoding *encoding = malloc(sizeof *encoding);
    if (!encoding) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *encoding = (Encoding){.request = *request, .size = size};
    request->source->hold(request->source);
    encoder->used_bytes += size;
    pthread_cond_signal(&encoder->has_work);
    return encoding;
}

Encoding *encoding_hold(ImageEncoder *encoder, const ImageRequest *request, Error *error) {
    pthread_mutex_lock(&encoder->lock);
    Encoding *encoding = find_usable(encoder, request->key);
    if (encoding)
        *find_link(encoder, encoding) = encoding->next;
    else
        encoding = create(encoder, request, error);
    if (encoding) {
        encoding->next = NULL;
        encoding->holders++;
        *find_link(encoder, NULL) = encoding;
    }
    pthread_mutex_unlock(&encoder->lock);
    return encoding;
}

void encoding_release(ImageEncoder *encoder, Encoding *encoding) {
    pthread_mutex_lock(&encoder->lock);
    let_go(encoder, encoding);
    pthread_mutex_unlock(&encoder->lock);
}

bool encoding_poll(ImageEncoder *encoder, Encoding *encoding, ImageSource *source, const float **rows, Error *error) {
    pthread_mutex_lock(&encoder->lock);
    if (encoding->state == ENCODING_FAILED && encoding->error.status == STATUS_BUSY &&
        encoding->request.source != source) {
        source->hold(source);
        encoding->request.source = source;
        encoding->state = ENCODING_QUEUED;
        make_room(encoder, 0); // for its turn, since its bytes are counted already
        pthread_cond_signal(&encoder->has_work);
    }
    EncodingState state = encoding->state;
    pthread_mutex_unlock(&encoder->lock);
    *rows = state == ENCODING_READY ? BUFFER_ITEMS(&encoding->rows, float) : NULL;
    if (state == ENCODING_FAILED) *error = encoding->error;
    return state != ENCODING_FAILED;
}
