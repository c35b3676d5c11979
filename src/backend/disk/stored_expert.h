// Experts that stay in their files, and reading one into a slot piece by piece, in the layout of a back end.
#pragma once

#include "backend/backend.h"
#include "base/arena.h"
#include "base/os/direct_file.h"

enum {
    EXPERT_MATRICES = 3, // gate, up and down; an up that is absent has no rows and no pieces
    PIECE_ROWS_MAX = 1024,
};

// Some panels of one matrix, as they are stored, and where that matrix is to lie.
typedef struct {
    Tensor tensor;   // with only the piece's rows
    uint8_t *matrix; // in a slot, at a multiple of 64 bytes
    int outputs;     // of the whole matrix
    int panel_outputs, first_panel;
    float factors[PIECE_ROWS_MAX];
} ExpertPiece;

// How a back end lays out a matrix.
typedef struct {
    int panel_outputs; // a piece begins at a multiple of this many rows
    bool (*measure)(const Tensor *tensor, int panel_outputs, size_t *bytes, Error *error);
    bool (*pack)(const ExpertPiece *piece, Error *error); // several threads call it at once
} ExpertPacking;

// What the experts of a layer have in common.
typedef struct {
    const ExpertPacking *packing;
    struct {
        Tensor tensor; // with no bytes
        int piece_panels, piece_count;
        size_t first_byte; // in a slot
    } matrices[EXPERT_MATRICES];
    int piece_count;
    size_t stored_bytes, slot_bytes;
    size_t staging_bytes; // to read any one piece
} ExpertShape;

typedef struct {
    const ExpertShape *shape;
    struct {
        struct {
            const DirectFile *file; // NULL if the type has no such part
            uint64_t offset;
        } parts[3]; // a tensor's data, scales and offsets
        const float *factors;
        int64_t factor_rows;
    } matrices[EXPERT_MATRICES];
} StoredExpert;

typedef struct StoredLayer {
    ExpertShape shape;
    int index, count; // of the layer among those in the files, and of its experts
    const struct StoredLayer *older;
    StoredExpert experts[];
} StoredLayer;

// The back end sets `packing`, and the rest starts as zeros.
typedef struct {
    ExpertPacking packing;
    Arena arena;
    struct OpenFile *newest_file;
    const StoredLayer *newest_layer;
} ExpertFiles;

// The layer lives until the files are closed, and borrows nothing from `weights`.
const StoredLayer *expert_files_add(ExpertFiles *files, const ExpertWeights *weights, Error *error);
void expert_files_close(ExpertFiles *files);

// `staging` is aligned to DIRECT_BLOCK, and holds the piece until it is packed. The slot is not touched until then.
bool expert_piece_read(const StoredExpert *expert, int index, uint8_t *slot, uint8_t *staging, ExpertPiece *piece,
                       Error *error);
