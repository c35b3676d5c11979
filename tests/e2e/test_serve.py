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


ENDLESS = {"messages": [user("Kindling, improvise.")], "ignore_eos": True, "stream": True}


@pytest.mark.parametrize(
    ("signals", "flags"),
    [([signal.SIGINT], []), ([signal.SIGTERM] * 2, []), ([signal.SIGTERM], ["--drain-timeout", 0.1])],
)
def test_a_stop_that_cancels_ends_open_streams_with_an_error_and_exits_cleanly(signals, flags):
    with (
        Server(KINDLING_GGUF, *flags) as server,
        server.connect(),
        server.post("/v1/chat/completions", ENDLESS, stream=True) as response,
    ):
        assert "listening on http://127.0.0.1:" in server.log
        for number in signals:
            server.process.send_signal(number)
            server.wait_for_log("stopping on")
        *_, (_, last) = sse_events(response)
        assert json.loads(last)["error"]["message"] == "the server is stopping"
        assert server.process.wait(60) == 0


def test_sigterm_lets_a_request_finish_and_writes_the_cache(tmp_path):
    body = {**ENDLESS, "max_tokens": 600}
    with Server(home=tmp_path) as server, server.post("/v1/chat/completions", body, stream=True) as response:
        server.process.send_signal(signal.SIGTERM)
        *_, (_, last_chunk), (_, done) = sse_events(response)
        assert (json.loads(last_chunk)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.process.wait(60) == 0
    with Server(home=tmp_path) as server:
        assert server.chat(ENDLESS["messages"], max_tokens=1)["cache"]["tier"] == "disk"
