// The program is a row of blocks, each around one heavy op. Before each, a host call takes the last one's results and
// puts in fresh inputs, which depend only on the position. So errors do not add up, rounding cannot change a choice of
// experts, and a fault is put down to the first block that shows it.
#include "backend/self_test/check.h"

#include "backend/cpu/cpu.h"
#include "backend/self_test/mock_model.h"

#include <math.h>
#include <stdlib.h>

// The CPU rounds activations to 8 bits, which makes its rows differ by up to a third of this.
#define TOLERANCE 0.1
#define LOGPROB_TOLERANCE 0.01

// Every matrix has WIDTH columns, so that the blocks share their matmuls' pipelines.
enum { WIDTH = MOCK_VOCABULARY, HEADS = 2, HEAD_SIZE = WIDTH / HEADS, EXPERTS = 4, CHOSEN = 2 };
enum { SPAN_HEAD_SIZE = 32 };
enum { POSITIONS = 144, SAMPLES = 4, TOP_K = 4 };

// Each count takes other kernels on some device. A count that comes twice is replayed.
static const int whole[] = {POSITIONS, 0}, in_pieces[] = {80, 40, 13, 7, 2, 1, 1, 0};

typedef enum {
    BLOCK_EMBED,
    BLOCK_MATMUL,
    BLOCK_ATTENTION,
    BLOCK_SPANS,
    BLOCK_DELTA_RULE,
    BLOCK_EXPERTS,
    BLOCK_HEAD,
    BLOCKS
} Block;

static const char *const block_names[BLOCKS] = {
    "the embedding",          "the matmul", "attention", "an encoder's attention", "the delta rule",
    "the mixture of experts", "the head"};

// Only the last SAMPLES positions have logits.
typedef struct {
    float rows[BLOCKS][POSITIONS][WIDTH];
    Sampled sampled[SAMPLES];
} Results;

typedef struct Run Run;

typedef struct {
    Run *run;
    Block block;
} Tap;

struct Run {
    MockModel model;
    Tap taps[BLOCKS];
    void (*on_progress)(void);
    Results *results;
    int first_position, row_count; // of the step under way
};

static bool exchange_rows(void *context, float *values, Error *error) {
    (void)error;
    const Tap *tap = context;
    const Run *run = tap->run;
    run->on_progress();
    size_t count = (size_t)run->row_count * WIDTH;
    memcpy(run->results->rows[tap->block][run->first_position], values, count * sizeof *values);
    uint64_t draws = ((uint64_t)tap->block * POSITIONS + (uint64_t)run->first_position) * WIDTH;
    for (size_t i = 0; i < count; i++) values[i] = mock_random(&draws, 0, 1);
    return true;
}

static void end_block(Run *run, Block block, Rows *rows) {
    run->taps[block] = (Tap){run, block};
    op_call_host(&run->model.pass, &(HostCall){rows, true, true, exchange_rows, &run->taps[block]});
}

static void record(Run *run) {
    MockModel *model = &run->model;
    Pass *pass = &model->pass;
    Rows *rows = mock_rows(model, ROWS_RESIDUAL, WIDTH);
    const Matrix *q4_k = mock_matrix(model, WEIGHT_Q4_K, WIDTH, WIDTH);
    const Matrix *affine = mock_matrix(model, WEIGHT_MLX_AFFINE, WIDTH, WIDTH);
    Norm norm = mock_norm(model, WIDTH);
    Projection projection;

    op_embed(pass, q4_k, rows);
    end_block(run, BLOCK_EMBED, rows);

    GatedProjection gated = {norm, q4_k, .up = mock_matrix(model, WEIGHT_Q4_K, WIDTH, WIDTH)};
    gated.output = mock_rows(model, ROWS_OPERAND, WIDTH);
    op_project_gated(pass, rows, &gated);
    op_project_add(pass, gated.output, affine, rows);
    end_block(run, BLOCK_MATMUL, rows);

    Attention attention = mock_attention(model, HEADS, 1, HEAD_SIZE, true, WEIGHT_Q4_K, WIDTH, &projection);
    op_project(pass, rows, &projection);
    op_attend(pass, &attention);
    op_project_set(pass, attention.output, q4_k, rows);
    end_block(run, BLOCK_ATTENTION, rows);

    attention =
        mock_attention(model, WIDTH / SPAN_HEAD_SIZE, 1, SPAN_HEAD_SIZE, false, WEIGHT_Q4_K, WIDTH, &projection);
    op_layer_norm(pass, rows, &(LayerNorm){norm.weight, norm.weight, norm.weight, .epsilon = norm.epsilon});
    op_project(pass, rows, &projection);
    op_attend_spans(pass, &attention);
    op_project_set(pass, attention.output, q4_k, rows);
    end_block(run, BLOCK_SPANS, rows);

    DeltaRule rule = mock_delta_rule(model, 1, WIDTH / DELTA_HEAD_SIZE, WEIGHT_Q4_K, WIDTH, &projection);
    op_project(pass, rows, &projection);
    op_delta_rule(pass, &rule);
    op_project_set(pass, rule.output, q4_k, rows);
    end_block(run, BLOCK_DELTA_RULE, rows);

    Moe moe = mock_moe(model, WIDTH, WIDTH, EXPERTS, CHOSEN);
    moe.output = mock_rows(model, ROWS_RESIDUAL, WIDTH);
    op_mix_experts(pass, rows, &moe);
    end_block(run, BLOCK_EXPERTS, moe.output);

    op_sample(pass, moe.output, &(Head){.norm = norm, .matrix = q4_k});
}

// The sequence starts anew. Every other sample is greedy.
static bool run_steps(Run *run, const int *row_counts, Results *results) {
    Sample samples[SAMPLES];
    for (int i = 0; i < SAMPLES; i++)
        samples[i] = (Sample){.temperature = (float)(i % 2),
                              .top_k = TOP_K,
                              .top_p = 1,
                              .wants_logprobs = true,
                              .raw_logits = results->rows[BLOCK_HEAD][POSITIONS - SAMPLES + i]};
    run->results = results;
    for (run->first_position = 0; (run->row_count = *row_counts++); run->first_position += run->row_count) {
        int first = MAX(run->first_position - (POSITIONS - SAMPLES), 0);
        int end = MAX(run->first_position + run->row_count - (POSITIONS - SAMPLES), 0);
        if (!mock_step(&run->model, run->first_position, run->row_count, samples + first, results->sampled + first,
                       end - first))
            return false;
    }
    return true;
}

// `pieces` may be NULL.
static bool compute(Backend *backend, void (*on_progress)(void), Results *at_once, Results *pieces, Error *error) {
    Run run = {.model = {.backend = backend, .error = error}, .on_progress = on_progress};
    record(&run);
    bool ok = mock_prepare(&run.model, POSITIONS, SAMPLES, POSITIONS) && run_steps(&run, whole, at_once) &&
              (!pieces || run_steps(&run, in_pieces, pieces));
    mock_close(&run.model);
    return ok;
}

static double relative_error(const float *row, const float *reference) {
    double difference = 0, size = 0;
    for (int i = 0; i < WIDTH; i++) {
        difference += ((double)row[i] - reference[i]) * ((double)row[i] - reference[i]);
        size += (double)reference[i] * reference[i];
    }
    return sqrt(difference / size);
}

static int rows_in_step_at(int position) {
    const int *count = in_pieces;
    for (; position >= *count; count++) position -= *count;
    return *count;
}

static bool compare_rows(const Results *cpu, const Results *at_once, const Results *pieces, double *worst_error,
                         Error *error) {
    for (Block block = 0; block < BLOCKS; block++) {
        for (int position = block == BLOCK_HEAD ? POSITIONS - SAMPLES : 0; position < POSITIONS; position++) {
            const float *row = at_once->rows[block][position];
            double distance = relative_error(row, cpu->rows[block][position]);
            if (!(distance < TOLERANCE))
                return FAIL(error, STATUS_COMPUTE, "%s differs from the CPU's by %.0f%%", block_names[block],
                            100 * distance);
            *worst_error = MAX(*worst_error, distance);
            if (block == BLOCK_SPANS && position >= *in_pieces) continue; // a later piece is a span of its own
            if (memcmp((const void *)row, (const void *)pieces->rows[block][position], WIDTH * sizeof *row) != 0)
                return FAIL(error, STATUS_COMPUTE, "%s has other bits with a row count of %d than with %d",
                            block_names[block], rows_in_step_at(position), POSITIONS);
        }
    }
    return true;
}

// A sample is judged by the device's own logits, since the CPU's may put two close ones in the other order.
static bool is_fair(ScoredToken chosen, const float *logits, int rank_limit) {
    if (chosen.token < 0 || chosen.token >= WIDTH) return false;
    int rank = 0;
    double sum = 0;
    for (int i = 0; i < WIDTH; i++) {
        rank += logits[i] > logits[chosen.token];
        sum += exp((double)logits[i] - logits[chosen.token]);
    }
    return rank < rank_limit && fabs(chosen.logprob + log(sum)) < LOGPROB_TOLERANCE;
}

static bool compare_samples(const Results *at_once, const Results *pieces, Error *error) {
    for (int i = 0; i < SAMPLES; i++) {
        ScoredToken chosen = at_once->sampled[i].chosen, again = pieces->sampled[i].chosen;
        if (!is_fair(chosen, at_once->rows[BLOCK_HEAD][POSITIONS - SAMPLES + i], i % 2 ? TOP_K : 1))
            return FAIL(error, STATUS_COMPUTE, "a sample does not follow from its logits");
        if (chosen.token != again.token || chosen.logprob != again.logprob)
            return FAIL(error, STATUS_COMPUTE, "a sample depends on the rows in its step");
    }
    return true;
}

bool check_backend(Backend *backend, void (*on_progress)(void), double *worst_error, Error *error) {
    enum { ON_CPU, AT_ONCE, IN_PIECES, RUNS };
    *worst_error = 0;
    Results *results = calloc(RUNS, sizeof *results);
    if (!results) {
        backend->table->destroy(backend);
        return FAIL_NO_MEMORY(error);
    }
    bool ok = compute(backend, on_progress, &results[AT_ONCE], &results[IN_PIECES], error);
    Backend *cpu = ok ? cpu_backend_open(&(BackendOptions){.threads = 1}, error) : NULL;
    ok = cpu && compute(cpu, on_progress, &results[ON_CPU], NULL, error) &&
         compare_rows(&results[ON_CPU], &results[AT_ONCE], &results[IN_PIECES], worst_error, error) &&
         compare_samples(&results[AT_ONCE], &results[IN_PIECES], error);
    free(results);
    return ok;
}
