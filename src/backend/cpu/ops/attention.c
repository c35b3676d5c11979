// Attention over paged keys and values. Keys fall into segments by their position. A query attends to each segment
// afresh and merges the results in order, so the bits are the same however many threads share the segments.
#include "backend/cpu/ops/attention.h"

#include "backend/cpu/ops/key_weights.h"
#include "backend/cpu/ops/rotation.h"
#include "backend/cpu/sparse/gather.h"

#include <math.h>
#include <string.h>

enum {
    SEGMENT_PAGES_MIN = 4,
    SEGMENT_GROWTH = 32,  // a later segment is this share of all before it
    ITEMS_PER_THREAD = 8, // a span with fewer is shared out by segment too
};

// Room for the segments' results, unless a single row needs more.
#define PARTIALS_BYTES (8 * MIB)

// Consecutive rows of a span, whose queries read each page together. A row that attends to chosen blocks has a band to
// itself, whose positions and pages count only what it sees.
typedef struct {
    const Span *span;
    int first_row, row_count, first_position;
    int first_page, end_page; // that any row sees
    int first_item;
    int part_count;    // items for each KV head: one a segment, or 1 for them all
    Partial *partials; // [KV head][part][query], if there are several parts
} Band;

typedef struct {
    const CpuPass *pass;
    const Attention *attention; // with its heads padded to whole strips, as they are in the pages
    int head_size;              // in the rows
    KvType kv_type;
    bool has_own_pages; // in the room of the matmuls' operands, since the spans have none
    int group;
    Band *bands;
    int band_count, item_count;
    size_t partials_bytes;
} AttentionPlan;

static bool uses_window_pages(const Attention *attention) {
    return attention->window && !attention->is_drafters;
}

// A window's segments do not grow, so that as many threads can share it at any depth.
static int segment_end(const Attention *attention, int first_page) {
    return first_page + MAX(SEGMENT_PAGES_MIN, uses_window_pages(attention) ? 0 : first_page / SEGMENT_GROWTH);
}

static int segment_start(const Attention *attention, int page) {
    if (uses_window_pages(attention)) return page - page % SEGMENT_PAGES_MIN;
    int start = 0;
    while (segment_end(attention, start) <= page) start = segment_end(attention, start);
    return start;
}

static int count_segments(const Attention *attention, int first_page, int end_page) {
    int count = 0;
    for (int page = segment_start(attention, first_page); page < end_page; page = segment_end(attention, page)) count++;
    return count;
}

static KvType kv_type_of(const Cpu *cpu, const Attention *attention) {
    return attention->window || attention->is_drafters ? KV_F16 : cpu->kv_type;
}

static size_t page_head_bytes(KvType type, int head_size) {
    return kv_vector_bytes(type, head_size) * 2 * PAGE_TOKENS;
}

size_t cpu_page_bytes(const Cpu *cpu) {
    const Workload *workload = &cpu->workload;
    return page_head_bytes(cpu->kv_type, workload->head_size) * workload->attention_layers * workload->kv_heads;
}

size_t cpu_drafter_page_bytes(const Workload *workload) {
    return page_head_bytes(KV_F16, workload->drafter.head_size) * workload->drafter.attention_layers *
           workload->drafter.kv_heads;
}

size_t cpu_window_page_bytes(const Workload *workload) {
    return page_head_bytes(KV_F16, workload->window.head_size) * workload->window.layers * workload->window.kv_heads;
}

static size_t bands_bytes(const Cpu *cpu) {
    return ROUND_UP((size_t)cpu->workload.max_rows * sizeof(Band), _Alignof(Partial));
}

Needs cpu_attention_needs(const Cpu *cpu, const Attention *attention) {
    size_t partial = partial_bytes(attention->head_size);
    int seen = uses_window_pages(attention) ? MIN(attention->window, cpu->workload.max_positions)
                                            : cpu->workload.max_positions;
    int segments = count_segments(attention, 0, CEIL_DIV(seen, PAGE_TOKENS)) + uses_window_pages(attention);
    size_t gathered = attention->blocks ? page_head_bytes(KV_F16, attention->head_size) : 0;
    size_t deepest_row = (size_t)segments * (size_t)attention->query_heads * partial;
    size_t decoded = kv_type_of(cpu, attention) == KV_F16 ? 0 : page_head_bytes(KV_F16, attention->head_size);
    return (Needs){.shared = bands_bytes(cpu) + MAX(deepest_row, PARTIALS_BYTES),
                   .private = partial * 2 * QUERIES_MAX + (gathered ? 2 * gathered : decoded)};
}

// A key's padding is zeros, so it does not matter that a query's is the start of the next head.
static Attention with_padded_heads(const Attention *attention) {
    Attention padded = *attention;
    padded.head_size = ROUND_UP(attention->head_size, STRIP);
    return padded;
}

// Each span may leave its last page part empty.
Needs cpu_span_attention_needs(const Cpu *cpu, const Attention *attention) {
    Attention padded = with_padded_heads(attention);
    Needs needs = cpu_attention_needs(cpu, &padded);
    size_t pages = (size_t)cpu->workload.max_rows / PAGE_TOKENS + (size_t)cpu->workload.max_spans;
    needs.operands = pages * attention->kv_heads * page_head_bytes(KV_F16, padded.head_size);
    return needs;
}

static void *own_page_head(const AttentionPlan *plan, const Span *span, int page, int kv_head) {
    const Cpu *cpu = plan->pass->cpu;
    ptrdiff_t index = span - plan->pass->step->spans, first_page = cpu->span_first_rows[index] / PAGE_TOKENS + index;
    size_t head = (size_t)(first_page + page) * plan->attention->kv_heads + kv_head;
    return cpu->operands + head * page_head_bytes(KV_F16, plan->attention->head_size);
}

// A thread's scratch holds two sets of partials, and then this.
static uint16_t *decoded_page(const AttentionPlan *plan, int thread) {
    Partial *partials = private_scratch(plan->pass->cpu, thread);
    return (uint16_t *)partial_at(partials, plan->attention->head_size, (ptrdiff_t)2 * QUERIES_MAX);
}

static void *page_head(const AttentionPlan *plan, const Span *span, int page, int kv_head) {
    if (plan->has_own_pages) return own_page_head(plan, span, page, kv_head);
    const Attention *attention = plan->attention;
    size_t part = attention->is_drafters ? cpu_part_end(plan->pass->cpu, SLAB_PAGE, false) : 0;
    size_t index = (size_t)attention->layer * attention->kv_heads + kv_head;
    const Slab *slab = (uses_window_pages(attention) ? span->window_pages : span->pages)[page];
    return (char *)slab->bytes + part + index * page_head_bytes(plan->kv_type, attention->head_size);
}

// The row at `position` sees the positions from this one, up to visible_end.
static int visible_begin(const Attention *attention, int position) {
    return attention->window ? MAX(position + 1 - attention->window, 0) : 0;
}

static int visible_end(const Attention *attention, const Span *span, int position) {
    if (attention->sees_ahead) return span->first_position + span->row_count;
    return position + 1 +
           (attention->sees_whole_images ? image_row_at(span, position - span->first_position).rows_after : 0);
}

static float *query_head(const AttentionPlan *plan, int row, int head) {
    const Attention *attention = plan->attention;
    return row_at(attention->queries, row) + (ptrdiff_t)head * plan->head_size * (attention->gated ? 2 : 1);
}

static float *copy_head(const AttentionPlan *plan, const float *head, float *padded) {
    memset(padded + plan->head_size, 0, (size_t)(plan->attention->head_size - plan->head_size) * sizeof *head);
    return memcpy(padded, head, (size_t)plan->head_size * sizeof *head);
}

static void norm_and_rotate(const AttentionPlan *plan, Norm norm, const Rotation *rotation, float *head) {
    apply_norm(plan->pass->cpu, norm, head, plan->head_size, head);
    rotation_apply(&plan->attention->rope, rotation, head);
}

// The first row from this one on that shares no word of a page with the row before it.
static int next_separate_row(const AttentionPlan *plan, int row) {
    for (; plan->kv_type != KV_F16 && row < plan->pass->step->row_count; row++) {
        SpanRow at = locate_row(plan->pass, row);
        if (at.index == 0 || (at.span->first_position + at.index) % CODED_TOKENS_TOGETHER == 0) break;
    }
    return row;
}

// Makes the rows' queries ready in place, and stores their keys and values.
static void store_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const AttentionPlan *plan = context;
    const Attention *attention = plan->attention;
    const Cpu *cpu = plan->pass->cpu;
    end = next_separate_row(plan, end);
    for (int row = next_separate_row(plan, begin); row < end; row++) {
        SpanRow at = locate_row(plan->pass, row);
        int position = at.span->first_position + at.index;
        Rotation rotation;
        rotation_find(&attention->rope, rope_place_of(at), &rotation);
        for (int head = 0; !attention->only_stores && head < attention->query_heads; head++) {
            float padded[HEAD_SIZE_MAX], *query = query_head(plan, row, head);
            norm_and_rotate(plan, attention->query_norm, &rotation, copy_head(plan, query, padded));
            memcpy(query, padded, (size_t)plan->head_size * sizeof *query);
            if (plan->kv_type != KV_F16) cpu->kernels->hadamard(query, attention->head_size, false);
        }
        for (int head = 0; attention->keys && head < attention->kv_heads; head++) {
            ptrdiff_t first = (ptrdiff_t)head * plan->head_size;
            float key[HEAD_SIZE_MAX], value[HEAD_SIZE_MAX];
            copy_head(plan, row_at(attention->keys, row) + first, key);
            copy_head(plan, row_at(attention->values, row) + first, value);
            norm_and_rotate(plan, attention->key_norm, &rotation, key);
            apply_norm(cpu, attention->value_norm, value, plan->head_size, value);
            void *page = page_head(plan, at.span, position / PAGE_TOKENS, head);
            if (plan->kv_type == KV_F16)
                cpu->kernels->store_token(key, value, attention->head_size, position % PAGE_TOKENS, page);
            else
                cpu->kernels->code_token(plan->kv_type, key, value, attention->head_size, position % PAGE_TOKENS, page);
        }
    }
}

static void clear_partials(Partial *partials, int count, int head_size) {
    memset(partials, 0, (size_t)count * partial_bytes(head_size));
    for (int i = 0; i < count; i++) partial_at(partials, head_size, i)->greatest = -INFINITY;
}

// Copies a page's worth of the blocks that the band's row sees into the thread's scratch, after the decoded page.
static const void *gather_page(const AttentionPlan *plan, const Band *band, int page, int kv_head, int thread) {
    enum { BLOCKS = PAGE_TOKENS / INDEX_BLOCK };
    const Attention *attention = plan->attention;
    void *gathered = (char *)decoded_page(plan, thread) + page_head_bytes(KV_F16, attention->head_size);
    int position = band->span->first_position + locate_row(plan->pass, band->first_row).index;
    for (int slot = page * BLOCKS; slot < (page + 1) * BLOCKS && slot * INDEX_BLOCK <= band->first_position; slot++) {
        int block =
            index_seen_block(row_at(attention->blocks, band->first_row), attention->blocks->width, position, slot);
        cpu_gather_block(plan->kv_type, attention->head_size, page_head(plan, band->span, block / BLOCKS, kv_head),
                         block % BLOCKS, gathered, slot % BLOCKS);
    }
    return gathered;
}

static void attend_segment(const AttentionPlan *plan, const Band *band, int kv_head, int start, Partial *partials,
                           int thread) {
    const Kernels *kernels = plan->pass->cpu->kernels;
    const Attention *attention = plan->attention;
    Queries queries = {.head_size = attention->head_size, .scale = attention->scale};
    for (int row = 0; row < band->row_count; row++) {
        for (int head = kv_head * plan->group; head < (kv_head + 1) * plan->group; head++, queries.count++) {
            queries.queries[queries.count] = query_head(plan, band->first_row + row, head);
            queries.begins[queries.count] = visible_begin(attention, band->first_position + row);
            queries.ends[queries.count] = visible_end(attention, band->span, band->first_position + row);
        }
    }
    clear_partials(partials, queries.count, attention->head_size);
    for (int page = MAX(start, band->first_page); page < MIN(segment_end(attention, start), band->end_page); page++) {
        const void *head = attention->blocks ? gather_page(plan, band, page, kv_head, thread)
                                             : page_head(plan, band->span, page, kv_head);
        const void *next =
            attention->blocks ? head : page_head(plan, band->span, MIN(page + 1, band->end_page - 1), kv_head);
        if (plan->kv_type != KV_F16) {
            kernels->decode_page(plan->kv_type, head, next, attention->head_size, decoded_page(plan, thread));
            head = next = decoded_page(plan, thread);
        }
        kernels->attend_page(&queries, head, page * PAGE_TOKENS, next, partials);
    }
}

static void merge_segment(const AttentionPlan *plan, const Band *band, Partial *parts, Partial *totals) {
    int head_size = plan->attention->head_size;
    for (int i = 0; i < band->row_count * plan->group; i++)
        plan->pass->cpu->kernels->merge_partial(partial_at(totals, head_size, i), partial_at(parts, head_size, i),
                                                head_size);
}

static void write_outputs(const AttentionPlan *plan, const Band *band, int kv_head, Partial *totals) {
    const Attention *attention = plan->attention;
    int head_size = attention->head_size;
    for (int i = 0; i < band->row_count * plan->group; i++) {
        int row = band->first_row + i / plan->group, head = kv_head * plan->group + i % plan->group;
        const float *gates = attention->gated ? query_head(plan, row, head) + head_size : NULL;
        Partial *total = partial_at(totals, head_size, i);
        if (plan->kv_type != KV_F16) plan->pass->cpu->kernels->hadamard_back(total->values, head_size);
        float padded[HEAD_SIZE_MAX];
        plan->pass->cpu->kernels->finish_partial(total, gates, head_size, padded);
        memcpy(row_at(attention->output, row) + (ptrdiff_t)head * plan->head_size, padded,
               (size_t)plan->head_size * sizeof *padded);
    }
}

static Partial *band_part(const AttentionPlan *plan, const Band *band, int kv_head, int part) {
    ptrdiff_t index = ((ptrdiff_t)kv_head * band->part_count + part) * band->row_count * plan->group;
    return partial_at(band->partials, plan->attention->head_size, index);
}

// Merges a band's segments, after attending to each unless that was shared out.
static void finish_band(const AttentionPlan *plan, const Band *band, int kv_head, int thread) {
    const Attention *attention = plan->attention;
    Partial *totals = private_scratch(plan->pass->cpu, thread),
            *parts = partial_at(totals, attention->head_size, QUERIES_MAX);
    for (int page = segment_start(attention, band->first_page), part = 0; page < band->end_page;
         page = segment_end(attention, page), part++) {
        if (band->partials)
            parts = band_part(plan, band, kv_head, part);
        else
            attend_segment(plan, band, kv_head, page, part ? parts : totals, thread);
        if (part)
            merge_segment(plan, band, parts, totals);
        else if (band->partials)
            totals = parts;
    }
    write_outputs(plan, band, kv_head, totals);
}

static void attend_items(void *context, int thread, int begin, int end) {
    const AttentionPlan *plan = context;
    const Attention *attention = plan->attention;
    for (int counted = begin; counted < end; counted++) {
        int item = plan->item_count - 1 - counted; // later rows and segments cost more, so they come first
        const Band *band = plan->bands + plan->band_count - 1;
        while (band->first_item > item) band--;
        int kv_head = (item - band->first_item) % attention->kv_heads;
        int part = (item - band->first_item) / attention->kv_heads;
        if (!band->partials) {
            finish_band(plan, band, kv_head, thread);
            continue;
        }
        int page = segment_start(attention, band->first_page);
        for (int i = 0; i < part; i++) page = segment_end(attention, page);
        attend_segment(plan, band, kv_head, page, band_part(plan, band, kv_head, part), thread);
    }
}

static void merge_items(void *context, int thread, int begin, int end) {
    const AttentionPlan *plan = context;
    for (int item = begin; item < end; item++) {
        const Band *band = &plan->bands[item / plan->attention->kv_heads];
        if (band->partials) finish_band(plan, band, item % plan->attention->kv_heads, thread);
    }
}

// Gives each segment its own items, if there is room for their results.
static void split_band(AttentionPlan *plan, Band *band) {
    const Cpu *cpu = plan->pass->cpu;
    int segments = count_segments(plan->attention, band->first_page, band->end_page);
    size_t bytes =
        partial_bytes(plan->attention->head_size) * segments * band->row_count * plan->attention->query_heads;
    if (segments == 1 || bytes > cpu->needs.shared - bands_bytes(cpu) - plan->partials_bytes) return;
    band->part_count = segments;
    band->partials = (Partial *)(cpu->shared + bands_bytes(cpu) + plan->partials_bytes);
    plan->partials_bytes += bytes;
}

static void plan_span(AttentionPlan *plan, const Span *span, int first_row) {
    const Attention *attention = plan->attention;
    int most_rows = attention->blocks ? 1 : QUERIES_MAX / plan->group;
    int items = CEIL_DIV(span->row_count, most_rows) * attention->kv_heads;
    for (int first = 0; first < span->row_count; first += most_rows) {
        int row_count = MIN(most_rows, span->row_count - first), position = span->first_position + first;
        if (attention->blocks) position = index_seen_count(position, attention->blocks->width) - 1;
        Band *band = &plan->bands[plan->band_count++];
        *band = (Band){
            .span = span,
            .first_row = first_row + first,
            .row_count = row_count,
            .first_position = position,
            .first_page = visible_begin(attention, position) / PAGE_TOKENS,
            .end_page = CEIL_DIV(visible_end(attention, span, position + row_count - 1), PAGE_TOKENS),
            .first_item = plan->item_count,
            .part_count = 1,
        };
        if (items < ITEMS_PER_THREAD * (plan->pass->cpu->thread_count - 1)) split_band(plan, band);
        plan->item_count += band->part_count * attention->kv_heads;
    }
}

static void attend(CpuPass *pass, const Attention *attention, bool has_own_pages) {
    Pool *pool = pass->cpu->pool;
    Attention padded = with_padded_heads(attention);
    AttentionPlan plan = {
        .pass = pass,
        .attention = &padded,
        .head_size = attention->head_size,
        .kv_type = has_own_pages ? KV_F16 : kv_type_of(pass->cpu, attention),
        .has_own_pages = has_own_pages,
        .group = attention->query_heads / attention->kv_heads,
        .bands = (Band *)pass->cpu->shared,
    };
    pool_run(pool, pass->step->row_count, store_rows, &plan);
    if (attention->only_stores) return;
    for (int i = 0; i < pass->step->span_count; i++)
        plan_span(&plan, &pass->step->spans[i], pass->cpu->span_first_rows[i]);
    pool_run_singly(pool, plan.item_count, attend_items, &plan);
    if (plan.partials_bytes) pool_run_singly(pool, plan.band_count * attention->kv_heads, merge_items, &plan);
}

void cpu_attend(CpuPass *pass, const Attention *attention) {
    attend(pass, attention, false);
    if (pass->step->key_weights && !attention->window && !attention->only_stores) cpu_weigh_keys(pass, attention);
}

void cpu_attend_spans(CpuPass *pass, const Attention *attention) {
    attend(pass, attention, true);
}
