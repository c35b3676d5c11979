#include "backend/cuda/attention.h"
#include "backend/cuda/delta_rule.h"
#include "backend/cuda/draw.h"
#include "backend/cuda/few_plan.h"
#include "backend/cuda/program.h"
#include "backend/cuda/row_moves.h"

static bool is_product(const Instruction *instruction) {
    return instruction && (instruction->action == DO_PRODUCT || instruction->action == DO_DRAW);
}

static bool needs_staging(const Instruction *instruction) {
    return is_product(instruction) && instruction->product.kind != PRODUCT_ADD;
}

static const Product *next_product(const Instruction *instruction) {
    for (instruction = instruction->next; instruction; instruction = instruction->next)
        if (is_product(instruction)) return &instruction->product;
    return NULL;
}

static Product bind_product(const Program *program, const Instruction *instruction, const StepShape *shape) {
    Product product = instruction->product;
    product.row_count = instruction->action == DO_DRAW ? shape->draw_count : shape->row_count;
    product.turns = program->turns;
    if (instruction->action == DO_DRAW) product.parts[0].output = program->logits;
    return product;
}

// With few rows, a product that adds can stage the sum for the instruction after it, which saves a kernel.
static bool stages_for_next(const Program *program, const Instruction *instruction, const StepShape *shape) {
    const Instruction *next = instruction->next;
    if (needs_staging(instruction) || !needs_staging(next) || next->residual != instruction->residual) return false;
    Product product = bind_product(program, next, shape);
    FewPlan plan;
    return product.row_count == shape->row_count && few_plan(&program->device->launch, &product, NULL, &plan);
}

// `*staged` says whether its input is staged already, and then whether the next one's is.
static cudaError_t launch_product(const Program *program, const Instruction *instruction, const DeviceStep *step,
                                  bool *staged) {
    const Launch *launch = &program->device->launch;
    Product product = bind_product(program, instruction, &step->shape);
    if (needs_staging(instruction) && !*staged) {
        bool draws_only = instruction->action == DO_DRAW;
        cudaError_t status = stage_residual(launch, step, instruction->residual, &product.staging, draws_only);
        if (status != cudaSuccess) return status;
    }
    FewPlan plan;
    bool is_few = few_plan(launch, &product, next_product(instruction), &plan);
    *staged = is_few && stages_for_next(program, instruction, &step->shape);
    if (*staged) product.staging = instruction->next->product.staging;
    if (is_few) return product_few(launch, &product, &plan);
    return launch->hopper ? product_many_hopper(launch, &product) : product_many_portable(launch, &product);
}

static cudaError_t launch_draw(const Program *program, const Instruction *instruction, const DeviceStep *step,
                               bool *staged) {
    if (step->shape.draw_count == 0) return cudaSuccess;
    cudaError_t status = launch_product(program, instruction, step, staged);
    if (status != cudaSuccess) return status;
    int vocabulary = instruction->product.parts[0].matrix.outputs;
    return draw_launch(&program->device->launch, step, program->logits, vocabulary, program->draw_scratch);
}

static cudaError_t launch_instruction(const Program *program, const Instruction *instruction, const DeviceStep *step,
                                      bool *staged) {
    const Launch *launch = &program->device->launch;
    const Workload *workload = &program->workload;
    switch (instruction->action) {
    case DO_EMBED: return embed_tokens(launch, step, instruction->table, instruction->residual);
    case DO_PRODUCT: return launch_product(program, instruction, step, staged);
    case DO_ATTEND:
        return attention_launch(launch, step, workload, instruction->attention,
                                program->attention_scratch[instruction->attention->is_drafters]);
    case DO_DELTA_RULE: return delta_rule_launch(launch, step, workload, instruction->rule, program->delta_scratch);
    case DO_DRAW: return launch_draw(program, instruction, step, staged);
    case DO_COPY: return rows_copy(launch, step, &instruction->copy);
    case DO_RECALL: return rows_recall(launch, step, &instruction->copy, program->ring_offset);
    case DO_REMEMBER: return rows_remember(launch, step, instruction->residual, program->ring_offset);
    case DO_MIX: return rows_mix(launch, step, &instruction->mix);
    case DO_CALL_HOST: break;
    }
    return cudaErrorInvalidValue;
}

cudaError_t program_launch(const Program *program, const Instruction *first, const DeviceStep *step) {
    const Instruction *next = first;
    cudaError_t status = cudaSuccess;
    for (bool staged = false; next && next->action != DO_CALL_HOST && status == cudaSuccess; next = next->next)
        status = launch_instruction(program, next, step, &staged);
    return status;
}
