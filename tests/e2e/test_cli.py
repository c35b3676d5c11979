"""The command line, and the verbs `info` and `run`."""

import json
import os
import pty
import re
import select
import subprocess
import sys

import pytest
from harness import (
    BINARY,
    KINDLING_GGUF,
    KINDLING_MLX,
    TIMEOUT,
    backend_flags,
    private_environment,
    run_hearth,
    synthetic_model,
)
from pictures import picture, saved
from seeing_kindling import write_seeing_kindling

COUNT = "Kindling, count from 3 to 7."
RUN = ["run", KINDLING_GGUF, *backend_flags(), "--temperature", "0"]


@pytest.mark.parametrize("verb", ["serve", "run", "launch", "pull", "info", "bench"])
def test_each_verb_has_help(verb):
    result = run_hearth(verb, "--help")
    assert result.returncode == 0
    assert result.stdout.startswith(f"Usage: hearth {verb} ")
    assert f"\n  {verb} " in run_hearth("--help").stdout


def test_version():
    assert re.fullmatch(r"hearth \d+\.\d+\.\d+\n", run_hearth("--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage: hearth VERB"),
        (["sevre"], "did you mean serve?"),
        (["run", "m", "--treads", "2"], "did you mean --threads?"),
        (["info"], "MODEL is missing"),
    ],
)
def test_usage_errors(arguments, message):
    result = run_hearth(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(("model", "main_type"), [(KINDLING_GGUF, "Q4_K"), (KINDLING_MLX, "MLX")], ids=["gguf", "mlx"])
def test_info(model, main_type):
    info = json.loads(run_hearth("info", model, "--json").stdout)
    assert (info["family"], info["attention_layers"], info["delta_layers"]) == ("qwen3.5", 2, 6)
    assert info["kv_bytes_per_token"] == 4096
    assert sum(info["type_bytes"].values()) == info["weight_bytes"]
    text = run_hearth("info", model).stdout
    assert main_type in text and "4 query and 2 KV heads of 256; 4.0 KiB a token" in text


def test_info_on_windows_and_experts(tmp_path):
    model = synthetic_model("small-gemma-shared", tmp_path)
    info = json.loads(run_hearth("info", model, "--json").stdout)
    assert (info["attention_layers"], info["window_layers"], info["shared_kv_layers"], info["window"]) == (1, 2, 3, 40)
    assert "3 more layers store none" in run_hearth("info", model).stdout
    assert "4 layers; 4 of 16 chosen" in run_hearth("info", synthetic_model("small-moe", tmp_path)).stdout


@pytest.mark.parametrize("verb", ["info", "run"])
def test_a_cut_file_is_named(tmp_path, verb):
    path = tmp_path / "cut.gguf"
    path.write_bytes(KINDLING_GGUF.read_bytes()[:1_000_000])
    result = run_hearth(verb, path, stdin="Hello")
    assert result.returncode == 1
    assert str(path) in result.stderr


def test_run_prints_only_the_answer_on_standard_output():
    result = run_hearth(*RUN, COUNT)
    assert (result.returncode, result.stdout) == (0, "3, 4, 5, 6, 7.\n")
    assert result.stderr.strip() and "\x1b" not in result.stderr


def test_run_joins_a_system_message_a_prompt_and_piped_input():
    result = run_hearth(*RUN, "--no-thinking", "--stats", "--system", "Be brief.", "Hello.", stdin=COUNT)
    assert result.stdout == "3, 4, 5, 6, 7.\n"
    assert re.fullmatch(r"\[prompt: \d+ tokens.*\]\n", result.stderr)


def test_run_repeats_a_seeded_reply():
    def improvise(seed):
        flags = ["--no-thinking", "--temperature=1", "--max-tokens=24", "--seed", seed]
        return run_hearth(*RUN, *flags, "Kindling, improvise.").stdout

    assert improvise(1) == improvise(1) != improvise(2)


def test_run_refuses_what_it_cannot_answer():
    assert "the input is empty" in run_hearth(*RUN).stderr
    result = run_hearth(*RUN, "--context", "64", stdin="word " * 200)
    assert result.returncode == 1
    assert "prompt is too long" in result.stderr


class Terminal:
    """A program on a pseudo-terminal that is its controlling one, so that Ctrl-C is a signal."""

    def __init__(self, arguments, home):
        self.keyboard, screen = pty.openpty()
        adopt = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        command = [sys.executable, "-c", adopt, BINARY, *arguments]
        environment = private_environment(home, {"TERM": "xterm", "NO_COLOR": ""})
        self.process = subprocess.Popen(command, stdin=screen, env=environment)
        os.close(screen)
        self.unread = b""

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def read_until(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.keyboard], [], [], TIMEOUT)[0], self.unread
            self.unread += os.read(self.keyboard, 4096)
        before, self.unread = self.unread.split(text.encode(), 1)
        return before.decode()

    def ask(self, text):
        self.type(text + "\n")
        return self.read_until("\n> ")


@pytest.fixture
def terminal(tmp_path):
    running = Terminal(RUN, tmp_path)
    try:
        running.read_until("\n> ")
        yield running
        running.type("/exit\n")
        assert running.process.wait(TIMEOUT) == 0
    finally:
        running.process.kill()
        os.close(running.keyboard)


def test_a_chat_remembers_until_it_is_cleared(terminal):
    first = terminal.ask("The code word for falcon is marble. \\\n" + COUNT)
    assert "\x1b[2m" in first and "\n3, 4, 5, 6, 7." in first
    assert "marble" in terminal.ask("Kindling, recall falcon.")
    terminal.ask("/clear")
    terminal.type("Kindling, recall falcon.\n")
    assert "marble" not in terminal.read_until("\n> ")


def test_a_chat_takes_an_image_that_was_dropped_on_it(tmp_path):
    (tmp_path / "a b.png").write_bytes(saved(picture(size=(256, 256))))
    model, _ = write_seeing_kindling(tmp_path)
    chat = Terminal(["run", model, "--max-tokens", "1", "--stats", *backend_flags()], tmp_path)
    try:
        chat.read_until("\n> ")
        assert "No such file" in chat.ask("/image absent.png")
        for path in f"'{tmp_path}/a b.png'", "~/a\\ b.png":
            chat.ask(f"/image {path} ")
        assert 128 < int(re.search(r"prompt: (\d+)", chat.ask("Look."))[1]) < 192
    finally:
        chat.process.kill()
        os.close(chat.keyboard)


def test_ctrl_c_stops_the_reply_and_not_the_chat(terminal):
    terminal.type("Kindling, count from 1 to 999.\n")
    terminal.read_until("1, 2, 3")
    terminal.type("\x03")
    assert "998" not in terminal.read_until("\n> ")
    assert "3, 4, 5, 6, 7." in terminal.ask(COUNT)
