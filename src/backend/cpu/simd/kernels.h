// The inner loops. kernels/ holds their one source, which is compiled for each instruction set.
#pragma once

#include "backend/cpu/weights/packing.h"
#include "backend/kv_codec.h"
#include "backend/operations.h"
#include "base/error.h"

enum {
    STRIP = 16,             // floats that every set treats alike; a long sum has this many parts
    PANEL_OUTPUTS_MAX = 32, // rows and vectors are padded with zeros to a multiple of it
    MATMUL_ROWS_MAX = 256,
    BUNDLE_ROWS_MAX = 16,
    STREAMS_MAX = 4,
    HEAD_SIZE_MAX = 512,
    QUERIES_MAX = 48,
    DELTA_ROWS_MAX = 64,
};

// output = matrix * operand + bias, or output += matrix * operand, or output = cap * tanh(matrix * operand / cap), or
// output = activation(matrix * operand) * (up * up_operand, or the factors, or 1).
typedef struct {
    const Matrix *matrix, *up;
    const uint8_t *operand, *up_operand;
    const float *bias, *factors;
    Activation activation;
    bool activates, adds;
    bool applies_gelu; // the one with erf, after the bias
    bool applies_tanh_gelu;
    float cap;
    float *output;
    ptrdiff_t output_stride, factor_stride;
} PanelMatmul;

// In a page, one KV head of one layer is its keys, f16 [token / STRIP][dimension][token % STRIP], and then its values,
// f16 [dimension / STRIP][token][dimension % STRIP].
//
// In a lossy form their codes lie in the same order, but a 32-bit word holds one lane of 4 or 8 strips. So this many
// tokens share the words of their values. Then come the keys' scales, f16 [token], and the values'.
enum { CODED_TOKENS_TOGETHER = 8 };

// The query heads that share a KV head, over consecutive rows.
typedef struct {
    const float *queries[QUERIES_MAX];
    int begins[QUERIES_MAX], ends[QUERIES_MAX]; // the positions that each sees; neither ever falls
    int count, head_size;
    float scale;
} Queries;

// A query's attention to some of its keys. `values` has head_size entries.
typedef struct {
    float greatest; // score
    float weight;   // the sum of exp(score - greatest)
    _Alignas(64) float values[];
} Partial;

static inline size_t partial_bytes(int head_size) {
    return sizeof(Partial) + (size_t)head_size * sizeof(float);
}

static inline Partial *partial_at(Partial *first, int head_size, ptrdiff_t index) {
    return (Partial *)((char *)first + index * (ptrdiff_t)partial_bytes(head_size));
}

// DELTA_HEAD_SIZE channels, such as one head of qkv, over consecutive rows.
typedef struct {
    float *rows; // overwritten
    ptrdiff_t row_stride;
    int row_count;
    const float *taps; // [DELTA_CONV_WIDTH][tap_stride]
    ptrdiff_t tap_stride;
    const float *bias; // may be NULL
    float *history;    // [DELTA_CONV_WIDTH - 1][DELTA_HEAD_SIZE], oldest first
    float length;      // that each result is scaled to, or 0 to leave it
} Convolution;

// One value head, over consecutive rows.
typedef struct {
    float *state; // DELTA_HEAD_SIZE squared
    const float *queries, *keys, *values;
    float *output;
    const float *output_gates; // only fetched, for the caller to use next
    ptrdiff_t input_stride, output_stride, gate_stride;
    int row_count;
    float decays[DELTA_ROWS_MAX], strengths[DELTA_ROWS_MAX];
} Recurrence;

// One head of Mamba-2, over consecutive rows: output = S C + skip * x.
typedef struct {
    float *state; // head_size by state_size
    int head_size, state_size;
    const float *x, *b, *c;
    float *output;
    ptrdiff_t input_stride, output_stride;
    int row_count;
    float skip;
    float decays[DELTA_ROWS_MAX], steps[DELTA_ROWS_MAX];
} Scan;

typedef struct {
    const char *name, *title;
    int panel_outputs, tile_rows;
    int bundle_rows;   // an operand must have room for a multiple of them
    size_t band_bytes; // the most of an operand that `multiply` should be given at once, or 0 for no limit

    // Counts are multiples of STRIP, or the arrays are padded with zeros to one.
    void (*normalize)(const float *input, const float *weight, float epsilon, int count, float *output);
    void (*layer_norm)(float *values, const float *weight, const float *bias, float epsilon, int count); // unpadded
    void (*gate_by_silu)(float *values, const float *gates, int count);
    void (*clamp)(const float *input, const float *gates, RowClamp bounds, int count,
                  float *output); // gates may be NULL
    void (*gate_by_sigmoid)(float *values, const float *gates, int count);
    float (*dot)(const float *a, const float *b, int count);
    void (*add_scaled)(float *total, const float *values, float scale, int count); // of any count

    void (*read_row)(const Matrix *matrix, int row, float *values);
    void (*make_operand)(const Matrix *matrix, const float *values, int row, uint8_t *operand);
    // `first_row` is a multiple of bundle_rows.
    void (*multiply)(const PanelMatmul *matmul, int panel, int first_row, int row_count);
    // For at most half of tile_rows. Takes up to STREAMS_MAX panels: `first`, and every `stride`th after it.
    void (*multiply_streams)(const PanelMatmul *matmul, int first, int stride, int row_count, int ahead_bytes);

    void (*store_token)(const float *key, const float *value, int head_size, int token, uint16_t *page_head);
    // Adds a page to each query's partial, and meanwhile fetches `next`.
    void (*attend_page)(const Queries *queries, const uint16_t *page_head, int page_position, const uint16_t *next,
                        Partial *partials);
    // scores[token of the page] = scale * query . key
    void (*score_page)(const float *query, float scale, const uint16_t *page_head, int head_size, float *scores);
    // An indexer's scores for the blocks of one page, whose keys are f16 [dimension][block].
    void (*score_blocks)(const float *queries, const uint16_t *keys, float *scores);
    void (*merge_partial)(Partial *total, const Partial *part, int head_size);
    void (*finish_partial)(const Partial *total, const float *gates, int head_size, float *output); // gates may be NULL

    void (*hadamard)(float *head, int head_size, bool is_value);
    void (*hadamard_back)(float *values, int head_size);
    // Applies the Hadamard transform to the key and the value in place.
    void (*code_token)(KvType type, float *key, float *value, int head_size, int token, void *page_head);
    // Writes what attend_page reads, and meanwhile fetches `next`.
    void (*decode_page)(KvType type, const void *page_head, const void *next, int head_size, uint16_t *halves);

    void (*convolve)(const Convolution *convolution);
    void (*recur)(const Recurrence *recurrence);
    void (*scan)(const Scan *scan);

    // Logits are padded with -INFINITY to a multiple of STRIP.
    bool (*all_finite)(const float *logits, int count);
    float (*greatest)(const float *logits, int count);
    double (*sum_of_exps)(const float *logits, int count, float greatest, float temperature);
    int (*find_at_least)(const float *logits, int from, int count, float floor); // `count` if there is none
} Kernels;

// `name` is that of an instruction set, or "auto" or NULL for the best that this processor has.
const Kernels *kernels_choose(const char *name, Error *error);

typedef struct {
    int streams;     // panels that are read alternately, up to STREAMS_MAX
    int ahead_bytes; // fetched before their use, over all streams
} ReadPattern;

// How a core of this processor reads weights fastest, for few rows. It changes no bit.
ReadPattern kernels_read_pattern(void);
