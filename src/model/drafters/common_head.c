#include "model/drafters/common_head.h"

#include "formats/tensor_view.h"
#include "model/config/family.h"

#include <stdlib.h>

bool common_head_load(const Loader *model, Drafter *drafter, DrafterInfo *info) {
    Tensor whole = drafter->trunk->head_weights;
    bool is_qwen = model->config->family->may_have_mtp;
    if (!is_qwen || whole.rows < 2 * (int64_t)COMMON_TOKENS) return true;
    Loader loader = *model;
    loader_enter_head(&loader);
    loader.placement = NULL; // it counts as the drafter's, so none of it stays in RAM
    int32_t *tokens = loader_borrow(&loader, COMMON_TOKENS * sizeof *tokens);
    for (int32_t row = 0; tokens && row < COMMON_TOKENS; row++) tokens[row] = common_head_token((int)whole.rows, row);
    void *held = loader_hold(&loader, &whole);
    Tensor common = tensor_view_chosen_rows(&whole, tokens, COMMON_TOKENS);
    drafter->common_head = loader_hand_over(&loader, &common);
    info->has_common_head = true;
    info->weight_bytes += common.stored_bytes;
    free(held);
    free(tokens);
    return !loader.failed;
}
