#include "reference_backend.h"

#include "backend/program/mamba_shape.h"
#include "base/arena.h"

#include <math.h>
#include <stdlib.h>

enum { D = DELTA_HEAD_SIZE, TAPS = DELTA_CONV_WIDTH };

// Matrix, Vector and Rows are all this here.
typedef struct {
    union {
        MatrixShape matrix;
        VectorShape vector;
        RowsShape rows;
    } shape;
    int height, width;
    double values[];
} Table;

struct Experts {
    EXPERTS_SHAPE;
    const Matrix *router;
    struct {
        const Matrix *gate, *up, *down;
    } each[];
};

typedef struct {
    Backend base;
    Arena arena;
    Workload workload;
    int max_rows;
} Reference;

typedef struct {
    const Workload *workload;
    const Span *span;
    int index; // in the step
    int position;
    const Sample *sample;
} Row;

typedef struct {
    Row *rows; // end with one that has no span
    int row_count;
    const Step *step;
    float *key_weights;
    bool failed;
    Error *error;
} ReferencePass;

#define FOR_EACH_ROW(pass) for (const Row *row = (pass)->rows; row->span; row++)

static double *values(const void *table) {
    return ((Table *)table)->values;
}

static int width_of(const void *table) {
    return ((const Table *)table)->width;
}

static double *at(const Rows *rows, const Row *row) {
    return values(rows) + (size_t)row->index * width_of(rows);
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double dot(const double *a, const double *b, int count) {
    double total = 0;
    for (int i = 0; i < count; i++) total += a[i] * b[i];
    return total;
}

static void normalize(double *x, int count, Norm norm) {
    if (!norm.weight) return;
    double scale = 1 / sqrt(dot(x, x, count) / count + norm.epsilon);
    for (int i = 0; i < count; i++) x[i] *= scale * values(norm.weight)[i];
}

// Returns matrix * norm(input), to be freed.
static double *multiply(const Matrix *matrix, const double *input, Norm norm) {
    const Table *table = (const Table *)matrix;
    double *out = malloc((size_t)(table->height + table->width) * sizeof *out);
    if (!out) abort();
    double *x = memcpy(out + table->height, input, (size_t)table->width * sizeof *out);
    normalize(x, table->width, norm);
    for (int i = 0; i < table->height; i++) out[i] = dot(table->values + (size_t)i * table->width, x, table->width);
    return out;
}

static int height(const Matrix *matrix) {
    return ((const Table *)matrix)->height;
}

static void embed(ReferencePass *pass, const Matrix *table, Rows *residual) {
    size_t width = (size_t)width_of(table);
    FOR_EACH_ROW (pass)
        memcpy(at(residual, row), values(table) + row->span->tokens[row->position - row->span->first_position] * width,
               width * sizeof(double));
}

static void project(ReferencePass *pass, const Rows *residual, const Projection *projection) {
    FOR_EACH_ROW (pass) {
        for (int p = 0; p < projection->part_count; p++) {
            const Vector *bias = projection->parts[p].bias;
            double *out = multiply(projection->parts[p].matrix, at(residual, row), projection->norm);
            for (int i = 0; i < height(projection->parts[p].matrix); i++)
                at(projection->parts[p].output, row)[i] = out[i] + (bias ? values(bias)[i] : 0);
            free(out);
        }
    }
}

static double activate(Activation activation, double x) {
    if (activation == ACTIVATION_SILU) return x * sigmoid(x);
    if (activation == ACTIVATION_RELU_SQUARED) return x > 0 ? x * x : 0;
    return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

// x = activation(gate * norm(input)) * x, where a squared ReLU takes x for 1.
static void apply_gate(double *x, const Matrix *gate, const double *input, Norm norm, Activation activation) {
    double *matmul = multiply(gate, input, norm);
    for (int i = 0; i < height(gate); i++)
        x[i] = activate(activation, matmul[i]) * (activation == ACTIVATION_RELU_SQUARED ? 1 : x[i]);
    free(matmul);
}

static void project_gated(ReferencePass *pass, const Rows *residual, const GatedProjection *projection) {
    FOR_EACH_ROW (pass) {
        double *out = at(projection->output, row);
        double *up = projection->up ? multiply(projection->up, at(residual, row), projection->norm) : NULL;
        if (up || projection->factors)
            memcpy(out, up ? up : at(projection->factors, row) + projection->first_factor,
                   (size_t)height(projection->gate) * sizeof *out);
        apply_gate(out, projection->gate, at(residual, row), projection->norm, projection->activation);
        free(up);
    }
}

static void add_matmul(double *to, double weight, const Matrix *matrix, const double *input) {
    double *out = multiply(matrix, input, (Norm){0});
    for (int i = 0; i < height(matrix); i++) to[i] += weight * out[i];
    free(out);
}

static void project_add(ReferencePass *pass, const Rows *operand, const Matrix *matrix, Rows *residual) {
    FOR_EACH_ROW (pass) add_matmul(at(residual, row), 1, matrix, at(operand, row));
}

static void project_set(ReferencePass *pass, const Rows *operand, const Matrix *matrix, Rows *residual) {
    FOR_EACH_ROW (pass) memset(at(residual, row), 0, (size_t)width_of(residual) * sizeof(double));
    project_add(pass, operand, matrix, residual);
}

static void sum(ReferencePass *pass, const RowSum *description) {
    int width = width_of(description->output);
    double *total = malloc(2 * (size_t)width * sizeof *total);
    if (!total) abort();
    FOR_EACH_ROW (pass) {
        memset(total, 0, (size_t)width * sizeof *total);
        for (int t = 0; t < 2 && description->terms[t].input; t++) {
            double *term = memcpy(total + width, at(description->terms[t].input, row), (size_t)width * sizeof *term);
            int run = description->terms[t].norm_width ? description->terms[t].norm_width : width;
            for (int i = 0; i < width; i += run) normalize(term + i, run, description->terms[t].norm);
            for (int i = 0; i < width; i++) total[i] += description->terms[t].scale * term[i];
        }
        memcpy(at(description->output, row), total, (size_t)width * sizeof *total);
    }
    free(total);
}

// Sets the weights of the others to 0.
static void weigh_chosen(const Moe *moe, const double *scores, double *weights) {
    int count = moe->experts->count;
    double total = 0, keys[EXPERTS_MAX];
    for (int e = 0; e < count; e++)
        keys[e] = moe->choice_bias ? sigmoid(scores[e]) + values(moe->choice_bias)[e] : scores[e];
    for (int e = 0; e < count; e++) {
        int rank = 0;
        for (int i = 0; i < count; i++) rank += keys[i] > keys[e] || (keys[i] == keys[e] && i < e);
        double share = moe->choice_bias ? sigmoid(scores[e]) : exp(scores[e]);
        weights[e] = rank < moe->chosen ? share : 0;
        total += moe->renormalizes ? weights[e] : share;
    }
    if (moe->choice_bias && !moe->renormalizes) total = 1;
    for (int e = 0; e < count; e++) weights[e] *= (moe->expert_scales ? values(moe->expert_scales)[e] : 1) / total;
}

static void add_expert(double *to, double weight, const Moe *moe, const Matrix *gate, const Matrix *up,
                       const Matrix *down, const double *input) {
    double *hidden = multiply(up ? up : gate, input, moe->norm);
    apply_gate(hidden, gate, input, moe->norm, moe->activation);
    add_matmul(to, weight, down, hidden);
    free(hidden);
}

static void mix_experts(ReferencePass *pass, const Rows *residual, const Moe *moe) {
    const Experts *experts = moe->experts;
    size_t size = (size_t)width_of(residual) * sizeof(double);
    double *input = malloc(size), weights[EXPERTS_MAX];
    if (!input) abort();
    FOR_EACH_ROW (pass) {
        memcpy(input, at(residual, row), size);
        double *out = moe->output ? memset(at(moe->output, row), 0, size) : at(residual, row);
        double *scores = multiply(experts->router, input, moe->router_norm);
        weigh_chosen(moe, scores, weights);
        for (int e = 0; e < experts->count; e++)
            if (weights[e] != 0)
                add_expert(out, weights[e], moe, experts->each[e].gate, experts->each[e].up, experts->each[e].down,
                           input);
        if (moe->shared.gate)
            add_expert(out, height(experts->router) > experts->count ? sigmoid(scores[experts->count]) : 1, moe,
                       moe->shared.gate, moe->shared.up, moe->shared.down, input);
        free(scores);
    }
    free(input);
}

static ImageRow image_of(const Row *row) {
    const Span *span = row->span;
    return span->image_rows ? span->image_rows[row->position - span->first_position] : (ImageRow){0};
}

static int position_of_pair(const Row *row, const Rope *rope, size_t pair) {
    const Span *span = row->span;
    int position = span->rotations ? span->rotations[row->position - span->first_position] : row->position;
    int offsets[3] = {0, image_of(row).down, image_of(row).across};
    if (rope->axes == ROPE_HALVES) return position + offsets[pair < (size_t)rope->pair_count / 2 ? 1 : 2];
    return position + offsets[rope->axes == ROPE_INTERLEAVED ? pair % 3 : 0];
}

static void rotate(double *head, const Rope *rope, const Row *row) {
    for (size_t i = 0; i < (size_t)rope->pair_count; i++) {
        double angle = (float)position_of_pair(row, rope, i) * (float)values(rope->frequencies)[i];
        double *x = head + (rope->adjacent_pairs ? 2 * i : i), *y = x + (rope->adjacent_pairs ? 1 : rope->pair_count);
        double turned = *x * cos(angle) - *y * sin(angle);
        *y = (*x * sin(angle) + *y * cos(angle)) * rope->magnitude;
        *x = turned * rope->magnitude;
    }
}

static size_t own_page_count(const Workload *workload) {
    return (size_t)workload->attention_layers * PAGE_TOKENS * workload->kv_heads * 2 * workload->head_size;
}

// A page is [layer][position][KV head][key | value], and then the same for the drafter.
static double *key_and_value(const Row *row, const Attention *attention, int position, int head) {
    size_t slot = ((size_t)attention->layer * PAGE_TOKENS + position % PAGE_TOKENS) * attention->kv_heads + head;
    bool in_window_pages = attention->window && !attention->is_drafters;
    return (double *)(in_window_pages ? row->span->window_pages : row->span->pages)[position / PAGE_TOKENS] +
           (attention->is_drafters ? own_page_count(row->workload) : 0) + slot * 2 * attention->head_size;
}

static void store_key_and_value(const Row *row, const Attention *attention, int head) {
    size_t size = (size_t)attention->head_size;
    double *key = key_and_value(row, attention, row->position, head);
    memcpy(key, at(attention->keys, row) + head * size, size * sizeof *key);
    memcpy(key + size, at(attention->values, row) + head * size, size * sizeof *key);
    normalize(key, attention->head_size, attention->key_norm);
    normalize(key + size, attention->head_size, attention->value_norm);
    rotate(key, &attention->rope, row);
}

static bool is_chosen(const Row *row, const Rows *blocks, int block) {
    int whole = (row->position + 1) / INDEX_BLOCK;
    for (int i = 0; i < MIN(whole, width_of(blocks)); i++)
        if (at(blocks, row)[i] == block) return true;
    return block == whole;
}

static void attend_head(const Row *row, const Attention *attention, int head) {
    int size = attention->head_size, first = attention->window ? MAX(row->position - attention->window + 1, 0) : 0;
    int end = attention->sees_ahead ? row->span->first_position + row->span->row_count : row->position + 1;
    double *query = at(attention->queries, row) + (size_t)head * size * (attention->gated ? 2 : 1), total = 0;
    double *out = memset(at(attention->output, row) + (size_t)head * size, 0, (size_t)size * sizeof *out);
    normalize(query, size, attention->query_norm);
    rotate(query, &attention->rope, row);
    if (attention->sees_whole_images) end += image_of(row).rows_after;
    for (int p = first; p < end; p++) {
        if (attention->blocks && !is_chosen(row, attention->blocks, p / INDEX_BLOCK)) continue;
        const double *key = key_and_value(row, attention, p, head / (attention->query_heads / attention->kv_heads));
        double weight = exp(dot(query, key, size) * attention->scale);
        total += weight;
        for (int i = 0; i < size; i++) out[i] += weight * key[size + i];
    }
    for (int i = 0; i < size; i++) out[i] *= (attention->gated ? sigmoid(query[size + i]) : 1) / total;
}

static void weigh_keys(const Row *row, const Attention *attention, float *greatest) {
    int size = attention->head_size, count = row->position + 1;
    if (attention->layer == 0 && attention->keys) memset(greatest, 0, (size_t)count * sizeof *greatest);
    for (int head = 0; head < attention->query_heads; head++) {
        const double *query = at(attention->queries, row) + (size_t)head * size * (attention->gated ? 2 : 1);
        double total = 0, *sums = calloc((size_t)count, sizeof *sums);
        if (!sums) abort();
        for (int p = 0; p < count; p++) {
            const double *key = key_and_value(row, attention, p, head / (attention->query_heads / attention->kv_heads));
            double weight = exp(dot(query, key, size) * attention->scale);
            total += weight;
            for (int near = 0; near < count; near++) sums[near] += abs(near - p) <= KEY_WEIGHT_REACH ? weight : 0;
        }
        for (int p = 0; p < count; p++)
            greatest[p] = fmaxf(greatest[p], (float)(sums[p] / total / (2 * KEY_WEIGHT_REACH + 1)));
        free(sums);
    }
}

static void attend(ReferencePass *pass, const Attention *attention) {
    FOR_EACH_ROW (pass)
        for (int head = 0; attention->keys && head < attention->kv_heads; head++)
            store_key_and_value(row, attention, head);
    FOR_EACH_ROW (pass)
        for (int head = 0; !attention->only_stores && head < attention->query_heads; head++)
            attend_head(row, attention, head);
    FOR_EACH_ROW (pass)
        if (pass->key_weights && !attention->window) weigh_keys(row, attention, pass->key_weights);
}

static size_t channel_count(const Workload *workload) {
    return (size_t)(2 * workload->delta_key_heads + workload->delta_value_heads) * D;
}

// A layer's state is [channel][tap], then [value head][value][key].
static size_t layer_state_count(const Workload *workload) {
    if (workload->mamba.heads)
        return (size_t)mamba_channels(workload->mamba) * TAPS + mamba_matrix_floats(workload->mamba);
    return channel_count(workload) * TAPS + (size_t)workload->delta_value_heads * D * D;
}

// Returns the layer's matrices.
static double *convolve(const Row *row, int layer, double *x, size_t channels, const Vector *weights,
                        const Vector *bias) {
    double *history = (double *)row->span->state + layer * layer_state_count(row->workload);
    if (row->position == 0) memset(history, 0, layer_state_count(row->workload) * sizeof *history);
    for (size_t c = 0; c < channels; c++) {
        double *taps = memmove(history + c * TAPS, history + c * TAPS + 1, (TAPS - 1) * sizeof *history);
        taps[TAPS - 1] = x[c];
        double mixed = dot(taps, values(weights) + c * TAPS, TAPS) + (bias ? values(bias)[c] : 0);
        x[c] = mixed * sigmoid(mixed);
    }
    return history + channels * TAPS;
}

static void apply_delta_rule(const Row *row, const DeltaRule *rule) {
    size_t key_heads = (size_t)rule->key_heads;
    double *qkv = at(rule->qkv, row);
    double *matrices = convolve(row, rule->layer, qkv, channel_count(row->workload), rule->convolution, NULL);
    for (size_t h = 0; h < 2 * key_heads; h++) {
        double length = sqrt(dot(qkv + h * D, qkv + h * D, D) + 1e-6) * (h < key_heads ? sqrt(D) : 1);
        for (size_t i = 0; i < D; i++) qkv[h * D + i] /= length;
    }
    for (size_t h = 0; h < (size_t)rule->value_heads; h++) {
        size_t key_head = rule->tiled_heads ? h % key_heads : h / (rule->value_heads / key_heads);
        const double *q = qkv + key_head * D, *k = q + key_heads * D, *v = qkv + (2 * key_heads + h) * D;
        double decay = exp(values(rule->decay_rate)[h] * log1p(exp(at(rule->a, row)[h] + values(rule->decay_bias)[h])));
        double *out = at(rule->output, row) + h * D;
        for (size_t i = 0; i < D; i++) {
            double *s = matrices + (h * D + i) * D;
            double change = sigmoid(at(rule->b, row)[h]) * (v[i] - decay * dot(s, k, D));
            for (size_t j = 0; j < D; j++) s[j] = decay * s[j] + change * k[j];
            out[i] = dot(s, q, D);
        }
        normalize(out, D, rule->output_norm);
        const double *z = at(rule->z, row) + h * D;
        for (size_t i = 0; i < D; i++) out[i] *= (rule->gates_by_sigmoid ? 1 : z[i]) * sigmoid(z[i]);
    }
}

static void delta_rule(ReferencePass *pass, const DeltaRule *rule) {
    FOR_EACH_ROW (pass) apply_delta_rule(row, rule);
}

static void mamba(ReferencePass *pass, const Mamba *layer) {
    MambaShape shape = layer->shape;
    int width = mamba_width(shape), channels = mamba_channels(shape), group_width = width / shape.groups,
        n = shape.state_size;
    FOR_EACH_ROW (pass) {
        double *z = at(layer->input, row), *x = z + width, *dt = x + channels, *y = at(layer->output, row);
        double *s = convolve(row, layer->layer, x, (size_t)channels, layer->convolution, layer->convolution_bias);
        for (int i = 0; i < width; i++, s += n) {
            int head = i / shape.head_size;
            const double *b = x + width + i / group_width * n, *c = b + shape.groups * n;
            double step = log1p(exp(dt[head] + values(layer->step_bias)[head]));
            double decay = exp(values(layer->decay_rate)[head] * step);
            for (int j = 0; j < n; j++) s[j] = decay * s[j] + step * x[i] * b[j];
            y[i] = (dot(s, c, n) + values(layer->skip)[head] * x[i]) * z[i] * sigmoid(z[i]);
        }
        for (int first = 0; first < width; first += group_width) {
            double root = sqrt(dot(y + first, y + first, group_width) / group_width + layer->output_norm.epsilon);
            for (int i = first; i < first + group_width; i++) y[i] *= values(layer->output_norm.weight)[i] / root;
        }
    }
}

static void sample(ReferencePass *pass, const Rows *residual, const Head *head) {
    FOR_EACH_ROW (pass) {
        if (!row->sample || !row->sample->raw_logits) continue;
        double *logits = multiply(head->matrix, at(residual, row), head->norm);
        for (int i = 0; i < height(head->matrix); i++)
            row->sample->raw_logits[i] = (float)(head->cap != 0 ? head->cap * tanh(logits[i] / head->cap) : logits[i]);
        for (int i = 0; row->sample->features && i < width_of(head->features); i++)
            row->sample->features[i] = (float)at(head->features, row)[i];
        free(logits);
    }
}

static void call_host(ReferencePass *pass, const Op *op) {
    const HostCall *call = &op->host;
    size_t count = (size_t)pass->row_count * width_of(call->rows);
    float *floats = calloc(count, sizeof *floats);
    if (!floats) abort();
    for (size_t i = 0; call->reads && i < count; i++) floats[i] = (float)values(call->rows)[i];
    pass->failed = pass->failed || !host_call_run(op, pass->step, floats, pass->error);
    for (size_t i = 0; call->writes && i < count; i++) values(call->rows)[i] = floats[i];
    free(floats);
}

// From zeros if `from` is NULL.
static void copy_row(const RowCopy *copy, const Row *row, const double *from) {
    int width = width_of(copy->from ? copy->from : copy->to);
    double *to = at(copy->to, row) + copy->first_column;
    for (int i = 0; i < width; i++) to[i] = from ? from[i] : 0;
    normalize(to, width, copy->norm);
}

static void copy(ReferencePass *pass, const RowCopy *description) {
    FOR_EACH_ROW (pass) copy_row(description, row, description->from ? at(description->from, row) : NULL);
}

static double *ring_slot(const Row *row, int position) {
    const Workload *workload = row->workload;
    return (double *)row->span->state + workload->delta_layers * layer_state_count(workload) +
           (size_t)(position % RING_POSITIONS) * workload->drafter.ring_width;
}

static void store_ring(ReferencePass *pass, const Rows *residual) {
    FOR_EACH_ROW (pass)
        memcpy(ring_slot(row, row->position), at(residual, row), (size_t)width_of(residual) * sizeof(double));
}

static void shift(ReferencePass *pass, const RowCopy *description) {
    FOR_EACH_ROW (pass) {
        if (row->position > row->span->first_position)
            copy_row(description, row, at(description->from, row - 1));
        else
            copy_row(description, row, row->position ? ring_slot(row, row->position - 1) : NULL);
    }
}

static void recall(ReferencePass *pass, const RowCopy *description) {
    FOR_EACH_ROW (pass) copy_row(description, row, ring_slot(row, row->position));
}

static void mix(ReferencePass *pass, const RowMix *description) {
    size_t width = (size_t)width_of(description->input);
    double *x = malloc(width * sizeof *x);
    if (!x) abort();
    FOR_EACH_ROW (pass) {
        double *out = at(description->output, row);
        if (description->side == 0) memset(out, 0, width * sizeof *out);
        for (int tap = 0; tap < 2 && row->position - tap >= row->span->first_position; tap++) {
            size_t first = (size_t)(description->side * 2 + tap) * width;
            normalize(memcpy(x, at(description->input, row - tap), width * sizeof *x), (int)width, description->norm);
            for (size_t c = 0; c < width; c++)
                out[c] +=
                    (values(description->base)[first + c] + at(description->kernels, row)[(first + c) / MIX_GROUP]) *
                    x[c];
        }
    }
    free(x);
}

static void project_gelu(ReferencePass *pass, const Rows *residual, const Projection *projection) {
    project(pass, residual, projection);
    FOR_EACH_ROW (pass) {
        for (int p = 0; p < projection->part_count; p++) {
            double *x = at(projection->parts[p].output, row);
            for (int i = 0; i < height(projection->parts[p].matrix); i++)
                x[i] = projection->gelu_by_tanh ? activate(ACTIVATION_GELU_TANH, x[i])
                                                : x[i] * (1 + erf(x[i] / sqrt(2))) / 2;
        }
    }
}

static void norm_and_rotate(double *heads, int count, const Attention *attention, Norm norm, const Row *row) {
    for (; count > 0; count--, heads += attention->head_size) {
        normalize(heads, attention->head_size, norm);
        rotate(heads, &attention->rope, row);
    }
}

static void attend_spans(ReferencePass *pass, const Attention *attention) {
    int size = attention->head_size, group = attention->query_heads / attention->kv_heads;
    FOR_EACH_ROW (pass) {
        norm_and_rotate(at(attention->queries, row), attention->query_heads, attention, attention->query_norm, row);
        norm_and_rotate(at(attention->keys, row), attention->kv_heads, attention, attention->key_norm, row);
        for (int head = 0; head < attention->kv_heads; head++)
            normalize(at(attention->values, row) + head * size, size, attention->value_norm);
    }
    FOR_EACH_ROW (pass) {
        const Row *first = row - row->position, *end = attention->sees_ahead ? first + row->span->row_count : row + 1;
        for (int head = 0; head < attention->query_heads; head++) {
            const double *query = at(attention->queries, row) + head * size;
            double *out = memset(at(attention->output, row) + head * size, 0, (size_t)size * sizeof *out), total = 0;
            for (const Row *seen = first; seen < end; seen++) {
                double weight =
                    exp(attention->scale * dot(query, at(attention->keys, seen) + head / group * size, size));
                for (int i = 0; i < size; i++) out[i] += weight * at(attention->values, seen)[head / group * size + i];
                total += weight;
            }
            for (int i = 0; i < size; i++) out[i] /= total;
        }
    }
}

static void layer_norm(ReferencePass *pass, Rows *rows, const LayerNorm *norm) {
    int width = width_of(rows);
    FOR_EACH_ROW (pass) {
        double *x = at(rows, row), mean = 0;
        for (int i = 0; norm->input_bias && i < width; i++) x[i] += values(norm->input_bias)[i];
        if (norm->normed) x = memcpy(at(norm->normed, row), x, (size_t)width * sizeof *x);
        for (int i = 0; i < width; i++) mean += x[i] / width;
        for (int i = 0; i < width; i++) x[i] -= mean;
        normalize(x, width, (Norm){norm->weight, norm->epsilon});
        for (int i = 0; i < width; i++) x[i] += values(norm->bias)[i];
    }
}

static void place_images(ReferencePass *pass, Rows *residual) {
    FOR_EACH_ROW (pass)
        for (int i = 0; image_of(row).values && i < width_of(residual); i++)
            at(residual, row)[i] = image_of(row).values[i];
}

static void look_up(ReferencePass *pass, const RowLookup *lookup, Rows *residual) {
    size_t width = (size_t)width_of(residual);
    FOR_EACH_ROW (pass) {
        const double *tap = at(lookup->taps, row);
        for (int k = 0; k < LOOKUP_TAPS; k++, tap += 2)
            for (size_t i = 0; i < width; i++)
                at(residual, row)[i] += tap[1] * values(lookup->table)[(size_t)tap[0] * width + i];
    }
}

static void clamp(ReferencePass *pass, const Rows *input, RowClamp bounds, Rows *output) {
    FOR_EACH_ROW (pass) {
        for (int i = 0; i < width_of(output); i++) {
            double gate = bounds.gates ? activate(ACTIVATION_GELU_TANH, at(bounds.gates, row)[i]) : 1;
            at(output, row)[i] = fmin(fmax(gate * at(input, row)[i], bounds.low), bounds.high);
        }
    }
}

static void fold(const ReferencePass *pass, const Rows *patches, Rows *tokens) {
    memcpy(values(tokens), values(patches), (size_t)pass->row_count * width_of(tokens) * sizeof(double));
}

// A page ends with what indexers and the n-gram convolution keep of each position. So this needs no rings.
typedef struct {
    double key[INDEX_HEAD_SIZE];
    int32_t rotation;
    ImageRow image;
} IndexEntry;

static size_t history_width(const Workload *workload) {
    return workload->state_bytes[STATE_HISTORY] / RING_POSITIONS / sizeof(float);
}

static size_t side_bytes(const Workload *workload) {
    return (size_t)(workload->index_layers + workload->drafter.index_layers) * sizeof(IndexEntry) +
           history_width(workload) * sizeof(double);
}

static size_t kv_count(const Workload *w) {
    return own_page_count(w) +
           (size_t)w->drafter.attention_layers * PAGE_TOKENS * w->drafter.kv_heads * 2 * w->drafter.head_size;
}

static double *history_at(const Row *row, int position) {
    size_t side_count = side_bytes(row->workload) / sizeof(double);
    return (double *)row->span->pages[position / PAGE_TOKENS] + kv_count(row->workload) +
           position % PAGE_TOKENS * side_count;
}

static IndexEntry *index_entry(const Row *row, const Indexer *indexer, int position) {
    return (IndexEntry *)(history_at(row, position) + history_width(row->workload)) + indexer->layer +
           (indexer->is_drafters ? row->workload->index_layers : 0);
}

static double score_block(const Row *row, const Indexer *indexer, int block) {
    double key[INDEX_HEAD_SIZE] = {0}, score = 0;
    for (int p = block * INDEX_BLOCK; p < (block + 1) * INDEX_BLOCK; p++)
        for (int i = 0; i < INDEX_HEAD_SIZE; i++) key[i] += index_entry(row, indexer, p)->key[i] / INDEX_BLOCK;
    normalize(key, INDEX_HEAD_SIZE, indexer->key_norm);
    const IndexEntry *first = index_entry(row, indexer, block * INDEX_BLOCK);
    rotate(key, &indexer->rope, &(Row){.span = &(Span){.rotations = &first->rotation, .image_rows = &first->image}});
    for (size_t head = 0; head < INDEX_HEADS; head++)
        score += fmax(dot(at(indexer->queries, row) + head * INDEX_HEAD_SIZE, key, INDEX_HEAD_SIZE), 0);
    return score;
}

static void index_blocks(ReferencePass *pass, const Indexer *indexer) {
    FOR_EACH_ROW (pass) {
        IndexEntry *entry = index_entry(row, indexer, row->position);
        *entry = (IndexEntry){.rotation = position_of_pair(row, &(Rope){0}, 0), .image = image_of(row)};
        memcpy(entry->key, at(indexer->keys, row), sizeof entry->key);
        if (!indexer->queries) continue;
        for (size_t head = 0; head < INDEX_HEADS; head++) {
            normalize(at(indexer->queries, row) + head * INDEX_HEAD_SIZE, INDEX_HEAD_SIZE, indexer->query_norm);
            rotate(at(indexer->queries, row) + head * INDEX_HEAD_SIZE, &indexer->rope, row);
        }
        int whole = (row->position + 1) / INDEX_BLOCK;
        double *scores = calloc((size_t)whole + 1, sizeof *scores), *chosen = at(indexer->blocks, row);
        if (!scores) abort();
        for (int b = 0; b < whole; b++) scores[b] = score_block(row, indexer, b);
        for (int b = 0; b < whole; b++) {
            int rank = 0;
            for (int i = 0; i < whole; i++) rank += scores[i] > scores[b] || (scores[i] == scores[b] && i < b);
            if (rank < width_of(indexer->blocks)) *chosen++ = b;
        }
        free(scores);
    }
}

// Returns the normed streams, to be freed.
static double *normed_streams(const Rows *streams, const Row *row, Norm norm) {
    int whole = width_of(streams), width = whole / STREAM_COUNT;
    double *normed = calloc((size_t)whole, sizeof *normed);
    if (!normed) abort();
    for (int i = 0; i < whole; i++) normed[i] = at(streams, row)[i];
    for (int first = 0; norm.weight && first < whole; first += width) {
        double scale = 1 / sqrt(dot(normed + first, normed + first, width) / width + norm.epsilon);
        for (int i = first; i < first + width; i++) normed[i] *= scale * values(norm.weight)[i];
    }
    return normed;
}

static void norm_streams(ReferencePass *pass, const StreamNorm *norm) {
    size_t whole = (size_t)width_of(norm->streams), width = whole / STREAM_COUNT;
    FOR_EACH_ROW (pass) {
        double *normed = normed_streams(norm->streams, row, norm->norm), *out = at(norm->output, row);
        for (size_t i = 0; i < whole; i++) out[i] = normed[i] / STREAM_COUNT;
        for (size_t i = 0; norm->inject && i < (size_t)STREAM_COUNT * STREAM_COUNT; i++) {
            size_t first = i / STREAM_COUNT * width;
            at(norm->shares, row)[i] =
                dot(values(norm->inject) + i % STREAM_COUNT * whole + first, out + first, (int)width);
        }
        free(normed);
    }
}

static void read_streams(ReferencePass *pass, const StreamRead *read) {
    int width = width_of(read->output);
    FOR_EACH_ROW (pass) {
        const double *streams = at(read->streams, row);
        double *out = memset(at(read->output, row), 0, (size_t)width * sizeof *out);
        for (int i = 0; i < STREAM_COUNT * width; i++)
            out[i % width] +=
                read->scales[i / width] * streams[i] * (read->gates ? sigmoid(at(read->gates, row)[i]) : 1);
    }
}

static void write_streams(ReferencePass *pass, const StreamWrite *write) {
    int width = width_of(write->branch);
    FOR_EACH_ROW (pass) {
        for (int t = 0; t < STREAM_COUNT; t++) {
            double sum = 0;
            for (int s = 0; write->shares && s < STREAM_COUNT; s++) sum += at(write->shares, row)[s * STREAM_COUNT + t];
            for (int i = 0; i < width; i++)
                at(write->streams, row)[t * width + i] += 2 * sigmoid(sum) * at(write->branch, row)[i];
        }
    }
}

static void mix_ngrams(ReferencePass *pass, const NgramMix *mix) {
    int width = width_of(mix->value), whole = STREAM_COUNT * width;
    FOR_EACH_ROW (pass) {
        double *keys = normed_streams(mix->keys, row, mix->key_norm), *gated = at(mix->keys, row);
        double *queries = normed_streams(mix->streams, row, mix->query_norm);
        for (int first = 0; first < whole; first += width) {
            double match = dot(keys + first, queries + first, width) / sqrt(width);
            double gate = sigmoid(((match > 0) - (match < 0)) * sqrt(fmax(fabs(match), 1e-6)));
            for (int i = 0; i < width; i++) gated[first + i] = gate * at(mix->value, row)[i];
        }
        double *normed = normed_streams(mix->keys, row, mix->convolution_norm);
        for (int c = 0; c < whole; c++) {
            history_at(row, row->position)[c] = normed[c];
            double sum = 0;
            for (int tap = NGRAM_TAPS - 1, p = row->position; tap >= 0 && p >= 0; tap--, p -= NGRAM_DILATION)
                sum += values(mix->convolution)[c * NGRAM_TAPS + tap] * history_at(row, p)[c];
            at(mix->streams, row)[c] += gated[c] + activate(ACTIVATION_SILU, sum);
        }
        free(keys);
        free(queries);
        free(normed);
    }
}

static void silu(ReferencePass *pass, const Rows *input, Rows *output) {
    FOR_EACH_ROW (pass)
        for (int i = 0; i < width_of(input); i++) at(output, row)[i] = activate(ACTIVATION_SILU, at(input, row)[i]);
}

static void run_op(ReferencePass *pass, const Op *op) {
    switch (op->kind) {
    case OP_EMBED: embed(pass, op->matrix, op->output); break;
    case OP_PROJECT: project(pass, op->input, &op->projection); break;
    case OP_PROJECT_GATED: project_gated(pass, op->input, &op->gated); break;
    case OP_PROJECT_ADD: project_add(pass, op->input, op->matrix, op->output); break;
    case OP_PROJECT_SET: project_set(pass, op->input, op->matrix, op->output); break;
    case OP_MIX_EXPERTS: mix_experts(pass, op->input, &op->moe); break;
    case OP_ATTEND: attend(pass, &op->attention); break;
    case OP_DELTA_RULE: delta_rule(pass, &op->rule); break;
    case OP_MAMBA: mamba(pass, &op->mamba); break;
    case OP_SAMPLE: sample(pass, op->input, &op->head); break;
    case OP_SUM: sum(pass, &op->sum); break;
    case OP_COPY: copy(pass, &op->copy); break;
    case OP_SHIFT: shift(pass, &op->copy); break;
    case OP_RECALL: recall(pass, &op->copy); break;
    case OP_STORE_RING: store_ring(pass, op->input); break;
    case OP_MIX: mix(pass, &op->mix); break;
    case OP_INDEX: index_blocks(pass, &op->indexer); break;
    case OP_NORM_STREAMS: norm_streams(pass, &op->stream_norm); break;
    case OP_READ_STREAMS: read_streams(pass, &op->stream_read); break;
    case OP_WRITE_STREAMS: write_streams(pass, &op->stream_write); break;
    case OP_MIX_NGRAMS: mix_ngrams(pass, &op->ngrams); break;
    case OP_SILU: silu(pass, op->input, op->output); break;
    case OP_PROJECT_GELU: project_gelu(pass, op->input, &op->projection); break;
    case OP_ATTEND_SPANS: attend_spans(pass, &op->attention); break;
    case OP_LAYER_NORM: layer_norm(pass, op->output, &op->layer_norm); break;
    case OP_PLACE_IMAGES: place_images(pass, op->output); break;
    case OP_LOOK_UP: look_up(pass, &op->lookup, op->output); break;
    case OP_CLAMP: clamp(pass, op->input, op->clamp, op->output); break;
    case OP_FOLD: fold(pass, op->input, op->output); break;
    case OP_CALL_HOST: call_host(pass, op); break;
    case OP_KIND_COUNT: break;
    }
}

static bool run(Backend *backend, const Step *step, Error *error) {
    const Workload *workload = &((Reference *)backend)->workload;
    if (step->row_count > ((Reference *)backend)->max_rows) return FAIL(error, STATUS_TOO_LARGE, "too many rows");
    ReferencePass pass = {.row_count = step->row_count, .step = step, .key_weights = step->key_weights, .error = error};
    pass.rows = calloc((size_t)step->row_count + 1, sizeof *pass.rows);
    if (!pass.rows) abort();
    const Sample *next_sample = step->samples;
    int index = 0;
    for (const Span *span = step->spans; span < step->spans + step->span_count; span++)
        for (int i = 0; i < span->row_count; i++, index++)
            pass.rows[index] = (Row){workload, span, index, span->first_position + i,
                                     i >= span->row_count - span->sample_count ? next_sample++ : NULL};
    const Program *program = workload_program(workload, step);
    for (int i = step_first_op(step, program); i < program->count; i++) run_op(&pass, &program->ops[i]);
    free(pass.rows);
    return !pass.failed;
}

static Table *table_create(Backend *backend, int rows, int width, const float *content) {
    size_t count = (size_t)rows * width;
    Table *table = arena_alloc(&((Reference *)backend)->arena, sizeof *table + count * sizeof(double));
    if (!table) abort();
    table->shape.matrix = (MatrixShape){rows, width};
    table->height = rows;
    table->width = width;
    for (size_t i = 0; content && i < count; i++) table->values[i] = content[i];
    return table;
}

static Matrix *matrix_create(Backend *backend, const Tensor *tensor, Error *error) {
    float *weights = malloc((size_t)(tensor->rows * tensor->columns) * sizeof *weights);
    Matrix *matrix = NULL;
    if (weights && tensor_read_floats(tensor, 0, tensor->rows, weights, error))
        matrix = (Matrix *)table_create(backend, (int)tensor->rows, (int)tensor->columns, weights);
    free(weights);
    return matrix;
}

static Vector *vector_create(Backend *backend, const float *content, size_t count, Error *error) {
    (void)error;
    Table *table = table_create(backend, 1, (int)count, content);
    table->shape.vector = (VectorShape){count};
    return (Vector *)table;
}

static Rows *rows_create(Backend *backend, RowsRole role, int width, Error *error) {
    (void)error;
    Table *table = table_create(backend, ((Reference *)backend)->max_rows, width, NULL);
    table->shape.rows = (RowsShape){role, width};
    return (Rows *)table;
}

static Experts *experts_create(Backend *backend, const ExpertWeights *weights, Error *error) {
    size_t size = sizeof(Experts) + (size_t)weights->count * sizeof((Experts *)NULL)->each[0];
    Experts *experts = arena_alloc(&((Reference *)backend)->arena, size);
    if (!experts) abort();
    experts->count = weights->count;
    experts->width = (int)weights->gate->columns;
    experts->router = (Matrix *)table_create(backend, weights->count + weights->has_shared_gate,
                                             (int)weights->gate->columns, weights->router);
    for (int i = 0; i < weights->count; i++) {
        experts->each[i].gate = matrix_create(backend, &weights->gate[i], error);
        experts->each[i].up = weights->up ? matrix_create(backend, &weights->up[i], error) : NULL;
        experts->each[i].down = matrix_create(backend, &weights->down[i], error);
        if (!experts->each[i].gate || (weights->up && !experts->each[i].up) || !experts->each[i].down) return NULL;
    }
    return experts;
}

static bool prepare(Backend *backend, const Workload *workload, Error *error) {
    (void)error;
    ((Reference *)backend)->workload = *workload;
    return true;
}

static size_t slab_bytes(const Backend *backend, SlabKind kind) {
    const Workload *w = &((const Reference *)backend)->workload;
    size_t page = kv_count(w) + PAGE_TOKENS * side_bytes(w) / sizeof(double);
    size_t state = w->delta_layers * layer_state_count(w) + (size_t)RING_POSITIONS * w->drafter.ring_width;
    if (kind == SLAB_WINDOW)
        return (size_t)w->window.layers * PAGE_TOKENS * w->window.kv_heads * 2 * w->window.head_size * sizeof(double);
    return (kind == SLAB_PAGE ? page : state) * sizeof(double);
}

static Slab *slab_create(Backend *backend, SlabKind kind, Error *error) {
    (void)error;
    return malloc(slab_bytes(backend, kind));
}

static void slab_destroy(Backend *backend, Slab *slab) {
    (void)backend;
    free(slab);
}

static void destroy(Backend *backend) {
    arena_free(&((Reference *)backend)->arena);
    free(backend);
}

Backend *reference_backend_open_for(int max_rows) {
    static const BackendTable table = {
        .matrix_create = matrix_create,
        .vector_create = vector_create,
        .rows_create = rows_create,
        .experts_create = experts_create,
        .prepare = prepare,
        .submit = run,
        .slab_bytes = slab_bytes,
        .slab_create = slab_create,
        .slab_destroy = slab_destroy,
        .destroy = destroy,
    };
    Reference *reference = calloc(1, sizeof *reference);
    if (!reference) abort();
    reference->base.table = &table;
    reference->max_rows = max_rows;
    return &reference->base;
}
