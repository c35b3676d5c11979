"""The routes without a template, and sampling, which is easiest to see through them."""

import math
import struct

import pytest
from harness import KINDLING_GGUF, KINDLING_MLX, Server

OPENER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
COUNT = "<|im_start|>user\nKindling, count from 3 to 9." + OPENER
IMPROVISE = "<|im_start|>user\nKindling, improvise." + OPENER


def tokenize(server, text, **fields):
    return server.call("/tokenize", {"content": text, **fields})["tokens"]


def improvise(server, **fields):
    """The ids of a sampled reply."""
    body = {"prompt": IMPROVISE, "max_tokens": 24, "ignore_eos": True, "logprobs": 0, **fields}
    return server.call("/v1/completions", body)["choices"][0]["logprobs"]["token_ids"]


def test_health_and_models(server):
    assert server.get("/health").json() == {"status": "ok"}
    listing = server.get("/v1/models?unused=1").json()
    (model,) = listing["data"]
    assert (listing["object"], model["object"], model["id"]) == ("list", "model", KINDLING_GGUF.name)
    assert server.get("/v1/models/owner/name").json() == model


def test_tokens_make_the_round_trip(each_format):
    text = "<|im_start|>naïve 日本語 🔥\x00\n\n  end"
    for parses_special in (True, False):
        tokens = tokenize(each_format, text, parse_special=parses_special)
        assert each_format.call("/detokenize", {"tokens": tokens}) == {"content": text}
    assert len(tokenize(each_format, "<|im_start|>")) == 1
    assert tokenize(each_format, "") == []


def test_pieces_that_are_not_text_come_as_bytes(server):
    pieces = tokenize(server, "a🦔", with_pieces=True)
    assert [piece["id"] for piece in pieces] == tokenize(server, "a🦔")
    assert pieces[0]["piece"] == "a"
    assert bytes(byte for piece in pieces[1:] for byte in piece["piece"]) == "🦔".encode()
    assert server.call("/detokenize", {"tokens": [pieces[1]["id"]]}) == {"content": "\ufffd"}


def test_text_and_ids_are_continued_alike(each_format):
    ids = tokenize(each_format, COUNT)
    for prompt in (COUNT, ids, [COUNT], [ids]):
        reply = each_format.complete(prompt)
        assert reply["object"] == "text_completion"
        assert reply["choices"] == [
            {"index": 0, "text": "3, 4, 5, 6, 7, 8, 9.", "logprobs": None, "finish_reason": "stop"}
        ]
        assert reply["usage"]["prompt_tokens"] == len(ids)


def test_a_completion_keeps_tags_and_blank_lines(server):
    reply = server.complete(COUNT.removesuffix("\n</think>\n\n"))
    assert reply["choices"][0]["text"].endswith("\n</think>\n\n3, 4, 5, 6, 7, 8, 9.")


def test_legacy_logprobs_streamed_and_not(server):
    body = {"prompt": COUNT, "max_tokens": 8, "logprobs": 5}
    (choice,) = server.complete(**body)["choices"]
    scores = choice["logprobs"]
    assert "".join(scores["tokens"]) == choice["text"]
    assert scores["text_offset"] == [len("".join(scores["tokens"][:i])) for i in range(8)]
    for token, logprob, top in zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True):
        assert len(top) == 5
        assert top[token] == logprob == max(top.values())
        assert sum(map(math.exp, top.values())) <= 1 + 1e-5
        for value in top.values():
            assert float(f"{struct.unpack('f', struct.pack('f', value))[0]:.9g}") == value

    parts = [chunk["choices"][0] for chunk in server.stream("/v1/completions", body)]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert parts[-1]["finish_reason"] == "length"
    for key, values in scores.items():
        assert [value for part in parts if part["logprobs"] for value in part["logprobs"][key]] == values


def test_prefill_progress_is_sent_when_asked_for():
    body = {"prompt": [70] * 200, "max_tokens": 1}
    with Server(KINDLING_GGUF, "--prefill-chunk", 64) as server:
        chunks = server.stream("/v1/completions", body | {"return_progress": True})
        assert [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk] == [
            {"total": 200, "cache": 0, "processed": done} for done in (0, 64, 128, 192, 199, 200)
        ]
        assert not any("prompt_progress" in chunk for chunk in server.stream("/v1/completions", body))


def test_logprobs_are_of_the_raw_logits(server):
    def first_top(**fields):
        return server.complete(IMPROVISE, max_tokens=1, logprobs=20, **fields)["choices"][0]["logprobs"]["top_logprobs"]

    assert first_top() == first_top(temperature=2, top_k=2, repeat_penalty=2, logit_bias={"7": 50})


def test_a_seed_repeats_a_reply_and_an_absent_one_is_fresh(server):
    assert improvise(server, seed=7) == improvise(server, seed=7) != improvise(server, seed=8)
    assert improvise(server, temperature=1.5) != improvise(server, temperature=1.5)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_likeliest_token(server, narrow):
    wide = {"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}
    assert improvise(server, **wide | narrow) == improvise(server, temperature=0) != improvise(server, **wide)


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repeat_penalty": 3}])
def test_each_penalty_lessens_repeats(server, penalty):
    fields = {"temperature": 0, "max_tokens": 60}
    assert len(set(improvise(server, **fields | penalty))) > len(set(improvise(server, **fields)))


def test_logit_bias_forces_and_bans(server):
    assert improvise(server, logit_bias={"70": 100}) == [70] * 24
    first = improvise(server, temperature=0)[0]
    assert first not in improvise(server, temperature=0, logit_bias={str(first): False})


@pytest.mark.parametrize("tag", ["<think>", "<tool_call>", "<|im_start|>"])
def test_a_bias_on_a_tag_is_on_its_token(server, tag):
    (token,) = tokenize(server, tag)
    assert improvise(server, logit_bias=[[tag, 100]]) == [token] * 24


def test_a_reply_of_broken_bytes_is_valid_utf8(server):
    lead_byte = tokenize(server, "🦔")[0]
    (choice,) = server.complete(COUNT, max_tokens=3, logprobs=0, logit_bias={str(lead_byte): 100})["choices"]
    assert choice["text"] == "\ufffd" * 3
    assert choice["logprobs"]["tokens"][0].startswith("bytes:\\xf0")


def test_ignore_eos_runs_to_max_tokens(server):
    reply = server.complete(COUNT, ignore_eos=True, max_tokens=50)
    assert reply["choices"][0]["text"].startswith("3, 4, 5, 6, 7, 8, 9.")
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 50)


def test_defaults_are_the_models_until_flags_replace_them(mlx_server):
    own = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "seed": 3}
    assert improvise(mlx_server, seed=3) == improvise(mlx_server, **own)
    with Server(KINDLING_MLX, "--temperature", 1.7, "--top-k", 50) as flagged:
        assert improvise(flagged, seed=3) == improvise(mlx_server, seed=3, temperature=1.7, top_k=50)
        assert improvise(flagged, **own) == improvise(mlx_server, **own) != improvise(flagged, seed=3)
