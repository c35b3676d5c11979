#include "formats/codebook.h"

#include "formats/codebook_grids.h"

#include <string.h>

static const CodebookTable tables[CODEBOOK_COUNT] = {
    [CODEBOOK_E2M1] = {.levels = BOTH_SIGNS(0, 1, 2, 3, 4, 6, 8, 12), .unit = 0.5F},
    [CODEBOOK_IQ4] = {.levels = IQ4_LEVELS, .unit = 1},
    [CODEBOOK_IQ3_S] = {IQ3_S_LEVELS, 1, 4, 9, iq3_s_grid, SIGNS_FREE},
    [CODEBOOK_IQ3_XXS] = {IQ3_XXS_LEVELS, 0.25F, 4, 8, iq3_xxs_grid, SIGNS_EVEN},
    [CODEBOOK_IQ2_S] = {IQ2_LEVELS, 0.125F, 8, 10, iq2_s_grid, SIGNS_FREE},
    [CODEBOOK_IQ2_XS] = {IQ2_LEVELS, 0.125F, 8, 9, iq2_xs_grid, SIGNS_EVEN},
    [CODEBOOK_IQ2_XXS] = {IQ2_LEVELS, 0.125F, 8, 8, iq2_xxs_grid, SIGNS_EVEN},
    [CODEBOOK_IQ1_M] = {IQ1_LEVELS, 0.125F, 8, 11, iq1_grid, SIGNS_PER_BYTE},
    [CODEBOOK_IQ1_S] = {IQ1_LEVELS, 0.125F, 8, 11, iq1_grid, SIGNS_PER_GROUP},
};

const CodebookTable *codebook_table(Codebook codebook) {
    return &tables[codebook];
}

void codebook_spell(Codebook codebook, const uint16_t *entries, const uint8_t *signs, size_t count, uint8_t *codes) {
    const CodebookTable *table = &tables[codebook];
    for (size_t run = 0; run < count / 8; run++) {
        uint64_t bytes = table->grid[*entries++];
        if (table->entry_codes == 4) {
            bytes |= (uint64_t)table->grid[*entries++] << 32;
            bytes = (bytes | bytes << 8) & 0x00ff00ff00ff00ff;
            bytes = (bytes | bytes << 4) & 0x0f0f0f0f0f0f0f0f;
        } else {
            bytes = (bytes | bytes << 24) & 0x000000ff000000ff;
            bytes = (bytes | bytes << 12) & 0x000f000f000f000f;
            bytes = (bytes | bytes << 6) & 0x0303030303030303;
        }
        // Each byte keeps its own bit of the signs, which the sum carries to its top.
        uint64_t own = signs[run] * UINT64_C(0x0101010101010101) & 0x8040201008040201;
        bytes |= ((own + 0x7f7f7f7f7f7f7f7f) >> 7 & 0x0101010101010101) * CODE_SIGN;
        memcpy(codes + 8 * run, &bytes, sizeof bytes);
    }
}
