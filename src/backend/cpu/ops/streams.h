// The ops on residual streams, and the n-grams that are mixed into them.
#pragma once

#include "backend/cpu/context.h"

// For the table of row ops.
PoolWork cpu_norm_streams, cpu_read_streams, cpu_write_streams, cpu_silu;

Needs cpu_ngram_needs(const NgramMix *mix);
void cpu_mix_ngrams(CpuPass *pass, const NgramMix *mix);
