// The ops that a forward pass is written in. An op is data: its kind, the rows that it reads and writes, its weights
// and its parameters. Each covers all rows of the step, and each is as wide as a back end may want to fuse. A row's
// result depends only on its own sequence, never on the rest of the step.
//
// A new op needs its kind and parameters here, its entry in program/ops.c, and a case in each back end that supports
// it.
#pragma once

#include "backend/step.h"
#include "base/error.h"

#include <string.h>

typedef struct Matrix Matrix;   // weights [outputs][inputs], repacked
typedef struct Vector Vector;   // f32 constants
typedef struct Experts Experts; // one layer's router and routed experts, repacked
typedef struct Rows Rows;       // activations [row of the step][width]

typedef enum {
    ROWS_RESIDUAL,  // f32, as the stream between layers is: written by embed and by matmuls, read through a Norm
    ROWS_PROJECTED, // written by project; read once, and perhaps overwritten, by attend or delta_rule
    ROWS_OPERAND,   // written by attend, delta_rule or project_gated; read by project_add or project_set
} RowsRole;

// Each back end defines the four handles, and begins each with these members, so that shapes can be read without it.
// A model that is only described has handles that are nothing but a shape.
#define MATRIX_SHAPE int outputs, columns
#define VECTOR_SHAPE size_t count
#define EXPERTS_SHAPE int count, width // of the rows that they are given
#define ROWS_SHAPE                                                                                                     \
    RowsRole role;                                                                                                     \
    int width

typedef struct {
    MATRIX_SHAPE;
} MatrixShape;
typedef struct {
    VECTOR_SHAPE;
} VectorShape;
typedef struct {
    EXPERTS_SHAPE;
} ExpertsShape;
typedef struct {
    ROWS_SHAPE;
} RowsShape;

static inline MatrixShape matrix_shape(const Matrix *matrix) {
    MatrixShape shape;
    memcpy(&shape, (const void *)matrix, sizeof shape);
    return shape;
}

static inline size_t vector_count(const Vector *vector) {
    VectorShape shape;
    memcpy(&shape, (const void *)vector, sizeof shape);
    return shape.count;
}

static inline ExpertsShape experts_shape(const Experts *experts) {
    ExpertsShape shape;
    memcpy(&shape, (const void *)experts, sizeof shape);
    return shape;
}

static inline int rows_width(const Rows *rows) {
    RowsShape shape;
    memcpy(&shape, (const void *)rows, sizeof shape);
    return shape.width;
}

// x / sqrt(mean(x^2) + epsilon) * weight. No norm is applied where `weight` is NULL.
typedef struct {
    const Vector *weight;
    float epsilon;
} Norm;

enum { PROJECTION_PARTS_MAX = 4 };

// output = matrix * norm(input) + bias, for each part. The parts may differ in layout.
typedef struct {
    Norm norm;
    int part_count;
    struct {
        const Matrix *matrix;
        const Vector *bias; // may be NULL
        Rows *output;
    } parts[PROJECTION_PARTS_MAX];
    bool gelu_by_tanh; // OP_PROJECT_GELU applies ACTIVATION_GELU_TANH in place of its own formula
} Projection;

typedef enum {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    // max(x, 0)^2. It alone is multiplied by nothing: a block or an expert with it has a gate, but no up or factors.
    ACTIVATION_RELU_SQUARED,
} Activation;

// output = activation(gate * norm(input)) * (up * norm(input)). The two matrices may differ in layout.
typedef struct {
    Norm norm;
    const Matrix *gate, *up;
    Rows *output;
    Activation activation;
    // Where `up` is NULL, these ROWS_RESIDUAL rows stand in for its matmul, from this column on.
    const Rows *factors;
    int first_factor;
} GatedProjection;

// output = the sum of scale * norm(input) over the terms. All are ROWS_RESIDUAL rows of one width, and the output may
// be one of the inputs.
typedef struct {
    struct {
        const Rows *input; // the second may be NULL
        Norm norm;
        int norm_width; // if not 0, each run of this many columns is normed by itself, with the same weights
        float scale;
    } terms[2];
    Rows *output;
} RowSum;

enum { EXPERTS_MAX = 512, CHOSEN_EXPERTS_MAX = 16 };

// A mixture of experts. With x = norm(input), and expert(x) = down * (activation(gate * x) * (up * x)), for each row:
//
//     scores = router * router_norm(input), in f32
//     choose the `chosen` highest scores; ties go to the lower id
//     weight[e] = exp(scores[e]) / (the sum of exp(scores) over the chosen, or over all), times expert_scales[e]
//     y = the sum of weight[e] * expert[e](x), from the highest score down
//     y += sigmoid(shared_gate . router_norm(input)) * shared(x)
//
// With a `choice_bias`, the chosen are the highest of sigmoid(scores) + choice_bias, and sigmoid(scores[e]) takes the
// place of exp(scores[e]), with no division unless it renormalizes. A shared expert may lack its gate's factor.
//
// Whatever the scores hold, NaNs too, the chosen are distinct experts.
typedef struct {
    const Experts *experts;
    Norm norm, router_norm; // equal weights mean one and the same norm
    int chosen;
    bool renormalizes;           // the sum is over the chosen
    const Vector *expert_scales; // [count]; may be NULL
    const Vector *choice_bias;   // [count]; may be NULL
    Activation activation;
    struct {
        const Matrix *gate, *up, *down; // all NULL for none; the width and the layouts are its own
    } shared;
    Rows *output; // ROWS_RESIDUAL rows, other than the input, that are set to y. If NULL, y is added to the input
} Moe;

// What is added to the position of an image's row, for pair i.
typedef enum {
    ROPE_ONE_AXIS,    // nothing
    ROPE_INTERLEAVED, // by i % 3: nothing, its `down`, or its `across`
    ROPE_HALVES,      // its `down` in the first half of the pairs, and its `across` in the second
} RopeAxes;

// Rotates pair i of a head by the f32 product position * frequencies[i], and multiplies it by `magnitude`.
typedef struct {
    const Vector *frequencies;
    int pair_count;      // dimensions from 2 * pair_count on are left alone
    bool adjacent_pairs; // (2i, 2i + 1) rather than (i, i + pair_count)
    float magnitude;
    RopeAxes axes;
} Rope;

// Norms and rotates each query and key head, stores keys and values in the pages as 16-bit floats, and attends
// causally. Query head h reads KV head h / (query_heads / kv_heads).
typedef struct {
    int layer; // among the layers with its kind of state; set as the program is recorded
    int query_heads, kv_heads, head_size;
    float scale;
    bool gated; // each query head is followed by head_size gate values, and its result is times sigmoid(gate)
    Norm query_norm, key_norm, value_norm;
    Rope rope;
    Rows *queries;
    // These may be the same rows. Both are NULL in a layer that reads those of the last storing layer of its kind.
    Rows *keys, *values;
    Rows *output; // [query_heads * head_size]
    // A row sees no key this far behind it, or further; 0 for no limit. A model's layers that have a window keep their
    // keys and values in the window pages.
    int window;
    // NULL, or an indexer's choice. A row then sees only those blocks, and the positions after the last whole block.
    const Rows *blocks;
    // An image's row also sees the `rows_after` it. The window still counts back from its own position.
    bool sees_whole_images;

    // What drafters add.
    bool is_drafters; // `layer` is among the drafter's layers, which have their own part of a page
    bool is_lent;     // it has no keys, and reads the model's last layer of its kind from a draft step
    bool only_stores; // the keys and values; there are no queries and no output
    bool sees_ahead;  // a row also attends to the later rows of its span, which has at most 16
} Attention;

enum { INDEX_HEADS = 4, INDEX_HEAD_SIZE = 128, INDEX_BLOCK = 4 };

// Chooses the blocks of INDEX_BLOCK positions that each row attends to. A block is whole from its last position on.
// Its key is then the mean of its positions' keys, normed, rotated as its first position is, and kept in the page as
// 16-bit floats. With each query head normed and rotated:
//
//     score[block] = the sum over the heads of max(query . key[block], 0)
//
// A row chooses the whole blocks with the highest scores, as many as `blocks` is wide. Ties go to the earlier block.
typedef struct {
    int layer; // among the model's indexers, or the drafter's; set as the program is recorded
    bool is_drafters;
    Norm query_norm, key_norm;
    Rope rope;
    Rows *queries, *keys; // ROWS_PROJECTED. An op that only stores keys has no queries and no blocks
    Rows *blocks;         // ROWS_PROJECTED: the chosen blocks' numbers, in ascending order
} Indexer;

PORTABLE_INLINE int index_whole_blocks(int position) {
    return (position + 1) / INDEX_BLOCK;
}

// How many positions a row attends to, if it chooses at most `most` blocks.
PORTABLE_INLINE int index_seen_count(int position, int most) {
    return MIN(index_whole_blocks(position), most) * INDEX_BLOCK + (position + 1) % INDEX_BLOCK;
}

// The block in place `slot` among those that a row sees. After the chosen ones comes the one that is not whole yet.
PORTABLE_INLINE int index_seen_block(const float *chosen, int most, int position, int slot) {
    int whole = index_whole_blocks(position);
    return slot < MIN(whole, most) ? (int)chosen[slot] : whole;
}

enum { DELTA_HEAD_SIZE = 128, DELTA_CONV_WIDTH = 4 };

// Gated DeltaNet. qkv passes a depthwise causal convolution and SiLU; q and k heads are divided by
// sqrt(sum(x^2) + 1e-6), and q by sqrt(DELTA_HEAD_SIZE) too. Then, token by token, for each value head:
//
//     S *= exp(decay_rate * softplus(a + decay_bias))
//     S += sigmoid(b) * (v - S k) k^T
//     output = output_norm(S q) * silu(z), or times sigmoid(z)
typedef struct {
    int layer; // among the delta layers; set as the program is recorded
    int key_heads, value_heads;
    bool tiled_heads;          // value head h uses key head h % key_heads, not h / (value_heads / key_heads)
    const Vector *convolution; // [channel][DELTA_CONV_WIDTH], oldest tap first
    const Vector *decay_rate;  // [value_heads], negative
    const Vector *decay_bias;  // [value_heads]
    Norm output_norm;          // [DELTA_HEAD_SIZE]
    Rows *qkv;                 // [q: key_heads | k: key_heads | v: value_heads] heads
    Rows *z;                   // [value_heads * DELTA_HEAD_SIZE]
    Rows *a, *b;               // [value_heads]
    Rows *output;              // [value_heads * DELTA_HEAD_SIZE]
    bool gates_by_sigmoid;
} DeltaRule;

typedef struct {
    int heads, head_size;
    int groups, state_size; // head h reads the B and the C of group h / (heads / groups)
} MambaShape;

// Mamba-2. x, B and C pass a depthwise causal convolution, with a bias, and SiLU. Then, token by token, for each head,
// whose S is [head_size][state_size]:
//
//     step = softplus(dt + step_bias)
//     S = exp(decay_rate * step) * S + (step * x) B^T
//     y = (S C + skip * x) * silu(z)
//
// The output is y, with the heads of each group normed together.
typedef struct {
    int layer; // among the recurrent layers; set as the program is recorded
    MambaShape shape;
    const Vector *convolution;                   // [channel][DELTA_CONV_WIDTH], oldest tap first
    const Vector *convolution_bias;              // [channel]
    const Vector *decay_rate, *step_bias, *skip; // [heads]; the rates are negative
    Norm output_norm;                            // [heads * head_size]
    Rows *input;                                 // [z | x | B | C | dt]
    Rows *output;                                // [heads * head_size]
} Mamba;

// logits = matrix * norm(input), for the rows that sample; then the samples.
typedef struct {
    Norm norm;
    const Matrix *matrix;
    const Rows *features; // NULL, or ROWS_PROJECTED rows that a sample may ask for
    float cap;            // if not 0, the raw logits are cap * tanh(matmul / cap)
} Head;

// Moves ROWS_RESIDUAL rows into columns of wider ones: to[first_column + i] = norm(from)[i].
typedef struct {
    const Rows *from; // NULL fills all of `to` with zeros
    Norm norm;
    Rows *to;
    int first_column;
} RowCopy;

enum { MIX_GROUP = 16 };

// Mixes each row with the one before it in its span (zeros before the first), by weights that vary by row. With
// x = norm(input), g = c / MIX_GROUP, and `kernels` as [side 2][tap 2][width / MIX_GROUP]:
//
//     y[row][c] = sum over tap of (base[side][tap][c] + kernels[row][side][tap][g]) * x[row - tap][c]
//
// Side 0 sets output = y, and side 1 adds y to it.
typedef struct {
    const Rows *input; // ROWS_RESIDUAL, as is the output, which is other rows
    Norm norm;
    const Rows *kernels; // ROWS_PROJECTED, and left as they are
    const Vector *base;  // [side 2][tap 2][width]
    int side;
    Rows *output;
} RowMix;

// A model with residual streams has this many side by side in one ROWS_RESIDUAL row. Their norms take each stream by
// itself, with weights that span the row and are never NULL.
enum { STREAM_COUNT = 4 };

// output = norm(streams) / STREAM_COUNT, and shares[s][t] = inject[t][s] . output[s].
typedef struct {
    const Rows *streams;
    Norm norm;
    const Vector *inject; // [STREAM_COUNT][the streams' width]; NULL along with the shares
    Rows *shares;         // ROWS_PROJECTED
    Rows *output;         // ROWS_OPERAND
} StreamNorm;

// output = the sum over s of scales[s] * streams[s] * sigmoid(gates[s]).
typedef struct {
    const Rows *streams; // these may be the ROWS_OPERAND rows of a StreamNorm, and all others are ROWS_RESIDUAL
    const Rows *gates;   // NULL for none
    float scales[STREAM_COUNT];
    Rows *output;
} StreamRead;

// streams[t] += branch * 2 * sigmoid(the sum over s of shares[s][t]). NULL shares count as zeros.
typedef struct {
    const Rows *branch, *shares;
    Rows *streams;
} StreamWrite;

enum { NGRAM_TAPS = 4, NGRAM_DILATION = 3 };
#define NGRAM_MATCH_MIN 1e-6F

// Adds what a row's n-grams say to the streams. For each stream s of width w, with zeros before position 0:
//
//     match = key_norm(keys)[s] . query_norm(streams)[s] / sqrt(w)
//     gated[s] = value * sigmoid(sign(match) * sqrt(max(|match|, NGRAM_MATCH_MIN)))
//     streams += gated + silu(the causal, depthwise and dilated convolution of convolution_norm(gated))
typedef struct {
    Rows *keys; // ROWS_RESIDUAL, as all are. They are overwritten
    const Rows *value;
    Norm key_norm, query_norm, convolution_norm;
    const Vector *convolution; // [channel][NGRAM_TAPS], oldest tap first
    Rows *streams;
} NgramMix;

// In place, on ROWS_RESIDUAL rows: x += input_bias, and then x = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight +
// bias. The first bias is that of the matmul that was last added to the rows.
typedef struct {
    const Vector *input_bias; // may be NULL
    const Vector *weight, *bias;
    float epsilon;
    Rows *normed; // NULL, or other ROWS_RESIDUAL rows that take the second result, so that x only gains the first bias
} LayerNorm;

enum { LOOKUP_TAPS = 4 };

// Adds learned positions to ROWS_RESIDUAL rows. In the order of k, for k below LOOKUP_TAPS:
//
//     output += taps[2 * k + 1] * table[taps[2 * k]]
typedef struct {
    const Vector *table; // [entry][the output's width]
    const Rows *taps;    // ROWS_RESIDUAL. An index is a whole number, and is clamped to the table
} RowLookup;

// output = min(max(x, low), high), where x is the input, or with gates ACTIVATION_GELU_TANH(gates) * input. The rows
// have one width and any roles, and the output may be the input.
typedef struct {
    float low, high;   // may be infinite
    const Rows *gates; // NULL, or ROWS_RESIDUAL rows
} RowClamp;

// Hands ROWS_RESIDUAL rows to the host and back, in the middle of a step. `function` runs once, on the thread that
// submitted the step, and may run a step of another back end. If it fails, so does the step. A call that neither reads
// nor writes is a pause, in which other back ends' steps may have the device.
typedef struct {
    Rows *rows;
    bool reads, writes; // `values`, which is [row of the step][width]
    bool (*function)(void *context, float *values, Error *error);
    void *context;
} HostCall;

// As a host call's function, for values that follow from the step itself.
typedef bool StepFunction(void *context, const Step *step, float *values, Error *error);

typedef enum {
    // The heavy ops, which each back end tunes by hand.
    OP_EMBED,         // output = the tokens' rows of `matrix`
    OP_PROJECT,       // of the input, by `projection`
    OP_PROJECT_GATED, // of the input, by `gated`
    OP_PROJECT_ADD,   // output += matrix * input
    OP_PROJECT_SET,   // output = matrix * input
    OP_MIX_EXPERTS,   // of the input, by `moe`. The output is the MoE's, or else the input
    OP_ATTEND,
    OP_DELTA_RULE,
    OP_MAMBA,
    OP_SAMPLE, // of the input, by `head`

    // The row ops, from which a family or a drafter builds what is particular to it.
    OP_SUM,
    OP_COPY,
    // As a copy, but from the position before each row's: `from`'s previous row, or for a span's first row the ring's
    // slot, or at position 0 zeros.
    OP_SHIFT,
    OP_RECALL,     // as a copy, in spans of one row, from the ring's slot for that row's own position
    OP_STORE_RING, // puts each span's last RING_POSITIONS input rows into the ring in the drafter's part of its state
    OP_MIX,

    // The ops of models with residual streams, sparse attention and n-grams.
    OP_INDEX,
    OP_NORM_STREAMS, // the next op is a matmul of its output
    OP_READ_STREAMS,
    OP_WRITE_STREAMS,
    OP_MIX_NGRAMS,
    OP_SILU, // of the input, which is ROWS_RESIDUAL, into the output, which is ROWS_OPERAND

    // The ops of encoders, whose spans are whole sequences and leave no state.
    OP_PROJECT_GELU, // as OP_PROJECT, but into ROWS_OPERAND rows, and each output x becomes x * (1 + erf(x / sqrt(2)))
                     // / 2
    OP_ATTEND_SPANS, // as OP_ATTEND, but within each span, which has no pages; with `sees_ahead`, of any length
    OP_LAYER_NORM,   // of the output, by `layer_norm`

    // The ops of images.
    OP_PLACE_IMAGES, // each row of the output, which is ROWS_RESIDUAL, that has ImageRow.values becomes those
    OP_LOOK_UP,      // into the output, by `lookup`
    OP_CLAMP,        // of the input into the output, by `clamp`
    // Begins a projector: output[row] = input[n * row] to input[n * row + n - 1], side by side, where the output is n
    // times as wide. Both are ROWS_RESIDUAL, and the input is as the vision step left it.
    OP_FOLD,

    OP_CALL_HOST, // the input is its rows if it reads them, and the output is if it writes them
    OP_KIND_COUNT,
} OpKind;

typedef struct {
    OpKind kind;
    const Rows *input; // these two are NULL unless the kind's comment names them
    Rows *output;
    union {
        const Matrix *matrix;
        Projection projection;
        GatedProjection gated;
        Moe moe;
        Attention attention;
        DeltaRule rule;
        Mamba mamba;
        Head head;
        RowSum sum;
        RowCopy copy;
        RowMix mix;
        Indexer indexer;
        StreamNorm stream_norm;
        StreamRead stream_read;
        StreamWrite stream_write;
        NgramMix ngrams;
        LayerNorm layer_norm;
        RowLookup lookup;
        RowClamp clamp;
        HostCall host;
    };
    StepFunction *step_function; // NULL, or what a host call runs in place of its own function
} Op;

static inline bool host_call_run(const Op *op, const Step *step, float *values, Error *error) {
    return op->step_function ? op->step_function(op->host.context, step, values, error)
                             : op->host.function(op->host.context, values, error);
}

// A model's forward pass runs once, at load, and computes nothing: each call below records an op, with a copy of its
// parameters. program/workload.h makes the recording a program.
typedef struct Pass Pass;
typedef void Forward(const void *model, Pass *pass);

void op_embed(Pass *pass, const Matrix *table, Rows *residual);
void op_project(Pass *pass, const Rows *residual, const Projection *projection);
void op_project_gated(Pass *pass, const Rows *residual, const GatedProjection *projection);
void op_project_add(Pass *pass, const Rows *operand, const Matrix *matrix, Rows *residual);
void op_project_set(Pass *pass, const Rows *operand, const Matrix *matrix, Rows *residual);
void op_mix_experts(Pass *pass, Rows *residual, const Moe *moe);
void op_attend(Pass *pass, const Attention *attention);
void op_delta_rule(Pass *pass, const DeltaRule *rule);
void op_mamba(Pass *pass, const Mamba *mamba);
void op_sample(Pass *pass, const Rows *residual, const Head *head);
void op_sum(Pass *pass, const RowSum *sum);
void op_copy(Pass *pass, const RowCopy *copy);
void op_shift(Pass *pass, const RowCopy *copy);
void op_recall(Pass *pass, const RowCopy *copy);
void op_store_ring(Pass *pass, const Rows *residual);
void op_mix(Pass *pass, const RowMix *mix);
void op_index(Pass *pass, const Indexer *indexer);
void op_norm_streams(Pass *pass, const StreamNorm *norm);
void op_read_streams(Pass *pass, const StreamRead *read);
void op_write_streams(Pass *pass, const StreamWrite *write);
void op_mix_ngrams(Pass *pass, const NgramMix *mix);
void op_silu(Pass *pass, const Rows *residual, Rows *operand);
void op_project_gelu(Pass *pass, const Rows *residual, const Projection *projection);
void op_attend_spans(Pass *pass, const Attention *attention);
void op_layer_norm(Pass *pass, Rows *residual, const LayerNorm *norm);
void op_place_images(Pass *pass, Rows *residual);
void op_look_up(Pass *pass, const RowLookup *lookup, Rows *residual);
void op_clamp(Pass *pass, const Rows *input, RowClamp clamp, Rows *output);
void op_fold(Pass *pass, const Rows *patches, Rows *tokens);
void op_call_host(Pass *pass, const HostCall *call);
void op_fill_on_host(Pass *pass, Rows *residual, StepFunction *function, void *context);
