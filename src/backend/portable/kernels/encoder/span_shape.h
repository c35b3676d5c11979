// The constants and the shared memory of attention within spans. A workgroup takes a tile of one head's queries, and each
// subgroup has some of its own. Four lanes share a query, and a lane has a query in each of its rounds.
#include "backend/portable/kernels/encoder/arguments.h"
#include "backend/portable/kernels/operand.h"
#include "backend/portable/kernels/spans.h"

CONSTANT(0, HEAD_SIZE, 72u);
CONSTANT(1, QUERIES, 64u); // at most twice KEYS

DERIVED uint KEYS = SPAN_BATCH_KEYS;
DERIVED uint OCTETS = SPAN_OCTETS(HEAD_SIZE);
DERIVED uint PARTS = CEIL_DIV(OCTETS, 4u); // of a head, of which each of a query's lanes has an octet
DERIVED uint SUBGROUP_QUERIES = QUERIES / SUBGROUPS;
DERIVED uint ROUNDS = CEIL_DIV(4u * SUBGROUP_QUERIES, SUBGROUP_SIZE);
DERIVED uint THREAD_CHUNKS = CEIL_DIV(2u * KEYS * OCTETS, THREADS);

// Each row in shared memory has 16 bytes more than it needs, which spreads the rows over the banks.
DERIVED uint VECTOR_STRIDE = OCTETS + 1u;
DERIVED uint SCORE_STRIDE = KEYS / 4u + 1u;
DERIVED uint WEIGHT_STRIDE = KEYS / 8u + 1u;

struct Shared {
    uvec4 vectors[2u * KEYS * VECTOR_STRIDE]; // f16: a batch's keys and then its values; at first, the queries
    uvec4 weights[QUERIES * WEIGHT_STRIDE];   // f16
#ifdef USES_TILES
    vec4 scores[QUERIES * SCORE_STRIDE];
#endif
};

#define OWN_QUERY(turn) (subgroup * SUBGROUP_QUERIES + ((turn) * SUBGROUP_SIZE + lane) / 4u % SUBGROUP_QUERIES)
