#include "cache/digest.h"

#include "base/file.h"
#include "base/parallel.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <xxhash.h>

#define READ_BYTES (256 * KIB)
#define PIECE_BYTES (16 * MIB) // the unit of work; part of the digest's definition
enum { SETTLED_SECONDS = 3 };

typedef struct {
    Buffer pieces; // of TensorExtent
    XXH128_hash_t *hashes;
} Work;

static bool hash_piece(void *context, size_t index, Error *error) {
    const Work *work = context;
    const TensorExtent *piece = &BUFFER_ITEMS(&work->pieces, TensorExtent)[index];
    char *chunk = malloc(READ_BYTES);
    bool ok = chunk || FAIL_NO_MEMORY(error);
    XXH128_hash_t chained[2] = {0};
    for (size_t done = 0; ok && done < piece->size; done += READ_BYTES) {
        size_t size = MIN(READ_BYTES, piece->size - done);
        ok = file_read_at(piece->at.descriptor, piece->at.path, piece->at.offset + done, chunk, size, error);
        if (ok) chained[1] = XXH3_128bits(chunk, size);
        chained[0] = XXH3_128bits(chained, sizeof chained);
    }
    work->hashes[index] = chained[0];
    free(chunk);
    return ok;
}

static bool hash_all(Work *work, Str description, Key *digest, Error *error) {
    size_t count = BUFFER_COUNT(&work->pieces, TensorExtent), size = count * sizeof *work->hashes;
    work->hashes = malloc(size + 1);
    bool ok = work->hashes ? parallel_for(count, hash_piece, work, error) : FAIL_NO_MEMORY(error);
    if (ok) *digest = key_of((Str[]){description, {(const char *)work->hashes, size}}, 2);
    free(work->hashes);
    return ok;
}

// Lists the bytes to hash and where they lie. False if a file changed so lately that it could again, unseen.
static bool add_source(TensorExtent source, Buffer *pieces, Buffer *identity) {
    tensor_extent_cut(source, PIECE_BYTES, pieces);
    struct stat info;
    if (source.size == 0) return true;
    if (fstat(source.at.descriptor, &info) != 0) return false;
    uint64_t facts[] = {
        info.st_dev,     info.st_ino, (uint64_t)info.st_size, (uint64_t)info.st_mtime, (uint64_t)info.st_ctime,
        source.at.offset};
    buffer_append(identity, facts, sizeof facts);
    return time(NULL) - info.st_ctime >= SETTLED_SECONDS;
}

bool weights_digest(const Checkpoint *checkpoint, Store *store, Key *digest, Error *error) {
    Work work = {0};
    Buffer description = {0}, identity = {0}, remembered = {0};
    bool is_settled = true;
    for (size_t i = 0; i < checkpoint_tensor_count(checkpoint); i++) {
        const Tensor *tensor = checkpoint_tensor_at(checkpoint, i);
        WeightLayout layout = tensor->layout;
        buffer_printf(&description, "%s %s %d %d %d %lld %lld\n", tensor->name, weight_type_name(tensor->type),
                      layout.code_bits, layout.group, (int)layout.floats, (long long)tensor->rows,
                      (long long)tensor->columns);
        TensorExtent extents[TENSOR_EXTENTS_MAX];
        int count = tensor_extents(tensor, extents);
        for (int e = 0; e < count; e++) is_settled &= add_source(extents[e], &work.pieces, &identity);
    }
    bool ok = !(work.pieces.failed || description.failed || identity.failed) || FAIL_NO_MEMORY(error);
    Key note = key_of((Str[]){STR("weights digest 1"), buffer_str(&description), buffer_str(&identity)}, 3);
    if (ok && store_get_note(store, note, &remembered) == STORE_OK && remembered.size == sizeof digest->bytes) {
        memcpy(digest->bytes, remembered.data, remembered.size);
    } else if (ok) {
        ok = hash_all(&work, buffer_str(&description), digest, error);
        if (ok && is_settled) store_put_note(store, note, (Str){(const char *)digest->bytes, sizeof digest->bytes});
    }
    buffer_free(&work.pieces);
    buffer_free(&description);
    buffer_free(&identity);
    buffer_free(&remembered);
    return ok;
}
