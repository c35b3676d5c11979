// Runs a model's steps directly, without the engine. Any failure fails the test.
#pragma once

#include "model/model.h"

typedef struct {
    Backend *backend;
    Model *model;
    int vocabulary, max_rows;
} Rig;

// The token at each position follows from `seed`.
typedef struct {
    uint64_t seed;
    int position, page_count;
    Slab **pages;
    // Window page i is window_ring[i % ring_size]. Each step is shown only those that it may use.
    Slab **window_ring, **window_pages;
    int ring_size; // 0 if the model has no window
    Slab *state, *journal;
    int unfolded_count;
    const InlineSnapshot *snapshots; // for the model's steps
    int snapshot_count;
} Sequence;

typedef struct {
    Sequence *sequence;
    int row_count, sample_count;
} Piece;

enum { RIG_SPANS_MAX = 16, RIG_SAMPLES_MAX = 16 };
enum { RIG_WIDE_MAX = 64 }; // spans and samples, of a rig that is opened for so many

// The back end that $HEARTH_TEST_DEVICE (default cpu) and $HEARTH_TEST_KERNELS name. A list of devices divides the
// layers evenly; with $HEARTH_TEST_CPU_EXPERTS its last computes the experts instead.
BackendOptions rig_test_options(void);
bool rig_test_has_cpu_experts(void);
Backend *rig_backend(BackendOptions options);

Rig rig_open(const char *path, Backend *backend, int max_rows, int max_positions); // takes over the back end
Rig rig_open_with_drafter(const char *path, const char *drafter_path, Backend *backend, int max_rows,
                          int max_positions);
Rig rig_open_placed(const char *path, const char *drafter_path, Backend *backend, const Placement *placement,
                    int max_rows, int max_positions);
Rig rig_open_limited(const char *path, const char *drafter_path, Backend *backend, const Placement *placement,
                     ModelLimits limits);
void rig_close(Rig *rig);

Sequence rig_sequence(const Rig *rig, uint64_t seed, int max_positions);
void rig_sequence_free(const Rig *rig, Sequence *sequence);

// Advances each piece's sequence by its rows. `samples` and `sampled` have an entry for each sample.
void rig_step(const Rig *rig, const Piece *pieces, int piece_count, const Sample *samples, Sampled *sampled);

// The same with greedy samples, whose logits go to logits[sample][token] unless that is NULL.
void rig_logits(const Rig *rig, const Piece *pieces, int piece_count, float *logits);

// A step of the model with drafts. In each piece all rows sample, and all but the first are tentative; `kept[i]` of
// those are the sequence's own tokens, and the rest are wrong.
void rig_verify(const Rig *rig, const Piece *pieces, const int *kept, int piece_count, float *logits);

// A step of the drafter, `offset` positions past each sequence's, which stays where it is.
void rig_draft(const Rig *rig, const Piece *pieces, int piece_count, int offset, const Sample *samples);
void rig_draft_by(const Rig *rig, ProgramKind program, const Piece *pieces, int piece_count, int offset,
                  const Sample *samples);

float *rig_floats(size_t count); // to be freed
float *rig_decode_alone(const Rig *rig, uint64_t seed,
                        int length); // every position's logits, a row a step; to be freed
double rig_relative_error(const float *actual, const float *expected, size_t count);
