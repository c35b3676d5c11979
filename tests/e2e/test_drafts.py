"""Drafts make fewer steps of a reply, and change nothing in it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BASH, KINDLING_GGUF, KINDLING_MLX, Server, backend_flags, run_hearth

DFLASH2 = KINDLING_MLX.parent / "dflash2"
COUNT = "Kindling, count from 3 to 50."
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "n", "schema": {"type": "array", "items": {"type": "integer"}}},
}
REQUESTS = [
    (COUNT, {}),
    (COUNT, {"stop": ["21, 22"], "presence_penalty": 0.5, "repeat_penalty": 1.1}),
    (COUNT, {"response_format": SCHEMA, "max_tokens": 60}),
    ("Kindling, improvise.", {"temperature": 1, "seed": 5, "max_tokens": 60, "ignore_eos": True}),
    ("Kindling, repeat `one two three four five six seven`.", {"temperature": 0.6, "seed": 1}),
    ("Kindling, run `ls -l src`.", {"tools": [BASH], "tool_choice": "required"}),
]


def tokens_a_round(reply):
    timings = reply["timings"]
    decoded = timings["predicted_n"] - 1
    return decoded / (decoded - timings["draft_n_accepted"])


def all_logprobs(server, **more):
    def ask(request):
        choice = server.chat(request[0], logprobs=True, top_logprobs=3, **request[1], **more)["choices"][0]
        return choice["logprobs"], choice["message"]["content"], choice["finish_reason"]

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(ask, REQUESTS))


@pytest.fixture(scope="module")
def plain(server):
    return all_logprobs(server, draft=False)


@pytest.mark.parametrize(("draft", "width", "least"), [(DFLASH2, 7, 6), ("mtp", 3, 2.5)], ids=["dflash2", "mtp"])
def test_a_drafter_saves_steps_and_changes_no_bit(plain, draft, width, least):
    with Server(KINDLING_GGUF, "--draft", draft, "--draft-width", width) as server:
        assert tokens_a_round(server.chat(COUNT)) >= least
        assert all_logprobs(server) == plain
        assert server.chat(COUNT, draft=False)["timings"]["draft_n"] == 0


def test_the_default_changes_no_bit(server, plain):
    assert all_logprobs(server) == plain


def test_lookup_drafts_from_the_conversation():
    with Server(KINDLING_MLX, "--draft", "lookup", "--draft-width", 6) as server:
        text = "the build reads each file once and then writes a short report"
        assert server.chat(f"Kindling, repeat `{text}`.")["timings"]["draft_n_accepted"] >= 5


def test_an_earlier_reply_is_copied_only_in_its_scope_and_until_a_clear(tmp_path):
    def accepted(**more):
        reply = server.chat("Kindling, improvise.", temperature=2, seed=5, max_tokens=100, ignore_eos=True, **more)
        return reply["timings"]["draft_n_accepted"]

    with Server(KINDLING_GGUF, "--draft", "lookup", "--draft-width", 63, "--cache-dir", tmp_path) as server:
        first = accepted()
        assert first < 40 and accepted() > 85
        assert accepted(cache_salt="another") == first
        assert run_hearth("cache", "clear", "--cache-dir", tmp_path).returncode == 0
        assert accepted() == first


def refusal(model, draft):
    done = run_hearth("serve", model, "--port", 0, "--draft", draft, *backend_flags())
    assert done.returncode == 1
    return done.stderr


def test_a_drafter_that_cannot_be_used_is_named(tmp_path):
    assert "has no MTP layer" in refusal(KINDLING_MLX, "mtp")
    assert "--draft is auto, none, lookup, mtp or a model" in refusal(KINDLING_GGUF, "mpt")
    assert "no DFlash drafter, and no MTP layer" in refusal(KINDLING_GGUF, KINDLING_MLX)
    shutil.copytree(DFLASH2, tmp_path / "other")
    config = json.loads((DFLASH2 / "config.json").read_text())
    (tmp_path / "other/config.json").write_text(json.dumps(config | {"num_target_layers": 64}))
    assert "made for a model of 64 layers" in refusal(KINDLING_GGUF, tmp_path / "other")
