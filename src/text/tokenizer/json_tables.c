#include "text/tokenizer/json_tables.h"

#include "base/utf8.h"

typedef struct {
    Str text;
    size_t offset;
} Cursor;

// The next character that is not white space, or NUL at the end.
static char peek(Cursor *cursor) {
    for (; cursor->offset < cursor->text.size; cursor->offset++) {
        char c = cursor->text.data[cursor->offset];
        if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
    }
    return '\0';
}

static bool take(Cursor *cursor, char expected) {
    if (peek(cursor) != expected) return false;
    cursor->offset++;
    return true;
}

// `*raw` is what stands between the quotes.
static bool take_raw_string(Cursor *cursor, Str *raw) {
    if (!take(cursor, '"')) return false;
    for (size_t end = cursor->offset; end < cursor->text.size; end += 1 + (cursor->text.data[end] == '\\')) {
        if (cursor->text.data[end] != '"') continue;
        *raw = str_slice(cursor->text, cursor->offset, end);
        cursor->offset = end + 1;
        return true;
    }
    return false;
}

// Stops at the comma or bracket after one value, which it does not check. Counts the commas directly inside it.
static bool skip_value(Cursor *cursor, size_t *commas) {
    Str raw;
    *commas = 0;
    for (size_t depth = 0;;) {
        char c = peek(cursor);
        if (c == '\0' || (c == '"' && !take_raw_string(cursor, &raw))) return false;
        if (c == '"') continue;
        bool closes = c == '}' || c == ']';
        if (depth == 0 && (closes || c == ',')) return true;
        *commas += depth == 1 && c == ',';
        depth = depth + (c == '{' || c == '[') - closes;
        cursor->offset++;
    }
}

static bool cut_model(Cursor *cursor, JsonTables *tables, Buffer *rest, size_t *copied) {
    do {
        Str key;
        size_t commas;
        if (!take_raw_string(cursor, &key) || !take(cursor, ':')) return false;
        size_t begin = cursor->offset;
        if (!skip_value(cursor, &commas)) return false;
        Str value = str_slice(cursor->text, begin, cursor->offset);
        if (str_is(key, "vocab")) {
            tables->vocabulary = value;
        } else if (str_is(key, "merges")) {
            tables->merges = value;
            tables->merge_count = commas + 1;
        } else {
            continue;
        }
        buffer_append_str(rest, str_slice(cursor->text, *copied, begin));
        buffer_append_text(rest, "null");
        *copied = cursor->offset;
    } while (take(cursor, ','));
    return take(cursor, '}');
}

static bool cut_root(Cursor *cursor, JsonTables *tables, Buffer *rest, size_t *copied) {
    if (!take(cursor, '{')) return false;
    do {
        Str key;
        size_t commas;
        if (!take_raw_string(cursor, &key) || !take(cursor, ':')) return false;
        bool is_model = str_is(key, "model") && take(cursor, '{');
        if (!(is_model ? cut_model(cursor, tables, rest, copied) : skip_value(cursor, &commas))) return false;
    } while (take(cursor, ','));
    return take(cursor, '}');
}

bool json_tables_cut(Str text, JsonTables *tables, Buffer *rest, Error *error) {
    Cursor cursor = {text, str_starts_with(text, STR("\xef\xbb\xbf")) ? 3 : 0};
    size_t copied = 0;
    *tables = (JsonTables){STR(""), STR(""), 0};
    if (!cut_root(&cursor, tables, rest, &copied))
        return FAIL(error, STATUS_INVALID, "invalid JSON at byte %zu: the file is cut short or not a tokenizer",
                    cursor.offset);
    buffer_append_str(rest, str_slice(text, copied, text.size));
    return !rest->failed || FAIL_NO_MEMORY(error);
}

// The value of \uXXXX at `*offset`, which it passes; -1 if that is not there.
static int32_t take_code_unit(Str raw, size_t *offset) {
    if (raw.size - *offset < 6 || raw.data[*offset] != '\\' || raw.data[*offset + 1] != 'u') return -1;
    int32_t unit = 0;
    for (size_t i = 2; i < 6; i++) {
        char c = raw.data[*offset + i], lower = (char)(c | 0x20);
        if ((c < '0' || c > '9') && (lower < 'a' || lower > 'f')) return -1;
        unit = unit * 16 + (c <= '9' ? c - '0' : lower - 'a' + 10);
    }
    *offset += 6;
    return unit;
}

static int32_t take_escape(Str raw, size_t *offset) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, raw.data[*offset + 1], sizeof letters - 1);
    if (letter) {
        *offset += 2;
        return meanings[letter - letters];
    }
    int32_t high = take_code_unit(raw, offset);
    if (high < 0xd800 || high > 0xdfff) return high;
    int32_t low = take_code_unit(raw, offset);
    return high < 0xdc00 && low >= 0xdc00 && low <= 0xdfff ? 0x10000 + ((high - 0xd800) << 10) + low - 0xdc00 : -1;
}

// `*value` lies in the text, or in `storage` if the string has escapes.
static bool take_string(Cursor *cursor, Buffer *storage, Str *value) {
    Str raw;
    if (!take_raw_string(cursor, &raw)) return false;
    *value = raw;
    if (!memchr(raw.data, '\\', raw.size)) return true;
    buffer_truncate(storage, 0);
    for (size_t offset = 0; offset < raw.size;) {
        if (raw.data[offset] != '\\') {
            buffer_append_char(storage, raw.data[offset++]);
            continue;
        }
        int32_t c = take_escape(raw, &offset);
        if (c < 0) return false;
        utf8_append(storage, c);
    }
    *value = buffer_str(storage);
    return !storage->failed;
}

static bool take_id(Cursor *cursor, int64_t *id) {
    if (peek(cursor) < '0' || peek(cursor) > '9') return false;
    for (*id = 0; cursor->offset < cursor->text.size; cursor->offset++) {
        char c = cursor->text.data[cursor->offset];
        if (c < '0' || c > '9') break;
        *id = MIN(*id * 10 + (c - '0'), INT32_MAX);
    }
    return true;
}

typedef struct {
    const char *name;
    Cursor cursor;
    Buffer strings[2];
    Error *error;
} Table;

static bool malformed(const Table *table) {
    return FAIL(table->error, STATUS_INVALID, "model.%s is missing, or malformed %zu bytes in", table->name,
                table->cursor.offset);
}

static bool read_token(Table *table, void *vocabulary) {
    Str spelling;
    int64_t id;
    Cursor *cursor = &table->cursor;
    if (!take_string(cursor, &table->strings[0], &spelling) || !take(cursor, ':') || !take_id(cursor, &id))
        return malformed(table);
    return vocabulary_set_spelled(vocabulary, id, spelling, table->error);
}

// A merge is "LEFT RIGHT", or in newer files ["LEFT", "RIGHT"].
static bool read_merge(Table *table, void *bpe) {
    Str left, right;
    Cursor *cursor = &table->cursor;
    bool is_pair = take(cursor, '[');
    if (!take_string(cursor, &table->strings[0], &left)) return malformed(table);
    if (!is_pair) return str_starts_with(left, STR("#version")) || bpe_add_joined_merge(bpe, left, table->error);
    if (!take(cursor, ',') || !take_string(cursor, &table->strings[1], &right) || !take(cursor, ']'))
        return malformed(table);
    return bpe_add_merge(bpe, left, right, table->error);
}

static bool read_table(Table table, const char brackets[2], bool (*read_item)(Table *, void *), void *target) {
    bool ok = take(&table.cursor, brackets[0]) || malformed(&table);
    if (ok && peek(&table.cursor) != brackets[1]) {
        do ok = read_item(&table, target);
        while (ok && take(&table.cursor, ','));
    }
    ok = ok && ((take(&table.cursor, brackets[1]) && peek(&table.cursor) == '\0') || malformed(&table));
    buffer_free(&table.strings[0]);
    buffer_free(&table.strings[1]);
    return ok;
}

bool json_tables_read_vocabulary(const JsonTables *tables, Vocabulary *vocabulary, Error *error) {
    return read_table((Table){"vocab", {tables->vocabulary, 0}, .error = error}, "{}", read_token, vocabulary);
}

bool json_tables_read_merges(const JsonTables *tables, Bpe *bpe, Error *error) {
    return read_table((Table){"merges", {tables->merges, 0}, .error = error}, "[]", read_merge, bpe);
}
