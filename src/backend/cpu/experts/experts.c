// Loads one layer's experts.
#include "backend/cpu/experts/experts.h"

#include "backend/cpu/weights/matrix.h"
#include "base/half.h"

#include <stdlib.h>

// Most routers were trained in bf16. Kept so, they give the same scores from half the bytes.
static const Matrix *create_router(Cpu *cpu, const float *values, int outputs, int width, Error *error) {
    size_t count = (size_t)outputs * (size_t)width, exact = 0;
    uint16_t *halves = malloc(count * sizeof *halves);
    if (!halves) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    for (; exact < count && !(float_bits(values[exact]) & 0xffff); exact++)
        halves[exact] = (uint16_t)(float_bits(values[exact]) >> 16);
    WeightType type = exact == count ? WEIGHT_BF16 : WEIGHT_F32;
    Tensor tensor = tensor_in_memory("the router", type, weight_type_layout(type), outputs, width,
                                     exact == count ? (const void *)halves : values);
    const Matrix *router = cpu->backend.table->matrix_create(&cpu->backend, &tensor, error);
    free(halves);
    return router;
}

static bool check_shape(const Tensor *tensor, const Tensor *first, int64_t rows, int64_t columns, Error *error) {
    if (tensor->rows != rows || tensor->columns != columns)
        return FAIL(error, STATUS_INVALID, "%s is %lld by %lld, but its layer's experts need %lld by %lld",
                    tensor->name, (long long)tensor->rows, (long long)tensor->columns, (long long)rows,
                    (long long)columns);
    if (tensor->type != first->type || tensor->stored_bytes != first->stored_bytes)
        return FAIL(error, STATUS_UNSUPPORTED, "%s is stored in another type than %s", tensor->name, first->name);
    return true;
}

static bool check_experts(const ExpertWeights *weights, Error *error) {
    if (weights->count < 1 || weights->count > EXPERTS_MAX)
        return FAIL(error, STATUS_UNSUPPORTED, "a layer has %d experts, but may have 1 to %d", weights->count,
                    EXPERTS_MAX);
    int64_t inner = weights->gate->rows, outer = weights->gate->columns;
    for (int i = 0; i < weights->count; i++)
        if (!check_shape(&weights->gate[i], weights->gate, inner, outer, error) ||
            (weights->up && !check_shape(&weights->up[i], weights->up, inner, outer, error)) ||
            !check_shape(&weights->down[i], weights->down, outer, inner, error))
            return false;
    return true;
}

static bool measure_matrix(const Tensor *tensor, int panel_outputs, size_t *bytes, Error *error) {
    Matrix matrix;
    if (!matrix_describe(tensor, panel_outputs, &matrix, error)) return false;
    *bytes = (size_t)matrix.panel_count * matrix.panel_bytes;
    return true;
}

static bool pack_piece(const ExpertPiece *piece, Error *error) {
    Matrix matrix;
    if (!matrix_describe(&piece->tensor, piece->panel_outputs, &matrix, error)) return false;
    matrix.panels = piece->matrix + (size_t)piece->first_panel * matrix.panel_bytes;
    return matrix_pack(&matrix, &piece->tensor, 0, matrix.panel_count, error);
}

static bool leave_in_files(Cpu *cpu, const ExpertWeights *weights, Experts *experts, Error *error) {
    int panel_outputs = cpu->kernels->panel_outputs;
    cpu->expert_files.packing = (ExpertPacking){panel_outputs, measure_matrix, pack_piece};
    experts->stored = expert_files_add(&cpu->expert_files, weights, error);
    Matrix *shapes = experts->stored ? region_alloc(&cpu->weights, EXPERT_MATRICES * sizeof *shapes, error) : NULL;
    if (!shapes) return false;
    for (int i = 0; i < EXPERT_MATRICES; i++)
        if (experts->stored->shape.matrices[i].piece_count &&
            !matrix_describe(&experts->stored->shape.matrices[i].tensor, panel_outputs, &shapes[i], error))
            return false;
    *experts->each = (Expert){&shapes[0], weights->up ? &shapes[1] : NULL, &shapes[2]};
    return true;
}

static bool load_experts(Cpu *cpu, const ExpertWeights *weights, Expert *each, Error *error) {
    Backend *backend = &cpu->backend;
    for (int i = 0; i < weights->count; i++) {
        each[i].gate = backend->table->matrix_create(backend, &weights->gate[i], error);
        if (!each[i].gate) return false;
        each[i].up = weights->up ? backend->table->matrix_create(backend, &weights->up[i], error) : NULL;
        if (weights->up && !each[i].up) return false;
        each[i].down = backend->table->matrix_create(backend, &weights->down[i], error);
        if (!each[i].down) return false;
    }
    return true;
}

Experts *cpu_experts_create(Cpu *cpu, const ExpertWeights *weights, Error *error) {
    if (!check_experts(weights, error)) return NULL;
    Experts *experts = region_alloc(&cpu->weights, sizeof *experts, error);
    Expert *each = region_alloc(&cpu->weights, (size_t)(weights->streams ? 1 : weights->count) * sizeof *each, error);
    if (!experts || !each) return NULL;
    *experts = (Experts){.count = weights->count,
                         .width = (int)weights->gate->columns,
                         .has_shared_gate = weights->has_shared_gate,
                         .each = each};
    if (!(weights->streams ? leave_in_files(cpu, weights, experts, error) : load_experts(cpu, weights, each, error)))
        return NULL;
    experts->router =
        create_router(cpu, weights->router, weights->count + weights->has_shared_gate, each->gate->columns, error);
    return experts->router ? experts : NULL;
}
