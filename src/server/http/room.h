// Connections and the bytes of requests are both limited. When either runs out, whoever is only sitting on them gives
// way, so that no client can keep another out by doing nothing. This module chooses who that is, and changes nothing.
#pragma once

#include "server/http/state.h"

bool room_is_slow(const HttpConnection *connection, double now);

bool room_has_place(const HttpListener *listener); // for one more connection
// The connection to close for a new one. NULL if all are being answered, or if one is closing already.
HttpConnection *room_least_active(const HttpListener *listener);

size_t room_for_requests(const HttpListener *listener);            // in bytes, for all heads and bodies together
size_t room_for_body(const HttpListener *listener);                // the largest that fits when it is alone
size_t room_for_size(const HttpExchange *exchange, uint64_t size); // how far a request of this size may fill that

// The request to refuse so that `needy`, of `size` bytes, can go on; NULL if there is none. The largest unfinished head
// goes first. A body goes only for a request whose head was accepted, and only if it is slow or far larger.
HttpConnection *room_find_hoarder(const HttpExchange *needy, uint64_t size);
