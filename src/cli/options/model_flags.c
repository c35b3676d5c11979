#include "cli/options/model_flags.h"

#include "chat/template/stand_in.h"
#include "engine/speculative/draft_policy.h"
#include "model/vision/tower.h"

#define FIELD(name) offsetof(ModelFlags, name)

static const Flag engine_flags[] = {
    {"device", "NAME", FLAG_TEXT, FIELD(engine.backend.device),
     .help = "auto, cpu, cuda[:N], metal, vulkan[:N], or a list such as cuda:0,cuda:1,cpu (default: auto, the GPUs and "
             "then "
             "the CPU)"},
    {"gpu-layers", "N", FLAG_COUNT, FIELD(engine.place.gpu_layers), 1, 1 << 16,
     "layers on the GPUs; the CPU computes the others (default: as many as fit)"},
    {"experts", "auto|stream|cpu", FLAG_CHOICE, FIELD(engine.place.experts),
     .help = "experts that do not fit a GPU stream to it from RAM, or are computed on the CPU (default: auto)"},
    {"cpu-experts", "N", FLAG_COUNT, FIELD(engine.place.cpu_experts), 1, 1 << 16,
     "compute the experts of the first N layers on the CPU, even if they fit a GPU"},
    {"arithmetic", "auto|f16|int8|fp8", FLAG_CHOICE, FIELD(engine.place.arithmetic),
     .help =
         "of the matmuls on CUDA; fp8 is lossy, for FP8 checkpoints on Hopper (default: auto, int8 on GeForce chips "
         "and for a model that does not fit)"},
    {"kernels", "NAME", FLAG_TEXT, FIELD(engine.backend.kernels),
     .help = "auto; on the CPU scalar, avx2, avx512, amx or neon; on CUDA portable; on Vulkan matrix, staged or fma; "
             "on Metal those or tensor (default: auto)"},
    {"threads", "N", FLAG_COUNT, FIELD(engine.backend.threads), 1, 1024,
     "CPU threads (default: the physical cores that this process may use)"},
    {"context", "N", FLAG_COUNT, FIELD(engine.context), 2, 1 << 24,
     "tokens of prompt and reply together, such as 32k (default: the longest that fits)"},
    {"yarn", "X", FLAG_NUMBER, FIELD(engine.yarn.factor), 1, 128,
     "stretch the model's own context X times with YaRN, at some cost in quality (default: 1)"},
    {"yarn-original-context", "N", FLAG_COUNT, FIELD(engine.yarn.original_context), 2, 1 << 24,
     "the context that --yarn stretches, where the model's card names another than its files"},
    {"prefill-chunk", "N", FLAG_COUNT, FIELD(engine.prefill_chunk), 1, ENGINE_CHUNK_MAX,
     "prompt tokens computed in one step (default: the device's fastest)"},
    {"parallel", "N", FLAG_COUNT, FIELD(engine.parallel), 1, ENGINE_PARALLEL_MAX,
     "requests that run at once; the others wait (default: 8)"},
    {"draft", "SOURCE", FLAG_TEXT, FIELD(engine.draft.source),
     .help = "auto, none, lookup, mtp, or a DFlash or MTP model; never changes a reply (default: auto)"},
    {"draft-width", "N", FLAG_COUNT, FIELD(engine.draft.width), 1, COPY_DRAFTS_MAX,
     "tokens drafted in every round (default: by measured gain and cost)"},
    {"draft-unquantized", NULL, FLAG_SWITCH, FIELD(engine.draft.keeps_precision),
     .help = "keep a large drafter's float weights, instead of quantizing them to 4 bits"},
    {"mmproj", "FILE", FLAG_TEXT, FIELD(engine.vision.mmproj),
     .help = "the vision tower of a GGUF model (default: the mmproj file that came with it)"},
    {"no-vision", NULL, FLAG_SWITCH, FIELD(engine.vision.is_off),
     .help = "read no images, and leave the tower's memory to the cache"},
    {"image-tokens", "N", FLAG_COUNT, FIELD(engine.vision.image_tokens), 1, IMAGE_TOKENS_MAX,
     "the most tokens for one image; larger ones are scaled down (default: 4096 for Qwen, 280 for Gemma)"},
    {"memory", "SIZE", FLAG_SIZE, FIELD(engine.memory.host_bytes),
     .help = "the most memory that the process uses (default: 70% of the machine or cgroup; with a GPU that shares the "
             "RAM, 90% of what is available)"},
    {"device-memory", "SIZE", FLAG_SIZE, FIELD(engine.memory.device_bytes),
     .help = "the same for each GPU (default: its free memory less 512 MiB)"},
    {"quantize", "none|q8|q4", FLAG_CHOICE, FIELD(engine.quantization),
     .help = "round a model's float matrices to 8 or 4 bits as they load (default: none)"},
    {"kv-type", "f16|q8|turbo4", FLAG_CHOICE, FIELD(engine.backend.kv_type),
     .help = "q8 and turbo4 are lossy, and keep a context in a half or a quarter of the memory (default: f16)"},
    {"sparse-prefill", "SCORER", FLAG_TEXT, FIELD(engine.sparse.scorer),
     .help = "lossy: of a long prompt, compute only the chunks that this small model ranks highest"},
    {"sparse-threshold", "N", FLAG_COUNT, FIELD(engine.sparse.threshold), 1, 1 << 24,
     "a prompt with no more new tokens than this is computed whole (default: 8k)"},
    {"sparse-keep", "X", FLAG_NUMBER, FIELD(engine.sparse.share), 0.01, 1,
     "the share of chunks that a sparse prefill keeps (default: 0.2)"},
    {"no-cache", NULL, FLAG_SWITCH, FIELD(engine.no_cache), .help = "keep nothing between requests"},
    {"chat-template", "FILE", FLAG_TEXT, FIELD(chat_template_path),
     .help = "a Jinja template or its text, to use instead of the model's own, or one of " NAMED_TEMPLATES},
};

static const Flag prompt_flags[] = {
    {"replay", "on|off", FLAG_ON_OFF, FIELD(prompts.replays),
     .help = "a reply that comes back keeps its tokens (default: on)"},
    {"old-reasoning", "auto|keep|drop", FLAG_CHOICE, FIELD(prompts.old_reasoning),
     .help = "whether the model reads its reasoning from before the user's last message (default: auto)"},
    {"pin-prefix", NULL, FLAG_SWITCH, FIELD(prompts.pins_prefix),
     .help = "when a conversation's system prompt or tools change, keep the old ones and tell the model in a note"},
    {"log-prompts", NULL, FLAG_SWITCH, FIELD(prompts.logs_text),
     .help = "let the log quote prompts: the text where one changed, and a template's errors"},
};

static const Flag sampling_flags[] = {
    {"temperature", "X", FLAG_NUMBER, FIELD(profile.sampling.temperature), 0, 100,
     "0 always takes the likeliest token"},
    {"top-k", "N", FLAG_COUNT, FIELD(profile.sampling.top_k), 0, 1 << 24, "keep the N likeliest tokens; 0 keeps all"},
    {"top-p", "X", FLAG_NUMBER, FIELD(profile.sampling.top_p), 0, 1, "keep the likeliest tokens whose share reaches X"},
    {"min-p", "X", FLAG_NUMBER, FIELD(profile.sampling.min_p), 0, 1,
     "keep tokens at least X times as likely as the likeliest"},
    {"repeat-penalty", "X", FLAG_NUMBER, FIELD(profile.sampling.repeat_penalty), 0.01, 100,
     "scale down the logits of recent tokens; 1 is off"},
    {"presence-penalty", "X", FLAG_NUMBER, FIELD(profile.sampling.presence_penalty), -2, 2,
     "subtract X from the logit of each token that is in the reply"},
    {"frequency-penalty", "X", FLAG_NUMBER, FIELD(profile.sampling.frequency_penalty), -2, 2,
     "subtract X for each time that a token is in the reply"},
};

static const Flag reply_flags[] = {
    {"thinking", "auto|on|off", FLAG_CHOICE, FIELD(profile.thinking),
     .help = "whether the model reasons first, unless a request switches that (default: auto, as its template does)"},
    {"thinking-budget", "N", FLAG_COUNT, FIELD(profile.thinking_budget), -1, 1 << 24,
     "tokens of reasoning after which it must answer, unless a request sets that (default: -1, no limit)"},
    {"max-tokens", "N", FLAG_COUNT, FIELD(profile.max_tokens), 1, 1 << 24,
     "the most tokens in a reply, whatever a request asks for (default: no limit)"},
    {"chat-template-kwargs", "JSON", FLAG_JSON_OBJECT, FIELD(profile.template_arguments),
     .help = "an object of variables for the chat template; a request's own win"},
};

ModelFlags model_flags_default(void) {
    return (ModelFlags){.prompts.replays = true, .profile = PROFILE_NEUTRAL};
}

FlagGroup model_flags_engine_group(ModelFlags *flags) {
    return FLAG_GROUP("Model", engine_flags, flags);
}

FlagGroup model_flags_prompt_group(ModelFlags *flags) {
    return FLAG_GROUP("Prompts", prompt_flags, flags);
}

FlagGroup model_flags_sampling_group(ModelFlags *flags) {
    return FLAG_GROUP("Sampling (default: the model's own)", sampling_flags, flags);
}

FlagGroup model_flags_reply_group(ModelFlags *flags) {
    return FLAG_GROUP("Replies", reply_flags, flags);
}
