// Attention within spans, which keeps no keys: that of encoders and towers. A layer's window and pages do not count.
#pragma once

#include "backend/portable/attention/attention.h"

size_t span_attention_layer_scratch_bytes(const AttentionLayer *layer, uint32_t max_rows);

// For a layer that gpu_check_ops has accepted. The scratch may hold any bytes.
void launch_span_attention(GpuCommands *commands, const SpanTables *step, const AttentionLayer *layer, Address scratch);
