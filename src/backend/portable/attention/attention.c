#include "backend/portable/attention/plan.h"
#include "backend/portable/kernels/attention/arguments.h"
#include "backend/portable/kernels/sparse/arguments.h"
#include "backend/step.h"

#include <math.h>

_Static_assert(PAGE_KEYS == PAGE_TOKENS && WEIGHED_KEYS_REACH == KEY_WEIGHT_REACH, "the kernels agree with the step");

enum {
    TILE_QUERIES_MAX = 64,
    ONE_PASS_ROWS = 16,      // the scratch has room for all segments of this many rows
    SPLIT_GROUPS_MAX = 1280, // beyond this, workgroups take several segments each, so that few start only to end
};

typedef struct {
    uint32_t query_lines, running_lines;
    uint32_t split_rows;                  // room for the segments of a split pass, times its rows
    size_t sums, weightings, spans, size; // the spans are those of sparse attention
} ScratchLayout;

static uint32_t window_of(const AttentionLayer *layer) {
    return layer->window ? MIN(layer->window, NO_WINDOW) : NO_WINDOW;
}

static uint32_t code_bits(const AttentionLayer *layer) {
    return (uint32_t)kv_code_bits(layer->kv_type);
}

// Of the positions that the kernels count, which in sparse attention are only those that a row sees.
static uint32_t seen_limit(const AttentionLayer *layer, uint32_t position_limit) {
    return layer->most_blocks ? MIN(position_limit, (layer->most_blocks + 1) * BLOCK_KEYS - 1) : position_limit;
}

// The most that a span of so many rows can see.
static uint32_t segment_count(const AttentionLayer *layer, uint32_t rows, uint32_t position_limit) {
    uint32_t window = window_of(layer), last = seen_limit(layer, position_limit) - 1;
    uint32_t all = SEGMENT_OF(window, last) + 1, shortest = SEGMENT_START(window, 1U);
    return MIN(all, CEIL_DIV(window + rows, shortest) + 1);
}

// A tile may read queries past the last row's.
static ScratchLayout scratch_layout(const AttentionLayer *layer, uint32_t max_rows, uint32_t max_positions) {
    ScratchLayout layout = {
        .query_lines = max_rows * (layer->query_heads / layer->kv_heads) + TILE_QUERIES_MAX,
        .running_lines = max_rows * layer->query_heads,
        .split_rows = MAX(MIN(max_rows, ONE_PASS_ROWS) * segment_count(layer, ONE_PASS_ROWS, max_positions), max_rows),
    };
    size_t lines = layout.running_lines + (size_t)layout.split_rows * layer->query_heads;
    layout.sums = (size_t)layer->kv_heads * layout.query_lines * layer->head_size * sizeof(uint16_t);
    layout.weightings = layout.sums + lines * layer->head_size * sizeof(float);
    layout.spans = layout.weightings + lines * 2 * sizeof(float);
    layout.size = layout.spans + (layer->most_blocks ? max_rows * sizeof(DeviceSpan) : 0);
    return layout;
}

bool portable_attention_check(const AttentionLayer *layer, Error *error) {
    uint32_t size = layer->head_size;
    if (size != 64 && size != 128 && size != 256 && size != 512)
        return FAIL(error, STATUS_UNSUPPORTED, "attention on the GPU needs heads of size 64, 128, 256 or 512, not %u",
                    size);
    if (layer->pair_count > size / 2)
        return FAIL(error, STATUS_INVALID, "%u rotated pairs do not fit a head of size %u", layer->pair_count, size);
    if (!layer->kv_heads || layer->query_heads % layer->kv_heads)
        return FAIL(error, STATUS_UNSUPPORTED, "attention's %u query heads are no multiple of its %u KV heads",
                    layer->query_heads, layer->kv_heads);
    return true;
}

size_t attention_layer_bytes(KvType kv_type, uint32_t kv_heads, uint32_t head_size) {
    return (size_t)kv_heads * 2 * KV_BLOCK_BYTES(head_size, (uint32_t)kv_code_bits(kv_type));
}

size_t portable_attention_scratch_bytes(const AttentionLayer *layer, uint32_t max_rows, uint32_t max_positions) {
    return layer->query_heads ? scratch_layout(layer, max_rows, max_positions).size : 0;
}

uint32_t attention_axis_flags(RopeAxes axes) {
    return axes == ROPE_INTERLEAVED ? ATTENTION_INTERLEAVED_AXES : axes == ROPE_HALVES ? ATTENTION_HALVED_AXES : 0;
}

static uint32_t flags_of(const AttentionLayer *layer) {
    return (layer->in_window_pages ? ATTENTION_IN_WINDOW_PAGES : 0) | (layer->sees_ahead ? ATTENTION_SEES_AHEAD : 0) |
           (layer->gated ? ATTENTION_GATED : 0) | (layer->adjacent_pairs ? ATTENTION_ADJACENT_PAIRS : 0) |
           attention_axis_flags(layer->axes) | (layer->sees_whole_images ? ATTENTION_SEES_WHOLE_IMAGES : 0);
}

static AttentionArguments arguments_for(const SpanTables *step, const AttentionLayer *layer,
                                        const AttentionScratch *scratch, const ScratchLayout *layout) {
    return (AttentionArguments){
        .rows = step->rows,
        .spans = step->spans,
        .prepared = scratch->address,
        .sums = scratch->address + layout->sums,
        .weightings = scratch->address + layout->weightings,
        .gates = layer->queries.rows,
        .results = layer->output,
        .score_scale = layer->scale * (float)M_LOG2E,
        .flags = flags_of(layer),
        .layer_offset = layer->layer_offset,
        .window = window_of(layer),
        .kv_heads = layer->kv_heads,
        .group_size = layer->query_heads / layer->kv_heads,
        .query_lines = layout->query_lines,
        .first_split_line = layout->running_lines,
    };
}

// For the kernels in which a team of threads takes one head of one row.
static void launch_teams(GpuCommands *commands, Kernel kernel, const AttentionLayer *layer, uint32_t heads,
                         Dispatch dispatch) {
    kernel.threads = MAX(layer->head_size / 4, 64);
    kernel.constants[0] = layer->head_size;
    kernel.constants[1] = code_bits(layer);
    dispatch.groups[0] = CEIL_DIV(heads * layer->head_size / 4, kernel.threads);
    launch(commands, &kernel, &dispatch);
}

AttentionPrepareArguments attention_prepare_arguments(const SpanTables *step, const AttentionLayer *layer,
                                                      Address prepared, uint32_t query_lines) {
    return (AttentionPrepareArguments){
        .rows = step->rows,
        .spans = step->spans,
        .queries = layer->queries.rows,
        .keys = layer->keys.rows,
        .values = layer->values.rows,
        .query_norm = layer->queries.norm_weight,
        .key_norm = layer->keys.norm_weight,
        .value_norm = layer->values.norm_weight,
        .frequencies = layer->frequencies,
        .prepared = prepared,
        .query_epsilon = layer->queries.epsilon,
        .key_epsilon = layer->keys.epsilon,
        .value_epsilon = layer->values.epsilon,
        .magnitude = layer->magnitude,
        .pair_count = layer->pair_count,
        .flags = flags_of(layer),
        .layer_offset = layer->layer_offset,
        .kv_heads = layer->kv_heads,
        .group_size = layer->query_heads / layer->kv_heads,
        .query_lines = query_lines,
        .head_count = layer->query_heads + (layer->keys.rows ? 2 * layer->kv_heads : 0),
    };
}

static void launch_prepare(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                           const AttentionArguments *common) {
    AttentionPrepareArguments arguments =
        attention_prepare_arguments(step, layer, common->prepared, common->query_lines);
    double work = 128.0 * step->row_count * arguments.head_count * layer->head_size;
    launch_teams(commands, (Kernel){.name = "attention_prepare"}, layer, arguments.head_count,
                 (Dispatch){{0, step->row_count}, &arguments, sizeof arguments, work});
}

static void launch_finish(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                          const AttentionTile *tile, const AttentionArguments *arguments) {
    const DeviceTraits *traits = &portable_device_of(commands)->traits;
    bool has_runs = layer->head_size >= 4 * traits->tile_n * (tile->threads / traits->subgroup_size);
    uint32_t segments = arguments->end_segment - arguments->first_segment;
    double lines = ((double)arguments->slot_count * segments + 2.0 * step->row_count) * layer->query_heads;
    bool is_few = step->row_count <= ONE_PASS_ROWS && !commands->device->is_software;
    launch_teams(
        commands,
        (Kernel){.name = "attention_finish", .constants = {0, 0, is_few ? 16 : 2, has_runs ? traits->tile_n : 0}},
        layer, layer->query_heads,
        (Dispatch){{0, step->row_count}, arguments, sizeof *arguments, 64 * lines * layer->head_size});
}

// Runs the spans that `arguments` selects, in as many passes as the scratch and the limit on a dispatch's work need.
static void launch_passes(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                          const AttentionPlan *plan, const ScratchLayout *layout, AttentionArguments arguments) {
    bool has_tiles = portable_device_of(commands)->traits.tile_m;
    AttentionTile tile = plan->tile;
    Kernel kernel = {has_tiles ? "attention_tiles" : "attention_fma",
                     tile.threads,
                     {layer->head_size, code_bits(layer), tile.queries, tile.looks_ahead, tile.holds_queries,
                      layer->most_blocks != 0}};
    uint32_t rows = arguments.most_rows, tiles = CEIL_DIV(rows * arguments.group_size, tile.queries);
    uint32_t all_tiles = step->row_count * arguments.group_size / tile.queries + step->span_count;
    uint32_t segments = segment_count(layer, rows, step->position_limit);
    // Of one tile and one segment, for all KV heads. The keys and values count as if no cache held them.
    uint32_t longest = layer->most_blocks ? SEGMENT_START(NO_WINDOW, segments) - SEGMENT_START(NO_WINDOW, segments - 1)
                                          : SEGMENT_KEYS_MAX(arguments.window);
    double tile_work =
        2.0 * layer->kv_heads * longest * layer->head_size * (tile.queries / (has_tiles ? 4.0 : 1.0) + 32.0 / tiles);
    double room = MAX(floor(DISPATCH_WORK_MAX / tile_work), 1);
    uint32_t slice = (uint32_t)MIN(all_tiles <= room ? tiles : MAX(room / step->span_count, 1), KERNEL_GROUPS_MAX);
    uint32_t slice_tiles = MIN(MIN(slice, tiles) * step->span_count, all_tiles);
    uint32_t most = (uint32_t)MIN(MAX(room / slice_tiles, 1), plan->segments_max);
    if (!plan->is_chained) {
        arguments.slot_count = MIN(step->row_count, step->span_count * rows);
        arguments.span_slots = arguments.slot_count < step->row_count ? rows : 0;
        most = MIN(most, layout->split_rows / arguments.slot_count);
    }

    for (uint32_t first = 0; first < segments; first = arguments.end_segment) {
        uint32_t count = MIN(most, segments - first);
        arguments.first_segment = first;
        arguments.end_segment = first + count;
        uint32_t side_by_side = MAX(SPLIT_GROUPS_MAX / (slice_tiles * layer->kv_heads), 8);
        arguments.segment_stride = plan->is_chained ? 1 : MIN(count, side_by_side);
        uint32_t seen =
            MIN(count, segment_count(layer, layer->sees_whole_images ? rows : tile.queries, step->position_limit));
        launch_barrier(commands);
        for (arguments.first_tile = 0; arguments.first_tile < tiles; arguments.first_tile += slice)
            launch(commands, &kernel,
                   &(Dispatch){{MIN(slice, tiles - arguments.first_tile), layer->kv_heads * arguments.segment_stride,
                                step->span_count},
                               &arguments,
                               sizeof arguments,
                               tile_work * slice_tiles * seen});
        if (plan->is_chained && arguments.end_segment < segments) continue;
        launch_barrier(commands);
        launch_finish(commands, step, layer, &tile, &arguments);
    }
}

// Rows see different keys, so each gets a span of its own.
static void launch_sparse_passes(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                                 const ScratchLayout *layout, AttentionArguments arguments) {
    enum { THREADS = 64 };
    SpanTables own = *step;
    own.spans = arguments.spans = arguments.prepared + layout->spans;
    own.span_count = own.row_count;
    own.longest_span = own.shortest_span = arguments.most_rows = 1;
    arguments.flags |= ATTENTION_SPAN_A_ROW;
    SparseSpanArguments spans = {step->rows, step->spans,        layer->blocks,
                                 own.spans,  layer->most_blocks, step->row_count};
    launch(commands, &(Kernel){.name = "sparse_spans", .threads = THREADS},
           &(Dispatch){{CEIL_DIV(step->row_count, THREADS)}, &spans, sizeof spans, 4096.0 * step->row_count});
    AttentionPlan plan = attention_plan(&portable_device_of(commands)->traits, &own, layer, true);
    launch_passes(commands, &own, layer, &plan, layout, arguments);
}

void launch_planned_attention(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                              const AttentionScratch *scratch, const AttentionPlan plans[2]) {
    ScratchLayout layout = scratch_layout(layer, scratch->max_rows, scratch->max_positions);
    AttentionArguments arguments = arguments_for(step, layer, scratch, &layout);
    if (layer->query_heads && step->row_count > scratch->max_rows && commands->error.status == STATUS_OK)
        error_set(&commands->error, STATUS_INVALID, "attention has scratch for %u rows, not %u", scratch->max_rows,
                  step->row_count);
    if (commands->error.status != STATUS_OK) return;
    launch_prepare(commands, step, layer, &arguments);
    if (!layer->query_heads) return;
    if (layer->most_blocks) {
        launch_sparse_passes(commands, step, layer, &layout, arguments);
        return;
    }
    if (step->shortest_span <= SHORT_SPAN_ROWS) {
        arguments.most_rows = MIN(step->longest_span, SHORT_SPAN_ROWS);
        launch_passes(commands, step, layer, &plans[0], &layout, arguments);
    }
    if (step->longest_span > SHORT_SPAN_ROWS) {
        arguments.least_rows = SHORT_SPAN_ROWS + 1;
        arguments.most_rows = step->longest_span;
        launch_passes(commands, step, layer, &plans[1], &layout, arguments);
    }
}

void launch_attention(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                      const AttentionScratch *scratch) {
    const DeviceTraits *traits = &portable_device_of(commands)->traits;
    AttentionPlan plans[] = {attention_plan(traits, step, layer, false), attention_plan(traits, step, layer, true)};
    launch_planned_attention(commands, step, layer, scratch, plans);
}

void launch_key_weights(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer,
                        const AttentionScratch *scratch, bool is_first, Address weights) {
    enum { THREADS = 128, GROUP_KEYS = THREADS - 2 * KEY_WEIGHT_REACH, GROUPS_MAX = 1024 };
    ScratchLayout layout = scratch_layout(layer, scratch->max_rows, scratch->max_positions);
    AttentionArguments arguments = arguments_for(step, layer, scratch, &layout);
    arguments.results = weights;
    arguments.keeps_weights = !is_first;
    for (; arguments.first_tile < step->position_limit; arguments.first_tile += GROUPS_MAX * GROUP_KEYS) {
        uint32_t groups = MIN(CEIL_DIV(step->position_limit - arguments.first_tile, GROUP_KEYS), GROUPS_MAX);
        double work = 16.0 * groups * THREADS * layer->query_heads * layer->head_size;
        launch(commands, &(Kernel){"attention_key_weights", THREADS, {layer->head_size, code_bits(layer)}},
               &(Dispatch){{groups}, &arguments, sizeof arguments, work});
    }
}
