// The Jinja of chat templates, as transformers sets it up. A compiled template is immutable, and safe to render from
// several threads.
#pragma once

#include "base/json.h"
#include "text/marked_text.h"

typedef struct JinjaTemplate JinjaTemplate;

typedef struct {
    const char *name;
    const Json *value;
    bool trusted; // its strings count as the template's own text, as bos_token must
} JinjaVariable;

// Errors name the line.
JinjaTemplate *jinja_compile(Str source, Error *error);
void jinja_destroy(JinjaTemplate *compiled);

// Appends to `out`, marking as literal every byte that derives from a variable that is not trusted.
// The template's own raise_exception() fails with STATUS_INVALID and its message.
bool jinja_render(const JinjaTemplate *compiled, const JinjaVariable *variables, size_t variable_count, MarkedText *out,
                  Error *error);
