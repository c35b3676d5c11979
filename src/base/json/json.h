// Immutable JSON values in an arena. Objects keep their key order, and numbers their spelling.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"

enum {
    JSON_DEPTH_MAX = 256,
    JSON_VALUES_MAX = 4000000,
    JSON_OBJECTS_MAX = 400000,
};

typedef enum { JSON_NULL, JSON_BOOL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonType;

typedef struct Json {
    JsonType type;
    bool boolean;
    bool is_integer; // a number spelled without fraction or exponent that fits `integer`
    union {
        Str string; // valid UTF-8, NUL-terminated
        struct {
            double number;
            int64_t integer;
            const char *spelling;
        };
        struct {
            size_t count;
            const struct Json *items; // of an array, or an object's values
            const Str *keys;          // of an object: distinct, NUL-terminated
        };
    };
} Json;

// Accepts RFC 8259 text, after an optional byte-order mark. Of a repeated key, the last value counts. A lone
// surrogate becomes U+FFFD, and a key may not hold a NUL.
const Json *json_parse(Arena *arena, Str text, Error *error);
const Json *json_parse_file(Arena *arena, const char *path, size_t size_limit, Error *error);

// Also takes Infinity and NaN as numbers, since Python writes them so.
const Json *json_parse_python_file(Arena *arena, const char *path, size_t size_limit, Error *error);

typedef struct {
    size_t values, objects, depth, longest_string;
    size_t file_bytes; // of the strings that json_find_files took for files; none of them counts as the longest
    size_t lent_bytes; // of those that need no copy
} JsonCensus;

// Counts the brackets and commas outside strings, without checking the syntax or allocating. It tells what parsing
// would cost to a caller that must set the memory aside first.
JsonCensus json_census(Str text);

// Files in base64 can be most of a text, and hundreds of megabytes. These two read each of their bytes once, and copy
// none. The first takes a census, and appends to `lent` a Str for each long string that `is_file`, judging by its
// start, and that needs no unescaping. The second parses around those: it ends each with a NUL where it lies in the
// text, and so may be repeated with the same `lent`, while the first may not.
JsonCensus json_find_files(Str text, bool (*is_file)(Str start), Buffer *lent);
const Json *json_parse_around(Arena *arena, Str text, const Buffer *lent, Error *error);

// The accessors take NULL, or a value of the wrong type, as absent, so that they chain.
static inline bool json_is(const Json *value, JsonType type) {
    return value && value->type == type;
}

const Json *json_member(const Json *object, Str key);
const Json *json_get(const Json *object, const char *key); // a null member is absent too
const Json *json_at(const Json *array, size_t index);
size_t json_count(const Json *array_or_object);
bool json_is_text(const Json *value, const char *text);
Str json_string_or(const Json *value, Str fallback);
double json_number_or(const Json *value, double fallback);
int64_t json_integer_or(const Json *value, int64_t fallback); // takes 5.0 as 5
bool json_bool_or(const Json *value, bool fallback);

// Equal as values: key order and number spelling do not count.
bool json_equal(const Json *a, const Json *b);

const char *json_type_name(JsonType type); // "a string", "an array", ...
