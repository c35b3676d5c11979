#include "backend/cpu/kernels/set.h"

const Kernels KERNEL(kernels) = {
    .name = STRING_OF(INSTRUCTION_SET),
    .title = SET_TITLE,
    .panel_outputs = PANEL,
    .tile_rows = TILE_ROWS,
    .normalize = KERNEL(normalize),
    .gate_by_silu = KERNEL(gate_by_silu),
    .add_scaled = KERNEL(add_scaled),
    .make_operand = KERNEL(make_operand),
    .multiply = KERNEL(multiply),
    .multiply_streams = KERNEL(multiply_streams),
    .store_token = KERNEL(store_token),
    .attend_page = KERNEL(attend_page),
    .merge_partial = KERNEL(merge_partial),
    .finish_partial = KERNEL(finish_partial),
    .convolve = KERNEL(convolve),
    .recur = KERNEL(recur),
    .all_finite = KERNEL(all_finite),
    .greatest = KERNEL(greatest),
    .sum_of_exps = KERNEL(sum_of_exps),
    .find_at_least = KERNEL(find_at_least),
};
