// Statements other than loops, and calls of macros.
#include "text/jinja/renderer.h"

#define OUT_OF_LINE static __attribute__((noinline))

static Flow capture(Renderer *r, const Node *body, Text *text) {
    Text *outer = r->capture;
    r->capture = text;
    Flow flow = render_statements(r, body);
    r->capture = outer;
    return flow;
}

static bool mentions(const Node *macro, int symbol) {
    return macro->mentions >> symbol & 1;
}

static const Node *find_parameter(Renderer *r, const Node *macro, size_t first, Str name) {
    size_t index = 0;
    for (const Node *parameter = macro->items; parameter; parameter = parameter->next, index++) {
        render_charge(r, 1);
        if (index >= first && str_equal(parameter->text, name)) return parameter;
    }
    return NULL;
}

OUT_OF_LINE void bind_positional(Renderer *r, const Node *macro, Arguments arguments) {
    size_t used = 0;
    for (const Node *parameter = macro->items; parameter; parameter = parameter->next) {
        render_charge(r, 1);
        scope_bind(r, parameter->symbol,
                   used < arguments.positional ? arguments.items[used++].value : value_undefined(parameter->text));
    }
    if (mentions(macro, SYMBOL_VARARGS)) {
        Value rest = list_empty(VALUE_TUPLE);
        while (used < arguments.positional) list_append(r, &rest, arguments.items[used++].value);
        scope_bind(r, SYMBOL_VARARGS, rest);
    }
    if (used < arguments.positional)
        render_fail(r, STATUS_INVALID, "'%.*s' got too many arguments", STR_ARGS(macro->text));
}

OUT_OF_LINE void bind_named(Renderer *r, const Node *macro, Arguments arguments) {
    Value rest = {.kind = VALUE_ABSENT};
    if (mentions(macro, SYMBOL_KWARGS)) {
        rest = dict_empty(r, VALUE_DICT);
        scope_bind(r, SYMBOL_KWARGS, rest);
    }
    if (mentions(macro, SYMBOL_CALLER)) scope_bind(r, SYMBOL_CALLER, value_undefined(STR("caller")));
    for (size_t i = arguments.positional; i < arguments.count; i++) {
        const Argument *argument = &arguments.items[i];
        const Node *parameter = find_parameter(r, macro, arguments.positional, argument->keyword);
        if (parameter)
            scope_bind(r, parameter->symbol, argument->value);
        else if (mentions(macro, SYMBOL_CALLER) && str_is(argument->keyword, "caller"))
            scope_bind(r, SYMBOL_CALLER, argument->value);
        else if (rest.kind == VALUE_DICT)
            dict_put(r, rest, value_own_string(argument->keyword), argument->value);
        else
            render_fail(r, STATUS_INVALID, "'%.*s' got the unexpected argument '%.*s'", STR_ARGS(macro->text),
                        STR_ARGS(argument->keyword));
    }
}

// A default may use the parameters before it.
OUT_OF_LINE void bind_defaults(Renderer *r, const Node *macro, Arguments arguments) {
    size_t index = 0;
    for (const Node *parameter = macro->items; parameter; parameter = parameter->next, index++) {
        bool is_given = index < arguments.positional;
        render_charge(r, arguments.count - arguments.positional);
        for (size_t i = arguments.positional; i < arguments.count; i++)
            is_given |= str_equal(arguments.items[i].keyword, parameter->text);
        if (!is_given && parameter->operand) scope_bind(r, parameter->symbol, render_evaluate(r, parameter->operand));
    }
}

Value render_macro(Renderer *r, Value macro, Arguments arguments) {
    Text text = {0};
    int line = r->line;
    scope_open(r, macro.scope);
    bind_positional(r, macro.macro, arguments);
    bind_named(r, macro.macro, arguments);
    bind_defaults(r, macro.macro, arguments);
    capture(r, macro.macro->body, &text);
    scope_close(r);
    r->line = line;
    return value_string(text);
}

static Value make_macro(const Renderer *r, const Node *node) {
    return (Value){.kind = VALUE_MACRO, .macro = node, .scope = scope_current(r)};
}

OUT_OF_LINE Flow run_block(Renderer *r, const Node *node) {
    Text text = {0};
    scope_open(r, scope_current(r));
    Flow flow = capture(r, node->body, &text);
    Value value = render_filter(r, flow == FLOW_ON ? node->subject : NULL, value_string(text));
    scope_close(r);
    if (flow != FLOW_ON) return flow;
    if (node->target)
        scope_assign(r, node->target, value);
    else
        render_emit(r, value_text(r, value));
    return FLOW_ON;
}

OUT_OF_LINE Flow run_with(Renderer *r, const Node *node) {
    Value values = list_empty(VALUE_LIST);
    for (const Node *item = node->items; item; item = item->next)
        list_append(r, &values, render_evaluate(r, item->subject));
    scope_open(r, scope_current(r));
    size_t i = 0;
    for (const Node *item = node->items; item; item = item->next)
        scope_assign(r, item->target, list_at(r, values, i++));
    Flow flow = render_statements(r, node->body);
    scope_close(r);
    return flow;
}

OUT_OF_LINE const Node *choose_branch(Renderer *r, const Node *node) {
    for (;;) {
        if (render_condition(r, node->condition)) return node->body;
        node = node->otherwise;
        if (!node || node->kind != NODE_IF || node->next) return node;
    }
}

OUT_OF_LINE void run_simple(Renderer *r, const Node *node) {
    if (node->kind == NODE_OUTPUT) {
        render_emit(r, value_text(r, render_evaluate(r, node->subject)));
    } else if (node->kind == NODE_SET) {
        scope_assign(r, node->target, render_evaluate(r, node->subject));
    } else if (node->kind == NODE_MACRO) {
        scope_bind(r, node->symbol, make_macro(r, node));
    } else {
        Value caller = make_macro(r, node->operand);
        render_emit(r, value_text(r, render_call(r, node->subject, &caller)));
    }
}

Flow render_statements(Renderer *r, const Node *first) {
    Flow flow = FLOW_ON;
    for (const Node *node = first; node && flow == FLOW_ON; node = node->next) {
        r->line = node->line;
        render_step(r);
        switch (node->kind) {
        case NODE_IF: flow = render_statements(r, choose_branch(r, node)); break;
        case NODE_FOR: flow = render_loop(r, node); break;
        case NODE_BLOCK: flow = run_block(r, node); break;
        case NODE_WITH: flow = run_with(r, node); break;
        case NODE_BREAK: return FLOW_BREAK;
        case NODE_CONTINUE: return FLOW_CONTINUE;
        default: run_simple(r, node);
        }
    }
    return flow;
}
