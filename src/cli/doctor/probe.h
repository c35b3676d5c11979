// A request that the doctor makes of an engine, and all that came of it.
#pragma once

#include "chat/chat_model.h"

#include <signal.h>

enum { PROBE_REPLY_TOKENS = 32, PROBE_TOP_TOKENS = 5 };

typedef struct {
    Buffer prompt; // int32_t items
    float temperature;
    bool drafts;
    bool is_timed;              // asks for no log-probabilities, as most requests do not
    ScoredToken *prompt_scores; // as in JobRequest; such a probe has a reply of one token

    ScoredToken reply[PROBE_REPLY_TOKENS][1 + PROBE_TOP_TOKENS]; // the chosen token, then the likeliest
    int reply_count;
    bool had_company; // another probe was under way when it sampled a token
    JobResult result;

    struct ProbeRun *run;
} DoctorProbe;

// Set it, from a signal handler too, to cancel all probes.
extern volatile sig_atomic_t probe_interrupted;

// Appends `count` tokens: words chosen by `seed`, then the start of a count, which any drafter can go on with.
bool probe_add_text(DoctorProbe *probe, const ChatModel *model, uint64_t seed, int count, Error *error);

void probe_add_turn(DoctorProbe *probe, const DoctorProbe *earlier); // appends its prompt and reply

// Submits them together, and waits for all. Fails if any does.
bool probes_run(const ChatModel *model, DoctorProbe *probes, size_t count, Error *error);

// The first reply token at which any token or log-probability differs in any bit, or -1.
int probe_first_difference(const DoctorProbe *a, const DoctorProbe *b);

void probes_free(DoctorProbe *probes, size_t count);
