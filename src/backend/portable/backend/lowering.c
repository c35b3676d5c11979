#include "backend/portable/backend/lowering.h"

#include "backend/portable/encoder/span_attention.h"
#include "backend/portable/sample.h"

#include <stdlib.h>

enum { QUAD = 4 }; // kernels read and write f32 rows this many columns at a time

typedef struct {
    Portable *portable;
    const Workload *workload;
    const SlabSizes *slabs;
    size_t scratch_bytes; // the most that any op needs
    StreamUse *last_use;  // in this program
    Error *error;
} Lowerer;

Rows *portable_rows_create(GpuBackend *backend, RowsRole role, int width, Error *error) {
    if (role == ROWS_RESIDUAL && width % QUAD != 0)
        return FAIL_NULL(error, STATUS_UNSUPPORTED, "the GPU kernels need a hidden size that %d divides, not %d", QUAD,
                         width);
    Portable *portable = (Portable *)backend;
    Rows *rows = ARENA_NEW(&backend->gpu.arena, Rows, 1);
    if (!rows) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *rows = (Rows){.role = role, .width = width, .next = portable->rows};
    return portable->rows = rows;
}

// Scratch starts as zeros, which is what an operand's padding must hold, since no kernel writes it.
static bool allocate_rows(Portable *portable, Error *error) {
    for (Rows *rows = portable->rows; rows; rows = rows->next) {
        rows->capacity = workload_row_capacity(&portable->backend.workload, rows);
        uint32_t count = (uint32_t)rows->capacity;
        size_t size = rows->role == ROWS_OPERAND ? portable_operand_bytes(count, (uint32_t)rows->width)
                                                 : sizeof(float) * count * (size_t)rows->width;
        if (!gpu_backend_scratch(&portable->backend, size, &rows->memory, error)) return false;
    }
    return true;
}

static bool upload_codebooks(Portable *portable, Error *error) {
    GpuBackend *backend = &portable->backend;
    uint16_t *table = malloc(CODEBOOKS_BYTES);
    if (!table) return FAIL_NO_MEMORY(error);
    portable_codebooks(table);
    GpuMemory memory;
    bool ok = gpu_backend_scratch(backend, CODEBOOKS_BYTES, &memory, error) &&
              upload_bytes(&backend->uploader, memory, table, error);
    portable->codebooks = memory.address;
    free(table);
    return ok;
}

static size_t page_bytes(KvType kv_type, int layers, int kv_heads, int head_size) {
    return (size_t)layers * attention_layer_bytes(kv_type, (uint32_t)kv_heads, (uint32_t)head_size);
}

// Only the layers that see all positions have lossy KV.
static SlabSizes lay_out_slabs(const Workload *w, KvType kv_type) {
    uint32_t key_heads = (uint32_t)w->delta_key_heads, value_heads = (uint32_t)w->delta_value_heads;
    SlabSizes sizes = {
        .drafter_bytes = {
            [SLAB_PAGE] = page_bytes(KV_F16, w->drafter.attention_layers, w->drafter.kv_heads, w->drafter.head_size),
            [SLAB_STATE] = sizeof(float) * RING_POSITIONS * (size_t)w->drafter.ring_width,
        }};
    sizes.bytes[SLAB_PAGE] =
        page_bytes(kv_type, w->attention_layers, w->kv_heads, w->head_size) + sizes.drafter_bytes[SLAB_PAGE];
    sizes.bytes[SLAB_WINDOW] = page_bytes(KV_F16, w->window.layers, w->window.kv_heads, w->window.head_size);
    size_t state = w->mamba.heads ? sizeof(float) * mamba_state_floats(w->mamba) : delta_layer_state_bytes(value_heads);
    size_t journal =
        w->mamba.heads ? mamba_layer_journal_bytes(w->mamba) : delta_layer_journal_bytes(key_heads, value_heads);
    sizes.bytes[SLAB_STATE] = (size_t)w->delta_layers * state + sizes.drafter_bytes[SLAB_STATE];
    sizes.bytes[SLAB_JOURNAL] = (size_t)w->delta_layers * journal;
    slab_sizes_add_side_state(&sizes, w);
    return sizes;
}

static size_t drafters_offset(const SlabSizes *sizes, SlabKind kind) {
    return sizes->bytes[kind] - sizes->drafter_bytes[kind];
}

static bool need_scratch(Lowerer *lowerer, size_t size) {
    lowerer->scratch_bytes = MAX(lowerer->scratch_bytes, size);
    return true;
}

// The kernels take a row's stride from the matrix that writes it.
static bool check_filled(const Lowerer *lowerer, int written, const Rows *rows) {
    return written == rows->width || FAIL(lowerer->error, STATUS_UNSUPPORTED,
                                          "the GPU kernels cannot write %d values to rows of %d", written, rows->width);
}

static bool check_quads(const Lowerer *lowerer, int columns) {
    return columns % QUAD == 0 || FAIL(lowerer->error, STATUS_UNSUPPORTED,
                                       "the GPU kernels need runs of columns that %d divides, not %d", QUAD, columns);
}

static bool lower_project(Lowerer *lowerer, const Op *op) {
    for (int i = 0; i < op->projection.part_count; i++)
        if (!check_filled(lowerer, op->projection.parts[i].matrix->outputs, op->projection.parts[i].output))
            return false;
    return need_scratch(lowerer, normed_input_bytes(op->input));
}

// An up whose format is not the gate's is multiplied first, into scratch.
static bool lower_project_gated(Lowerer *lowerer, const Op *op) {
    const GatedProjection *gated = &op->gated;
    bool is_apart = gated->up && gated->up->packed.format != gated->gate->packed.format;
    size_t factor_bytes =
        is_apart ? sizeof(float) * (size_t)lowerer->workload->max_rows * gated->up->packed.outputs : 0;
    return check_filled(lowerer, gated->gate->outputs, gated->output) &&
           (!gated->up || check_filled(lowerer, gated->up->outputs, gated->output)) &&
           need_scratch(lowerer, normed_input_bytes(op->input) + factor_bytes);
}

static bool lower_mix_experts(Lowerer *lowerer, const Moe *moe, Lowered *lowered) {
    PortableMoe *layer = &lowered->moe.layer;
    *layer = moe->experts->moe;
    layer->chosen = (uint32_t)moe->chosen;
    layer->expert_scales = vector_address(moe->expert_scales);
    layer->norm_weight = vector_address(moe->norm.weight);
    layer->epsilon = moe->norm.epsilon;
    layer->router_norm_weight = vector_address(moe->router_norm.weight);
    layer->router_epsilon = moe->router_norm.epsilon;
    layer->renormalizes = moe->renormalizes;
    layer->choice_bias = vector_address(moe->choice_bias);
    layer->lacks_shared_gate = moe->shared.gate && !moe->experts->has_shared_gate;
    layer->activation = moe->activation;
    if (moe->shared.gate) {
        layer->shared.gate = &moe->shared.gate->packed;
        layer->shared.up = moe->shared.up ? &moe->shared.up->packed : NULL;
        layer->shared.down = &moe->shared.down->packed;
    }
    if (moe->experts->streamed) {
        expert_stream_add_use(&lowerer->portable->backend.experts, moe->experts->streamed, moe->chosen,
                              lowerer->last_use, &lowered->moe.use);
        lowerer->last_use = &lowered->moe.use;
    }
    return need_scratch(lowerer, portable_moe_scratch_bytes(layer, (uint32_t)lowerer->workload->max_rows));
}

static AttentionInput attention_input(const Rows *rows, Norm norm) {
    return (AttentionInput){rows_address(rows), vector_address(norm.weight), norm.epsilon};
}

// All but where its keys and values are kept.
static AttentionLayer attention_layer(const Attention *attention) {
    return (AttentionLayer){
        .query_heads = attention->only_stores ? 0 : (uint32_t)attention->query_heads,
        .kv_heads = (uint32_t)attention->kv_heads,
        .head_size = (uint32_t)attention->head_size,
        .scale = attention->scale,
        .gated = attention->gated,
        .sees_ahead = attention->sees_ahead,
        .sees_whole_images = attention->sees_whole_images,
        .window = (uint32_t)attention->window,
        .queries = attention_input(attention->queries, attention->query_norm),
        .keys = attention_input(attention->keys, attention->key_norm),
        .values = attention_input(attention->values, attention->value_norm),
        .frequencies = vector_address(attention->rope.frequencies),
        .pair_count = (uint32_t)attention->rope.pair_count,
        .adjacent_pairs = attention->rope.adjacent_pairs,
        .magnitude = attention->rope.magnitude,
        .axes = attention->rope.axes,
        .blocks = rows_address(attention->blocks),
        .most_blocks = attention->blocks ? (uint32_t)attention->blocks->width : 0,
        .output = rows_address(attention->output),
    };
}

static bool lower_attend_spans(Lowerer *lowerer, const Attention *attention, AttentionLayer *layer) {
    *layer = attention_layer(attention);
    return need_scratch(lowerer, span_attention_layer_scratch_bytes(layer, (uint32_t)lowerer->workload->max_rows));
}

static bool lower_attend(Lowerer *lowerer, const Attention *attention, AttentionLayer *layer) {
    const Workload *workload = lowerer->workload;
    bool is_global = !attention->is_drafters && !attention->window;
    *layer = attention_layer(attention);
    layer->kv_type = is_global ? lowerer->portable->backend.kv_type : KV_F16;
    layer->in_window_pages = attention->window && !attention->is_drafters;
    layer->layer_offset =
        (uint32_t)((attention->is_drafters ? drafters_offset(lowerer->slabs, SLAB_PAGE) : 0) +
                   page_bytes(layer->kv_type, attention->layer, attention->kv_heads, attention->head_size));
    return portable_attention_check(layer, lowerer->error) &&
           (attention->only_stores ||
            check_filled(lowerer, attention->query_heads * attention->head_size, attention->output)) &&
           need_scratch(lowerer, portable_attention_scratch_bytes(layer, (uint32_t)workload->max_rows,
                                                                  (uint32_t)workload->max_positions));
}

static bool lower_delta_rule(Lowerer *lowerer, const DeltaRule *rule, DeltaLayer *layer) {
    *layer = (DeltaLayer){
        .layer = (uint32_t)rule->layer,
        .key_heads = (uint32_t)rule->key_heads,
        .value_heads = (uint32_t)rule->value_heads,
        .tiled_heads = rule->tiled_heads,
        .gates_by_sigmoid = rule->gates_by_sigmoid,
        .convolution = vector_address(rule->convolution),
        .decay_rate = vector_address(rule->decay_rate),
        .decay_bias = vector_address(rule->decay_bias),
        .norm_weight = vector_address(rule->output_norm.weight),
        .epsilon = rule->output_norm.epsilon,
        .qkv = rows_address(rule->qkv),
        .z = rows_address(rule->z),
        .a = rows_address(rule->a),
        .b = rows_address(rule->b),
        .output = rows_address(rule->output),
    };
    return portable_delta_check(layer, lowerer->error) &&
           check_filled(lowerer, rule->value_heads * DELTA_HEAD_SIZE, rule->output) &&
           need_scratch(lowerer, portable_delta_scratch_bytes(layer->key_heads, layer->value_heads,
                                                              (uint32_t)lowerer->workload->max_rows));
}

static bool lower_mamba(Lowerer *lowerer, const Mamba *mamba, MambaLayer *layer) {
    *layer = (MambaLayer){
        .layer = (uint32_t)mamba->layer,
        .shape = mamba->shape,
        .convolution = vector_address(mamba->convolution),
        .convolution_bias = vector_address(mamba->convolution_bias),
        .decay_rate = vector_address(mamba->decay_rate),
        .step_bias = vector_address(mamba->step_bias),
        .skip = vector_address(mamba->skip),
        .norm_weight = vector_address(mamba->output_norm.weight),
        .epsilon = mamba->output_norm.epsilon,
        .input = rows_address(mamba->input),
        .output = rows_address(mamba->output),
    };
    const Workload *workload = lowerer->workload;
    return need_scratch(lowerer, mamba_mixed_bytes(mamba->shape, workload->max_rows, workload->max_spans));
}

static bool lower_index(Lowerer *lowerer, const Indexer *indexer, IndexArguments *arguments) {
    const Workload *workload = lowerer->workload;
    SlabOffsets place =
        side_state_of_indexer(workload, indexer, slab_sizes_part_ends(lowerer->slabs, indexer->is_drafters));
    *arguments = (IndexArguments){
        .queries = rows_address(indexer->queries),
        .keys = rows_address(indexer->keys),
        .query_norm = vector_address(indexer->query_norm.weight),
        .key_norm = vector_address(indexer->key_norm.weight),
        .frequencies = vector_address(indexer->rope.frequencies),
        .blocks = rows_address(indexer->blocks),
        .query_epsilon = indexer->query_norm.epsilon,
        .key_epsilon = indexer->key_norm.epsilon,
        .magnitude = indexer->rope.magnitude,
        .pair_count = (uint32_t)indexer->rope.pair_count,
        .flags = attention_axis_flags(indexer->rope.axes),
        .page_offset = (uint32_t)place.page,
        .ring_offset = (uint32_t)place.state,
        .most = indexer->blocks ? (uint32_t)indexer->blocks->width : 0,
    };
    return need_scratch(lowerer,
                        portable_index_scratch_bytes((uint32_t)workload->max_rows, (uint32_t)workload->max_positions));
}

static bool lower_mix_ngrams(const Lowerer *lowerer, const NgramMix *mix, NgramArguments *arguments) {
    *arguments = (NgramArguments){
        .keys = rows_address(mix->keys),
        .value = rows_address(mix->value),
        .streams = rows_address(mix->streams),
        .key_weight = vector_address(mix->key_norm.weight),
        .query_weight = vector_address(mix->query_norm.weight),
        .convolution_weight = vector_address(mix->convolution_norm.weight),
        .taps = vector_address(mix->convolution),
        .ring_offset = side_state_of_ngrams(lowerer->workload, drafters_offset(lowerer->slabs, SLAB_STATE)),
        .key_epsilon = mix->key_norm.epsilon,
        .query_epsilon = mix->query_norm.epsilon,
        .convolution_epsilon = mix->convolution_norm.epsilon,
        .width = (uint32_t)mix->value->width,
    };
    return true;
}

static bool lower_sample(Lowerer *lowerer, const Op *op) {
    size_t sampling_bytes =
        portable_sample_scratch_bytes((uint32_t)lowerer->workload->max_samples, op->head.matrix->packed.outputs);
    return need_scratch(lowerer, MAX(normed_input_bytes(op->input), sampling_bytes));
}

// A workgroup takes one run of both terms.
static bool lower_sum(const Lowerer *lowerer, const RowSum *sum) {
    int run = row_sum_run(sum);
    for (size_t i = 0; i < COUNT_OF(sum->terms); i++) {
        int own = sum->terms[i].norm_width ? sum->terms[i].norm_width : sum->output->width;
        if (sum->terms[i].input && sum->terms[i].norm.weight && own != run)
            return FAIL(lowerer->error, STATUS_UNSUPPORTED, "the GPU kernels cannot sum norms of %d and %d columns",
                        own, run);
    }
    return check_quads(lowerer, run);
}

static bool lower(Lowerer *lowerer, const Op *op, Lowered *lowered) {
    switch (op->kind) {
    case OP_EMBED: return check_filled(lowerer, op->matrix->columns, op->output);
    case OP_PROJECT_GELU:
    case OP_PROJECT: return lower_project(lowerer, op);
    case OP_PROJECT_GATED: return lower_project_gated(lowerer, op);
    case OP_PROJECT_ADD:
    case OP_PROJECT_SET: return check_filled(lowerer, op->matrix->outputs, op->output);
    case OP_MIX_EXPERTS: return lower_mix_experts(lowerer, &op->moe, lowered);
    case OP_ATTEND: return lower_attend(lowerer, &op->attention, &lowered->attention);
    case OP_DELTA_RULE: return lower_delta_rule(lowerer, &op->rule, &lowered->delta);
    case OP_MAMBA: return lower_mamba(lowerer, &op->mamba, &lowered->mamba);
    case OP_SAMPLE: return lower_sample(lowerer, op);
    case OP_SUM: return lower_sum(lowerer, &op->sum);
    case OP_COPY:
    case OP_RECALL:
    case OP_SHIFT: return check_quads(lowerer, op->copy.first_column);
    case OP_MIX: return check_filled(lowerer, op->mix.input->width, op->mix.output);
    case OP_ATTEND_SPANS: return lower_attend_spans(lowerer, &op->attention, &lowered->attention);
    case OP_INDEX: return lower_index(lowerer, &op->indexer, &lowered->index);
    case OP_MIX_NGRAMS: return lower_mix_ngrams(lowerer, &op->ngrams, &lowered->ngrams);
    case OP_LAYER_NORM:
    case OP_PLACE_IMAGES:
    case OP_LOOK_UP:
    case OP_CLAMP:
    case OP_FOLD:
    case OP_NORM_STREAMS:
    case OP_READ_STREAMS:
    case OP_WRITE_STREAMS:
    case OP_SILU:
    case OP_STORE_RING:
    case OP_CALL_HOST: return true;
    default: return FAIL(lowerer->error, STATUS_UNSUPPORTED, "this GPU has no kernel for the op %s", op_name(op));
    }
}

static bool lower_program(Lowerer *lowerer, ProgramKind kind) {
    const Program *program = &lowerer->workload->programs[kind];
    if (!program->count) return true;
    Lowered *lowered = ARENA_NEW(&lowerer->portable->backend.gpu.arena, Lowered, (size_t)program->count);
    if (!lowered) return FAIL_NO_MEMORY(lowerer->error);
    lowerer->portable->programs[kind] = lowered;
    lowerer->last_use = NULL;
    for (int i = 0; i < program->count; i++)
        if (!lower(lowerer, &program->ops[i], &lowered[i])) return false;
    return true;
}

bool portable_prepare(GpuBackend *backend, SlabSizes *sizes, Error *error) {
    Portable *portable = (Portable *)backend;
    if (backend->workload.max_rows > KERNEL_GROUPS_MAX)
        return FAIL(error, STATUS_UNSUPPORTED, "a step on this GPU has at most %d rows, not %d", KERNEL_GROUPS_MAX,
                    backend->workload.max_rows);
    *sizes = lay_out_slabs(&backend->workload, backend->kv_type);
    portable->ring_offset = drafters_offset(sizes, SLAB_STATE);
    if (!allocate_rows(portable, error) || !upload_codebooks(portable, error)) return false;
    Lowerer lowerer = {.portable = portable, .workload = &backend->workload, .slabs = sizes, .error = error};
    for (ProgramKind kind = 0; kind < PROGRAM_COUNT; kind++)
        if (!lower_program(&lowerer, kind)) return false;
    ExpertStream *stream = &backend->experts;
    return gpu_backend_scratch(backend, lowerer.scratch_bytes, &portable->scratch, error) &&
           disk_experts_prepare(&portable->disk, backend, error) &&
           (!stream->layers || gpu_backend_scratch(backend, sizeof(ExpertTraffic), &stream->traffic, error));
}
