#include "model/ngram/ngram_table.h"

#include "base/os/parallel.h"
#include "base/os/thread.h"
#include "model/ngram/disk_table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    AHEAD_ROWS_MAX = 8192, // the longest chunk
    BATCH_ROWS = 16,       // that one thread asks the disk for at once. A step of no more rows starts no thread
    SHARDS_MAX = 4096,
};

// While `is_fetching`, only that thread touches `ahead`.
struct NgramTable {
    NgramHash hash;
    DiskTable *disk;
    size_t width;
    float scale; // of all that is read
    Thread fetcher;
    bool is_fetching;
    struct {
        int count;
        Ngram ngrams[AHEAD_ROWS_MAX]; // sorted
        float values[];               // [AHEAD_ROWS_MAX][width]
    } *ahead;
};

// Rows to be filled: those of a step, or without one those that are fetched ahead.
typedef struct {
    const NgramTable *table;
    const Step *step;
    int count;
    float *values;
} Filling;

static int compare_ngrams(const void *a, const void *b) {
    return memcmp(a, b, sizeof(Ngram));
}

static Ngram ngram_of_row(const Filling *filling, int row) {
    if (!filling->step) return filling->table->ahead->ngrams[row];
    const Span *span = filling->step->spans;
    for (; row >= span->row_count; span++) row -= span->row_count;
    return ngram_at(&filling->table->hash, span, row);
}

static bool copy_if_fetched(const NgramTable *table, const Ngram *ngram, float *out) {
    const Ngram *ngrams = table->ahead->ngrams;
    const Ngram *found = bsearch(ngram, ngrams, (size_t)table->ahead->count, sizeof *ngram, compare_ngrams);
    if (found) memcpy(out, table->ahead->values + (size_t)(found - ngrams) * table->width, table->width * sizeof *out);
    return found;
}

static bool fill_batch(void *context, size_t batch, Error *error) {
    const Filling *filling = context;
    const NgramTable *table = filling->table;
    struct {
        uint64_t row;
        float *out;
    } reads[BATCH_ROWS * NGRAM_HEADS_MAX];
    int count = 0, first = (int)batch * BATCH_ROWS;
    for (int row = first; row < MIN(first + BATCH_ROWS, filling->count); row++) {
        Ngram ngram = ngram_of_row(filling, row);
        float *out = filling->values + (size_t)row * table->width;
        if (filling->step && copy_if_fetched(table, &ngram, out)) continue;
        for (int head = 0; head < table->hash.head_count; head++, count++, out += table->hash.row_width) {
            reads[count].row = ngram_row(&table->hash, &ngram, head);
            reads[count].out = out;
            disk_table_prefetch(table->disk, reads[count].row);
        }
    }
    for (int i = 0; i < count; i++) {
        if (!disk_table_read(table->disk, reads[i].row, reads[i].out, error)) return false;
        for (int c = 0; table->scale != 1 && c < table->hash.row_width; c++) reads[i].out[c] *= table->scale;
    }
    return true;
}

static bool fill(Filling filling, Error *error) {
    size_t batches = (size_t)CEIL_DIV(filling.count, BATCH_ROWS);
    return batches == 1 ? fill_batch(&filling, 0, error) : parallel_for(batches, fill_batch, &filling, error);
}

// After a failure the step reads the rows itself, and reports it.
static void *fetch_ahead(void *context) {
    NgramTable *table = context;
    qsort(table->ahead->ngrams, (size_t)table->ahead->count, sizeof(Ngram), compare_ngrams);
    Error ignored;
    if (!fill((Filling){table, NULL, table->ahead->count, table->ahead->values}, &ignored)) table->ahead->count = 0;
    return NULL;
}

// A span's next chunk is likely to be as long as this one. A step without prompts leaves what was fetched for later.
static void start_fetching(NgramTable *table, const Step *step) {
    int count = 0;
    for (const Span *span = step->spans; span < step->spans + step->span_count; span++)
        for (int i = 0; i < MIN(span->upcoming_count, span->row_count) && count < AHEAD_ROWS_MAX; i++)
            table->ahead->ngrams[count++] = ngram_at(&table->hash, span, span->row_count + i);
    if (count == 0) return;
    table->ahead->count = count;
    table->is_fetching = thread_start(&table->fetcher, "n-grams", fetch_ahead, table) == 0;
    if (!table->is_fetching) table->ahead->count = 0;
}

static void finish_fetching(NgramTable *table) {
    if (table->is_fetching) thread_join(&table->fetcher);
    table->is_fetching = false;
}

bool ngram_table_fill(void *context, const Step *step, float *values, Error *error) {
    NgramTable *table = context;
    finish_fetching(table);
    if (!fill((Filling){table, step, step->row_count, values}, error) ||
        !disk_table_check_unchanged(table->disk, error))
        return false;
    start_fetching(table, step);
    return true;
}

void ngram_table_close(NgramTable *table) {
    if (!table) return;
    finish_fetching(table);
    disk_table_close(table->disk);
    free(table->ahead);
    free(table);
}

// GGUF has the table whole, beside the embedding. Safetensors have it in the layer, under one of these names.
static void write_shard_name(const Loader *loader, int shard, char name[NAME_MAX_BYTES]) {
    static const char *const numbered[] = {"shards.", "shard_"};
    if (loader->is_gguf) {
        snprintf(name, NAME_MAX_BYTES, "%s", shard ? "" : "per_layer_token_embd.weight");
        return;
    }
    snprintf(name, NAME_MAX_BYTES, "%sple.ple_embedding.ngram_embedding.weight", loader->prefix);
    for (size_t i = 0; i < COUNT_OF(numbered) && ((shard && !i) || !checkpoint_tensor(loader->checkpoint, name)); i++)
        snprintf(name, NAME_MAX_BYTES, "%sple.ple_embedding.ngram_embedding.%s%d.weight", loader->prefix, numbered[i],
                 shard);
}

// Takes shards until they have all the rows that a head can ask for. Returns their count, or 0 with an error.
static int find_shards(const Loader *loader, const NgramHash *hash, const Tensor **shards) {
    uint64_t needed = 0, found = 0;
    for (int head = 0; head < hash->head_count; head++)
        needed = MAX(needed, hash->first_rows[head] + hash->row_counts[head]);
    int count = 0;
    for (; found < needed; found += (uint64_t)shards[count++]->rows) {
        char name[NAME_MAX_BYTES];
        write_shard_name(loader, count, name);
        if (!*name || count == SHARDS_MAX)
            return FAIL(loader->error, STATUS_INVALID,
                        "the n-gram table has %" PRIu64 " rows, but its heads need %" PRIu64, found, needed);
        shards[count] = checkpoint_require_tensor(loader->checkpoint, name, loader->error);
        if (!shards[count]) return 0;
        if (shards[count]->columns != hash->row_width)
            return FAIL(loader->error, STATUS_INVALID,
                        "the tensor %s has rows of %" PRId64 ", but the settings need %d", name, shards[count]->columns,
                        hash->row_width);
        loader->info->ngrams.stored_bytes += shards[count]->stored_bytes;
    }
    return count;
}

// FP8 shards share one scale, which is part of their type. Conversions of them keep it apart from their own.
static float find_scale(Loader *loader, const Tensor *shard) {
    TensorName name = {"", "ple.ple_embedding.ngram_embedding.weight_scale"};
    return !loader->is_gguf && shard->type != WEIGHT_FP8 && loader_find(loader, name) ? loader_mean(loader, name) : 1;
}

NgramTable *load_ngram_table(Loader *loader, int layer, const NgramHash *hash) {
    loader_enter_layer(loader, layer);
    const Tensor *shards[SHARDS_MAX];
    int count = loader->failed ? 0 : find_shards(loader, hash, shards);
    size_t width = (size_t)hash->head_count * (size_t)hash->row_width;
    size_t held_bytes = sizeof *((NgramTable *)NULL)->ahead + AHEAD_ROWS_MAX * width * sizeof(float);
    loader->info->ngrams.held_bytes = held_bytes;
    loader->failed |= count == 0;
    NgramTable *table = loader->backend && !loader->failed ? loader_borrow(loader, sizeof *table) : NULL;
    if (!table) return NULL;
    *table = (NgramTable){.hash = *hash,
                          .width = width,
                          .scale = find_scale(loader, shards[0]),
                          .ahead = loader_borrow(loader, held_bytes)};
    if (!table->ahead) return table;
    table->ahead->count = 0;
    table->disk = disk_table_open(shards, count, loader->error);
    loader->failed |= !table->disk;
    return table;
}
