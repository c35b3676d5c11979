#include "backend/gpu/step_tables.h"

#include "backend/gpu/slabs.h"

#include <string.h>

enum {
    USUAL_EDITS = 16384, // of a sample
    TABLE_ALIGNMENT = 16,
};

ProgramFacts step_program_facts(const Workload *workload, const Program *program) {
    ProgramFacts facts = {0};
    for (int i = 0; i < program->count; i++) {
        const Op *op = &program->ops[i];
        if (op->kind == OP_EMBED) {
            int tokens = matrix_shape(op->matrix).outputs;
            facts.token_count = facts.token_count ? MIN(facts.token_count, tokens) : tokens;
        } else if (op->kind == OP_SAMPLE) {
            facts.vocabulary = matrix_shape(op->head.matrix).outputs;
            facts.features = op->head.features;
        } else if (op->kind == OP_CALL_HOST) {
            facts.cut_count++;
            const Rows *rows = op->host.reads || op->host.writes ? op->host.rows : NULL;
            size_t values = rows ? (size_t)workload_row_capacity(workload, rows) * (size_t)rows_width(rows) : 0;
            facts.host_bytes = MAX(facts.host_bytes, values * sizeof(float));
        } else if (op->kind == OP_FOLD) {
            facts.cut_count++;
        } else if (op->kind == OP_PLACE_IMAGES) {
            facts.image_width = rows_width(op->output);
        } else if (op->kind == OP_ATTEND) {
            facts.sees_whole_images |= op->attention.sees_whole_images;
        }
    }
    return facts;
}

static bool check_span(const Workload *workload, const ProgramFacts *facts, const Span *span, Error *error) {
    if (span->row_count < 1 || span->first_position < 0 ||
        span->first_position > workload->max_positions - span->row_count)
        return FAIL(error, STATUS_INVALID, "%d rows at position %d do not fit in a context of %d", span->row_count,
                    span->first_position, workload->max_positions);
    for (int row = 0; facts->token_count && row < span->row_count; row++)
        if (span->tokens[row] < 0 || span->tokens[row] >= facts->token_count)
            return FAIL(error, STATUS_INVALID, "token %d is not among the model's %d", span->tokens[row],
                        facts->token_count);
    if (span->sample_count < 0 || span->sample_count > span->row_count)
        return FAIL(error, STATUS_INVALID, "a span of %d rows cannot have %d samples", span->row_count,
                    span->sample_count);
    if (span->snapshot_count < 0 || span->snapshot_count > INLINE_SNAPSHOTS_MAX)
        return FAIL(error, STATUS_INVALID, "a span may have up to %d inline snapshots, not %d", INLINE_SNAPSHOTS_MAX,
                    span->snapshot_count);
    return true;
}

// The kernels count on each row seeing at least as far as the one before it, and no further than the span.
static bool check_whole_images(const Span *span, Error *error) {
    for (int row = span->row_count - 1, most = 0; span->image_rows && row >= 0; row--) {
        int after = span->image_rows[row].rows_after;
        if (after < 0 || after > most)
            return FAIL(error, STATUS_INVALID, "row %d of a span of %d cannot see %d rows ahead", row, span->row_count,
                        after);
        most = after + 1;
    }
    return true;
}

// The streams' drafts change in number from round to round. With looser bounds, many such steps have one shape.
static void loosen_bounds(StepShape *shape) {
    if (shape->span_count == 1 || shape->longest_span > TENTATIVE_ROWS_MAX + 1) return;
    int longest = 1;
    while (longest < shape->longest_span) longest *= 2;
    shape->longest_span = MIN(longest, shape->row_count - shape->span_count + 1);
    shape->shortest_span = 1;
}

bool step_check(const Workload *workload, const ProgramFacts *facts, const Step *step, StepShape *shape, Error *error) {
    *shape = (StepShape){.span_count = step->span_count, .shortest_span = INT32_MAX, .program = (int)step->program};
    for (const Span *span = step->spans; span < step->spans + step->span_count; span++) {
        if (!check_span(workload, facts, span, error)) return false;
        if (facts->sees_whole_images && !step->is_head_only && !check_whole_images(span, error)) return false;
        shape->uses_journal |= span->tentative_count || span->unfolded_count;
        shape->row_count += span->row_count;
        shape->sample_count += span->sample_count;
        shape->longest_span = MAX(shape->longest_span, span->row_count);
        shape->shortest_span = MIN(shape->shortest_span, span->row_count);
    }
    loosen_bounds(shape);
    if (step->key_weights && (shape->row_count != 1 || !workload->weighed_heads))
        return FAIL(error, STATUS_INVALID, "key weights need one row, and a workload that weighs keys");
    if (step->key_weights) shape->weighed_keys = step->spans->first_position + 1;
    int max_rows = workload_step_rows(workload, step->program);
    if (shape->row_count >= 1 && shape->row_count <= max_rows && shape->span_count <= workload->max_spans &&
        shape->sample_count <= workload->max_samples && shape->sample_count == step->sample_count)
        return true;
    return FAIL(error, STATUS_INVALID,
                "a step of %d rows, %d spans and %d samples is outside the limits of %d, %d and %d", shape->row_count,
                shape->span_count, shape->sample_count, max_rows, workload->max_spans, workload->max_samples);
}

static size_t mask_bytes(const ProgramFacts *facts) {
    return (size_t)CEIL_DIV(facts->vocabulary, 32) * sizeof(uint32_t);
}

size_t step_tables_usual_bytes(const Workload *workload, const ProgramFacts *facts) {
    size_t pages = (size_t)CEIL_DIV(workload->max_positions, PAGE_TOKENS);
    pages += (size_t)(workload->window.size + workload->max_rows) / PAGE_TOKENS + 2;
    size_t span_bytes = sizeof(DeviceSpan) + pages * sizeof(void *) + INLINE_SNAPSHOTS_MAX * sizeof(InlineSnapshot) +
                        2 * TABLE_ALIGNMENT;
    size_t sample_bytes = sizeof(Sample) + mask_bytes(facts) + USUAL_EDITS * sizeof(LogitEdit);
    return (size_t)workload->max_rows * sizeof(DeviceRow) + (size_t)workload->max_spans * span_bytes +
           (size_t)workload->max_samples * sample_bytes;
}

typedef struct {
    void *host; // NULL while the tables are only measured
    void *device;
} Table;

static Table reserve_table(TableWriter *writer, size_t size) {
    Table table = {writer->host ? writer->host + writer->size : NULL,
                   (void *)(uintptr_t)(writer->address + writer->size)};
    writer->size += ROUND_UP(size, TABLE_ALIGNMENT);
    return table;
}

static void *write_table(TableWriter *writer, const void *bytes, size_t size) {
    Table table = reserve_table(writer, size);
    if (table.host && size) memcpy(table.host, bytes, size);
    return table.device;
}

static void *const *write_pages(TableWriter *writer, Slab *const *pages, int first, int end) {
    Table table = reserve_table(writer, (size_t)(end - first) * sizeof(void *));
    for (int i = first; table.host && i < end; i++) ((void **)table.host)[i - first] = slab_address(pages[i]);
    return (void *const *)table.device;
}

static const InlineSnapshot *write_snapshots(TableWriter *writer, const Span *span) {
    Table table = reserve_table(writer, (size_t)span->snapshot_count * sizeof(InlineSnapshot));
    for (int i = 0; table.host && i < span->snapshot_count; i++)
        ((InlineSnapshot *)table.host)[i] =
            (InlineSnapshot){span->snapshots[i].row_count, slab_address(span->snapshots[i].state)};
    return table.device;
}

// `window` is 0 if the step has no use for window pages.
static DeviceSpan write_span(TableWriter *writer, const Span *span, int first_row, int window) {
    int end_page = CEIL_DIV(span->first_position + span->row_count, PAGE_TOKENS);
    DeviceSpan written = {.pages = write_pages(writer, span->pages, 0, span->pages ? end_page : 0),
                          .state = slab_address(span->state),
                          .first_row = first_row,
                          .row_count = span->row_count,
                          .first_position = span->first_position,
                          .sample_count = span->sample_count,
                          .tentative_count = span->tentative_count,
                          .unfolded_count = span->unfolded_count,
                          .journal = slab_address(span->journal),
                          .snapshot_count = span->snapshot_count};
    written.snapshots = write_snapshots(writer, span);
    if (window && span->window_pages) {
        written.first_window_page = MAX(span->first_position - window + 1, 0) / PAGE_TOKENS;
        written.window_pages = write_pages(writer, span->window_pages, written.first_window_page, end_page);
    }
    return written;
}

static void write_rows(DeviceRow *rows, const Step *step) {
    int sample = 0;
    for (int i = 0; i < step->span_count; i++) {
        const Span *span = &step->spans[i];
        for (int row = 0; row < span->row_count; row++) {
            int position = span->first_position + row;
            bool samples = row >= span->row_count - span->sample_count;
            ImageRow image = span->image_rows ? span->image_rows[row] : (ImageRow){0};
            *rows++ = (DeviceRow){.token = span->tokens ? span->tokens[row] : 0,
                                  .position = position,
                                  .span = i,
                                  .sample = samples ? sample++ : -1,
                                  .rotation_offset = span->rotations ? span->rotations[row] - position : 0,
                                  .down = image.down,
                                  .across = image.across,
                                  .rows_after = image.rows_after};
        }
    }
}

// The tables that kernels are pointed at come first, so that their addresses depend on the shape alone.
DeviceStep step_tables_write(TableWriter *writer, const Workload *workload, const ProgramFacts *facts, const Step *step,
                             StepShape shape) {
    Table rows = reserve_table(writer, (size_t)shape.row_count * sizeof(DeviceRow));
    Table spans = reserve_table(writer, (size_t)shape.span_count * sizeof(DeviceSpan));
    Table samples = reserve_table(writer, (size_t)shape.sample_count * sizeof(Sample));
    if (rows.host) write_rows(rows.host, step);
    bool has_own_kv = program_drafts(step->program) && workload->drafter.attention_layers;
    int position_limit = 0, window = has_own_kv ? 0 : workload->window.size;
    for (int i = 0, first_row = 0; i < step->span_count; first_row += step->spans[i++].row_count) {
        DeviceSpan span = write_span(writer, &step->spans[i], first_row, window);
        position_limit = MAX(position_limit, span.first_position + span.row_count);
        if (spans.host) ((DeviceSpan *)spans.host)[i] = span;
    }
    for (int i = 0; i < step->sample_count; i++) {
        Sample sample = step->samples[i];
        sample.edits = write_table(writer, sample.edits, (size_t)sample.edit_count * sizeof *sample.edits);
        if (sample.allowed) sample.allowed = write_table(writer, sample.allowed, mask_bytes(facts));
        if (samples.host) ((Sample *)samples.host)[i] = sample;
    }
    return (DeviceStep){.shape = shape,
                        .rows = rows.device,
                        .spans = spans.device,
                        .samples = samples.device,
                        .position_limit = position_limit};
}
