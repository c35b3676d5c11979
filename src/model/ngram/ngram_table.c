#include "model/ngram/ngram_table.h"

#include "base/os/clock.h"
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

// A row that takes longer has come from the disk, and not from the page cache.
#define SLOW_READ_SECONDS 15e-6

typedef struct {
    Ngram ngram;
    int row; // of the values
} Wanted;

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
        Wanted wanted[AHEAD_ROWS_MAX]; // sorted
        float values[];                // [AHEAD_ROWS_MAX][width]
    } *ahead;
};

// Rows to be filled: those of a step, or those that are fetched ahead. Once they are sorted, all that have the same
// bigram or trigram are neighbours, so a batch reads each only once.
typedef struct {
    const NgramTable *table;
    Wanted *wanted;
    int count;
    float *values;
} Filling;

typedef struct {
    uint64_t row; // of the table
    float *out;
} Read;

static int compare_ngrams(const void *a, const void *b) {
    return memcmp(a, b, sizeof(Ngram));
}

// Of the heads, from the first on, that take the same rows for both.
static int count_shared_heads(const NgramHash *hash, const Ngram *a, const Ngram *b) {
    int length = 0;
    while (length < NGRAM_SIZE && a->tokens[length] == b->tokens[length]) length++;
    return MAX(length - 1, 0) * (hash->head_count / (NGRAM_SIZE - 1));
}

static bool copy_if_fetched(const NgramTable *table, const Ngram *ngram, float *out) {
    const Wanted *found =
        bsearch(ngram, table->ahead->wanted, (size_t)table->ahead->count, sizeof *found, compare_ngrams);
    if (found) memcpy(out, table->ahead->values + (size_t)found->row * table->width, table->width * sizeof *out);
    return found;
}

static void ask_for_rows(const NgramTable *table, const Read *reads, int count) {
    for (int i = 0; i < count; i++) disk_table_prefetch(table->disk, reads[i].row);
}

// Asking for a row that is in the page cache costs nearly as much as reading it. So unless `asks_at_once`, the rest are
// asked for only when one has been slow.
static bool read_rows(const NgramTable *table, const Read *reads, int count, bool asks_at_once, Error *error) {
    bool has_asked = asks_at_once;
    if (has_asked) ask_for_rows(table, reads, count);
    for (int i = 0; i < count; i++) {
        double start = clock_seconds();
        if (!disk_table_read(table->disk, reads[i].row, reads[i].out, error)) return false;
        if (!has_asked && clock_seconds() - start > SLOW_READ_SECONDS) {
            ask_for_rows(table, reads + i + 1, count - i - 1);
            has_asked = true;
        }
        for (int c = 0; table->scale != 1 && c < table->hash.row_width; c++) reads[i].out[c] *= table->scale;
    }
    return true;
}

static bool fill_batch(void *context, size_t batch, Error *error) {
    const Filling *filling = context;
    const NgramTable *table = filling->table;
    const NgramHash *hash = &table->hash;
    const Wanted *wanted = filling->wanted + batch * BATCH_ROWS;
    int count = MIN(BATCH_ROWS, filling->count - (int)batch * BATCH_ROWS), read_count = 0;
    int shared_heads[BATCH_ROWS] = {0}; // with the row before
    float *outs[BATCH_ROWS];
    Read reads[BATCH_ROWS * NGRAM_HEADS_MAX];
    for (int i = 0; i < count; i++) {
        outs[i] = filling->values + (size_t)wanted[i].row * table->width;
        if (filling->values != table->ahead->values && copy_if_fetched(table, &wanted[i].ngram, outs[i])) continue;
        if (i > 0) shared_heads[i] = count_shared_heads(hash, &wanted[i - 1].ngram, &wanted[i].ngram);
        for (ptrdiff_t head = shared_heads[i]; head < hash->head_count; head++)
            reads[read_count++] =
                (Read){ngram_row(hash, &wanted[i].ngram, (int)head), outs[i] + head * hash->row_width};
    }
    // A step of few rows would feel even one wait for the disk alone.
    if (!read_rows(table, reads, read_count, filling->count <= BATCH_ROWS, error)) return false;
    for (int i = 1; i < count; i++)
        memcpy(outs[i], outs[i - 1], (size_t)shared_heads[i] * (size_t)hash->row_width * sizeof(float));
    return true;
}

static bool fill(Filling filling, Error *error) {
    qsort(filling.wanted, (size_t)filling.count, sizeof(Wanted), compare_ngrams);
    size_t batches = (size_t)CEIL_DIV(filling.count, BATCH_ROWS);
    return batches == 1 ? fill_batch(&filling, 0, error) : parallel_for(batches, fill_batch, &filling, error);
}

static bool fill_step(const NgramTable *table, const Step *step, float *values, Error *error) {
    Wanted *wanted = malloc((size_t)step->row_count * sizeof *wanted);
    if (!wanted) return FAIL_NO_MEMORY(error);
    int count = 0;
    for (const Span *span = step->spans; span < step->spans + step->span_count; span++)
        for (int i = 0; i < span->row_count; i++, count++)
            wanted[count] = (Wanted){ngram_at(&table->hash, span, i), count};
    bool ok = fill((Filling){table, wanted, count, values}, error);
    free(wanted);
    return ok;
}

// After a failure the step reads the rows itself, and reports it.
static void *fetch_ahead(void *context) {
    NgramTable *table = context;
    Error ignored;
    if (!fill((Filling){table, table->ahead->wanted, table->ahead->count, table->ahead->values}, &ignored))
        table->ahead->count = 0;
    return NULL;
}

// A span's next chunk is likely to be as long as this one. A step without prompts leaves what was fetched for later.
static void start_fetching(NgramTable *table, const Step *step) {
    int count = 0;
    for (const Span *span = step->spans; span < step->spans + step->span_count; span++)
        for (int i = 0; i < MIN(span->upcoming_count, span->row_count) && count < AHEAD_ROWS_MAX; i++, count++)
            table->ahead->wanted[count] = (Wanted){ngram_at(&table->hash, span, span->row_count + i), count};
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
    if (!fill_step(table, step, values, error) || !disk_table_check_unchanged(table->disk, error)) return false;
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
