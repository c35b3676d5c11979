// HTTP/1.1 on a libuv loop. Everything here runs on the loop's thread, and nothing blocks.
#pragma once

#include "base/buffer.h"
#include "cache/tree/key.h"

#include <uv.h>

#define HTTP_HEAD_BYTES_MAX (64 * KIB)
#define HTTP_BODY_BYTES_MAX (384 * MIB)
#define HTTP_HELD_BYTES_MAX (512 * MIB)  // the heads and bodies of all unanswered requests
#define HTTP_UNSENT_BYTES_MAX (16 * MIB) // of a stream; a client that falls further behind is dropped
enum { HTTP_REQUESTS_MAX = 512 };

// A request and its response. From `on_request` until http_respond or http_end_stream it is the handler's, even if the
// client has hung up, and meanwhile any thread may read the request.
typedef struct HttpExchange {
    const char *method;
    const char *path;  // without the query; empty if the request broke before it
    const char *query; // after the '?'; NULL if there is none
    Buffer body;       // the handler may take it
    Key peer;          // what `name_peer` gave for its connection
    // Not 0 if the request is broken or past a limit: the handler must answer with this status and message.
    int refusal_status;
    char refusal[160];

    Buffer response_headers; // lines that end in CRLF, added by the handler
    void (*on_hang_up)(void *context);
    void *context;

    // The rest belongs to the HTTP layer.
    struct HttpListener *listener;
    struct HttpConnection *connection; // NULL once the client is gone
    Buffer target;
    Buffer headers;                     // names and values alternate, each followed by a NUL
    size_t held_bytes, announced_bytes; // what it holds now, and will hold if the head gives a length
    bool has_head, takes_chunks;
} HttpExchange;

typedef struct HttpListener {
    // Set before http_listen.
    void (*on_request)(void *context, HttpExchange *exchange);
    // Judges the head of a request that has a body; NULL takes all. If it declines, `on_request` gets the head alone,
    // and the connection ends with the response.
    bool (*takes_body)(void *context, const HttpExchange *exchange);
    Key (*name_peer)(void *context, int socket); // called as a connection is accepted; may be NULL
    void *context;
    double idle_seconds; // for a request to begin, for it to arrive whole, and for a finished response to be read

    // These lower the HTTP_ limits when memory is short; 0 for none. While the unsent bytes of all connections together
    // are past `unsent_bytes_max`, every stream whose client is behind is dropped.
    size_t held_bytes_max, unsent_bytes_max;
    uv_async_t *on_relief; // sent when output leaves while there is more than that; may be NULL

    struct sockaddr_storage address; // as bound
    uv_tcp_t socket;
    struct HttpConnection *connections;
    int connection_count;
    size_t held_bytes, unsent_bytes;
    bool has_caller; // a connection waits to be accepted; libuv reports no other until it is
    bool is_closing;
    char read_buffer[64 * KIB];
} HttpListener;

// Port 0 picks a free one. After a failure too, the socket is a handle that the loop must close.
bool http_listen(HttpListener *listener, uv_loop_t *loop, const char *host, int port, Error *error);
int http_port(const HttpListener *listener);
void http_expire(HttpListener *listener); // ends what has been idle too long; call it now and then
void http_close(HttpListener *listener);  // connections close as their responses end

void http_drop_stalled(HttpListener *listener); // closes those that have stopped reading a finished response

// How many requests the handler should keep unanswered. There are a few more connections, for the sake of the others,
// and together they leave descriptors to the rest of the process.
int http_requests_max(void);

const char *http_header(const HttpExchange *exchange, const char *name); // NULL if absent
bool http_prefix_path(HttpExchange *exchange, const char *prefix);       // false without memory

void http_respond(HttpExchange *exchange, int status, const char *content_type, Str body);
void http_hand_over(HttpExchange *exchange, const char *content_type,
                    Buffer *body); // a 200, with no copy; empties `body`

void http_begin_stream(HttpExchange *exchange, const char *content_type);
void http_send(HttpExchange *exchange, Str data); // may call on_hang_up
void http_end_stream(HttpExchange *exchange);
