"""--arithmetic fp8, which only Hopper's kernels have."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import DEVICE, KINDLING_GGUF, ROOT, Server, run_hearth

FP8 = ("--arithmetic", "fp8")
TEXT = random.Random(0).choices(range(300, 4000), k=150) * 3
PROMPTS = [TEXT[:3], TEXT[1:60], TEXT[2:130], TEXT]
QUESTION = {"messages": [{"role": "user", "content": "Kindling, count from 3 to 9."}], "temperature": 0}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    subprocess.run([sys.executable, ROOT / "tools/synth_fp8.py", "kindling", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def exact(checkpoint):
    """The answer in f16."""
    if DEVICE != "cuda":
        pytest.skip("needs CUDA")
    with Server(checkpoint, "--arithmetic", "f16") as server:
        reply = server.call("/v1/chat/completions", QUESTION)
    if "hopper" not in reply["system_fingerprint"]:
        pytest.skip("needs Hopper's kernels")
    return reply


def completed(server, prompt):
    reply = server.complete(prompt, logprobs=5, temperature=1, seed=len(prompt), max_tokens=12, ignore_eos=True)
    return reply["choices"][0]["logprobs"]


def test_a_reply_says_that_it_is_lossy_and_is_still_right(checkpoint, exact):
    with Server(checkpoint, *FP8) as server:
        reply = server.call("/v1/chat/completions", QUESTION)
    assert "lossy" not in exact
    assert reply["lossy"] == ["arithmetic=fp8"]
    assert reply["system_fingerprint"] == exact["system_fingerprint"] + "-fp8"
    assert reply["choices"][0]["message"]["content"] == exact["choices"][0]["message"]["content"]


@pytest.mark.usefixtures("exact")
def test_chunks_batches_and_drafts_change_no_bit(checkpoint):
    with Server(checkpoint, *FP8, "--draft", "none", "--no-cache") as server:
        expected = [completed(server, prompt) for prompt in PROMPTS]
    with Server(checkpoint, *FP8, "--prefill-chunk", 40) as server, ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda prompt: completed(server, prompt), PROMPTS)) == expected


@pytest.mark.usefixtures("exact")
def test_layers_may_be_on_the_cpu(checkpoint):
    with Server(checkpoint, *FP8, "--gpu-layers", 4) as server:
        reply = server.call("/v1/chat/completions", QUESTION)
    assert reply["system_fingerprint"].startswith("split-")
    assert reply["lossy"] == ["arithmetic=fp8"]


def test_other_kernels_refuse_it(checkpoint):
    flags = ("--device", DEVICE, *(("--kernels", "portable") if DEVICE.startswith("cuda") else ()))
    result = run_hearth("serve", checkpoint, "--port", 0, *FP8, *flags)
    assert result.returncode != 0
    assert "--arithmetic fp8 needs CUDA's Hopper kernels" in result.stderr


def test_other_checkpoints_refuse_it():
    result = run_hearth("serve", KINDLING_GGUF, "--port", 0, "--device", "cpu", *FP8)
    assert result.returncode != 0
    assert "--arithmetic fp8 needs an FP8 checkpoint" in result.stderr
