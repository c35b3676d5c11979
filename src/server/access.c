#include "server/access.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

typedef struct {
    char name[256]; // without an IPv6 address's brackets; empty if malformed
    long port;
} Authority;

static Authority parse_authority(const char *text) {
    Authority authority = {.port = 80};
    bool bracketed = text[0] == '[';
    size_t size = strcspn(text + bracketed, bracketed ? "]" : ":");
    const char *rest = text + bracketed + size;
    if (bracketed && *rest++ != ']') return authority;
    if (*rest == ':') {
        char *end;
        authority.port = strtol(rest + 1, &end, 10);
        rest = end;
    }
    if (*rest == '\0' && size < sizeof authority.name) memcpy(authority.name, text + bracketed, size);
    return authority;
}

static bool parse_address(const char *name, struct sockaddr_storage *address) {
    return uv_ip4_addr(name, 0, (struct sockaddr_in *)address) == 0 ||
           uv_ip6_addr(name, 0, (struct sockaddr_in6 *)address) == 0;
}

static bool is_loopback_address(const struct sockaddr_storage *address) {
    if (address->ss_family == AF_INET6) return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == 127;
}

static bool is_loopback_name(const char *name) {
    struct sockaddr_storage address;
    return strcasecmp(name, "localhost") == 0 || (parse_address(name, &address) && is_loopback_address(&address));
}

static bool is_listed(const char *const *list, size_t count, const char *text) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(list[i], "*") == 0 || strcasecmp(list[i], text) == 0) return true;
    return false;
}

static bool host_is_allowed(const AccessRules *rules, const HttpListener *listener, const char *host) {
    Authority authority = parse_authority(host);
    if (is_loopback_name(authority.name) || is_listed(rules->hosts, rules->host_count, authority.name)) return true;
    if (is_loopback_address(&listener->address)) return false;
    // A server that was opened to the network is reached by an address, which cannot be rebound, or by its own name.
    struct sockaddr_storage address;
    char own_name[256] = "";
    return parse_address(authority.name, &address) ||
           (gethostname(own_name, sizeof own_name - 1) == 0 && strcasecmp(own_name, authority.name) == 0);
}

static bool is_own_origin(const HttpListener *listener, const char *origin, const char *host) {
    const char *separator = strstr(origin, "://");
    if (!separator) return false;
    if (host && strcasecmp(separator + 3, host) == 0) return true;
    Authority authority = parse_authority(separator + 3);
    return is_loopback_name(authority.name) && authority.port == http_port(listener);
}

static bool check_site(const AccessRules *rules, const HttpExchange *exchange, ApiError *error) {
    const char *host = http_header(exchange, "Host"), *origin = http_header(exchange, "Origin");
    if (host && !host_is_allowed(rules, exchange->listener, host))
        return API_FAIL(error, 403, "the Host '%.100s' is not this server's; --allow-host allows it", host);
    return !origin || is_listed(rules->origins, rules->origin_count, origin) ||
           is_own_origin(exchange->listener, origin, host) ||
           API_FAIL(error, 403, "the Origin '%.100s' is another site's; --allow-origin allows it", origin);
}

bool access_check(const AccessRules *rules, HttpExchange *exchange, ApiError *error) {
    if (!check_site(rules, exchange, error)) return false;
    const char *origin = http_header(exchange, "Origin");
    if (!origin) return true;
    // The parser lets no line break into a header's value, so one may be echoed.
    buffer_printf(&exchange->response_headers,
                  "Access-Control-Allow-Origin: %s\r\nAccess-Control-Expose-Headers: Retry-After\r\nVary: Origin\r\n",
                  origin);
    return true;
}

bool access_is_loopback(const HttpListener *listener) {
    return is_loopback_address(&listener->address);
}

// Digests are compared, so that the time taken tells nothing of the key's length or letters.
static bool is_key(const char *key, const char *offered) {
    if (!offered) return false;
    Str text = str_trim(str_from(offered));
    uint8_t digests[2][crypto_hash_sha256_BYTES];
    crypto_hash_sha256(digests[0], (const uint8_t *)key, strlen(key));
    crypto_hash_sha256(digests[1], (const uint8_t *)text.data, text.size);
    return sodium_memcmp(digests[0], digests[1], sizeof digests[0]) == 0;
}

static bool check_key(const AccessRules *rules, const HttpExchange *exchange, ApiError *error) {
    if (!rules->api_key) return true;
    const char *authorization = http_header(exchange, "Authorization"), *plain = http_header(exchange, "x-api-key");
    size_t scheme = strlen("Bearer ");
    const char *bearer =
        authorization && strncasecmp(authorization, "Bearer ", scheme) == 0 ? authorization + scheme : NULL;
    if (is_key(rules->api_key, bearer) || is_key(rules->api_key, plain)) return true;
    error->code = "invalid_api_key";
    if (bearer || plain) return API_FAIL(error, 401, "the API key is wrong");
    return API_FAIL(error, 401, "this server needs its API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'");
}

bool access_check_key(const AccessRules *rules, HttpExchange *exchange, ApiError *error) {
    if (check_key(rules, exchange, error)) return true;
    buffer_append_text(&exchange->response_headers, "WWW-Authenticate: Bearer\r\n");
    return false;
}

bool access_admits(const AccessRules *rules, const HttpExchange *exchange) {
    ApiError error = {0};
    return check_site(rules, exchange, &error) && check_key(rules, exchange, &error);
}

void access_answer_preflight(HttpExchange *exchange) {
    const char *wanted = http_header(exchange, "Access-Control-Request-Headers");
    if (wanted) buffer_printf(&exchange->response_headers, "Access-Control-Allow-Headers: %s\r\n", wanted);
    buffer_append_text(&exchange->response_headers,
                       "Access-Control-Allow-Methods: GET, POST, DELETE\r\nAccess-Control-Max-Age: 600\r\n");
    http_respond(exchange, 204, NULL, STR(""));
}
