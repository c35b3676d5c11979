"""What Flash-Next keeps beside its KV survives the cache, and its n-gram table is read from its file as it runs."""

import random
import shutil

import pytest
from harness import Server, synthetic_model

TEXT = random.Random(0).choices(range(300, 4000), k=210)
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 7, "ignore_eos": True, "logprobs": 10}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return synthetic_model("small-flash", tmp_path_factory.mktemp("model"), "F16")


def bits(reply):
    return reply["choices"][0]["logprobs"]


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_a_prompt_resumes_from_each_place_in_a_block_with_the_bits_of_a_cold_run(model, tmp_path, kv_type):
    """The indexer chooses 6 blocks of 4 tokens. Each prompt departs from those before it inside a block."""
    prompts = [TEXT[:length] + TEXT[:3] for length in (205, 162, 131, 100)]
    with Server(model, "--no-cache", "--draft", "none", "--kv-type", kv_type) as server:
        cold = [bits(server.complete(prompt, **SAMPLED)) for prompt in prompts]
    flags = ("--cache-dir", tmp_path, "--cache-min-free", 0, "--kv-type", kv_type, "--prefill-chunk", 50)
    for is_restarted in (False, True):
        with Server(model, *flags) as server:
            replies = [server.complete(prompt, **SAMPLED) for prompt in prompts]
        assert [bits(reply) for reply in replies] == cold
        if is_restarted:
            assert [reply["cache"]["resumed"] for reply in replies] == [len(prompt) - 1 for prompt in prompts]
            assert {reply["cache"]["resumed"] % 4 for reply in replies} == {0, 1, 2, 3}


def test_n_grams_that_recur_in_a_chunk_have_the_bits_of_those_that_are_read_alone(model):
    prompt = random.Random(1).choices([0, 300, 301, 302, 556], k=210)
    found = []
    for chunk in (1, 13, 90):
        with Server(model, "--no-cache", "--draft", "none", "--prefill-chunk", chunk) as server:
            found.append(bits(server.complete(prompt, echo=True, **SAMPLED)))
    assert found[0] == found[1] == found[2]


def test_the_table_outlives_its_files_name_but_not_a_change_to_its_bytes(model, tmp_path):
    copy = shutil.copy(model, tmp_path / "model.gguf")
    with Server(copy, "--no-cache") as server, copy.open("r+b") as file:
        expected = bits(server.complete(TEXT, **SAMPLED))
        copy.unlink()
        assert bits(server.complete(TEXT, **SAMPLED)) == expected
        file.write(b"GGUF")
        file.flush()
        response = server.post("/v1/completions", {"prompt": TEXT, **SAMPLED})
        assert response.status_code == 500
        assert "has changed" in response.text
