#include "backend/portable/delta/delta_rule.h"

#include "backend/operations.h"
#include "backend/portable/kernels/delta/arguments.h"

_Static_assert(DELTA_HEAD == DELTA_HEAD_SIZE && DELTA_HISTORY + 1 == DELTA_CONV_WIDTH && DELTA_RING == RING_POSITIONS,
               "the kernels agree with the operation");
_Static_assert(DELTA_SHORT_ROWS + TENTATIVE_ROWS_MAX <= DELTA_RING, "a short span never overwrites an unfolded row");
_Static_assert(DELTA_SHORT_ROWS + 1 >= TENTATIVE_ROWS_MAX + DELTA_HISTORY, "a long span's history lies within it");
_Static_assert(DELTA_SHORT_ROWS <= INLINE_SNAPSHOT_ROWS_MIN, "a short span has no snapshots");

enum { THREADS = 256, GROUP_ROWS = THREADS / (DELTA_HEAD / 4), LONG_THREADS = 128, LONG_VALUES = 32 };

bool portable_delta_check(const DeltaLayer *layer, Error *error) {
    if (!layer->key_heads || !layer->value_heads || layer->value_heads % layer->key_heads)
        return FAIL(error, STATUS_UNSUPPORTED, "the delta rule's %u value heads are no multiple of its %u key heads",
                    layer->value_heads, layer->key_heads);
    return true;
}

size_t delta_layer_state_bytes(uint32_t value_heads) {
    return (size_t)value_heads * DELTA_HEAD_STATE_BYTES;
}

size_t delta_layer_journal_bytes(uint32_t key_heads, uint32_t value_heads) {
    return (size_t)DELTA_RING * DELTA_JOURNAL_ROW_BYTES(key_heads, value_heads);
}

size_t portable_delta_scratch_bytes(uint32_t key_heads, uint32_t value_heads, uint32_t max_rows) {
    return max_rows * ((size_t)DELTA_QKV_BYTES(key_heads, value_heads) + 2 * sizeof(float) * value_heads);
}

static void launch_kernel(GpuCommands *commands, const DeltaLayer *layer, const char *name, uint32_t threads,
                          const Dispatch *dispatch) {
    Kernel kernel = {name,
                     threads,
                     {layer->key_heads, layer->value_heads, layer->tiled_heads, LONG_VALUES, layer->gates_by_sigmoid}};
    launch(commands, &kernel, dispatch);
}

void launch_delta_rule(GpuCommands *commands, const SpanTables *step, const DeltaLayer *layer, Address scratch) {
    uint32_t heads = layer->value_heads, spans = step->span_count;
    DeltaArguments arguments = {
        .spans = step->spans,
        .convolution = layer->convolution,
        .decay_rate = layer->decay_rate,
        .decay_bias = layer->decay_bias,
        .norm_weight = layer->norm_weight,
        .qkv = layer->qkv,
        .z = layer->z,
        .a = layer->a,
        .b = layer->b,
        .results = layer->output,
        .mixed = scratch,
        .gates = scratch + (size_t)step->row_count * DELTA_QKV_BYTES(layer->key_heads, heads),
        .state_offset = layer->layer * (uint32_t)delta_layer_state_bytes(heads),
        .journal_offset = layer->layer * (uint32_t)delta_layer_journal_bytes(layer->key_heads, heads),
        .epsilon = layer->epsilon,
    };
    double row_work = 4.0 * heads * DELTA_HEAD * DELTA_HEAD;
    double state_work = 32.0 * spans * (double)delta_layer_state_bytes(heads);
    if (step->shortest_span <= DELTA_SHORT_ROWS || step->uses_journal) {
        uint32_t rows = MIN(step->longest_span, DELTA_SHORT_ROWS) + (step->uses_journal ? TENTATIVE_ROWS_MAX : 0);
        launch_kernel(commands, layer, "delta_short", THREADS,
                      &(Dispatch){{heads, spans}, &arguments, sizeof arguments, state_work + row_work * rows * spans});
    }
    if (step->longest_span <= DELTA_SHORT_ROWS) return;

    uint32_t row_groups = CEIL_DIV(step->longest_span, GROUP_ROWS);
    double traffic = 32.0 * step->row_count * DELTA_QKV_BYTES(layer->key_heads, heads);
    if (step->uses_journal) launch_barrier(commands);
    launch_kernel(
        commands, layer, "delta_mix", THREADS,
        &(Dispatch){{2 * layer->key_heads + heads, row_groups, spans}, &arguments, sizeof arguments, traffic});
    launch_barrier(commands);
    launch_kernel(commands, layer, "delta_long", LONG_THREADS,
                  &(Dispatch){{DELTA_HEAD / LONG_VALUES, heads, spans},
                              &arguments,
                              sizeof arguments,
                              state_work + traffic + row_work * step->row_count});
    launch_barrier(commands);
    launch_kernel(commands, layer, "delta_finish", THREADS,
                  &(Dispatch){{heads, row_groups, spans}, &arguments, sizeof arguments, traffic});
}
