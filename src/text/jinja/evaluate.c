// Expressions. The larger cases are kept out of line, so that recursion takes little stack.
#include "text/jinja/builtins.h"

#define OUT_OF_LINE static __attribute__((noinline))

static void push_argument(Renderer *r, Str keyword, Value value) {
    if (r->argument_count == ARGUMENTS_MAX)
        render_fail(r, STATUS_TOO_LARGE, "the open calls have more than %d arguments", ARGUMENTS_MAX);
    r->stacks->arguments[r->argument_count++] = (Argument){keyword, value};
}

// The caller takes them off `argument_count` afterwards.
static Arguments push_arguments(Renderer *r, const Node *call) {
    Arguments arguments = {.items = &r->stacks->arguments[r->argument_count]};
    for (const Node *item = call->items; item; item = item->next) {
        push_argument(r, item->keyword, render_evaluate(r, item));
        arguments.count++;
        arguments.positional += !item->keyword.size;
    }
    r->line = call->line;
    return arguments;
}

// Calls a method without the allocation of binding it.
static Value evaluate_callee(Renderer *r, const Node *node, Value *self) {
    if (node->kind != NODE_ATTRIBUTE) return render_evaluate(r, node);
    *self = render_evaluate(r, node->subject);
    r->line = node->line;
    const Builtin *method = builtin_method(*self, node->text);
    if (method) return (Value){.kind = VALUE_FUNCTION, .function = method, .self = self};
    if (builtin_would_mutate(*self, node->text))
        render_fail(r, STATUS_INVALID, "'%.*s' would change %s, which templates may not do", STR_ARGS(node->text),
                    value_type_name(*self));
    return value_attribute(r, *self, node->text, false);
}

Value render_call(Renderer *r, const Node *call, const Value *caller) {
    Value self, result, callee = evaluate_callee(r, call->subject, &self);
    Arguments arguments = push_arguments(r, call);
    if (caller) {
        push_argument(r, STR("caller"), *caller);
        arguments.count++;
    }
    if (callee.kind == VALUE_MACRO)
        result = render_macro(r, callee, arguments);
    else if (callee.kind == VALUE_FUNCTION)
        result = builtin_run(r, callee.function, callee.self ? *callee.self : value_none(), arguments);
    else
        value_refuse(r, callee, "()");
    r->argument_count -= (uint32_t)arguments.count;
    return result;
}

OUT_OF_LINE Value apply_builtin(Renderer *r, const Node *node, Value subject) {
    Arguments arguments = push_arguments(r, node);
    if (!node->builtin)
        render_fail(r, STATUS_UNSUPPORTED, "the %s '%.*s' is not supported",
                    node->kind == NODE_TEST ? "test" : "filter", STR_ARGS(node->text));
    Value result = builtin_run(r, node->builtin, subject, arguments);
    r->argument_count -= (uint32_t)arguments.count;
    return result;
}

Value render_filter(Renderer *r, const Node *filter, Value input) {
    render_step(r);
    return filter ? apply_builtin(r, filter, render_filter(r, filter->subject, input)) : input;
}

OUT_OF_LINE Value evaluate_list(Renderer *r, const Node *node) {
    Value list = list_empty(node->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE);
    for (const Node *item = node->items; item; item = item->next) list_append(r, &list, render_evaluate(r, item));
    return list;
}

OUT_OF_LINE Value evaluate_dict(Renderer *r, const Node *node) {
    Value dict = dict_empty(r, VALUE_DICT);
    for (const Node *item = node->items; item; item = item->next->next) {
        Value key = render_evaluate(r, item);
        dict_put(r, dict, key, render_evaluate(r, item->next));
    }
    return dict;
}

OUT_OF_LINE Value evaluate_slice(Renderer *r, const Node *node) {
    Value subject = render_evaluate(r, node->subject);
    Value start = render_evaluate(r, node->items);
    Value stop = render_evaluate(r, node->items->next);
    Value step = render_evaluate(r, node->items->next->next);
    return value_slice(r, subject, start, stop, step);
}

static bool is_spelled(Renderer *r, const Text *text, Str spelling) {
    render_charge(r, spelling.size / 64);
    return str_equal(text_str(*text), spelling);
}

// `a in ['x', 'y']` is common in loops, and needs no list.
static bool is_among_items(Renderer *r, Value value, const Node *list) {
    bool found = false;
    for (const Node *item = list->items; item; item = item->next)
        found |= value_equal(r, value, render_evaluate(r, item));
    return found;
}

OUT_OF_LINE bool evaluate_comparison(Renderer *r, const Node *node) {
    Value left = render_evaluate(r, node->subject);
    for (const Node *item = node->items; item; item = item->next) {
        if (!item->next && item->link <= OP_NOT_EQUAL && item->kind == NODE_STRING)
            return (left.kind == VALUE_STRING && is_spelled(r, &left.text, item->text)) == (item->link == OP_EQUAL);
        if (!item->next && item->link >= OP_IN && (item->kind == NODE_LIST || item->kind == NODE_TUPLE))
            return is_among_items(r, left, item) == (item->link == OP_IN);
        Value right = render_evaluate(r, item);
        r->line = node->line;
        if (!value_compare(r, item->link, left, right)) return false;
        left = right;
    }
    return true;
}

OUT_OF_LINE Value evaluate_attribute(Renderer *r, const Node *node) {
    Value subject = render_evaluate(r, node->subject);
    r->line = node->line;
    if (subject.kind == VALUE_DICT && subject.object && !node->may_be_method)
        return dict_member(r, &subject, node->text);
    return value_attribute(r, subject, node->text, node->may_be_method);
}

OUT_OF_LINE Value evaluate_binary(Renderer *r, const Node *node) {
    Value left = render_evaluate(r, node->subject);
    Value right = render_evaluate(r, node->operand);
    r->line = node->line;
    return node->kind == NODE_SUBSCRIPT ? value_item(r, left, right) : value_operate(r, node->op, left, right);
}

OUT_OF_LINE Value evaluate_unary(Renderer *r, const Node *node) {
    Value subject = render_evaluate(r, node->subject);
    r->line = node->line;
    switch (node->kind) {
    case NODE_SIGN: return value_signed(r, node->op, subject);
    case NODE_LOGIC: return value_truth(subject) == (node->op == OP_OR) ? subject : render_evaluate(r, node->operand);
    default: return apply_builtin(r, node, subject);
    }
}

OUT_OF_LINE Value evaluate_choice(Renderer *r, const Node *node) {
    const Node *chosen = render_condition(r, node->condition) ? node->subject : node->otherwise;
    return chosen ? render_evaluate(r, chosen) : value_undefined(STR("else"));
}

// Conditions are most of a template's work, and need no values for their results.
bool render_condition(Renderer *r, const Node *node) {
    render_step(r);
    switch (node->kind) {
    case NODE_NOT: return !render_condition(r, node->subject);
    case NODE_COMPARE: return evaluate_comparison(r, node);
    case NODE_LOGIC:
        return render_condition(r, node->subject) == (node->op == OP_OR) ? node->op == OP_OR
                                                                         : render_condition(r, node->operand);
    default: return value_truth(render_evaluate(r, node));
    }
}

Value render_evaluate(Renderer *r, const Node *node) {
    render_step(r);
    switch (node->kind) {
    case NODE_NONE: return value_none();
    case NODE_BOOL: return value_bool(node->integer);
    case NODE_INTEGER: return value_integer(node->integer);
    case NODE_FLOAT: return value_float(node->number);
    case NODE_STRING: return value_own_string(node->text);
    case NODE_NAME: return scope_find(r, node->symbol);
    case NODE_LIST:
    case NODE_TUPLE: return evaluate_list(r, node);
    case NODE_DICT: return evaluate_dict(r, node);
    case NODE_SLICE: return evaluate_slice(r, node);
    case NODE_CALL: return render_call(r, node, NULL);
    case NODE_SUBSCRIPT:
    case NODE_BINARY: return evaluate_binary(r, node);
    case NODE_ATTRIBUTE: return evaluate_attribute(r, node);
    case NODE_NOT:
    case NODE_COMPARE: return value_bool(render_condition(r, node));
    case NODE_CHOICE: return evaluate_choice(r, node);
    default: return evaluate_unary(r, node);
    }
}
