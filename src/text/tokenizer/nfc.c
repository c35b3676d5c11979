// Normalization never reaches across a cluster: one character and the marks that follow it. utf8proc's own routine is
// not used whole, because it copies all the text and sorts a run of marks in quadratic time.
#include "text/tokenizer/nfc.h"

#include "base/utf8.h"

#include <stdlib.h>
#include <utf8proc.h>

enum {
    FIRST_MARK = 0x300, // alone, no earlier character changes
    DECOMPOSITION_MAX = 8,
    CODE_POINT_BITS = 21,
};

static bool joins_previous(int32_t c) {
    if (c < FIRST_MARK) return false;
    if ((c >= 0x1161 && c <= 0x1175) || (c >= 0x11a8 && c <= 0x11c2)) return true; // Hangul vowels and finals
    utf8proc_category_t category = utf8proc_category(c);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC || category == UTF8PROC_CATEGORY_ME;
}

static bool may_change_alone(int32_t c) {
    return c >= FIRST_MARK && utf8proc_get_property(c)->decomp_seqindex != UINT16_MAX;
}

static int combining_class(int32_t c) {
    return utf8proc_get_property(c)->combining_class;
}

static int compare_keys(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

// Sorts by combining class, and keeps the order within one.
static void sort_marks(int32_t *marks, size_t count, Buffer *order) {
    if (count < 2 || !buffer_reserve(order, count * sizeof(uint64_t))) return;
    uint64_t *keys = BUFFER_ITEMS(order, uint64_t);
    for (size_t i = 0; i < count; i++)
        keys[i] = (uint64_t)combining_class(marks[i]) << 56 | (uint64_t)i << CODE_POINT_BITS | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) marks[i] = (int32_t)(keys[i] & ((1U << CODE_POINT_BITS) - 1));
}

static Str normalize_cluster(Nfc *nfc, Str cluster) {
    buffer_truncate(&nfc->points, 0);
    buffer_truncate(&nfc->cluster, 0);
    for (size_t offset = 0; offset < cluster.size;) {
        int32_t parts[DECOMPOSITION_MAX];
        int32_t c = utf8_next(cluster, &offset);
        utf8proc_ssize_t count = utf8proc_decompose_char(c, parts, DECOMPOSITION_MAX, UTF8PROC_DECOMPOSE, NULL);
        buffer_append(&nfc->points, parts, (size_t)MIN(MAX(count, 0), DECOMPOSITION_MAX) * sizeof *parts);
    }
    int32_t *points = BUFFER_ITEMS(&nfc->points, int32_t);
    size_t count = BUFFER_COUNT(&nfc->points, int32_t);
    for (size_t begin = 0, end = 0; begin < count; begin = ++end) {
        while (end < count && combining_class(points[end])) end++;
        sort_marks(points + begin, end - begin, &nfc->order);
    }
    utf8proc_ssize_t composed =
        utf8proc_normalize_utf32(points, (utf8proc_ssize_t)count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < composed; i++) utf8_append(&nfc->cluster, points[i]);
    return buffer_str(&nfc->cluster);
}

// Finds the first cluster from `*end` on that normalization might change.
static bool next_suspect(Str text, size_t *begin, size_t *end) {
    size_t base = *end, offset = *end;
    bool suspect = false;
    while (offset < text.size) {
        if (!suspect && (uint8_t)text.data[offset] < 0x80)
            offset = skip_ascii(text, offset) - 1; // the last may be a base
        size_t start = offset;
        int32_t c = utf8_next(text, &offset);
        if (joins_previous(c)) {
            suspect = true;
        } else if (suspect) {
            offset = start;
            break;
        } else {
            base = c < 0 ? offset : start;
            suspect = may_change_alone(c);
        }
    }
    *begin = base;
    *end = offset;
    return suspect;
}

static void append_unchanged(Nfc *nfc, Piece piece) {
    buffer_append_str(&nfc->text, piece.text);
    if (piece.literal) buffer_append(&nfc->literal, piece.literal, piece.text.size);
}

// A changed cluster is literal if any part of it was.
static void append_changed(Nfc *nfc, Piece source, Str normal) {
    buffer_append_str(&nfc->text, normal);
    char *literal = source.literal ? buffer_extend(&nfc->literal, normal.size) : NULL;
    if (literal) memset(literal, memchr(source.literal, 1, source.text.size) != NULL, normal.size);
}

bool nfc_normalize(Nfc *nfc, Piece *piece) {
    size_t copied = 0;
    buffer_truncate(&nfc->text, 0);
    buffer_truncate(&nfc->literal, 0);
    for (size_t begin, end = 0; next_suspect(piece->text, &begin, &end);) {
        Piece cluster = piece_slice(*piece, begin, end);
        Str normal = normalize_cluster(nfc, cluster.text);
        if (str_equal(normal, cluster.text)) continue;
        append_unchanged(nfc, piece_slice(*piece, copied, begin));
        append_changed(nfc, cluster, normal);
        copied = end;
    }
    if (copied) {
        append_unchanged(nfc, piece_slice(*piece, copied, piece->text.size));
        *piece = (Piece){buffer_str(&nfc->text), nfc->literal.size ? nfc->literal.data : NULL};
    }
    return !(nfc->text.failed || nfc->literal.failed || nfc->points.failed || nfc->order.failed || nfc->cluster.failed);
}

void nfc_free(Nfc *nfc) {
    Buffer *buffers[] = {&nfc->text, &nfc->literal, &nfc->points, &nfc->order, &nfc->cluster};
    for (size_t i = 0; i < COUNT_OF(buffers); i++) buffer_free(buffers[i]);
}
