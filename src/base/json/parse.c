// yyjson checks the syntax. This file charges its memory to the allowance, enforces our limits, and lays the values out
// so that an item is found by its index.
#include "base/allowance.h"
#include "base/json/document.h"
#include "base/os/file.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

static void *charged_realloc(void *context, void *memory, size_t old_size, size_t size) {
    JsonDocument *document = context;
    if (!allowance_take(size - old_size)) return NULL;
    document->charged_bytes += size - old_size;
    return realloc(memory, size);
}

static void *charged_malloc(void *context, size_t size) {
    return charged_realloc(context, NULL, 0, size);
}

static void charged_free(void *context, void *memory) {
    (void)context;
    free(memory);
}

// Errors name a byte of the text as it was given.
static size_t given_offset(const JsonDocument *document, const char *place) {
    size_t offset = (size_t)(place - document->text);
    for (size_t i = 0; i < document->lent_count && document->lent[i].place < place; i++)
        offset += document->lent[i].string.size;
    return offset;
}

static bool read_values(JsonDocument *document, char *text, size_t size, yyjson_read_flag flags, Error *error) {
    size_t mark = str_starts_with((Str){text, size}, STR("\xef\xbb\xbf")) ? 3 : 0;
    document->text = text + mark;
    yyjson_alc allocator = {charged_malloc, charged_realloc, charged_free, document};
    yyjson_read_err fault;
    document->values = yyjson_read_opts(text + mark, size - mark,
                                        flags | YYJSON_READ_INSITU | YYJSON_READ_NUMBER_AS_RAW, &allocator, &fault);
    if (document->values) return true;
    if (fault.code == YYJSON_READ_ERROR_MEMORY_ALLOCATION) return FAIL_NO_MEMORY(error);
    if (fault.code == YYJSON_READ_ERROR_EMPTY_CONTENT || size == mark)
        return FAIL(error, STATUS_INVALID, "invalid JSON: the text is empty");
    return FAIL(error, STATUS_INVALID, "invalid JSON at byte %zu: %s",
                given_offset(document, document->text + fault.pos),
                fault.code == YYJSON_READ_ERROR_UNEXPECTED_END ? "the text is cut short" : fault.msg);
}

bool json_document_read(JsonDocument *document, char *text, size_t size, Error *error) {
    *document = (JsonDocument){0};
    return read_values(document, text, size, 0, error);
}

void json_document_free(JsonDocument *document) {
    yyjson_doc_free(document->values);
    allowance_give_back(document->charged_bytes);
    *document = (JsonDocument){0};
}

typedef struct {
    const JsonDocument *document;
    yyjson_val *const *left_out;
    Arena *arena;
    JsonCensus seen; // its depth is that of the value at hand
    size_t lent_done;
    Error *error;
} Builder;

static bool is_within_limits(JsonCensus census, Error *error) {
    if (census.depth > JSON_DEPTH_MAX)
        return FAIL(error, STATUS_INVALID, "JSON is nested more than %d deep", JSON_DEPTH_MAX);
    return (census.values <= JSON_VALUES_MAX && census.objects <= JSON_OBJECTS_MAX) ||
           FAIL(error, STATUS_TOO_LARGE, "JSON holds more than %d values or %d objects", JSON_VALUES_MAX,
                JSON_OBJECTS_MAX);
}

// A prompt may be a hundred thousand token ids, which the C library would take milliseconds to read.
static bool build_short_count(const char *spelling, Json *to) {
    int64_t count = 0;
    const char *at = spelling;
    for (; at < spelling + 15 && *at >= '0' && *at <= '9'; at++) count = 10 * count + (*at - '0');
    *to = (Json){
        .type = JSON_NUMBER, .is_integer = true, .number = (double)count, .integer = count, .spelling = spelling};
    return *at == '\0';
}

// As in Python, -0 is the integer 0, while -0.0 keeps its sign.
static bool build_number(const char *spelling, Json *to, Error *error) {
    if (build_short_count(spelling, to)) return true;
    *to = (Json){.type = JSON_NUMBER, .spelling = strcmp(spelling, "-0") == 0 ? "0" : spelling};
    char *end;
    errno = 0;
    to->integer = strtoll(to->spelling, &end, 10);
    to->is_integer = *end == '\0' && errno == 0;
    to->number = to->is_integer ? (double)to->integer : strtod(spelling, NULL);
    bool is_word = !strpbrk(spelling, "0123456789"); // which the reader lets through only if it is asked to
    return is_word || isfinite(to->number) ||
           FAIL(error, STATUS_INVALID, "the JSON number %.40s is out of range", spelling);
}

// Equal keys sort by their place.
static int compare_keys(const void *left, const void *right) {
    const Str *a = *(const Str *const *)left, *b = *(const Str *const *)right;
    int order = strcmp(a->data, b->data);
    return order ? order : (a > b) - (a < b);
}

// A repeated key keeps its first place and takes its last value, as in Python. Sorting finds the repeats in a time that
// no choice of keys can make quadratic.
static bool merge_repeated_keys(Str *keys, Json *items, size_t *count) {
    if (*count < 2) return true;
    Str **sorted = (Str **)allowance_calloc(*count, sizeof *sorted);
    if (!sorted) return false;
    for (size_t i = 0; i < *count; i++) sorted[i] = &keys[i];
    qsort((void *)sorted, *count, sizeof *sorted, compare_keys);
    for (size_t i = *count - 1; i > 0; i--) {
        if (!str_equal(*sorted[i], *sorted[i - 1])) continue;
        items[sorted[i - 1] - keys] = items[sorted[i] - keys];
        sorted[i]->data = NULL;
    }
    allowance_free((void *)sorted, *count, sizeof *sorted);
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        if (!keys[i].data) continue;
        keys[kept] = keys[i];
        items[kept++] = items[i];
    }
    *count = kept;
    return true;
}

static bool build(Builder *builder, yyjson_val *from, Json *to);

static bool build_items(Builder *builder, yyjson_val *from, Json *items) {
    yyjson_arr_iter rest = yyjson_arr_iter_with(from);
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&rest));)
        if (!build(builder, item, items++)) return false;
    return true;
}

static bool build_members(Builder *builder, yyjson_val *from, Json *items, Json *to) {
    Str *keys = ARENA_NEW(builder->arena, Str, to->count);
    if (!keys) return FAIL_NO_MEMORY(builder->error);
    to->keys = keys;
    yyjson_obj_iter rest = yyjson_obj_iter_with(from);
    for (size_t i = 0; i < to->count; i++) {
        yyjson_val *key = yyjson_obj_iter_next(&rest);
        keys[i] = (Str){yyjson_get_str(key), yyjson_get_len(key)};
        if (memchr(keys[i].data, '\0', keys[i].size)) // because keys are also read as C strings
            return FAIL(builder->error, STATUS_INVALID, "invalid JSON at byte %zu: a key may not hold \\u0000",
                        given_offset(builder->document, keys[i].data));
        if (!build(builder, yyjson_obj_iter_get_val(key), &items[i])) return false;
    }
    return merge_repeated_keys(keys, items, &to->count) || FAIL_NO_MEMORY(builder->error);
}

static bool build_container(Builder *builder, yyjson_val *from, Json *to) {
    bool is_object = yyjson_is_obj(from);
    size_t count = yyjson_get_len(from);
    builder->seen.depth++;
    builder->seen.values += MAX(count, 1);
    builder->seen.objects += is_object;
    if (!is_within_limits(builder->seen, builder->error)) return false;
    Json *items = ARENA_NEW(builder->arena, Json, count);
    if (!items) return FAIL_NO_MEMORY(builder->error);
    *to = (Json){.type = is_object ? JSON_OBJECT : JSON_ARRAY, .count = count, .items = items};
    bool ok = is_object ? build_members(builder, from, items, to) : build_items(builder, from, items);
    builder->seen.depth--;
    return ok;
}

static Str build_string(Builder *builder, yyjson_val *from) {
    const JsonDocument *document = builder->document;
    Str string = {yyjson_get_str(from), yyjson_get_len(from)};
    bool is_lent = builder->lent_done < document->lent_count && document->lent[builder->lent_done].place == string.data;
    return is_lent ? document->lent[builder->lent_done++].string : string;
}

// `to` starts as null.
static bool build(Builder *builder, yyjson_val *from, Json *to) {
    for (yyjson_val *const *skipped = builder->left_out; skipped && *skipped; skipped++)
        if (from == *skipped) return true;
    if (yyjson_is_ctn(from)) return build_container(builder, from, to);
    if (yyjson_is_raw(from)) return build_number(yyjson_get_raw(from), to, builder->error);
    if (yyjson_is_str(from)) *to = (Json){.type = JSON_STRING, .string = build_string(builder, from)};
    if (yyjson_is_bool(from)) *to = (Json){.type = JSON_BOOL, .boolean = yyjson_get_bool(from)};
    return true;
}

const Json *json_document_tree(const JsonDocument *document, yyjson_val *const *left_out, Arena *arena, Error *error) {
    Builder builder = {document, left_out, arena, .error = error};
    Json *root = ARENA_NEW(arena, Json, 1);
    return (root || FAIL_NO_MEMORY(error)) && build(&builder, yyjson_doc_get_root(document->values), root) ? root
                                                                                                           : NULL;
}

// Whether the text starts with \uDXXX, where the first X is among `second_digits`.
static bool is_surrogate(const char *text, const char *second_digits) {
    static const char hex[] = "0123456789abcdefABCDEF";
    return text[0] == '\\' && text[1] == 'u' && (text[2] | 0x20) == 'd' && text[3] && strchr(second_digits, text[3]) &&
           text[4] && strchr(hex, text[4]) && text[5] && strchr(hex, text[5]);
}

// JavaScript clients cut strings in the middle of a surrogate pair and send the half, which yyjson refuses in every
// mode. It becomes U+FFFD, whose escape is as long, so errors still name the right byte.
static void mend_lone_surrogates(char *text) {
    for (char *at = text; (at = strchr(at, '\\')) && at[1]; at += 2) {
        if (!is_surrogate(at, "89abABcdefCDEF")) continue;
        if (is_surrogate(at, "89abAB") && is_surrogate(at + 6, "cdefCDEF"))
            at += 6;
        else
            memcpy(at + 2, (char[]){'f', 'f', 'f', 'd'}, 4);
    }
}

// A lent string's closing quote becomes its NUL, so the copy gets a quote of its own.
static void copy_around(char *copy, Str text, const Str *strings, LentString *lent, size_t count) {
    char *end = copy;
    for (size_t i = 0; i < count; i++) {
        size_t before = (size_t)(strings[i].data - text.data);
        end = (char *)memcpy(end, text.data, before) + before;
        lent[i] = (LentString){end, strings[i]};
        *end++ = '"';
        ((char *)strings[i].data)[strings[i].size] = '\0';
        text = str_slice(text, before + strings[i].size + 1, text.size);
    }
    if (text.size) memcpy(end, text.data, text.size);
}

static const Json *parse(Arena *arena, Str text, const Buffer *lent, yyjson_read_flag flags, Error *error) {
    if (text.size >= GIB) return FAIL_NULL(error, STATUS_TOO_LARGE, "JSON text is larger than 1 GiB");
    size_t count = BUFFER_COUNT(lent, Str), size = text.size;
    for (size_t i = 0; i < count; i++) size -= BUFFER_ITEMS(lent, Str)[i].size;
    char *copy = arena_alloc(arena, size + YYJSON_PADDING_SIZE);
    LentString *places = copy ? ARENA_NEW(arena, LentString, count) : NULL;
    if (!places || lent->failed) return FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
    copy_around(copy, text, BUFFER_ITEMS(lent, Str), places, count);
    mend_lone_surrogates(copy);
    JsonDocument document = {.lent = places, .lent_count = count};
    const Json *root = NULL;
    if (read_values(&document, copy, size, flags, error))
        root = json_document_tree(&document, NULL, arena, error);
    else if (!count)
        is_within_limits(json_census(text), error); // A limit that the text passes is the more useful cause to name.
    json_document_free(&document);
    return root;
}

const Json *json_parse_around(Arena *arena, Str text, const Buffer *lent, Error *error) {
    return parse(arena, text, lent, 0, error);
}

const Json *json_parse(Arena *arena, Str text, Error *error) {
    return json_parse_around(arena, text, &(Buffer){0}, error);
}

static const Json *parse_file(Arena *arena, const char *path, size_t size_limit, yyjson_read_flag flags, Error *error) {
    Buffer text = {0};
    const Json *root = NULL;
    if (file_read_all(path, size_limit, &text, error)) {
        root = parse(arena, buffer_str(&text), &(Buffer){0}, flags, error);
        if (!root) error_prefix(error, "%s", path);
    }
    buffer_free(&text);
    return root;
}

const Json *json_parse_file(Arena *arena, const char *path, size_t size_limit, Error *error) {
    return parse_file(arena, path, size_limit, 0, error);
}

const Json *json_parse_python_file(Arena *arena, const char *path, size_t size_limit, Error *error) {
    return parse_file(arena, path, size_limit, YYJSON_READ_ALLOW_INF_AND_NAN, error);
}
