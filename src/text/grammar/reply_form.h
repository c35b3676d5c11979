#pragma once

#include "text/grammar.h"
#include "text/grammar/expression.h"

// The whole replies that the options allow. Fails the pool if there are none.
Expr reply_form_compile(ExprPool *pool, const GrammarOptions *options);
