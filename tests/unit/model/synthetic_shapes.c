#include "synthetic.h"

// Layers, hidden, FFN, vocabulary; query heads, KV heads, head size, rotated; delta key and value heads.
static const SyntheticShape shapes[] = {
    {"0.8B", "qwen35", 24, 1024, 3584, 248320, 8, 2, 256, 64, 16, 16, .tied_head = true},
    {"4B", "qwen35", 32, 2560, 9216, 248320, 16, 4, 256, 64, 16, 32, .tied_head = true},
    {"9B", "qwen35", 32, 4096, 12288, 248320, 16, 4, 256, 64, 16, 32, .tied_head = false},
    {"27B", "qwen35", 64, 5120, 17408, 248320, 24, 4, 256, 64, 16, 48, .tied_head = false},
    {"35B-A3B", "qwen35moe", 40, 2048, 0, 248320, 16, 2, 256, 64, 16, 32, .experts = {256, 8, 512}},
    {"122B-A10B", "qwen35moe", 48, 3072, 0, 248320, 32, 2, 256, 64, 16, 64, .experts = {256, 8, 1024}},
    {"Flash-Next", "qwen4exp", 48, 2560, 0, 248320, 24, 2, 256, 64, 16, 48, .experts = {512, 10, 640},
     .flash = {320, 2048, 16, 160}},
    {"30B-A3B", "qwen3moe", 48, 2048, 0, 151936, 32, 4, 128, 128, .experts = {128, 8, 768}},
    {"next-80B-A3B", "qwen3next", 48, 2048, 0, 151936, 16, 2, 256, 64, 16, 32, .experts = {512, 10, 512}},
    {"nemotron-9B", "nemotron_h", 56, 4480, 15680, 131072, 40, 8, 128,
     .nemotron = {"M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-", 128, 80, 8, 128}},
    {"nemotron-30B-A3B", "nemotron_h_moe", 52, 2688, 0, 131072, 32, 2, 128, .experts = {128, 6, 1856},
     .nemotron = {"MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", 64, 64, 8, 128}},
    {"gemma-E2B", "gemma4", 35, 1536, 6144, 262144, 8, 1, 512, 512, .tied_head = true,
     .gemma = {5, 512, 1, 256, 20, 256, .doubles_ffn = true}},
    {"gemma-E4B", "gemma4", 42, 2560, 10240, 262144, 8, 2, 512, 512, .tied_head = true,
     .gemma = {6, 512, 2, 256, 18, 256, .doubles_ffn = false}},
    {"gemma-26B-A4B", "gemma4", 30, 2816, 2112, 262144, 16, 2, 512, 512, .tied_head = true, .experts = {128, 8, 704},
     .gemma = {6, 1024, 8, 256, .keys_are_values = true}},
    {"gemma-31B", "gemma4", 60, 5376, 21504, 262144, 32, 4, 512, 512, .tied_head = true,
     .gemma = {6, 1024, 16, 256, .keys_are_values = true}},

    {"small-moe", "qwen35moe", 4, 256, 0, 515, 2, 1, 256, 64, 1, 2, .experts = {16, 4, 256}},
    {"small-flash", "qwen4exp", 4, 64, 0, 300, 6, 2, 64, 16, 1, 2, .experts = {8, 3, 32}, .flash = {32, 24, 4, 32}},
    {"many-experts", "qwen35moe", 4, 256, 0, 515, 2, 1, 256, 64, 1, 2, .experts = {256, 4, 512}},
    {"small-qwen3-moe", "qwen3moe", 2, 128, 0, 300, 4, 2, 64, 64, .experts = {12, 3, 96}},
    {"small-next", "qwen3next", 4, 256, 0, 300, 2, 1, 256, 64, 2, 4, .experts = {8, 3, 32}},
    {"small-nemotron", "nemotron_h", 5, 96, 160, 300, 2, 1, 64, .nemotron = {"M-*M-", 8, 80, 2, 128}},
    {"small-nemotron-moe", "nemotron_h_moe", 5, 128, 0, 300, 4, 2, 64, .experts = {8, 3, 96},
     .nemotron = {"ME*ME", 4, 32, 1, 256}},
    {"small-gemma", "gemma4", 4, 256, 256, 515, 4, 1, 512, 512, .tied_head = true,
     .gemma = {2, 100, 2, 256, .keys_are_values = true}},
    {"small-gemma-shared", "gemma4", 6, 128, 96, 300, 2, 1, 128, 128, .tied_head = true,
     .gemma = {3, 40, 1, 64, 3, 32, .doubles_ffn = true}},
    {"small-gemma-moe", "gemma4", 2, 128, 160, 300, 4, 1, 128, 128, .tied_head = true, .experts = {8, 2, 96},
     .gemma = {2, 64, 2, 64, .keys_are_values = true}},
    {"small-gemma3", "gemma3", 4, 128, 256, 300, 4, 1, 256, 256, .tied_head = true,
     .gemma = {3, 50, 1, 256, .keys_are_values = false}},
};

const SyntheticShape *synthetic_shape(const char *name) {
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        if (strcmp(shapes[i].name, name) == 0) return &shapes[i];
    return NULL;
}
