#include "text/grammar/reply_form.h"

#include "text/grammar/regex.h"
#include "text/grammar/schema.h"
#include "text/reply/call_reader.h"

static Expr text_without(ExprPool *pool, const char *tag) {
    return expr_except(pool, EXPR_ANYTHING, SEQUENCE(pool, EXPR_ANYTHING, expr_text(pool, tag), EXPR_ANYTHING));
}

static Expr line_breaks(ExprPool *pool) {
    return expr_repeat(pool, expr_text(pool, "\n"), 0, 2);
}

static Expr tool_arguments(ExprPool *pool, const GrammarTool *tool, CallFormat format) {
    static const ValueForm forms[] = {
        [CALLS_XML] = FORM_XML_ARGUMENTS, [CALLS_JSON] = FORM_JSON_ARGUMENTS, [CALLS_GEMMA] = FORM_GEMMA_ARGUMENTS};
    if (!tool->parameters) return expr_text(pool, format == CALLS_XML ? "" : "{}");
    ValueForm form = forms[format];
    Expr arguments = schema_compile(pool, tool->parameters, tool->strict, form);
    if (arguments != EXPR_NOTHING) return arguments;
    if (tool->strict) return expr_fail(pool, STATUS_INVALID, "no arguments satisfy the schema");
    return schema_compile(pool, NULL, false, form);
}

// What stands between a call's tags.
static Expr tool_body(ExprPool *pool, const GrammarTool *tool, CallFormat format) {
    bool is_writable = format == CALLS_JSON
                           ? tool->name.size > 0 && tool->name.size <= CALL_NAME_MAX
                           : is_bare_name(tool->name, format == CALLS_XML ? XML_NOT_IN_NAME : GEMMA_NOT_IN_NAME);
    if (!is_writable) return expr_fail(pool, STATUS_INVALID, "the name cannot be written in a call");
    Expr arguments = tool_arguments(pool, tool, format);
    if (format == CALLS_GEMMA)
        return SEQUENCE(pool, expr_text(pool, "call:"), expr_literal(pool, tool->name), arguments);
    if (format == CALLS_XML)
        return SEQUENCE(pool, expr_text(pool, "<function="), expr_literal(pool, tool->name), expr_text(pool, ">\n"),
                        arguments, expr_text(pool, "</function>"));
    Expr space = json_space(pool);
    return SEQUENCE(pool, expr_text(pool, "{"), space, expr_text(pool, "\"name\":"), space,
                    json_quoted(pool, tool->name), expr_text(pool, ","), space, expr_text(pool, "\"arguments\":"),
                    space, arguments, space, expr_text(pool, "}"));
}

static Expr any_call(ExprPool *pool, const GrammarOptions *options) {
    Expr bodies = EXPR_NOTHING;
    for (size_t i = 0; options->calls != CALLS_NONE && i < options->tool_count && !expr_failed(pool); i++) {
        const GrammarTool *tool = &options->tools[i];
        bodies = expr_either(pool, tool_body(pool, tool, options->calls), bodies);
        if (expr_failed(pool))
            error_prefix(&pool->error, "tool \"%.*s\"", (int)MIN(tool->name.size, 128), tool->name.data);
    }
    Tags tags = call_tags(options->calls);
    Expr gap = options->calls == CALLS_GEMMA ? EXPR_EMPTY : expr_optional(pool, expr_text(pool, "\n"));
    return SEQUENCE(pool, expr_text(pool, tags.open), gap, bodies, gap, expr_text(pool, tags.close));
}

static Expr free_text(ExprPool *pool, const GrammarOptions *options, Expr call) {
    if (options->calls == CALLS_NONE) return EXPR_ANYTHING;
    Expr text = text_without(pool, call_tags(options->calls).open);
    if (options->single_call) return expr_then(pool, text, expr_optional(pool, call));
    return expr_then(pool, text, expr_repeat(pool, expr_then(pool, call, text), 0, UNBOUNDED));
}

static Expr formed_answer(ExprPool *pool, const GrammarOptions *options) {
    Expr answer = EXPR_NOTHING;
    if (options->answer == ANSWER_REGEX) {
        Error error;
        if (!regex_compile(pool, options->regex, SPELLING_PLAIN, false, &answer, &error))
            return expr_fail(pool, error.status, "%s", error.message);
        return answer != EXPR_NOTHING ? answer : expr_fail(pool, STATUS_INVALID, "no text matches the regex");
    }
    if (options->answer == ANSWER_JSON_OBJECT) return schema_compile(pool, NULL, false, FORM_JSON_OBJECT);
    answer = schema_compile(pool, options->schema, options->strict, FORM_JSON);
    return answer != EXPR_NOTHING ? answer : expr_fail(pool, STATUS_INVALID, "no value satisfies the schema");
}

static Expr answer(ExprPool *pool, const GrammarOptions *options) {
    Expr call = any_call(pool, options);
    if (options->answer == ANSWER_TEXT) return free_text(pool, options, call);
    Expr more = expr_repeat(pool, expr_then(pool, line_breaks(pool), call), 0, options->single_call ? 0 : UNBOUNDED);
    Expr calls = expr_then(pool, call, more);
    if (options->answer != ANSWER_CALLS) return expr_either(pool, formed_answer(pool, options), calls);
    return calls != EXPR_NOTHING ? calls
                                 : expr_fail(pool, STATUS_INVALID, "a call is required, but no tool can be called");
}

Expr reply_form_compile(ExprPool *pool, const GrammarOptions *options) {
    Expr reply = answer(pool, options);
    if (!expr_rules_end(pool)) return expr_fail(pool, STATUS_INVALID, "no finite value satisfies a recursive schema");
    if (options->reasoning == REASONING_NONE) return reply;
    Tags tags = thought_tags(options->thoughts);
    Expr thought = SEQUENCE(pool, text_without(pool, tags.close), expr_text(pool, tags.close), line_breaks(pool));
    if (options->reasoning == REASONING_POSSIBLE)
        thought = expr_optional(pool, expr_then(pool, expr_text(pool, tags.open), thought));
    return expr_then(pool, thought, reply);
}
