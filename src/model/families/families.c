#include "model/families/families.h"

#include "model/config/config_gguf.h"
#include "model/config/config_json.h"
#include "model/config/family.h"

extern const Family family_qwen35, family_qwen35_moe, family_gemma4, family_gemma3, family_qwen3, family_qwen3_moe,
    family_qwen2, family_llama;
extern const Family family_qwen3_next, family_nemotron_h, family_nemotron_h_moe, family_flash_next;

static const Family *const families[] = {&family_qwen35,     &family_qwen35_moe,     &family_gemma4,
                                         &family_gemma3,     &family_qwen3,          &family_qwen3_moe,
                                         &family_qwen2,      &family_llama,          &family_qwen3_next,
                                         &family_nemotron_h, &family_nemotron_h_moe, &family_flash_next};

Str families_name_in(const Checkpoint *checkpoint) {
    const Gguf *gguf = checkpoint_gguf(checkpoint);
    return gguf ? gguf_string_or(gguf_find(gguf, "general.architecture"), STR(""))
                : json_string_or(json_get(checkpoint_config(checkpoint), "model_type"), STR(""));
}

bool family_has_name(const Family *family, Str name) {
    for (size_t i = 0; i < COUNT_OF(family->model_types); i++)
        if (family->model_types[i] && str_is(name, family->model_types[i])) return true;
    return str_is(name, family->gguf_architecture);
}

// The files say for how many of its turns each axis lasts. Published models use every turn, which is all that a Rope
// can.
static bool interleaves_axes(const Checkpoint *checkpoint, const Config *config) {
    const Json *whole = checkpoint_config(checkpoint), *text = json_get(whole, "text_config");
    const Json *rope = json_get(text ? text : whole, "rope_parameters");
    const GgufValue *stored = checkpoint_gguf(checkpoint)
                                  ? section_find(config_section(checkpoint, config), "rope.dimension_sections")
                                  : NULL;
    for (size_t axis = 1; axis < 3; axis++) {
        int64_t turns = json_integer_or(json_at(json_get(rope, "mrope_section"), axis), axis == 1 ? 11 : 10);
        if (gguf_integer_at(stored, axis, turns) < (config->rope.dimensions / 2 + 2 - (int)axis) / 3) return false;
    }
    return true;
}

bool family_read_config(const Family *family, const Checkpoint *checkpoint, Arena *arena, Config *config,
                        Error *error) {
    *config = (Config){.family = family};
    if (family->own_config_size) {
        config->own = arena_alloc(arena, family->own_config_size);
        if (!config->own) return FAIL_NO_MEMORY(error);
    }
    if (!(checkpoint_gguf(checkpoint) ? config_from_gguf : config_from_json)(checkpoint, config, error) ||
        !config_check(config, error))
        return false;
    if (family->tower == TOWER_QWEN)
        config->rope.axes = interleaves_axes(checkpoint, config) ? ROPE_INTERLEAVED : ROPE_ONE_AXIS;
    return true;
}

bool families_read_config(const Checkpoint *checkpoint, Arena *arena, Config *config, Error *error) {
    Str name = families_name_in(checkpoint);
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (family_has_name(families[i], name))
            return family_read_config(families[i], checkpoint, arena, config, error);
    return FAIL(error, STATUS_UNSUPPORTED,
                "the model family \"%.*s\" is not supported (Qwen3.5 to 3.8, Qwen3-Next, Flash-Next, Gemma 3 and 4, "
                "Nemotron-H, "
                "Qwen3, Qwen2 and Llama are, and for embeddings BERT, XLM-R and nomic)",
                STR_ARGS(name));
}
