// Which neighbouring instructions may share a kernel, as far as the program alone decides that. The step's rows decide
// the rest, when it is encoded.
#pragma once

#include "backend/cuda/instruction.h"

// Whether it has a `matmul`. It may be NULL.
bool is_matmul(const Instruction *instruction);
bool needs_staging(const Instruction *instruction); // likewise
bool next_stages_its_rows(const Instruction *instruction);

// Whether the norm after a write of streams can be done with it.
bool norm_can_join(const Instruction *instruction);

// NULL unless a read of streams can stage its output for the next instruction.
const Staging *staging_after_read(const Instruction *instruction);

// Sets `mixer` and `gates_read` in all instructions from this one on.
void find_mixers(Instruction *first, Arena *arena);
