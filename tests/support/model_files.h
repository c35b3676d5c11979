// Small GGUF and safetensors files, put together by hand so that tests can get them wrong.
#pragma once

#include "support/temporary.h"

static inline void put_u32(Buffer *file, uint32_t value) {
    buffer_append(file, &value, sizeof value);
}

static inline void put_u64(Buffer *file, uint64_t value) {
    buffer_append(file, &value, sizeof value);
}

static inline void put_zeros(Buffer *file, size_t count) {
    while (count--) buffer_append_char(file, 0);
}

static inline void put_gguf_string(Buffer *file, const char *text) {
    put_u64(file, strlen(text));
    buffer_append_text(file, text);
}

static inline Buffer begin_gguf(uint32_t version, uint64_t tensor_count, uint64_t key_count) {
    Buffer file = {0};
    buffer_append_text(&file, "GGUF");
    put_u32(&file, version);
    put_u64(&file, tensor_count);
    put_u64(&file, key_count);
    return file;
}

static inline void put_gguf_key(Buffer *file, const char *key, uint32_t type) {
    put_gguf_string(file, key);
    put_u32(file, type);
}

static inline void put_gguf_u32(Buffer *file, const char *key, uint32_t value) {
    put_gguf_key(file, key, 4);
    put_u32(file, value);
}

static inline void put_gguf_text(Buffer *file, const char *key, const char *text) {
    put_gguf_key(file, key, 8);
    put_gguf_string(file, text);
}

static inline void put_gguf_array(Buffer *file, const char *key, uint32_t item_type, uint64_t count) {
    put_gguf_key(file, key, 9);
    put_u32(file, item_type);
    put_u64(file, count);
}

static inline void put_gguf_texts(Buffer *file, const char *key, const char *const *texts, size_t count) {
    put_gguf_array(file, key, 8, count);
    for (size_t i = 0; i < count; i++) put_gguf_string(file, texts[i]);
}

// Writes and frees `file`.
static inline void write_model_file(const Temporary *folder, const char *name, Buffer *file) {
    temporary_write(folder, name, buffer_str(file));
    buffer_free(file);
}

// JSON with ' for ", which is easier to read in C.
static inline void put_json(Buffer *file, const char *text) {
    for (; *text; text++) buffer_append_char(file, *text == '\'' ? '"' : *text);
}

static inline void write_json(const Temporary *folder, const char *name, const char *text) {
    Buffer file = {0};
    put_json(&file, text);
    write_model_file(folder, name, &file);
}

static inline void write_safetensors(const Temporary *folder, const char *name, const char *header, size_t data_bytes) {
    Buffer file = {0};
    put_u64(&file, strlen(header));
    put_json(&file, header);
    put_zeros(&file, data_bytes);
    write_model_file(folder, name, &file);
}

// Valid until the next call.
static inline const char *path_in(const Temporary *folder, const char *name) {
    static char path[512];
    snprintf(path, sizeof path, "%s/%s", folder->path, name);
    return path;
}
