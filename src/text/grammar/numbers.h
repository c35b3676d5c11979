// JSON numbers, and their comparison with a bound, digit by digit.
#pragma once

#include "base/json.h"
#include "text/grammar/expression.h"

enum { NUMBER_DIGITS_MAX = 32 }; // before the point, and after it

Expr number_any(ExprPool *pool, bool integer);

// Those that can be compared: without an exponent, and never minus zero.
Expr number_comparable(ExprPool *pool, bool integer);

// Matches the comparable numbers above the bound, and none of the others.
Expr number_above(ExprPool *pool, const Json *bound, bool inclusive);
