// The row ops of encoders and towers, as operations.h describes them. Widths are multiples of 4.
#pragma once

#include "backend/portable/driver.h"
#include "backend/portable/kernels/encoder/arguments.h"

void launch_layer_norm(GpuCommands *commands, uint32_t row_count, const LayerNormArguments *arguments);
void launch_look_up(GpuCommands *commands, uint32_t row_count, const LookUpArguments *arguments);
void launch_clamp(GpuCommands *commands, uint32_t row_count, const ClampArguments *arguments);
