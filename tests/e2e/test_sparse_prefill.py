"""--sparse-prefill, with Kindling as its own scorer."""

import json
import random
import shutil
import time

import pytest
from apis import APIS
from harness import KINDLING_GGUF, KINDLING_MLX, Server, run_hearth, synthetic_model, user
from test_replay import goes_on_from, turn

SPARSE = ("--sparse-prefill", KINDLING_MLX, "--sparse-threshold", 700)
BRIEF = {"max_tokens": 24, "reasoning_effort": "none", "logprobs": True}
FACT = "The code word for tolumi is bazeki."


def filler(seed, lines=110):
    chance = random.Random(seed)
    return [f"value_{chance.randrange(1000)} = other({chance.randrange(1000)})" for _ in range(lines)]


def question(seed):
    lines = filler(seed)
    return "\n".join([*lines[:30], FACT, *lines[30:], "Kindling, recall tolumi."])


def numbers(answer):
    return [(token["token"], token["logprob"]) for token in answer["choices"][0]["logprobs"]["content"]]


def is_sparse(answer):
    return "sparse-prefill" in answer.get("lossy", [])


@pytest.fixture(scope="module")
def sparse():
    with Server(KINDLING_GGUF, *SPARSE, "--context", 16384) as running:
        yield running


@pytest.mark.parametrize("kind", APIS)
def test_the_scorer_finds_the_fact_and_the_reply_says_that_it_is_lossy(sparse, kind):
    api = kind(sparse)
    answer = api.post(question(0), chat_template_kwargs={"enable_thinking": False}).json()
    assert is_sparse(answer) and api.reply(answer).text == FACT
    assert "lossy" not in api.post("Kindling, count from 3 to 9.").json()


def test_an_exact_request_gets_nothing_that_is_sparse(sparse, server):
    messages = [{"role": "system", "content": "\n".join(filler(1, 10))}, user(question(1))]
    thinned = sparse.chat(messages, **BRIEF)
    whole = sparse.chat(messages, **BRIEF, sparse_prefill=False)
    assert is_sparse(thinned) and not is_sparse(whole)
    assert numbers(whole) == numbers(server.chat(messages, **BRIEF)) != numbers(thinned)
    assert whole["cache"]["resumed"] > 100  # the system prompt was exact all along
    assert whole["cache"]["reason"] == "sparse_gap" and "message" not in whole["cache"]
    again = sparse.chat(messages, **BRIEF)
    assert not is_sparse(again) and numbers(again) == numbers(whole)


def test_a_gap_is_no_change_of_the_prompt_after_a_restart_either(tmp_path):
    model = synthetic_model("small-qwen3-moe", tmp_path)
    prompt = random.Random(1).choices(range(4000), k=900)
    flags = (*SPARSE, "--sparse-prefill", model, "--context", 1024, "--cache-min-free", 0)
    with Server(model, *flags, home=tmp_path) as server:
        assert is_sparse(server.complete(prompt, max_tokens=1))
    with Server(model, *flags, home=tmp_path) as server:
        whole = server.complete(prompt, max_tokens=1, sparse_prefill=False)
        changed = server.complete([*prompt[:800], 1, 2], max_tokens=1, sparse_prefill=False)
    assert (whole["cache"]["reason"], changed["cache"]["reason"]) == ("sparse_gap", "prompt_changed")


def test_later_turns_keep_the_gaps_and_compute_only_what_is_new(sparse):
    messages, answers = [], []
    for text in (question(2), "Kindling, count from 3 to 9.", question(3), "Kindling, count from 1 to 4."):
        messages.append(user(text))
        answers.append(sparse.chat(messages, **BRIEF))
        messages.append(turn(answers[-1]))
    assert all(map(is_sparse, answers)) and all(map(goes_on_from, answers[1:], answers))
    retry = sparse.chat(messages[:-1], **BRIEF)
    assert numbers(retry) == numbers(answers[-1]) and retry["timings"]["prompt_n"] <= 16


def test_a_sparse_reply_depends_on_no_chunk_cache_or_draft(sparse):
    sampled = BRIEF | {"temperature": 1.5, "seed": 5, "ignore_eos": True, "repeat_penalty": 1.1}
    expected = numbers(sparse.chat(question(4), **sampled, draft=False))
    assert numbers(sparse.chat(question(4), **sampled)) == expected
    drafter = ("--draft", KINDLING_MLX.parent / "dflash2", "--draft-width", 4)
    with Server(KINDLING_GGUF, *SPARSE, *drafter, "--no-cache", "--prefill-chunk", 37) as other:
        assert numbers(other.chat(question(4), **sampled)) == expected


def test_models_with_windows_score_and_are_thinned(tmp_path):
    model = synthetic_model("small-gemma-shared", tmp_path)
    prompt = random.Random(0).choices(range(4000), k=900)
    found = []
    for flags in ((), ("--no-cache", "--prefill-chunk", 37)):
        with Server(model, *SPARSE, "--sparse-prefill", model, "--context", 1024, *flags) as server:
            answers = [server.complete(prompt + more, max_tokens=4, logprobs=1) for more in ([], [5, 6, 7])]
        assert all(map(is_sparse, answers))
        found.append([answer["choices"][0]["logprobs"]["token_logprobs"] for answer in answers])
    assert found[0] == found[1]


def test_keeping_every_chunk_is_exact_and_the_plan_counts_the_scorer(server):
    with Server(KINDLING_GGUF, *SPARSE, "--sparse-keep", 1, "--context", 4096) as whole:
        answer = whole.chat(question(5), **BRIEF)
        plan = whole.get("/status").json()["models"][0]["plan"]
    assert not is_sparse(answer) and numbers(answer) == numbers(server.chat(question(5), **BRIEF))
    assert plan["scorer"] > (KINDLING_MLX / "model.safetensors").stat().st_size + 4096 * 4096


def test_a_prompt_past_the_scorers_context_is_read_in_pieces(tmp_path):
    scorer = shutil.copytree(KINDLING_MLX, tmp_path / "scorer")
    text = (scorer / "config.json").read_text()
    assert "262144" in text
    (scorer / "config.json").write_text(text.replace("262144", "1024"))
    with Server(KINDLING_GGUF, *SPARSE, "--sparse-prefill", scorer) as server:
        answer = server.chat(question(6), **BRIEF)
    assert is_sparse(answer) and answer["choices"][0]["message"]["content"] == FACT


def test_others_run_while_the_scorer_reads_and_it_can_be_cancelled(sparse):
    start = len(sparse.log)
    with sparse.send("/v1/completions", {"prompt": list(range(100, 4000)) * 4, "max_tokens": 1}):
        while not any(request["prompt_tokens"] for request in sparse.get("/status").json()["requests"]):
            time.sleep(0.01)
        assert sparse.chat("Hi.", max_tokens=1)["usage"]["completion_tokens"] == 1
    sparse.wait_for_log(r"15600 prompt tokens \(0 cached\), no token.*cancelled", start)
    assert is_sparse(sparse.chat(question(7), **BRIEF))


def test_a_scorer_with_another_tokenizer_is_refused(tmp_path):
    scorer = shutil.copytree(KINDLING_MLX, tmp_path / "scorer")
    tokenizer = json.loads((scorer / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (scorer / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name, cause in ((scorer, "another tokenizer"), (tmp_path / "absent", "absent")):
        for verb in ("run", "info"):
            result = run_hearth(verb, KINDLING_GGUF, "--sparse-prefill", name, stdin="Hi.\n")
            assert result.returncode and "--sparse-prefill" in result.stderr and cause in result.stderr
