#include "backend/cpu/weights/panels.h"

#include "backend/cpu/weights/matrix.h"

bool panels_are_integers(WeightLayout layout) {
    return is_integer(layout);
}

bool panels_describe(const Tensor *tensor, int panel_outputs, Arena *arena, PanelShape *shape, Error *error) {
    Matrix *matrix = ARENA_NEW(arena, Matrix, 1);
    if (!matrix) return FAIL_NO_MEMORY(error);
    if (!matrix_describe(tensor, panel_outputs, matrix, error)) return false;
    *shape = (PanelShape){.matrix = matrix,
                          .layout = matrix->layout,
                          .outputs = matrix->outputs,
                          .columns = matrix->columns,
                          .panel_outputs = panel_outputs,
                          .panel_bytes = matrix->panel_bytes,
                          .map = record_map(matrix->layout, panel_outputs),
                          .bounds_neighbours = bounds_neighbours(matrix->layout)};
    if (!matrix->lookup) return true;
    shape->levels = matrix->lookup->levels;
    shape->grid = matrix->lookup->grid;
    shape->grid_bytes = sizeof matrix->lookup->grid;
    return true;
}

bool panels_pack(const PanelShape *shape, const Tensor *tensor, int first, int count, uint8_t *bytes, Error *error) {
    Matrix matrix = *(const Matrix *)shape->matrix;
    int filled = MAX(MIN(count, matrix.panel_count - first), 0);
    memset(bytes + (size_t)filled * matrix.panel_bytes, 0, (size_t)(count - filled) * matrix.panel_bytes);
    matrix.panels = (uint8_t *)((uintptr_t)bytes - (size_t)first * matrix.panel_bytes);
    return !filled || matrix_pack(&matrix, tensor, first, first + filled, error);
}
