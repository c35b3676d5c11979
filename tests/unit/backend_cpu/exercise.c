#include "exercise.h"

#include "backend/cpu/context.h"
#include "backend/cpu/cpu.h"
#include "support/random_tensor.h"

#include <math.h>
#include <stdio.h>

enum { VOCABULARY = 101, FFN = 256, LENGTH_MAX = 600, SAMPLES = 18, EXERCISE_EXPERTS_MAX = 37 };

const Exercise exercises[] = {
    {.name = "F32", .type = WEIGHT_F32, .hidden = 37, .length = 270},
    {.name = "F16", .type = WEIGHT_F16, .hidden = 96, .length = 23},
    {.name = "BF16", .type = WEIGHT_BF16, .hidden = 700, .length = 19},
    {.name = "Q4_0", .type = WEIGHT_Q4_0, .hidden = 576, .length = 21},
    {.name = "Q5_0", .type = WEIGHT_Q5_0, .hidden = 96, .length = 22},
    {.name = "Q8_0", .type = WEIGHT_Q8_0, .hidden = 960, .length = 23},
    {.name = "Q4_K", .type = WEIGHT_Q4_K, .hidden = 1280, .length = 21},
    {.name = "Q5_K", .type = WEIGHT_Q5_K, .hidden = 256, .length = 25},
    {.name = "Q6_K", .type = WEIGHT_Q6_K, .hidden = 512, .length = 26},
    {"MLX 4/32", WEIGHT_MLX_AFFINE, 4, 32, .hidden = 96, .length = 23},
    {"MLX 4/64", WEIGHT_MLX_AFFINE, 4, 64, .hidden = 192, .length = 23},
    {"MLX 4/128", WEIGHT_MLX_AFFINE, 4, 128, .hidden = 256, .length = 23},
    {"MLX 8/32", WEIGHT_MLX_AFFINE, 8, 32, .hidden = 96, .length = 23},
    {"MLX 8/64", WEIGHT_MLX_AFFINE, 8, 64, .hidden = 192, .length = 23},
    {"MLX 8/128", WEIGHT_MLX_AFFINE, 8, 128, .hidden = 256, .length = 23},
    {"attention 3/1 x 16", WEIGHT_F32, .hidden = 8, .length = LENGTH_MAX, 3, 1, 16},
    {"attention 2/2 x 80", WEIGHT_F32, .hidden = 8, .length = 70, 2, 2, 80},
    {"attention 14/2 x 64", WEIGHT_F32, .hidden = 8, .length = 30, 14, 2, 64},
    {"attention 16/1 x 128", WEIGHT_F32, .hidden = 8, .length = 20, 16, 1, 128},
    {"attention 6/1 x 512", WEIGHT_F32, .hidden = 8, .length = 20, 6, 1, 512},
    {"attention window", WEIGHT_F32, .hidden = 8, .length = 400, 2, 1, 16, .window = 70},
    {"delta 1/1", WEIGHT_F32, .hidden = 8, .length = 70, .key_heads = 1, .value_heads = 1},
    {"delta 2/4", WEIGHT_F32, .hidden = 8, .length = 20, .key_heads = 2, .value_heads = 4},
    {"Gemma", WEIGHT_Q4_0, .hidden = 96, .length = 330, 2, 1, 32, .window = 100, .is_gemma = true},
    {"experts 3 of 9", WEIGHT_Q4_K, .hidden = 256, .length = 21, .experts = 9, .chosen = 3},
    {"Gemma's experts 2 of 37", WEIGHT_F16, .hidden = 37, .length = 30, .experts = 37, .chosen = 2, .is_gemma = true},
    {"q8 3/1 x 16", WEIGHT_F32, .hidden = 8, .length = 300, 3, 1, 16, .kv_type = KV_Q8},
    {"q8 2/2 x 96", WEIGHT_F32, .hidden = 8, .length = 30, 2, 2, 96, .kv_type = KV_Q8},
    {"turbo4 3/1 x 16", WEIGHT_F32, .hidden = 8, .length = 300, 3, 1, 16, .kv_type = KV_TURBO4},
    {"turbo4 4/2 x 256", WEIGHT_F32, .hidden = 8, .length = 20, 4, 2, 256, .kv_type = KV_TURBO4},
};
const int exercise_count = COUNT_OF(exercises);

const char *const stage_names[STAGE_COUNT] = {"embed",       "project", "attend", "delta_rule", "project_gated",
                                              "project_add", "draw",    "sum",    "mix_experts"};

typedef struct {
    const Exercise *exercise;
    Backend *backend;
    Random random;
    Error error;
    Arena arena;

    Rows *residual;
    Projection projection;
    Attention attention;
    DeltaRule rule;
    GatedProjection gated;
    const Matrix *down;
    RowSum sum;
    Moe moe;
    Head head;

    const Span *span; // of the step in progress
    Digests *digests;
} Network;

typedef struct {
    const Network *network;
    Stage stage;
    int width;
} Probe;

static void require(const Network *network, bool ok) {
    if (ok) return;
    fprintf(stderr, "%s: %s\n", network->exercise->name, network->error.message);
    abort();
}

WeightLayout exercise_layout(const Exercise *exercise) {
    if (exercise->type != WEIGHT_MLX_AFFINE) return weight_type_layout(exercise->type);
    return weight_mlx_layout(exercise->mlx_bits, exercise->mlx_group,
                             exercise->mlx_group == 32 ? FLOAT_F16 : FLOAT_BF16);
}

static Tensor make_tensor(Network *network, WeightType type, int outputs, int columns) {
    WeightLayout layout =
        type == network->exercise->type ? exercise_layout(network->exercise) : weight_type_layout(type);
    return random_tensor_with_layout(&network->random, type, layout, outputs, columns, 1 / sqrtf((float)columns));
}

static const Matrix *make_matrix(Network *network, WeightType type, int outputs, int columns) {
    Tensor tensor = make_tensor(network, type, outputs, columns);
    const Matrix *matrix = network->backend->table->matrix_create(network->backend, &tensor, &network->error);
    random_tensor_free(&tensor);
    require(network, matrix);
    return matrix;
}

static const Vector *make_vector(Network *network, int count, float centre) {
    float *values = malloc((size_t)count * sizeof *values);
    if (!values) abort();
    for (int i = 0; i < count; i++) values[i] = centre + random_signed(&network->random) / 2;
    const Vector *vector =
        network->backend->table->vector_create(network->backend, values, (size_t)count, &network->error);
    free(values);
    require(network, vector);
    return vector;
}

static Norm make_norm(Network *network, int count) {
    return (Norm){make_vector(network, count, 1), 1e-6F};
}

static Rows *make_rows(Network *network, RowsRole role, int width) {
    Rows *rows = network->backend->table->rows_create(network->backend, role, width, &network->error);
    require(network, rows);
    return rows;
}

static Rows *add_part(Network *network, WeightType type, int outputs) {
    int part = network->projection.part_count++;
    network->projection.parts[part].matrix = make_matrix(network, type, outputs, network->exercise->hidden);
    network->projection.parts[part].bias = part % 2 ? make_vector(network, outputs, 0) : NULL;
    return network->projection.parts[part].output = make_rows(network, ROWS_PROJECTED, outputs);
}

static void add_attention(Network *network) {
    const Exercise *e = network->exercise;
    Attention *attention = &network->attention;
    bool is_plain = e->query_heads == e->kv_heads;
    *attention = (Attention){.query_heads = e->query_heads, .kv_heads = e->kv_heads, .head_size = e->head_size};
    attention->scale = 2 / sqrtf((float)e->head_size);
    attention->window = e->window;
    attention->gated = !is_plain;
    if (!is_plain) attention->query_norm = attention->key_norm = make_norm(network, e->head_size);
    attention->rope =
        (Rope){make_vector(network, e->head_size / 4, 0.5F), e->head_size / 4, is_plain, .magnitude = 1.1F};
    attention->queries = add_part(network, e->type, e->query_heads * e->head_size * (is_plain ? 1 : 2));
    attention->keys = add_part(network, e->type, e->kv_heads * e->head_size);
    attention->values = add_part(network, e->type, e->kv_heads * e->head_size);
    attention->output = make_rows(network, ROWS_OPERAND, e->query_heads * e->head_size);
}

static void add_delta_rule(Network *network) {
    const Exercise *e = network->exercise;
    DeltaRule *rule = &network->rule;
    int channels = (2 * e->key_heads + e->value_heads) * DELTA_HEAD_SIZE;
    *rule = (DeltaRule){.key_heads = e->key_heads, .value_heads = e->value_heads};
    rule->convolution = make_vector(network, channels * DELTA_CONV_WIDTH, 0);
    rule->decay_rate = make_vector(network, e->value_heads, -0.6F);
    rule->decay_bias = make_vector(network, e->value_heads, -1);
    rule->output_norm = make_norm(network, DELTA_HEAD_SIZE);
    rule->qkv = add_part(network, e->type, channels);
    rule->z = add_part(network, e->type, e->value_heads * DELTA_HEAD_SIZE);
    rule->a = add_part(network, e->type, e->value_heads);
    rule->b = add_part(network, e->type, e->value_heads);
    rule->output = make_rows(network, ROWS_OPERAND, e->value_heads * DELTA_HEAD_SIZE);
}

static void add_moe(Network *network) {
    const Exercise *e = network->exercise;
    Tensor tensors[3][EXERCISE_EXPERTS_MAX];
    int inner = e->hidden % 32 ? 20 : FFN;
    for (int i = 0; i < e->experts; i++) {
        tensors[0][i] = make_tensor(network, e->type, inner, e->hidden);
        tensors[1][i] = make_tensor(network, e->hidden % 32 ? e->type : WEIGHT_Q5_0, inner, e->hidden);
        tensors[2][i] = make_tensor(network, e->type, e->hidden, inner);
    }
    Tensor router = make_tensor(network, WEIGHT_F32, e->experts + 1, e->hidden);
    ExpertWeights weights = {e->experts, tensors[0],         tensors[1],
                             tensors[2], router.data.memory, .has_shared_gate = !e->is_gemma};
    Moe *moe = &network->moe;
    *moe = (Moe){network->backend->table->experts_create(network->backend, &weights, &network->error),
                 network->head.norm, make_norm(network, e->hidden), .chosen = e->chosen};
    require(network, moe->experts);
    random_tensor_free(&router);
    for (int i = 0; i < 3 * e->experts; i++) random_tensor_free(&tensors[i % 3][i / 3]);
    moe->activation = network->gated.activation;
    moe->renormalizes = e->is_gemma;
    if (e->is_gemma) {
        moe->expert_scales = make_vector(network, e->experts, 1);
    } else {
        moe->shared.gate = network->gated.gate;
        moe->shared.up = network->gated.up;
        moe->shared.down = network->down;
    }
}

// The matmul down sets rows of its own, which the sum adds to the residual ones.
static void make_gemma(Network *network) {
    const Exercise *e = network->exercise;
    network->head.cap = 2;
    network->gated.activation = ACTIVATION_GELU_TANH;
    network->sum =
        (RowSum){{{network->residual, .scale = 0.7F},
                  {make_rows(network, ROWS_RESIDUAL, e->hidden), make_norm(network, e->hidden), .scale = 1.3F}},
                 network->residual};
    if (!e->query_heads) return;
    network->attention.values = network->attention.keys;
    network->attention.value_norm = make_norm(network, e->head_size);
    network->gated.up = NULL;
    network->gated.factors = add_part(network, e->type, FFN + 5);
    network->gated.first_factor = 5;
}

static void build(Network *network) {
    const Exercise *e = network->exercise;
    network->residual = make_rows(network, ROWS_RESIDUAL, e->hidden);
    network->projection.norm = network->gated.norm = network->head.norm = make_norm(network, e->hidden);
    network->head.matrix = make_matrix(network, e->type, VOCABULARY, e->hidden);
    if (e->query_heads) {
        add_attention(network);
    } else if (e->value_heads) {
        add_delta_rule(network);
    } else {
        add_part(network, e->type, 4);
        add_part(network, e->type, 48);
        add_part(network, WEIGHT_F16, 7);
    }
    network->gated.gate = make_matrix(network, e->type, FFN, e->hidden);
    network->gated.up = make_matrix(network, e->hidden % 32 ? e->type : WEIGHT_Q8_0, FFN, e->hidden);
    network->gated.output = make_rows(network, ROWS_OPERAND, FFN);
    network->down = make_matrix(network, e->type, e->hidden, FFN);
    if (e->is_gemma) make_gemma(network);
    if (e->experts) add_moe(network);
}

// A sum over positions, so that it does not matter how they fall into steps.
static void digest(const Network *network, Stage stage, int position, const void *words, size_t size) {
    uint64_t hash = (uint64_t)position;
    for (size_t i = 0; i < size; i += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, (const char *)words + i, sizeof word);
        hash = mix64(hash + word + 1);
    }
    network->digests->of[stage] += hash;
}

// NOLINTNEXTLINE(readability-non-const-parameter): HostCall gives the type
static bool digest_values(void *context, float *values, __attribute__((unused)) Error *error) {
    const Probe *probe = context;
    const Span *span = probe->network->span;
    for (int row = 0; row < span->row_count; row++)
        digest(probe->network, probe->stage, span->first_position + row, values + (ptrdiff_t)row * probe->width,
               (size_t)probe->width * sizeof(float));
    return true;
}

// Records a host call that digests the rows as they are at this point of each step.
static void digest_rows(Network *network, Pass *pass, Stage stage, Rows *rows) {
    Probe *probe = arena_copy(&network->arena, &(Probe){network, stage, rows->width}, sizeof *probe);
    if (!probe) abort();
    op_call_host(pass, &(HostCall){rows, .reads = true, .function = digest_values, .context = probe});
}

static void forward(const void *model, Pass *pass) {
    Network *network = (Network *)model;
    op_embed(pass, network->head.matrix, network->residual);
    digest_rows(network, pass, STAGE_EMBED, network->residual);
    op_project(pass, network->residual, &network->projection);
    for (int i = 0; i < network->projection.part_count; i++)
        digest_rows(network, pass, STAGE_PROJECT, network->projection.parts[i].output);
    if (network->attention.output) {
        op_attend(pass, &network->attention);
        digest_rows(network, pass, STAGE_ATTEND, network->attention.output);
    }
    if (network->rule.output) {
        op_delta_rule(pass, &network->rule);
        digest_rows(network, pass, STAGE_DELTA_RULE, network->rule.output);
    }
    op_project_gated(pass, network->residual, &network->gated);
    digest_rows(network, pass, STAGE_PROJECT_GATED, network->gated.output);
    if (network->sum.output) {
        op_project_set(pass, network->gated.output, network->down, (Rows *)network->sum.terms[1].input);
        op_sum(pass, &network->sum);
    } else {
        op_project_add(pass, network->gated.output, network->down, network->residual);
    }
    digest_rows(network, pass, network->sum.output ? STAGE_SUM : STAGE_PROJECT_ADD, network->residual);
    if (network->moe.experts) {
        op_mix_experts(pass, network->residual, &network->moe);
        digest_rows(network, pass, STAGE_MIX_EXPERTS, network->residual);
    }
    op_sample(pass, network->residual, &network->head);
}

static Sample sample_at(int position) {
    static const LogitEdit edits[] = {{3, 1.5F, 2}, {50, 1, -INFINITY}};
    static const uint32_t allowed[CEIL_DIV(VOCABULARY, 32)] = {0xf0f0ffff, 0xffffffff, 0x0000ffff, 0xffffffff};
    return (Sample){
        .edits = edits,
        .edit_count = position % 3,
        .allowed = position % 2 ? allowed : NULL,
        .temperature = 0.4F * (float)(position % 4),
        .top_k = position % 3 * 9,
        .top_p = position % 5 ? 0.9F : 1,
        .min_p = position % 7 ? 0 : 0.1F,
        .seed = 11,
        .wants_logprobs = true,
        .top_count = TOP_TOKENS_MAX,
    };
}

// The last SAMPLES positions sample.
static void run_step(Network *network, Span span) {
    int32_t tokens[LENGTH_MAX], rotations[LENGTH_MAX];
    Sample samples[SAMPLES];
    Sampled sampled[SAMPLES] = {0};
    int end = span.first_position + span.row_count;
    for (int i = 0; i < span.row_count; i++)
        tokens[i] = (int32_t)(mix64((uint64_t)span.first_position + i) % VOCABULARY);
    for (int i = 0; i < span.row_count; i++) rotations[i] = 3 * (span.first_position + i);
    span.tokens = tokens;
    span.rotations = network->exercise->is_gemma ? rotations : NULL;
    span.sample_count = MIN(span.row_count, MAX(end + SAMPLES - network->exercise->length, 0));
    for (int i = 0; i < span.sample_count; i++) samples[i] = sample_at(end - span.sample_count + i);
    Step step = {.spans = &span,
                 .span_count = 1,
                 .row_count = span.row_count,
                 .samples = samples,
                 .sampled = sampled,
                 .sample_count = span.sample_count};
    network->span = &span;
    require(network, backend_run(network->backend, &step, &network->error));
    network->span = NULL;
    for (int i = 0; i < span.sample_count; i++) {
        require(network, sampled[i].chosen.token >= 0 || FAIL(&network->error, STATUS_COMPUTE, "no token was drawn"));
        digest(network, STAGE_SAMPLE, end - span.sample_count + i, &sampled[i], sizeof sampled[i]);
    }
}

static Slab *make_slab(Network *network, SlabKind kind) {
    Slab *slab = network->backend->table->slab_create(network->backend, kind, &network->error);
    require(network, slab);
    memset(slab->bytes, 0xff, slab->size); // NaN, which must never be used
    return slab;
}

Digests exercise_run(const Exercise *exercise, const BackendOptions *options, int chunk) {
    Digests digests = {0};
    Network network = {.exercise = exercise, .digests = &digests};
    BackendOptions own = *options;
    own.kv_type = exercise->kv_type;
    Backend *backend = network.backend = cpu_backend_open(&own, &network.error);
    require(&network, backend);
    build(&network);
    Workload workload = {
        .max_rows = MIN(chunk, exercise->length),
        .max_spans = 1,
        .max_samples = SAMPLES,
        .max_positions = exercise->length,
    };
    require(&network, workload_record(&workload, PROGRAM_MAIN, forward, &network, &network.arena, &network.error));
    require(&network, backend->table->prepare(backend, &workload, &network.error));
    Slab *pages[CEIL_DIV(LENGTH_MAX, PAGE_TOKENS)], *state = make_slab(&network, SLAB_STATE);
    for (size_t i = 0; i < COUNT_OF(pages); i++)
        pages[i] = make_slab(&network, exercise->window ? SLAB_WINDOW : SLAB_PAGE);

    Span span = {.pages = pages, .window_pages = pages, .state = state, .journal = make_slab(&network, SLAB_JOURNAL)};
    for (; span.first_position < exercise->length; span.first_position += chunk) {
        span.row_count = MIN(chunk, exercise->length - span.first_position);
        span.unfolded_count = span.tentative_count;
        span.tentative_count = random_below(&network.random, MIN(span.row_count, TENTATIVE_ROWS_MAX + 1));
        run_step(&network, span);
    }

    backend->table->slab_destroy(backend, span.journal);
    for (size_t i = 0; i < COUNT_OF(pages); i++) backend->table->slab_destroy(backend, pages[i]);
    backend->table->slab_destroy(backend, state);
    backend->table->destroy(backend);
    arena_free(&network.arena);
    return digests;
}
