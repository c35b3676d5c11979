#include "backend/cpu/ops/dispatch.h"

#include "backend/cpu/experts/moe.h"
#include "backend/cpu/ops/attention.h"
#include "backend/cpu/ops/delta.h"
#include "backend/cpu/ops/head.h"
#include "backend/cpu/ops/key_weights.h"
#include "backend/cpu/ops/mamba.h"
#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/rows.h"
#include "backend/cpu/ops/streams.h"
#include "backend/cpu/sparse/index.h"

static bool attention_supported(const Attention *attention, int multiple, Error *error) {
    if (attention->head_size < multiple || attention->head_size > HEAD_SIZE_MAX || attention->head_size % multiple)
        return FAIL(error, STATUS_UNSUPPORTED, "the head size is %d, but the CPU takes multiples of %d up to %d",
                    attention->head_size, multiple, HEAD_SIZE_MAX);
    if (!attention->only_stores && attention->query_heads / attention->kv_heads > QUERIES_MAX)
        return FAIL(error, STATUS_UNSUPPORTED, "%d query heads share %d KV heads, but the CPU takes groups of 1 to %d",
                    attention->query_heads, attention->kv_heads, QUERIES_MAX);
    return true;
}

bool cpu_op_supported(const Op *op, Error *error) {
    switch (op->kind) {
    case OP_EMBED:
    case OP_PROJECT:
    case OP_PROJECT_GELU:
    case OP_PROJECT_GATED:
    case OP_PROJECT_ADD:
    case OP_PROJECT_SET:
    case OP_MIX_EXPERTS:
    case OP_DELTA_RULE:
    case OP_MAMBA:
    case OP_SAMPLE:
    case OP_INDEX:
    case OP_MIX_NGRAMS:
    case OP_CALL_HOST: return true;
    case OP_ATTEND: return attention_supported(&op->attention, STRIP, error);
    case OP_ATTEND_SPANS: return attention_supported(&op->attention, op->attention.gated ? STRIP : 1, error);
    case OP_LAYER_NORM:
        return op->output->width % STRIP == 0 ||
               FAIL(error, STATUS_UNSUPPORTED, "the hidden size is %d, but the CPU takes multiples of %d",
                    op->output->width, STRIP);
    default:
        return cpu_has_row_op(op) ||
               FAIL(error, STATUS_UNSUPPORTED, "the CPU has no kernel for the op %s", op_name(op));
    }
}

static Needs projection_needs(const Cpu *cpu, const Projection *projection) {
    const Matrix *matrices[PROJECTION_PARTS_MAX] = {0};
    for (int i = 0; i < projection->part_count; i++) matrices[i] = projection->parts[i].matrix;
    return cpu_matmul_needs(cpu, matrices, projection->part_count);
}

Needs cpu_op_needs(const Cpu *cpu, const Op *op) {
    switch (op->kind) {
    case OP_EMBED: return (Needs){0};
    case OP_PROJECT:
    case OP_PROJECT_GELU: return projection_needs(cpu, &op->projection);
    case OP_PROJECT_GATED:
        return cpu_matmul_needs(cpu, (const Matrix *[]){op->gated.gate, op->gated.up}, op->gated.up ? 2 : 1);
    case OP_PROJECT_ADD:
    case OP_PROJECT_SET: return cpu_matmul_needs(cpu, &op->matrix, 1);
    case OP_MIX_EXPERTS: return cpu_moe_needs(cpu, &op->moe);
    case OP_ATTEND: return needs_of_both(cpu_attention_needs(cpu, &op->attention), cpu_key_weights_needs(cpu));
    case OP_ATTEND_SPANS: return cpu_span_attention_needs(cpu, &op->attention);
    case OP_DELTA_RULE: return cpu_delta_needs(cpu, &op->rule);
    case OP_MAMBA: return cpu_mamba_needs(cpu, &op->mamba);
    case OP_SAMPLE: return needs_of_both(cpu_matmul_needs(cpu, &op->head.matrix, 1), cpu_sample_needs(cpu, &op->head));
    case OP_CALL_HOST:
        return (Needs){.shared =
                           sizeof(float) * workload_row_capacity(&cpu->workload, op->host.rows) * op->host.rows->width};
    case OP_INDEX: return cpu_index_needs(cpu);
    case OP_MIX_NGRAMS: return cpu_ngram_needs(&op->ngrams);
    default: return cpu_row_op_needs(op);
    }
}

static void call_host(CpuPass *pass, const Op *op) {
    const HostCall *call = &op->host;
    float *values = (float *)pass->cpu->shared;
    size_t width = (size_t)call->rows->width;
    for (int row = 0; call->reads && row < pass->step->row_count; row++)
        memcpy(values + row * width, row_at(call->rows, row), width * sizeof *values);
    pass->failed = !host_call_run(op, pass->step, values, pass->error);
    if (pass->failed) return;
    for (int row = 0; call->writes && row < pass->step->row_count; row++) {
        memcpy(row_at(call->rows, row), values + row * width, width * sizeof *values);
        clear_padding(call->rows, row);
    }
}

void cpu_op_run(CpuPass *pass, const Op *op) {
    switch (op->kind) {
    case OP_EMBED: cpu_embed(pass, op->matrix, op->output); break;
    case OP_PROJECT: cpu_project(pass, op->input, &op->projection); break;
    case OP_PROJECT_GELU: cpu_project_gelu(pass, op->input, &op->projection); break;
    case OP_PROJECT_GATED: cpu_project_gated(pass, op->input, &op->gated); break;
    case OP_PROJECT_ADD: cpu_project_add(pass, op->input, op->matrix, op->output); break;
    case OP_PROJECT_SET: cpu_project_set(pass, op->input, op->matrix, op->output); break;
    case OP_MIX_EXPERTS: cpu_mix_experts(pass, op->input, &op->moe); break;
    case OP_ATTEND: cpu_attend(pass, &op->attention); break;
    case OP_ATTEND_SPANS: cpu_attend_spans(pass, &op->attention); break;
    case OP_DELTA_RULE: cpu_delta_rule(pass, &op->rule); break;
    case OP_MAMBA: cpu_mamba(pass, &op->mamba); break;
    case OP_SAMPLE: cpu_sample(pass, op->input, &op->head); break;
    case OP_INDEX: cpu_index(pass, &op->indexer); break;
    case OP_MIX_NGRAMS: cpu_mix_ngrams(pass, &op->ngrams); break;
    case OP_CALL_HOST: call_host(pass, op); break;
    default: cpu_row_op(pass, op);
    }
}
