// Runs a model's steps directly, without the engine. Any failure fails the test.
#pragma once

#include "model/model.h"

typedef struct {
    Backend *backend;
    Model *model;
    int vocabulary;
} Rig;

// The token at each position follows from `seed`.
typedef struct {
    uint64_t seed;
    int position, page_count;
    Slab **pages;
    Slab *state;
} Sequence;

typedef struct {
    Sequence *sequence;
    int row_count, draw_count;
} Piece;

enum { RIG_SPANS_MAX = 16, RIG_DRAWS_MAX = 16 };

// The back end that $HEARTH_TEST_DEVICE (default cpu) and $HEARTH_TEST_KERNELS name.
BackendOptions rig_test_options(void);
Backend *rig_backend(BackendOptions options);

Rig rig_open(const char *path, Backend *backend, int max_rows, int max_positions); // takes over the back end
void rig_close(Rig *rig);

Sequence rig_sequence(const Rig *rig, uint64_t seed, int max_positions);
void rig_sequence_free(const Rig *rig, Sequence *sequence);

// Advances each piece's sequence by its rows. `draws` and `drawn` have an entry for each draw.
void rig_step(const Rig *rig, const Piece *pieces, int piece_count, const Draw *draws, Drawn *drawn);

// The same with greedy draws, whose logits go to logits[draw][token] unless that is NULL.
void rig_logits(const Rig *rig, const Piece *pieces, int piece_count, float *logits);

float *rig_floats(size_t count); // to be freed
