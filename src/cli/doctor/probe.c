#include "cli/doctor/probe.h"

#include <stdatomic.h>
#include <time.h>

enum { COUNT_UP_TO = 20, POLL_NANOSECONDS = 20 * 1000 * 1000 };

typedef struct ProbeRun {
    int under_way; // the engine's thread alone uses it
    atomic_size_t ended;
} ProbeRun;

volatile sig_atomic_t probe_interrupted;

bool probe_add_text(DoctorProbe *probe, const ChatModel *model, uint64_t seed, int count, Error *error) {
    static const char *const WORDS[] = {"the",  "file", "build", "test",   "error", "value", "line", "change",
                                        "list", "name", "path",  "return", "if",    "of",    "and",  "then."};
    Buffer text = {0}, tokens = {0};
    for (int i = 0; i < count; i++) buffer_printf(&text, " %s", WORDS[mix64(mix64(seed) + i) % COUNT_OF(WORDS)]);
    buffer_append_char(&text, '\n');
    for (int i = 1; i <= COUNT_UP_TO; i++) buffer_printf(&text, " %d,", i);
    bool ok = tokenizer_encode(model->tokenizer, buffer_str(&text), NULL, 0, &tokens, error);
    size_t kept = MIN(tokens.size, count * sizeof(int32_t));
    if (ok && kept) buffer_append(&probe->prompt, tokens.data + tokens.size - kept, kept);
    if (ok && (text.failed || probe->prompt.failed)) ok = FAIL_NO_MEMORY(error);
    buffer_free(&text);
    buffer_free(&tokens);
    return ok;
}

void probe_add_turn(DoctorProbe *probe, const DoctorProbe *earlier) {
    buffer_append_str(&probe->prompt, buffer_str(&earlier->prompt));
    for (int i = 0; i < earlier->reply_count; i++)
        buffer_append(&probe->prompt, &earlier->reply[i][0].token, sizeof(int32_t));
}

static bool on_token(void *context, const Sampled *sampled) {
    DoctorProbe *probe = context;
    probe->run->under_way += probe->reply_count == 0;
    probe->had_company |= probe->run->under_way > 1;
    ScoredToken *scores = probe->reply[probe->reply_count++];
    scores[0] = sampled->chosen;
    if (!probe->is_timed) memcpy(scores + 1, sampled->top, PROBE_TOP_TOKENS * sizeof *scores);
    return probe->reply_count < PROBE_REPLY_TOKENS;
}

static void on_end(void *context, const JobResult *result) {
    DoctorProbe *probe = context;
    probe->result = *result;
    probe->run->under_way -= probe->reply_count > 0;
    atomic_fetch_add(&probe->run->ended, 1);
}

static JobId submit(Engine *engine, DoctorProbe *probe, ProbeRun *run, Error *error) {
    probe->run = run;
    probe->reply_count = 0;
    probe->had_company = false;
    const JobRequest request = {
        .prompt = BUFFER_ITEMS(&probe->prompt, int32_t),
        .prompt_count = BUFFER_COUNT(&probe->prompt, int32_t),
        .max_tokens = probe->prompt_scores ? 1 : PROBE_REPLY_TOKENS,
        .sampling = {.temperature = probe->temperature, .top_p = 1, .top_k = 20, .repeat_penalty = 1, .seed = 1},
        .wants_logprobs = !probe->is_timed,
        .top_count = probe->is_timed || probe->prompt_scores ? 0 : PROBE_TOP_TOKENS,
        .prompt_scores = probe->prompt_scores,
        .no_draft = !probe->drafts,
        .listener = {.context = probe, .on_token = on_token, .on_end = on_end},
    };
    return engine_submit(engine, &request, error);
}

bool probes_run(const ChatModel *model, DoctorProbe *probes, size_t count, Error *error) {
    ProbeRun run = {0};
    JobId ids[ENGINE_PARALLEL_MAX];
    size_t submitted = 0;
    while (submitted < count && (ids[submitted] = submit(model->engine, &probes[submitted], &run, error))) submitted++;
    while (atomic_load(&run.ended) < submitted) {
        for (size_t i = 0; probe_interrupted && i < submitted; i++) engine_cancel(model->engine, ids[i]);
        nanosleep(&(struct timespec){.tv_nsec = POLL_NANOSECONDS}, NULL);
    }
    for (size_t i = 0; i < count; i++) probes[i].run = NULL;
    if (probe_interrupted) return FAIL(error, STATUS_BUSY, "interrupted");
    for (size_t i = 0; i < submitted; i++) {
        if (probes[i].result.end != JOB_FAILED) continue;
        *error = probes[i].result.error;
        return false;
    }
    return submitted == count;
}

int probe_first_difference(const DoctorProbe *a, const DoctorProbe *b) {
    int shared = MIN(a->reply_count, b->reply_count);
    for (int i = 0; i < shared; i++)
        if (memcmp(a->reply[i], b->reply[i], sizeof a->reply[i]) != 0) return i;
    return a->reply_count == b->reply_count ? -1 : shared;
}

void probes_free(DoctorProbe *probes, size_t count) {
    for (size_t i = 0; i < count; i++) buffer_free(&probes[i].prompt);
}
