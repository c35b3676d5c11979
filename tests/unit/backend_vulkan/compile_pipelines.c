// Compiles every kernel at the shapes of the 27B and the 35B-A3B, and runs none, so that a driver without its card can
// show their code. tools/check_radv.sh reads what it prints. The arguments name types of weights.
#include "backend/portable/attention/attention.h"
#include "backend/portable/attention/index.h"
#include "backend/portable/delta/delta_rule.h"
#include "backend/portable/encoder/encoder_rows.h"
#include "backend/portable/encoder/span_attention.h"
#include "backend/portable/gather.h"
#include "backend/portable/mamba/mamba.h"
#include "backend/portable/moe/moe.h"
#include "backend/portable/rows.h"
#include "backend/portable/sample.h"
#include "backend/portable/streams/streams.h"
#include "backend/portable/vulkan/shaders.h"
#include "backend/portable/vulkan/vulkan.h"

#include <stdio.h>
#include <string.h>

enum { HIDDEN = 5120, FFN = 17408, VOCABULARY = 248320, SHADERS_MAX = 256 };

static const PortableTable *driver;
static bool is_compiled[SHADERS_MAX];

// The driver prints a pipeline's statistics when it first compiles it, so they follow this line.
static const Pipeline *compile(PortableDevice *device, const Kernel *kernel, Error *error) {
    const uint32_t *constants = kernel->constants;
    (void)fprintf(stderr, "kernel %s with %u threads and constants %u %u %u %u\n", kernel->name, kernel->threads,
                  constants[0], constants[1], constants[2], constants[3]);
    for (size_t i = 0; SHADERS[i].name; i++) is_compiled[i] |= strcmp(SHADERS[i].name, kernel->name) == 0;
    (void)driver->pipeline(device, kernel, error);
    return NULL; // so that nothing is recorded
}

static void skip_barrier(GpuCommands *commands) {
    (void)commands;
}

static void launch_matmuls(GpuCommands *commands, const SpanTables *step, uint32_t format) {
    MatmulMethod method = portable_device_of(commands)->traits.tile_m ? MATMUL_STAGED : MATMUL_FMA;
    MatmulInput input = {.method = method, .rows = step->row_count};
    PortableMatrix up = {0, format, FFN, HIDDEN}, down = {0, format, HIDDEN, FFN};
    launch_gather(commands, &up, 0, 0, 1, step->row_count, 0);
    launch_norm(commands, 0, HIDDEN, 0, 0, 0, step->row_count, 0);
    launch_matmul_gated(commands, &input, &(GatedMatmul){.gate = &up, .up = &up});
    launch_matmul_add(commands, &input, &down, 0);

    PortableMatrix gate = {0, format, 512, 2048};
    PortableMoe moe = {.count = 256, .chosen = 8, .gate = gate, .up = gate, .down = {0, format, 2048, 512}};
    launch_moe(commands, &moe, &(MoeStep){method, .rows = step->row_count, .residence = &(ExpertResidence){0}});
}

static void launch_others(GpuCommands *commands, const SpanTables *step) {
    static const AttentionLayer layers[] = {{.query_heads = 24, .kv_heads = 4, .head_size = 256},
                                            {.query_heads = 24, .kv_heads = 4, .head_size = 256, .kv_type = KV_Q8},
                                            {.query_heads = 32, .kv_heads = 8, .head_size = 128},
                                            {.query_heads = 32, .kv_heads = 4, .head_size = 512}};
    AttentionScratch scratch = {0, step->row_count, step->position_limit};
    for (size_t i = 0; i < COUNT_OF(layers); i++) launch_attention(commands, step, &layers[i], &scratch);
    launch_key_weights(commands, step, layers, &scratch, true, 0);
    launch_delta_rule(commands, step, &(DeltaLayer){.key_heads = 16, .value_heads = 48}, 0);
    launch_mamba(commands, step, &(MambaLayer){.shape = {64, 64, 8, 128}}, 0);
    launch_sample(commands, step, &(Sampling){.sample_count = 1, .vocabulary = VOCABULARY});

    NormedRows rows = {.width = HIDDEN};
    launch_row_copy(commands, step->row_count, &rows, 0, HIDDEN);
    launch_row_recall(commands, step, &rows, 0, 1, 0, HIDDEN);
    launch_row_remember(commands, step, 0, HIDDEN, 0);
    launch_row_mix(commands, step, &(PortableRowMix){.input = rows});
}

static void launch_flash_next(GpuCommands *commands, const SpanTables *step) {
    AttentionScratch scratch = {0, step->row_count, step->position_limit};
    launch_index(commands, step, (IndexArguments){.most = 512}, &scratch);
    launch_attention(commands, step,
                     &(AttentionLayer){.query_heads = 24, .kv_heads = 2, .head_size = 256, .most_blocks = 512},
                     &scratch);
    StreamArguments streams = {.inject = 1, .shares = 1, .gates = 1, .width = 2560};
    launch_streams_norm(commands, step->row_count, &streams);
    launch_streams_read(commands, step->row_count, &streams, true);
    launch_streams_write(commands, step->row_count, &streams);
    launch_silu(commands, step->row_count, 0, 320, 0);
    launch_ngram_mix(commands, step, (NgramArguments){.width = 2560});
}

static void launch_encoders(GpuCommands *commands, const SpanTables *step) {
    static const uint32_t head_sizes[] = {32, 72, 128};
    for (size_t i = 0; i < COUNT_OF(head_sizes); i++)
        launch_span_attention(commands, step,
                              &(AttentionLayer){.query_heads = 16, .kv_heads = 16, .head_size = head_sizes[i]}, 0);
    launch_layer_norm(commands, step->row_count, &(LayerNormArguments){.width = HIDDEN});
    launch_look_up(commands, step->row_count, &(LookUpArguments){.width = HIDDEN});
    launch_clamp(commands, step->row_count, &(ClampArguments){.width = HIDDEN});
}

static bool compile_set(bool plain_fma, const uint32_t *formats, int format_count, Error *error) {
    static const uint32_t row_counts[] = {1, 8, 2048};
    PortableDevice *device = vulkan_open(&(VulkanOptions){.plain_fma = plain_fma, .only_compiles = true}, error);
    if (!device) return false;
    GpuDeviceTable table = *device->gpu.table;
    table.barrier = skip_barrier;
    driver = device->table;
    device->gpu.table = &table;
    device->table = &(PortableTable){.pipeline = compile};
    GpuCommands commands = {.device = &device->gpu};
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        uint32_t rows = row_counts[i];
        SpanTables step = {0, 0, rows, 1, rows, rows, rows, false};
        for (int f = 0; f < format_count; f++) launch_matmuls(&commands, &step, formats[f]);
        launch_others(&commands, &step);
        launch_encoders(&commands, &step);
        launch_flash_next(&commands, &step);
    }
    table.close(&device->gpu);
    *error = commands.error;
    return error->status == STATUS_OK;
}

// Only NVIDIA's tiles take the direct kernels and their probe.
static bool check_all_compiled(Error *error) {
    for (size_t i = 0; SHADERS[i].name; i++)
        if (!is_compiled[i] && !strstr(SHADERS[i].name, "direct") && !strstr(SHADERS[i].name, "probe"))
            return FAIL(error, STATUS_NOT_FOUND, "nothing has launched %s", SHADERS[i].name);
    return true;
}

static bool find_format(const char *name, uint32_t *format, Error *error) {
    WeightType type = 0;
    while (strcmp(name, weight_type_name(type)) != 0)
        if (++type == WEIGHT_TYPE_COUNT) return FAIL(error, STATUS_INVALID, "there is no type %s", name);
    Tensor tensor = tensor_in_memory("weights", type, weight_type_layout(type), 1, RECORD_COLUMNS, "");
    PortableMatrix matrix;
    if (!portable_describe(&tensor, &matrix, error)) return false;
    *format = matrix.format;
    return true;
}

int main(int argc, char **argv) {
    uint32_t formats[WEIGHT_TYPE_COUNT];
    int count = MIN(argc - 1, WEIGHT_TYPE_COUNT);
    Error error;
    bool ok = true;
    for (int i = 0; ok && i < count; i++) ok = find_format(argv[1 + i], &formats[i], &error);
    if (ok && compile_set(false, formats, count, &error) && compile_set(true, formats, count, &error) &&
        check_all_compiled(&error))
        return 0;
    (void)fprintf(stderr, "error: %s\n", error.message);
    return 1;
}
