"""hearth doctor."""

import re
import signal
import subprocess

from harness import BINARY, DEVICE, KINDLING_GGUF, KINDLING_MLX, TIMEOUT, backend_flags, private_environment, run_hearth


def doctor(model, folder, *flags):
    result = run_hearth("doctor", model, "--cache-dir", folder, *backend_flags(), *flags)
    verdicts = re.findall(r"^(ok|skipped|WARNING|FAILED) +(.+?)  ", result.stdout, re.M)
    return result, {check: verdict for verdict, check in verdicts}


def test_a_sound_machine_passes_and_nothing_private_is_printed_or_left(tmp_path):
    model = tmp_path / "private-name.gguf"
    model.symlink_to(KINDLING_GGUF)
    result, verdicts = doctor(model, tmp_path / "cache", "--depth", "64,300")
    assert result.returncode == 0, result.stdout + result.stderr
    exact = ["drafted = plain", "batched = alone", "resumed = fresh", "restarted = fresh"]
    assert [verdicts[check] for check in exact] == ["ok"] * 4
    assert verdicts.pop("reads prose") == verdicts.pop("reads code") == "skipped"  # since the model is so small
    kernels = {"self-test", "matmul", "experts", "delta rule", *(f"attention at {n}k" for n in (2, 16, 128))}
    checks = set(verdicts) - kernels if DEVICE.startswith(("vulkan", "metal")) else set(verdicts)
    assert checks == {*exact, "memory", "disk", "bandwidth", "speed at 64", "speed at 300"}
    assert "private-name" not in result.stdout and tmp_path.name not in result.stdout
    assert list((tmp_path / "cache").iterdir()) == []


def test_what_cannot_be_checked_is_not_called_ok(tmp_path):
    result, verdicts = doctor(KINDLING_MLX, tmp_path, "--parallel", 1, "--draft", "none", "--depth", 64)
    assert result.returncode == 0, result.stdout + result.stderr
    assert verdicts["drafted = plain"] == verdicts["batched = alone"] == "skipped"


def test_a_failure_names_its_files_only_on_standard_error(tmp_path):
    broken = tmp_path / "private-name.gguf"
    broken.write_bytes(KINDLING_GGUF.read_bytes()[:1000])
    for model, folder, check in ((broken, tmp_path, "load"), (KINDLING_GGUF, broken / "cache", "disk")):
        result, verdicts = doctor(model, folder)
        assert (result.returncode, verdicts) == (1, {check: "FAILED"})
        assert "private-name" in result.stderr and "private-name" not in result.stdout


def test_an_interrupt_removes_the_folder(tmp_path):
    command = [BINARY, "doctor", KINDLING_GGUF, "--cache-dir", tmp_path / "disk", *backend_flags()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=private_environment(tmp_path)) as process:
        next(line for line in process.stdout if line.startswith("device"))
        assert len(list((tmp_path / "disk").iterdir())) == 1
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT) == -signal.SIGINT
    assert list((tmp_path / "disk").iterdir()) == []
