"""A portable GPU's first start: the self-test and every way down from it, `auto`, and the pipelines.

It needs a lavapipe with matrices as the only Vulkan device, as tools/with_lavapipe.sh gives. faulty_loader.c plants the
faults, and disguises that device as others.
"""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import requests
from encoder_files import write_encoder
from harness import BINARY, KINDLING_GGUF, TIMEOUT, Server, private_environment

SETS = ["matrix", "staged", "fma"]
ONLY_FMA = "matrix:refuse staged:refuse"
INTEGRATED = "identify:integrated race:integrated race:idle main:integrated main:idle"
NUMBERED = ("--device", "vulkan:0", "--kernels", "auto")
AUTO = ("--device", "auto", "--kernels", "auto")


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    source = Path(__file__).with_name("faulty_loader.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", folder / "libvulkan.so.1", source], check=True)
    ctypes.CDLL("libvulkan.so.1")
    return {
        "REAL_LOADER": re.search(r"/\S*/libvulkan\.so\S*", Path("/proc/self/maps").read_text())[0],
        "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}",
        "VK_INSTANCE_LAYERS": "",  # the faults are not valid Vulkan
        "CUDA_VISIBLE_DEVICES": "",
        # lavapipe's compiler would take most of the time, so it does not optimise, and compiles each kernel once.
        "GALLIVM_PERF": "nopt",
        "MESA_SHADER_CACHE_DIR": str(folder / "mesa"),
    }


class Machine:
    """Its runs share the user's folders."""

    def __init__(self, loader, home):
        self.loader, self.home = loader, home

    def run(self, verb, plant, *flags, binary=BINARY):
        environment = private_environment(self.home, {**self.loader, "PLANT": plant})
        command = [binary, verb, KINDLING_GGUF, *map(str, flags)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT, check=False)

    def serve(self, plant, *flags):
        environment = {**self.loader, "PLANT": plant}
        return Server(KINDLING_GGUF, "--cache-min-free", 0, *flags, home=self.home, env=environment)


def trials(log):
    return [place for place in re.findall(r"loader: in (\w+)", log) if place not in ("main", "identify")]


def failures(log):
    return dict(re.findall(r"warning: vulkan:0: the (\w+) kernels are not used, .*? failed: (.*)", log))


@pytest.fixture
def machine(loader, tmp_path):
    return Machine(loader, tmp_path)


def test_wrong_kernels_step_down_to_a_set_that_passes_and_that_is_remembered(machine):
    with machine.serve("matrix:garble staged:crash", *NUMBERED) as first:
        assert "(vulkan:0), fma kernels" in first.log
    assert trials(first.log) == SETS
    assert failures(first.log) == {
        "matrix": "the embedding differs from the CPU's by 100%",
        "staged": "it crashed with signal 11",
    }
    with machine.serve("", *NUMBERED) as second:
        assert "(vulkan:0), fma kernels" in second.log
    assert (trials(second.log), failures(second.log)) == ([], failures(first.log))


def test_when_no_set_passes_auto_takes_the_cpu_and_a_named_device_fails(machine):
    plant = "identify:discrete matrix:refuse staged:hang fma:drift"
    with machine.serve(plant, *AUTO) as server:
        assert server.chat("Hello", max_tokens=3)["usage"]["completion_tokens"] == 3
    assert "warning: using the CPU: no kernels pass the self-test on vulkan:0" in server.log
    found = failures(server.log)
    assert "the GPU failed to compile a kernel" in found["matrix"]
    assert found["staged"] == "it hung, and was ended after 90 s"
    assert found["fma"] == "the matmul has other bits with a row count of 1 than with 144"
    result = machine.run("info", plant, *NUMBERED)
    assert (result.returncode, trials(result.stderr)) == (1, [])
    assert "no kernels pass" in result.stderr and "--device cpu needs no GPU" in result.stderr


def test_another_driver_or_build_or_a_damaged_memory_is_tested_again(machine, tmp_path):
    def tried(more="", **options):
        return trials(machine.run("info", f"{ONLY_FMA} fma:refuse {more}", *NUMBERED, **options).stderr)

    assert (tried(), tried()) == (SETS, [])
    (memo,) = tmp_path.glob("cache/hearth/kernels/*.self-test")
    content = bytearray(memo.read_bytes())
    content[len(content) // 2] ^= 1
    memo.write_bytes(content)
    assert tried() == SETS
    assert tried("identify:updated") == SETS
    assert tried("identify:updated", binary=shutil.copy(BINARY, tmp_path)) == SETS


def test_a_lack_of_memory_is_not_held_against_the_kernels(machine):
    for _ in range(2):
        result = machine.run("info", "matrix:full", *NUMBERED)
        assert (result.returncode, trials(result.stderr)) == (1, ["matrix"])
        assert "could not run" in result.stderr


def test_a_named_set_is_not_tested(machine):
    result = machine.run("info", "fma:crash", "--device", "vulkan:0", "--kernels", "fma")
    assert (result.returncode, trials(result.stderr)) == (0, [])


@pytest.mark.parametrize(
    ("plant", "cause"),
    [("", "only a software device"), ("identify:crash", "the driver of vulkan:0 cannot be opened: it crashed")],
)
def test_auto_says_why_it_passes_over_a_device(machine, plant, cause):
    with machine.serve(plant, *AUTO) as server:
        assert re.search(f"using the CPU: .*{cause}", server.log)
    assert re.findall(r"loader: in (\w+)", server.log) == ["main", "identify"]
    assert cause in machine.run("info", plant, "--device", "vulkan").stderr


def test_an_integrated_gpu_that_loses_to_the_cpu_is_used_only_by_name(machine):
    plant = f"{ONLY_FMA} {INTEGRATED} race:slow"
    with machine.serve(plant, *AUTO) as server:
        assert "using the CPU: the integrated GPU is slower than the CPU; --device vulkan:0" in server.log
    assert trials(server.log) == [*SETS, "race"]
    again = machine.run("info", plant, *AUTO)
    assert "slower than the CPU" in again.stdout and trials(again.stderr) == []
    with machine.serve(plant, "--device", "vulkan", "--kernels", "auto") as server:
        assert "(vulkan:0), fma kernels" in server.log


def test_an_integrated_gpu_that_wins_has_its_pipelines_compiled_ahead_and_kept(machine):
    with machine.serve(f"{ONLY_FMA} {INTEGRATED} main:stall", *AUTO) as server:
        assert "(vulkan:0), fma kernels" in server.log
        assert re.search(r"compiling the model's kernels for llvmpipe.*: \d+ of \d+", server.log)
        for length in (1, 3, 20, 70, 1500):
            server.complete([300 + length] * length, max_tokens=20, ignore_eos=True)
    at_start, later = server.log.split("ready at")
    assert "loader: a pipeline" in at_start and "loader: a pipeline" not in later
    assert "main is given a cache" not in server.log
    with machine.serve(INTEGRATED, *AUTO) as server:
        assert "main is given a cache" in server.log and trials(server.log) == []


def test_a_new_driver_has_conversations_computed_again(machine):
    flags = ("--device", "vulkan:0", "--kernels", "fma")
    prompt = list(range(300, 400))
    with machine.serve("main:idle", *flags) as server:
        server.complete(prompt, max_tokens=1)
    with machine.serve("main:idle main:updated", *flags) as server:
        server.wait_for_log("the arithmetic has changed, so 100 tokens of a conversation are computed again")


def test_the_doctor_repeats_the_self_test_and_times_the_kernels(machine):
    assert machine.run("info", f"{ONLY_FMA} fma:refuse", *NUMBERED).returncode == 1
    result = machine.run("doctor", f"{ONLY_FMA} main:idle main:slow", *NUMBERED, "--depth", 64, "--draft", "none")
    for line in (
        r"WARNING +self-test +vulkan:0, matrix kernels: .*failed to compile",
        r"ok +self-test +vulkan:0, fma kernels: equal bits, and within \d\.\d% of the CPU",
        r"kernels +their shares of [\d.]+ GB/s",
        r"ok +matmul +1 row [\d.]+%, 8 rows [\d.]+%, 16 rows [\d.]+%, 512 rows [\d.]+ TFLOP/s",
        *(rf"ok +{name} +1 row " for name in ("experts", "delta rule", "attention at 2k")),
    ):
        assert re.search(f"^{line}", result.stdout, re.M), result.stdout + result.stderr
    assert machine.run("info", "", *NUMBERED).returncode == 0


def test_a_server_of_one_encoder_exits_when_its_device_is_lost(loader, tmp_path):
    write_encoder(tmp_path / "embedder")
    environment = {**loader, "PLANT": "main:idle main:lost"}
    server = Server(tmp_path / "embedder", "--device", "vulkan:0", "--kernels", "fma", env=environment)
    try:
        with contextlib.suppress(requests.ConnectionError):
            assert server.post("/v1/embeddings", {"input": "a cat"}).status_code == 503
        assert server.process.wait(TIMEOUT) == 1
    finally:
        server.process.kill()
