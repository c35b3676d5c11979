#include "text/grammar/numbers.h"

#include <ctype.h>
#include <stdlib.h>

// One more digit on each side than a number may have stands for all that a bound has beyond them.
enum { POINT = NUMBER_DIGITS_MAX + 1, PLACES = 2 * POINT, EXPONENT_MAX = 1 << 30 };

typedef struct {
    uint8_t digits[PLACES];
} Magnitude;

static Magnitude read_magnitude(const char *spelling) {
    Magnitude magnitude = {0};
    spelling += *spelling == '-';
    const char *exponent = strpbrk(spelling, "eE");
    long long shift = exponent ? strtoll(exponent + 1, NULL, 10) : 0;
    long long place = POINT - (long long)strspn(spelling, "0123456789") - MAX(MIN(shift, EXPONENT_MAX), -EXPONENT_MAX);
    for (const char *c = spelling; *c && c != exponent; c++) {
        if (!isdigit((uint8_t)*c)) continue;
        if (*c != '0') magnitude.digits[MAX(MIN(place, PLACES - 1), 0)] = (uint8_t)(*c - '0');
        place++;
    }
    return magnitude;
}

static Expr digits(ExprPool *pool, uint32_t min, uint32_t max) {
    return expr_repeat(pool, expr_range(pool, '0', '9'), min, max);
}

// This digit and then `if_equal`, or a greater one and then `if_greater`.
static Expr compare_digit(ExprPool *pool, unsigned digit, Expr if_equal, Expr if_greater) {
    return expr_either(pool, expr_then(pool, expr_range(pool, '0' + digit, '0' + digit), if_equal),
                       expr_then(pool, expr_range(pool, '1' + digit, '9'), if_greater));
}

static Expr magnitude_above(ExprPool *pool, const Magnitude *bound, bool inclusive) {
    uint32_t begin = 0, end = PLACES;
    while (begin < POINT - 1 && bound->digits[begin] == 0) begin++;
    while (end > POINT && bound->digits[end - 1] == 0) end--;
    Expr zeros = expr_repeat(pool, expr_text(pool, "0"), 0, UNBOUNDED);
    Expr rest = inclusive ? EXPR_ANYTHING : SEQUENCE(pool, zeros, expr_range(pool, '1', '9'), EXPR_ANYTHING);
    for (uint32_t i = end; i-- > POINT;) rest = compare_digit(pool, bound->digits[i], rest, EXPR_ANYTHING);
    rest = expr_then(pool, expr_text(pool, "."), rest);
    if (inclusive && end == POINT) rest = expr_optional(pool, rest);
    for (uint32_t i = POINT; i-- > begin;) {
        Expr enough_digits = expr_then(pool, digits(pool, POINT - 1 - i, POINT - 1 - i), EXPR_ANYTHING);
        rest = compare_digit(pool, bound->digits[i], rest, enough_digits);
    }
    return expr_either(pool, expr_then(pool, digits(pool, POINT - begin + 1, POINT - begin + 1), EXPR_ANYTHING), rest);
}

static Expr unsigned_number(ExprPool *pool, bool integer) {
    Expr positive = expr_then(pool, expr_range(pool, '1', '9'), digits(pool, 0, NUMBER_DIGITS_MAX - 1));
    Expr whole = expr_either(pool, expr_text(pool, "0"), positive);
    Expr fraction = expr_then(pool, expr_text(pool, "."), digits(pool, 1, NUMBER_DIGITS_MAX));
    return integer ? whole : expr_then(pool, whole, expr_optional(pool, fraction));
}

Expr number_any(ExprPool *pool, bool integer) {
    Expr exponent =
        SEQUENCE(pool, expr_one_of(pool, "eE"), expr_optional(pool, expr_one_of(pool, "+-")), digits(pool, 1, 2));
    return SEQUENCE(pool, expr_optional(pool, expr_text(pool, "-")), unsigned_number(pool, integer),
                    integer ? EXPR_EMPTY : expr_optional(pool, exponent));
}

Expr number_comparable(ExprPool *pool, bool integer) {
    Expr number = unsigned_number(pool, integer);
    Expr nonzero = expr_both(pool, number, magnitude_above(pool, &(Magnitude){0}, false));
    return expr_either(pool, number, expr_then(pool, expr_text(pool, "-"), nonzero));
}

Expr number_above(ExprPool *pool, const Json *bound, bool inclusive) {
    Magnitude magnitude = read_magnitude(bound->spelling);
    bool is_zero = memcmp(&magnitude, &(Magnitude){0}, sizeof(magnitude)) == 0;
    if (bound->spelling[0] != '-' || is_zero) return magnitude_above(pool, &magnitude, inclusive);
    Expr nearer_zero = expr_except(pool, EXPR_ANYTHING, magnitude_above(pool, &magnitude, !inclusive));
    return expr_either(pool, expr_then(pool, digits(pool, 1, 1), EXPR_ANYTHING),
                       expr_then(pool, expr_text(pool, "-"), nearer_zero));
}
