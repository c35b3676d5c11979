// usage: dump_drafts MODEL DRAFTER WIDTH TOKEN...
// Continues the tokens greedily, and prints a line for each round: its position, its first token and its drafts.
#include "engine_rig.h"

#include <stdio.h>
#include <stdlib.h>

static void print_round(const Step *step) {
    const Span *span = step->spans;
    if (program_drafts(step->program) || span->tentative_count == 0) return;
    printf("%d", span->first_position);
    for (int i = 0; i < span->row_count; i++) printf(" %d", span->tokens[i]);
    printf("\n");
}

int main(int argc, char **argv) {
    static int32_t prompt[4096];
    if (argc < 5 || (size_t)argc > COUNT_OF(prompt)) return 2;
    for (int i = 4; i < argc; i++) prompt[i - 4] = (int32_t)strtol(argv[i], NULL, 10);
    on_step = print_round;
    Engine *engine = rig_engine(argv[1], (EngineOptions){.draft = {argv[2], (int)strtol(argv[3], NULL, 10), false}});
    Run run = {.request = {.prompt = prompt,
                           .prompt_count = (size_t)argc - 4,
                           .max_tokens = 72,
                           .sampling = {.top_p = 1, .repeat_penalty = 1}}};
    run_alone(engine, &run);
    engine_stop(engine);
    return run.result.end == JOB_FAILED;
}
