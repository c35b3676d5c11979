// A model, and its memory, in JSON.
#pragma once

#include "pool/pool.h"

static inline void put_size(JsonWriter *json, const char *key, uint64_t bytes) {
    json_put_integer(json, key, (int64_t)bytes);
}

const char *purpose_name(ModelPurpose purpose);
void put_plan(JsonWriter *json, const MemoryPlan *plan); // as the member "plan"
void put_model_memory(JsonWriter *json, const ModelPool *pool, const PoolModel *model);
void put_aliases(JsonWriter *json, const PoolModel *model);
// What any caller may know of a model. The whole status also tells of other callers' activity, and of files.
void put_model_identity(JsonWriter *json, ModelPool *pool, const PoolModel *model);
void put_model_status(JsonWriter *json, ModelPool *pool, const PoolModel *model); // the members of its object

int model_context(const ModelPool *pool, const PoolModel *model); // an estimate, unless it is loaded
bool model_sees(const PoolModel *model);                          // likewise
