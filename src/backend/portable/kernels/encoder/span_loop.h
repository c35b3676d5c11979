// Runs one softmax for each query over its span's keys, a batch at a time from the first. Tiles begin where the span
// does, so nothing else in the step can change a bit.
//
// The kernel that includes this holds the sums, and for each round the thread's `octets` and `factors`. Its score_batch
// sets the octets to the scores of the lane's eight keys, and take_sums to its sums in one part of the head. It also
// defines begin_tile, accumulate_batch and rescale_sums, whose barrier makes the weights visible to the subgroup.

// A new reference puts the greatest weight near 2^6, and holds until a weight would pass 2^15. That keeps small weights
// within f16's normal range, and makes rescaling rare.
#define HEADROOM 6.0f
#define WEIGHT_EXPONENT_MAX 15.0f
#define UNSEEN -1e30f

uvec4 fetched[THREAD_CHUNKS];
float references[ROUNDS], totals[ROUNDS]; // weights are 2^(score - reference), and a total is of the lane's own

// The upper half of the vectors come from one head and the lower half from another. A row past the last repeats it.
void fetch(Address upper, uint upper_row, Address lower, uint lower_row, uint last_row) {
    UNROLL for (uint i = 0u; i < THREAD_CHUNKS; i++) {
        uint chunk = i * THREADS + thread_index, vector = chunk / OCTETS;
        uint row = vector < KEYS ? upper_row + vector : lower_row + vector - KEYS;
        fetched[i] = load_uvec4(vector < KEYS ? upper : lower, min(row, last_row) * OCTETS + chunk % OCTETS);
    }
}

void stage() {
    UNROLL for (uint i = 0u; i < THREAD_CHUNKS; i++) {
        uint chunk = i * THREADS + thread_index;
        if (chunk < 2u * KEYS * OCTETS) group.vectors[chunk / OCTETS * VECTOR_STRIDE + chunk % OCTETS] = fetched[i];
    }
    group_barrier();
}

void weigh(uint turn, uint batch, uint last_key) {
    vec4 low = octets[2u * turn] * args.score_scale, high = octets[2u * turn + 1u] * args.score_scale;
    uint key = batch + lane % 4u * 8u;
    if (key + 7u > last_key) {
        UNROLL for (uint i = 0u; i < 4u; i++) {
            if (key + i > last_key) low[i] = UNSEEN;
            if (key + 4u + i > last_key) high[i] = UNSEEN;
        }
    }
    vec4 tops = max(low, high);
    float top = lanes_max(max(max(tops.x, tops.y), max(tops.z, tops.w)), 4u);
    factors[turn] = 1.0f;
    if (batch == 0u || top - references[turn] > WEIGHT_EXPONENT_MAX) {
        if (batch != 0u) factors[turn] = exp2(references[turn] - (top - HEADROOM));
        references[turn] = top - HEADROOM;
    }
    low = exp2(low - references[turn]);
    high = exp2(high - references[turn]);
    vec4 both = low + high;
    totals[turn] = fma(totals[turn], factors[turn], (both.x + both.y) + (both.z + both.w));
    group.weights[OWN_QUERY(turn) * WEIGHT_STRIDE + lane % 4u] =
        uvec4(bits_from_floats(low.x, low.y), bits_from_floats(low.z, low.w), bits_from_floats(high.x, high.y), bits_from_floats(high.z, high.w));
}

Address head_of(Span span, uint index) {
    return args.prepared + Address(index * args.row_count + span.first_row) * Address(16u * OCTETS);
}

void store_part(Span span, uint first_query, uint part) {
    if (part >= PARTS) return;
    take_sums(part);
    uint records = CEIL_DIV(args.query_heads * HEAD_SIZE, RECORD_COLUMNS);
    UNROLL for (uint i = 0u; i < 2u * ROUNDS; i++) {
        uint query = first_query + OWN_QUERY(i / 2u), dimension = 32u * part + lane % 4u * 8u + i % 2u * 4u;
        if (query < span.row_count && dimension < HEAD_SIZE)
            store_operand4(args.results, records, span.first_row + query, group_id.y * HEAD_SIZE + dimension, octets[i] * factors[i / 2u]);
    }
}

void run() {
    Span span = load_span(args.spans, group_id.z);
    uint tile_count = CEIL_DIV(span.row_count, QUERIES), tile = args.first_tile + group_id.x, last_row = span.row_count - 1u;
    if (tile >= tile_count) return;
    uint first_query = (tile_count - 1u - min(tile, tile_count - 1u)) * QUERIES; // the last tiles may have the most keys
    uint last_key = args.sees_ahead != 0u ? last_row : min(first_query + QUERIES - 1u, last_row);
    uint kv_head = group_id.y / (args.query_heads / args.kv_heads);
    Address queries = head_of(span, group_id.y), keys = head_of(span, args.query_heads + kv_head);
    Address values = head_of(span, args.query_heads + args.kv_heads + kv_head);
#ifdef USES_TILES
    fetch(queries, first_query, queries, first_query + KEYS, last_row);
    stage();
#endif
    begin_tile(queries, first_query, last_row);
    UNROLL for (uint turn = 0u; turn < ROUNDS; turn++) references[turn] = totals[turn] = 0.0f;

    fetch(keys, 0u, values, 0u, last_row);
    NO_UNROLL for (uint batch = 0u; batch <= last_key; batch += KEYS) {
        group_barrier();
        stage();
        fetch(keys, batch + KEYS, values, batch + KEYS, last_row);
        score_batch();
        UNROLL for (uint turn = 0u; turn < ROUNDS; turn++)
            weigh(turn, batch, args.sees_ahead != 0u ? last_row : min(first_query + OWN_QUERY(turn), last_row));
        rescale_sums();
        accumulate_batch();
    }
    UNROLL for (uint turn = 0u; turn < ROUNDS; turn++) factors[turn] = 1.0f / lanes_sum(totals[turn], 4u);
    store_part(span, first_query, 0u);
    store_part(span, first_query, 1u);
    store_part(span, first_query, 2u);
    store_part(span, first_query, 3u);
}
