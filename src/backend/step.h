// One step: a ragged batch of rows (sequence, position, token), and the tokens to sample from their logits.
// Prefill and decode are the same step with other row counts.
#pragma once

#include "base/common.h"

enum {
    PAGE_TOKENS = 64, // positions in a page of KV
    TOP_TOKENS_MAX = 20,
    TENTATIVE_ROWS_MAX = 15,
    RING_POSITIONS = 32, // a ring keeps position p in slot p % RING_POSITIONS, so old and new tentative rows never meet
    KEY_WEIGHT_REACH = 6,
    INLINE_SNAPSHOTS_MAX = 6,
    INLINE_SNAPSHOT_ROWS_MIN = RING_POSITIONS,
};

// Back-end memory that belongs to a sequence. Its layout is the back end's own.
typedef struct Slab Slab;

typedef enum {
    SLAB_PAGE,    // the keys and values of PAGE_TOKENS positions, for every attention layer that sees all before it
    SLAB_STATE,   // what cannot rewind: the recurrent and convolution state of every delta layer
    SLAB_WINDOW,  // as a page, for the attention layers that have a window
    SLAB_JOURNAL, // a ring of what the delta layers need to fold tentative rows into a state later
} SlabKind;

// A snapshot in passing: `state` is set to what the span's would be if the span had only this many rows.
typedef struct {
    int row_count;
    Slab *state;
} InlineSnapshot;

// What a row has of an image. A token's is all zeros.
typedef struct {
    const float *values; // the row itself, in host memory, for OP_PLACE_IMAGES
    int down, across;    // its place in the image's grid, for a Rope with axes
    int rows_after;      // that the image has; all in the span if a layer `sees_whole_images`
} ImageRow;

// Consecutive rows of one sequence. A sequence appears at most once in a step.
typedef struct {
    const int32_t *tokens;
    int row_count;
    int first_position;
    // pages[p / PAGE_TOKENS] holds position p, up to the last row's. A step writes only its rows' positions, and what
    // lies past the last row may be any bytes. Spans may share the pages that they only read.
    Slab *const *pages;
    // Indexed and shared as `pages` are. Only those that hold a row, or one of the `window - 1` positions before the
    // first, are there; the other entries may be anything. NULL if no layer has a window.
    Slab *const *window_pages;
    // NULL, or for each row the position that it is rotated to in place of its own, after a sparse prefill or an
    // image with a grid.
    const int32_t *rotations;
    const ImageRow *image_rows; // one for each row, or NULL if all are tokens
    // Stands before the first row, and is advanced past the last. At position 0 it counts as zero, whatever it holds.
    // NULL if the model has no delta layers.
    Slab *state;
    int sample_count; // how many of the last rows sample a token

    // Drafts. The last `tentative_count` rows (never all) are computed like any other, but the state is not advanced
    // over them: they go to the journal. The next span of the sequence says how many were kept as its `unfolded_count`:
    // its state stands that many positions before its first row, and those are folded in first, with the bits they
    // would have had. Without delta layers neither count matters.
    int tentative_count, unfolded_count;
    Slab *journal; // may be NULL if both are 0

    // In ascending order, from INLINE_SNAPSHOT_ROWS_MIN rows on and before the span's end. Only without unfolded
    // or tentative rows.
    const InlineSnapshot *snapshots;
    int snapshot_count;

    // For a model that looks up n-grams: the tokens before the first row, latest first, as far as there are any, and
    // how many of those after the last row `tokens` already has, so that their n-grams can be fetched ahead.
    int32_t previous_tokens[2];
    int upcoming_count;
} Span;

// logit = (logit > 0 ? logit / penalty : logit * penalty) + bias
typedef struct {
    int32_t token;
    float penalty, bias;
} LogitEdit;

// How one row's token is sampled. In order: edits, mask, temperature, top-k, top-p, min-p, and then the greatest
// logit + gumbel_noise(seed, position of the sampled token, token id). Wherever logits tie, the lower id comes first.
typedef struct {
    const LogitEdit *edits; // of distinct tokens; bias may be -INFINITY
    int edit_count;
    const uint32_t *allowed; // bit t % 32 of word t / 32 allows token t; NULL allows all
    float temperature;       // 0 takes the greatest logit
    int top_k;               // 0 keeps all
    float top_p;             // keeps the fewest likeliest tokens whose share reaches this; 1 keeps all
    float min_p;             // keeps tokens at least this share as likely as the likeliest; 0 keeps all
    uint64_t seed;
    bool wants_logprobs;
    int top_count;     // with wants_logprobs, up to TOP_TOKENS_MAX
    float *raw_logits; // NULL, or where to copy the row's logits
    float *features;   // NULL, or where to copy the row of the head's `features`
} Sample;

typedef struct {
    int32_t token;
    float logprob; // of the raw logits, before any edit or temperature
} ScoredToken;

enum {
    SAMPLED_NOT_FINITE = -1,      // a raw logit was NaN or infinite
    SAMPLED_NOTHING_ALLOWED = -2, // edits and mask left no token
};

typedef struct {
    ScoredToken chosen;              // the token may be a SAMPLED_ code; logprobs are set only if wanted
    ScoredToken top[TOP_TOKENS_MAX]; // likeliest first
} Sampled;

// A model has at most one program of each kind.
typedef enum {
    PROGRAM_MAIN,
    // The drafter's. It ends in a sample, has at most 16 rows a span, and leaves the model's own KV and state alone.
    PROGRAM_DRAFT,
    PROGRAM_DRAFT_COMMON, // the same, with a head of only the common tokens
    PROGRAM_ENCODE,       // of a model that embeds or reranks, and has no other. Each span is a whole input
    // A tower has these two, on a back end of its own. Their steps have one span, with no tokens and no slabs.
    PROGRAM_VISION,    // its rows are an image's patches
    PROGRAM_PROJECTOR, // its rows are the image's tokens. It follows a vision step, whose rows keep their contents
    PROGRAM_COUNT,
} ProgramKind;

static inline bool program_drafts(ProgramKind kind) {
    return kind == PROGRAM_DRAFT || kind == PROGRAM_DRAFT_COMMON;
}

typedef struct {
    const Span *spans;
    int span_count;
    int row_count;         // over all spans
    const Sample *samples; // in row order
    Sampled *sampled;      // receives one result a sample
    int sample_count;
    ProgramKind program;
    // Runs only the program's last op, the sample, on the rows that the last whole step left. The spans are that
    // step's, of which the last may be cut short and those after it left out. They have other sample counts, and no
    // slabs.
    bool is_head_only;
    // NULL, or a run of that program's ops to be run in place of all. Only on a back end that is no device.
    const struct Program *stage;
    // NULL, or in a step of one row with f16 KV, where to put a weight for each position up to the row's. Each head's
    // softmax is averaged over KEY_WEIGHT_REACH keys on either side, and this is the greatest over all heads of the
    // layers without a window. Only for a workload that weighs keys, on a back end without parts.
    float *key_weights;
} Step;
