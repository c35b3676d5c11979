#include "model/drafters/published.h"

#include <ctype.h>

// Releases of one shape have different drafters, so only its name tells a model. The shape guards against a name that
// happens to be in the path.
static const struct {
    const char *name; // in lower case, with only its letters and digits
    int layers, hidden_size;
    const char *drafter;
} published[] = {
    {"qwen354b", 32, 2560, "z-lab/Qwen3.5-4B-DFlash"},
    {"qwen359b", 32, 4096, "z-lab/Qwen3.5-9B-DFlash"},
    {"qwen3527b", 64, 5120, "z-lab/Qwen3.5-27B-DFlash"},
    {"qwen3535ba3b", 40, 2048, "z-lab/Qwen3.5-35B-A3B-DFlash"},
    {"qwen35122ba10b", 48, 3072, "z-lab/Qwen3.5-122B-A10B-DFlash"},
    {"qwen3627b", 64, 5120, "z-lab/Qwen3.6-27B-DFlash"},
    {"qwen3635ba3b", 40, 2048, "incoai/Qwen3.6-35B-A3B-DFlash2"},
    {"qwen3827b", 64, 5120, "z-lab/Qwen3.8-27B-DFlash2"},
    {"qwen38flashnext", 48, 2560, "incoai/Qwen3.8-Flash-Next-DFlash2"},
    {"gemma4e2bit", 35, 1536, "google/gemma-4-E2B-it-assistant"},
    {"gemma4e4bit", 42, 2560, "google/gemma-4-E4B-it-assistant"},
    {"gemma412bit", 48, 3840, "google/gemma-4-12B-it-assistant"},
    {"gemma426ba4bit", 30, 2816, "google/gemma-4-26B-A4B-it-assistant"},
    {"gemma431bit", 60, 5376, "google/gemma-4-31B-it-assistant"},
};

// Of the last match in the text, which in a path is the one nearest to the file. Returns NULL if there is none.
static const char *drafter_named_in(Str text, const ModelInfo *info) {
    char plain[512];
    size_t size = 0;
    for (size_t i = text.size - MIN(text.size, sizeof plain - 1); i < text.size; i++)
        if (isalnum((unsigned char)text.data[i])) plain[size++] = (char)tolower((unsigned char)text.data[i]);
    for (size_t start = size; start-- > 0;) {
        for (size_t i = 0; i < COUNT_OF(published); i++) {
            if (published[i].layers == info->layers && published[i].hidden_size == info->hidden_size &&
                str_starts_with((Str){plain + start, size - start}, str_from(published[i].name)))
                return published[i].drafter;
        }
    }
    return NULL;
}

const char *drafter_published_for(const Checkpoint *model, const ModelInfo *info) {
    const Gguf *gguf = checkpoint_gguf(model);
    const char *found = gguf ? drafter_named_in(gguf_string_or(gguf_find(gguf, "general.name"), STR("")), info) : NULL;
    if (!found) found = drafter_named_in(str_from(checkpoint_path(model)), info);
    bool has_only_mtp = info->drafter.kind == DRAFTER_MTP && strcmp(info->drafter.name, "MTP") == 0;
    return info->drafter.kind == DRAFTER_NONE || has_only_mtp ? found : NULL;
}
