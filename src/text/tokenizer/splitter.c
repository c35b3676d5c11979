#include "text/tokenizer/splitter.h"

#include "base/utf8.h"
#include "text/tokenizer/piece.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

// Unicode's White_Space. PCRE2's own \s also takes U+180E.
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

// A search may backtrack this much. The published patterns need a few steps a byte; a runaway one ends in an error.
enum { STEPS_A_SEARCH = 100000, STEPS_A_BYTE = 16 };

static bool fail_with_code(Error *error, const char *what, int code) {
    PCRE2_UCHAR cause[128] = "";
    pcre2_get_error_message(code, cause, sizeof cause);
    return FAIL(error, STATUS_UNSUPPORTED, "the pre-tokenizer's pattern %s: %s", what, (const char *)cause);
}

// False for nested or intersected classes, which PCRE2 would take for plain characters.
static bool translate(Str pattern, Buffer *out) {
    bool in_class = false;
    for (size_t i = 0; i < pattern.size; i++) {
        Str item = str_slice(pattern, i, MIN(i + 2, pattern.size));
        if (in_class && (item.data[0] == '[' || str_is(item, "&&"))) return false;
        if (item.data[0] != '\\') item.size = 1;
        i += item.size - 1;
        in_class = str_is(item, "[") || (in_class && !str_is(item, "]"));
        if (str_is(item, "\\s")) item = in_class ? STR(WHITE_SPACE) : STR("[" WHITE_SPACE "]");
        if (str_is(item, "\\S") && !in_class) item = STR("[^" WHITE_SPACE "]");
        buffer_append_str(out, item);
    }
    return true;
}

static bool add_stage(Splitter *splitter, Str pattern, unsigned flags, Error *error) {
    if (splitter->stage_count == SPLIT_STAGES_MAX)
        return FAIL(error, STATUS_TOO_LARGE, "the pre-tokenizer has more than %d steps", SPLIT_STAGES_MAX);
    uint32_t options = flags & SPLIT_LITERAL ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    int cause;
    PCRE2_SIZE where;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern.data, pattern.size, options | PCRE2_UTF, &cause, &where, NULL);
    if (!code) return fail_with_code(error, "cannot be compiled", cause);
    int stage = splitter->stage_count++;
    size_t jit_size = 0;
    if (pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0) pcre2_pattern_info(code, PCRE2_INFO_JITSIZE, &jit_size);
    splitter->stages[stage].code = code;
    splitter->stages[stage].has_jit = jit_size > 0;
    splitter->stages[stage].matches_only = flags & SPLIT_MATCHES_ONLY;
    return true;
}

bool splitter_add(Splitter *splitter, Str pattern, unsigned flags, Error *error) {
    if (flags & SPLIT_LITERAL) return add_stage(splitter, pattern, flags, error);
    Buffer translated = {0};
    bool ok = (translate(pattern, &translated) ||
               FAIL(error, STATUS_UNSUPPORTED, "the pre-tokenizer's pattern has a nested character class")) &&
              (!translated.failed || FAIL_NO_MEMORY(error)) &&
              add_stage(splitter, buffer_str(&translated), flags, error);
    buffer_free(&translated);
    return ok;
}

typedef struct {
    const Splitter *splitter;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    const PCRE2_SIZE *found; // the last match's bounds
    WordSink *sink;
    void *context;
    Error *error;
} Run;

static int search(const Run *run, int stage, Str text, size_t from) {
    const pcre2_code *code = run->splitter->stages[stage].code;
    if (run->splitter->stages[stage].has_jit)
        return pcre2_jit_match(code, (PCRE2_SPTR)text.data, text.size, from, 0, run->match, run->limits);
    return pcre2_match(code, (PCRE2_SPTR)text.data, text.size, from, PCRE2_NO_UTF_CHECK, run->match, run->limits);
}

static bool cut(const Run *run, int stage, Str text);

static inline bool pass_on(const Run *run, int stage, Str piece) {
    if (piece.size == 0) return true;
    if (stage < run->splitter->stage_count) return cut(run, stage, piece);
    run->sink(run->context, piece);
    return true;
}

static bool cut(const Run *run, int stage, Str text) {
    bool keeps_gaps = !run->splitter->stages[stage].matches_only;
    size_t done = 0;
    for (size_t from = 0; from < text.size;) {
        int result = search(run, stage, text, from);
        if (result == PCRE2_ERROR_NOMATCH) break;
        if (result < 0) return fail_with_code(run->error, "failed", result);
        size_t begin = MAX(run->found[0], from), end = MAX(run->found[1], begin);
        if (keeps_gaps && !pass_on(run, stage + 1, str_slice(text, done, begin))) return false;
        if (!pass_on(run, stage + 1, str_slice(text, begin, end))) return false;
        from = done = end;
        if (begin == end && from < text.size) utf8_next(text, &from);
    }
    return !keeps_gaps || pass_on(run, stage + 1, str_slice(text, done, text.size));
}

static bool cut_valid_runs(const Run *run, Str text) {
    size_t done = 0;
    for (size_t offset = skip_ascii(text, 0); offset < text.size; offset = skip_ascii(text, offset)) {
        size_t start = offset;
        if (utf8_next(text, &offset) >= 0) continue;
        if (!pass_on(run, 0, str_slice(text, done, start))) return false;
        run->sink(run->context, str_slice(text, start, offset));
        done = offset;
    }
    return pass_on(run, 0, str_slice(text, done, text.size));
}

bool splitter_run(const Splitter *splitter, Str text, WordSink *sink, void *context, Error *error) {
    Run run = {splitter, pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL), NULL, sink, context,
               error};
    bool ok = (run.match && run.limits) || FAIL_NO_MEMORY(error);
    if (ok) {
        run.found = pcre2_get_ovector_pointer(run.match);
        pcre2_set_match_limit(run.limits, (uint32_t)MIN(STEPS_A_SEARCH + STEPS_A_BYTE * text.size, UINT32_MAX));
        ok = cut_valid_runs(&run, text);
    }
    pcre2_match_data_free(run.match);
    pcre2_match_context_free(run.limits);
    return ok;
}

void splitter_free(Splitter *splitter) {
    for (int i = 0; i < splitter->stage_count; i++) pcre2_code_free(splitter->stages[i].code);
}
