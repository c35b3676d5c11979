// `for`, and its variable `loop`.
#include "text/jinja/builtins.h"

typedef struct Loop {
    const Node *node;
    ScopeId outer;
    Value source;  // all the items
    size_t tested; // how many of them have met the loop's condition, or failed it
    Value items;   // those that met it
    size_t index;
    Value last_changed;
} Loop;

// The condition is tested no earlier than needed, since the body may change what it reads.
static bool has_item(Renderer *r, Loop *loop, size_t index) {
    while (index >= loop->items.sequence.count && loop->tested < loop->source.sequence.count) {
        Value item = list_at(r, loop->source, loop->tested++);
        scope_open(r, loop->outer);
        scope_assign(r, loop->node->target, item);
        if (render_condition(r, loop->node->condition)) list_append(r, &loop->items, item);
        scope_close(r);
    }
    return index < loop->items.sequence.count;
}

static __attribute__((noinline)) void start_loop(Renderer *r, Loop *loop, const Node *node) {
    *loop = (Loop){.node = node, .outer = scope_current(r), .items = list_empty(VALUE_LIST)};
    loop->source = list_of(r, render_evaluate(r, node->subject));
    if (node->condition) return;
    loop->items = loop->source;
    loop->tested = loop->source.sequence.count;
}

static bool names_loop(const Node *node) {
    return node->mentions >> SYMBOL_LOOP & 1;
}

static __attribute__((noinline)) void start_pass(Renderer *r, Loop *loop) {
    r->line = loop->node->line;
    scope_open(r, loop->outer);
    scope_assign(r, loop->node->target, list_at(r, loop->items, loop->index));
    if (names_loop(loop->node)) scope_bind(r, SYMBOL_LOOP, (Value){.kind = VALUE_LOOP, .loop = loop});
}

Flow render_loop(Renderer *r, const Node *node) {
    Loop unnamed; // a loop that is named may be stored in a namespace, and outlive this call
    Loop *loop = names_loop(node) ? render_allocate(r, 1, sizeof *loop) : &unnamed;
    start_loop(r, loop, node);
    bool finished_a_pass = false;
    for (size_t index = 0; has_item(r, loop, index); index++) {
        uint64_t effects = r->effects;
        loop->index = index;
        start_pass(r, loop);
        Flow flow = render_statements(r, node->body);
        // After a pass that neither read its item nor changed anything, every later pass would do the same. Templates
        // that search with a flag in place of `break` thus take linear time, not quadratic.
        bool is_idle = !r->stacks->scopes[r->scope_count - 1].was_read && r->effects == effects;
        scope_close(r);
        finished_a_pass |= flow == FLOW_ON;
        if (flow == FLOW_BREAK || (is_idle && !node->condition && node->target->kind == NODE_NAME)) break;
    }
    if (finished_a_pass || !node->otherwise) return FLOW_ON;
    scope_open(r, loop->outer);
    Flow flow = render_statements(r, node->otherwise);
    scope_close(r);
    return flow;
}

static int64_t loop_length(Renderer *r, Loop *loop) {
    has_item(r, loop, SIZE_MAX);
    return loop->items.sequence.count;
}

Value loop_attribute(Renderer *r, Value loop, Str name) {
    Loop *state = loop.loop;
    size_t index = state->index;
    if (str_is(name, "index0")) return value_integer((int64_t)index);
    if (str_is(name, "index")) return value_integer((int64_t)index + 1);
    if (str_is(name, "first")) return value_bool(index == 0);
    if (str_is(name, "last")) return value_bool(!has_item(r, state, index + 1));
    if (str_is(name, "previtem") && index) return list_at(r, state->items, index - 1);
    if (str_is(name, "nextitem") && has_item(r, state, index + 1)) return list_at(r, state->items, index + 1);
    if (str_is(name, "length")) return value_integer(loop_length(r, state));
    if (str_is(name, "revindex")) return value_integer(loop_length(r, state) - (int64_t)index);
    if (str_is(name, "revindex0")) return value_integer(loop_length(r, state) - (int64_t)index - 1);
    if (str_is(name, "depth")) return value_integer(1);
    if (str_is(name, "depth0")) return value_integer(0);
    return value_undefined(name);
}

static Value method_cycle(Renderer *r, const Call *call) {
    if (!call->arguments.positional) render_fail(r, STATUS_INVALID, "'cycle' needs an argument");
    return call->arguments.items[call->self.loop->index % call->arguments.positional].value;
}

static Value method_changed(Renderer *r, const Call *call) {
    Value now = list_empty(VALUE_TUPLE);
    for (size_t i = 0; i < call->arguments.positional; i++) list_append(r, &now, call->arguments.items[i].value);
    bool changed = !value_equal(r, call->self.loop->last_changed, now);
    call->self.loop->last_changed = now;
    r->effects++;
    return value_bool(changed);
}

const Builtin JINJA_LOOP_METHODS[] = {
    {"cycle", method_cycle, 0, VARIADIC, {0}},
    {"changed", method_changed, 0, VARIADIC, {0}},
    {0},
};
