"""Starting and stopping `hearth serve`."""

import json
import shutil
import signal
import socket

import pytest
from harness import KINDLING_GGUF, KINDLING_MLX, Server, backend_flags, run_hearth, sse_events, user


def failure_of(model, *flags):
    result = run_hearth("serve", model, "--port", 0, *backend_flags(*flags), *flags)
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize("size", [0, 10, 5000, -1000])
def test_a_cut_model_file_is_named(tmp_path, size):
    path = tmp_path / "cut.gguf"
    path.write_bytes(KINDLING_GGUF.read_bytes()[:size])
    assert str(path) in failure_of(path)


def test_a_foreign_or_missing_model_file_is_named(tmp_path):
    path = tmp_path / "page.gguf"
    assert str(path) in failure_of(path)
    path.write_text("<html>Not found</html>" * 100)
    assert str(path) in failure_of(path)


def test_an_unknown_family_is_named(tmp_path):
    path = tmp_path / "other.gguf"
    path.write_bytes(KINDLING_GGUF.read_bytes().replace(b"qwen35", b"wombat", 1))
    assert "wombat" in failure_of(path)


def test_cut_safetensors_are_named(tmp_path):
    weights = shutil.copytree(KINDLING_MLX, tmp_path / "cut", copy_function=shutil.copyfile) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert str(weights) in failure_of(weights.parent)


def test_a_bad_template_file_is_named(tmp_path):
    path = tmp_path / "broken.jinja"
    assert str(path) in failure_of(KINDLING_GGUF, "--chat-template", path)
    path.write_text("{% if %}")
    assert str(path) in failure_of(KINDLING_GGUF, "--chat-template", path)


@pytest.mark.parametrize("flag", ["--device", "--kernels"])
def test_an_unknown_back_end_is_named(flag):
    assert "abacus" in failure_of(KINDLING_GGUF, flag, "abacus")


def test_a_port_in_use_fails_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in failure_of(tmp_path / "absent.gguf", "--port", port)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_open_streams_with_an_error_and_exits_cleanly(number):
    body = {"messages": [user("Kindling, improvise.")], "ignore_eos": True, "stream": True}
    with Server() as server, server.connect(), server.post("/v1/chat/completions", body, stream=True) as response:
        assert "listening on http://127.0.0.1:" in server.log
        server.process.send_signal(number)
        *_, (_, last) = sse_events(response)
        assert json.loads(last)["error"]["message"] == "the server is stopping"
        assert server.process.wait(60) == 0
