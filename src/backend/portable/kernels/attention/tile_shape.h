// The constants and the shared memory of the kernels that run a tile of queries over segments of keys.
#include "backend/portable/kernels/attention/arguments.h"
#include "backend/portable/kernels/spans.h"

CONSTANT(0, HEAD_SIZE, 256u);
CONSTANT(1, KV_BITS, 16u);
CONSTANT(2, QUERIES, 64u);    // of a tile; a span's queries for a KV head are numbered row * group_size + head in the group
CONSTANT(3, LOOKS_AHEAD, 0u); // a whole batch's keys and values are on their way, and not only one of the two
CONSTANT(5, IS_SPARSE, 0u);   // the spans are those of sparse_spans.comp

#include "backend/portable/kernels/attention/pages.h"

DERIVED uint KEYS = BATCH_KEYS(HEAD_SIZE);
DERIVED uint OCTETS = HEAD_SIZE / 8u;

// Each row in shared memory has 16 bytes more than it needs, which spreads the rows over the banks.
DERIVED uint VECTOR_STRIDE = OCTETS + 1u;
DERIVED uint SCORE_STRIDE = KEYS / 4u + 1u;
DERIVED uint WEIGHT_STRIDE = KEYS / 8u + 1u;

DERIVED uint BATCH_CHUNKS = KEYS * VECTOR_CHUNKS;
DERIVED uint THREAD_CHUNKS = CEIL_DIV(BATCH_CHUNKS, THREADS);
DERIVED uint QUERY_LANES = MIN(THREADS / QUERIES, KEYS / 8u); // that share a query's softmax
DERIVED uint LANE_OCTETS = KEYS / 8u / QUERY_LANES;

struct Shared {
    uvec4 vectors[KEYS * VECTOR_STRIDE];    // f16: a batch's keys, and then its values
    uvec4 weights[QUERIES * WEIGHT_STRIDE]; // f16
#ifdef USES_TILES
    vec4 scores[MAX(QUERIES * SCORE_STRIDE, 64u)];
#else
    float scores[4u * QUERIES * SCORE_STRIDE];
#endif
    uint levels[KV_BITS == 4u ? 256u : 1u]; // the two f16 levels of each byte of codes
};

// A thread's share of a batch's keys or values, as the page has it.
struct Fetched {
    uvec4 chunks[THREAD_CHUNKS];
    uint scales[THREAD_CHUNKS];
};

// The spare 16 bytes of a query's scores carry a note from its softmax to the threads that hold its sums. Within a
// segment, x is their factor. At its end, x and y are the factors of the running sums and of these, and z and w are the
// high and low parts of their line; z is negative for a query that is not stored.
#define NOTE(query) score_quad(query, KEYS / 4u)
#define NOTED_SUMS(note) sums_of(uint(max((note).z, 0.0f)) * 4096u + uint((note).w))
