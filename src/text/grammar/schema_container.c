// Objects and arrays. Members come in the order in which the schema lists them, or sorted as Gemma is
// used to, and unlisted ones last.
#include "text/grammar/schema.h"
#include "text/reply/call_reader.h"

#include <ctype.h>
#include <stdlib.h>

enum { BARE_KEY_MAX = 64 };

typedef struct {
    Str items[SCHEMA_PROPERTIES_MAX];
    size_t count;
} Names;

static void add_name(ExprPool *pool, Names *names, Str name) {
    if (!expr_spend(pool, 1 + names->count / 8)) return;
    for (size_t i = 0; i < names->count; i++)
        if (str_equal(names->items[i], name)) return;
    if (names->count == SCHEMA_PROPERTIES_MAX)
        expr_fail(pool, STATUS_TOO_LARGE, "an object has over %d properties", SCHEMA_PROPERTIES_MAX);
    else
        names->items[names->count++] = name;
}

static void list_names(ExprPool *pool, const SchemaSet *set, Names *names) {
    for (int i = 0; i < set->count; i++) {
        const Json *properties = json_get(set->items[i], "properties");
        if (!json_is(properties, JSON_OBJECT)) continue;
        for (size_t p = 0; p < properties->count; p++) add_name(pool, names, properties->keys[p]);
    }
    for (int i = 0; i < set->count; i++) {
        const Json *required = json_get(set->items[i], "required");
        for (size_t r = 0; r < json_count(required) && expr_spend(pool, 1); r++)
            if (json_is(json_at(required, r), JSON_STRING)) add_name(pool, names, required->items[r].string);
    }
}

// As Jinja's dictsort, which ignores case.
static int compare_names(const void *left, const void *right) {
    const Str *a = left, *b = right;
    size_t size = MIN(a->size, b->size);
    for (size_t i = 0; i < size; i++) {
        int order = tolower((uint8_t)a->data[i]) - tolower((uint8_t)b->data[i]);
        if (order) return order;
    }
    if (a->size != b->size) return a->size < b->size ? -1 : 1;
    return memcmp(a->data, b->data, size);
}

Expr schema_key(SchemaCompiler *compiler, Str name, bool is_xml) {
    ExprPool *pool = compiler->reader.pool;
    if (!is_xml && !compiler->is_gemma) return json_quoted(pool, name);
    if (is_bare_name(name, is_xml ? XML_NOT_IN_NAME : GEMMA_NOT_IN_KEY)) return expr_literal(pool, name);
    if (is_xml || !is_bare_name(name, "<")) return EXPR_NOTHING;
    return SEQUENCE(pool, expr_text(pool, GEMMA_QUOTE), expr_literal(pool, name), expr_text(pool, GEMMA_QUOTE));
}

static Expr unlisted_key(SchemaCompiler *compiler, Expr listed_keys, bool is_xml) {
    ExprPool *pool = compiler->reader.pool;
    if (is_xml || compiler->is_gemma) {
        Expr letter = expr_one_of(pool, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");
        return expr_except(pool, expr_repeat(pool, letter, 1, BARE_KEY_MAX), listed_keys);
    }
    if (listed_keys == EXPR_NOTHING) return schema_string(compiler, &(SchemaSet){0}, true);
    // One spelling for each character, or an escape could repeat a listed key.
    Expr text = expr_except(pool, expr_repeat(pool, compiler->json_character, 0, UNBOUNDED), compiler->forbidden_text);
    return expr_except(pool, SEQUENCE(pool, expr_text(pool, "\""), text, expr_text(pool, "\"")), listed_keys);
}

static Expr member(SchemaCompiler *compiler, const SchemaSet *object, const Str *name, Expr key, bool is_xml) {
    ExprPool *pool = compiler->reader.pool;
    SchemaSet set = schema_set_of_member(&compiler->reader, object, name);
    if (is_xml) compiler->misread_text = schema_misread_text(compiler, name ? *name : STR(""));
    Expr value = schema_value(compiler, &set, is_xml ? FORM_XML_VALUE : FORM_JSON);
    if (!is_xml) return SEQUENCE(pool, key, expr_text(pool, ":"), compiler->space, value);
    // The parser drops one line break here. Where any text is valid, that cannot spoil the value, so it may be left
    // out.
    Expr line_break = expr_text(pool, "\n");
    if (compiler->misread_text == EXPR_NOTHING && value == schema_string(compiler, &(SchemaSet){0}, false))
        line_break = expr_optional(pool, line_break);
    return SEQUENCE(pool, expr_text(pool, "<parameter="), key, expr_text(pool, ">\n"), value, line_break,
                    expr_text(pool, "</parameter>\n"));
}

// A tool that lists its arguments seldom means to take others, whether or not it says so.
static bool takes_unlisted(const SchemaSet *set, ValueForm form) {
    return (form != FORM_JSON_ARGUMENTS && form != FORM_XML_ARGUMENTS) || !schema_set_has(set, "properties") ||
           schema_set_has(set, "additionalProperties") || schema_set_has(set, "patternProperties");
}

static Expr enclose(SchemaCompiler *compiler, const char *open, Expr content, bool may_be_empty, const char *close) {
    ExprPool *pool = compiler->reader.pool;
    Expr inside =
        expr_either(pool, may_be_empty ? EXPR_EMPTY : EXPR_NOTHING, expr_then(pool, content, compiler->space));
    return SEQUENCE(pool, expr_text(pool, open), compiler->space, inside, expr_text(pool, close));
}

Expr schema_object(SchemaCompiler *compiler, const SchemaSet *set, ValueForm form) {
    ExprPool *pool = compiler->reader.pool;
    bool is_xml = form == FORM_XML_ARGUMENTS;
    Names names;
    names.count = 0;
    list_names(pool, set, &names);
    if (compiler->is_gemma) qsort(names.items, names.count, sizeof *names.items, compare_names);
    Expr separator = is_xml ? EXPR_EMPTY : expr_then(pool, expr_text(pool, ","), compiler->space);

    // Built from the last member back: `first` is at least one member, and `later` what may follow one.
    Expr first = EXPR_NOTHING, later = EXPR_EMPTY;
    if (takes_unlisted(set, form)) {
        Expr keys = EXPR_NOTHING;
        for (size_t i = 0; i < names.count; i++)
            keys = expr_either(pool, schema_key(compiler, names.items[i], is_xml), keys);
        Expr unlisted = member(compiler, set, NULL, unlisted_key(compiler, keys, is_xml), is_xml);
        later = expr_repeat(pool, expr_then(pool, separator, unlisted), 0, UNBOUNDED);
        first = expr_then(pool, unlisted, later);
    }
    bool may_be_empty = true;
    for (size_t i = names.count; i-- && !expr_failed(pool);) {
        Expr listed = member(compiler, set, &names.items[i], schema_key(compiler, names.items[i], is_xml), is_xml);
        if (schema_set_requires(&compiler->reader, set, names.items[i])) {
            first = EXPR_NOTHING;
            may_be_empty = false;
        }
        first = expr_either(pool, expr_then(pool, listed, later), first);
        later = expr_either(pool, may_be_empty ? EXPR_EMPTY : EXPR_NOTHING, expr_then(pool, separator, first));
    }
    return is_xml ? later : enclose(compiler, "{", first, may_be_empty, "}");
}

static Expr item(SchemaCompiler *compiler, const SchemaSet *array, size_t index) {
    SchemaSet set = schema_set_of_item(&compiler->reader, array, index);
    return schema_value(compiler, &set, FORM_JSON);
}

Expr schema_array(SchemaCompiler *compiler, const SchemaSet *set) {
    ExprPool *pool = compiler->reader.pool;
    CountBounds count = schema_set_bounds(set, "minItems", "maxItems");
    if (count.min > count.max) return EXPR_NOTHING;
    size_t prefix_count = schema_set_prefix_count(set);
    uint32_t leading = (uint32_t)MIN(MAX(prefix_count, 1), count.max);
    Expr separator = expr_then(pool, expr_text(pool, ","), compiler->space);
    Expr later =
        expr_repeat(pool, expr_then(pool, separator, item(compiler, set, leading)), count.min - MIN(count.min, leading),
                    count.max == UNBOUNDED ? UNBOUNDED : count.max - leading);
    Expr first = EXPR_NOTHING;
    for (uint32_t i = leading; i-- && !expr_failed(pool);) {
        first = expr_then(pool, item(compiler, set, i), later);
        later = expr_either(pool, i >= count.min ? EXPR_EMPTY : EXPR_NOTHING, expr_then(pool, separator, first));
    }
    return enclose(compiler, "[", first, count.min == 0, "]");
}
