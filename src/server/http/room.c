#include "server/http/room.h"

#include "base/os/clock.h"

#include <sys/resource.h>

#define SLOW_BYTES_A_SECOND (256.0 * KIB)
#define PROBE_BYTES_MAX KIB
enum {
    PATIENCE_SECONDS = 2,
    SPARE_CONNECTIONS_SHARE = 16,
    // Of the room for heads and bodies:
    SMALL_REQUEST_SHARE = 64, // the most that a small request takes
    KEPT_FOR_SMALL_SHARE = 8,
    KEPT_FOR_PROBES_SHARE = 32,
    LARGER_FACTOR = 4,
};

// The other half of the descriptors, less the spare connections, is for the cache and the models.
int http_requests_max(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return HTTP_REQUESTS_MAX;
    return (int)MIN(files.rlim_cur / 2, HTTP_REQUESTS_MAX);
}

bool room_is_slow(const HttpConnection *connection, double now) {
    size_t received = connection->exchange ? connection->exchange->held_bytes : 0;
    return now - connection->active_at > PATIENCE_SECONDS + (double)received / SLOW_BYTES_A_SECOND;
}

static bool is_transferring(const HttpConnection *connection, double now) {
    bool has_work =
        connection->state == CONNECTION_FLUSHING || (connection->exchange && connection->exchange->has_head);
    return has_work && !room_is_slow(connection, now);
}

HttpConnection *room_least_active(const HttpListener *listener) {
    double now = clock_seconds();
    HttpConnection *oldest[2] = {0}; // of those that do nothing, and of those that are transferring
    for (HttpConnection *connection = listener->connections; connection; connection = connection->next) {
        if (connection->state == CONNECTION_CLOSED) return NULL; // its place is about to be free
        if (connection->state == CONNECTION_ANSWERING) continue;
        HttpConnection **place = &oldest[is_transferring(connection, now)];
        if (!*place || connection->active_at <= (*place)->active_at) *place = connection;
    }
    return oldest[0] ? oldest[0] : oldest[1];
}

size_t room_for_requests(const HttpListener *listener) {
    return listener->held_bytes_max ? MIN(listener->held_bytes_max, HTTP_HELD_BYTES_MAX) : HTTP_HELD_BYTES_MAX;
}

size_t room_for_body(const HttpListener *listener) {
    size_t room = room_for_requests(listener);
    room -= room / KEPT_FOR_SMALL_SHARE;
    return room - MIN(room / 2, HTTP_HEAD_BYTES_MAX);
}

HttpConnection *room_find_hoarder(const HttpExchange *needy, uint64_t size) {
    double now = clock_seconds();
    HttpConnection *largest[2] = {0}; // of heads, and of bodies
    for (HttpConnection *connection = needy->listener->connections; connection; connection = connection->next) {
        const HttpExchange *other = connection->exchange;
        if (connection->state != CONNECTION_READING || !other || other == needy) continue;
        if (other->has_head &&
            !(needy->has_head && (room_is_slow(connection, now) || other->held_bytes / LARGER_FACTOR > size)))
            continue;
        HttpConnection **place = &largest[other->has_head];
        if (!*place || other->held_bytes > (*place)->exchange->held_bytes) *place = connection;
    }
    return largest[0] ? largest[0] : largest[1];
}

bool room_has_place(const HttpListener *listener) {
    int requests = http_requests_max();
    return listener->connection_count < requests + CEIL_DIV(requests, SPARE_CONNECTIONS_SHARE);
}

// Large requests must leave a part of the room to small ones, and small ones a part to bare heads, so that /health is
// answered even when the server is full.
size_t room_for_size(const HttpExchange *exchange, uint64_t size) {
    size_t room = room_for_requests(exchange->listener);
    if (size > room / SMALL_REQUEST_SHARE) return room - room / KEPT_FOR_SMALL_SHARE;
    return exchange->has_head || size > PROBE_BYTES_MAX ? room - room / KEPT_FOR_PROBES_SHARE : room;
}
