#include "formats/codebook.h"

#include "formats/codebook_grids.h"

#define IQ2_LEVELS {8, 25, 43, [CODE_SIGN] = -8, -25, -43}
#define IQ1_LEVELS {-7, 1, 9, [CODE_SIGN] = -9, -1, 7} // -1, 0 and 1, which the sign moves up or down by an eighth
#define BOTH_SIGNS(a, b, c, d, e, f, g, h) {a, b, c, d, e, f, g, h, -(a), -(b), -(c), -(d), -(e), -(f), -(g), -(h)}

static const CodebookTable tables[CODEBOOK_COUNT] = {
    [CODEBOOK_E2M1] = {.levels = BOTH_SIGNS(0, 1, 2, 3, 4, 6, 8, 12), .unit = 0.5F},
    [CODEBOOK_IQ4] = {.levels = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, .unit = 1},
    [CODEBOOK_IQ3_S] = {BOTH_SIGNS(1, 3, 5, 7, 9, 11, 13, 15), 1, 4, 9, iq3_s_grid, SIGNS_FREE},
    [CODEBOOK_IQ3_XXS] = {BOTH_SIGNS(4, 12, 20, 28, 36, 44, 52, 62), 0.25F, 4, 8, iq3_xxs_grid, SIGNS_EVEN},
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
