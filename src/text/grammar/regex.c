#include "text/grammar/regex.h"

#include "base/utf8.h"

#include <ctype.h>
#include <utf8proc.h>

enum { AT_START = 1, AT_END = 2, ANCHORINGS = 4, COUNT_MAX = 1000000, NO_CHARACTER = -1 };

// What a part of the pattern matches, by the anchors that the match passes.
typedef struct {
    Expr by_anchors[ANCHORINGS];
} Fragment;

typedef struct {
    ExprPool *pool;
    Str pattern;
    size_t at;
    Spelling spelling;
    Error *error;
    bool refused;
} Parser;

static void refuse(Parser *parser, Status status, const char *cause) {
    if (!parser->refused) error_set(parser->error, status, "at byte %zu of the regex: %s", parser->at, cause);
    parser->refused = true;
}

static bool has_more(const Parser *parser) {
    return parser->at < parser->pattern.size && !parser->refused && !expr_failed(parser->pool);
}

static int peek(const Parser *parser) {
    return has_more(parser) ? (uint8_t)parser->pattern.data[parser->at] : 0;
}

static bool accept(Parser *parser, const char *text) {
    bool found = str_starts_with(str_slice(parser->pattern, parser->at, parser->pattern.size), str_from(text));
    if (found) parser->at += strlen(text);
    return found;
}

static int32_t take_character(Parser *parser) {
    if (has_more(parser)) return utf8_next(parser->pattern, &parser->at);
    refuse(parser, STATUS_INVALID, "it ends too early");
    return 0;
}

static int32_t take_hex(Parser *parser, int min_digits, int max_digits) {
    int32_t value = 0;
    int digits = 0;
    for (; digits < max_digits && isxdigit(peek(parser)); digits++, parser->at++)
        value = value * 16 + (isdigit(peek(parser)) ? peek(parser) - '0' : tolower(peek(parser)) - 'a' + 10);
    if (digits >= min_digits && value <= CODE_POINT_MAX) return value;
    refuse(parser, STATUS_INVALID, "a bad hexadecimal escape");
    return 0;
}

static int32_t take_hex_escape(Parser *parser, int digits) {
    if (accept(parser, "{")) {
        int32_t value = take_hex(parser, 1, 6);
        if (!accept(parser, "}")) refuse(parser, STATUS_INVALID, "a bad hexadecimal escape");
        return value;
    }
    int32_t value = take_hex(parser, digits, digits);
    if ((value & 0xfc00) != 0xd800 || !accept(parser, "\\u")) return value;
    return 0x10000 + ((value & 0x3ff) << 10) + (take_hex(parser, 4, 4) & 0x3ff);
}

// \p{L} or \p{Lu}: a general category.
static void add_category(Parser *parser, Buffer *set) {
    char name[3] = {0};
    bool has_braces = accept(parser, "{");
    for (int i = 0; i < 1 + has_braces && isalpha(peek(parser)); i++) name[i] = (char)take_character(parser);
    bool is_named = name[0] && (!has_braces || accept(parser, "}"));
    if (is_named && expr_spend(parser->pool, CODE_POINT_MAX / 8)) {
        for (int32_t c = 0, start = 0; c <= CODE_POINT_MAX + 1; c++) {
            const char *category = c <= CODE_POINT_MAX ? utf8proc_category_string(c) : "";
            if (category[0] == name[0] && (!name[1] || category[1] == name[1])) continue;
            char_set_add(set, start, c - 1);
            start = c + 1;
        }
    }
    if (set->size == 0)
        refuse(parser, STATUS_UNSUPPORTED, "\\p is supported only with a general category, as in \\p{Lu}");
}

static void add_named_class(Parser *parser, int32_t letter, Buffer *set) {
    static const CharRange digits[] = {{'0', '9'}}, word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const CharRange spaces[] = {{'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},     {0x1680, 0x1680},
                                       {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f},
                                       {0x3000, 0x3000}, {0xfeff, 0xfeff}};
    Buffer members = {0};
    switch (tolower(letter)) {
    case 'd': buffer_append(&members, digits, sizeof(digits)); break;
    case 'w': buffer_append(&members, word, sizeof(word)); break;
    case 's': buffer_append(&members, spaces, sizeof(spaces)); break;
    default: add_category(parser, &members);
    }
    if (isupper(letter)) char_set_invert(&members);
    buffer_append_str(set, buffer_str(&members));
    set->failed |= members.failed;
    buffer_free(&members);
}

// Reads one character, or adds a class such as \d to `set` and returns NO_CHARACTER.
static int32_t take_member(Parser *parser, Buffer *set) {
    static const char letters[] = "tnvfr";
    if (!accept(parser, "\\")) return take_character(parser);
    int32_t c = take_character(parser);
    if (c >= 0x80 || !isalnum(c)) return c;
    if (strchr(letters, c)) return '\t' + (int32_t)(strchr(letters, c) - letters);
    if (c == 'x' || c == 'u') return take_hex_escape(parser, c == 'x' ? 2 : 4);
    if (c == '0' && !isdigit(peek(parser))) return 0;
    if (strchr("dDwWsSpP", c))
        add_named_class(parser, c, set);
    else if (isdigit(c) || c == 'k')
        refuse(parser, STATUS_UNSUPPORTED, "backreferences are not supported");
    else
        refuse(parser, STATUS_UNSUPPORTED,
               tolower(c) == 'b' ? "word boundaries are not supported" : "an unknown escape");
    return NO_CHARACTER;
}

static void add_member(Buffer *set, int32_t c) {
    if (c != NO_CHARACTER) char_set_add(set, c, c);
}

static void parse_class(Parser *parser, Buffer *set) {
    bool inverted = accept(parser, "^");
    while (has_more(parser) && peek(parser) != ']') {
        int32_t low = take_member(parser, set);
        add_member(set, low);
        if (low == NO_CHARACTER || !accept(parser, "-")) continue;
        int32_t high = peek(parser) == ']' ? NO_CHARACTER : take_member(parser, set);
        if (high == NO_CHARACTER)
            add_member(set, '-');
        else if (high < low)
            refuse(parser, STATUS_INVALID, "a range runs backwards");
        else
            char_set_add(set, low, high);
    }
    if (!accept(parser, "]")) refuse(parser, STATUS_INVALID, "a [ is not closed");
    if (inverted) char_set_invert(set);
}

static Expr parse_characters(Parser *parser) {
    static const CharRange line_breaks[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    Buffer set = {0};
    if (accept(parser, "[")) {
        parse_class(parser, &set);
    } else if (accept(parser, ".")) {
        buffer_append(&set, line_breaks, sizeof(line_breaks));
        char_set_invert(&set);
    } else {
        add_member(&set, take_member(parser, &set));
    }
    Expr expr = char_set_expression(parser->pool, &set, parser->spelling);
    buffer_free(&set);
    return expr;
}

static Fragment parse_alternatives(Parser *parser, int depth);

static Fragment parse_group(Parser *parser, int depth) {
    if (accept(parser, "?=") || accept(parser, "?!") || accept(parser, "?<=") || accept(parser, "?<!")) {
        refuse(parser, STATUS_UNSUPPORTED, "lookaround is not supported");
    } else if (accept(parser, "?<") || accept(parser, "?P<")) {
        while (!parser->refused && !accept(parser, ">")) take_character(parser);
    } else if (!accept(parser, "?:") && accept(parser, "?")) {
        refuse(parser, STATUS_UNSUPPORTED, "flags are not supported");
    }
    if (depth == REGEX_DEPTH_MAX) refuse(parser, STATUS_TOO_LARGE, "groups are nested over 64 deep");
    Fragment inner = parse_alternatives(parser, depth + 1);
    if (!accept(parser, ")")) refuse(parser, STATUS_INVALID, "a ( is not closed");
    return inner;
}

static bool accept_count(Parser *parser, uint32_t *count) {
    if (!isdigit(peek(parser))) return false;
    for (*count = 0; isdigit(peek(parser));) {
        *count = *count * 10 + (uint32_t)(take_character(parser) - '0');
        if (*count > COUNT_MAX) refuse(parser, STATUS_TOO_LARGE, "a count is over 1,000,000");
    }
    return true;
}

// A brace that begins no count is an ordinary character.
static bool accept_quantifier(Parser *parser, uint32_t *min, uint32_t *max) {
    *min = peek(parser) == '+';
    *max = peek(parser) == '?' ? 1 : UNBOUNDED;
    if (accept(parser, "*") || accept(parser, "+") || accept(parser, "?")) return true;
    size_t start = parser->at;
    if (accept(parser, "{") && accept_count(parser, min)) {
        if (accept(parser, ","))
            accept_count(parser, max);
        else
            *max = *min;
        if (accept(parser, "}")) return true;
    }
    parser->at = start;
    return false;
}

static Fragment parse_term(Parser *parser, int depth) {
    Fragment term = {0};
    uint32_t min, max;
    if (accept_quantifier(parser, &min, &max))
        refuse(parser, STATUS_INVALID, "a quantifier has nothing to repeat");
    else if (accept(parser, "^"))
        term.by_anchors[AT_START] = EXPR_EMPTY;
    else if (accept(parser, "$"))
        term.by_anchors[AT_END] = EXPR_EMPTY;
    else if (accept(parser, "("))
        term = parse_group(parser, depth);
    else
        term.by_anchors[0] = parse_characters(parser);
    if (!accept_quantifier(parser, &min, &max)) return term;
    accept(parser, "?"); // a lazy quantifier matches the same texts
    if (min > max) refuse(parser, STATUS_INVALID, "a count runs backwards");
    if (max != 1 && (term.by_anchors[AT_START] || term.by_anchors[AT_END] || term.by_anchors[AT_START | AT_END]))
        refuse(parser, STATUS_UNSUPPORTED, "repeated anchors are not supported");
    term.by_anchors[0] = expr_repeat(parser->pool, term.by_anchors[0], min, max);
    return term;
}

static Expr only_empty(const ExprPool *pool, Expr expr) {
    return expr_node(pool, expr)->matches_empty ? EXPR_EMPTY : EXPR_NOTHING;
}

// No text may stand before a ^ or after a $.
static Fragment join(ExprPool *pool, Fragment left, Fragment right) {
    Fragment joined = {0};
    for (int l = 0; l < ANCHORINGS; l++)
        for (int r = 0; r < ANCHORINGS; r++) {
            Expr a = r & AT_START ? only_empty(pool, left.by_anchors[l]) : left.by_anchors[l];
            Expr b = l & AT_END ? only_empty(pool, right.by_anchors[r]) : right.by_anchors[r];
            joined.by_anchors[l | r] = expr_either(pool, expr_then(pool, a, b), joined.by_anchors[l | r]);
        }
    return joined;
}

static Fragment parse_sequence(Parser *parser, int depth) {
    Buffer terms = {0};
    while (has_more(parser) && peek(parser) != '|' && peek(parser) != ')') {
        Fragment term = parse_term(parser, depth);
        buffer_append(&terms, &term, sizeof(term));
    }
    if (terms.failed) expr_fail(parser->pool, STATUS_NO_MEMORY, "out of memory");
    Fragment all = {{EXPR_EMPTY}};
    for (size_t i = BUFFER_COUNT(&terms, Fragment); i--;)
        all = join(parser->pool, BUFFER_ITEMS(&terms, Fragment)[i], all);
    buffer_free(&terms);
    return all;
}

static Fragment parse_alternatives(Parser *parser, int depth) {
    Fragment all = {0};
    do {
        Fragment one = parse_sequence(parser, depth);
        for (int i = 0; i < ANCHORINGS; i++)
            all.by_anchors[i] = expr_either(parser->pool, one.by_anchors[i], all.by_anchors[i]);
    } while (has_more(parser) && accept(parser, "|"));
    return all;
}

bool regex_compile(ExprPool *pool, Str pattern, Spelling spelling, bool searches, Expr *out, Error *error) {
    if (pattern.size > REGEX_SIZE_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "the regex is over %d bytes", REGEX_SIZE_MAX);
    if (!utf8_valid(pattern)) return FAIL(error, STATUS_INVALID, "the regex is not UTF-8");
    Parser parser = {.pool = pool, .pattern = pattern, .spelling = spelling, .error = error};
    Fragment all = parse_alternatives(&parser, 0);
    if (has_more(&parser)) refuse(&parser, STATUS_INVALID, "a ) has no (");
    Expr margin = EXPR_EMPTY;
    if (searches) margin = expr_repeat(pool, char_range_expression(pool, 0, CODE_POINT_MAX, spelling), 0, UNBOUNDED);
    *out = EXPR_NOTHING;
    for (int i = 0; i < ANCHORINGS; i++) {
        Expr one =
            SEQUENCE(pool, i & AT_START ? EXPR_EMPTY : margin, all.by_anchors[i], i & AT_END ? EXPR_EMPTY : margin);
        *out = expr_either(pool, one, *out);
    }
    return !parser.refused || expr_failed(pool);
}
