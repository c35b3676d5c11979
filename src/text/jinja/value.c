// What all values share: truth, equality, order and length.
#include "text/jinja/renderer.h"

#include <math.h>

static Value number_from_json(const Json *json) {
    if (json->is_integer) return value_integer(json->integer);
    Value value = value_float(json->number);
    if (fabs(json->number) >= 0x1p63 && json->spelling && !strpbrk(json->spelling, ".eE"))
        value.digits = json->spelling;
    return value;
}

Value value_from_json(Renderer *r, const Json *json, bool literal) {
    switch (json->type) {
    case JSON_BOOL: return value_marked(value_bool(json->boolean), literal);
    case JSON_NUMBER: return value_marked(number_from_json(json), literal);
    case JSON_STRING:
        if (json->string.size > GIB) render_fail(r, STATUS_TOO_LARGE, "a string is over 1 GiB");
        return value_string(text_borrow(json->string, literal));
    case JSON_ARRAY:
        return (Value){.kind = VALUE_LIST,
                       .literal = literal,
                       .sequence = {.json = json->items, .step = 1, .count = (uint32_t)json->count, .is_json = true}};
    case JSON_OBJECT: return (Value){.kind = VALUE_DICT, .literal = literal, .object = json};
    default: return value_marked(value_none(), literal);
    }
}

const char *value_type_name(Value value) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing", [VALUE_SPARE] = "nothing",         [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",      [VALUE_BOOL] = "a boolean",        [VALUE_INTEGER] = "an integer",
        [VALUE_FLOAT] = "a float",  [VALUE_STRING] = "a string",       [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",  [VALUE_RANGE] = "a range",         [VALUE_VIEW] = "a dict's view",
        [VALUE_DICT] = "a dict",    [VALUE_GENERATOR] = "a generator", [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",    [VALUE_MACRO] = "a macro",         [VALUE_FUNCTION] = "a function",
    };
    return names[value.kind];
}

void value_refuse(Renderer *r, Value value, const char *user) {
    if (value.kind == VALUE_UNDEFINED) render_fail(r, STATUS_INVALID, "'%.*s' is undefined", STR_ARGS(value.name));
    render_fail(r, STATUS_INVALID, "'%s' cannot take %s", user, value_type_name(value));
}

int64_t value_need_integer(Renderer *r, Value value, const char *user) {
    if (!value_is_integer(value)) value_refuse(r, value, user);
    return value.integer;
}

Text value_need_string(Renderer *r, Value value, const char *user) {
    if (value.kind != VALUE_STRING) value_refuse(r, value, user);
    return value.text;
}

static int order_numbers(Value a, Value b) {
    if (value_is_integer(a) && value_is_integer(b)) return (a.integer > b.integer) - (a.integer < b.integer);
    // A long double holds every 64-bit integer.
    long double x = a.kind == VALUE_FLOAT ? a.number : (long double)a.integer;
    long double y = b.kind == VALUE_FLOAT ? b.number : (long double)b.integer;
    return isunordered(x, y) ? ORDER_NONE : (x > y) - (x < y);
}

static size_t first_difference(Renderer *r, Value a, Value b) {
    size_t i = 0, shared = MIN(a.sequence.count, b.sequence.count);
    while (i < shared && value_equal(r, list_at(r, a, i), list_at(r, b, i))) i++;
    return i;
}

static bool dicts_equal(Renderer *r, Value a, Value b) {
    if (dict_count(a) != dict_count(b)) return false;
    for (size_t i = 0; i < dict_count(a); i++)
        if (!value_equal(r, dict_value(r, a, i), dict_find(r, b, dict_key(a, i)))) return false;
    return true;
}

bool value_equal(Renderer *r, Value a, Value b) {
    render_step(r);
    if (value_is_number(a) && value_is_number(b)) return order_numbers(a, b) == 0;
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case VALUE_STRING:
        if (a.text.size == b.text.size) render_charge(r, a.text.size / 64);
        return str_equal(text_str(a.text), text_str(b.text));
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW: return a.sequence.count == b.sequence.count && first_difference(r, a, b) == a.sequence.count;
    case VALUE_GENERATOR: return false;
    case VALUE_DICT: return dicts_equal(r, a, b);
    case VALUE_NAMESPACE: return a.table == b.table;
    case VALUE_LOOP: return a.loop == b.loop;
    case VALUE_MACRO: return a.macro == b.macro;
    case VALUE_FUNCTION: return a.function == b.function && a.self == b.self;
    default: return true;
    }
}

static int order_sizes(size_t a, size_t b) {
    return (a > b) - (a < b);
}

int value_order(Renderer *r, Value a, Value b) {
    render_step(r);
    if (value_is_number(a) && value_is_number(b)) return order_numbers(a, b);
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        size_t shared = MIN(a.text.size, b.text.size);
        render_charge(r, shared / 64);
        int order = shared ? memcmp(a.text.data, b.text.data, shared) : 0;
        return order ? (order > 0) - (order < 0) : order_sizes(a.text.size, b.text.size);
    }
    if (a.kind == b.kind && (a.kind == VALUE_LIST || a.kind == VALUE_TUPLE)) {
        size_t i = first_difference(r, a, b);
        if (i < a.sequence.count && i < b.sequence.count) return value_order(r, list_at(r, a, i), list_at(r, b, i));
        return order_sizes(a.sequence.count, b.sequence.count);
    }
    if (a.kind == VALUE_UNDEFINED || b.kind == VALUE_UNDEFINED) value_refuse(r, a.kind == VALUE_UNDEFINED ? a : b, "<");
    render_fail(r, STATUS_INVALID, "cannot order %s and %s", value_type_name(a), value_type_name(b));
}

size_t value_length(Renderer *r, Value value) {
    if (value_has_sequence(value) && value.kind != VALUE_GENERATOR) return value.sequence.count;
    switch (value.kind) {
    case VALUE_UNDEFINED: return 0;
    case VALUE_STRING: return text_length(r, value.text);
    case VALUE_DICT: return dict_count(value);
    case VALUE_LOOP: return (size_t)loop_attribute(r, value, STR("length")).integer;
    default: value_refuse(r, value, "length");
    }
}
