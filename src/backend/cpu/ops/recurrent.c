// The convolution runs in parallel over runs of channels, and then the recurrence over heads.
#include "backend/cpu/ops/recurrent.h"

#include "backend/program/mamba_shape.h"

#include <math.h>

enum {
    RUN = DELTA_HEAD_SIZE,
    RUN_BYTES = RUN * sizeof(float),
    HISTORY_FLOATS = (DELTA_CONV_WIDTH - 1) * RUN,
    GATES_MAX = 2,
};

typedef struct {
    const Recurrent *layer;
    const Cpu *cpu;
    ptrdiff_t state_floats, record_floats;
    Rows unfolded; // the channels of the rows that are not yet folded in, TENTATIVE_ROWS_MAX for each span
} Work;

static size_t record_floats(const Workload *workload) {
    if (workload->mamba.heads) return mamba_record_floats(workload->mamba);
    size_t key_heads = (size_t)workload->delta_key_heads, value_heads = (size_t)workload->delta_value_heads;
    return (2 * key_heads + value_heads) * DELTA_HEAD_SIZE + ROUND_UP(2 * value_heads, STRIP);
}

size_t cpu_state_bytes(const Workload *workload) {
    return workload->state_bytes[STATE_RECURRENT];
}

size_t cpu_journal_bytes(const Workload *workload) {
    return sizeof(float) * workload->delta_layers * RING_POSITIONS * record_floats(workload);
}

Needs cpu_recurrent_needs(const Cpu *cpu, int channel_count, size_t matrix_floats) {
    return (Needs){
        .shared = sizeof(float) * cpu->workload.max_spans * TENTATIVE_ROWS_MAX * row_stride(channel_count),
        .private = sizeof(float) * matrix_floats,
    };
}

static float *state_part(const Work *work, const Slab *state, ptrdiff_t first) {
    return (float *)state->bytes + work->layer->layer * work->state_floats + first;
}

// Part of the span's state for this layer, zeroed if the sequence starts here.
static float *take_state(const Work *work, const Span *span, ptrdiff_t first, size_t count) {
    float *state = state_part(work, span->state, first);
    if (span->first_position == 0) memset(state, 0, count * sizeof *state);
    return state;
}

// `index` counts from the span's first row, and is negative for one that is not yet folded in.
static float *journal_record(const Work *work, const Span *span, int index) {
    ptrdiff_t slot = work->layer->layer * RING_POSITIONS + (span->first_position + index) % RING_POSITIONS;
    return (float *)span->journal->bytes + slot * work->record_floats;
}

static void convolve_rows(const Work *work, int run, float *history, const Rows *rows, int first_row, int row_count) {
    const Recurrent *layer = work->layer;
    Convolution convolution = {
        .rows = row_at(rows, first_row) + run * RUN,
        .row_stride = rows->stride,
        .row_count = row_count,
        .taps = layer->taps->taps + run * RUN,
        .tap_stride = layer->channels.width,
        .bias = layer->bias ? layer->bias->values + run * RUN : NULL,
        .history = history,
    };
    if (run < 2 * layer->key_heads) convolution.length = run < layer->key_heads ? 1 / sqrtf(DELTA_HEAD_SIZE) : 1;
    work->cpu->kernels->convolve(&convolution);
}

static void convolve_run(const Work *work, int span_index, int run, float *scratch) {
    const Rows *channels = &work->layer->channels;
    const Span *span = &work->layer->pass->step->spans[span_index];
    int first_row = work->cpu->span_first_rows[span_index], sure = span->row_count - span->tentative_count;
    ptrdiff_t offset = work->layer->heads * work->layer->matrix_floats + run * HISTORY_FLOATS;
    float *history = take_state(work, span, offset, HISTORY_FLOATS);
    if (span->unfolded_count) {
        int first = span_index * TENTATIVE_ROWS_MAX;
        for (int i = 0; i < span->unfolded_count; i++)
            memcpy(row_at(&work->unfolded, first + i) + run * RUN,
                   journal_record(work, span, i - span->unfolded_count) + run * RUN, RUN_BYTES);
        convolve_rows(work, run, history, &work->unfolded, first, span->unfolded_count);
    }
    int done = 0;
    for (int i = 0; i < span->snapshot_count; done = span->snapshots[i++].row_count) {
        convolve_rows(work, run, history, channels, first_row + done, span->snapshots[i].row_count - done);
        memcpy(state_part(work, span->snapshots[i].state, offset), history, HISTORY_FLOATS * sizeof *history);
    }
    convolve_rows(work, run, history, channels, first_row + done, sure - done);
    if (span->tentative_count) {
        for (int i = sure; i < span->row_count; i++)
            memcpy(journal_record(work, span, i) + run * RUN, row_at(channels, first_row + i) + run * RUN, RUN_BYTES);
        memcpy(scratch, history, HISTORY_FLOATS * sizeof *history);
        convolve_rows(work, run, scratch, channels, first_row + sure, span->tentative_count);
    }
}

static void convolve_runs(void *context, int thread, int begin, int end) {
    const Work *work = context;
    int span_count = work->layer->pass->step->span_count;
    for (int item = begin; item < end; item++)
        convolve_run(work, item % span_count, item / span_count, private_scratch(work->cpu, thread));
}

static float *journal_gate(const Work *work, const Span *span, int index, int gate, int head) {
    return journal_record(work, span, index) + work->layer->channels.width + gate * work->layer->heads + head;
}

static void advance_rows(const Recurrent *layer, int head, float *matrix, int first_row, int row_count) {
    float gates[DELTA_ROWS_MAX * GATES_MAX], *next = gates;
    for (int row = first_row; row < first_row + row_count; row++)
        for (int gate = 0; gate < layer->gate_count; gate++) *next++ = row_at(&layer->gates[gate], row)[head];
    layer->advance(layer, head, matrix, &layer->channels, first_row, row_count, gates, NULL);
}

static void recur_head(const Work *work, int span_index, int head, float *scratch) {
    const Recurrent *layer = work->layer;
    const Span *span = &layer->pass->step->spans[span_index];
    int first_row = work->cpu->span_first_rows[span_index], sure = span->row_count - span->tentative_count;
    size_t floats = (size_t)layer->matrix_floats;
    float *matrix = take_state(work, span, head * layer->matrix_floats, floats);
    if (span->unfolded_count) {
        float gates[TENTATIVE_ROWS_MAX * GATES_MAX], *next = gates;
        for (int i = -span->unfolded_count; i < 0; i++)
            for (int gate = 0; gate < layer->gate_count; gate++) *next++ = *journal_gate(work, span, i, gate, head);
        layer->advance(layer, head, matrix, &work->unfolded, span_index * TENTATIVE_ROWS_MAX, span->unfolded_count,
                       gates, scratch);
    }
    for (int i = 0, done = 0; i <= span->snapshot_count; i++) {
        int end = i < span->snapshot_count ? span->snapshots[i].row_count : sure;
        for (; done < end; done = MIN(done + DELTA_ROWS_MAX, end))
            advance_rows(layer, head, matrix, first_row + done, MIN(DELTA_ROWS_MAX, end - done));
        if (i < span->snapshot_count)
            memcpy(state_part(work, span->snapshots[i].state, head * layer->matrix_floats), matrix,
                   floats * sizeof *matrix);
    }
    if (span->tentative_count) {
        for (int i = sure; i < span->row_count; i++)
            for (int gate = 0; gate < layer->gate_count; gate++)
                *journal_gate(work, span, i, gate, head) = row_at(&layer->gates[gate], first_row + i)[head];
        memcpy(scratch, matrix, floats * sizeof *matrix);
        advance_rows(layer, head, scratch, first_row + sure, span->tentative_count);
    }
}

static void recur_heads(void *context, int thread, int begin, int end) {
    const Work *work = context;
    int heads = work->layer->heads;
    for (int item = begin; item < end; item++)
        recur_head(work, item / heads, item % heads, private_scratch(work->cpu, thread));
}

void cpu_recur(const Recurrent *layer) {
    const Cpu *cpu = layer->pass->cpu;
    int span_count = layer->pass->step->span_count, runs = layer->channels.width / RUN;
    Work work = {
        .layer = layer,
        .cpu = cpu,
        .state_floats = layer->heads * layer->matrix_floats + runs * HISTORY_FLOATS,
        .record_floats = (ptrdiff_t)record_floats(&cpu->workload),
        .unfolded = {.stride = row_stride(layer->channels.width), .values = (float *)cpu->shared},
    };
    pool_run(cpu->pool, span_count * runs, convolve_runs, &work);
    pool_run_singly(cpu->pool, span_count * layer->heads, recur_heads, &work);
}
