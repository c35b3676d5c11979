#include "text/reply/stop_filter.h"

#include "base/utf8.h"

// Knuth-Morris-Pratt.
typedef struct StopMatcher {
    Str stop;
    int index;
    size_t *fallback; // [n]: the longest proper prefix that ends the first n bytes
    size_t matched;
} StopMatcher;

static size_t advance(const StopMatcher *matcher, size_t matched, char c) {
    while (matched && matcher->stop.data[matched] != c) matched = matcher->fallback[matched];
    return matched + (matcher->stop.data[matched] == c);
}

bool stop_filter_init(StopFilter *filter, const Str *stops, size_t count) {
    *filter = (StopFilter){.found = -1};
    if (count == 0) return true;
    filter->matchers = ARENA_NEW(&filter->arena, StopMatcher, count);
    if (!filter->matchers) return false;
    for (size_t i = 0; i < count; i++) {
        Str stop = stops[i];
        if (stop.size == 0 || !utf8_valid(stop)) continue;
        StopMatcher *matcher = &filter->matchers[filter->count++];
        *matcher = (StopMatcher){stop, (int)i, ARENA_NEW(&filter->arena, size_t, stop.size + 1), 0};
        if (!matcher->fallback) return false;
        for (size_t n = 1; n < stop.size; n++)
            matcher->fallback[n + 1] = advance(matcher, matcher->fallback[n], stop.data[n]);
    }
    return true;
}

void stop_filter_free(StopFilter *filter) {
    arena_free(&filter->arena);
    buffer_free(&filter->held);
}

// Reads the held byte before `end`, and returns where the earliest stop that may still come would begin.
static size_t scan(StopFilter *filter, size_t end) {
    size_t earliest = end;
    for (size_t i = 0; i < filter->count; i++) {
        StopMatcher *matcher = &filter->matchers[i];
        matcher->matched = advance(matcher, matcher->matched, filter->held.data[end - 1]);
        if (matcher->matched == matcher->stop.size) {
            if (filter->found < 0 || end - matcher->matched < filter->found_at) {
                filter->found = matcher->index;
                filter->found_at = end - matcher->matched;
            }
            matcher->matched = 0;
        }
        earliest = MIN(earliest, end - matcher->matched);
    }
    return earliest;
}

static Str release(StopFilter *filter, size_t end) {
    if (filter->found >= 0 && end >= filter->found_at) {
        filter->stopped = true;
        end = filter->found_at;
    }
    Str text = str_slice(buffer_str(&filter->held), filter->released, end);
    filter->released = end;
    return text;
}

Str stop_filter_add(StopFilter *filter, Str text) {
    if (filter->count == 0) return text;
    if (filter->released > filter->held.size / 2) {
        buffer_drop_front(&filter->held, filter->released);
        if (filter->found >= 0) filter->found_at -= filter->released;
        filter->released = 0;
    }
    size_t scanned = filter->held.size, safe = filter->released;
    buffer_append_str(&filter->held, text);
    while (scanned < filter->held.size && (filter->found < 0 || safe < filter->found_at))
        safe = scan(filter, ++scanned);
    return release(filter, safe);
}

Str stop_filter_end_run(StopFilter *filter) {
    for (size_t i = 0; i < filter->count; i++) filter->matchers[i].matched = 0;
    return release(filter, filter->held.size);
}
