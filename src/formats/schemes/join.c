#include "formats/schemes/join.h"

#include "formats/schemes/mlx.h"
#include "formats/schemes/storage.h"

#define SHARD_MARK ".shard_" // in the names of a table's parts

enum { GROUP_MIN = 32, GROUP_MAX = 128, ORDER_SAMPLE = 256 };

// A matrix on its way. It is written back to its entry only if it can be read.
typedef struct {
    const Scheme *scheme;
    TensorTable *table;
    TensorEntry *weight, *scales, *zeros;
    Tensor joined;
    const char *problem;
    Error *error;
} Joining;

static bool give_up(Joining *joining, const char *problem) {
    joining->problem = problem;
    return false;
}

static bool misfit(Joining *joining) {
    const Tensor *tensor = &joining->weight->tensor;
    return FAIL(joining->error, STATUS_INVALID,
                "%s: tensor %s has scales or zero points that do not fit it and config.json", tensor->data.path,
                tensor->name);
}

// Most parts have the matrix's whole name and an ending: X.weight_scale, or for a stack X.down_proj_scale.
static TensorEntry *part(const Joining *joining, const char *ending) {
    return tensor_table_find_ending(joining->table, joining->joined.name, 0, ending);
}

static TensorEntry *beside(const Joining *joining, const char *name) {
    return tensor_table_find_beside(joining->table, joining->joined.name, name);
}

static int64_t count_of(const TensorEntry *entry) {
    return entry->tensor.rows * entry->tensor.columns;
}

static void set_columns(Tensor *tensor, int64_t columns) {
    tensor->columns = tensor->shape[tensor->rank - 1] = columns;
}

static int64_t matrix_rows(const Tensor *tensor) {
    return tensor->shape[tensor->rank - 2];
}

// Finds the blocks from the shape of the scales: one for each matrix, for each row, for groups of a row's columns, or
// for blocks of several rows.
static bool find_blocks(Joining *joining) {
    Tensor *tensor = &joining->joined;
    const Tensor *scales = &joining->scales->tensor;
    int64_t count = count_of(joining->scales), rows = matrix_rows(tensor), matrices = tensor->rows / rows;
    int64_t block[2] = {count == 1 ? tensor->rows : rows, tensor->columns};
    if (count != 1 && count != matrices) {
        // ModelOpt gives blocks the shape [rows, 1, columns, 1].
        int64_t across = scales->rank == 4 ? scales->shape[2] : scales->rank < tensor->rank ? 1 : scales->columns;
        int64_t grid[2] = {count / across / matrices, across};
        if (grid[0] * across * matrices != count) return misfit(joining);
        if (grid[0] == rows && tensor->columns % across == 0) {
            block[0] = 1;
            block[1] = tensor->columns / across;
        } else if (!scheme_find_blocks(joining->scheme, (int64_t[]){rows, tensor->columns}, grid, block)) {
            return misfit(joining);
        }
        if (matrices > 1 && rows % block[0]) return give_up(joining, "is a stack whose matrices end inside a block");
    }
    tensor->storage.block_rows = block[0];
    tensor->storage.block_columns = block[1];
    return true;
}

// The widest group, up to `widest`, that has one scale and divides a row.
static bool choose_group(Joining *joining, int widest) {
    Tensor *tensor = &joining->joined;
    int group = widest;
    while (group >= GROUP_MIN && (tensor->columns % group || tensor->storage.block_columns % group)) group /= 2;
    tensor->layout.group = tensor->layout.block = group;
    return group >= GROUP_MIN || give_up(joining, "has rows or groups that are not a multiple of 32 columns long");
}

// A zero point times a scale of 16 bits is exact only in f32. Without zero points, the offsets are the scales times a
// power of two, and the commonest layout needs none.
static bool choose_integer_layout(Joining *joining, int bits) {
    Tensor *tensor = &joining->joined;
    if (joining->scales->dtype != DTYPE_FLOAT) return give_up(joining, "has integer codes with scales of 8 bits");
    FloatFormat floats = joining->zeros ? FLOAT_F32 : tensor->storage.floats;
    tensor->type = WEIGHT_INT;
    tensor->layout = weight_mlx_layout(bits, GROUP_MAX, floats);
    if (!choose_group(joining, GROUP_MAX)) return false;
    WeightLayout centred = weight_type_layout(WEIGHT_INT);
    centred.floats = floats;
    if (floats != FLOAT_F32 && bits == centred.code_bits && tensor->layout.group == centred.group)
        tensor->layout = centred;
    return true;
}

// Whether the matrix is stored just as one of MLX's types with scales of a byte is.
static bool take_layout_of(Joining *joining, WeightType type) {
    Tensor *tensor = &joining->joined;
    WeightLayout layout = weight_type_layout(type);
    if (tensor->storage.floats != layout.floats || tensor->columns % weight_column_multiple(type, layout) ||
        joining->scales->tensor.rows != tensor->rows ||
        joining->scales->tensor.columns != tensor->columns / layout.group)
        return false;
    tensor->layout = layout;
    tensor->storage = (Storage){0};
    return true;
}

static bool join_fp8(Joining *joining) {
    Tensor *tensor = &joining->joined;
    tensor->type = WEIGHT_FP8;
    tensor->layout = weight_type_layout(WEIGHT_FP8);
    if (joining->zeros) return give_up(joining, "has float codes with zero points");
    if (take_layout_of(joining, WEIGHT_MLX_MXFP8)) return true;
    int kernels_group = tensor->layout.group;
    if (!find_blocks(joining) || !choose_group(joining, kernels_group)) return false;
    // A table is only looked up, and needs no kernel.
    return tensor->layout.group == kernels_group || strstr(tensor->name, SHARD_MARK) ||
           give_up(joining, "is FP8 with rows or blocks that are not a multiple of 64 columns long");
}

// ModelOpt multiplies by its factor, and compressed-tensors divides.
static bool join_fp4(Joining *joining) {
    Tensor *tensor = &joining->joined;
    tensor->type = WEIGHT_FP4;
    set_columns(tensor, tensor->columns * 2);
    if (joining->zeros) return give_up(joining, "has float codes with zero points");
    if (take_layout_of(joining, WEIGHT_MLX_MXFP4)) return true;
    const TensorEntry *factor = part(joining, "_scale_2"), *divisor = part(joining, "_global_scale");
    if (!take_layout_of(joining, WEIGHT_MLX_NVFP4) || !factor == !divisor)
        return give_up(joining, "has the type U8, and scales that fit neither NVFP4 nor MXFP4");
    if (!tensor_table_join_factors(joining->table, tensor, factor ? factor : divisor, 1, joining->error)) return false;
    float *factors = (float *)tensor->factors;
    for (int64_t i = 0; divisor && i < count_of(divisor); i++) factors[i] = factors[i] != 0 ? 1 / factors[i] : 0;
    return true;
}

static bool join_signed(Joining *joining) {
    const TensorEntry *zeros = joining->zeros;
    joining->joined.storage.kind = STORAGE_SIGNED;
    if (zeros && (zeros->dtype != DTYPE_I8 || count_of(zeros) != count_of(joining->scales))) return misfit(joining);
    return find_blocks(joining) && choose_integer_layout(joining, 8);
}

static bool join_packed(Joining *joining) {
    Tensor *tensor = &joining->joined;
    const TensorEntry *zeros = joining->zeros;
    Str module = str_from(tensor->name);
    if (str_ends_with(module, STR(".weight"))) module.size -= strlen(".weight");
    int64_t groups = MAX(count_of(joining->scales) / tensor->rows, 1);
    int bits = scheme_packed_bits(joining->scheme, module, tensor->columns, groups);
    if (!bits) return misfit(joining);
    set_columns(tensor, tensor->columns * 32 / bits);
    if (!find_blocks(joining)) return false;
    int64_t rows = matrix_rows(tensor), words = tensor->rows / rows * CEIL_DIV(rows * bits, 32);
    if (zeros && (zeros->dtype != DTYPE_I32 || tensor->storage.block_rows != 1 || count_of(zeros) != words * groups ||
                  words != CEIL_DIV(tensor->rows * bits, 32)))
        return misfit(joining);
    return choose_integer_layout(joining, bits);
}

// The settings have said that each group's columns are neighbours. If they are not, the first few show it.
static bool check_column_order(Joining *joining, const TensorEntry *order) {
    int32_t groups[ORDER_SAMPLE];
    int64_t count = MIN(count_of(order), ORDER_SAMPLE);
    if (order->dtype != DTYPE_I32 || count_of(order) != joining->joined.columns) return misfit(joining);
    if (joining->table->remote) return true;
    if (!tensor_bytes_read(&order->tensor.data, 0, groups, (size_t)count * sizeof *groups, joining->error))
        return false;
    for (int64_t i = 0; i < count; i++)
        if (groups[i] != i / joining->joined.storage.block_columns)
            return give_up(joining, "has its groups in activation order (desc_act), which Hearth does not support");
    return true;
}

// AutoGPTQ once gave every matrix a bias, of zeros where the model has none. These two have none in any family.
static bool drop_idle_bias(Joining *joining) {
    TensorEntry *bias = beside(joining, "bias");
    Str name = str_from(joining->joined.name);
    if (!bias || bias->problem ||
        !(str_ends_with(name, STR(".o_proj.weight")) || str_ends_with(name, STR(".down_proj.weight"))))
        return true;
    uint8_t bytes[4096];
    for (size_t done = 0; !joining->table->remote && done < bias->tensor.stored_bytes; done += sizeof bytes) {
        size_t size = MIN(sizeof bytes, bias->tensor.stored_bytes - done);
        if (!tensor_bytes_read(&bias->tensor.data, done, bytes, size, joining->error)) return false;
        for (size_t i = 0; i < size; i++)
            if (bytes[i]) return true;
    }
    bias->problem = "is all zeros";
    return true;
}

// The shapes tell the width and the group, which GPTQ's settings may override for any module.
static bool join_transposed(Joining *joining) {
    Tensor *tensor = &joining->joined;
    const Tensor *scales = &joining->scales->tensor;
    const TensorEntry *zeros = joining->zeros;
    bool is_awq = joining->scheme->kind == SCHEME_AWQ;
    if (tensor->rank != 2) return give_up(joining, "is a stack of AWQ or GPTQ matrices, which Hearth does not support");
    if (!zeros || zeros->dtype != DTYPE_I32 || zeros->tensor.rows != scales->rows) return misfit(joining);
    int64_t outputs = scales->columns, bits = zeros->tensor.columns * 32 / outputs;
    if (bits < 2 || bits > 8 || bits == 7 || bits * outputs != zeros->tensor.columns * 32) return misfit(joining);
    int64_t inputs = is_awq ? tensor->rows : tensor->rows * 32 / bits;
    if (is_awq ? bits != 4 || tensor->columns * 8 != outputs : tensor->columns != outputs || tensor->rows * 32 % bits)
        return misfit(joining);
    tensor->rows = tensor->shape[0] = outputs;
    set_columns(tensor, inputs);

    // Only the settings' group may leave a last one that is shorter.
    int64_t group = MIN(json_integer_or(json_get(joining->scheme->settings, "group_size"), -1), inputs);
    if (group < 1 || CEIL_DIV(inputs, group) != scales->rows) group = inputs % scales->rows ? 0 : inputs / scales->rows;
    if (!group) return misfit(joining);
    tensor->storage.kind = is_awq ? STORAGE_AWQ : STORAGE_GPTQ;
    tensor->storage.block_rows = 1;
    tensor->storage.block_columns = group;
    tensor->storage.stored_rows = outputs;
    tensor->storage.zero_bias = joining->scheme->zero_bias;
    return choose_integer_layout(joining, (int)bits) && drop_idle_bias(joining);
}

static bool join_parts(Joining *joining) {
    SchemeKind scheme = joining->scheme->kind;
    Dtype codes = joining->weight->dtype, scales = joining->scales->dtype;
    if (scales != DTYPE_FLOAT && scales != DTYPE_U8 && scales != DTYPE_E4M3 && scales != DTYPE_E8M0)
        return give_up(joining, "has scales of a type that Hearth does not support");
    if (beside(joining, "pre_quant_scale") || beside(joining, "svdquant_lora_a"))
        return give_up(joining, "scales or corrects its input, which Hearth does not support");
    bool ok = false;
    if (scheme == SCHEME_AWQ || scheme == SCHEME_GPTQ)
        ok = codes == DTYPE_I32 ? join_transposed(joining) : give_up(joining, joining->weight->problem);
    else if (codes == DTYPE_E4M3)
        ok = join_fp8(joining);
    else if (codes == DTYPE_U8 && scheme != SCHEME_FP8)
        ok = join_fp4(joining);
    else if (scheme == SCHEME_COMPRESSED_TENSORS && (codes == DTYPE_I8 || codes == DTYPE_I32))
        ok = codes == DTYPE_I8 ? join_signed(joining) : join_packed(joining);
    else
        give_up(joining, "has integer codes, which its scheme does not");
    const TensorEntry *order = scheme == SCHEME_GPTQ ? beside(joining, "g_idx") : part(joining, "_g_idx");
    if (!ok || !order) return ok;
    return joining->joined.storage.kind ? check_column_order(joining, order) : misfit(joining);
}

// The shards of Flash-Next's table, X.shard_N.weight, have one scale between them.
static TensorEntry *scale_of_shards(const Joining *joining) {
    const char *name = joining->joined.name, *shard = strstr(name, SHARD_MARK);
    if (!shard || joining->weight->dtype != DTYPE_E4M3) return NULL;
    TensorEntry *scale = tensor_table_find_ending(joining->table, name, strlen(shard), ".weight_scale");
    return scale && count_of(scale) == 1 ? scale : NULL;
}

static bool join_entry(const Scheme *scheme, TensorTable *table, TensorEntry *weight, Error *error) {
    if (weight->dtype <= DTYPE_FLOAT || weight->tensor.rank < 2 || weight->tensor.rank > 3) return true;
    Joining joining = {.scheme = scheme, .table = table, .weight = weight, .joined = weight->tensor, .error = error};
    bool is_transposed = scheme->kind == SCHEME_AWQ || scheme->kind == SCHEME_GPTQ;
    joining.scales = is_transposed ? beside(&joining, "scales") : part(&joining, "_scale_inv");
    joining.zeros = is_transposed ? beside(&joining, "qzeros") : part(&joining, "_zero_point");
    if (!joining.scales && !is_transposed) joining.scales = part(&joining, "_scale");
    bool is_shared = !joining.scales;
    if (is_shared) joining.scales = scale_of_shards(&joining);
    if (!joining.scales) return true;

    Tensor *tensor = &joining.joined;
    tensor->storage = (Storage){
        .kind = STORAGE_PACKED, .floats = joining.scales->tensor.layout.floats, .has_zeros = joining.zeros != NULL};
    if (!join_parts(&joining)) {
        weight->problem = joining.problem;
        return joining.problem != NULL;
    }
    tensor->stored_bytes = tensor_stored_bytes(tensor->type, tensor->layout, (size_t)(tensor->rows * tensor->columns));
    tensor->scales = joining.scales->tensor.data;
    if (joining.zeros) tensor->offsets = joining.zeros->tensor.data;
    *weight = (TensorEntry){.tensor = *tensor};
    if (is_shared) return true;
    joining.scales->problem = "is part of a quantized matrix";
    joining.scales->dtype = DTYPE_OTHER;
    return true;
}

// Families ask for X.weight, whatever holds it. If no scheme then joins it, it is refused by that name.
static bool rename_packed(TensorTable *table, TensorEntry *entry, Error *error) {
    static const char *const endings[] = {".qweight", ".weight_packed"};
    Str name = str_from(entry->tensor.name);
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (!entry->problem || !str_ends_with(name, str_from(endings[i]))) continue;
        entry->tensor.name =
            arena_printf(&table->arena, "%.*s.weight", (int)(name.size - strlen(endings[i])), name.data);
    }
    return entry->tensor.name || FAIL_NO_MEMORY(error);
}

bool scheme_join_tensors(const Scheme *scheme, TensorTable *table, Error *error) {
    TensorEntry *entries = BUFFER_ITEMS(&table->entries, TensorEntry);
    size_t count = BUFFER_COUNT(&table->entries, TensorEntry);
    for (size_t i = 0; i < count; i++)
        if (!rename_packed(table, &entries[i], error)) return false;
    bool ok = tensor_table_sort(table, error);
    for (size_t i = 0; ok && i < count; i++)
        ok = scheme->kind == SCHEME_MLX ? mlx_join(table, &entries[i], scheme->settings, error)
                                        : join_entry(scheme, table, &entries[i], error);
    return ok;
}
