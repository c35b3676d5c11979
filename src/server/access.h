// Checks the API key, and keeps web pages away from a local server. A page on another site gives itself away by its
// Origin, and one whose name has been pointed at this machine (DNS rebinding) by its Host.
#pragma once

#include "server/api_error.h"
#include "server/http.h"

typedef struct {
    const char *const *hosts; // names without a port, or "*"
    size_t host_count;
    const char *const *origins; // such as "https://example.com", or "*"
    size_t origin_count;
    const char *api_key; // NULL for none
} AccessRules;

// Adds the CORS headers for an origin that is allowed.
bool access_check(const AccessRules *rules, HttpExchange *exchange, ApiError *error);

bool access_check_key(const AccessRules *rules, HttpExchange *exchange, ApiError *error);

// Whether both checks would pass. It adds nothing to the response.
bool access_admits(const AccessRules *rules, const HttpExchange *exchange);

bool access_is_loopback(const HttpListener *listener);

void access_answer_preflight(HttpExchange *exchange);
