// Choosing a method. No vendor promises which lane holds which element of a tile, so the device is asked.
#include "backend/portable/matmul/matmul.h"

#include "base/half.h"

#include <string.h>

enum { PROBED_LANES = 64, PROBED_ELEMENTS = 32 }; // as tile_probe.comp writes them

typedef float TilePlaces[3][PROBED_LANES][PROBED_ELEMENTS];

static bool has_direct_layout(TilePlaces places) {
    bool same = true;
    for (int lane = 0; lane < 32; lane++) {
        int g = lane / 4, pair = lane % 4 * 2;
        for (int i = 0; i < 8; i++) {
            int in_a = (g + i / 4 * 8) * 16 + pair + i % 2 + i / 2 % 2 * 8;
            int in_b = (pair + i % 2 + i / 2 * 8) * 16 + g, in_c = (g + i / 2 * 8) * 16 + pair + i % 2;
            same &= places[0][lane][i] == (float)in_a;
            same &= i >= 4 || (places[1][lane][i] == (float)in_b && places[2][lane][i] == (float)in_c);
        }
    }
    return same;
}

// A trial product of one panel pair by one record of f16 weights, which lie just as an operand does.
enum { TRIAL_SIDE = 32, TRIAL_HALVES = TRIAL_SIDE * RECORD_COLUMNS, FORMAT_F16 = 16 };

typedef struct {
    uint16_t weights[TRIAL_HALVES];
    float scales[TRIAL_SIDE];
    uint16_t inputs[TRIAL_HALVES];
    float results[2][TRIAL_SIDE][TRIAL_SIDE];
} Trial;

static bool run_trial(GpuDevice *gpu, GpuMemory trial, MatmulMethod method, uint32_t rows, int into, Error *error) {
    GpuCommands *commands = gpu->table->begin(gpu, GPU_QUEUE_COMPUTE, false, error);
    if (!commands) return false;
    launch_matmul(commands, &(MatmulInput){method, trial.address, trial.address + offsetof(Trial, inputs), rows, 0},
                  &(PortableMatrix){trial.address, FORMAT_F16, TRIAL_SIDE, RECORD_COLUMNS}, 0,
                  trial.address + offsetof(Trial, results) + (size_t)into * sizeof(float[TRIAL_SIDE][TRIAL_SIDE]));
    return gpu_commands_finish(commands, error);
}

// Small integers have exact sums in any order, so only a lane that holds other elements than the kernel thinks can
// change them.
static bool probe_lanes(GpuDevice *gpu, GpuMemory memory, MatmulMethod method, Error *error) {
    Trial *trial = memory.host;
    for (uint32_t i = 0; i < TRIAL_HALVES; i++) {
        trial->weights[i] = f16_from_float((float)(mix64(i) % 15) - 7);
        trial->inputs[i] = f16_from_float((float)(mix64(i + TRIAL_HALVES) % 15) - 7);
    }
    uint32_t rows = method == MATMUL_TENSOR ? 16 : 8;
    if (!run_trial(gpu, memory, method, rows, 0, error)) return false;
    for (uint32_t row = 0; row < rows; row++) {
        for (uint32_t output = 0; output < TRIAL_SIDE; output++) {
            float sum = 0;
            for (uint32_t i = 0; i < RECORD_COLUMNS; i++)
                sum += float_from_f16(trial->weights[OPERAND_INDEX(1, output, i)]) *
                       float_from_f16(trial->inputs[OPERAND_INDEX(1, row, i)]);
            if (trial->results[0][row][output] != sum)
                return FAIL(error, STATUS_COMPUTE,
                            "the lanes of %s do not hold the elements that the %s kernels expect", gpu->name,
                            method == MATMUL_TENSOR ? "tensor" : "matrix");
        }
    }
    return true;
}

// Its exponent's field is at most `exponent`, where 0 makes a subnormal.
static uint16_t random_half(uint32_t seed, uint32_t exponent) {
    uint64_t bits = mix64(seed + 1);
    return (uint16_t)((bits & 0x83ff) | (bits >> 32) % (exponent + 1) << 10);
}

// Terms of very different sizes round differently in any other order. Some sums are of subnormals alone, which one
// unit might flush.
static bool probe_chains(GpuDevice *gpu, GpuMemory memory, MatmulMethod *method, Error *error) {
    Trial *trial = memory.host;
    for (uint32_t line = 0; line < TRIAL_SIDE; line++) {
        for (uint32_t i = 0; i < RECORD_COLUMNS; i++) {
            uint32_t at = OPERAND_INDEX(1, line, i);
            trial->weights[at] = random_half(at, MIN(line, 30));
            trial->inputs[at] = random_half(at + TRIAL_HALVES, line ? 0 : 20);
        }
    }
    if (!run_trial(gpu, memory, MATMUL_SIMDGROUP, 2, 0, error) ||
        !run_trial(gpu, memory, MATMUL_SIMDGROUP_OR_CHAINS, 2, 1, error))
        return false;
    if (memcmp(trial->results[0], trial->results[1], sizeof(float[2][TRIAL_SIDE])) == 0)
        *method = MATMUL_SIMDGROUP_OR_CHAINS;
    return true;
}

// A probe that fails is an error, so that a kernel set is always what its name says. The self-test then takes the next.
static bool choose_apple_method(PortableDevice *device, MatmulMethod *method, Error *error) {
    GpuDevice *gpu = &device->gpu;
    GpuMemory memory;
    if (!gpu->table->allocate(gpu, GPU_MEMORY_HOST, sizeof(Trial), "a probe", &memory, error)) return false;
    for (int i = 0; i < TRIAL_SIDE; i++) ((Trial *)memory.host)->scales[i] = OPERAND_SCALE;
    *method = device->traits.has_tensor_ops ? MATMUL_TENSOR : MATMUL_SIMDGROUP;
    bool ok = probe_lanes(gpu, memory, *method, error) &&
              (*method == MATMUL_TENSOR || probe_chains(gpu, memory, method, error));
    gpu->table->release(gpu, memory);
    return ok;
}

bool matmul_choose_method(PortableDevice *device, MatmulMethod *method, Error *error) {
    const DeviceTraits *traits = &device->traits;
    *method = traits->tile_m ? MATMUL_STAGED : MATMUL_FMA;
    if (traits->tile_m && traits->runs_msl) return choose_apple_method(device, method, error);
    if (traits->subgroup_size != 32 || traits->tile_m != 16 || traits->tile_n != 8 || traits->tile_k != 16) return true;
    GpuDevice *gpu = &device->gpu;
    GpuMemory places;
    if (!gpu->table->allocate(gpu, GPU_MEMORY_HOST, sizeof(TilePlaces), "a probe", &places, error)) return false;
    memset(places.host, 0xff, places.size);
    GpuCommands *commands = gpu->table->begin(gpu, GPU_QUEUE_COMPUTE, false, error);
    if (commands)
        launch(commands, &(Kernel){.name = "tile_probe", .threads = 32},
               &(Dispatch){{1}, &places.address, sizeof(Address), 0});
    bool ok = commands && gpu_commands_finish(commands, error);
    if (ok && has_direct_layout(places.host)) *method = MATMUL_DIRECT;
    gpu->table->release(gpu, places);
    return ok;
}
