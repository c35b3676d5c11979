#include "chat/conversation.h"

const char *const EFFORT_NAMES[EFFORT_COUNT] = {NULL, "minimal", "low", "medium", "high", "xhigh", "max"};
