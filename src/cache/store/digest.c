#include "cache/store/digest.h"

#include "base/os/file.h"
#include "base/os/parallel.h"

#include <stdlib.h>
#include <xxhash.h>

#define READ_BYTES (256 * KIB)
#define PIECE_BYTES (16 * MIB) // the unit of work; part of the digest's definition

typedef struct {
    Buffer description; // of the tensors, as text
    Buffer pieces;      // of TensorExtent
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

static bool hash_all(Work *work, Key *digest, Error *error) {
    size_t count = BUFFER_COUNT(&work->pieces, TensorExtent), size = count * sizeof *work->hashes;
    work->hashes = malloc(size + 1);
    bool ok = work->hashes ? parallel_for(count, hash_piece, work, error) : FAIL_NO_MEMORY(error);
    if (ok) *digest = key_of((Str[]){buffer_str(&work->description), {(const char *)work->hashes, size}}, 2);
    free(work->hashes);
    return ok;
}

static bool list_work(const Checkpoint *checkpoint, Work *work, Error *error) {
    for (size_t i = 0; i < checkpoint_tensor_count(checkpoint); i++) {
        const Tensor *tensor = checkpoint_tensor_at(checkpoint, i);
        WeightLayout layout = tensor->layout;
        buffer_printf(&work->description, "%s %s %d %d %d %lld %lld\n", tensor->name, weight_type_name(tensor->type),
                      layout.code_bits, layout.group, (int)layout.floats, (long long)tensor->rows,
                      (long long)tensor->columns);
        Storage storage = tensor->storage;
        if (storage.kind) // config.json has a say in how the same bytes are read
            buffer_printf(&work->description, "stored as %d %d %lld %lld %d\n", (int)storage.kind, (int)storage.floats,
                          (long long)storage.block_rows, (long long)storage.block_columns, storage.zero_bias);
        TensorExtent extents[TENSOR_EXTENTS_MAX];
        int count = tensor_extents(tensor, extents);
        for (int e = 0; e < count; e++) tensor_extent_cut(extents[e], PIECE_BYTES, &work->pieces);
    }
    return !(work->pieces.failed || work->description.failed) || FAIL_NO_MEMORY(error);
}

static void free_work(Work *work) {
    buffer_free(&work->description);
    buffer_free(&work->pieces);
}

static bool is_settled(const Checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint_file_count(checkpoint); i++)
        if (!file_stamp_is_settled(checkpoint_file_stamp(checkpoint, i))) return false;
    return true;
}

// The files' headers say where the tensors lie, so the stamps cover that too.
static Key note_key(const Checkpoint *checkpoint, const Work *work) {
    Key key = key_of((Str[]){STR("weights digest 2"), buffer_str(&work->description)}, 2);
    for (size_t i = 0; i < checkpoint_file_count(checkpoint); i++)
        key = key_of((Str[]){{(const char *)key.bytes, sizeof key.bytes},
                             {(const char *)checkpoint_file_stamp(checkpoint, i), sizeof(FileStamp)}},
                     2);
    return key;
}

static bool recall(Store *store, Key note, Key *digest) {
    Buffer remembered = {0};
    bool is_known = store_get_note(store, note, &remembered) == STORE_OK && remembered.size == sizeof digest->bytes;
    if (is_known) memcpy(digest->bytes, remembered.data, remembered.size);
    buffer_free(&remembered);
    return is_known;
}

bool weights_digest_begin(const Checkpoint *checkpoint, WeightsDigest *digest, Error *error) {
    *digest = (WeightsDigest){.is_taken = !is_settled(checkpoint)};
    Work work = {0};
    bool ok = !digest->is_taken || (list_work(checkpoint, &work, error) && hash_all(&work, &digest->key, error));
    free_work(&work);
    return ok;
}

bool weights_digest_finish(const Checkpoint *checkpoint, Store *store, WeightsDigest *digest, Error *error) {
    Work work = {0};
    Key key = {0};
    bool ok = list_work(checkpoint, &work, error), may_remember = is_settled(checkpoint);
    Key note = note_key(checkpoint, &work);
    bool is_known = ok && recall(store, note, &key);
    ok = ok && (is_known || hash_all(&work, &key, error)) && checkpoint_check_unchanged(checkpoint, error);
    free_work(&work);
    if (!ok) return false;
    if (digest->is_taken && !key_equal(key, digest->key))
        return FAIL(error, STATUS_IO, "%s has changed since it was opened; load the model again",
                    checkpoint_path(checkpoint));
    if (!is_known && may_remember) store_put_note(store, note, (Str){(const char *)key.bytes, sizeof key.bytes});
    *digest = (WeightsDigest){key, true};
    return true;
}
