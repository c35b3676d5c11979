#include "server/dispatch/ledger.h"

#include "server/http/http.h"

// What a budget has past the first of these goes to the bodies, up to the second. Then one of 100 screenshots of 2 MiB
// fits, which as base64 is 267 MiB.
#define BUDGET_BEFORE_IMAGES (320 * MIB)
#define IMAGES_BYTES (256 * MIB)

enum {
    BYTES_PER_REQUEST = 64 << 10,
    BYTES_PER_BYTE = 16,      // the parser's copies, the template's, the prompt and its tokens
    BYTES_PER_WORD_BYTE = 20, // the tokenizer's work on one word, which could be the whole of a string
    BYTES_PER_VALUE = 256,    // the parser's node and ours
    BYTES_PER_OBJECT = 1024,  // what it is read into, such as a message, and the template's view of that
};

RequestBudget request_budget(size_t bytes) {
    size_t images = MIN(bytes - MIN(bytes, BUDGET_BEFORE_IMAGES), IMAGES_BYTES);
    size_t part = (bytes - images) / 64, stored = MIN(4 * part, 64 * MIB);
    return (RequestBudget){.bodies = 16 * part - stored + images,
                           .unsent = 4 * part,
                           .stored = stored,
                           .work = 44 * part,
                           .admitted = 43 * part,
                           .largest = 40 * part};
}

bool charge_raise(Charge *charge, size_t bytes, size_t total_max) {
    size_t held = charge->bytes, total = *charge->total;
    if (bytes <= held) return true;
    do {
        if (total + (bytes - held) > total_max) return false;
    } while (!atomic_compare_exchange_weak(charge->total, &total, total + (bytes - held)));
    charge->bytes += bytes - held;
    return true;
}

void charge_set(Charge *charge, size_t bytes) {
    *charge->total += bytes - atomic_exchange(&charge->bytes, bytes);
}

size_t request_plain_body_max(RequestBudget budget) {
    return MIN(budget.largest / 2, HTTP_BODY_BYTES_MAX);
}

size_t request_work_bytes(size_t body_bytes, JsonCensus census) {
    return BYTES_PER_REQUEST + (body_bytes - census.file_bytes) * BYTES_PER_BYTE +
           (census.file_bytes - census.lent_bytes) + census.longest_string * BYTES_PER_WORD_BYTE +
           census.values * BYTES_PER_VALUE + census.objects * BYTES_PER_OBJECT;
}
