#pragma once

#include "support/testing.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

// Connects to the test's own server, sends the request and returns the socket.
static inline int client_send(int port, Str request) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int client = socket(AF_INET, SOCK_STREAM, 0);
    assert_ok(client >= 0, (Error){.message = "no socket"});
    assert_int_equal(connect(client, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(write(client, request.data, request.size), request.size);
    return client;
}
