"""Models that are spread over several devices, or are larger than their memory."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BINARY, DEVICE, KINDLING_GGUF, ON_GPU, Server, run_hearth, synthetic_model

FIRST = re.split("[=,]", DEVICE)[0]
ON_CUDA = FIRST.startswith("cuda")
F16 = ("--arithmetic", "f16") if ON_CUDA else ()
MIB = 1 << 20
TEXT = random.Random(0).choices(range(300, 4000), k=120) * 3
PROMPTS = [TEXT[:3], TEXT[1:130], TEXT]


def completed(server, prompt):
    reply = server.complete(prompt, logprobs=5, temperature=1, seed=len(prompt), max_tokens=12, ignore_eos=True)
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def replies(server):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return [reply for reply, _ in pool.map(lambda prompt: completed(server, prompt), PROMPTS)]


def plan_of(server):
    return server.get("/memory").json()["models"][0]["plan"]


def described(model, *flags):
    return json.loads(run_hearth("info", model, "--json", "--device", FIRST, *flags).stdout)


@pytest.mark.parametrize(
    ("shape", "flags", "words"),
    [
        (None, ["--device", f"{FIRST}=5,cpu=3"], "layers 0-2 on cpu; layers 3-7 on"),
        ("small-moe", ["--device", f"{FIRST},cpu", "--cpu-experts", 3], "the experts of layers 0-2 on cpu"),
        ("small-nemotron-moe", ["--device", f"{FIRST}=1,cpu=1"], "on cpu; layers"),
    ],
    ids=["layers", "experts", "mamba"],
)
def test_a_split_model_keeps_its_bits_and_its_own_cache(tmp_path, shape, flags, words):
    model = synthetic_model(shape, tmp_path) if shape else KINDLING_GGUF
    with Server(model, *flags, "--draft", "none", "--prefill-chunk", 37, "--threads", 1, "--no-cache") as server:
        expected = [completed(server, prompt)[0] for prompt in PROMPTS]
        assert words in plan_of(server)["placement"]
        assert words in server.log
    with Server(model, *flags, "--draft-width", 3, home=tmp_path) as server:
        assert replies(server) == expected
    with Server(model, *flags, home=tmp_path) as server:
        assert completed(server, TEXT) == (expected[-1], len(TEXT) - 1)
    with Server(model, "--device", FIRST, home=tmp_path) as server:
        whole, cached = completed(server, TEXT)
        assert cached == 0
        assert ON_GPU or whole == expected[-1]


def test_a_mixture_runs_in_half_its_size_with_the_same_bits(tmp_path):
    model = synthetic_model("many-experts", tmp_path)
    half = model.stat().st_size // 2
    with Server(model, "--device", "cpu", "--no-cache") as server:
        expected = replies(server)
        assert plan_of(server)["streamed_expert_layers"] == 0
    with Server(model, "--device", "cpu", "--memory", half) as server:
        assert replies(server) == expected
        assert "stream from disk" in plan_of(server)["placement"]
        peak = server.peak_bytes()
    assert peak <= half or re.search(rb"__[at]san_init", BINARY.read_bytes())  # a sanitizer has memory of its own


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_experts_that_a_gpu_has_no_room_for_stream_to_it_with_the_same_bits(tmp_path):
    model = synthetic_model("many-experts", tmp_path)
    whole = described(model, *F16, "--context", "2k")["plan"]
    limit = whole["scratch"] + whole["weights"] * 3 // 4
    with Server(model, "--device", FIRST, *F16, "--no-cache") as server:
        expected = replies(server)
    with Server(model, "--device", FIRST, *F16, "--device-memory", limit, "--context", "2k") as server:
        assert replies(server) == expected
        plan = plan_of(server)
    assert "stream from RAM" in plan["placement"]
    assert plan["weights"] + plan["expert_cache"] + plan["scratch"] + plan["cache"] <= limit


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_cpu_takes_the_layers_that_a_gpu_has_no_room_for(tmp_path):
    model = synthetic_model("0.8B", tmp_path)
    flags = ("--prefill-chunk", 256, "--context", "2k", *F16)
    whole = described(model, *flags)["plan"]
    limit = whole["scratch"] + whole["weights"] * 7 // 8
    with Server(model, "--device", "auto", "--device-memory", limit, *flags) as server:
        assert len(completed(server, TEXT)[0]["token_ids"]) == 12
        gpu, *_, last = plan_of(server)["parts"]
    assert 0 < gpu["layers"] < 24
    assert last["first_layer"] == 0
    assert gpu["weights"] + gpu["scratch"] + gpu["cache"] <= limit


@pytest.mark.skipif(not ON_CUDA, reason="needs CUDA")
@pytest.mark.parametrize("shape", ["0.8B", "many-experts"])
def test_a_model_that_spills_keeps_its_bits_and_its_cache_in_any_memory(tmp_path, shape):
    model = synthetic_model(shape, tmp_path)
    flags = ("--device", f"{FIRST},cpu", "--threads", 3, "--prefill-chunk", 256, "--context", "2k")
    with Server(model, *flags, "--arithmetic", "int8", home=tmp_path) as server:
        expected = replies(server)
        assert plan_of(server)["spilled"] == 0
    whole = described(model, *flags, "--arithmetic", "int8")["plan"]
    for eighths, cache in ((6, ["--no-cache"]), (4, []), (2, ["--no-cache", "--draft-width", 3])):
        limit = whole["scratch"] + whole["weights"] * eighths // 8 + (96 * MIB if shape == "0.8B" else 0)
        with Server(model, *flags, "--arithmetic", "auto", "--device-memory", limit, *cache, home=tmp_path) as server:
            if not cache:
                assert completed(server, TEXT) == (expected[-1], len(TEXT) - 1)
            assert replies(server) == expected
            plan = plan_of(server)
        assert re.match("all layers on cuda.* RAM$", plan["placement"])
        assert plan["weights"] + plan["expert_cache"] + plan["scratch"] + plan["cache"] <= limit


def expert_bytes(server, kind):
    return float(re.search(rf'hearth_expert_bytes_total{{.*kind="{kind}".*}} (\S+)', server.get("/metrics").text)[1])


def share_missed(server):
    before = expert_bytes(server, "missed"), expert_bytes(server, "used")
    server.complete(TEXT[:1], max_tokens=2, temperature=0, ignore_eos=True)
    return (expert_bytes(server, "missed") - before[0]) / (expert_bytes(server, "used") - before[1])


@pytest.mark.skipif(not ON_CUDA, reason="needs CUDA")
def test_the_most_used_experts_are_on_the_gpu_after_a_restart(tmp_path):
    model = synthetic_model("many-experts", tmp_path)
    flags = ("--device", FIRST, "--arithmetic", "int8", "--experts", "stream", "--context", "2k", "--draft", "none")
    whole = described(model, *flags)["plan"]
    flags += ("--device-memory", whole["scratch"] + whole["weights"] * 3 // 4)
    with Server(model, *flags, home=tmp_path) as server:
        missed = [share_missed(server) for _ in range(8)]
    assert missed[0] > 0.2
    assert missed[-1] == 0
    with Server(model, *flags, home=tmp_path) as server:
        assert share_missed(server) == 0


@pytest.mark.parametrize("threads", [1, 16])
def test_an_mtp_layer_that_there_is_no_room_for_is_dropped_unless_it_was_asked_for(threads):
    device = ("--device", "cpu", "--threads", threads)

    def fits(size, draft):
        return described(KINDLING_GGUF, *device, "--memory", size, "--draft", draft)["fits"]

    too_small, enough = 32 * MIB, 128 * MIB
    while enough - too_small > MIB // 4:
        middle = (too_small + enough) // 2
        too_small, enough = (too_small, middle) if fits(middle, "lookup") else (middle, enough)
    assert not fits(enough, "mtp")
    with Server(KINDLING_GGUF, *device, "--memory", enough) as server:
        assert plan_of(server)["drafter"] == 0
        assert "no room for the MTP layer" in server.log


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--arithmetic", "f16"),
        ("--cpu-experts", 2),
        ("--experts", "cpu"),
        ("--sparse-keep", 0.5),
        ("--sparse-threshold", 99),
    ],
)
def test_a_flag_that_has_nothing_to_act_on_is_named(flag, value):
    with Server(KINDLING_GGUF, "--device", "cpu", flag, value) as server:
        assert re.search(f"warning: .*{flag} .*do nothing", server.log)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "cpu,cuda"], "the CPU comes after the GPUs"),
        (["--device", "cpu=1,cpu=1", "--memory", "40M"], "Raise --memory"),
    ],
)
def test_a_placement_that_cannot_be_had_is_refused(flags, words):
    result = run_hearth("serve", KINDLING_GGUF, "--port", 0, *flags)
    assert result.returncode != 0
    assert words in result.stderr
