#include "backend/cuda/program.h"

#include "backend/cuda/attention.h"
#include "backend/cuda/delta_rule.h"
#include "backend/cuda/draw.h"

int hearth_tune[16] = {3, 0, 0, 112, 1, 4, 0, 0, 4}; // TUNE

typedef struct RowsLink {
    struct RowsLink *next;
    Rows rows;
} RowsLink;

typedef enum { DO_EMBED, DO_PRODUCT, DO_ATTEND, DO_DELTA_RULE, DO_DRAW } Action;

typedef struct Instruction {
    struct Instruction *next;
    Action action;
    union {
        const Matrix *table;
        Product product; // also of DO_DRAW; complete but for its rows and the buffers that products share
        const Attention *attention;
        const DeltaRule *rule;
    };
} Instruction;

typedef struct {
    Pass pass;
    Program *program;
    Instruction **end;
    size_t attention_scratch_bytes, delta_scratch_bytes;
    Error *error;
    bool ok;
} Recorder;

Rows *program_add_rows(Program *program, RowsRole role, int width, Error *error) {
    RowsLink *link = ARENA_NEW(&program->device->arena, RowsLink, 1);
    if (!link) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    *link = (RowsLink){program->rows, {.role = role, .width = width}};
    program->rows = link;
    return &link->rows;
}

static void *allocate(Program *program, size_t size, Error *error) {
    return device_allocate_kept(program->device, size, "a step's activations", &program->bytes, error);
}

static int row_capacity(const Program *program) {
    return ROUND_UP(program->workload.max_rows, ROW_CAPACITY_UNIT);
}

static bool allocate_rows(Program *program, Rows *rows, Error *error) {
    size_t width = (size_t)rows->width;
    size_t row_bytes = rows->role == ROWS_OPERAND ? ROUND_UP(width, RECORD_COLUMNS) * 2 : width * sizeof(float);
    rows->capacity = row_capacity(program);
    rows->data = allocate(program, (size_t)rows->capacity * row_bytes, error);
    return rows->data;
}

static void append(Recorder *recorder, const Instruction *instruction) {
    if (!recorder->ok) return;
    *recorder->end = arena_copy(&recorder->program->device->arena, instruction, sizeof *instruction);
    if (*recorder->end) recorder->end = &(*recorder->end)->next;
    else recorder->ok = FAIL_NO_MEMORY(recorder->error);
}

static void use_residual(Recorder *recorder, const Rows *residual) {
    Program *program = recorder->program;
    if (!program->residual) program->residual = residual;
    if (recorder->ok && (residual != program->residual || residual->width % TILE_OUTPUTS != 0))
        recorder->ok = FAIL(recorder->error, STATUS_UNSUPPORTED,
                            "the GPU kernels need one residual stream whose width, here %d, is a multiple of %d",
                            residual->width, TILE_OUTPUTS);
}

// A product that adds has few outputs, and slices give it enough warps to keep memory busy.
static Product product_of(ProductKind kind, const Matrix *matrix) {
    int records = CEIL_DIV(matrix->columns, RECORD_COLUMNS);
    int slice_records = kind == PRODUCT_ADD ? MAX(2, CEIL_DIV(records, hearth_tune[records > 32 ? 5 : 8])) : records;
    return (Product){.kind = kind,
                     .part_count = 1,
                     .parts = {{.matrix = *matrix}},
                     .records = records,
                     .slice_records = MIN(slice_records, records),
                     .slice_count = CEIL_DIV(records, slice_records)};
}

static Product normed_product(Recorder *recorder, ProductKind kind, const Rows *residual, Norm norm,
                              const Matrix *matrix) {
    use_residual(recorder, residual);
    Product product = product_of(kind, matrix);
    product.staging = (Staging){.weight = norm.weight ? norm.weight->values : NULL, .epsilon = norm.epsilon};
    return product;
}

static void record_embed(Pass *pass, const Matrix *table, Rows *residual) {
    Recorder *recorder = (Recorder *)pass;
    use_residual(recorder, residual);
    recorder->program->token_count = table->outputs;
    append(recorder, &(Instruction){.action = DO_EMBED, .table = table});
}

static void record_project(Pass *pass, const Rows *residual, const Projection *projection) {
    Recorder *recorder = (Recorder *)pass;
    Product product = normed_product(recorder, PRODUCT_PLAIN, residual, projection->norm, projection->parts[0].matrix);
    product.part_count = projection->part_count;
    for (int i = 0; i < projection->part_count; i++) {
        const Vector *bias = projection->parts[i].bias;
        product.parts[i] =
            (ProductPart){*projection->parts[i].matrix, bias ? bias->values : NULL, projection->parts[i].output->data};
    }
    append(recorder, &(Instruction){.action = DO_PRODUCT, .product = product});
}

static void record_project_gated(Pass *pass, const Rows *residual, const GatedProjection *projection) {
    Recorder *recorder = (Recorder *)pass;
    Product product = normed_product(recorder, PRODUCT_GATED, residual, projection->norm, projection->gate);
    product.parts[product.part_count++].matrix = *projection->up;
    product.gated = *projection->output;
    append(recorder, &(Instruction){.action = DO_PRODUCT, .product = product});
}

static void record_project_add(Pass *pass, const Rows *operand, const Matrix *matrix, Rows *residual) {
    Recorder *recorder = (Recorder *)pass;
    use_residual(recorder, residual);
    Product product = product_of(PRODUCT_ADD, matrix);
    product.input = *operand;
    product.parts[0].output = residual->data;
    append(recorder, &(Instruction){.action = DO_PRODUCT, .product = product});
}

static void record_attend(Pass *pass, const Attention *attention) {
    Recorder *recorder = (Recorder *)pass;
    recorder->ok = recorder->ok && attention_check(attention, recorder->error);
    if (!recorder->ok) return;
    size_t size = attention_scratch_bytes(&recorder->program->workload, attention);
    recorder->attention_scratch_bytes = MAX(recorder->attention_scratch_bytes, size);
    append(recorder, &(Instruction){.action = DO_ATTEND, .attention = attention});
}

static void record_delta_rule(Pass *pass, const DeltaRule *rule) {
    Recorder *recorder = (Recorder *)pass;
    recorder->ok = recorder->ok && delta_rule_check(rule, recorder->error);
    recorder->delta_scratch_bytes = delta_rule_scratch_bytes(&recorder->program->workload);
    append(recorder, &(Instruction){.action = DO_DELTA_RULE, .rule = rule});
}

static void record_draw(Pass *pass, const Rows *residual, const Head *head) {
    Recorder *recorder = (Recorder *)pass;
    recorder->program->vocabulary = head->matrix->outputs;
    Product product = normed_product(recorder, PRODUCT_PLAIN, residual, head->norm, head->matrix);
    append(recorder, &(Instruction){.action = DO_DRAW, .product = product});
}

static const Operations recording = {
    .embed = record_embed,
    .project = record_project,
    .project_gated = record_project_gated,
    .project_add = record_project_add,
    .attend = record_attend,
    .delta_rule = record_delta_rule,
    .draw = record_draw,
};

static bool allocate_staging(Program *program, Error *error) {
    Staging *staging = &program->staging;
    size_t rows = (size_t)row_capacity(program);
    staging->operand = (Rows){.role = ROWS_OPERAND, .width = program->residual->width};
    staging->square_stride = ROUND_UP(program->residual->width / TILE_OUTPUTS, 4);
    size_t square_bytes = rows * (size_t)staging->square_stride * sizeof(float);
    if (!allocate_rows(program, &staging->operand, error)) return false;
    staging->squares = allocate(program, square_bytes, error);
    staging->row_scales = staging->squares ? allocate(program, rows * sizeof(float), error) : NULL;
    // No tile has fewer rows than FEW_ROWS_MAX.
    program->turns = staging->row_scales ? allocate(program, square_bytes / FEW_ROWS_MAX, error) : NULL;
    return program->turns;
}

static bool allocate_scratch(Program *program, const Recorder *recorder, Error *error) {
    const Workload *workload = &program->workload;
    size_t logit_bytes = (size_t)workload->max_draws * (size_t)program->vocabulary * sizeof(float);
    const struct {
        void **buffer;
        size_t size;
    } needs[] = {
        {(void **)&program->logits, logit_bytes},
        {&program->attention_scratch, recorder->attention_scratch_bytes},
        {&program->delta_scratch, recorder->delta_scratch_bytes},
        {&program->draw_scratch, draw_scratch_bytes(workload, program->vocabulary)},
    };
    for (size_t i = 0; i < COUNT_OF(needs); i++) {
        *needs[i].buffer = allocate(program, needs[i].size, error);
        if (!*needs[i].buffer) return false;
    }
    return true;
}

bool program_record(Program *program, const Workload *workload, Error *error) {
    program->workload = *workload;
    for (RowsLink *link = program->rows; link; link = link->next)
        if (!allocate_rows(program, &link->rows, error)) return false;
    Recorder recorder = {.pass = {&recording}, .program = program, .end = &program->instructions, .error = error};
    recorder.ok = true;
    workload->forward(workload->model, &recorder.pass);
    if (!recorder.ok) return false;
    if (!program->residual) return FAIL(error, STATUS_INVALID, "the forward pass has no residual stream");
    return allocate_staging(program, error) && allocate_scratch(program, &recorder, error);
}

static bool reads_residual(const Instruction *instruction) {
    return instruction &&
           (instruction->action == DO_DRAW || (instruction->action == DO_PRODUCT && instruction->product.kind != PRODUCT_ADD));
}

static Product bind_product(const Program *program, const Instruction *instruction, const StepShape *shape) {
    Product product = instruction->product;
    product.row_count = instruction->action == DO_DRAW ? shape->draw_count : shape->row_count;
    product.turns = program->turns;
    { Product t = product_of(product.kind, &product.parts[0].matrix); product.slice_records = t.slice_records; product.slice_count = t.slice_count; } // TUNE
    if (reads_residual(instruction)) {
        product.staging = program->staging;
        product.staging.weight = instruction->product.staging.weight;
        product.staging.epsilon = instruction->product.staging.epsilon;
        product.input = product.staging.operand;
    }
    if (instruction->action == DO_DRAW) product.parts[0].output = program->logits;
    return product;
}

// With few rows, a product that adds also stages the sum for the next, which saves a kernel. `*staged` says so.
static cudaError_t launch_product(const Program *program, const Instruction *instruction, const DeviceStep *step,
                                  bool *staged) {
    const Launch *launch = &program->device->launch;
    Product product = bind_product(program, instruction, &step->shape);
    bool is_few = product_is_few(launch, &product);
    if (reads_residual(instruction) && !*staged) {
        bool draws_only = instruction->action == DO_DRAW;
        cudaError_t status = stage_residual(launch, step, program->residual, &product.staging, draws_only);
        if (status != cudaSuccess) return status;
    }
    *staged = false;
    if (product.kind == PRODUCT_ADD && is_few && reads_residual(instruction->next)) {
        Product next = bind_product(program, instruction->next, &step->shape);
        *staged = next.row_count == product.row_count && product_is_few(launch, &next);
        if (*staged) product.staging = next.staging;
    }
    if (is_few) return product_few(launch, &product);
    return launch->hopper ? product_many_hopper(launch, &product) : product_many_portable(launch, &product);
}

static cudaError_t launch_instruction(const Program *program, const Instruction *instruction, const DeviceStep *step,
                                      bool *staged) {
    const Launch *launch = &program->device->launch;
    const Workload *workload = &program->workload;
    if (hearth_tune[9] >> instruction->action & 1) return cudaSuccess; // TUNE
    if (instruction->action == DO_PRODUCT && (hearth_tune[10] >> (instruction->product.kind + (instruction->product.records > 32)) & 1)) return cudaSuccess; // TUNE
    switch (instruction->action) {
    case DO_EMBED: return embed_tokens(launch, step, instruction->table, program->residual);
    case DO_PRODUCT: return launch_product(program, instruction, step, staged);
    case DO_ATTEND: return attention_launch(launch, step, workload, instruction->attention, program->attention_scratch);
    case DO_DELTA_RULE: return delta_rule_launch(launch, step, workload, instruction->rule, program->delta_scratch);
    case DO_DRAW: break;
    }
    if (step->shape.draw_count == 0) return cudaSuccess;
    cudaError_t status = launch_product(program, instruction, step, staged);
    if (status != cudaSuccess) return status;
    return draw_launch(launch, step, program->logits, program->vocabulary, program->draw_scratch);
}

cudaError_t program_launch(const Program *program, const DeviceStep *step) {
    cudaError_t status = cudaSuccess;
    bool staged = false;
    for (const Instruction *next = program->instructions; next && status == cudaSuccess; next = next->next)
        status = launch_instruction(program, next, step, &staged);
    return status;
}
