// A slab is one slab on each part that keeps anything of its kind. On the host they lie one after another, with the
// main part's last, so that the drafter's bytes end the whole.
#include "backend/split/slabs.h"

#include <stdlib.h>

typedef struct {
    SlabKind kind;
    Slab *on[]; // by part
} SplitSlab;

static Slab *slab_on(const Slab *slab, const SplitPart *part) {
    return slab ? ((const SplitSlab *)slab)->on[part->index] : NULL;
}

size_t split_slab_bytes(const Backend *backend, SlabKind kind) {
    size_t bytes = 0;
    for (int i = 0; i < backend->part_count; i++) bytes += ((const Split *)backend)->parts[i].slab_bytes[kind];
    return bytes;
}

Slab *split_slab_create(Backend *backend, SlabKind kind, Error *error) {
    SplitSlab *slab = calloc(1, sizeof *slab + (size_t)backend->part_count * sizeof(Slab *));
    if (!slab) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    slab->kind = kind;
    for (int i = 0; i < backend->part_count; i++) {
        const SplitPart *part = &((Split *)backend)->parts[i];
        if (!part->slab_bytes[kind]) continue;
        slab->on[i] = part->backend->table->slab_create(part->backend, kind, error);
        if (slab->on[i]) continue;
        split_slab_destroy(backend, (Slab *)slab);
        return NULL;
    }
    return (Slab *)slab;
}

void split_slab_destroy(Backend *backend, Slab *slab) {
    for (int i = 0; i < backend->part_count; i++) {
        const SplitPart *part = &((Split *)backend)->parts[i];
        if (slab_on(slab, part)) part->backend->table->slab_destroy(part->backend, slab_on(slab, part));
    }
    free(slab);
}

bool split_slab_copy(Backend *backend, Slab *to, const Slab *from, Error *error) {
    for (int i = 0; i < backend->part_count; i++) {
        const SplitPart *part = &((Split *)backend)->parts[i];
        if (slab_on(to, part) &&
            !part->backend->table->slab_copy(part->backend, slab_on(to, part), slab_on(from, part), error))
            return false;
    }
    return true;
}

static bool start_transfer(Backend *part, Slab *slab, void *host, bool to_host, Error *error) {
    return to_host ? part->table->slab_save(part, slab, host, error) : part->table->slab_load(part, slab, host, error);
}

static bool transfer(Backend *backend, const Slab *slab, char *host, bool to_host, bool waits, Error *error) {
    for (int i = backend->part_count - 1; i >= 0; i--) {
        const SplitPart *part = &((Split *)backend)->parts[i];
        Slab *own = slab_on(slab, part);
        if (own &&
            !(waits ? part->backend->table->slab_exchange : start_transfer)(part->backend, own, host, to_host, error))
            return false;
        host += part->slab_bytes[((const SplitSlab *)slab)->kind];
    }
    return true;
}

bool split_slab_save(Backend *backend, const Slab *slab, void *host, Error *error) {
    return transfer(backend, slab, host, true, false, error);
}

bool split_slab_load(Backend *backend, Slab *slab, const void *host, Error *error) {
    return transfer(backend, slab, (void *)host, false, false, error);
}

bool split_slab_exchange(Backend *backend, Slab *slab, void *host, bool to_host, Error *error) {
    return transfer(backend, slab, host, to_host, true, error);
}

// Waits for every part, also after one has failed.
bool split_transfers_wait(Backend *backend, Error *error) {
    bool ok = true;
    Error later;
    for (int i = 0; i < backend->part_count; i++)
        ok &= backend->parts[i]->table->transfers_wait(backend->parts[i], ok ? error : &later);
    return ok;
}

static size_t table_length(const Split *split) {
    return (size_t)CEIL_DIV(split->workload.max_positions, PAGE_TOKENS);
}

bool split_prepare_slabs(Split *split, SplitPart *part, Error *error) {
    for (SlabKind kind = SLAB_PAGE; kind <= SLAB_JOURNAL; kind++)
        part->slab_bytes[kind] = part->backend->table->slab_bytes(part->backend, kind);
    size_t spans = (size_t)split->workload.max_spans;
    part->spans = ARENA_NEW(&split->arena, Span, spans);
    part->snapshots = ARENA_NEW(&split->arena, InlineSnapshot, spans * INLINE_SNAPSHOTS_MAX);
    part->page_tables = ARENA_NEW(&split->arena, Slab *, spans * 2 * table_length(split));
    return !split->arena.failed || FAIL_NO_MEMORY(error);
}

static Slab *const *translate_pages(const SplitPart *part, SlabKind kind, Slab *const *pages, int first_position,
                                    int end_position, Slab **table) {
    if (!pages || !part->slab_bytes[kind]) return NULL;
    for (int i = MAX(first_position, 0) / PAGE_TOKENS; i < CEIL_DIV(end_position, PAGE_TOKENS); i++)
        table[i] = slab_on(pages[i], part);
    return table;
}

void split_translate_step(const Split *split, const Step *step, SplitPart *part) {
    part->step = *step;
    part->step.spans = part->spans;
    if (part->index != MAIN_PART) part->step.sample_count = 0;
    for (int i = 0; i < step->span_count; i++) {
        Span span = step->spans[i];
        Slab **table = part->page_tables + (size_t)i * 2 * table_length(split);
        int end = span.first_position + span.row_count;
        span.pages = translate_pages(part, SLAB_PAGE, span.pages, 0, end, table);
        // A drafter with KV of its own has no use for the model's window pages, and its steps need not have them.
        bool has_own_kv = program_drafts(step->program) && split->workload.drafter.attention_layers;
        span.window_pages =
            translate_pages(part, SLAB_WINDOW, has_own_kv ? NULL : span.window_pages,
                            span.first_position - split->workload.window.size + 1, end, table + table_length(split));
        span.state = slab_on(span.state, part);
        span.journal = slab_on(span.journal, part);
        InlineSnapshot *snapshots = part->snapshots + (size_t)i * INLINE_SNAPSHOTS_MAX;
        if (!span.state) span.snapshot_count = 0;
        for (int m = 0; m < span.snapshot_count; m++)
            snapshots[m] = (InlineSnapshot){span.snapshots[m].row_count, slab_on(span.snapshots[m].state, part)};
        span.snapshots = snapshots;
        if (part->index != MAIN_PART) span.sample_count = 0;
        part->spans[i] = span;
    }
}
