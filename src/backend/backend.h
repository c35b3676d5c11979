// A place to compute: it owns weights, activations and sequences' memory, and runs steps.
// One thread uses a back end at a time. Order of use: open, create weights and rows, prepare, then slabs and steps.
#pragma once

#include "backend/kv_codec.h"
#include "backend/program/workload.h"
#include "backend/share.h"
#include "formats/tensor.h"

typedef struct Backend Backend;

enum { PARTS_MAX = 9 }; // of a back end that is made of others

// One layer's experts. However a file stores them (fused, stacked or one by one), each is given as matrices of its
// own, which may be views of a larger tensor. All gates have one shape and layout, as have all ups and all downs.
typedef struct {
    int count;
    const Tensor *gate, *up; // [count], each [expert width][width]; `up` is NULL for a squared ReLU
    const Tensor *down;      // [count], each [width][expert width]
    const float *router;     // [count][width], and then the shared expert's gate, [width], if it has one
    bool has_shared_gate;
    bool streams; // the experts stay in their files, which the back end keeps open, and pass through its cache
} ExpertWeights;

typedef struct {
    size_t weights, expert_cache, scratch, slabs; // bytes in use; a cache counts in full
    size_t host;      // RAM that it holds beside those, such as the experts that stream to a GPU
    size_t available; // bytes that further slabs could take
} BackendMemory;

// Stored bytes of the experts that stream, since the start. An expert counts once for each step that uses it.
typedef struct {
    uint64_t used_bytes;
    uint64_t missed_bytes; // of those, the ones that had to be brought in, ahead of time or not
    uint64_t read_bytes;   // the missed ones, and wrong guesses
} ExpertTraffic;

typedef struct {
    // Only of a back end that has parts: the matrices and experts that follow are put on this one, and computed there.
    void (*choose_part)(Backend *backend, int part);
    // Only of a back end that `has_int8`: the integer matrices that follow keep this share of their outputs in RAM.
    void (*choose_spill)(Backend *backend, int share);

    // Weights, vectors and rows live until the back end is destroyed.
    Matrix *(*matrix_create)(Backend *backend, const Tensor *tensor, Error *error);
    Vector *(*vector_create)(Backend *backend, const float *values, size_t count, Error *error);
    Rows *(*rows_create)(Backend *backend, RowsRole role, int width, Error *error);
    Experts *(*experts_create)(Backend *backend, const ExpertWeights *weights, Error *error);

    // Checks that the kernels support every op of the programs, and allocates the rows and all else that a step needs.
    bool (*prepare)(Backend *backend, const Workload *workload, Error *error);

    // A step is submitted and then waited for, so that the host can work beside the device. Each submit that succeeds
    // is followed by one wait, which fills `step->sampled`. Between the two, the step and all that it points to stay as
    // they are, and the thread makes no other call to a back end. Whatever the host itself computes is done within
    // submit. They allocate only for unusually many logit edits. After a failure of either, the spans' states are lost.
    bool (*submit)(Backend *backend, const Step *step, Error *error);
    bool (*wait)(Backend *backend, Error *error); // NULL where submit does all the work

    // Samples again from the logits of the step just run, with `step->samples[index]` as it is now, into
    // `step->sampled[index]`. What a row after a draft may sample is only known once that draft has been kept.
    bool (*resample)(Backend *backend, const Step *step, int index, Error *error);

    size_t (*slab_bytes)(const Backend *backend, SlabKind kind);
    size_t (*slab_drafter_bytes)(const Backend *backend,
                                 SlabKind kind); // of those, at the end; all zeros is valid there
    Slab *(*slab_create)(Backend *backend, SlabKind kind, Error *error); // holds any bytes
    void (*slab_destroy)(Backend *backend, Slab *slab);
    bool (*slab_copy)(Backend *backend, Slab *to, const Slab *from, Error *error); // in order with the steps

    // Transfers of whole slabs to and from host memory, which is fastest if it comes from host_create. They start
    // after the steps and copies already made, and may overlap later ones. Until transfers_wait returns, neither the
    // slab nor the host bytes may be changed or freed, and the destination may not be read.
    void *(*host_create)(Backend *backend, size_t size, Error *error);
    void (*host_destroy)(Backend *backend, void *host, size_t size);
    bool (*slab_save)(Backend *backend, const Slab *slab, void *host, Error *error);
    bool (*slab_load)(Backend *backend, Slab *slab, const void *host, Error *error);
    bool (*transfers_wait)(Backend *backend, Error *error);
    // A transfer that returns when it is done, and suits ordinary memory. Other threads may make it, beside the steps,
    // once transfers_wait has been called since the slab was made or last written.
    bool (*slab_exchange)(Backend *backend, Slab *slab, void *host, bool to_host, Error *error);

    BackendMemory (*memory)(const Backend *backend);
    ExpertTraffic (*expert_traffic)(const Backend *backend); // may be NULL
    // Which experts a GPU's cache favours, in a form that only the back end reads. Both may be NULL. Between steps.
    // Bytes that do not fit the model are ignored.
    bool (*hot_experts_save)(Backend *backend, Buffer *bytes, Error *error);
    bool (*hot_experts_load)(Backend *backend, Str bytes, Error *error);
    // Bytes a second that a copy within a device's memory reads and writes, together. NULL on the CPU.
    bool (*measure_bandwidth)(Backend *backend, double *bandwidth, Error *error);
    void (*destroy)(Backend *backend); // after every slab
} BackendTable;

// A back end's own type begins with this one.
struct Backend {
    const BackendTable *table;
    char description[256];   // for people: "CPU, AVX2, 8 threads"
    char arithmetic_id[64];  // names all that decides the bits
    bool is_device;          // it computes on a GPU, and the host reaches its slabs only by transfers
    bool shares_host_memory; // it is a device whose memory is taken from the host's RAM, so the two have one budget
    bool has_int8;           // it is a GPU that can multiply with the CPU's bits, and so can spill matrices
    bool prefers_int8;       // and that is its faster way
    bool has_fp8;            // it is a GPU that can multiply FP8 matrices by rows that it rounds to FP8
    int preferred_rows;      // the prefill chunk that it is fastest with
    int threads;             // that have scratch memory of their own
    Backend *const *parts;   // if it is made of others
    int part_count;
};

enum { WIDE_BLOCK_BYTES = 138 };

typedef struct {
    const char *device;  // "auto" or NULL, a name such as "cpu", "cuda" or "cuda:1" (see registry.h), or a list of them
    const char *kernels; // "auto" or NULL; on the CPU "scalar", "avx2", "avx512" or "neon"; on a GPU "portable"
    int threads;         // 0 for the host's cores
    KvType kv_type;
    bool may_widen; // types with a grid may take up to WIDE_BLOCK_BYTES for 256 weights, with the same results
    // Of a GPU that `has_int8`:
    bool is_int8;
    struct {
        bool is_on;          // the CPU multiplies a share of the weights that are in RAM
        const char *kernels; // its own
        int fixed_share;     // 0 to follow the measured rates
    } helper;
    bool is_fp8; // of one that `has_fp8`; not with int8
    // Of a portable GPU:
    const char *pipeline_folder; // where compiled pipelines are kept; may be NULL
    bool compiles_lazily;        // each at its first launch, and not as the back end is prepared
    bool only_describes;         // it is only asked for its facts and its memory, so the driver need not start the GPU
} BackendOptions;

static inline bool backend_wait(Backend *backend, Error *error) {
    return !backend->table->wait || backend->table->wait(backend, error);
}

// For a caller that has nothing to do while the step runs.
static inline bool backend_run(Backend *backend, const Step *step, Error *error) {
    return backend->table->submit(backend, step, error) && backend_wait(backend, error);
}
