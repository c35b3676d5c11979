// Dense matmuls, with their norms and epilogues.
//
// One arithmetic for each method, whatever the row count. Weights and inputs are f16, and sums are f32. The columns are
// cut into slices of whole records, by the shapes of the op's matrices alone. On a matrix unit a slice is one chain of
// its steps. With plain FMA it is four chains, one for each quarter of its records. The chains are added in order, and
// then scaled.
#pragma once

#include "backend/operations.h"
#include "backend/portable/driver.h"
#include "backend/portable/weights.h"

enum { MATMUL_ARITHMETIC_VERSION = 2 };

// It belongs in the arithmetic id.
typedef enum {
    MATMUL_FMA,
    MATMUL_STAGED, // through shared memory, for any matrix unit
    MATMUL_DIRECT, // straight into the unit's registers, where their layout is one that the kernel knows
    // Apple's, which all go straight into registers.
    MATMUL_SIMDGROUP,
    MATMUL_SIMDGROUP_OR_CHAINS, // the same bits, with one or two rows as FMA chains
    MATMUL_TENSOR,
} MatmulMethod;

// The fastest that the device can run.
bool matmul_choose_method(PortableDevice *device, MatmulMethod *method, Error *error);

typedef struct {
    MatmulMethod method;
    Address codebooks;
    Address operand; // the input, in a whole number of its panels
    uint32_t rows;
    uint32_t all_outputs; // of the matrices that take it side by side, which are sliced as one; 0 for a lone matrix
} MatmulInput;

// operand[i] = norm(rows[i]), with zeros up to a whole record. `weight` may be 0 for no norm. If `step_rows` is the
// step's table of rows and not 0, only the rows that sample are written, each at its index among the samples. The width
// is a multiple of 4.
void launch_norm(GpuCommands *commands, Address rows, uint32_t width, Address weight, float epsilon, Address step_rows,
                 uint32_t row_count, Address operand);

// Sets f32 results [row][outputs] to matrix * input + bias, which may be 0. The parts of a projection need no barriers
// between them.
void launch_matmul(GpuCommands *commands, const MatmulInput *input, const PortableMatrix *matrix, Address bias,
                   Address results);

void launch_matmul_add(GpuCommands *commands, const MatmulInput *input, const PortableMatrix *matrix, Address results);

// results = GELU(matrix * input + bias), as an operand whose padding is left as it is.
void launch_matmul_gelu(GpuCommands *commands, const MatmulInput *input, const PortableMatrix *matrix, Address bias,
                        bool by_tanh, Address results);

// results = activation(gate * input) * (up * input), as an operand whose padding is left as it is.
typedef struct {
    const PortableMatrix *gate, *up;
    Activation activation; // a squared ReLU has no `up` and no factors
    // f32 [row][factor_stride]. Where `up` is NULL they stand in for its product. Where its format is not the gate's,
    // they are scratch, with a stride of the outputs.
    Address factors;
    uint32_t factor_stride;
    Address results;
} GatedMatmul;

void launch_matmul_gated(GpuCommands *commands, const MatmulInput *input, const GatedMatmul *gated);
