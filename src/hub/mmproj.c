#include "hub/mmproj.h"

#include "base/os/folder.h"
#include "formats/model_folder.h"

#include <ctype.h>
#include <strings.h>

enum { STEM_BYTES = 256 };

// What a file's name says of its model: in lower case, and without separators, "mmproj" and all from the quant on.
typedef struct {
    char text[STEM_BYTES];
} Stem;

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool is_quant(const char *word) {
    static const char *const kinds[] = {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strncasecmp(word, kinds[i], strlen(kinds[i])) == 0 && isdigit((uint8_t)word[strlen(kinds[i])])) return true;
    return false;
}

static bool is_filler(Str word) {
    static const char *const fillers[] = {"mmproj", "model", "ud", "i1", "gguf"};
    for (size_t i = 0; i < COUNT_OF(fillers); i++)
        if (word.size == strlen(fillers[i]) && strncasecmp(word.data, fillers[i], word.size) == 0) return true;
    return false;
}

static Stem stem_of(const char *path) {
    Stem stem = {0};
    size_t size = 0;
    for (const char *word = file_name(path); *word && !is_quant(word); word += strspn(word, "-_.")) {
        Str whole = {word, strcspn(word, "-_.")};
        for (size_t i = 0; !is_filler(whole) && i < whole.size && size + 1 < STEM_BYTES; i++)
            stem.text[size++] = (char)tolower((uint8_t)word[i]);
        word += whole.size;
    }
    return stem;
}

static bool is_mmproj(const char *path) {
    const char *name = file_name(path);
    return name[0] != '.' && strcasestr(name, "mmproj") && str_ends_with(str_from(name), STR(".gguf"));
}

// Higher is better, and 0 will not do. A tower of 16 bits is as good as one of 32, and costs little beside its model.
static int merit(const char *path, const char *model_path, bool is_models_own_place) {
    static const char *const precisions[] = {"f16", "q8_0", "f32"};
    bool names_model = strcmp(stem_of(path).text, stem_of(model_path).text) == 0;
    if (!is_mmproj(path) || !(names_model || is_models_own_place)) return 0;
    int count = (int)COUNT_OF(precisions), rank = 0;
    while (rank < count && !strcasestr(file_name(path), precisions[rank])) rank++;
    return (names_model ? count + 1 : 0) + count + 1 - rank;
}

static Str folder_of(const char *path) {
    return (Str){path, (size_t)(file_name(path) - path)};
}

typedef struct {
    const char *path;
    int merit;
} Best;

// Of equals the first by name is kept, so that the hub's list and the disk's give the same one.
static void offer(Best *best, const char *path, int its_merit) {
    if (its_merit > best->merit || (its_merit && its_merit == best->merit && strcmp(path, best->path) < 0))
        *best = (Best){path, its_merit};
}

const HubFile *mmproj_choose(const HubListing *listing, const char *model_path) {
    Best best = {0};
    for (size_t i = 0; i < BUFFER_COUNT(&listing->files, HubFile); i++) {
        const char *path = BUFFER_ITEMS(&listing->files, HubFile)[i].path;
        if (!folder_of(path).size || str_equal(folder_of(path), folder_of(model_path)))
            offer(&best, path, merit(path, model_path, true));
    }
    return best.path ? hub_listing_find(listing, best.path) : NULL;
}

// `folder` is empty, or ends with a slash. It is the model's own if all the models in it are quants of that one.
static void offer_folder(Best *best, Arena *arena, Str folder, const char *model_path, bool is_repository) {
    const char *place = arena_printf(arena, "%.*s.", STR_ARGS(folder));
    Buffer names = {0};
    Error unreadable; // then it has none
    if (place) folder_list(arena, place, &names, &unreadable);
    const char **items = BUFFER_ITEMS(&names, const char *);
    bool is_own = true;
    for (size_t i = 0; !is_repository && i < BUFFER_COUNT(&names, const char *); i++)
        if (str_ends_with(str_from(items[i]), STR(".gguf")) && gguf_role(items[i]) == GGUF_ROLE_MODEL)
            is_own &= strcmp(stem_of(items[i]).text, stem_of(model_path).text) == 0;
    for (size_t i = 0; i < BUFFER_COUNT(&names, const char *); i++) {
        int its_merit = merit(items[i], model_path, is_own);
        const char *path = its_merit ? arena_printf(arena, "%.*s%s", STR_ARGS(folder), items[i]) : NULL;
        if (path) offer(best, path, its_merit);
    }
    buffer_free(&names);
}

const char *mmproj_find(Arena *arena, const char *model_path) {
    const char *snapshots = strstr(model_path, "/snapshots/");
    const char *top_end =
        snapshots && strstr(model_path, "models--") ? strchr(snapshots + strlen("/snapshots/"), '/') : NULL;
    Best best = {0};
    offer_folder(&best, arena, folder_of(model_path), model_path, top_end != NULL);
    if (top_end) offer_folder(&best, arena, (Str){model_path, (size_t)(top_end + 1 - model_path)}, model_path, true);
    return best.path;
}
