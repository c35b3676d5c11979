#include "cli/doctor/perplexity.h"

#include "chat/prompt/prompt.h"
#include "cli/doctor/probe.h"

#include <math.h>
#include <stdlib.h>

// Smaller models are made for tests, and know no language.
#define TRAINED_PARAMETERS_MIN 100e6

typedef struct {
    const char *check, *request, *text;
    // Bits for each byte do not depend on the tokenizer, as perplexity does. docs/performance.md has those that were
    // measured on either side of this limit.
    double bits_max;
} Passage;

// Both come back to their own names and phrases, which a model can predict only if its attention works.
static const Passage passages[] = {
    {"reads prose", "Write a short story about a village that repairs its bridge.",
     "The village of Marlow Fen had only one bridge, and in the spring the river carried half of it away. For a week "
     "nobody could get to the market on the other side. Then the miller, Agnes Thorpe, called a meeting in the school. "
     "She said that they could wait for the county to send help, or they could repair the bridge themselves.\n\n"
     "Most of the people wanted to wait, but the carpenter, Daniel Okoro, did not. He had looked at the bridge that "
     "morning, and he thought that the stone at both ends was still good. All that they needed was twelve long beams, "
     "a box of iron nails and five days of dry weather.\n\n"
     "So on Monday the people of Marlow Fen went into the woods and cut twelve long beams. On Tuesday Agnes Thorpe "
     "brought a box of iron nails from the mill. On Wednesday it rained, and nobody could work. On Thursday Daniel "
     "Okoro laid the first beam across the river, and by Saturday evening he had laid the last. When the county "
     "finally sent help, a month later, the people of Marlow Fen were already on their way to the market on the other "
     "side.",
     1.45},
    {"reads code", "Write a Python class that keeps track of the books that a library has lent.",
     "class LendingDesk:\n"
     "    \"\"\"Keeps track of the books that a library has lent.\"\"\"\n\n"
     "    def __init__(self, max_loans=5):\n"
     "        self.max_loans = max_loans\n"
     "        self.loans_by_reader = {}\n\n"
     "    def lend(self, reader_name, book_title):\n"
     "        loans = self.loans_by_reader.setdefault(reader_name, [])\n"
     "        if len(loans) >= self.max_loans:\n"
     "            raise ValueError(f\"{reader_name} has too many books\")\n"
     "        loans.append(book_title)\n\n"
     "    def take_back(self, reader_name, book_title):\n"
     "        loans = self.loans_by_reader.get(reader_name, [])\n"
     "        if book_title not in loans:\n"
     "            raise ValueError(f\"{reader_name} does not have {book_title}\")\n"
     "        loans.remove(book_title)\n\n"
     "    def count_loans(self):\n"
     "        return sum(len(loans) for loans in self.loans_by_reader.values())\n",
     1.0},
};

typedef struct {
    double perplexity, bits; // for each byte; infinite if the passage was not scored
} Score;

// Scores the passage after the prompt's tokens. Its first token is left out, since it may have none before it.
static bool score_after(const ChatModel *model, const Prompt *prompt, Str text, Score *score, Error *error) {
    DoctorProbe probe = {0};
    buffer_append_str(&probe.prompt, buffer_str(&prompt->tokens));
    size_t first = BUFFER_COUNT(&probe.prompt, int32_t) + 1;
    bool ok = tokenizer_encode(model->tokenizer, text, &(TextRange){0, text.size}, 1, &probe.prompt, error);
    size_t count = BUFFER_COUNT(&probe.prompt, int32_t);
    *score = (Score){INFINITY, INFINITY};
    if (ok && count > first && count < (size_t)engine_info(model->engine)->context) {
        probe.prompt_scores = calloc(count, sizeof *probe.prompt_scores);
        ok = (probe.prompt_scores || FAIL_NO_MEMORY(error)) && probes_run(model, &probe, 1, error);
        double nats = 0;
        for (size_t i = first; ok && i < count; i++) nats -= probe.prompt_scores[i - 1].logprob;
        *score = (Score){exp(nats / (double)(count - first)), nats / M_LN2 / (double)text.size};
        free(probe.prompt_scores);
    }
    probes_free(&probe, 1);
    return ok;
}

// A model that was tuned to chat may be poor at bare text, and one that was not may be put off by its template. So the
// passage is first scored as a reply, and then by itself if need be. A model that is misread fails at both.
static bool score_passage(const ChatModel *model, const Passage *passage, Score *best, Error *error) {
    Message request = {.role = ROLE_USER, .text = str_from(passage->request)};
    Conversation conversation = {.messages = &request, .message_count = 1, .thinking = THINKING_OFF};
    Prompt as_reply = {0}, bare = {0};
    Error ignored;
    Score alone = *best = (Score){INFINITY, INFINITY};
    bool ok = !model->chat_template || !prompt_from_conversation(model, &conversation, &as_reply, &ignored) ||
              score_after(model, &as_reply, str_from(passage->text), best, error);
    if (ok && best->bits > passage->bits_max)
        ok = prompt_from_text(model, STR(""), &bare, error) &&
             score_after(model, &bare, str_from(passage->text), &alone, error);
    if (alone.bits < best->bits) *best = alone;
    prompt_free(&as_reply);
    prompt_free(&bare);
    return ok;
}

bool perplexity_check(Report *report, const ChatModel *model, Error *error) {
    for (const Passage *passage = passages; passage < passages + COUNT_OF(passages); passage++) {
        Score score;
        if ((double)engine_info(model->engine)->model.parameters < TRAINED_PARAMETERS_MIN) {
            report_check(report, VERDICT_SKIPPED, passage->check, "a model this small knows no language");
            continue;
        }
        if (!score_passage(model, passage, &score, error)) return false;
        if (isinf(score.bits)) {
            report_check(report, VERDICT_SKIPPED, passage->check, "the passage does not fit the context");
            continue;
        }
        bool is_sound = score.bits <= passage->bits_max;
        report_check(report, is_sound ? VERDICT_OK : VERDICT_FAILED, passage->check,
                     "perplexity %.3g; %.2f bits a byte, where up to %.2f is sound", score.perplexity, score.bits,
                     passage->bits_max);
        if (!is_sound)
            report_advise(report, "The model predicts plain text far worse than a trained one does, so its replies "
                                  "will be poor. Its files may be damaged, converted wrongly or quantized too far, or "
                                  "Hearth may misread them. Try without --quantize, --kv-type and YaRN, then with "
                                  "--device cpu, and then another upload. If these files work in another program, "
                                  "please report it, and name them.");
    }
    return true;
}
