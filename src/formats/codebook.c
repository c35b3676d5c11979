#include "formats/codebook.h"

#include "formats/codebook_grids.h"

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
    for (size_t first = 0; first < count; first += (size_t)table->entry_codes, entries++) {
        int sign_bits = signs[first / 8] >> first % 8;
        for (int i = 0; i < table->entry_codes; i++)
            *codes++ = (uint8_t)(codebook_entry_code(table, *entries, i) | (sign_bits >> i & 1) * CODE_SIGN);
    }
}
