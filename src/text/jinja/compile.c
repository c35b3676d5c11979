// Compiling a template, and the parser's small tools.
#include "base/utf8.h"
#include "text/jinja/parser.h"

#include <stdio.h>
#include <stdlib.h>

enum { NESTING_MAX = 100, SYMBOLS_MAX = 2048 };

void syntax_fail(Parser *p, Status status, int line, const char *format, ...) {
    char message[sizeof p->error->message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(p->error, status, "line %d: %s", line, message);
    longjmp(p->failure, 1);
}

void syntax_unexpected(Parser *p, const char *wanted) {
    if (p->at->kind == LEXEME_END) syntax_fail(p, STATUS_INVALID, p->at->line, "the template ends before %s", wanted);
    syntax_fail(p, STATUS_INVALID, p->at->line, "expected %s, not '%.*s'", wanted, STR_ARGS(p->at->text));
}

void *syntax_allocated(Parser *p, void *memory) {
    if (memory) return memory;
    error_set(p->error, STATUS_NO_MEMORY, "out of memory");
    longjmp(p->failure, 1);
}

Str syntax_keep_scratch(Parser *p) {
    Str text = buffer_str(&p->scratch);
    text.data = syntax_allocated(p, p->scratch.failed ? NULL : arena_copy(p->arena, text.data, text.size + 1));
    buffer_truncate(&p->scratch, 0);
    return text;
}

bool syntax_is(const Lexeme *lexeme, const char *word) {
    return (lexeme->kind == LEXEME_NAME || lexeme->kind == LEXEME_OPERATOR) && lexeme->text.data[0] == word[0] &&
           str_is(lexeme->text, word);
}

bool syntax_accept(Parser *p, const char *word) {
    bool found = syntax_is(p->at, word);
    p->at += found;
    return found;
}

void syntax_expect(Parser *p, const char *word) {
    if (!syntax_accept(p, word)) syntax_unexpected(p, syntax_allocated(p, arena_printf(p->arena, "'%s'", word)));
}

Str syntax_expect_name(Parser *p) {
    if (p->at->kind != LEXEME_NAME) syntax_unexpected(p, "a name");
    return p->at++->text;
}

Node *syntax_node(Parser *p, NodeKind kind) {
    Node *node = syntax_allocated(p, ARENA_NEW(p->arena, Node, 1));
    node->kind = kind;
    node->line = p->at->line;
    return node;
}

int syntax_symbol(Parser *p, Str name) {
    int count = (int)BUFFER_COUNT(&p->symbols, Str);
    for (int i = 0; i < count; i++) {
        if (!str_equal(BUFFER_ITEMS(&p->symbols, Str)[i], name)) continue;
        if (i < SYMBOL_FIRST_FREE) p->mentions |= 1U << i;
        return i;
    }
    if (count == SYMBOLS_MAX) syntax_fail(p, STATUS_TOO_LARGE, p->at->line, "more than %d names", SYMBOLS_MAX);
    *(Str *)syntax_allocated(p, buffer_extend(&p->symbols, sizeof name)) = name;
    return count;
}

void syntax_descend(Parser *p) {
    if (++p->depth > NESTING_MAX)
        syntax_fail(p, STATUS_TOO_LARGE, p->at->line, "nested more than %d levels deep", NESTING_MAX);
}

// A copy in which every line ends in \n, but for the last.
static Str normalise_lines(Parser *p, Str source) {
    char *copy = syntax_allocated(p, arena_alloc(p->arena, source.size + 1));
    size_t size = 0;
    for (size_t i = 0; i < source.size; i++) {
        if (source.data[i] == '\r')
            copy[size++] = '\n';
        else if (source.data[i] != '\n' || i == 0 || source.data[i - 1] != '\r')
            copy[size++] = source.data[i];
    }
    if (size && copy[size - 1] == '\n') copy[--size] = '\0';
    return (Str){copy, size};
}

static void parse(Parser *p, Str source, JinjaTemplate *compiled) {
    static const char *const own_names[SYMBOL_FIRST_FREE] = {"loop", "caller", "varargs", "kwargs"};
    syntax_split(p, normalise_lines(p, source));
    p->at = BUFFER_ITEMS(&p->lexemes, Lexeme);
    for (size_t i = 0; i < COUNT_OF(own_names); i++) syntax_symbol(p, str_from(own_names[i]));
    compiled->body = syntax_statements(p);
    const Node *unknown = p->first_unknown;
    if (unknown)
        syntax_fail(p, STATUS_UNSUPPORTED, unknown->line, "the %s '%.*s' is not supported",
                    unknown->kind == NODE_TEST ? "test" : "filter", STR_ARGS(unknown->text));
    compiled->symbols = syntax_allocated(p, arena_copy(p->arena, p->symbols.data, p->symbols.size));
    compiled->symbol_count = BUFFER_COUNT(&p->symbols, Str);
}

static __attribute__((noinline)) bool try_parse(Parser *p, Str source, JinjaTemplate *compiled) {
    if (setjmp(p->failure)) return false;
    parse(p, source, compiled);
    return true;
}

JinjaTemplate *jinja_compile(Str source, Error *error) {
    if (source.size > JINJA_SOURCE_MAX)
        return FAIL_NULL(error, STATUS_TOO_LARGE, "the template is over %zu MiB", JINJA_SOURCE_MAX / MIB);
    if (!utf8_valid(source)) return FAIL_NULL(error, STATUS_INVALID, "the template is not valid UTF-8");
    JinjaTemplate *compiled = calloc(1, sizeof *compiled);
    if (!compiled) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    Parser p = {.arena = &compiled->arena, .error = error};
    bool parsed = try_parse(&p, source, compiled);
    buffer_free(&p.lexemes);
    buffer_free(&p.symbols);
    buffer_free(&p.scratch);
    if (parsed) return compiled;
    jinja_destroy(compiled);
    return NULL;
}

void jinja_destroy(JinjaTemplate *compiled) {
    if (!compiled) return;
    arena_free(&compiled->arena);
    free(compiled);
}
