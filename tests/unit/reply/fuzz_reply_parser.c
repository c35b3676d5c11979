// The first byte chooses the options, and the rest is the reply.
#include "transcript.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0) return 0;
    Arena arena = {0};
    ToolSchema tool = sample_tool(&arena);
    Str stops[] = {STR("abab!"), STR("ba"), STR("\n\n"), STR("é<")};
    ReplyParserOptions options = {.reasoning = (ReasoningStart)(data[0] % 3),
                                  .calls = (CallFormat)(data[0] / 3 % 3),
                                  .tools = &tool,
                                  .tool_count = 1,
                                  .stops = stops,
                                  .stop_count = data[0] / 9 % 2 * COUNT_OF(stops)};
    if (data[0] & 0x80) {
        options.thoughts = THOUGHTS_CHANNEL;
        options.calls = options.calls ? CALLS_GEMMA : CALLS_NONE;
    }
    require(cuts_agree(options, (Str){(const char *)data + 1, size - 1}, data[0] / 18 % 2));
    arena_free(&arena);
    return 0;
}
