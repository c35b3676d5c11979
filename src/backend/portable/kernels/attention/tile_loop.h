// Runs a tile of queries of one KV head over its segments, a batch of keys at a time. The kernel that includes this has
// the two products and holds the sums. It defines score_quad, set_score_quad, begin_tile, score_batch, clear_sums,
// rescale_sums, accumulate_batch and store_sums.
//
// A query's bits depend on nothing else in the tile: a key that it does not see has a weight of zero and a finite value,
// and its reference moves only for its own scores.

// A new reference puts the greatest weight near 2^6, and holds until a weight would pass 2^15. That keeps small weights
// within f16's normal range, and makes rescaling rare.
#define HEADROOM 6.0f
#define WEIGHT_EXPONENT_MAX 15.0f

// Where a batch's keys are. Those of a sparse span lie in many pages, so it gets their offset within each.
Address batch_block(Span span, uint kv_head, uint key) {
    if (IS_SPARSE != 0u) return Address(args.layer_offset + 2u * kv_head * BLOCK_BYTES);
    return key_block(span, args.flags, args.layer_offset, kv_head, key);
}

// Keys past the span's last repeat it.
void fetch_chosen(INOUT(Fetched) fetched, Span span, Address offset, uint first_key) {
    UNROLL for (uint i = 0u; i < THREAD_CHUNKS; i++) {
        uint chunk = (i * THREADS + thread_index) % BATCH_CHUNKS, seen = min(first_key + chunk / VECTOR_CHUNKS, span.first_position);
        bool is_chosen = seen / BLOCK_KEYS < span.tentative_count;
        float chosen = load_float(span.journal, is_chosen ? seen / BLOCK_KEYS : 0u);
        uint key = (is_chosen ? uint(chosen) : span.unfolded_count) * BLOCK_KEYS + seen % BLOCK_KEYS;
        Address block = load_address(span.pages, key / PAGE_KEYS) + offset;
        fetched.chunks[i] = load_uvec4(block, key % PAGE_KEYS * VECTOR_CHUNKS + chunk % VECTOR_CHUNKS);
        if (KV_BITS != 16u) fetched.scales[i] = load_ushort(block + Address(PAGE_KEYS * VECTOR_BYTES), key % PAGE_KEYS);
    }
}

void fetch(INOUT(Fetched) fetched, Span span, Address block, uint first_key) {
    if (IS_SPARSE != 0u) {
        fetch_chosen(fetched, span, block, first_key);
        return;
    }
    Address batch = block + Address(first_key % PAGE_KEYS * VECTOR_BYTES + thread_index % BATCH_CHUNKS * 16u);
    UNROLL for (uint i = 0u; i < THREAD_CHUNKS; i++) {
        fetched.chunks[i] = load_uvec4(batch + Address(i * THREADS * 16u), 0u);
        uint key = first_key % PAGE_KEYS + (i * THREADS + thread_index) % BATCH_CHUNKS / VECTOR_CHUNKS;
        if (KV_BITS != 16u) fetched.scales[i] = load_ushort(block + Address(PAGE_KEYS * VECTOR_BYTES), key);
    }
}

uvec4 expand_octet(uvec4 chunk, uint part, uint scale) {
    uvec4 octet;
    UNROLL for (uint i = 0u; i < 4u; i++) {
        f16vec2 levels;
        // A byte under these high bits is the f16 of 1,024 more than it.
        if (KV_BITS == 8u)
            levels = halves_from_bits((chunk[(2u * part + i / 2u) % 4u] >> i % 2u * 8u & 0x00ff00ffu) | 0x64006400u) - halves_from_bits(0x64806480u);
        else
            levels = halves_from_bits(group.levels[KV_BITS == 4u ? chunk[part] >> 8u * i & 255u : 0u]);
        octet[i] = bits_from_halves(levels * halves_from_bits(scale * 0x10001u));
    }
    return octet;
}

void stage(Fetched fetched) {
    UNROLL for (uint i = 0u; i < THREAD_CHUNKS; i++) {
        uint index = i * THREADS + thread_index, at = index / VECTOR_CHUNKS * VECTOR_STRIDE + index % VECTOR_CHUNKS;
        if (KV_BITS == 16u) {
            group.vectors[at] = fetched.chunks[i];
        } else if (index < BATCH_CHUNKS) {
            UNROLL for (uint part = 0u; part < 16u / KV_BITS; part++)
                group.vectors[at + part * VECTOR_CHUNKS] = expand_octet(fetched.chunks[i], part, fetched.scales[i]);
        }
    }
}

// Values that the tile does not see may be any bytes, and a weight of zero would not hide a NaN.
void clear_unseen_values(uint batch, uint first_key, uint last_key) {
    if (batch >= first_key && batch + KEYS - 1u <= last_key) return;
    group_barrier();
    NO_UNROLL for (uint i = thread_index; i < KEYS * OCTETS; i += THREADS) {
        uint key = i / OCTETS;
        if (batch + key < first_key || batch + key > last_key) group.vectors[key * VECTOR_STRIDE + i % OCTETS] = uvec4(0u);
    }
}

// Makes weights of a query's scores, which it sees from `first_key` to `last_key`. The total is summed as one binary
// tree over the batch, however many lanes share it.
void weigh_batch(INOUT(vec2) weighting, uint batch, uint first_key, uint last_key) {
    uint query = thread_index / QUERY_LANES % QUERIES, first_octet = thread_index % QUERY_LANES * LANE_OCTETS;
    vec4 scores[2u * LANE_OCTETS];
    UNROLL for (uint i = 0u; i < 2u * LANE_OCTETS; i++) scores[i] = score_quad(query, 2u * first_octet + i) * args.score_scale;
    if (batch < first_key || batch + KEYS - 1u > last_key) {
        UNROLL for (uint i = 0u; i < 8u * LANE_OCTETS; i++) {
            uint key = batch + 8u * first_octet + i;
            if (key < first_key || key > last_key) scores[i / 4u][i % 4u] = 2.0f * NO_REFERENCE;
        }
    }
    vec4 tops = scores[0];
    UNROLL for (uint i = 1u; i < 2u * LANE_OCTETS; i++) tops = max(tops, scores[i]);
    float top = lanes_max(max(max(tops.x, tops.y), max(tops.z, tops.w)), QUERY_LANES);
    float reference = top - weighting.x > WEIGHT_EXPONENT_MAX ? ceil(top) - HEADROOM : weighting.x;
    float factor = weighting.x == NO_REFERENCE ? 1.0f : power_of_two(weighting.x - reference);

    float totals[LANE_OCTETS];
    bool writes = thread_index < QUERIES * QUERY_LANES;
    UNROLL for (uint i = 0u; i < LANE_OCTETS; i++) {
        vec4 low = exp2(scores[2u * i] - reference), high = exp2(scores[2u * i + 1u] - reference), both = low + high;
        totals[i] = (both.x + both.y) + (both.z + both.w);
        uvec4 halves = uvec4(bits_from_floats(low.x, low.y), bits_from_floats(low.z, low.w), bits_from_floats(high.x, high.y), bits_from_floats(high.z, high.w));
        if (writes) group.weights[query * WEIGHT_STRIDE + first_octet + i] = halves;
    }
    UNROLL for (uint i = 0u; i + 1u < LANE_OCTETS; i += 2u) totals[i] += totals[i + 1u];
    if (LANE_OCTETS == 4u) totals[0] += totals[2u % LANE_OCTETS];
    weighting = vec2(reference, weighting.y * factor + lanes_sum(totals[0], QUERY_LANES));
    if (writes && first_octet == 0u) set_score_quad(query, KEYS / 4u, vec4(factor));
}

void run() {
    Span span = load_span(args.spans, group_id.z);
    uint kv_head = group_id.y % args.kv_heads, query_count = span.row_count * args.group_size;
    uint tile_count = CEIL_DIV(query_count, QUERIES), tile = args.first_tile + group_id.x;
    if (!is_in_pass(span) || tile >= tile_count) return;
    uint first_query = (tile_count - 1u - min(tile, tile_count - 1u)) * QUERIES; // the last tiles have the most keys
    uint first_key = first_key_of(span, first_query / args.group_size);
    uint last_key = last_key_of(span, (min(first_query + QUERIES, query_count) - 1u) / args.group_size);
    uint own_first = segment_of(span, first_key), end = min(segment_of(span, last_key) + 1u, args.end_segment);
    uint begin = max(own_first, args.first_segment), index = group_id.y / args.kv_heads;
    if (begin + index >= end) return;

    // A query past the span's last sees what the last does, and is not stored.
    uint query = thread_index / QUERY_LANES, own = min(first_query + query % QUERIES, query_count - 1u), row = own / args.group_size;
    uint own_first_key = first_key_of(span, row), own_last_key = last_key_of(span, row);
    if (KV_BITS == 4u) {
        for (uint i = thread_index; i < 256u; i += THREADS) group.levels[i] = bits_from_floats(turbo4_level(i), turbo4_level(i >> 4));
    }
    begin_tile(args.prepared + Address(kv_head * args.query_lines + span.first_row * args.group_size + first_query) * Address(2u * HEAD_SIZE));
    group_barrier();

    bool is_chained = args.slot_count == 0u, is_fetched = false, is_real = first_query + query < query_count;
    bool owns_line = query < QUERIES && thread_index % QUERY_LANES == 0u;
    uint head = kv_head * args.group_size + own % args.group_size;
    vec2 merged = vec2(NO_REFERENCE, 0.0f);
    if (is_chained && begin > own_first && owns_line && is_real) merged = load_vec2(args.weightings, running_line(span, row, head));
    Fetched keys, values;
    Address block, next_block;
    NO_UNROLL for (; begin + index < end; index += args.segment_stride) {
        uint segment = is_chained ? begin + index : end - 1u - index; // a split pass starts its longest first
        uint batch = clamp(segment_start(span, segment), first_key, last_key) / KEYS * KEYS;
        uint last_batch = clamp(segment_start(span, segment + 1u) - 1u, first_key, last_key) / KEYS * KEYS;
        uint last_fetch = is_chained ? last_key / KEYS * KEYS : last_batch; // a chain fetches on into its next segment
        if (!is_fetched) {
            block = batch_block(span, kv_head, batch);
            next_block = batch_block(span, kv_head, min(batch + KEYS, last_fetch));
            fetch(keys, span, block, batch);
            if (LOOKS_AHEAD != 0u) fetch(values, span, block + Address(BLOCK_BYTES), batch);
        }
        is_fetched = is_chained;
        vec2 weighting = vec2(NO_REFERENCE, 0.0f);
        clear_sums();
        // Each fetch comes after the barrier that follows the last use of its registers, so that it can take those.
        NO_UNROLL for (; batch <= last_batch; batch += KEYS) {
            uint next = min(batch + KEYS, last_fetch);
            stage(keys);
            group_barrier();
            if (LOOKS_AHEAD != 0u)
                fetch(keys, span, next_block, next);
            else
                fetch(values, span, block + Address(BLOCK_BYTES), batch);
            block = next_block;
            score_batch();
            group_barrier();
            next_block = batch_block(span, kv_head, min(next + KEYS, last_fetch));
            stage(values);
            clear_unseen_values(batch, first_key, last_key);
            weigh_batch(weighting, batch, own_first_key, own_last_key);
            group_barrier();
            if (LOOKS_AHEAD != 0u)
                fetch(values, span, block + Address(BLOCK_BYTES), next);
            else
                fetch(keys, span, block, next);
            rescale_sums();
            accumulate_batch();
            group_barrier();
        }

        // A chained pass merges into the running sums. Each is read by the thread that wrote it.
        bool merges = is_chained && segment > own_first;
        if (owns_line) {
            uint line = is_chained ? running_line(span, row, head) : split_line(span, group_id.z, segment, row, head);
            if (!is_chained) merged = vec2(NO_REFERENCE, 0.0f);
            vec2 factors = merge_weightings(merged, weighting);
            if (is_real) store_vec2(args.weightings, line, merged);
            set_score_quad(query, KEYS / 4u, vec4(factors.x, factors.y, is_real ? float(line / 4096u) : -1.0f, float(line % 4096u)));
        }
        group_barrier();
        store_sums(merges);
    }
}
