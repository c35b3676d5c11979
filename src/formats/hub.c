#include "formats/hub.h"

#include "base/file.h"

const char *hub_resolve(Arena *arena, const char *model, const HubOptions *options, Error *error) {
    (void)options;
    if (!file_exists(model)) return FAIL_NULL(error, STATUS_NOT_FOUND, "%s: no such file or folder", model);
    const char *path = arena_str(arena, str_from(model)).data;
    return path ? path : FAIL_NULL(error, STATUS_NO_MEMORY, "out of memory");
}
