#include "engine/load/hot_experts.h"

#include "base/log.h"

HotExperts hot_experts_recall(Backend *backend, Store *store, const char *model_name) {
    if (!store || !model_name || !backend->table->hot_experts_load) return (HotExperts){0};
    HotExperts hot = {store, key_of((Str[]){STR("hot experts 1"), str_from(model_name)}, 2)};
    Buffer note = {0};
    Error error;
    if (store_get_note(store, hot.key, &note) == STORE_OK &&
        !backend->table->hot_experts_load(backend, buffer_str(&note), &error))
        log_warning("cannot bring back the hot experts: %s", error.message);
    buffer_free(&note);
    return hot;
}

void hot_experts_remember(const HotExperts *hot, Backend *backend) {
    Buffer note = {0};
    Error ignored;
    if (hot->store && backend->table->hot_experts_save(backend, &note, &ignored) && note.size &&
        store_remove(hot->store, &hot->key, 1, &ignored))
        store_put_note(hot->store, hot->key, buffer_str(&note));
    buffer_free(&note);
}
