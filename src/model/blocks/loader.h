// Finds a family's tensors under each format's names, checks their shapes, and hands them to the back end.
// The first failure sticks and makes later calls return NULL, so a family's loading reads as a plain list.
// Without a back end it only checks and counts, and its handles are nothing but shapes.
#pragma once

#include "formats/quantize.h"
#include "model/blocks/placement.h"
#include "model/config/config.h"

enum { NAME_MAX_BYTES = 160 };

typedef struct {
    const char *gguf, *safetensors; // without the trunk's or layer's prefix
} TensorName;

// In safetensors, a name that begins with `from` is looked up with `to` in its place.
typedef struct {
    const char *from, *to;
} Renaming;

typedef struct Loader {
    const Checkpoint *checkpoint;
    const Config *config;
    Backend *backend;
    Arena *arena;
    ModelInfo *info; // counts weights as they are loaded
    Error *error;
    _Atomic size_t *loaded_bytes; // may be NULL
    Buffer *load_order;           // may be NULL; gains a pointer to each tensor that is taken
    const Placement *placement;   // NULL for a drafter
    LayerInfo *layer;             // that a model's loader has entered, in `info`; or NULL
    bool in_moe;                  // what is loaded is computed with the layer's experts
    bool failed;
    bool is_gguf;
    bool sees; // steps may have an image's rows
    const char *trunk_prefix;
    char prefix[64];
    const Renaming *renamings;     // may be NULL; ends with one of NULLs
    bool norms_lack_one;           // stored norm weights are w in x * (1 + w)
    const char *const *bare_norms; // if set, only those with these names in safetensors are; ends with NULL
    Quantization quantization;     // of float matrices
} Loader;

// Finds the format and the prefix of the names. Call it once `checkpoint` is set, and before any look-up.
void loader_begin(Loader *loader);

// Sets where names are looked up.
void loader_enter_layer(Loader *loader, int layer);
void loader_enter_trunk(Loader *loader);
void loader_enter_head(Loader *loader);

const Tensor *loader_find(const Loader *loader, TensorName name); // NULL if absent
void loader_refuse(Loader *loader, TensorName name);              // fails if the tensor is there

void *loader_allocate(Loader *loader, size_t size); // zeroed, and kept in the arena
void *loader_borrow(Loader *loader, size_t size);   // to be freed

// A matrix as a back end will be given it.
Tensor loader_matrix(Loader *loader, TensorName name, int rows, int columns);
const Matrix *loader_hand_over(Loader *loader, const Tensor *matrix);      // such a matrix, or a view of one
const Matrix *loader_hand_over_table(Loader *loader, const Tensor *table); // that only OP_EMBED reads

// Reads a matrix into memory, for views of chosen rows. The caller frees the result.
void *loader_hold(Loader *loader, Tensor *matrix);

const Matrix *load_matrix(Loader *loader, TensorName name, int outputs, int inputs);
Tensor load_host_table(Loader *loader, TensorName name, int rows, int columns); // kept in the arena
const Vector *load_vector(Loader *loader, TensorName name, int count);
const Vector *load_mapped_vector(Loader *loader, TensorName name, int count, float (*map)(float));
Norm load_norm(Loader *loader, TensorName name, int count);

// These only check and count if `out` is NULL.
bool loader_read_floats(Loader *loader, TensorName name, int count, float *out);
bool loader_read_matrix(Loader *loader, TensorName name, int rows, int columns, float *out);

float loader_mean(Loader *loader, TensorName name); // of a small tensor as it is stored; NAN if it is absent

const Experts *loader_experts(Loader *loader, ExpertWeights weights); // sets `streams`
const Vector *loader_vector(Loader *loader, const float *values, int count);
Rows *loader_rows(Loader *loader, RowsRole role, int width);
