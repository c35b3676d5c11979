// Times attention, the delta rule and the sample at the shape of Qwen3.5-27B, on random data.
//
// Attention can also take the shape of Gemma 4 31B's global or window layers.
//
//     attention_bench [--portable] [q8|turbo4] [gemma-global|gemma-window] [QUERIES DEPTH]...
//     attention_bench [--portable] delta
#include "backend/cuda/attention/attention.h"
#include "backend/cuda/deltanet/delta_rule.h"
#include "backend/cuda/sample/sample.h"
#include "backend/program/open_chunk.h"
#include "kernel_rig.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { KEY_HEADS = 16, VALUE_HEADS = 48, VOCABULARY = 248320 };
enum { SAMPLE_REPEATS = 16 };

typedef struct {
    const char *name;
    int layers, query_heads, kv_heads, head_size, pair_count, window;
    bool gated;
} Shape;

static const Shape shapes[] = {{"27B", 16, 24, 4, 256, 32, 0, true},
                               {"gemma-global", 10, 32, 4, 512, 256, 0, false},
                               {"gemma-window", 10, 32, 16, 256, 128, 1024, false}};

static Workload workload = {.delta_layers = 48,
                            .delta_key_heads = KEY_HEADS,
                            .delta_value_heads = VALUE_HEADS,
                            .max_rows = STEP_ROWS_MAX,
                            .max_spans = STEP_SPANS_MAX,
                            .max_samples = 1,
                            .max_positions = 262144};
static Launch launch;
static KvType kv_type;
static Random random_source;

static void begin_graph(void) {
    CUDA_OK(cudaDeviceSynchronize());
    CUDA_OK(cudaStreamBeginCapture(launch.stream, cudaStreamCaptureModeGlobal));
}

static int by_value(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

// The median microseconds of what was launched since begin_graph, replayed 3 to 15 times after a warm-up.
static double time_graph(void) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t runnable = NULL;
    cudaEvent_t start = NULL, end = NULL;
    CUDA_OK(cudaStreamEndCapture(launch.stream, &graph));
    CUDA_OK(cudaGraphInstantiate(&runnable, graph, 0));
    CUDA_OK(cudaEventCreate(&start));
    CUDA_OK(cudaEventCreate(&end));
    CUDA_OK(cudaGraphLaunch(runnable, launch.stream));
    float milliseconds[15], total = 0;
    size_t count = 0;
    while (count < 3 || (count < COUNT_OF(milliseconds) && total < 50)) {
        CUDA_OK(cudaEventRecord(start, launch.stream));
        CUDA_OK(cudaGraphLaunch(runnable, launch.stream));
        CUDA_OK(cudaEventRecord(end, launch.stream));
        CUDA_OK(cudaEventSynchronize(end));
        CUDA_OK(cudaEventElapsedTime(&milliseconds[count], start, end));
        total += milliseconds[count++];
    }
    CUDA_OK(cudaEventDestroy(start));
    CUDA_OK(cudaEventDestroy(end));
    CUDA_OK(cudaGraphExecDestroy(runnable));
    CUDA_OK(cudaGraphDestroy(graph));
    qsort(milliseconds, count, sizeof *milliseconds, by_value);
    return 1e3 * milliseconds[count / 2];
}

static Vector random_vector(size_t count, float centre, float spread) {
    float *values = random_floats(&random_source, count, centre, spread);
    Vector vector = device_vector(values, count);
    free(values);
    return vector;
}

static Rows random_rows(int width) {
    return (Rows){ROWS_PROJECTED, width, random_vector((size_t)STEP_ROWS_MAX * width, 0, 2).values,
                  .capacity = STEP_ROWS_MAX};
}

static void launch_layers(const DeviceStep *step, Attention attention, int layers, void *scratch) {
    for (attention.layer = 0; attention.layer < layers; attention.layer++)
        CUDA_OK(attention_launch(&launch, step, &workload, kv_type, &attention, scratch));
}

// One large step fills the first pages, and the others are copies of those.
static DeviceSpan filled_sequence(int positions, const Attention *attention, int layers, void *scratch) {
    size_t count = CEIL_DIV(MAX(positions, STEP_ROWS_MAX), PAGE_TOKENS);
    size_t bytes = attention_page_bytes(&workload, kv_type, attention_kind(attention)), total = count * bytes;
    char *memory = device_filled(total, 0), **pages = host_zeroed(count * sizeof *pages);
    for (size_t i = 0; i < count; i++) pages[i] = memory + i * bytes;
    DeviceSpan span = {.pages = device_copy(pages, count * sizeof *pages), .row_count = STEP_ROWS_MAX};
    span.window_pages = span.pages;
    free(pages);
    DeviceStep step = device_step(&span, 1);
    launch_layers(&step, *attention, layers, scratch);
    for (size_t filled = STEP_ROWS_MAX / PAGE_TOKENS * bytes; filled < total; filled *= 2)
        CUDA_OK(cudaMemcpy(memory + filled, memory, MIN(filled, total - filled), cudaMemcpyDeviceToDevice));
    return span;
}

typedef struct {
    int queries, depth;
} Point;

static void bench_attention(Shape shape, const Point *points, int point_count) {
    int size = shape.head_size, width = shape.query_heads * size, kv_width = shape.kv_heads * size;
    workload.attention_layers = workload.window.layers = shape.layers;
    workload.kv_heads = workload.window.kv_heads = shape.kv_heads;
    workload.head_size = workload.window.head_size = size;
    workload.window.size = shape.window;
    Rows queries = random_rows(shape.gated ? 2 * width : width), keys = random_rows(kv_width);
    Rows values = random_rows(kv_width), output = device_rows(ROWS_OPERAND, width, STEP_ROWS_MAX);
    Vector norm = random_vector(size, 1, 0.5F), frequencies = random_vector(shape.pair_count, 0.5F, 0.5F);
    Attention attention = {.query_heads = shape.query_heads,
                           .kv_heads = shape.kv_heads,
                           .head_size = size,
                           .scale = 1 / sqrtf((float)size),
                           .gated = shape.gated,
                           .window = shape.window,
                           .query_norm = {&norm, 1e-6F},
                           .key_norm = {&norm, 1e-6F},
                           .rope = {&frequencies, shape.pair_count, false, 1},
                           .queries = &queries,
                           .keys = &keys,
                           .values = &values,
                           .output = &output};
    size_t scratch_bytes = attention_scratch_bytes(&workload, &attention);
    void *scratch = device_filled(scratch_bytes, 0);
    int positions = 0;
    for (int i = 0; i < point_count; i++) positions = MAX(positions, points[i].depth + points[i].queries);
    DeviceSpan span = filled_sequence(positions, &attention, shape.layers, scratch);

    printf("attention of %s, %s, %zu MiB of scratch\n%8s %8s %12s %8s %8s\n", shape.name, kv_type_name(kv_type),
           scratch_bytes / MIB, "queries", "depth", "us a layer", "GB/s", "TFLOP/s");
    for (const Point *point = points; point < points + point_count; point++) {
        span.row_count = point->queries, span.first_position = point->depth;
        DeviceStep step = device_step(&span, 1);
        begin_graph();
        launch_layers(&step, attention, shape.layers, scratch);
        double time = time_graph() / shape.layers, operations = 0;
        int window = shape.window ? shape.window : INT32_MAX;
        double position_bytes =
            (double)attention_page_bytes(&workload, kv_type, attention_kind(&attention)) / PAGE_TOKENS;
        double bytes = position_bytes / shape.layers * (MIN(point->depth, window - 1) + point->queries);
        for (int i = 1; i <= point->queries; i++) operations += 4.0 * width * MIN(point->depth + i, window);
        printf("%8d %8d %12.1f %8.0f %8.1f\n", point->queries, point->depth, time, bytes / time / 1e3,
               operations / time / 1e6);
    }
    device_free_all();
}

static void bench_delta_rule(void) {
    int channels = (2 * KEY_HEADS + VALUE_HEADS) * DELTA_HEAD_SIZE, width = VALUE_HEADS * DELTA_HEAD_SIZE;
    Rows qkv = random_rows(channels), z = random_rows(width), a = random_rows(VALUE_HEADS),
         b = random_rows(VALUE_HEADS);
    Rows output = device_rows(ROWS_OPERAND, width, STEP_ROWS_MAX);
    Vector taps = random_vector((size_t)channels * DELTA_CONV_WIDTH, 0, 0.5F),
           norm = random_vector(DELTA_HEAD_SIZE, 1, 0.5F);
    Vector rate = random_vector(VALUE_HEADS, -0.1F, 0.1F), bias = random_vector(VALUE_HEADS, 0, 1);
    DeltaRule rule = {.key_heads = KEY_HEADS,
                      .value_heads = VALUE_HEADS,
                      .tiled_heads = true,
                      .convolution = &taps,
                      .decay_rate = &rate,
                      .decay_bias = &bias,
                      .output_norm = {&norm, 1e-6F},
                      .qkv = &qkv,
                      .z = &z,
                      .a = &a,
                      .b = &b,
                      .output = &output};
    void *scratch = device_filled(delta_rule_scratch_bytes(&workload), 0);
    DeviceSpan spans[STEP_SPANS_MAX];
    for (int i = 0; i < STEP_SPANS_MAX; i++)
        spans[i] = (DeviceSpan){.state = device_filled(delta_rule_state_bytes(&workload), 0),
                                .journal = device_filled(delta_rule_journal_bytes(&workload), 0)};

    // A short step's time depends on where in a chunk it starts, so each place is timed.
    printf("delta rule\n%8s %8s %8s %12s\n", "spans", "rows", "lag", "us a layer");
    static const int steps[][3] = {{1, 1, 0}, {1, 8, 4},  {1, 16, 4}, {1, 32, 0},  {1, 64, 0},
                                   {8, 1, 0}, {32, 1, 0}, {64, 1, 0}, {1, 200, 0}, {1, STEP_ROWS_MAX, 0}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        int places = steps[i][0] < DELTA_CHUNK_ROWS && steps[i][1] <= 32 ? DELTA_CHUNK_ROWS : 1;
        double time = 0;
        for (int place = 0; place < places; place++) {
            for (int j = 0; j < steps[i][0]; j++) {
                spans[j].first_position = PAGE_TOKENS + place + j;
                spans[j].row_count = steps[i][1];
                spans[j].unfolded_count = steps[i][2];
                spans[j].tentative_count = spans[j].unfolded_count ? spans[j].row_count - 1 : 0;
            }
            DeviceStep step = device_step(spans, steps[i][0]);
            begin_graph();
            for (rule.layer = 0; rule.layer < workload.delta_layers; rule.layer++)
                CUDA_OK(delta_rule_launch(&launch, &step, &workload, &rule, scratch));
            time += time_graph();
        }
        printf("%8d %8d %8d %12.1f\n", steps[i][0], steps[i][1], steps[i][2], time / places / workload.delta_layers);
    }
    device_free_all();
}

static void bench_sample(void) {
    static const struct {
        const char *name;
        Sample sample;
    } settings[] = {
        {"greedy", {.top_p = 1}},
        {"top-k 20, top-p 0.95", {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F}},
        {"top-p 0.95", {.temperature = 1, .top_p = 0.95F}},
        {"top-k 5000", {.temperature = 1, .top_k = 5000, .top_p = 1}},
        {"greedy, top 20 logprobs", {.top_p = 1, .wants_logprobs = true, .top_count = TOP_TOKENS_MAX}},
    };
    float *values = random_floats(&random_source, VOCABULARY, 0.5F, 0.5F);
    for (int i = 0; i < VOCABULARY; i++) values[i] = -1.2F * logf(values[i] + 1e-9F); // Zipf's law
    const float *logits = device_copy(values, VOCABULARY * sizeof *values);
    free(values);
    void *scratch = device_filled(sample_scratch_bytes(&workload, VOCABULARY), 0);
    DeviceStep step = device_step(&(DeviceSpan){.row_count = 1, .sample_count = 1}, 1);
    step.sampled = device_filled(sizeof(Sampled), 0);
    printf("draw, us\n");
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        Sample samples[SAMPLE_REPEATS];
        for (int j = 0; j < SAMPLE_REPEATS; j++) samples[j] = settings[i].sample, samples[j].seed = j;
        step.samples = device_copy(samples, sizeof samples);
        begin_graph();
        for (int j = 0; j < SAMPLE_REPEATS; j++, step.samples++)
            CUDA_OK(sample_launch(&launch, &step, logits, VOCABULARY, scratch));
        printf("%26s %8.1f\n", settings[i].name, time_graph() / SAMPLE_REPEATS);
    }
    device_free_all();
}

// Returns false for a word that names nothing.
static bool take_setting(const char *word, bool *portable, Shape *shape) {
    for (KvType type = KV_F16; type <= KV_TURBO4; type++)
        if (strcmp(word, kv_type_name(type)) == 0) return kv_type = type, true;
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        if (strcmp(word, shapes[i].name) == 0) return *shape = shapes[i], true;
    return strcmp(word, "--portable") == 0 && (*portable = true);
}

int main(int argument_count, char **arguments) {
    static const Point usual[] = {{1, 2048},     {1, 32768},   {1, 131072},   {8, 2048},
                                  {8, 32768},    {8, 131072},  {128, 2048},   {128, 32768},
                                  {128, 131072}, {2048, 2048}, {2048, 32768}, {2048, 131072}};
    bool portable = false;
    Shape shape = shapes[0];
    int first = 1;
    while (first < argument_count && take_setting(arguments[first], &portable, &shape)) first++;
    if (first + 1 == argument_count && strcmp(arguments[first], "delta") == 0) {
        launch = kernel_launch_open(portable);
        bench_delta_rule();
        return EXIT_SUCCESS;
    }
    Point asked[64];
    int count = 0;
    for (int i = first; i < argument_count; i += 2) {
        long queries = strtol(arguments[i], NULL, 10),
             depth = i + 1 < argument_count ? strtol(arguments[i + 1], NULL, 10) : -1;
        if (count == COUNT_OF(asked) || queries < 1 || queries > STEP_ROWS_MAX || depth < 0 ||
            depth > workload.max_positions - queries) {
            fprintf(stderr,
                    "usage: attention_bench [--portable] [q8|turbo4] [gemma-global|gemma-window] "
                    "[delta | QUERIES DEPTH...], with up to %d queries, %d positions\n",
                    STEP_ROWS_MAX, workload.max_positions);
            return EXIT_FAILURE;
        }
        asked[count++] = (Point){(int)queries, (int)depth};
    }
    launch = kernel_launch_open(portable);
    bench_attention(shape, count ? asked : usual, count ? count : (int)COUNT_OF(usual));
    if (count == 0) {
        bench_delta_rule();
        bench_sample();
    }
    return EXIT_SUCCESS;
}
