// Each row op is one function over a range of rows, and an entry in the table at the end.
#include "backend/cpu/ops/rows.h"

#include "backend/cpu/ops/streams.h"

size_t cpu_ring_bytes(const Workload *workload) {
    return RING_POSITIONS * padded_bytes(workload->drafter.ring_width);
}

static const Op *op_of(const RowWork *work) {
    return work->operation;
}

static float *ring_slot(const Cpu *cpu, const Slab *state, int position) {
    size_t slot = (size_t)(position % RING_POSITIONS) * padded_bytes(cpu->workload.drafter.ring_width);
    return (float *)((char *)state->bytes + cpu_part_end(cpu, SLAB_STATE, false) + slot);
}

// `values` is NULL for zeros.
static void copy_row(const Cpu *cpu, int thread, const RowCopy *copy, const float *values, int width, int row) {
    float *to = row_at(copy->to, row) + copy->first_column;
    if (values)
        memcpy(to, apply_norm(cpu, copy->norm, values, width, private_scratch(cpu, thread)),
               (size_t)width * sizeof *to);
    else
        memset(to, 0, (size_t)width * sizeof *to);
    clear_padding(copy->to, row);
}

static void copy_rows(void *context, int thread, int begin, int end) {
    const RowWork *work = context;
    const RowCopy *copy = &op_of(work)->copy;
    for (int row = begin; row < end; row++) {
        if (copy->from)
            copy_row(work->pass->cpu, thread, copy, row_at(copy->from, row), copy->from->width, row);
        else
            memset(row_at(copy->to, row), 0, (size_t)copy->to->stride * sizeof(float));
    }
}

static void shift_rows(void *context, int thread, int begin, int end) {
    const RowWork *work = context;
    const RowCopy *copy = &op_of(work)->copy;
    const Cpu *cpu = work->pass->cpu;
    for (int row = begin; row < end; row++) {
        SpanRow at = locate_row(work->pass, row);
        const float *before = NULL;
        if (op_of(work)->kind == OP_RECALL)
            before = ring_slot(cpu, at.span->state, at.span->first_position);
        else if (at.index > 0)
            before = row_at(copy->from, row - 1);
        else if (at.span->first_position > 0)
            before = ring_slot(cpu, at.span->state, at.span->first_position - 1);
        copy_row(cpu, thread, copy, before, copy->from->width, row);
    }
}

static void store_ring_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const Rows *residual = op_of(work)->input;
    size_t offset = cpu_part_end(work->pass->cpu, SLAB_STATE, false);
    for (int row = begin; row < end; row++)
        cpu_store_in_rings(locate_row(work->pass, row), offset, row_at(residual, row), padded_bytes(residual->width));
}

static void mix_rows(void *context, int thread, int begin, int end) {
    const RowWork *work = context;
    const RowMix *mix = &op_of(work)->mix;
    const Cpu *cpu = work->pass->cpu;
    int width = mix->input->width, groups = width / MIX_GROUP;
    float *scratch = private_scratch(cpu, thread);
    for (int row = begin; row < end; row++) {
        const float *now = apply_norm(cpu, mix->norm, row_at(mix->input, row), width, scratch);
        const float *before = locate_row(work->pass, row).index > 0
                                  ? apply_norm(cpu, mix->norm, row_at(mix->input, row - 1), width, scratch + width)
                                  : memset(scratch + width, 0, padded_bytes(width));
        const float *base = mix->base->values + 2 * mix->side * width;
        const float *kernels = row_at(mix->kernels, row) + 2 * mix->side * groups;
        float *output = row_at(mix->output, row);
        for (int c = 0; c < width; c++) {
            float mixed = (base[c] + kernels[c / MIX_GROUP]) * now[c] +
                          (base[width + c] + kernels[groups + c / MIX_GROUP]) * before[c];
            output[c] = mix->side ? output[c] + mixed : mixed;
        }
    }
}

// `scratch` has room for the row and its padding.
static void add_term(const Cpu *cpu, const RowSum *sum, int index, int row, float *scratch, float *total) {
    const float *input = row_at(sum->terms[index].input, row);
    int width = sum->output->width, run = sum->terms[index].norm_width ? sum->terms[index].norm_width : width;
    for (int first = 0; first < width; first += run) {
        const float *values = input + first;
        if (run % STRIP) values = memcpy(memset(scratch, 0, padded_bytes(run)), values, (size_t)run * sizeof *values);
        values = apply_norm(cpu, sum->terms[index].norm, values, run, scratch);
        cpu->kernels->add_scaled(total + first, values, sum->terms[index].scale, run);
    }
}

static void sum_rows(void *context, int thread, int begin, int end) {
    const RowWork *work = context;
    const RowSum *sum = &op_of(work)->sum;
    const Cpu *cpu = work->pass->cpu;
    size_t bytes = padded_bytes(sum->output->width);
    float *total = private_scratch(cpu, thread), *scratch = total + ROUND_UP((ptrdiff_t)sum->output->width, STRIP);
    for (int row = begin; row < end; row++) {
        memset(total, 0, bytes);
        for (int i = 0; i < (int)COUNT_OF(sum->terms) && sum->terms[i].input; i++)
            add_term(cpu, sum, i, row, scratch, total);
        memcpy(row_at(sum->output, row), total, bytes);
    }
}

static void layer_norm_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const Op *op = op_of(work);
    const LayerNorm *norm = &op->layer_norm;
    const Kernels *kernels = work->pass->cpu->kernels;
    for (int row = begin; row < end; row++) {
        float *values = row_at(op->output, row);
        if (norm->input_bias) kernels->add_scaled(values, norm->input_bias->values, 1, op->output->width);
        if (norm->normed) values = memcpy(row_at(norm->normed, row), values, padded_bytes(op->output->width));
        kernels->layer_norm(values, norm->weight->values, norm->bias->values, norm->epsilon, op->output->width);
    }
}

static void place_image_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const Rows *residual = op_of(work)->output;
    for (int row = begin; row < end; row++) {
        SpanRow at = locate_row(work->pass, row);
        const float *values = image_row_at(at.span, at.index).values;
        if (values) memcpy(row_at(residual, row), values, (size_t)residual->width * sizeof *values);
    }
}

static void look_up_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const Op *op = op_of(work);
    const Vector *table = op->lookup.table;
    size_t width = (size_t)op->output->width, last = table->count / width - 1;
    for (int row = begin; row < end; row++) {
        const float *tap = row_at(op->lookup.taps, row);
        for (int k = 0; k < LOOKUP_TAPS; k++, tap += 2) {
            size_t entry = tap[0] > 0 ? (size_t)MIN(tap[0], (float)last) : 0;
            work->pass->cpu->kernels->add_scaled(row_at(op->output, row), table->values + entry * width, tap[1],
                                                 (int)width);
        }
    }
}

static void clamp_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const Op *op = op_of(work);
    for (int row = begin; row < end; row++) {
        const float *gates = op->clamp.gates ? row_at(op->clamp.gates, row) : NULL;
        work->pass->cpu->kernels->clamp(row_at(op->input, row), gates, op->clamp, op->output->width,
                                        row_at(op->output, row));
        clear_padding(op->output, row);
    }
}

static void fold_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const Op *op = op_of(context);
    int width = op->input->width, count = op->output->width / width;
    for (int row = begin; row < end; row++)
        for (int i = 0; i < count; i++)
            memcpy(row_at(op->output, row) + i * width, row_at(op->input, row * count + i),
                   (size_t)width * sizeof(float));
}

static PoolWork *const row_ops[OP_KIND_COUNT] = {
    [OP_SUM] = sum_rows,
    [OP_COPY] = copy_rows,
    [OP_SHIFT] = shift_rows,
    [OP_RECALL] = shift_rows,
    [OP_STORE_RING] = store_ring_rows,
    [OP_MIX] = mix_rows,
    [OP_LAYER_NORM] = layer_norm_rows,
    [OP_PLACE_IMAGES] = place_image_rows,
    [OP_LOOK_UP] = look_up_rows,
    [OP_CLAMP] = clamp_rows,
    [OP_FOLD] = fold_rows,
    [OP_NORM_STREAMS] = cpu_norm_streams,
    [OP_READ_STREAMS] = cpu_read_streams,
    [OP_WRITE_STREAMS] = cpu_write_streams,
    [OP_SILU] = cpu_silu,
};

bool cpu_has_row_op(const Op *op) {
    return row_ops[op->kind];
}

// Each thread has room for two of the widest rows that the op reads.
Needs cpu_row_op_needs(const Op *op) {
    int widest = 0;
    for (const Operand *operand = op_operands(op); operand->use; operand++) {
        const Rows *rows = operand->use == OPERAND_READ ? operand_get(op, operand) : NULL;
        if (rows) widest = MAX(widest, rows->width);
    }
    return (Needs){.private = 2 * padded_bytes(widest)};
}

void cpu_row_op(CpuPass *pass, const Op *op) {
    for_each_row(pass, row_ops[op->kind], op);
}
