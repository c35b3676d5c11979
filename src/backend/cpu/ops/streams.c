// A stream's width is a multiple of STRIP, so the kernels can take each by itself.
#include "backend/cpu/ops/streams.h"

#include "backend/cpu/ops/elementary.h"
#include "backend/program/side_state.h"

#include <math.h>

static const Op *op_of(const RowWork *work) {
    return work->operation;
}

static float sigmoid(float x) {
    return (float)(1 / (1 + elementary_exp(-x)));
}

// `row` has all the streams, and `out` takes one.
static float *norm_stream(const Cpu *cpu, Norm norm, const float *row, int stream, int width, float *out) {
    cpu->kernels->normalize(row + stream * width, norm.weight->values + stream * width, norm.epsilon, width, out);
    return out;
}

void cpu_norm_streams(void *context, int thread, int begin, int end) {
    const RowWork *work = context;
    const StreamNorm *norm = &op_of(work)->stream_norm;
    const Cpu *cpu = work->pass->cpu;
    int whole = norm->streams->width, width = whole / STREAM_COUNT;
    for (int row = begin; row < end; row++) {
        float *output = memset(row_at(norm->output, row), 0, padded_bytes(whole));
        for (int s = 0; s < STREAM_COUNT; s++, output += width) {
            const float *normed =
                norm_stream(cpu, norm->norm, row_at(norm->streams, row), s, width, private_scratch(cpu, thread));
            cpu->kernels->add_scaled(output, normed, 1.F / STREAM_COUNT, width);
            for (int t = 0; norm->inject && t < STREAM_COUNT; t++)
                row_at(norm->shares, row)[s * STREAM_COUNT + t] =
                    cpu->kernels->dot(norm->inject->values + t * whole + s * width, output, width);
        }
    }
}

void cpu_read_streams(void *context, int thread, int begin, int end) {
    const RowWork *work = context;
    const StreamRead *read = &op_of(work)->stream_read;
    const Cpu *cpu = work->pass->cpu;
    int width = read->output->width;
    for (int row = begin; row < end; row++) {
        float *output = memset(row_at(read->output, row), 0, padded_bytes(width));
        for (int s = 0; s < STREAM_COUNT; s++) {
            float *term =
                memcpy(private_scratch(cpu, thread), row_at(read->streams, row) + s * width, padded_bytes(width));
            if (read->gates) cpu->kernels->gate_by_sigmoid(term, row_at(read->gates, row) + s * width, width);
            cpu->kernels->add_scaled(output, term, read->scales[s], width);
        }
    }
}

void cpu_write_streams(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const StreamWrite *write = &op_of(work)->stream_write;
    int width = write->branch->width;
    for (int row = begin; row < end; row++) {
        for (int t = 0; t < STREAM_COUNT; t++) {
            float sum = 0;
            for (int s = 0; write->shares && s < STREAM_COUNT; s++)
                sum += row_at(write->shares, row)[s * STREAM_COUNT + t];
            work->pass->cpu->kernels->add_scaled(row_at(write->streams, row) + t * width, row_at(write->branch, row),
                                                 2 * sigmoid(sum), width);
        }
    }
}

void cpu_silu(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const Op *op = op_of(work);
    for (int row = begin; row < end; row++) {
        float *output = memcpy(row_at(op->output, row), row_at(op->input, row), padded_bytes(op->input->width));
        work->pass->cpu->kernels->gate_by_sigmoid(output, output, op->input->width);
    }
}

Needs cpu_ngram_needs(const NgramMix *mix) {
    return (Needs){.private = padded_bytes(mix->streams->width)};
}

// Adds the gated value to the streams, and leaves the convolution's input in place of the keys.
static void gate_ngrams(void *context, int thread, int begin, int end) {
    const RowWork *work = context;
    const NgramMix *mix = work->operation;
    const Cpu *cpu = work->pass->cpu;
    int width = mix->value->width;
    float *key = private_scratch(cpu, thread), *query = key + width;
    for (int row = begin; row < end; row++) {
        float *keys = row_at(mix->keys, row), *streams = row_at(mix->streams, row);
        for (int s = 0; s < STREAM_COUNT; s++) {
            norm_stream(cpu, mix->key_norm, keys, s, width, key);
            norm_stream(cpu, mix->query_norm, streams, s, width, query);
            float match = cpu->kernels->dot(key, query, width) / sqrtf((float)width);
            float root = match == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(match), NGRAM_MATCH_MIN)), match);
            float *gated = memset(keys + s * width, 0, padded_bytes(width));
            cpu->kernels->add_scaled(gated, row_at(mix->value, row), sigmoid(root), width);
            cpu->kernels->add_scaled(streams + s * width, gated, 1, width);
            norm_stream(cpu, mix->convolution_norm, keys, s, width, gated);
        }
    }
}

static size_t ring_offset(const Cpu *cpu) {
    return side_state_of_ngrams(&cpu->workload, cpu_part_end(cpu, SLAB_STATE, false));
}

static void convolve_ngrams(void *context, int thread, int begin, int end) {
    const RowWork *work = context;
    const NgramMix *mix = work->operation;
    const Cpu *cpu = work->pass->cpu;
    int width = mix->streams->width;
    for (int row = begin; row < end; row++) {
        SpanRow at = locate_row(work->pass, row);
        const float *ring = (const float *)((const char *)at.span->state->bytes + ring_offset(cpu));
        float *sums = memset(private_scratch(cpu, thread), 0, padded_bytes(width));
        for (int tap = 0; tap < NGRAM_TAPS; tap++) {
            int back = (NGRAM_TAPS - 1 - tap) * NGRAM_DILATION, position = at.span->first_position + at.index - back;
            if (position < 0) continue;
            const float *x =
                back <= at.index ? row_at(mix->keys, row - back) : ring + position % RING_POSITIONS * width;
            for (int c = 0; c < width; c++) sums[c] += mix->convolution->values[c * NGRAM_TAPS + tap] * x[c];
        }
        cpu->kernels->gate_by_sigmoid(sums, sums, width);
        cpu->kernels->add_scaled(row_at(mix->streams, row), sums, 1, width);
    }
}

static void remember_ngrams(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const RowWork *work = context;
    const NgramMix *mix = work->operation;
    for (int row = begin; row < end; row++)
        cpu_store_in_rings(locate_row(work->pass, row), ring_offset(work->pass->cpu), row_at(mix->keys, row),
                           padded_bytes(mix->keys->width));
}

void cpu_mix_ngrams(CpuPass *pass, const NgramMix *mix) {
    for_each_row(pass, gate_ngrams, mix);
    for_each_row(pass, convolve_ngrams, mix);
    for_each_row(pass, remember_ngrams, mix);
}
