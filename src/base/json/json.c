#include "base/json/json.h"

#include "base/os/parallel.h"

#include <math.h>

const Json *json_member(const Json *object, Str key) {
    if (!json_is(object, JSON_OBJECT)) return NULL;
    for (size_t i = 0; i < object->count; i++)
        if (str_equal(object->keys[i], key)) return &object->items[i];
    return NULL;
}

const Json *json_get(const Json *object, const char *key) {
    const Json *value = json_member(object, str_from(key));
    return json_is(value, JSON_NULL) ? NULL : value;
}

const Json *json_at(const Json *array, size_t index) {
    return json_is(array, JSON_ARRAY) && index < array->count ? &array->items[index] : NULL;
}

size_t json_count(const Json *array_or_object) {
    return json_is(array_or_object, JSON_ARRAY) || json_is(array_or_object, JSON_OBJECT) ? array_or_object->count : 0;
}

bool json_is_text(const Json *value, const char *text) {
    return json_is(value, JSON_STRING) && str_is(value->string, text);
}

Str json_string_or(const Json *value, Str fallback) {
    return json_is(value, JSON_STRING) ? value->string : fallback;
}

double json_number_or(const Json *value, double fallback) {
    return json_is(value, JSON_NUMBER) ? value->number : fallback;
}

int64_t json_integer_or(const Json *value, int64_t fallback) {
    if (!json_is(value, JSON_NUMBER)) return fallback;
    if (value->is_integer) return value->integer;
    return fabs(value->number) < 0x1p63 && value->number == floor(value->number) ? (int64_t)value->number : fallback;
}

bool json_bool_or(const Json *value, bool fallback) {
    return json_is(value, JSON_BOOL) ? value->boolean : fallback;
}

static bool members_equal(const Json *a, const Json *b) {
    for (size_t i = 0; i < a->count; i++) {
        bool in_place = a->type == JSON_ARRAY || str_equal(a->keys[i], b->keys[i]);
        if (!json_equal(&a->items[i], in_place ? &b->items[i] : json_member(b, a->keys[i]))) return false;
    }
    return true;
}

bool json_equal(const Json *a, const Json *b) {
    if (!a || !b) return a == b;
    if (a->type != b->type) return false;
    switch (a->type) {
    case JSON_NULL: return true;
    case JSON_BOOL: return a->boolean == b->boolean;
    case JSON_NUMBER: return a->is_integer && b->is_integer ? a->integer == b->integer : a->number == b->number;
    case JSON_STRING: return str_equal(a->string, b->string);
    default: return a->count == b->count && members_equal(a, b);
    }
}

const char *json_type_name(JsonType type) {
    static const char *const names[] = {"null", "a boolean", "a number", "a string", "an array", "an object"};
    return names[type];
}

// The offset of the quote that ends the string whose text begins at `begin`, or the size. None lies before `from`.
static size_t string_end(Str text, size_t begin, size_t from) {
    for (size_t at = from; at < text.size; at++) {
        const char *quote = memchr(text.data + at, '"', text.size - at);
        if (!quote) break;
        at = (size_t)(quote - text.data);
        size_t backslashes = 0;
        while (at - backslashes > begin && text.data[at - backslashes - 1] == '\\') backslashes++;
        if (backslashes % 2 == 0) return at;
    }
    return text.size;
}

static inline bool is_special(signed char byte) {
    return (byte < ' ') | (byte == '"') | (byte == '\\');
}

// The end of the run of ASCII that stands for itself in a string. The loop over a block has no branch, and vectorizes.
static size_t plain_end(Str text, size_t at) {
    enum { BLOCK = 256 };
    for (; text.size - at >= BLOCK; at += BLOCK) {
        uint8_t found = 0;
        for (size_t i = 0; i < BLOCK; i++) found |= is_special((signed char)text.data[at + i]);
        if (found) break;
    }
    while (at < text.size && !is_special((signed char)text.data[at])) at++;
    return at;
}

// One core reads memory too slowly for a text of many files. So several first find the plain run that each of its parts
// begins with, which for most parts is all of it.
enum { PART_BYTES = 128 << 10, PARTS_MAX = 4096, SHARED_PARTS_MIN = 64, SHARES = 8 };

typedef struct {
    Str text;
    bool (*is_file)(Str start);
    Buffer *lent;
    JsonCensus census;
    size_t part_count;
    uint32_t plain_bytes[PARTS_MAX]; // of each part
} FileFinder;

static bool survey_share(void *context, size_t share, Error *error) {
    (void)error;
    FileFinder *self = context;
    for (size_t i = self->part_count * share / SHARES; i < self->part_count * (share + 1) / SHARES; i++)
        self->plain_bytes[i] = (uint32_t)plain_end(str_slice(self->text, i * PART_BYTES, (i + 1) * PART_BYTES), 0);
    return true;
}

static size_t surveyed_plain_end(const FileFinder *self, size_t at) {
    size_t part = CEIL_DIV(at, PART_BYTES);
    if (part >= self->part_count) return plain_end(self->text, at);
    at = plain_end(str_slice(self->text, 0, part * PART_BYTES), at);
    for (; at == part * PART_BYTES && part < self->part_count; part++) at += self->plain_bytes[part];
    return plain_end(self->text, at);
}

static bool is_key(Str text, size_t end) {
    while (++end < text.size && text.data[end] && strchr(" \t\r\n", text.data[end])) continue;
    return end < text.size && text.data[end] == ':';
}

// Counts the string whose text begins at `begin`, and returns its end.
static size_t count_string(FileFinder *self, size_t begin) {
    enum { FILE_BYTES_MIN = 1024 };
    Str text = self->text;
    JsonCensus *census = &self->census;
    bool may_be_file = self->is_file && text.size - begin > FILE_BYTES_MIN &&
                       self->is_file(str_slice(text, begin, begin + FILE_BYTES_MIN));
    size_t plain = may_be_file ? surveyed_plain_end(self, begin) : begin, end = string_end(text, begin, plain);
    Str string = str_slice(text, begin, end);
    if (!may_be_file || string.size < FILE_BYTES_MIN || end == text.size || is_key(text, end)) {
        census->longest_string = MAX(census->longest_string, string.size + 1);
        return end;
    }
    census->file_bytes += string.size;
    if (plain < end) return end;
    census->lent_bytes += string.size;
    buffer_append(self->lent, &string, sizeof string);
    return end;
}

JsonCensus json_census(Str text) {
    return json_find_files(text, NULL, NULL);
}

JsonCensus json_find_files(Str text, bool (*is_file)(Str start), Buffer *lent) {
    FileFinder finder = {text, is_file, .lent = lent};
    if (is_file && text.size / PART_BYTES >= SHARED_PARTS_MIN) {
        finder.part_count = MIN(text.size / PART_BYTES, PARTS_MAX);
        parallel_for(SHARES, survey_share, &finder, &(Error){0});
    }
    JsonCensus *census = &finder.census;
    for (size_t at = 0, depth = 0; at < text.size; at++) {
        char c = text.data[at];
        if ((c >= '0' && c <= '9') || c == ' ') continue;
        if (c == '"') at = count_string(&finder, at + 1);
        census->values += c == ',' || c == '{' || c == '[';
        census->objects += c == '{';
        depth += c == '{' || c == '[';
        depth -= depth && (c == '}' || c == ']');
        census->depth = MAX(census->depth, depth);
    }
    return *census;
}
