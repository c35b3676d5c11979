#include "backend/portable/matmul/plan.h"

static uint32_t ways_of(const MatmulArguments *arguments) {
    return arguments->kind == MATMUL_PAIRED ? 2 : 1;
}

static uint32_t panels_of(const MatmulArguments *arguments) {
    return CEIL_DIV(arguments->outputs, PANEL_OUTPUTS);
}

static uint32_t power_of_two_from(uint32_t least, uint32_t wanted) {
    while (least < wanted) least *= 2;
    return least;
}

void matmul_cut(MatmulArguments *arguments, uint32_t wanted) {
    arguments->slice_records = CEIL_DIV(arguments->records, wanted);
    arguments->slices = CEIL_DIV(arguments->records, arguments->slice_records);
}

// About as many chains as a large GPU runs at once. With few rows it needs them to keep its memory busy, and any more
// would make a second wave.
enum { CHAINS_AT_ONCE = 4224 };

// All of a panel's slices fit in one workgroup.
uint32_t matmul_slices(MatmulMethod method, const MatmulArguments *arguments) {
    uint32_t wanted = MAX(CHAINS_AT_ONCE / panels_of(arguments), 1);
    uint32_t most = method == MATMUL_FMA ? 8 : method == MATMUL_STAGED || method == MATMUL_TENSOR ? 4 : 8;
    if (method == MATMUL_FMA || method == MATMUL_STAGED) most /= ways_of(arguments);
    return MIN(MIN(wanted, most), method == MATMUL_DIRECT ? arguments->records : CEIL_DIV(arguments->records, 2));
}

MatmulPlan matmul_plan_direct(uint32_t format, const MatmulArguments *arguments, DirectShape shape) {
    uint32_t subgroups = shape.apart ? arguments->slices : shape.subgroups;
    uint32_t roomy_chains = CHAINS_AT_ONCE * (arguments->slice_records > 3 ? 3 : 1) / 4;
    bool is_early = shape.panels * shape.row_tiles == 1 && panels_of(arguments) * arguments->slices <= roomy_chains;
    return (MatmulPlan){
        {"matmul_direct",
         32 * subgroups,
         {format, arguments->kind, shape.apart, shape.panels, shape.row_tiles, arguments->slices > 1, is_early}},
        8 * shape.row_tiles,
        shape.panels / ways_of(arguments) * (shape.apart ? 1 : subgroups)};
}

static DirectShape direct_shape(const MatmulArguments *arguments) {
    uint32_t tiles = power_of_two_from(1, CEIL_DIV(arguments->rows, 8)), ways = ways_of(arguments);
    bool apart = arguments->slices > 1;
    if (tiles <= 2) return (DirectShape){apart, ways, tiles, 1};
    if (tiles <= 16) return (DirectShape){apart, 2, 4, 2};
    return (DirectShape){false, 2, 8, 4};
}

static MatmulPlan plan_staged(const PortableDevice *device, uint32_t format, const MatmulArguments *arguments) {
    const DeviceTraits *traits = &device->traits;
    uint32_t ways = ways_of(arguments), rows = power_of_two_from(traits->tile_n, MIN(arguments->rows, 128));
    // A software device compiles slowly and gains little from more shapes.
    if (device->gpu.is_software && rows > traits->tile_n) rows = 32;
    bool is_few = rows <= (device->gpu.is_software ? traits->tile_n : 16), apart = is_few && arguments->slices > 1;
    bool is_large = rows == 128 && FORMAT_QUARTER_BYTES(format) <= 40; // two wider quarters a thread spill on AMD
    uint32_t units = apart ? arguments->slices * ways : is_few ? ways : is_large ? 8 : 4;
    uint32_t threads = MIN(64 * units, KERNEL_THREADS_MAX), subgroups = threads / traits->subgroup_size;
    uint32_t down = is_few ? 1 : MIN(2, rows / traits->tile_n);
    uint32_t across = MIN(subgroups / down, units * PANEL_OUTPUTS / traits->tile_m);
    return (MatmulPlan){
        {"matmul_staged", threads, {format, apart, units, rows, across, down}}, rows, apart ? 1 : units / ways};
}

static MatmulPlan plan_fma(const PortableDevice *device, uint32_t format, const MatmulArguments *arguments) {
    bool is_software = device->gpu.is_software;
    if (arguments->rows > 48)
        return (MatmulPlan){{"gemm_fma", 128, {format, is_software ? 1 : 16}}, 64, 8 / ways_of(arguments)};
    uint32_t rows = power_of_two_from(1, MIN(arguments->rows, is_software ? 2 : 4));
    uint32_t threads = ROUND_UP(32 * arguments->slices * ways_of(arguments), device->traits.subgroup_size);
    return (MatmulPlan){{"gemv_fma", threads, {format, rows}}, rows, 1};
}

// A simdgroup takes at most 32 rows by 32 outputs, as in MLX. Wide quarters would spill before the M3, so fewer are
// held.
static MatmulPlan plan_apple(MatmulMethod method, uint32_t format, const MatmulArguments *arguments) {
    uint32_t ways = ways_of(arguments), threads = 32 * arguments->slices;
    bool is_tensor = method == MATMUL_TENSOR, is_wide = FORMAT_QUARTER_BYTES(format) > 56;
    if (method == MATMUL_SIMDGROUP_OR_CHAINS && arguments->rows <= 2)
        return (MatmulPlan){
            {"gemv_chains", threads, {format, arguments->kind, arguments->rows}}, arguments->rows, 2 / ways};
    uint32_t rows = power_of_two_from(is_tensor ? 16 : 8, MIN(arguments->rows, 32));
    uint32_t panels = is_wide && !is_tensor ? ways : 2, teams = rows < 32 ? 1 : MIN(KERNEL_THREADS_MAX / threads, 4);
    return (MatmulPlan){{is_tensor ? "matmul_tensor" : "matmul_simdgroup",
                         teams * threads,
                         {format, arguments->kind, panels, rows, teams}},
                        rows,
                        teams * panels / ways};
}

MatmulPlan matmul_plan(const PortableDevice *device, MatmulMethod method, uint32_t format,
                       const MatmulArguments *arguments) {
    if (method == MATMUL_FMA) return plan_fma(device, format, arguments);
    if (method == MATMUL_STAGED) return plan_staged(device, format, arguments);
    if (method != MATMUL_DIRECT) return plan_apple(method, format, arguments);
    return matmul_plan_direct(format, arguments, direct_shape(arguments));
}
