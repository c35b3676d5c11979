#include "server/http/connection.h"

#include "base/os/clock.h"
#include "base/os/pages.h"
#include "server/http/exchange.h"
#include "server/http/room.h"

#include <assert.h>
#include <stdlib.h>
#include <strings.h>

#define EARLY_INPUT_BYTES_MAX (256 * KIB)
#define LARGE_BODY_BYTES (8 * MIB)
enum { LINGER_SECONDS = 5, UNREAD_SECONDS = 2, PEER_PROBE_SECONDS = 60, EARLY_INPUT_SHARE = 2 };
enum { GO_ON = 0, HALT = -1 }; // what llhttp's callbacks return

typedef struct {
    uv_write_t request;
    size_t size; // with these members and `last`
    Buffer last; // sent after `data`
    char data[];
} Write;

static uv_stream_t *stream_of(HttpConnection *connection) {
    return (uv_stream_t *)&connection->socket;
}

static void enter(HttpConnection *connection, ConnectionState state, double seconds) {
    connection->state = state;
    connection->active_at = clock_seconds();
    connection->deadline = connection->active_at + seconds;
}

static void on_closed(uv_handle_t *socket) {
    HttpConnection *connection = socket->data;
    *(connection->previous ? &connection->previous->next : &connection->listener->connections) = connection->next;
    if (connection->next) connection->next->previous = connection->previous;
    HttpListener *listener = connection->listener;
    listener->connection_count--;
    listener->held_bytes -= connection->early_input.size;
    if (connection->exchange) exchange_free(connection->exchange);
    buffer_free(&connection->early_input);
    free(connection);
    connection_accept_waiting(listener);
}

void connection_close(HttpConnection *connection) {
    if (connection->state == CONNECTION_CLOSED) return;
    HttpExchange *unanswered = connection->state == CONNECTION_ANSWERING ? connection->exchange : NULL;
    connection->state = CONNECTION_CLOSED;
    uv_close((uv_handle_t *)&connection->socket, on_closed);
    if (!unanswered) return;
    connection->exchange = NULL;
    unanswered->connection = NULL;
    if (unanswered->on_hang_up) unanswered->on_hang_up(unanswered->context);
}

// Gives the exchange, whole or refused, to the handler.
static void dispatch(HttpConnection *connection) {
    assert(connection->state == CONNECTION_READING);
    if (connection->exchange->refusal_status) connection->keeps_alive = false;
    connection->state = CONNECTION_ANSWERING;
    connection->listener->on_request(connection->listener->context, connection->exchange);
}

static void refuse_for_room(HttpExchange *exchange) {
    exchange_refuse(exchange, 429, "unanswered requests already hold %zu KiB of the %zu KiB that they may",
                    exchange->listener->held_bytes / KIB, room_for_requests(exchange->listener) / KIB);
}

// Makes room for more bytes of a request by refusing others. If none must give way, it refuses this one.
static bool make_room(HttpExchange *exchange, uint64_t more) {
    uint64_t size = MAX(exchange->held_bytes + more, exchange->announced_bytes);
    size_t room = room_for_size(exchange, size);
    while (more && exchange->listener->held_bytes + more > room) {
        HttpConnection *hoarder = room_find_hoarder(exchange, size);
        refuse_for_room(hoarder ? hoarder->exchange : exchange);
        if (!hoarder) return false;
        dispatch(hoarder);
    }
    return true;
}

static HttpExchange *exchange_of(const llhttp_t *parser) {
    return ((HttpConnection *)parser->data)->exchange;
}

static int append(HttpExchange *exchange, Buffer *buffer, const char *data, size_t size) {
    if (!make_room(exchange, size)) return HALT;
    if (buffer->data && data == buffer->data + buffer->size) // it was read into place
        buffer_extend(buffer, size);
    else
        buffer_append(buffer, data, size);
    exchange->held_bytes += size;
    exchange->listener->held_bytes += size;
    if (buffer->failed) exchange_refuse(exchange, 503, "out of memory");
    return buffer->failed ? HALT : GO_ON;
}

static int append_to_head(HttpExchange *exchange, Buffer *buffer, const char *data, size_t size) {
    if (exchange->target.size + exchange->headers.size + size <= HTTP_HEAD_BYTES_MAX)
        return append(exchange, buffer, data, size);
    exchange_refuse(exchange, 431, "the request's headers are over %zu KiB", HTTP_HEAD_BYTES_MAX / KIB);
    return HALT;
}

static int on_target(llhttp_t *parser, const char *data, size_t size) {
    return append_to_head(exchange_of(parser), &exchange_of(parser)->target, data, size);
}

static int on_target_end(llhttp_t *parser) {
    HttpExchange *exchange = exchange_of(parser);
    exchange_split_target(exchange);
    exchange->method = llhttp_method_name(parser->method);
    return GO_ON;
}

static int on_header_text(llhttp_t *parser, const char *data, size_t size) {
    return append_to_head(exchange_of(parser), &exchange_of(parser)->headers, data, size);
}

static int on_header_text_end(llhttp_t *parser) {
    return on_header_text(parser, "", 1);
}

static bool body_fits(HttpExchange *exchange, uint64_t more) {
    size_t limit = room_for_body(exchange->listener);
    if (more > HTTP_BODY_BYTES_MAX - exchange->body.size)
        exchange_refuse(exchange, 413, "the request's body is over %zu MiB", HTTP_BODY_BYTES_MAX / MIB);
    else if (exchange->body.size + more > limit)
        exchange_refuse(exchange, 413, "the request's body has at least %zu KiB, but --memory leaves room for %zu KiB",
                        (size_t)CEIL_DIV(exchange->body.size + more, KIB), limit / KIB);
    return exchange->refusal_status == 0 && make_room(exchange, more);
}

static bool declines_body(const llhttp_t *parser) {
    const HttpListener *listener = exchange_of(parser)->listener;
    bool has_body = (parser->flags & F_CHUNKED) || parser->content_length > 0;
    return has_body && listener->takes_body && !listener->takes_body(listener->context, exchange_of(parser));
}

static int on_headers_end(llhttp_t *parser) {
    HttpExchange *exchange = exchange_of(parser);
    parser->upgrade = 0; // an offer to change protocols may be ignored
    exchange->takes_chunks = parser->http_major == 1 && parser->http_minor >= 1;
    exchange->connection->keeps_alive = exchange->takes_chunks && llhttp_should_keep_alive(parser);
    if (declines_body(parser)) {
        exchange->connection->keeps_alive = false;
        return HPE_PAUSED;
    }
    uint64_t body_size = parser->flags & F_CONTENT_LENGTH ? parser->content_length : 0;
    exchange->has_head = true;
    if (!body_fits(exchange, body_size)) return HALT;
    exchange->announced_bytes = exchange->held_bytes + body_size;
    const char *expectation = http_header(exchange, "Expect");
    if (exchange->takes_chunks && expectation && strcasecmp(expectation, "100-continue") == 0)
        connection_write(exchange->connection, &STR("HTTP/1.1 100 Continue\r\n\r\n"), 1);
    return GO_ON;
}

// Faults on small pages would take longer than all else that is done to a body of screenshots. A huge page is taken
// whole, so a body gets them only once it has really begun to arrive.
static void expect_large_body(HttpExchange *exchange) {
    size_t rest = exchange->announced_bytes - MIN(exchange->announced_bytes, exchange->held_bytes);
    if (buffer_reserve(&exchange->body, rest)) pages_prefer_huge(exchange->body.data + exchange->body.size, rest);
}

static int on_body(llhttp_t *parser, const char *data, size_t size) {
    HttpExchange *exchange = exchange_of(parser);
    if (exchange->body.size < LARGE_BODY_BYTES && exchange->body.size + size >= LARGE_BODY_BYTES)
        expect_large_body(exchange);
    return body_fits(exchange, size) ? append(exchange, &exchange->body, data, size) : HALT;
}

static int on_chunk_head(llhttp_t *parser) {
    return body_fits(exchange_of(parser), parser->content_length) ? GO_ON : HALT;
}

static int on_message_end(llhttp_t *parser) {
    (void)parser;
    return HPE_PAUSED;
}

// Returns false without memory.
static bool begin_exchange(HttpConnection *connection) {
    static const llhttp_settings_t settings = {.on_url = on_target,
                                               .on_url_complete = on_target_end,
                                               .on_header_field = on_header_text,
                                               .on_header_field_complete = on_header_text_end,
                                               .on_header_value = on_header_text,
                                               .on_header_value_complete = on_header_text_end,
                                               .on_headers_complete = on_headers_end,
                                               .on_chunk_header = on_chunk_head,
                                               .on_body = on_body,
                                               .on_message_complete = on_message_end};
    connection->exchange = malloc(sizeof *connection->exchange);
    if (!connection->exchange) return false;
    *connection->exchange = (HttpExchange){
        .method = "", .path = "", .peer = connection->peer, .listener = connection->listener, .connection = connection};
    llhttp_init(&connection->parser, HTTP_REQUEST, &settings);
    connection->parser.data = connection;
    return true;
}

// Reads until the request is whole or refused, and says whether it is. Moves `input` past what it used.
static bool parse_request(HttpConnection *connection, Str *input) {
    llhttp_t *parser = &connection->parser;
    llhttp_errno_t status = llhttp_execute(parser, input->data, input->size);
    size_t used = status == HPE_PAUSED ? (size_t)(llhttp_get_error_pos(parser) - input->data) : input->size;
    *input = str_slice(*input, used, input->size);
    if (status != HPE_OK && status != HPE_PAUSED && !connection->exchange->refusal_status)
        exchange_refuse(connection->exchange, 400, "the request is not valid HTTP: %s",
                        llhttp_get_error_reason(parser));
    return status != HPE_OK || connection->exchange->refusal_status;
}

static void keep_for_later(HttpConnection *connection, Str input) {
    if (!connection->keeps_alive || input.size == 0) return;
    // Without room, the connection ends with this response, after which HTTP has the client send the rest again.
    HttpListener *listener = connection->listener;
    bool has_room = listener->held_bytes + input.size <= room_for_requests(listener) / EARLY_INPUT_SHARE;
    if (has_room) buffer_append_str(&connection->early_input, input);
    connection->keeps_alive = has_room && !connection->early_input.failed;
    if (connection->keeps_alive) listener->held_bytes += input.size;
    if (connection->early_input.size > EARLY_INPUT_BYTES_MAX) uv_read_stop(stream_of(connection));
}

static void take_input(HttpConnection *connection, Str input) {
    if (connection->state == CONNECTION_READING && input.size) {
        if (!connection->exchange) enter(connection, CONNECTION_READING, connection->listener->idle_seconds);
        if (!connection->exchange && !begin_exchange(connection)) {
            connection_close(connection);
            return;
        }
        if (!parse_request(connection, &input) || connection->state == CONNECTION_CLOSED) return;
        dispatch(connection);
    }
    if (connection->state != CONNECTION_CLOSED) keep_for_later(connection, input);
}

// The middle of a large body is read straight into its place. Its end is not, since another request may follow that.
static void on_allocate(uv_handle_t *socket, size_t suggested_size, uv_buf_t *buffer) {
    (void)suggested_size;
    HttpConnection *connection = socket->data;
    *buffer = uv_buf_init(connection->listener->read_buffer, sizeof connection->listener->read_buffer);
    const HttpExchange *exchange = connection->state == CONNECTION_READING ? connection->exchange : NULL;
    if (exchange && exchange->body.size >= LARGE_BODY_BYTES && exchange->announced_bytes > exchange->held_bytes + MIB &&
        exchange->body.capacity > exchange->body.size + MIB)
        *buffer = uv_buf_init(exchange->body.data + exchange->body.size, MIB);
}

static void on_read(uv_stream_t *socket, ssize_t size, const uv_buf_t *buffer) {
    if (size < 0)
        connection_close(socket->data);
    else
        take_input(socket->data, (Str){buffer->base, (size_t)size});
}

static void await_request(HttpConnection *connection) {
    enter(connection, CONNECTION_READING, connection->listener->idle_seconds);
    uv_read_start(stream_of(connection), on_allocate, on_read);
    Buffer input = connection->early_input;
    connection->early_input = (Buffer){0};
    connection->listener->held_bytes -= input.size;
    take_input(connection, buffer_str(&input));
    buffer_free(&input);
}

static void linger(HttpConnection *connection) {
    uv_os_fd_t descriptor;
    if (connection->listener->is_closing || uv_fileno((uv_handle_t *)&connection->socket, &descriptor) != 0) {
        connection_close(connection);
        return;
    }
    shutdown(descriptor, SHUT_WR);
    enter(connection, CONNECTION_LINGERING, LINGER_SECONDS);
    uv_read_start(stream_of(connection), on_allocate, on_read);
}

static void move_on_if_flushed(HttpConnection *connection) {
    if (connection->state != CONNECTION_FLUSHING || connection->writes_in_flight) return;
    if (connection->keeps_alive)
        await_request(connection);
    else
        linger(connection);
}

static void on_written(uv_write_t *request, int status) {
    HttpConnection *connection = request->data;
    HttpListener *listener = connection->listener;
    Write *write = (Write *)request;
    if (listener->on_relief && listener->unsent_bytes > listener->unsent_bytes_max) uv_async_send(listener->on_relief);
    listener->unsent_bytes -= write->size;
    buffer_free(&write->last);
    free(write);
    connection->writes_in_flight--;
    if (status < 0)
        connection_close(connection);
    else
        move_on_if_flushed(connection);
}

void connection_write_with(HttpConnection *connection, const Str *parts, size_t count, Buffer *last) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++) size += parts[i].size;
    Write *write = malloc(sizeof *write + size);
    if (write) {
        char *end = write->data;
        for (size_t i = 0; i < count; end += parts[i++].size)
            if (parts[i].size) memcpy(end, parts[i].data, parts[i].size);
        write->request.data = connection;
        const uv_buf_t buffers[] = {{.base = write->data, .len = size}, {.base = last->data, .len = last->size}};
        if (uv_write(&write->request, stream_of(connection), buffers, last->size ? 2 : 1, on_written) == 0) {
            connection->writes_in_flight++;
            write->size = sizeof *write + size + last->capacity;
            write->last = *last;
            *last = (Buffer){0};
            connection->listener->unsent_bytes += write->size;
            return;
        }
    }
    free(write);
    buffer_free(last);
    connection_close(connection);
}

void connection_write(HttpConnection *connection, const Str *parts, size_t count) {
    connection_write_with(connection, parts, count, &(Buffer){0});
}

void connection_end_response(HttpConnection *connection) {
    assert(connection->state == CONNECTION_ANSWERING);
    connection->exchange = NULL;
    enter(connection, CONNECTION_FLUSHING, connection->listener->idle_seconds);
    connection->unsent_then = uv_stream_get_write_queue_size(stream_of(connection));
    move_on_if_flushed(connection);
}

// Reading stops when too much has been pipelined, but a hang-up shows only on a socket that is being read. So if the
// answer is slow, the pipelined input is dropped and reading goes on; the client will send it again.
void connection_watch(HttpConnection *connection, double now) {
    size_t unsent = uv_stream_get_write_queue_size(stream_of(connection));
    if (connection->state == CONNECTION_FLUSHING && unsent != connection->unsent_then) connection->active_at = now;
    connection->unsent_then = unsent;
    if (connection->state != CONNECTION_ANSWERING || connection->early_input.size <= EARLY_INPUT_BYTES_MAX ||
        now - connection->active_at < UNREAD_SECONDS)
        return;
    connection->keeps_alive = false;
    connection->listener->held_bytes -= connection->early_input.size;
    buffer_free(&connection->early_input);
    uv_read_start(stream_of(connection), on_allocate, on_read);
}

void connection_expire(HttpConnection *connection) {
    if (connection->state != CONNECTION_READING || !connection->exchange) {
        connection_close(connection);
        return;
    }
    exchange_refuse(connection->exchange, 408, "the request did not arrive within %g seconds",
                    connection->listener->idle_seconds);
    dispatch(connection);
}

// Returns false without memory.
static bool accept_caller(HttpListener *listener) {
    HttpConnection *connection = calloc(1, sizeof *connection);
    if (!connection) return false;
    connection->listener = listener;
    connection->next = listener->connections;
    if (connection->next) connection->next->previous = connection;
    listener->connections = connection;
    listener->connection_count++;

    uv_tcp_init(listener->socket.loop, &connection->socket);
    connection->socket.data = connection;
    if (uv_accept((uv_stream_t *)&listener->socket, stream_of(connection)) != 0) {
        connection_close(connection);
        return true;
    }
    uv_os_fd_t descriptor = -1;
    uv_fileno((uv_handle_t *)&connection->socket, &descriptor);
    if (listener->name_peer) connection->peer = listener->name_peer(listener->context, descriptor);
    uv_tcp_nodelay(&connection->socket, true);
    uv_tcp_keepalive(&connection->socket, true, PEER_PROBE_SECONDS);
    await_request(connection);
    return true;
}

// A full server accepts one connection in each iteration of the loop, so it reads the others in between.
void connection_accept_waiting(HttpListener *listener) {
    if (!listener->has_caller || listener->is_closing) return;
    if (room_has_place(listener)) {
        listener->has_caller = !accept_caller(listener);
        return;
    }
    HttpConnection *idlest = room_least_active(listener);
    if (idlest) connection_close(idlest);
}
