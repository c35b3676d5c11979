// Sparse attention copies the blocks that a row has chosen into a page of its own, and attends to that as to any other.
#pragma once

#include "backend/cpu/context.h"

// Both are one KV head of a page, laid out as simd/kernels.h says. The blocks are numbered within their pages.
void cpu_gather_block(KvType type, int head_size, const void *from, int from_block, void *to, int to_block);
