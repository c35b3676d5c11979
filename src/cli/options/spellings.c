#include "cli/options/spellings.h"

#define SAME(names, name) {names, ANY_VALUE, SPELLS_FLAG, .flag = (name)}
#define MEANS(names, values, name, text) {names, values, SPELLS_FLAG, .flag = (name), .value = (text)}
#define DEFAULT(names, values) {names, values, .kind = SPELLS_DEFAULT}
#define IGNORED(names, values, why) {names, values, SPELLS_IGNORED, .advice = (why)}
#define REFUSED(names, instead) {names, NULL, SPELLS_REFUSED, .advice = (instead)}

#define GPU_LAYERS "-ngl --n-gpu-layers"
#define KV_TYPE "-ctk --cache-type-k -ctv --cache-type-v"
#define REPLY_TOKENS "-n --n-predict --predict"

const Spelling SPELLINGS[] = {
    {"-m --model -hf -hfr --hf-repo", ANY_VALUE, .kind = SPELLS_MODEL},
    DEFAULT("-c --ctx-size", "0"),
    SAME("-c --ctx-size", "context"),
    MEANS(GPU_LAYERS " --gpu-layers", "0", "device", "cpu"),
    DEFAULT(GPU_LAYERS " --gpu-layers", "-1 auto all"),
    SAME(GPU_LAYERS, "gpu-layers"),
    DEFAULT("-t --threads", "-1"),
    SAME("-t", "threads"),
    DEFAULT("-np --parallel", "-1"),
    SAME("-np", "parallel"),
    SAME("-a", "alias"),
    DEFAULT("-ncmoe --n-cpu-moe", "0"),
    SAME("-ncmoe --n-cpu-moe", "cpu-experts"),
    MEANS("-cmoe --cpu-moe", NULL, "cpu-experts", "512"),
    SAME("-ub --ubatch-size", "prefill-chunk"),
    MEANS(KV_TYPE, "q8_0", "kv-type", "q8"),
    DEFAULT(KV_TYPE, "f16"),
    REFUSED(KV_TYPE, "use --kv-type f16, q8 or turbo4"),
    SAME("-md --model-draft -hfd --hf-repo-draft", "draft"),
    SAME("-mm", "mmproj"),
    {"--no-mmproj --no-mmproj-auto", NULL, SPELLS_FLAG, .flag = "no-vision"},
    SAME("--image-max-tokens", "image-tokens"),
    SAME("--chat-template-file", "chat-template"),
    SAME("-rea --reasoning", "thinking"),
    SAME("--reasoning-budget", "thinking-budget"),
    DEFAULT(REPLY_TOKENS, "-1 -2"),
    SAME(REPLY_TOKENS, "max-tokens"),
    SAME("--models-dir", "library"),
    SAME("--temp", "temperature"),
    SAME("--rope-scale", "yarn"),
    SAME("--yarn-orig-ctx", "yarn-original-context"),
    DEFAULT("--rope-scaling", "yarn"),
    REFUSED("--rope-scaling --rope-freq-base --rope-freq-scale", "use --yarn to stretch the context"),
    DEFAULT("--reasoning-format", "auto deepseek"),
    REFUSED("--reasoning-format", "leave it out, since reasoning always comes apart from the answer"),
    DEFAULT("--jinja --metrics --slots --props -cb --cont-batching -kvu --kv-unified --no-context-shift", NULL),
    IGNORED("-fa --flash-attn", "on off auto 0 1", "--flash-attn is ignored: attention is always fused"),
    DEFAULT("-fa --flash-attn", NULL),
    IGNORED("--mmap --no-mmap --mlock", NULL, "--no-mmap and --mlock are ignored: weights are read into --memory"),
    IGNORED("-b --batch-size", ANY_VALUE, "--batch-size is ignored: --prefill-chunk sets the tokens of a step"),
    IGNORED("-tb --threads-batch", ANY_VALUE, "--threads-batch is ignored: --threads holds for prompts too"),
    IGNORED("--cache-reuse -cram --cache-ram --ctx-checkpoints --slot-save-path", ANY_VALUE,
            "llama.cpp's cache flags are ignored: the cache is always on, within --memory and --cache-disk"),
    DEFAULT("--mmproj-auto --no-warmup --embedding --embeddings --rerank --reranking", NULL),
    IGNORED("--no-webui", NULL, "--no-webui is ignored: the page is always there, behind the same key as the API"),
    IGNORED("--swa-full", NULL, "--swa-full is ignored: the cache keeps what a sliding window needs to resume"),
    REFUSED("-s --seed", "send 'seed' in each request, or give --seed to `hearth run`"),
    REFUSED("--repeat-last-n", "send 'repeat_last_n' in each request"),
    REFUSED("--samplers --mirostat --dry-multiplier --xtc-probability --typical",
            "leave it out, since the samplers are the penalties, top-k, top-p, min-p and the temperature"),
    REFUSED("-ot --override-tensor", "use --cpu-experts N to keep experts on the CPU, or leave placement to Hearth"),
    REFUSED("-ts --tensor-split -sm --split-mode -mg --main-gpu -dev",
            "use --device with a list, such as cuda:0=3,cuda:1=1"),
    REFUSED("-hff --hf-file", "put the file after the repository, as in owner/name:file.gguf"),
    REFUSED("--models-preset", "write a [model NAME] section for each in the settings file"),
    REFUSED("--no-jinja", "leave it out, since every template here is in Jinja; --chat-template replaces the model's"),
    REFUSED("--context-shift", "have the client shorten the conversation, since a prompt is never cut"),
    REFUSED("--lora --lora-scaled", "merge the adapter into the model first, as llama-export-lora does"),
};
const size_t SPELLING_COUNT = COUNT_OF(SPELLINGS);

static bool has_word(const char *words, Str word) {
    while (*words) {
        size_t size = strcspn(words, " ");
        if (str_equal((Str){words, size}, word)) return true;
        words += size + (words[size] == ' ');
    }
    return false;
}

const Spelling *spelling_find(Str name, const char *value) {
    for (const Spelling *row = SPELLINGS; row < SPELLINGS + SPELLING_COUNT; row++) {
        bool takes_all = !row->values || strcmp(row->values, ANY_VALUE) == 0;
        if (has_word(row->names, name) && (takes_all || (value && has_word(row->values, str_from(value))))) return row;
    }
    return NULL;
}

static const char *value_word(const Spelling *spelling) {
    if (spelling->kind == SPELLS_MODEL) return "MODEL";
    return spelling->value ? spelling->values : "X";
}

void spelling_append_names(Buffer *out, const Spelling *spelling) {
    for (const char *c = spelling->names; *c; c++) {
        if (*c == ' ') buffer_append_char(out, ',');
        buffer_append_char(out, *c);
    }
    if (spelling->values) buffer_printf(out, " %s", value_word(spelling));
}

void spelling_append_meaning(Buffer *out, const Spelling *spelling) {
    if (spelling->flag) buffer_printf(out, "--%s", spelling->flag);
    if (!spelling->values && !spelling->value) return;
    if (spelling->flag) buffer_append_char(out, ' ');
    buffer_append_text(out, spelling->value ? spelling->value : value_word(spelling));
}
