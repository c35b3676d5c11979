#include "model/blocks/experts.h"

#include "formats/tensor_view.h"

#include <stdio.h>
#include <stdlib.h>

enum { GATE, UP, DOWN, ROLES };

typedef struct {
    Loader *loader;
    int count;
    Tensor *views;                 // [role][count]
    const char *role_names[ROLES]; // NULL for one that is absent
} Gathering;

static int rows_of(const Config *config, int role) {
    return role == DOWN ? config->hidden_size : config->experts.width;
}

// Opens a tensor that holds `count` experts from `first` on, each with its matrices of `roles` roles in a row.
static void gather(Gathering *gathering, TensorName name, int first, int count, int first_role, int roles) {
    Loader *loader = gathering->loader;
    const Config *config = loader->config;
    int rows = rows_of(config, first_role), columns = rows_of(config, first_role == DOWN ? GATE : DOWN);
    Tensor tensor = loader_matrix(loader, name, count * roles * rows, columns);
    for (int i = 0; !loader->failed && i < count * roles; i++)
        gathering->views[(first_role + i % roles) * gathering->count + first + i / roles] =
            tensor_view_rows(&tensor, (int64_t)i * rows, rows);
}

static void gather_stacked(Gathering *gathering, const char *module, const char *suffix, int role) {
    char gguf[NAME_MAX_BYTES], safetensors[NAME_MAX_BYTES];
    if (!gathering->role_names[role]) return;
    snprintf(gguf, sizeof gguf, "ffn_%s_exps.weight", gathering->role_names[role]);
    snprintf(safetensors, sizeof safetensors, "%s.%s_proj%s", module, gathering->role_names[role], suffix);
    gather(gathering, (TensorName){gguf, safetensors}, 0, gathering->count, role, 1);
}

static bool have_one_layout(const Tensor *a, const Tensor *b) {
    return a->type == b->type && a->layout.code_bits == b->layout.code_bits && a->layout.group == b->layout.group &&
           a->layout.floats == b->layout.floats && a->layout.has_offset == b->layout.has_offset;
}

static void gather_separate(Gathering *gathering, const char *module, int role) {
    Loader *loader = gathering->loader;
    const Tensor *views = gathering->views + (size_t)role * gathering->count;
    for (int i = 0; gathering->role_names[role] && i < gathering->count && !loader->failed; i++) {
        char name[NAME_MAX_BYTES];
        snprintf(name, sizeof name, "%s.%d.%s_proj.weight", module, i, gathering->role_names[role]);
        gather(gathering, (TensorName){NULL, name}, i, 1, role, 1);
        if (loader->failed || have_one_layout(&views[i], &views[0])) continue;
        error_set(loader->error, STATUS_UNSUPPORTED, "the tensor %s%s is not of the type of the layer's first expert",
                  loader->prefix, name);
        loader->failed = true;
    }
}

static bool has_safetensor(const Loader *loader, const char *module, const char *rest) {
    char name[NAME_MAX_BYTES];
    snprintf(name, sizeof name, "%s.%s", module, rest);
    return !loader->is_gguf && loader_find(loader, (TensorName){NULL, name});
}

// Either of two tensors tells the form, so that a missing one is asked for by its right name.
static void gather_all(Gathering *gathering, const ExpertNames *names) {
    const Loader *loader = gathering->loader;
    char fused_name[NAME_MAX_BYTES];
    snprintf(fused_name, sizeof fused_name, "%s.gate_up_proj", names->module);
    TensorName fused = {"ffn_gate_up_exps.weight", fused_name};
    if (loader_find(loader, fused) || has_safetensor(loader, names->module, "down_proj")) {
        if (names->lacks_up)
            gather_stacked(gathering, names->module, "", GATE);
        else
            gather(gathering, fused, 0, gathering->count, GATE, 2);
        gather_stacked(gathering, names->module, "", DOWN);
    } else if (loader->is_gguf || has_safetensor(loader, names->mlx_module, "gate_proj.weight") ||
               has_safetensor(loader, names->mlx_module, "down_proj.weight")) {
        for (int role = 0; role < ROLES; role++) gather_stacked(gathering, names->mlx_module, ".weight", role);
    } else {
        for (int role = 0; role < ROLES; role++) gather_separate(gathering, names->module, role);
    }
}

// Returns the router's weights, followed by the shared expert's gate. The caller frees them. Returns NULL if the model
// is only being described.
static float *read_router(Loader *loader, const ExpertNames *names) {
    int count = loader->config->experts.count, width = loader->config->hidden_size;
    float *router = loader->backend ? loader_borrow(loader, (size_t)(count + 1) * width * sizeof *router) : NULL;
    loader_read_matrix(loader, (TensorName){"ffn_gate_inp.weight", names->router}, count, width, router);
    if (names->shared_gate)
        loader_read_matrix(loader, (TensorName){"ffn_gate_inp_shexp.weight", names->shared_gate}, 1, width,
                           router ? router + (size_t)count * width : NULL);
    return router;
}

static void count_experts(const Loader *loader, const ExpertWeights *weights) {
    ModelInfo *info = loader->info;
    size_t bytes =
        weights->gate->stored_bytes + (weights->up ? weights->up->stored_bytes : 0) + weights->down->stored_bytes;
    info->experts.layers++;
    info->experts.bytes += bytes * (size_t)weights->count;
    if (loader->layer) loader->layer->expert_bytes = bytes * (size_t)weights->count;
    info->experts.largest_bytes = MAX(info->experts.largest_bytes, bytes);
}

static const Experts *load_experts(Loader *loader, const ExpertNames *names) {
    size_t count = (size_t)loader->config->experts.count;
    Tensor *tensors = loader_borrow(loader, count * ROLES * sizeof *tensors);
    if (!tensors) return NULL;
    Gathering gathering = {
        loader, (int)count, tensors, {names->lacks_up ? "up" : "gate", names->lacks_up ? NULL : "up", "down"}};
    loader->in_moe = true;
    float *router = read_router(loader, names);
    gather_all(&gathering, names);
    ExpertWeights weights = {
        .count = (int)count,
        .gate = tensors + GATE * count,
        .up = names->lacks_up ? NULL : tensors + UP * count,
        .down = tensors + DOWN * count,
        .router = router,
        .has_shared_gate = names->shared_gate != NULL,
    };
    if (!loader->failed) count_experts(loader, &weights);
    const Experts *experts = loader_experts(loader, weights);
    loader->in_moe = false;
    free(router);
    free(tensors);
    return experts;
}

Moe load_moe(Loader *loader, const ExpertNames *names) {
    return (Moe){
        .experts = load_experts(loader, names),
        .chosen = loader->config->experts.chosen,
        .renormalizes = loader->config->experts.renormalizes,
    };
}
