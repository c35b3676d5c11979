#include "server/api/common/attachments.h"

#include "base/base64.h"
#include "chat/pictures/document.h"
#include "image/image.h"

#include <strings.h>

#define ONLY_INLINE "Hearth reads only inline data, and never fetches a URL or opens a path"

enum { URL_HEAD_BYTES_MAX = 512, SNIFFED_DIGITS = 32 };

typedef enum { FILE_OTHER, FILE_IMAGE, FILE_PDF } FileKind;

static bool is_data_url(Str text) {
    return text.size >= strlen("data:") && (text.data[0] | 0x20) == 'd' && strncasecmp(text.data, "data:", 5) == 0;
}

// Clients misname files, so only their own first bytes count.
static FileKind kind_of(Str base64) {
    char bytes[SNIFFED_DIGITS];
    Str start = {bytes, 0};
    Error ignored;
    if (!base64_decode(str_slice(base64, 0, MIN(base64.size, SNIFFED_DIGITS)), bytes, &start.size, &ignored))
        return FILE_OTHER;
    return image_media_type(start) ? FILE_IMAGE : pdf_is_one(start) ? FILE_PDF : FILE_OTHER;
}

// Some writers of JSON escape the slashes that a JPEG begins with.
bool attachment_begins(Str start) {
    return is_data_url(start) || kind_of(start) != FILE_OTHER || str_starts_with(start, STR("\\/9j\\/"));
}

// `data` is NULL for a data URL that is not base64.
static Str base64_of(Str text) {
    if (!is_data_url(text)) return text;
    const Str mark = STR(";base64,");
    size_t at = str_find(str_slice(text, 0, MIN(text.size, URL_HEAD_BYTES_MAX)), mark);
    return at == STR_NOT_FOUND ? (Str){0} : str_slice(text, at + mark.size, text.size);
}

static Str keep_result(ApiCall *call, const Json *data, bool ok, Buffer *text, const Error *cause) {
    if (!ok && (cause->status == STATUS_NO_MEMORY || cause->status == STATUS_BUSY))
        api_error_from(&call->error, cause);
    else if (!ok)
        field_fail(&call->fields, data, NULL, "cannot be used: %s", cause->message);
    return api_keep(call, text);
}

// Templates refuse or drop an image there, so no model has learned to read one.
static bool is_out_of_place(ApiCall *call, Role role) {
    if (role == ROLE_USER || role == ROLE_TOOL) return false;
    warnings_add(&call->warnings, "an attachment was left out: only messages of the user and of tools can have one");
    return true;
}

#define OUT_OF_PLACE_NOTE STR("[An attachment was left out here.]")

Str attachment_read_image(ApiCall *call, const Json *data, Str type, Role role) {
    if (!chat_model_sees(call->model)) return api_leave_out_attachment(call, type);
    if (is_out_of_place(call, role)) return OUT_OF_PLACE_NOTE;
    PictureFile file = {base64_of(data->string), data->string, .is_base64 = true};
    if (!file.data.data) field_fail(&call->fields, data, NULL, "is a data URL, but not one of base64");
    if (!is_data_url(data->string) && kind_of(file.data) != FILE_IMAGE)
        field_fail(&call->fields, data, NULL,
                   "is no PNG, JPEG, WebP or GIF image in base64 or in a data URL: " ONLY_INLINE);
    if (!fields_ok(&call->fields)) return STR("");
    Buffer text = {0};
    Error cause;
    bool ok = pictures_add_image(&call->pictures, call->model, call->scope, file, &text, &cause);
    return keep_result(call, data, ok, &text, &cause);
}

static Str read_file(ApiCall *call, const Json *data, Str type, Role role) {
    PictureFile file = {base64_of(data->string), data->string, .is_base64 = true};
    FileKind kind = file.data.data ? kind_of(file.data) : FILE_OTHER;
    if (kind == FILE_IMAGE) return attachment_read_image(call, data, type, role);
    if (kind == FILE_OTHER) return api_leave_out_attachment(call, type);
    if (is_out_of_place(call, role)) return OUT_OF_PLACE_NOTE;
    Buffer text = {0};
    Error cause;
    bool ok = document_append(&call->pictures, call->model, call->scope, file, &call->warnings, &text, &cause);
    return keep_result(call, data, ok, &text, &cause);
}

// Each API nests the data in its own way, and gateways mix them. It is the string at the end of a path of these
// members.
static const Json *find_string(const Json *value, const char *const *keys) {
    for (size_t i = 0; json_is(value, JSON_OBJECT) && keys[i]; i++) {
        const Json *found = find_string(json_get(value, keys[i]), keys);
        if (found) return found;
    }
    return json_is(value, JSON_STRING) ? value : NULL;
}

Str attachment_read_part(ApiCall *call, const Json *part, Str type, Role role) {
    static const char *const places[] = {"image_url", "image", "source",   "file",    "file_data",
                                         "data",      "url",   "file_url", "file_id", NULL};
    static const char *const inline_places[] = {"source", "file", "file_data", "data", NULL};
    bool is_image = str_find(type, STR("image")) != STR_NOT_FOUND;
    if (!is_image && !str_ends_with(type, STR("file")) && !str_is(type, "document"))
        return api_leave_out_attachment(call, type);
    const Json *data = find_string(part, places);
    if (data && is_image) return attachment_read_image(call, data, type, role);
    if (data && (data == find_string(part, inline_places) || is_data_url(data->string)))
        return read_file(call, data, type, role);
    if (!chat_model_sees(call->model)) return api_leave_out_attachment(call, type);
    field_fail(&call->fields, data ? data : part, NULL, "has no data in base64: " ONLY_INLINE);
    return STR("");
}
