#include "backend/gpu/op_limits.h"

static bool check_attend_spans(const Attention *attention, Error *error) {
    int size = attention->head_size, keys = attention->kv_heads * size;
    if (!gpu_attends_spans_with(size))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "on a GPU, attention within spans needs a head size of up to 128 that 4 divides, not %d", size);
    if (attention->gated || !(attention->scale > 0))
        return FAIL(error, STATUS_UNSUPPORTED, "on a GPU, attention within spans has no gates, and a positive scale");
    return (rows_width(attention->queries) == attention->query_heads * size && rows_width(attention->keys) == keys &&
            rows_width(attention->values) == keys && rows_width(attention->output) == attention->query_heads * size) ||
           FAIL(error, STATUS_UNSUPPORTED, "on a GPU, attention within spans needs rows as wide as its heads");
}

static bool check_op(const Op *op, Error *error) {
    if (op->kind == OP_ATTEND_SPANS) return check_attend_spans(&op->attention, error);
    if (op->kind == OP_LAYER_NORM && op->layer_norm.normed &&
        rows_width(op->layer_norm.normed) != rows_width(op->output))
        return FAIL(error, STATUS_UNSUPPORTED, "on a GPU, a layer norm cannot write to wider rows");
    if (op->kind == OP_CLAMP && rows_width(op->output) % 4 != 0)
        return FAIL(error, STATUS_UNSUPPORTED, "on a GPU, clamped rows need a width that 4 divides, not %d",
                    rows_width(op->output));
    return true;
}

bool gpu_check_ops(const Workload *workload, Error *error) {
    for (const Program *program = workload->programs; program < workload->programs + PROGRAM_COUNT; program++)
        for (int i = 0; i < program->count; i++)
            if (!check_op(&program->ops[i], error)) return false;
    return true;
}
