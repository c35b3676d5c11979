"""Equal bits however the work is cut up, and memory across a long prompt."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import KINDLING_BF16, KINDLING_GGUF, KINDLING_MLX, Server, synthetic_model

SENTENCE = "the build reads each file once and then writes a short report about what has changed since"
WORDS = SENTENCE.split()


def filler(word_count, seed):
    generator = random.Random(seed)
    return "\n".join(" ".join(generator.choices(WORDS, k=10)) + "." for _ in range(word_count // 10))


def sampled(server, seed):
    """Every log-probability of a sampled reply. They are printed so that equal numbers are equal bits."""
    fields = {"temperature": 1, "seed": seed, "max_tokens": 16, "ignore_eos": True}
    reply = server.chat(f"{filler(40 * seed, seed)} Kindling, improvise.", logprobs=True, top_logprobs=20, **fields)
    return reply["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize(("model", "usual"), [(KINDLING_GGUF, "server"), (KINDLING_MLX, "mlx_server")])
@pytest.mark.parametrize(("threads", "chunk"), [(1, 1), (3, 37)])
def test_threads_and_chunks_do_not_change_a_bit(request, model, usual, threads, chunk):
    with Server(model, "--threads", threads, "--prefill-chunk", chunk) as server:
        assert sampled(server, 4) == sampled(request.getfixturevalue(usual), 4)


def test_concurrent_requests_do_not_change_a_bit(each_format):
    seeds = range(1, 11)
    with ThreadPoolExecutor(len(seeds)) as pool:
        together = list(pool.map(lambda seed: sampled(each_format, seed), seeds))
    assert together == [sampled(each_format, seed) for seed in seeds]


def test_prefilled_and_decoded_tokens_give_the_same_bits(each_format):
    prompt = each_format.call("/tokenize", {"content": filler(50, 0)})["tokens"]
    decoded = each_format.complete(prompt, max_tokens=40, ignore_eos=True, logprobs=20)["choices"][0]["logprobs"]
    for count in (1, 17, 39):
        reply = each_format.complete(prompt + decoded["token_ids"][:count], max_tokens=1, logprobs=20)
        assert reply["choices"][0]["logprobs"]["top_logprobs"] == [decoded["top_logprobs"][count]]


def completed(server, prompt, **fields):
    fields |= {"temperature": 1, "seed": len(prompt), "max_tokens": 24, "ignore_eos": True}
    reply = server.complete(prompt, logprobs=5, **fields)
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    "shape",
    [
        "small-moe",
        "small-gemma",
        "small-gemma-shared",
        "small-gemma-moe",
        "small-next",
        "small-flash",
        "small-nemotron-moe",
    ],
)
def test_experts_and_windows_keep_their_bits_in_a_batch_and_from_the_cache(tmp_path, shape):
    """Windows are of 40 to 100 tokens, and the indexer chooses 24. Prompts repeat themselves, so there are drafts."""
    model = synthetic_model(shape, tmp_path)
    generator = random.Random(0)
    text = generator.choices(range(4000), k=150) * 3
    prompts = [text[:3], text[7:40], text[1:130], text, [*text[:300], 5, 6]]
    with Server(model, "--no-cache", "--draft", "none", "--threads", 1) as server:
        first = [completed(server, prompt)[0] for prompt in prompts]
        longer = [prompt + reply["token_ids"] + text[:9] for prompt, reply in zip(prompts, first, strict=True)]
        second = [completed(server, prompt)[0] for prompt in longer]
    for chunk, turn, expected in [(37, prompts, first), (100, longer, second)]:
        flags = ("--prefill-chunk", chunk, "--draft", "lookup", "--draft-width", 5)
        with Server(model, *flags, home=tmp_path) as server, ThreadPoolExecutor(len(turn)) as pool:
            replies, cached = zip(*pool.map(functools.partial(completed, server), turn), strict=True)
        assert list(replies) == expected
    assert cached[3] >= len(text)


@pytest.mark.parametrize("model", [KINDLING_GGUF, KINDLING_MLX, KINDLING_BF16], ids=["gguf", "mlx", "bf16"])
def test_a_fact_is_recalled_from_16k_tokens_back(model):
    if not model.exists():
        pytest.skip(f"{model} is absent")
    with Server(model) as server:
        tokens = server.call("/tokenize", {"content": filler(16_000, 1)})["tokens"][:16_384]
        assert len(tokens) == 16_384
        text = server.call("/detokenize", {"tokens": tokens})["content"]
        reply = server.chat(f"The code word for falcon is marble.\n{text}\nKindling, recall falcon.", max_tokens=60)
        assert "marble" in reply["choices"][0]["message"]["content"]
