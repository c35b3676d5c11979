// One stored matrix, and reading its rows in the plain form that back ends repack from.
#pragma once

#include "base/buffer.h"
#include "formats/weight_type.h"

// Where bytes are: `offset` into an open file, or into `memory` if that is set.
typedef struct {
    const void *memory;
    const char *path;
    int descriptor;
    uint64_t offset;
} TensorBytes;

enum { TENSOR_RANK_MAX = 5 };

// How codes and zero points lie in a file. Streams fill their words from the low bits.
typedef enum {
    STORAGE_PLAIN,  // as the type and the layout say
    STORAGE_PACKED, // a stream of codes for each row. Zero points are u32 [word][grid column], streams along the rows
    STORAGE_SIGNED, // codes i8 [row][column], and zero points i8 in the shape of the scales
    // These two are transposed. Scales are [grid column][row], and zero points a stream for each grid column.
    STORAGE_GPTQ, // u32 [word][row], a stream for each row
    STORAGE_AWQ,  // a stream of nibbles for each column. A word has rows 0, 2, 4, 6, 1, 3, 5, 7, of zero points too
} StorageKind;

// Unless the kind is plain, a stored weight is (code - zero point) * scale, with one scale and zero point for each
// block of a grid. Reading gives each of the layout's groups its block's scale, and an offset for the zero point.
typedef struct {
    StorageKind kind;
    FloatFormat floats; // of the stored scales
    int64_t block_rows, block_columns;
    bool has_zeros;       // at `offsets`. Without them, integer codes count from the middle of their range
    int zero_bias;        // is added to each stored zero point
    int64_t stored_rows;  // of the whole matrix, if it is transposed
    int64_t skipped_rows; // by a view: rows that the stored scales cover before its first
} Storage;

typedef struct Tensor {
    const char *name;
    WeightType type;
    WeightLayout layout;
    int rank;
    int64_t shape[TENSOR_RANK_MAX]; // in weights, outermost first, whatever the file's convention
    int64_t rows, columns;          // the last dimension is the columns; the others multiply to the rows
    size_t stored_bytes;            // with the layout's scales and offsets
    TensorBytes data;
    TensorBytes scales, offsets; // safetensors keep these apart
    Storage storage;
    // Where the layout has factors, row r's is factors[r / factor_rows]. NULL: all are 1.
    const float *factors;
    int64_t factor_rows;
    // If set, `data` holds floats, which are quantized as they are read. The type and size are those of the result.
    bool is_converted;
    FloatFormat source_floats;
    // What a model's loader knows of a matrix's use.
    bool is_layer_projection; // it only multiplies rows, in one of the model's layers and outside its mixture
    bool is_projection_part;  // it is among the parts of an OP_PROJECT, and in no other op
    // If set, it has no bytes of its own, and its row r is row chosen_rows[r] of this one.
    const struct Tensor *whole;
    const int32_t *chosen_rows;
} Tensor;

// What `count` weights take at `data`.
size_t tensor_data_bytes(const Tensor *tensor, size_t count);

// What `count` weights take in a file, with their scales and offsets.
size_t tensor_stored_bytes(WeightType type, WeightLayout layout, size_t count);

typedef struct {
    TensorBytes at;
    size_t size;
} TensorExtent;

enum { TENSOR_EXTENTS_MAX = 3 };

// Where a checkpoint's tensor lies: its data, and then any scales and offsets that are kept apart. Returns how many.
int tensor_extents(const Tensor *tensor, TensorExtent extents[TENSOR_EXTENTS_MAX]);

// A row of a transposed tensor is spread all over its bytes. This reads those into memory, and points the tensor at
// them; the caller frees `*bytes`. For any other tensor it only sets `*bytes` to NULL.
bool tensor_hold(Tensor *tensor, void **bytes, Error *error);

static inline TensorBytes *tensor_part(Tensor *tensor, int extent) {
    return extent == 0 ? &tensor->data : extent == 1 ? &tensor->scales : &tensor->offsets;
}

// Appends the extent to `pieces`, as extents of at most `piece_bytes`.
void tensor_extent_cut(TensorExtent extent, size_t piece_bytes, Buffer *pieces);

// Describes a matrix whose stored bytes are in memory, and borrows them and the name. `columns` is a whole number of
// blocks. MLX's bytes are all the codes, then all the scales, then all the offsets.
Tensor tensor_in_memory(const char *name, WeightType type, WeightLayout layout, int64_t rows, int64_t columns,
                        const void *bytes);

// Rows of a tensor, one plain array for each term of WeightLayout. Arrays that the layout lacks are NULL.
typedef struct {
    int64_t row_capacity;
    void *floats;        // [row][column], in the layout's float format
    uint8_t *codes;      // [row][column], without a grid
    void *scales;        // [row][column / block], in the layout's float format
    void *offsets;       // likewise
    int8_t *subscales;   // [row][column / group]
    uint8_t *suboffsets; // [row][column / group]
    uint16_t *entries;   // [row][column / entry_codes], with a grid
    uint8_t *signs;      // [row][column / 8], with a grid; the first column's is the lowest bit
    float *factors;      // [row]
    void *staging;       // the stored bytes on their way
    void *held_bytes;    // of the transposed tensor that was last read, which lies at `held_from`
    TensorBytes held_from;
} TensorRows;

bool tensor_rows_create(TensorRows *rows, const Tensor *tensor, int64_t row_capacity, Error *error);
void tensor_rows_destroy(TensorRows *rows);

// Safe from several threads, each with its own TensorRows.
bool tensor_read_rows(const Tensor *tensor, int64_t first_row, int64_t row_count, TensorRows *rows, Error *error);

enum { TENSOR_CHUNK_WEIGHTS = 128 * WEIGHT_BLOCK_MAX };

// Room for a run of weights of any layout, small enough for a stack.
typedef struct {
    TensorRows rows; // the run as one row, without factors
    uint32_t stored[TENSOR_CHUNK_WEIGHTS / 2], scales[TENSOR_CHUNK_WEIGHTS / 32], offsets[TENSOR_CHUNK_WEIGHTS / 32];
    uint16_t entries[TENSOR_CHUNK_WEIGHTS / 4];
    uint8_t codes[TENSOR_CHUNK_WEIGHTS], signs[TENSOR_CHUNK_WEIGHTS / 8];
    int8_t subscales[TENSOR_CHUNK_WEIGHTS / WEIGHT_GROUP_MIN];
    uint8_t suboffsets[TENSOR_CHUNK_WEIGHTS / WEIGHT_GROUP_MIN];
} TensorChunk;

// Reads as many of the weights from `first` to `end` as fit, counting through the rows. Both lie between stored
// blocks. A transposed tensor must be held. Returns how many, or 0 with an error.
size_t tensor_read_chunk(const Tensor *tensor, size_t first, size_t end, TensorChunk *chunk, Error *error);

static inline float tensor_row_factor(const Tensor *tensor, int64_t row) {
    if (tensor->whole) row = tensor->chosen_rows[row];
    return tensor->factors ? tensor->factors[row / tensor->factor_rows] : 1;
}

// The weights' values, as [row][column]. Allocates only to hold a transposed tensor.
bool tensor_read_floats(const Tensor *tensor, int64_t first_row, int64_t row_count, float *out, Error *error);
