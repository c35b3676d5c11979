// The indexer, which chooses the blocks that each row attends to, as Indexer in operations.h describes it.
#pragma once

#include "backend/portable/attention/attention.h"
#include "backend/portable/kernels/sparse/arguments.h"

size_t portable_index_scratch_bytes(uint32_t max_rows, uint32_t max_positions);

// Fills in the step's tables, the scratch and the turns. An indexer with no `most` blocks only stores its keys.
void launch_index(GpuCommands *commands, const SpanTables *step, IndexArguments arguments,
                  const AttentionScratch *scratch);
