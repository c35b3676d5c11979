"""--quantize is counted in the plan, is named in replies, and has its own cache entries."""

import json
import random

import pytest
from harness import KINDLING_GGUF, Server, run_hearth, synthetic_model

PROMPT = random.Random(0).choices(range(300, 4000), k=130)
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 4, "ignore_eos": True, "logprobs": 10}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return synthetic_model("small-moe", tmp_path_factory.mktemp("floats"), "BF16")


def bits(reply):
    return reply["choices"][0]["logprobs"]


def test_each_choice_resumes_only_from_its_own_entries(floats, tmp_path):
    def ask(choice, *flags):
        with Server(floats, "--cache-dir", tmp_path, "--cache-min-free", 0, "--quantize", choice, *flags) as server:
            return server.complete(PROMPT, **SAMPLED)

    cold = {choice: ask(choice) for choice in ("none", "q8", "q4")}
    assert [reply["cache"]["reason"] for reply in cold.values()] == ["cold"] * 3
    assert [reply.get("lossy") for reply in cold.values()] == [None, ["quantize=q8"], ["quantize=q4"]]
    assert len({json.dumps(bits(reply)) for reply in cold.values()}) == 3
    again = ask("q4")
    assert (again["cache"]["tier"], bits(again)) == ("disk", bits(cold["q4"]))
    assert bits(ask("q4", "--no-cache", "--prefill-chunk", 7, "--threads", 1)) == bits(cold["q4"])


def described(model, *flags):
    return json.loads(run_hearth("info", model, "--json", "--device", "cpu", "--memory", "256M", *flags).stdout)


def test_the_plan_counts_the_smaller_weights(floats):
    whole, q8, q4 = (described(floats, "--quantize", choice) for choice in ("none", "q8", "q4"))
    assert q8["type_bytes"]["MLX affine"] == pytest.approx(whole["type_bytes"]["BF16"] * 8.5 / 16, rel=0.01)
    assert whole["plan"]["weights"] > 1.7 * q8["plan"]["weights"] > 2.9 * q4["plan"]["weights"]


def test_a_quantized_model_stays_as_it_is():
    assert described(KINDLING_GGUF, "--quantize", "q4")["type_bytes"] == described(KINDLING_GGUF)["type_bytes"]
