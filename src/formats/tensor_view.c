#include "formats/tensor_view.h"

#include "formats/schemes/storage.h"

Tensor tensor_view_rows(const Tensor *tensor, int64_t first_row, int64_t row_count) {
    size_t skipped = (size_t)(first_row * tensor->columns);
    size_t packed = weight_packed_bytes(tensor->type, tensor->layout, skipped);
    size_t apart = tensor_stored_bytes(tensor->type, tensor->layout, skipped) - packed;
    size_t apart_each = tensor->layout.has_offset ? apart / 2 : apart;

    Tensor view = *tensor;
    view.rank = 2;
    view.shape[0] = view.rows = row_count;
    view.shape[1] = view.columns;
    view.stored_bytes = tensor_stored_bytes(view.type, view.layout, (size_t)(row_count * view.columns));
    if (view.storage.kind) {
        storage_skip_rows(&view, first_row);
    } else {
        view.data.offset += tensor_data_bytes(tensor, skipped);
        view.scales.offset += apart_each;
        view.offsets.offset += apart_each;
    }
    if (view.factors) view.factors += first_row / view.factor_rows;
    return view;
}

Tensor tensor_view_chosen_rows(const Tensor *tensor, const int32_t *rows, int64_t row_count) {
    Tensor view = tensor_view_rows(tensor, 0, row_count);
    view.whole = tensor;
    view.chosen_rows = rows;
    return view;
}
