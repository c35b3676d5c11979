#include "chat/notebook.h"

#include "base/clock.h"
#include "base/log.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

enum { BUCKETS = 4096, BATCH_MAX = 64, TOUCH_SECONDS = 3600 };

typedef struct Note {
    LIST_ENTRY(Note) in_bucket;
    TAILQ_ENTRY(Note) in_queue; // `unwritten` or `settled`
    bool is_settled;
    bool replaces;     // any note of its key in the store. One in memory stays behind it in the bucket, and ages out
    double touch_time; // when the store last heard that it is in use
    Key key;
    size_t size;
    char content[];
} Note;

struct Notebook {
    Store *store;
    size_t memory_bytes;
    pthread_t writer; // runs if there is a store

    pthread_mutex_t lock;
    pthread_cond_t has_work;
    LIST_HEAD(, Note) buckets[BUCKETS];
    TAILQ_HEAD(, Note) unwritten, settled; // oldest first; only settled notes may be dropped
    size_t used_bytes;
    bool is_stopping;
};

static size_t bucket_of(Key key) {
    return (key.bytes[0] | (size_t)key.bytes[1] << 8) % BUCKETS;
}

static Note *find(Notebook *self, Key key) {
    Note *note = LIST_FIRST(&self->buckets[bucket_of(key)]);
    while (note && !key_equal(note->key, key)) note = LIST_NEXT(note, in_bucket);
    return note;
}

static void settle(Notebook *self, Note *note) {
    note->is_settled = true;
    TAILQ_INSERT_TAIL(&self->settled, note, in_queue);
}

static void mark_used(Notebook *self, Note *note) {
    if (!note->is_settled) return;
    TAILQ_REMOVE(&self->settled, note, in_queue);
    settle(self, note);
}

static void shrink_to(Notebook *self, size_t bytes) {
    for (Note *note = TAILQ_FIRST(&self->settled), *next; note && self->used_bytes > bytes; note = next) {
        next = TAILQ_NEXT(note, in_queue);
        TAILQ_REMOVE(&self->settled, note, in_queue);
        LIST_REMOVE(note, in_bucket);
        self->used_bytes -= sizeof *note + note->size;
        free(note);
    }
}

// Called with the lock, which it lets go while it writes.
static void write_batch(Notebook *self) {
    Record records[BATCH_MAX];
    StoreResult results[BATCH_MAX];
    size_t count = 0;
    bool replaces = false; // the batch's last note does: a later one may have the same key
    for (Note *note = TAILQ_FIRST(&self->unwritten); note && count < BATCH_MAX && !replaces;
         note = TAILQ_NEXT(note, in_queue)) {
        records[count++] =
            (Record){.kind = RECORD_NOTE, .key = note->key, .pieces = {{note->content, note->size}}, .piece_count = 1};
        replaces = note->replaces;
    }
    pthread_mutex_unlock(&self->lock);
    if (replaces && store_has(self->store, records[count - 1].key)) store_remove(self->store, records[count - 1].key);
    store_write(self->store, records, count, results);
    pthread_mutex_lock(&self->lock);
    for (size_t i = 0; i < count; i++) {
        Note *note = TAILQ_FIRST(&self->unwritten);
        TAILQ_REMOVE(&self->unwritten, note, in_queue);
        settle(self, note);
    }
}

static void *run_writer(void *context) {
    Notebook *self = context;
    pthread_mutex_lock(&self->lock);
    while (!self->is_stopping || !TAILQ_EMPTY(&self->unwritten)) {
        if (TAILQ_EMPTY(&self->unwritten))
            pthread_cond_wait(&self->has_work, &self->lock);
        else
            write_batch(self);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

Notebook *notebook_create(Store *store, size_t memory_bytes, Error *error) {
    Notebook *self = calloc(1, sizeof *self);
    if (!self) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    self->store = store;
    self->memory_bytes = memory_bytes;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    TAILQ_INIT(&self->unwritten);
    TAILQ_INIT(&self->settled);
    if (!store || pthread_create(&self->writer, NULL, run_writer, self) == 0) return self;
    self->store = NULL;
    notebook_destroy(self);
    return FAIL_NULL(error, STATUS_NO_MEMORY, "cannot start a thread");
}

void notebook_destroy(Notebook *notebook) {
    if (!notebook) return;
    pthread_mutex_lock(&notebook->lock);
    notebook->is_stopping = true;
    pthread_cond_signal(&notebook->has_work);
    pthread_mutex_unlock(&notebook->lock);
    if (notebook->store) pthread_join(notebook->writer, NULL);
    shrink_to(notebook, 0);
    pthread_mutex_destroy(&notebook->lock);
    pthread_cond_destroy(&notebook->has_work);
    free(notebook);
}

size_t notebook_capacity(const Notebook *notebook) {
    return notebook->memory_bytes;
}

// The caller puts it in a queue.
static Note *add(Notebook *self, Key key, Str content) {
    size_t bytes = sizeof(Note) + content.size;
    if (bytes > self->memory_bytes) return NULL;
    shrink_to(self, self->memory_bytes - bytes);
    Note *note = self->used_bytes + bytes <= self->memory_bytes ? malloc(bytes) : NULL;
    if (!note) return NULL;
    *note = (Note){.touch_time = clock_seconds(), .key = key, .size = content.size};
    if (content.size) memcpy(note->content, content.data, content.size);
    self->used_bytes += bytes;
    LIST_INSERT_HEAD(&self->buckets[bucket_of(key)], note, in_bucket);
    return note;
}

static bool add_new(Notebook *self, Key key, Str content, bool replaces) {
    Note *note = add(self, key, content);
    if (!note) return false;
    note->replaces = replaces;
    if (self->store)
        TAILQ_INSERT_TAIL(&self->unwritten, note, in_queue);
    else
        settle(self, note);
    pthread_cond_signal(&self->has_work);
    return true;
}

static void put(Notebook *self, Key key, Str content, bool replaces) {
    pthread_mutex_lock(&self->lock);
    Note *note = find(self, key);
    if (note && replaces && !str_equal((Str){note->content, note->size}, content)) note = NULL;
    if (note) mark_used(self, note);
    bool is_kept = note || add_new(self, key, content, replaces);
    pthread_mutex_unlock(&self->lock);
    if (!is_kept) log_warning("there was no room to keep a record of %zu bytes about a request", content.size);
}

void notebook_put(Notebook *notebook, Key key, Str content) {
    put(notebook, key, content, false);
}

void notebook_replace(Notebook *notebook, Key key, Str content) {
    put(notebook, key, content, true);
}

// Each request of a conversation asks for all its notes, so one that was read stays in memory.
static bool load(Notebook *self, Key key, Buffer *out) {
    size_t begin = out->size;
    if (!self->store || store_get_note(self->store, key, out) != STORE_OK) return false;
    pthread_mutex_lock(&self->lock);
    Note *note = find(self, key) ? NULL : add(self, key, str_slice(buffer_str(out), begin, out->size));
    if (note) settle(self, note);
    pthread_mutex_unlock(&self->lock);
    return true;
}

bool notebook_get(Notebook *notebook, Key key, Buffer *out) {
    pthread_mutex_lock(&notebook->lock);
    Note *note = find(notebook, key);
    bool needs_touch = note && notebook->store && clock_seconds() - note->touch_time > TOUCH_SECONDS;
    if (needs_touch) note->touch_time = clock_seconds();
    if (note) {
        buffer_append(out, note->content, note->size);
        mark_used(notebook, note);
    }
    pthread_mutex_unlock(&notebook->lock);
    if (needs_touch) store_touch(notebook->store, key);
    return note ? !out->failed : load(notebook, key, out);
}
