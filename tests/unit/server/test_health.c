// The states that a real model passes too quickly, or cannot be put in. The linker swaps engine_healthy for this
// file's.
#include "client.h"
#include "server/server.h"

#include <pthread.h>

static _Atomic bool device_is_lost, may_load;

bool fake_engine_healthy(Engine *engine, Error *error) __asm__("__wrap_engine_healthy");

bool fake_engine_healthy(Engine *engine, Error *error) {
    (void)engine;
    return !device_is_lost || FAIL(error, STATUS_DEVICE_LOST, "the card fell out");
}

typedef struct {
    Server *server;
    bool served;
    Error error;
} Serving;

static bool read_rules(void *context, const char *id, Arena *arena, ModelRules *rules, Error *error) {
    (void)context, (void)id, (void)arena, (void)error;
    *rules = (ModelRules){.engine.backend.device = "cpu"};
    return true;
}

static ChatModel *load_model(void *context, const LoadOrder *order, Error *error) {
    (void)context;
    while (!may_load) usleep(1000);
    return chat_model_load(order->path, &(ChatModelOptions){.engine.backend.device = "cpu"}, error);
}

static void *serve(void *context) {
    Serving *serving = context;
    ModelPool *pool = model_pool_create(&(Configuration){.read_rules = read_rules, .load_model = load_model},
                                        &(EngineOptions){.backend.device = "cpu"}, &serving->error);
    serving->served = pool && pool_add(pool, "model", "tests/models/kindling/kindling-Q4_K_M.gguf", &serving->error) &&
                      server_serve(serving->server, pool, &serving->error);
    model_pool_destroy(pool);
    return NULL;
}

static const char *health(const Server *server) {
    static char response[1024];
    int client = client_send(server_port(server), STR("GET /health HTTP/1.0\r\n\r\n"));
    ssize_t size = recv(client, response, sizeof response - 1, MSG_WAITALL);
    response[MAX(size, 0)] = '\0';
    close(client);
    return response;
}

TEST(health_follows_loading_and_a_lost_device_ends_the_server) {
    Serving serving = {0};
    serving.server = server_start(&(ServerOptions){.host = "127.0.0.1", .idle_seconds = 60}, &serving.error);
    assert_ok(serving.server, serving.error);
    assert_contains(health(serving.server), "503 Service Unavailable");
    assert_contains(health(serving.server), "the model is loading");

    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, serve, &serving), 0);
    assert_contains(health(serving.server), "the model is loading");
    may_load = true;
    while (strstr(health(serving.server), "loading")) continue;
    assert_contains(health(serving.server), "{\"status\":\"ok\"}");

    device_is_lost = true;
    assert_contains(health(serving.server), "503 Service Unavailable");
    assert_contains(health(serving.server), "the card fell out");
    pthread_join(thread, NULL);
    assert_false(serving.served);
    assert_int_equal(serving.error.status, STATUS_DEVICE_LOST);
    server_destroy(serving.server);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(health_follows_loading_and_a_lost_device_ends_the_server)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
