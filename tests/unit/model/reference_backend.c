#include "reference_backend.h"

#include "base/arena.h"

#include <math.h>
#include <stdlib.h>

enum { D = DELTA_HEAD_SIZE, TAPS = DELTA_CONV_WIDTH };

// Matrix, Vector and Rows are all this here.
typedef struct {
    int height, width;
    double values[];
} Table;

typedef struct {
    Backend base;
    Arena arena;
    Workload workload;
} Reference;

// The forward pass runs once a row.
typedef struct {
    Pass base;
    const Workload *workload;
    const Span *span;
    int position;
    int32_t token;
    const Draw *draw;
} RowPass;

static double *values(const void *table) {
    return ((Table *)table)->values;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void normalize(double *x, int count, Norm norm) {
    if (!norm.weight) return;
    double scale = 1 / sqrt(dot(x, x, count) / count + norm.epsilon);
    for (int i = 0; i < count; i++) x[i] *= scale * values(norm.weight)[i];
}

// Returns matrix * norm(input), to be freed.
static double *multiply(const Matrix *matrix, const Rows *input, Norm norm) {
    const Table *table = (const Table *)matrix;
    double *out = malloc((size_t)(table->height + table->width) * sizeof *out);
    if (!out) abort();
    double *x = memcpy(out + table->height, values(input), (size_t)table->width * sizeof *out);
    normalize(x, table->width, norm);
    for (int i = 0; i < table->height; i++) out[i] = dot(table->values + (size_t)i * table->width, x, table->width);
    return out;
}

static int height(const Matrix *matrix) {
    return ((const Table *)matrix)->height;
}

static void embed(Pass *pass, const Matrix *table, Rows *residual) {
    size_t width = (size_t)((const Table *)table)->width;
    memcpy(values(residual), values(table) + ((RowPass *)pass)->token * width, width * sizeof(double));
}

static void project(Pass *pass, const Rows *residual, const Projection *projection) {
    (void)pass;
    for (int p = 0; p < projection->part_count; p++) {
        const Vector *bias = projection->parts[p].bias;
        double *out = multiply(projection->parts[p].matrix, residual, projection->norm);
        for (int i = 0; i < height(projection->parts[p].matrix); i++)
            values(projection->parts[p].output)[i] = out[i] + (bias ? values(bias)[i] : 0);
        free(out);
    }
}

static void project_gated(Pass *pass, const Rows *residual, const GatedProjection *projection) {
    (void)pass;
    double *gate = multiply(projection->gate, residual, projection->norm);
    double *up = multiply(projection->up, residual, projection->norm);
    for (int i = 0; i < height(projection->up); i++) values(projection->output)[i] = gate[i] * sigmoid(gate[i]) * up[i];
    free(gate);
    free(up);
}

static void project_add(Pass *pass, const Rows *operand, const Matrix *matrix, Rows *residual) {
    (void)pass;
    double *out = multiply(matrix, operand, (Norm){0});
    for (int i = 0; i < height(matrix); i++) values(residual)[i] += out[i];
    free(out);
}

static void rotate(double *head, const Rope *rope, int position) {
    for (size_t i = 0; i < (size_t)rope->pair_count; i++) {
        double angle = (float)position * (float)values(rope->frequencies)[i];
        double *x = head + (rope->adjacent_pairs ? 2 * i : i), *y = x + (rope->adjacent_pairs ? 1 : rope->pair_count);
        double turned = *x * cos(angle) - *y * sin(angle);
        *y = (*x * sin(angle) + *y * cos(angle)) * rope->magnitude;
        *x = turned * rope->magnitude;
    }
}

// A page is [layer][position][KV head][key | value].
static double *key_and_value(const RowPass *row, const Attention *attention, int position, int head) {
    size_t slot = ((size_t)attention->layer * PAGE_TOKENS + position % PAGE_TOKENS) * attention->kv_heads + head;
    return (double *)row->span->pages[position / PAGE_TOKENS] + slot * 2 * attention->head_size;
}

static void attend(Pass *pass, const Attention *attention) {
    const RowPass *row = (RowPass *)pass;
    int size = attention->head_size;
    size_t head_bytes = (size_t)size * sizeof(double);
    for (int h = 0; h < attention->kv_heads; h++) {
        double *key = key_and_value(row, attention, row->position, h);
        memcpy(key, values(attention->keys) + (size_t)h * size, head_bytes);
        memcpy(key + size, values(attention->values) + (size_t)h * size, head_bytes);
        normalize(key, size, attention->key_norm);
        rotate(key, &attention->rope, row->position);
    }
    for (int h = 0; h < attention->query_heads; h++) {
        double *query = values(attention->queries) + (size_t)h * size * (attention->gated ? 2 : 1), total = 0;
        double *out = memset(values(attention->output) + (size_t)h * size, 0, head_bytes);
        normalize(query, size, attention->query_norm);
        rotate(query, &attention->rope, row->position);
        for (int p = 0; p <= row->position; p++) {
            const double *key = key_and_value(row, attention, p, h / (attention->query_heads / attention->kv_heads));
            double weight = exp(dot(query, key, size) * attention->scale);
            total += weight;
            for (int i = 0; i < size; i++) out[i] += weight * key[size + i];
        }
        for (int i = 0; i < size; i++) out[i] *= (attention->gated ? sigmoid(query[size + i]) : 1) / total;
    }
}

static size_t channel_count(const Workload *workload) {
    return (size_t)(2 * workload->delta_key_heads + workload->delta_value_heads) * D;
}

// A layer's state is [channel][tap], then [value head][value][key].
static size_t layer_state_count(const Workload *workload) {
    return channel_count(workload) * TAPS + (size_t)workload->delta_value_heads * D * D;
}

static void delta_rule(Pass *pass, const DeltaRule *rule) {
    const RowPass *row = (RowPass *)pass;
    size_t channels = channel_count(row->workload), key_heads = (size_t)rule->key_heads;
    double *history = (double *)row->span->state + rule->layer * layer_state_count(row->workload);
    if (row->position == 0) memset(history, 0, layer_state_count(row->workload) * sizeof *history);
    double *qkv = values(rule->qkv);
    for (size_t c = 0; c < channels; c++) {
        double *taps = memmove(history + c * TAPS, history + c * TAPS + 1, (TAPS - 1) * sizeof *history);
        taps[TAPS - 1] = qkv[c];
        double mixed = dot(taps, values(rule->convolution) + c * TAPS, TAPS);
        qkv[c] = mixed * sigmoid(mixed);
    }
    for (size_t h = 0; h < 2 * key_heads; h++) {
        double length = sqrt(dot(qkv + h * D, qkv + h * D, D) + 1e-6) * (h < key_heads ? sqrt(D) : 1);
        for (size_t i = 0; i < D; i++) qkv[h * D + i] /= length;
    }
    for (size_t h = 0; h < (size_t)rule->value_heads; h++) {
        size_t key_head = rule->tiled_heads ? h % key_heads : h / (rule->value_heads / key_heads);
        const double *q = qkv + key_head * D, *k = q + key_heads * D, *v = qkv + (2 * key_heads + h) * D;
        double decay = exp(values(rule->decay_rate)[h] * log1p(exp(values(rule->a)[h] + values(rule->decay_bias)[h])));
        double *out = values(rule->output) + h * D;
        for (size_t i = 0; i < D; i++) {
            double *s = history + channels * TAPS + (h * D + i) * D;
            double change = sigmoid(values(rule->b)[h]) * (v[i] - decay * dot(s, k, D));
            for (size_t j = 0; j < D; j++) s[j] = decay * s[j] + change * k[j];
            out[i] = dot(s, q, D);
        }
        normalize(out, D, rule->output_norm);
        for (size_t i = 0; i < D; i++) out[i] *= values(rule->z)[h * D + i] * sigmoid(values(rule->z)[h * D + i]);
    }
}

static void draw(Pass *pass, const Rows *residual, const Head *head) {
    const Draw *request = ((RowPass *)pass)->draw;
    if (!request || !request->raw_logits) return;
    double *logits = multiply(head->matrix, residual, head->norm);
    for (int i = 0; i < height(head->matrix); i++) request->raw_logits[i] = (float)logits[i];
    free(logits);
}

static bool run(Backend *backend, const Step *step, Error *error) {
    static const Operations operations = {.embed = embed,
                                          .project = project,
                                          .project_gated = project_gated,
                                          .project_add = project_add,
                                          .attend = attend,
                                          .delta_rule = delta_rule,
                                          .draw = draw};
    (void)error;
    const Workload *workload = &((Reference *)backend)->workload;
    const Draw *next_draw = step->draws;
    for (const Span *span = step->spans; span < step->spans + step->span_count; span++) {
        for (int i = 0; i < span->row_count; i++) {
            RowPass row = {{&operations}, workload, span, span->first_position + i, span->tokens[i], NULL};
            if (i >= span->row_count - span->draw_count) row.draw = next_draw++;
            workload->forward(workload->model, &row.base);
        }
    }
    return true;
}

static void *table_create(Backend *backend, int rows, int width, const float *content) {
    size_t count = (size_t)rows * width;
    Table *table = arena_alloc(&((Reference *)backend)->arena, sizeof *table + count * sizeof(double));
    if (!table) abort();
    table->height = rows;
    table->width = width;
    for (size_t i = 0; content && i < count; i++) table->values[i] = content[i];
    return table;
}

static Matrix *matrix_create(Backend *backend, const Tensor *tensor, Error *error) {
    float *weights = malloc((size_t)(tensor->rows * tensor->columns) * sizeof *weights);
    Matrix *matrix = NULL;
    if (weights && tensor_read_floats(tensor, 0, tensor->rows, weights, error))
        matrix = table_create(backend, (int)tensor->rows, (int)tensor->columns, weights);
    free(weights);
    return matrix;
}

static Vector *vector_create(Backend *backend, const float *content, size_t count, Error *error) {
    (void)error;
    return table_create(backend, 1, (int)count, content);
}

static Rows *rows_create(Backend *backend, RowsRole role, int width, Error *error) {
    (void)role, (void)error;
    return table_create(backend, 1, width, NULL);
}

static bool prepare(Backend *backend, const Workload *workload, Error *error) {
    (void)error;
    ((Reference *)backend)->workload = *workload;
    return true;
}

static size_t slab_bytes(const Backend *backend, SlabKind kind) {
    const Workload *w = &((const Reference *)backend)->workload;
    size_t page = (size_t)w->attention_layers * PAGE_TOKENS * w->kv_heads * 2 * w->head_size;
    return (kind == SLAB_PAGE ? page : w->delta_layers * layer_state_count(w)) * sizeof(double);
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

Backend *reference_backend_open(void) {
    static const BackendTable table = {
        .matrix_create = matrix_create,
        .vector_create = vector_create,
        .rows_create = rows_create,
        .prepare = prepare,
        .run = run,
        .slab_bytes = slab_bytes,
        .slab_create = slab_create,
        .slab_destroy = slab_destroy,
        .destroy = destroy,
    };
    Reference *reference = calloc(1, sizeof *reference);
    if (!reference) abort();
    reference->base.table = &table;
    return &reference->base;
}
