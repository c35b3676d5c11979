#include "formats/schemes/scheme.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { CONFIG_GROUPS_MAX = 256, PATTERNS_MAX = 1024, PATTERN_STEPS_MAX = 10000, USUAL_BLOCK = 128 };

// `names` ends with NULL. Their case does not count.
static bool is_among(Str name, const char *const *names) {
    for (; *names; names++)
        if (strcasecmp(name.data, *names) == 0) return true;
    return false;
}

#define IS_AMONG(name, ...) is_among(name, (const char *const[]){__VA_ARGS__, NULL})

static Str text_of(const Json *object, const char *key, const char *fallback) {
    return json_string_or(json_get(object, key), str_from(fallback));
}

static bool refuse(const char *scheme, const char *variant, Error *error) {
    return FAIL(error, STATUS_UNSUPPORTED,
                "the weights are quantized with %.40s%s%.80s, which Hearth does not support; "
                "use a GGUF, MLX or unquantized copy of the model",
                scheme, *variant ? " " : "", variant);
}

static bool refuse_setting(const char *scheme, const char *key, Str value, Error *error) {
    char variant[80];
    snprintf(variant, sizeof variant, "and %s %.40s", key, value.data);
    return refuse(scheme, variant, error);
}

// A group of 0 or less is the whole row.
static bool check_integers(const char *scheme, int64_t bits, int64_t group, Error *error) {
    if (bits >= 2 && bits <= 8 && bits != 7 && (group <= 0 || group % 32 == 0)) return true;
    char variant[80];
    snprintf(variant, sizeof variant, "at %" PRId64 " bits in groups of %" PRId64, bits, group);
    return refuse(scheme, variant, error);
}

static bool check_awq(const Json *settings, Error *error) {
    Str version = text_of(settings, "version", text_of(settings, "format", "gemm").data);
    Str backend = text_of(settings, "backend", "");
    int64_t bits = json_integer_or(json_get(settings, "bits"), 4);
    if (!IS_AMONG(version, "gemm")) return refuse_setting("awq", "version", version, error);
    if (IS_AMONG(backend, "llm-awq", "llm_awq")) return refuse_setting("awq", "backend", backend, error);
    if (bits != 4) return refuse("awq", "at other than 4 bits", error);
    return check_integers("awq", bits, json_integer_or(json_get(settings, "group_size"), -1), error);
}

// With desc_act the columns of a group are scattered over the row, unless the groups were fixed beforehand.
static bool check_gptq_modules(const Json *settings, const Json *defaults, Error *error) {
    const Json *bits = json_get(settings, "bits"), *size = json_get(settings, "group_size");
    const Json *is_reordered = json_get(settings, "desc_act");
    int64_t group = json_integer_or(size ? size : json_get(defaults, "group_size"), -1);
    if (json_bool_or(is_reordered ? is_reordered : json_get(defaults, "desc_act"), false) && group > 0 &&
        !json_bool_or(json_get(defaults, "static_groups"), false))
        return refuse("gptq", "and desc_act (activation order)", error);
    return check_integers("gptq", json_integer_or(bits ? bits : json_get(defaults, "bits"), 4), group, error);
}

static bool check_gptq(Scheme *scheme, Error *error) {
    const Json *settings = scheme->settings, *overrides = json_get(settings, "dynamic");
    Str format = text_of(settings, "checkpoint_format", text_of(settings, "format", "gptq").data);
    if (json_bool_or(json_get(settings, "is_marlin_format"), false)) format = STR("marlin");
    if (!IS_AMONG(format, "gptq", "gptq_v2")) return refuse_setting("gptq", "the format", format, error);
    scheme->zero_bias = IS_AMONG(format, "gptq");
    if (json_get(settings, "rotation")) return refuse("gptq", "and a rotation", error);
    for (size_t i = 0; i < json_count(overrides); i++)
        if (!check_gptq_modules(&overrides->items[i], settings, error)) return false;
    return check_gptq_modules(settings, settings, error);
}

static bool check_compressed_format(const Json *settings, Error *error) {
    Str format = text_of(settings, "format", "dense");
    return IS_AMONG(format, "dense", "mixed-precision", "pack-quantized", "int-quantized", "float-quantized",
                    "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized") ||
           refuse_setting("compressed-tensors", "the format", format, error);
}

static bool check_compressed_group(const Json *group, Error *error) {
    const Json *weights = json_get(group, "weights"), *order = json_get(weights, "actorder");
    if (!check_compressed_format(group, error)) return false;
    if (json_bool_or(order, false) || IS_AMONG(json_string_or(order, STR("")), "group", "dynamic"))
        return refuse("compressed-tensors", "and actorder by group", error);
    return !weights || !IS_AMONG(text_of(weights, "type", "int"), "int") ||
           check_integers("compressed-tensors", json_integer_or(json_get(weights, "num_bits"), 8),
                          json_integer_or(json_get(weights, "group_size"), -1), error);
}

static bool check_compressed_tensors(const Json *settings, Error *error) {
    const Json *groups = json_get(settings, "config_groups");
    Str sparsity = text_of(json_get(settings, "sparsity_config"), "format", "dense");
    if (!IS_AMONG(sparsity, "dense")) return refuse_setting("compressed-tensors", "the sparse format", sparsity, error);
    if (json_count(json_get(json_get(settings, "transform_config"), "config_groups")))
        return refuse("compressed-tensors", "and a transform_config (rotations)", error);
    size_t patterns = 0;
    for (size_t i = 0; i < json_count(groups); i++) {
        if (!check_compressed_group(&groups->items[i], error)) return false;
        const Json *targets = json_get(&groups->items[i], "targets");
        for (size_t k = 0; k < json_count(targets); k++)
            patterns += str_starts_with(json_string_or(&targets->items[k], STR("")), STR("re:"));
    }
    if (patterns > PATTERNS_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "config.json has more than %d patterns among its targets", PATTERNS_MAX);
    return check_compressed_format(settings, error);
}

// The others scale or correct a matrix's input, or pack their codes in other ways. Without a name, only KV is rounded.
static bool check_modelopt_algorithm(const Json *settings, Error *error) {
    Str algorithm = text_of(settings, "quant_algo", "");
    return IS_AMONG(algorithm, "", "NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8",
                    "MIXED_PRECISION") ||
           refuse("modelopt", algorithm.data, error);
}

static bool check_modelopt(const Json *settings, Error *error) {
    const Json *layers = json_get(settings, "quantized_layers");
    for (size_t i = 0; i < json_count(layers); i++)
        if (!check_modelopt_algorithm(&layers->items[i], error)) return false;
    return check_modelopt_algorithm(settings, error);
}

static const Json *settings_of(const Json *config) {
    static const char *const keys[] = {"quantization", "quantization_config", "compression_config"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_get(config, keys[i])) return json_get(config, keys[i]);
    return json_get(json_get(config, "text_config"), "quantization_config");
}

bool scheme_read(const Json *config, const Json *modelopt, Scheme *scheme, Error *error) {
    const Json *settings = settings_of(config);
    *scheme = (Scheme){SCHEME_MLX, settings, 0};
    if (json_count(json_get(settings, "config_groups")) > CONFIG_GROUPS_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "config.json has more than %d config_groups", CONFIG_GROUPS_MAX);
    // A conversion to MLX may have kept ModelOpt's file, and its own settings then have `bits`.
    bool is_modelopt = json_get(settings, "quant_algo") || (modelopt && !json_get(settings, "bits"));
    Str method = text_of(settings, "quant_method", is_modelopt ? "modelopt" : "affine");
    if (IS_AMONG(method, "fp8")) {
        scheme->kind = SCHEME_FP8;
        Str format = text_of(settings, "fmt", "e4m3");
        return IS_AMONG(format, "e4m3") || refuse_setting("fp8", "the format", format, error);
    }
    if (IS_AMONG(method, "awq")) return scheme->kind = SCHEME_AWQ, check_awq(settings, error);
    if (IS_AMONG(method, "gptq")) return scheme->kind = SCHEME_GPTQ, check_gptq(scheme, error);
    if (IS_AMONG(method, "compressed-tensors"))
        return scheme->kind = SCHEME_COMPRESSED_TENSORS, check_compressed_tensors(settings, error);
    if (str_starts_with(method, STR("modelopt"))) {
        scheme->kind = SCHEME_MODELOPT;
        return check_modelopt(settings, error) && check_modelopt(json_get(modelopt, "quantization"), error);
    }
    if (!IS_AMONG(method, "affine")) return refuse(method.data, "", error);
    Str mode = text_of(settings, "mode", "affine");
    return IS_AMONG(mode, "affine", "mxfp4", "nvfp4", "mxfp8") || refuse(mode.data, "", error);
}

// A target is a module's name, or "re:" and a pattern that matches from the start of one.
static bool is_target(Str target, Str module) {
    if (!str_starts_with(target, STR("re:"))) return str_equal(target, module);
    int cause;
    PCRE2_SIZE where;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)target.data + 3, target.size - 3, PCRE2_ANCHORED, &cause, &where, NULL);
    pcre2_match_data *match = code ? pcre2_match_data_create(1, NULL) : NULL;
    pcre2_match_context *limits = match ? pcre2_match_context_create(NULL) : NULL;
    bool matches = limits && pcre2_set_match_limit(limits, PATTERN_STEPS_MAX) == 0 &&
                   pcre2_match(code, (PCRE2_SPTR)module.data, module.size, 0, 0, match, limits) >= 0;
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return matches;
}

// A group that names the module comes before one for all linear layers, and that before any other.
static int claim_on(const Json *group, Str module) {
    const Json *targets = json_get(group, "targets");
    int claim = 0;
    for (size_t i = 0; i < json_count(targets); i++) {
        Str target = json_string_or(&targets->items[i], STR(""));
        if (is_target(target, module)) return 2;
        claim |= str_is(target, "Linear");
    }
    return claim;
}

static int fitting_bits(const Json *group, int64_t words, int64_t groups) {
    const Json *weights = json_get(group, "weights");
    int64_t bits = json_integer_or(json_get(weights, "num_bits"), 8);
    int64_t size = json_integer_or(json_get(weights, "group_size"), -1);
    if (!weights || !IS_AMONG(text_of(weights, "type", "int"), "int") || words * 32 % bits) return 0;
    int64_t columns = words * 32 / bits;
    return (size > 0 ? columns % size == 0 && columns / size == groups : groups == 1) ? (int)bits : 0;
}

// The shapes nearly always tell. The module's name is asked only where they fit several widths.
int scheme_packed_bits(const Scheme *scheme, Str module, int64_t words, int64_t groups) {
    const Json *all = json_get(scheme->settings, "config_groups"), *best = NULL;
    int best_bits = 0;
    bool has_several = false;
    for (size_t i = 0; i < json_count(all); i++) {
        int bits = fitting_bits(&all->items[i], words, groups);
        has_several |= bits && best_bits && bits != best_bits;
        if (bits) best_bits = bits;
    }
    for (size_t i = 0; has_several && i < json_count(all); i++) {
        int bits = fitting_bits(&all->items[i], words, groups);
        if (bits && (!best || claim_on(&all->items[i], module) > claim_on(best, module))) {
            best = &all->items[i];
            best_bits = bits;
        }
    }
    return best_bits;
}

static bool blocks_fit(const Json *sizes, const int64_t matrix[2], const int64_t grid[2], int64_t block[2]) {
    for (size_t i = 0; i < 2; i++) {
        block[i] = MIN(json_integer_or(json_at(sizes, i), USUAL_BLOCK), matrix[i]);
        if (block[i] < 1 || CEIL_DIV(matrix[i], block[i]) != grid[i]) return false;
    }
    return true;
}

bool scheme_find_blocks(const Scheme *scheme, const int64_t matrix[2], const int64_t grid[2], int64_t block[2]) {
    const Json *groups = json_get(scheme->settings, "config_groups");
    for (size_t i = 0; i < json_count(groups); i++) {
        const Json *sizes = json_get(json_get(&groups->items[i], "weights"), "block_structure");
        if (sizes && blocks_fit(sizes, matrix, grid, block)) return true;
    }
    return blocks_fit(json_get(scheme->settings, "weight_block_size"), matrix, grid, block);
}
