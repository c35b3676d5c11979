#include "chat/prompt/miss_reason.h"

enum { COMMON_TOKENS_MAX = 16 }; // that any two messages may have in common at their start

// A single message that shares most of itself with an earlier one is an edit of it.
static bool is_lone_edit(const Prompt *prompt, const CacheReport *report) {
    const Conversation *shown = &prompt->pin.shown;
    return shown->message_count == 1 && !shown->tool_count &&
           (size_t)report->matched > prompt->reply.opener_position / 2;
}

static bool is_new_conversation(const Prompt *prompt, const CacheReport *report, PromptPart part) {
    const Acquaintance *known = &prompt->acquaintance;
    if (prompt->pin.change || known->has_known_turn) return false;
    if (!known->has_turn) return !is_lone_edit(prompt, report);
    return part.message < known->first_turn;
}

// After a reply from here, any message is new, whatever a side request has put in its place. So is each turn of a
// stretch that has just lost its reasoning, of which a side request may have computed the first few.
static bool is_new_text(const Prompt *prompt, PromptPart part, bool is_at_start) {
    const Acquaintance *known = &prompt->acquaintance;
    if (!known->follows_reply || !is_at_start) return false;
    return part.message > known->last_turn ||
           (part.message >= known->dropped_turn && prompt->pin.shown.messages[part.message].role == ROLE_ASSISTANT);
}

CacheReport miss_reason_refine(const Prompt *prompt, CacheReport report) {
    if (!prompt->traits || !departure_is_an_edit(report.departure)) return report;
    if (report.reason != CACHE_COLD && report.reason != CACHE_PROMPT_CHANGED) return report;
    PromptPart part = prompt_map_find(&prompt->map, (size_t)report.matched);
    bool is_at_start = (size_t)report.matched - part.begin <= COMMON_TOKENS_MAX;
    if (report.reason == CACHE_COLD) {
        if (prompt->pin.change && !prompt->pin.is_pinned) report.reason = CACHE_PROMPT_CHANGED;
    } else if (is_new_conversation(prompt, &report, part)) {
        report.reason = CACHE_COLD;
    } else if (is_new_text(prompt, part, is_at_start)) {
        bool lacks_state =
            part.message > prompt->acquaintance.last_turn && report.matched - report.resumed > PAGE_TOKENS;
        report.reason = lacks_state ? CACHE_NO_SNAPSHOT : CACHE_HIT;
        report.departure = DEPARTS_NOWHERE;
    }
    return report;
}
