// Some rows of a tensor as a matrix of their own, such as one expert of a stack.
#pragma once

#include "formats/tensor.h"

// The rows must lie within the tensor, and have one factor if it has any. The view borrows its name and its bytes.
Tensor tensor_view_rows(const Tensor *tensor, int64_t first_row, int64_t row_count);
