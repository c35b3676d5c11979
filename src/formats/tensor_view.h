// Some rows of a tensor as a matrix of their own, such as one expert of a stack.
#pragma once

#include "formats/tensor.h"

// The rows must lie within the tensor, and have one factor if it has any. The view borrows its name and its bytes.
Tensor tensor_view_rows(const Tensor *tensor, int64_t first_row, int64_t row_count);

// Any rows, in any order, of a tensor that is held if it is transposed. The view also borrows the tensor and the list,
// and can be read but not viewed again.
Tensor tensor_view_chosen_rows(const Tensor *tensor, const int32_t *rows, int64_t row_count);
