#include "text/grammar/regex.h"
#include "text/grammar/schema.h"
#include "text/reply_parser.h"

#define LEAP_YEAR "(\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
#define MONTH_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(\\d{4}-" MONTH_DAY "|" LEAP_YEAR "-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_MINUTE ")"
#define DURATION_TIME "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
#define SHORT_LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(more) "(" GROUP "(:" GROUP "){0," #more "})"
#define URI_TEXT(extra) "([\\w.~!$&'()*+,;=" extra "-]|%" HEX "{2})"
#define URI_AUTHORITY "(" URI_TEXT(":") "*@)?" URI_TEXT("") "*(:\\d*)?"
#define URI_PATH "(/" URI_TEXT(":@/") "*)?"
#define URI_END "(\\?" URI_TEXT(":@/?") "*)?(#" URI_TEXT(":@/?") "*)?"

// Each matches the usual spellings of its format, and nothing outside it.
static const struct {
    const char *name, *regex;
} formats[] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", "P((\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(" DURATION_TIME ")?|" DURATION_TIME "|\\d+W)"},
    {"email", ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")+"},
    {"hostname", SHORT_LABEL "(\\." SHORT_LABEL ")*"},
    {"ipv4", OCTET "(\\." OCTET "){3}"},
    {"ipv6", GROUP
     "(:" GROUP
     "){7}|::" GROUPS(6) "?|" GROUPS(0) "::" GROUPS(5) "|" GROUPS(1) "::" GROUPS(4) "|" GROUPS(2) "::" GROUPS(
         3) "|" GROUPS(3) "::" GROUPS(2) "|" GROUPS(4) "::" GROUPS(1) "|" GROUPS(5) "::" GROUPS(0) "|" GROUPS(6) "::"},
    {"uuid", HEX "{8}(-" HEX "{4}){3}-" HEX "{12}"},
    {"uri", "[a-zA-Z][a-zA-Z0-9+.-]*:(//" URI_AUTHORITY URI_PATH "|/?(" URI_TEXT(":@") "+" URI_PATH ")?)" URI_END},
};

void schema_prepare_strings(SchemaCompiler *compiler, bool inside_xml) {
    static const char escapes[] = "\\\\([/bfnrt]|u([0-9a-cA-CefEF]" HEX "{3}|[dD][0-7]" HEX "{2}|"
                                  "[dD][89abAB]" HEX "{2}\\\\u[dD][c-fC-F]" HEX "{2}))";
    ExprPool *pool = compiler->reader.pool;
    compiler->plain_character = char_range_expression(pool, 0, CODE_POINT_MAX, SPELLING_PLAIN);
    compiler->json_character = char_range_expression(pool, 0, CODE_POINT_MAX, SPELLING_JSON);
    Expr escape = EXPR_NOTHING;
    regex_compile(pool, str_from(escapes), SPELLING_PLAIN, false, &escape, &pool->error);
    compiler->any_json_character =
        expr_either(pool, escape, char_range_expression(pool, ' ', CODE_POINT_MAX, SPELLING_JSON));
    if (!inside_xml && !compiler->is_gemma) return;
    if (inside_xml) compiler->arguments = schema_view(compiler->reader.root);
    Expr closing_tag = expr_either(pool, expr_text(pool, inside_xml ? "</parameter>" : GEMMA_QUOTE),
                                   expr_text(pool, inside_xml ? CALL_CLOSE_TAG : GEMMA_CALL_CLOSE_TAG));
    compiler->forbidden_text = SEQUENCE(pool, EXPR_ANYTHING, closing_tag, EXPR_ANYTHING);
}

static Expr pattern_matches(SchemaCompiler *compiler, const Json *pattern, Spelling spelling) {
    if (!json_is(pattern, JSON_STRING)) return EXPR_ANYTHING;
    Expr matches;
    Error error;
    if (regex_compile(compiler->reader.pool, pattern->string, spelling, true, &matches, &error)) return matches;
    error_prefix(&error, "was refused");
    schema_refuse(&compiler->reader, error.status, "pattern", error.message);
    return EXPR_ANYTHING;
}

static Expr format_matches(SchemaCompiler *compiler, const Json *format, Spelling spelling) {
    ExprPool *pool = compiler->reader.pool;
    if (!json_is(format, JSON_STRING)) return EXPR_ANYTHING;
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (!json_is_text(format, formats[i].name)) continue;
        Expr matches = EXPR_NOTHING;
        regex_compile(pool, str_from(formats[i].regex), spelling, false, &matches, &pool->error);
        return matches;
    }
    if (compiler->reader.strict)
        expr_fail(pool, STATUS_UNSUPPORTED, "the schema keyword \"format\" is not supported with \"%s\"",
                  format->string.data);
    return EXPR_ANYTHING;
}

// Without this, a value that breaks the schema's other branches could pass as a string, and be typed afterwards.
Expr schema_misread_text(SchemaCompiler *compiler, Str argument) {
    static const char *const looks[] = {
        [JSON_NULL] = "null|None",
        [JSON_BOOL] = "[tT]rue|[fF]alse",
        [JSON_NUMBER] = "-?(0|[1-9]\\d*)(\\.\\d+)?([eE][+-]?\\d+)?",
        [JSON_ARRAY] = "\\[[^]*]\\s*",
        [JSON_OBJECT] = "\\{[^]*}\\s*",
        [TYPE_INTEGER] = "-?(0|[1-9]\\d*)",
    };
    ExprPool *pool = compiler->reader.pool;
    unsigned types = schema_view_member(&compiler->arguments, argument).types;
    if (types == ALL_TYPES || !(types & TYPE_BIT(JSON_STRING))) return EXPR_NOTHING;
    Expr all = EXPR_NOTHING;
    for (unsigned type = 0; type < COUNT_OF(looks); type++) {
        Expr one = EXPR_NOTHING;
        if (looks[type] && types & TYPE_BIT(type))
            regex_compile(pool, str_from(looks[type]), SPELLING_PLAIN, false, &one, &pool->error);
        all = expr_either(pool, one, all);
    }
    return all;
}

Expr schema_string(SchemaCompiler *compiler, const SchemaSet *set, bool quoted) {
    ExprPool *pool = compiler->reader.pool;
    Spelling spelling = quoted && !compiler->is_gemma ? SPELLING_JSON : SPELLING_PLAIN;
    Expr text = EXPR_ANYTHING;
    for (int i = 0; i < set->count; i++) {
        text = expr_both(pool, text, pattern_matches(compiler, json_get(set->items[i], "pattern"), spelling));
        text = expr_both(pool, text, format_matches(compiler, json_get(set->items[i], "format"), spelling));
    }
    CountBounds length = schema_set_bounds(set, "minLength", "maxLength");
    if (text == EXPR_ANYTHING || length.min > 0 || length.max != UNBOUNDED) {
        Expr character = spelling == SPELLING_JSON ? compiler->any_json_character : compiler->plain_character;
        text = expr_both(pool, text, expr_repeat(pool, character, length.min, length.max));
    }
    text = expr_except(pool, text, compiler->forbidden_text);
    if (!quoted) return expr_except(pool, text, compiler->misread_text);
    Expr quote = expr_text(pool, compiler->is_gemma ? GEMMA_QUOTE : "\"");
    return SEQUENCE(pool, quote, text, quote);
}
