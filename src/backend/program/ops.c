// Each kind of op has a function that records it, a check, and a row in the table at the end.
#include "backend/program/ops.h"

#include "backend/program/mamba_shape.h"

#include <string.h>

// Recording.

static void record(Pass *pass, const Op *op) {
    buffer_append(&pass->ops, op, sizeof *op);
}

void op_embed(Pass *pass, const Matrix *table, Rows *residual) {
    record(pass, &(Op){OP_EMBED, .output = residual, .matrix = table});
}

void op_project(Pass *pass, const Rows *residual, const Projection *projection) {
    record(pass, &(Op){OP_PROJECT, residual, .projection = *projection});
}

void op_project_gated(Pass *pass, const Rows *residual, const GatedProjection *projection) {
    record(pass, &(Op){OP_PROJECT_GATED, residual, .gated = *projection});
}

void op_project_add(Pass *pass, const Rows *operand, const Matrix *matrix, Rows *residual) {
    record(pass, &(Op){OP_PROJECT_ADD, operand, residual, .matrix = matrix});
}

void op_project_set(Pass *pass, const Rows *operand, const Matrix *matrix, Rows *residual) {
    record(pass, &(Op){OP_PROJECT_SET, operand, residual, .matrix = matrix});
}

void op_mix_experts(Pass *pass, Rows *residual, const Moe *moe) {
    record(pass, &(Op){OP_MIX_EXPERTS, residual, moe->output ? moe->output : residual, .moe = *moe});
}

void op_attend(Pass *pass, const Attention *attention) {
    record(pass, &(Op){OP_ATTEND, .attention = *attention});
}

void op_delta_rule(Pass *pass, const DeltaRule *rule) {
    record(pass, &(Op){OP_DELTA_RULE, .rule = *rule});
}

void op_mamba(Pass *pass, const Mamba *mamba) {
    record(pass, &(Op){OP_MAMBA, .mamba = *mamba});
}

void op_sample(Pass *pass, const Rows *residual, const Head *head) {
    record(pass, &(Op){OP_SAMPLE, residual, .head = *head});
}

void op_sum(Pass *pass, const RowSum *sum) {
    record(pass, &(Op){OP_SUM, .sum = *sum});
}

void op_copy(Pass *pass, const RowCopy *copy) {
    record(pass, &(Op){OP_COPY, .copy = *copy});
}

void op_shift(Pass *pass, const RowCopy *copy) {
    record(pass, &(Op){OP_SHIFT, .copy = *copy});
}

void op_recall(Pass *pass, const RowCopy *copy) {
    record(pass, &(Op){OP_RECALL, .copy = *copy});
}

void op_store_ring(Pass *pass, const Rows *residual) {
    record(pass, &(Op){OP_STORE_RING, .input = residual});
}

void op_mix(Pass *pass, const RowMix *mix) {
    record(pass, &(Op){OP_MIX, .mix = *mix});
}

void op_index(Pass *pass, const Indexer *indexer) {
    record(pass, &(Op){OP_INDEX, .indexer = *indexer});
}

void op_norm_streams(Pass *pass, const StreamNorm *norm) {
    record(pass, &(Op){OP_NORM_STREAMS, norm->streams, .stream_norm = *norm});
}

void op_read_streams(Pass *pass, const StreamRead *read) {
    record(pass, &(Op){OP_READ_STREAMS, .stream_read = *read});
}

void op_write_streams(Pass *pass, const StreamWrite *write) {
    record(pass, &(Op){OP_WRITE_STREAMS, .stream_write = *write});
}

void op_mix_ngrams(Pass *pass, const NgramMix *mix) {
    record(pass, &(Op){OP_MIX_NGRAMS, .ngrams = *mix});
}

void op_silu(Pass *pass, const Rows *residual, Rows *operand) {
    record(pass, &(Op){OP_SILU, .input = residual, .output = operand});
}

void op_project_gelu(Pass *pass, const Rows *residual, const Projection *projection) {
    record(pass, &(Op){OP_PROJECT_GELU, residual, .projection = *projection});
}

void op_attend_spans(Pass *pass, const Attention *attention) {
    record(pass, &(Op){OP_ATTEND_SPANS, .attention = *attention});
}

void op_layer_norm(Pass *pass, Rows *residual, const LayerNorm *norm) {
    record(pass, &(Op){OP_LAYER_NORM, .output = residual, .layer_norm = *norm});
}

void op_place_images(Pass *pass, Rows *residual) {
    record(pass, &(Op){OP_PLACE_IMAGES, .output = residual});
}

void op_look_up(Pass *pass, const RowLookup *lookup, Rows *residual) {
    record(pass, &(Op){OP_LOOK_UP, .output = residual, .lookup = *lookup});
}

void op_clamp(Pass *pass, const Rows *input, RowClamp clamp, Rows *output) {
    record(pass, &(Op){OP_CLAMP, input, output, .clamp = clamp});
}

void op_fold(Pass *pass, const Rows *patches, Rows *tokens) {
    record(pass, &(Op){OP_FOLD, .input = patches, .output = tokens});
}

Op op_of_host_call(const HostCall *call) {
    return (Op){OP_CALL_HOST, call->reads ? call->rows : NULL, call->writes ? call->rows : NULL, .host = *call};
}

void op_call_host(Pass *pass, const HostCall *call) {
    Op op = op_of_host_call(call);
    record(pass, &op);
}

void op_fill_on_host(Pass *pass, Rows *residual, StepFunction *function, void *context) {
    Op op = op_of_host_call(&(HostCall){residual, .writes = true, .context = context});
    op.step_function = function;
    record(pass, &op);
}

// Checks.

static bool check_room(const Rows *rows, int width, Error *error) {
    return width <= rows_width(rows) ||
           FAIL(error, STATUS_INVALID, "rows of %d cannot hold %d values", rows_width(rows), width);
}

static bool check_vector(const Vector *vector, int count, Error *error) {
    return !vector || vector_count(vector) >= (size_t)count ||
           FAIL(error, STATUS_INVALID, "a vector has %zu values, but %d are read", vector_count(vector), count);
}

// `output` may be NULL.
static bool check_matmul(const Rows *input, Norm norm, const Matrix *matrix, const Rows *output, Error *error) {
    MatrixShape shape = matrix_shape(matrix);
    if (shape.columns != rows_width(input))
        return FAIL(error, STATUS_INVALID, "a matrix of %d columns is given rows of %d", shape.columns,
                    rows_width(input));
    return check_vector(norm.weight, shape.columns, error) && (!output || check_room(output, shape.outputs, error));
}

static bool check_embed(const Op *op, Error *error) {
    return check_room(op->output, matrix_shape(op->matrix).columns, error);
}

static bool check_project(const Op *op, Error *error) {
    const Projection *projection = &op->projection;
    for (int i = 0; i < projection->part_count; i++) {
        const Matrix *matrix = projection->parts[i].matrix;
        if (!check_matmul(op->input, projection->norm, matrix, projection->parts[i].output, error) ||
            !check_vector(projection->parts[i].bias, matrix_shape(matrix).outputs, error))
            return false;
    }
    return true;
}

static bool check_factor(Activation activation, bool has_factor, Error *error) {
    return has_factor != (activation == ACTIVATION_RELU_SQUARED) ||
           FAIL(error, STATUS_INVALID, "every activation but the squared ReLU is multiplied by a second matmul");
}

static bool check_project_gated(const Op *op, Error *error) {
    const GatedProjection *gated = &op->gated;
    if (!check_factor(gated->activation, gated->up || gated->factors, error)) return false;
    if (!gated->up && !gated->factors) return check_matmul(op->input, gated->norm, gated->gate, gated->output, error);
    return check_matmul(op->input, gated->norm, gated->gate, gated->output, error) &&
           (gated->up ? check_matmul(op->input, gated->norm, gated->up, gated->output, error)
                      : check_room(gated->factors, gated->first_factor + matrix_shape(gated->gate).outputs, error));
}

static bool check_project_to_residual(const Op *op, Error *error) {
    return check_matmul(op->input, (Norm){0}, op->matrix, op->output, error);
}

static bool check_mix_experts(const Op *op, Error *error) {
    const Moe *moe = &op->moe;
    ExpertsShape experts = experts_shape(moe->experts);
    int width = rows_width(op->input), most = MIN(experts.count, CHOSEN_EXPERTS_MAX);
    if (moe->chosen < 1 || moe->chosen > most)
        return FAIL(error, STATUS_UNSUPPORTED, "a row chooses %d of %d experts, but may choose 1 to %d", moe->chosen,
                    experts.count, most);
    if (experts.width != width || rows_width(op->output) != width)
        return FAIL(error, STATUS_INVALID, "experts of width %d are given other rows", experts.width);
    if (moe->shared.gate) {
        if (!check_factor(moe->activation, moe->shared.up, error)) return false;
        MatrixShape gate = matrix_shape(moe->shared.gate), up = moe->shared.up ? matrix_shape(moe->shared.up) : gate;
        MatrixShape down = matrix_shape(moe->shared.down);
        if (gate.columns != width || up.columns != width || down.outputs != width || up.outputs != gate.outputs ||
            down.columns != gate.outputs)
            return FAIL(error, STATUS_INVALID, "the shared expert's matrices do not fit each other and rows of %d",
                        width);
    }
    return check_vector(moe->norm.weight, width, error) && check_vector(moe->router_norm.weight, width, error) &&
           check_vector(moe->expert_scales, experts.count, error) &&
           check_vector(moe->choice_bias, experts.count, error);
}

static bool check_attend(const Op *op, Error *error) {
    const Attention *attention = &op->attention;
    int size = attention->head_size, heads = attention->query_heads, kv_heads = attention->kv_heads;
    if (2 * attention->rope.pair_count > size)
        return FAIL(error, STATUS_INVALID, "a head of size %d has no %d pairs to rotate", size,
                    attention->rope.pair_count);
    if (!check_vector(attention->rope.frequencies, attention->rope.pair_count, error) ||
        !check_vector(attention->query_norm.weight, size, error) ||
        !check_vector(attention->key_norm.weight, size, error) ||
        !check_vector(attention->value_norm.weight, size, error))
        return false;
    if (attention->keys &&
        !(check_room(attention->keys, kv_heads * size, error) && check_room(attention->values, kv_heads * size, error)))
        return false;
    if (attention->only_stores) return true;
    if (attention->blocks && (attention->window || attention->sees_ahead))
        return FAIL(error, STATUS_INVALID, "attention to chosen blocks has no window, and does not see ahead");
    if (kv_heads < 1 || heads < kv_heads || heads % kv_heads)
        return FAIL(error, STATUS_UNSUPPORTED, "%d query heads cannot share %d KV heads evenly", heads, kv_heads);
    return check_room(attention->queries, heads * size * (attention->gated ? 2 : 1), error) &&
           check_room(attention->output, heads * size, error);
}

static int delta_channels(const DeltaRule *rule) {
    return (2 * rule->key_heads + rule->value_heads) * DELTA_HEAD_SIZE;
}

static bool check_delta_rule(const Op *op, Error *error) {
    const DeltaRule *rule = &op->rule;
    int heads = rule->value_heads;
    if (rule->key_heads < 1 || heads < rule->key_heads || heads % rule->key_heads)
        return FAIL(error, STATUS_UNSUPPORTED, "the delta rule's %d value heads are no multiple of its %d key heads",
                    heads, rule->key_heads);
    return check_room(rule->qkv, delta_channels(rule), error) && check_room(rule->z, heads * DELTA_HEAD_SIZE, error) &&
           check_room(rule->a, heads, error) && check_room(rule->b, heads, error) &&
           check_room(rule->output, heads * DELTA_HEAD_SIZE, error) &&
           check_vector(rule->convolution, delta_channels(rule) * DELTA_CONV_WIDTH, error) &&
           check_vector(rule->decay_rate, heads, error) && check_vector(rule->decay_bias, heads, error) &&
           check_vector(rule->output_norm.weight, DELTA_HEAD_SIZE, error);
}

static bool check_mamba(const Op *op, Error *error) {
    const Mamba *mamba = &op->mamba;
    MambaShape shape = mamba->shape;
    int width = mamba_width(shape), channels = mamba_channels(shape);
    if (shape.groups < 1 || shape.heads % shape.groups || shape.heads % MAMBA_HEADS_UNIT ||
        shape.head_size % MAMBA_HEAD_SIZE_UNIT || width / shape.groups % MAMBA_GROUP_WIDTH_UNIT ||
        width % MAMBA_CHANNEL_UNIT || shape.state_size % MAMBA_CHANNEL_UNIT || shape.state_size > MAMBA_STATE_SIZE_MAX)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "Mamba-2 has no kernels for %d heads of %d in %d groups with states of %d", shape.heads,
                    shape.head_size, shape.groups, shape.state_size);
    if (rows_width(mamba->input) != mamba_input_width(shape) || rows_width(mamba->output) != width ||
        !mamba->output_norm.weight)
        return FAIL(error, STATUS_INVALID, "Mamba-2 needs rows of %d and of %d, and a norm", mamba_input_width(shape),
                    width);
    return check_vector(mamba->convolution, channels * DELTA_CONV_WIDTH, error) &&
           check_vector(mamba->convolution_bias, channels, error) &&
           check_vector(mamba->decay_rate, shape.heads, error) && check_vector(mamba->step_bias, shape.heads, error) &&
           check_vector(mamba->skip, shape.heads, error) && check_vector(mamba->output_norm.weight, width, error);
}

static bool check_sample(const Op *op, Error *error) {
    return check_matmul(op->input, op->head.norm, op->head.matrix, NULL, error);
}

static bool check_sum(const Op *op, Error *error) {
    const RowSum *sum = &op->sum;
    int width = rows_width(sum->output);
    for (size_t i = 0; i < COUNT_OF(sum->terms) && sum->terms[i].input; i++) {
        int run = sum->terms[i].norm_width ? sum->terms[i].norm_width : width;
        if (rows_width(sum->terms[i].input) != width || run < 1 || width % run)
            return FAIL(error, STATUS_INVALID, "rows of %d in runs of %d cannot sum to rows of %d",
                        rows_width(sum->terms[i].input), run, width);
        if (!check_vector(sum->terms[i].norm.weight, run, error)) return false;
    }
    return true;
}

static bool check_copy(const Op *op, Error *error) {
    const RowCopy *copy = &op->copy;
    return !copy->from || (check_room(copy->to, copy->first_column + rows_width(copy->from), error) &&
                           check_vector(copy->norm.weight, rows_width(copy->from), error));
}

static bool check_mix(const Op *op, Error *error) {
    const RowMix *mix = &op->mix;
    int width = rows_width(mix->input);
    if (width % MIX_GROUP)
        return FAIL(error, STATUS_INVALID, "rows of %d cannot mix in groups of %d", width, MIX_GROUP);
    return check_room(mix->output, width, error) && check_room(mix->kernels, 4 * width / MIX_GROUP, error) &&
           check_vector(mix->base, 4 * width, error) && check_vector(mix->norm.weight, width, error);
}

// `rows` may be NULL.
static bool check_width(const Rows *rows, int width, Error *error) {
    return !rows || rows_width(rows) == width ||
           FAIL(error, STATUS_INVALID, "rows of %d are given where rows of %d are needed", rows_width(rows), width);
}

static bool check_index(const Op *op, Error *error) {
    const Indexer *indexer = &op->indexer;
    if (2 * indexer->rope.pair_count > INDEX_HEAD_SIZE || indexer->rope.adjacent_pairs ||
        indexer->rope.axes == ROPE_HALVES)
        return FAIL(error, STATUS_UNSUPPORTED, "an indexer cannot rotate %d pairs in this way",
                    indexer->rope.pair_count);
    return check_width(indexer->queries, INDEX_HEADS * INDEX_HEAD_SIZE, error) &&
           check_width(indexer->keys, INDEX_HEAD_SIZE, error) &&
           check_vector(indexer->rope.frequencies, indexer->rope.pair_count, error) &&
           check_vector(indexer->query_norm.weight, INDEX_HEAD_SIZE, error) &&
           check_vector(indexer->key_norm.weight, INDEX_HEAD_SIZE, error);
}

// `one` is NULL, or as wide as a stream.
static bool check_streams(const Rows *streams, Norm norm, const Rows *one, Error *error) {
    enum { UNIT = 16 }; // of columns, which every back end's kernels can take whole
    int width = rows_width(streams);
    if (width % (STREAM_COUNT * UNIT))
        return FAIL(error, STATUS_UNSUPPORTED, "residual streams need a hidden size that %d divides, not %d", UNIT,
                    width / STREAM_COUNT);
    return check_vector(norm.weight, width, error) && check_width(one, width / STREAM_COUNT, error);
}

static bool check_norm_streams(const Op *op, Error *error) {
    const StreamNorm *norm = &op->stream_norm;
    int width = rows_width(norm->streams);
    return check_streams(norm->streams, norm->norm, NULL, error) && check_width(norm->output, width, error) &&
           check_vector(norm->inject, STREAM_COUNT * width, error) &&
           check_width(norm->shares, STREAM_COUNT * STREAM_COUNT, error);
}

static bool check_read_streams(const Op *op, Error *error) {
    const StreamRead *read = &op->stream_read;
    return check_streams(read->streams, (Norm){0}, read->output, error) &&
           check_width(read->gates, rows_width(read->streams), error);
}

static bool check_write_streams(const Op *op, Error *error) {
    const StreamWrite *write = &op->stream_write;
    return check_streams(write->streams, (Norm){0}, write->branch, error) &&
           check_width(write->shares, STREAM_COUNT * STREAM_COUNT, error);
}

static bool check_mix_ngrams(const Op *op, Error *error) {
    const NgramMix *mix = &op->ngrams;
    int width = rows_width(mix->streams);
    return check_streams(mix->streams, mix->query_norm, mix->value, error) && check_width(mix->keys, width, error) &&
           check_vector(mix->key_norm.weight, width, error) &&
           check_vector(mix->convolution_norm.weight, width, error) &&
           check_vector(mix->convolution, NGRAM_TAPS * width, error);
}

static bool check_silu(const Op *op, Error *error) {
    return check_width(op->output, rows_width(op->input), error);
}

static bool check_attend_spans(const Op *op, Error *error) {
    const Attention *attention = &op->attention;
    if (!attention->keys || attention->only_stores || attention->window || attention->is_drafters)
        return FAIL(error, STATUS_INVALID, "attention within spans keeps no keys, and has no window");
    return check_attend(op, error);
}

static bool check_layer_norm(const Op *op, Error *error) {
    const LayerNorm *norm = &op->layer_norm;
    int width = rows_width(op->output);
    return check_vector(norm->input_bias, width, error) && check_vector(norm->weight, width, error) &&
           check_vector(norm->bias, width, error) && (!norm->normed || check_room(norm->normed, width, error));
}

static bool check_look_up(const Op *op, Error *error) {
    return check_room(op->lookup.taps, 2 * LOOKUP_TAPS, error) &&
           check_vector(op->lookup.table, rows_width(op->output), error);
}

static bool check_clamp(const Op *op, Error *error) {
    int width = rows_width(op->input);
    return (rows_width(op->output) == width && (!op->clamp.gates || rows_width(op->clamp.gates) == width)) ||
           FAIL(error, STATUS_INVALID, "rows of %d are clamped with rows of another width", width);
}

static bool check_fold(const Op *op, Error *error) {
    return rows_width(op->output) % rows_width(op->input) == 0 ||
           FAIL(error, STATUS_INVALID, "rows of %d do not fold into rows of %d", rows_width(op->input),
                rows_width(op->output));
}

// State.

static OpState attention_state(const Op *op) {
    const Attention *attention = &op->attention;
    StateKind own = attention->window ? STATE_WINDOWED : STATE_PAGED;
    return (OpState){
        .kind = attention->is_drafters ? STATE_DRAFTER_PAGED : own,
        .is_borrowed = !attention->keys,
        .key_heads = attention->kv_heads,
        .value_heads = attention->kv_heads,
        .head_size = attention->head_size,
        .window = attention->is_drafters ? 0 : attention->window, // a drafter keeps every position
        .bytes = 2 * sizeof(uint16_t) * (size_t)attention->kv_heads * (size_t)attention->head_size,
    };
}

static OpState delta_state(const Op *op) {
    const DeltaRule *rule = &op->rule;
    size_t matrices = (size_t)rule->value_heads * DELTA_HEAD_SIZE * DELTA_HEAD_SIZE;
    size_t history = (size_t)delta_channels(rule) * (DELTA_CONV_WIDTH - 1);
    return (OpState){.kind = STATE_RECURRENT,
                     .key_heads = rule->key_heads,
                     .value_heads = rule->value_heads,
                     .head_size = DELTA_HEAD_SIZE,
                     .bytes = (matrices + history) * sizeof(float)};
}

static OpState mamba_state(const Op *op) {
    MambaShape shape = op->mamba.shape;
    return (OpState){.kind = STATE_RECURRENT,
                     .key_heads = shape.groups,
                     .value_heads = shape.heads,
                     .head_size = shape.head_size,
                     .mamba = shape,
                     .bytes = mamba_state_floats(shape) * sizeof(float)};
}

static OpState index_state(const Op *op) {
    return (OpState){.kind = op->indexer.is_drafters ? STATE_DRAFTER_INDEXED : STATE_INDEXED,
                     .head_size = INDEX_HEAD_SIZE,
                     .bytes = sizeof(uint16_t) * INDEX_HEAD_SIZE / INDEX_BLOCK};
}

static OpState history_state(const Op *op) {
    int width = rows_width(op->ngrams.keys);
    return (OpState){
        .kind = STATE_HISTORY, .head_size = width, .bytes = (size_t)width * RING_POSITIONS * sizeof(float)};
}

static OpState ring_state(const Op *op) {
    int width = rows_width(op->kind == OP_STORE_RING ? op->input : op->copy.from);
    return (OpState){.kind = STATE_DRAFTER_RING,
                     .is_borrowed = op->kind != OP_STORE_RING,
                     .head_size = width,
                     .bytes = (size_t)width * RING_POSITIONS * sizeof(float)};
}

// The table.

#define READS(member) {OPERAND_READ, offsetof(Op, member)}
#define CONSUMES(member) {OPERAND_CONSUMED, offsetof(Op, member)}
#define WRITES(member) {OPERAND_WRITTEN, offsetof(Op, member)}
#define UPDATES(member) {OPERAND_UPDATED, offsetof(Op, member)}
#define NAMES(member) {OPERAND_NAMED, offsetof(Op, member)}
#define VECTOR(member) {OPERAND_VECTOR, offsetof(Op, member)}
#define WEIGHTS(member) {OPERAND_WEIGHTS, offsetof(Op, member)}
#define PART(i)                                                                                                        \
    WEIGHTS(projection.parts[i].matrix), VECTOR(projection.parts[i].bias), WRITES(projection.parts[i].output)
#define PROJECTION {READS(input), VECTOR(projection.norm.weight), PART(0), PART(1), PART(2), PART(3)}
#define ATTENTION                                                                                                      \
    {VECTOR(attention.query_norm.weight), VECTOR(attention.key_norm.weight), VECTOR(attention.value_norm.weight),      \
     VECTOR(attention.rope.frequencies),  CONSUMES(attention.queries),       CONSUMES(attention.keys),                 \
     CONSUMES(attention.values),          WRITES(attention.output),          READS(attention.blocks)}
#define TERM(i) READS(sum.terms[i].input), VECTOR(sum.terms[i].norm.weight)

static const struct {
    const char *name;
    Operand operands[OPERANDS_MAX + 1];
    bool (*check)(const Op *op, Error *error); // NULL if any shapes will do
    OpState (*state)(const Op *op);            // NULL if it has none
    size_t layer_offset;                       // 0 if it needs no number
} kinds[OP_KIND_COUNT] = {
    [OP_EMBED] = {"embed", {WEIGHTS(matrix), WRITES(output)}, .check = check_embed},
    [OP_PROJECT] = {"project", PROJECTION, .check = check_project},
    [OP_PROJECT_GATED] = {"project_gated",
                          {READS(input), VECTOR(gated.norm.weight), WEIGHTS(gated.gate), WEIGHTS(gated.up),
                           READS(gated.factors), WRITES(gated.output)},
                          .check = check_project_gated},
    [OP_PROJECT_ADD] = {"project_add",
                        {READS(input), WEIGHTS(matrix), UPDATES(output)},
                        .check = check_project_to_residual},
    [OP_PROJECT_SET] = {"project_set",
                        {READS(input), WEIGHTS(matrix), WRITES(output)},
                        .check = check_project_to_residual},
    [OP_MIX_EXPERTS] = {"mix_experts",
                        {READS(input), WEIGHTS(moe.experts), VECTOR(moe.norm.weight), VECTOR(moe.router_norm.weight),
                         VECTOR(moe.expert_scales), VECTOR(moe.choice_bias), WEIGHTS(moe.shared.gate),
                         WEIGHTS(moe.shared.up), WEIGHTS(moe.shared.down), NAMES(moe.output), WRITES(output)},
                        .check = check_mix_experts},
    [OP_ATTEND] = {"attend", ATTENTION, .check = check_attend, .state = attention_state,
                   .layer_offset = offsetof(Op, attention.layer)},
    [OP_DELTA_RULE] = {"delta_rule",
                       {VECTOR(rule.convolution), VECTOR(rule.decay_rate), VECTOR(rule.decay_bias),
                        VECTOR(rule.output_norm.weight), CONSUMES(rule.qkv), CONSUMES(rule.z), CONSUMES(rule.a),
                        CONSUMES(rule.b), WRITES(rule.output)},
                       .check = check_delta_rule,
                       .state = delta_state,
                       .layer_offset = offsetof(Op, rule.layer)},
    [OP_MAMBA] = {"mamba",
                  {VECTOR(mamba.convolution), VECTOR(mamba.convolution_bias), VECTOR(mamba.decay_rate),
                   VECTOR(mamba.step_bias), VECTOR(mamba.skip), VECTOR(mamba.output_norm.weight), CONSUMES(mamba.input),
                   WRITES(mamba.output)},
                  .check = check_mamba,
                  .state = mamba_state,
                  .layer_offset = offsetof(Op, mamba.layer)},
    [OP_SAMPLE] = {"sample",
                   {READS(input), VECTOR(head.norm.weight), WEIGHTS(head.matrix), READS(head.features)},
                   .check = check_sample},
    [OP_SUM] = {"sum", {TERM(0), TERM(1), WRITES(sum.output)}, .check = check_sum},
    [OP_COPY] = {"copy", {READS(copy.from), VECTOR(copy.norm.weight), UPDATES(copy.to)}, .check = check_copy},
    [OP_SHIFT] = {"shift",
                  {READS(copy.from), VECTOR(copy.norm.weight), UPDATES(copy.to)},
                  .check = check_copy,
                  .state = ring_state},
    [OP_RECALL] = {"recall",
                   {NAMES(copy.from), VECTOR(copy.norm.weight), UPDATES(copy.to)},
                   .check = check_copy,
                   .state = ring_state},
    [OP_STORE_RING] = {"store_ring", {READS(input)}, .state = ring_state},
    [OP_MIX] = {"mix",
                {READS(mix.input), VECTOR(mix.norm.weight), READS(mix.kernels), VECTOR(mix.base), UPDATES(mix.output)},
                .check = check_mix},
    [OP_INDEX] = {"index",
                  {VECTOR(indexer.query_norm.weight), VECTOR(indexer.key_norm.weight), VECTOR(indexer.rope.frequencies),
                   CONSUMES(indexer.queries), CONSUMES(indexer.keys), WRITES(indexer.blocks)},
                  .check = check_index,
                  .state = index_state,
                  .layer_offset = offsetof(Op, indexer.layer)},
    [OP_NORM_STREAMS] = {"norm_streams",
                         {READS(input), NAMES(stream_norm.streams), VECTOR(stream_norm.norm.weight),
                          VECTOR(stream_norm.inject), WRITES(stream_norm.shares), WRITES(stream_norm.output)},
                         .check = check_norm_streams},
    [OP_READ_STREAMS] = {"read_streams",
                         {READS(stream_read.streams), READS(stream_read.gates), WRITES(stream_read.output)},
                         .check = check_read_streams},
    [OP_WRITE_STREAMS] = {"write_streams",
                          {READS(stream_write.branch), READS(stream_write.shares), UPDATES(stream_write.streams)},
                          .check = check_write_streams},
    [OP_MIX_NGRAMS] = {"mix_ngrams",
                       {CONSUMES(ngrams.keys), READS(ngrams.value), VECTOR(ngrams.key_norm.weight),
                        VECTOR(ngrams.query_norm.weight), VECTOR(ngrams.convolution_norm.weight),
                        VECTOR(ngrams.convolution), UPDATES(ngrams.streams)},
                       .check = check_mix_ngrams,
                       .state = history_state},
    [OP_SILU] = {"silu", {READS(input), WRITES(output)}, .check = check_silu},
    [OP_PROJECT_GELU] = {"project_gelu", PROJECTION, .check = check_project},
    [OP_ATTEND_SPANS] = {"attend_spans", ATTENTION, .check = check_attend_spans},
    [OP_LAYER_NORM] = {"layer_norm",
                       {VECTOR(layer_norm.input_bias), VECTOR(layer_norm.weight), VECTOR(layer_norm.bias),
                        UPDATES(output), WRITES(layer_norm.normed)},
                       .check = check_layer_norm},
    [OP_PLACE_IMAGES] = {"place_images", .operands = {UPDATES(output)}},
    [OP_LOOK_UP] = {"look_up", {VECTOR(lookup.table), READS(lookup.taps), UPDATES(output)}, .check = check_look_up},
    [OP_CLAMP] = {"clamp", {READS(input), READS(clamp.gates), WRITES(output)}, .check = check_clamp},
    [OP_FOLD] = {"fold", {NAMES(input), WRITES(output)}, .check = check_fold},
    [OP_CALL_HOST] = {"call_host", .operands = {READS(input), NAMES(host.rows), WRITES(output)}},
};

const char *op_name(const Op *op) {
    return kinds[op->kind].name;
}

const Operand *op_operands(const Op *op) {
    return kinds[op->kind].operands;
}

const void *operand_get(const Op *op, const Operand *operand) {
    const void *handle;
    memcpy((void *)&handle, (const char *)op + operand->offset, sizeof handle);
    return handle;
}

void operand_set(Op *op, const Operand *operand, const void *handle) {
    memcpy((char *)op + operand->offset, (const void *)&handle, sizeof handle);
}

bool op_check(const Op *op, Error *error) {
    return !kinds[op->kind].check || kinds[op->kind].check(op, error);
}

OpState op_state(const Op *op) {
    return kinds[op->kind].state ? kinds[op->kind].state(op) : (OpState){.kind = STATE_NONE};
}

int *op_layer(Op *op) {
    return kinds[op->kind].layer_offset ? (int *)(void *)((char *)op + kinds[op->kind].layer_offset) : NULL;
}
