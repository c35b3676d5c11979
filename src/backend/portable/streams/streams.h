// The ops on residual streams, and the n-grams that are mixed into them, as operations.h describes them.
#pragma once

#include "backend/portable/driver.h"
#include "backend/portable/kernels/streams/arguments.h"
#include "backend/portable/span_tables.h"

void launch_streams_norm(GpuCommands *commands, uint32_t row_count, const StreamArguments *arguments);
void launch_streams_read(GpuCommands *commands, uint32_t row_count, const StreamArguments *arguments,
                         bool reads_operand);
void launch_streams_write(GpuCommands *commands, uint32_t row_count, const StreamArguments *arguments);
void launch_silu(GpuCommands *commands, uint32_t row_count, Address rows, uint32_t width, Address operand);

// Fills in the step's tables.
void launch_ngram_mix(GpuCommands *commands, const SpanTables *step, NgramArguments arguments);
