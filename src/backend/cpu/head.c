// The output head: logits for the rows that draw, and then their draws.
#include "backend/cpu/context.h"
#include "backend/cpu/sampler.h"

// Rows of logits that are held at once.
enum { LOGIT_ROWS_MAX = 16 };

typedef struct {
    const CpuPass *pass;
    Rows logits;
    int first_draw, count;
    int rows[LOGIT_ROWS_MAX];
} Draws;

static ptrdiff_t logits_stride(const Head *head) {
    return ROUND_UP((ptrdiff_t)head->matrix->outputs, PANEL_OUTPUTS_MAX) + STRIP;
}

static int logit_rows(const Cpu *cpu) {
    return MAX(MIN(cpu->workload.max_draws, LOGIT_ROWS_MAX), 1);
}

// Each row of logits is followed, after them all, by its sampler's scratch.
Needs cpu_draw_needs(const Cpu *cpu, const Head *head) {
    size_t row_bytes = (size_t)logits_stride(head) * sizeof(float) + sampler_scratch_bytes(head->matrix->outputs);
    return (Needs){.shared = (size_t)logit_rows(cpu) * row_bytes};
}

static void draw_rows(void *context, __attribute__((unused)) int thread, int begin, int end) {
    const Draws *draws = context;
    const Cpu *cpu = draws->pass->cpu;
    const Step *step = draws->pass->step;
    char *scratch = (char *)row_at(&draws->logits, logit_rows(cpu));
    for (int i = begin; i < end; i++) {
        SpanRow at = locate_row(draws->pass, draws->rows[i]);
        Sampler sampler = {
            .kernels = cpu->kernels,
            .logits = row_at(&draws->logits, i),
            .count = draws->logits.width,
            .scratch = scratch + (size_t)i * sampler_scratch_bytes(draws->logits.width),
        };
        sampler_draw(&sampler, &step->draws[draws->first_draw + i], at.span->first_position + at.index + 1,
                     &step->drawn[draws->first_draw + i]);
    }
}

static void flush(Draws *draws, const Rows *residual, const Head *head) {
    Cpu *cpu = draws->pass->cpu;
    cpu_project_logits(cpu, residual, draws->rows, draws->count, head, &draws->logits);
    pool_run_singly(cpu->pool, draws->count, draw_rows, draws);
    draws->first_draw += draws->count;
    draws->count = 0;
}

void cpu_draw(Pass *pass, const Rows *residual, const Head *head) {
    const CpuPass *own = (const CpuPass *)pass;
    Draws draws = {
        .pass = own,
        .logits = {.width = head->matrix->outputs, .stride = logits_stride(head), .values = (float *)own->cpu->shared},
    };
    for (int s = 0; s < own->step->span_count; s++) {
        const Span *span = &own->step->spans[s];
        for (int i = span->row_count - span->draw_count; i < span->row_count; i++) {
            draws.rows[draws.count++] = own->cpu->span_first_rows[s] + i;
            if (draws.count == logit_rows(own->cpu)) flush(&draws, residual, head);
        }
    }
    flush(&draws, residual, head);
}
