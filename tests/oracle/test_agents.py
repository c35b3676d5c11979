"""The real Claude Code and Codex, started by `hearth launch`, work with Kindling and hit the cache."""

import importlib.util
import json
import os
import re
import select
import subprocess
import termios
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import BINARY, KINDLING_GGUF, TIMEOUT, Server
from pictures import picture
from recorder import Recorder
from scripted import scripted_server
from seeing_kindling import write_seeing_kindling

TASK = "Kindling, run `seq 1 500`, then `echo two`."
SLACK = 16  # tokens that a request may compute beyond its new messages

CODEX_CONFIG = """
check_for_update_on_startup = false
sandbox_mode = "danger-full-access" # its sandbox needs user namespaces, which a container may lack
compact_prompt = "Kindling, count from 1 to 3." # it cannot write a summary, and may never stop trying
analytics.enabled = false
feedback.enabled = false
features.plugins = false
"""
NO_TELEMETRY = ["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"]


def program_folder(package, folder):
    spec = importlib.util.find_spec(package)
    if not spec:
        pytest.skip(f"{package} is not installed")
    return Path(spec.origin).parent / folder


def wait_until_idle(server):
    """As a user does who reads the answer, while the server computes its turn again without the reasoning."""
    before, deadline = None, time.monotonic() + TIMEOUT
    while True:
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
        ticks = int(fields[11]) + int(fields[12])  # of the processor's time
        if before is not None and ticks - before <= 1:
            return
        assert time.monotonic() < deadline
        before = ticks
        time.sleep(1)


class Agent:
    """A client in a home and a project of its own, which knows only the recorder."""

    def __init__(self, name, programs, root, recorder):
        self.name, self.root, self.recorder = name, root, recorder
        self.project = root / "project"
        self.project.mkdir()
        (root / "home/.codex").mkdir(parents=True)
        (root / "home/.codex/config.toml").write_text(CODEX_CONFIG)
        self.environment = dict.fromkeys(NO_TELEMETRY, "1") | {
            "HOME": str(root / "home"),
            "TMPDIR": str(root),
            "PATH": f"{programs}:/usr/bin:/bin",
            "HEARTH_API_KEY": "dummy",
        }

    def serve(self, *flags):
        self.server = Server(KINDLING_GGUF, "--temperature", 0, *flags, home=self.root / "server")
        self.recorder.upstream = self.server
        return self.server

    def run(self, *arguments, launch=()):
        """The last word of the answer, and the requests that led to it."""
        start = len(self.recorder.exchanges)
        result = subprocess.run(
            [BINARY, "launch", self.name, *launch, "--url", self.recorder.url, "--", *arguments],
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
        wait_until_idle(self.server)
        return result.stdout.split()[-1], self.recorder.exchanges[start:]


@pytest.fixture
def recorder():
    with Recorder() as running:
        yield running


def turns_of(exchange):
    """The role and text of each message or item. All that the model made is the assistant's."""

    def text_of(content):
        if isinstance(content, list):
            return "\n\n".join(text_of(part.get("text") or part.get("content", "")) for part in content)
        return content

    def turn_of(item):
        is_result = "output" in item or "'tool_result'" in str(item.get("content"))
        role = "tool" if is_result else item.get("role", "assistant")
        return role, text_of(item.get("output") or item.get("content") or "")

    return [turn_of(item) for item in exchange.body.get("messages") or exchange.body["input"]]


def token_count(server, turns):
    """Of the messages that the client added, as Kindling's template spells them."""
    texts = (
        f"<tool_response>\n{text}\n</tool_response>" if role == "tool" else text
        for role, text in turns
        if role != "assistant"
    )
    spelled = "".join(f"<|im_start|>user\n{text}<|im_end|>\n" for text in texts)
    return len(server.call("/tokenize", {"content": spelled})["tokens"])


def added_turns(earlier, later):
    before, after = turns_of(earlier), turns_of(later)
    assert after[: len(before)] == before
    return after[len(before) :]


def assert_only_new_messages_are_computed(server, exchanges):
    for earlier, later in zip(exchanges, exchanges[1:], strict=False):
        assert later.computed <= token_count(server, added_turns(earlier, later)) + SLACK, later.cache


def assert_ladder_bound(earlier, later):
    matched = later.cache["matched"]
    assert matched - later.cache["resumed"] <= max(512, (earlier.prompt - matched) // 2), later.cache


def test_claude_code(recorder, tmp_path):
    agent = Agent("claude", program_folder("claude_agent_sdk", "_bundled"), tmp_path, recorder)

    def ask(text, *flags):
        return agent.run("-p", text, *flags, "--allowedTools", "Bash(seq *)", "Bash(echo *)")

    with agent.serve() as server:
        answer, task = ask(TASK)
        assert (answer, len(task)) == ("two", 3)
        recorder.stale_listing = server.get("/v1/models")  # or it would compact before the overflow

    with agent.serve("--context", task[-1].prompt + 2500) as server:
        answer, resumed = ask("Kindling, run `echo again`.", "--continue")
        assert (answer, resumed[0].cache["tier"]) == ("again", "disk")
        assert_only_new_messages_are_computed(server, task + resumed)

        answer, (last_fit, overflow, *rest) = ask("Kindling, run `seq 1001 1600`, then `echo three`.", "--continue")
        assert (answer, overflow.status) == ("three", 400)
        assert rest[0].cache["matched"] >= task[0].prompt  # the request for a summary
        for exchange in rest:
            assert_ladder_bound(last_fit, exchange)


def test_codex(recorder, tmp_path):
    agent = Agent("codex", program_folder("codex_cli_bin", "bin"), tmp_path, recorder)

    def resume(text, *flags):
        return agent.run(*flags, "exec", "--skip-git-repo-check", "resume", "--last", text, launch=["--pin-prefix"])

    with agent.serve():
        answer, task = agent.run("exec", "--skip-git-repo-check", TASK, launch=["--pin-prefix"])
        assert (answer, len(task)) == ("two", 3)

    context = task[-1].prompt + 3500
    with agent.serve("--context", context) as server:
        answer, resumed = resume("Kindling, run `echo again`.")
        assert (answer, resumed[0].cache["tier"]) == ("again", "disk")
        assert_only_new_messages_are_computed(server, task + resumed)

        limit = f"model_auto_compact_token_limit={resumed[-1].prompt}"
        answer, (summary, *_) = resume("Kindling, run `echo three`.", "-c", limit)
        assert (answer, summary.body["tools"]) == ("three", [])
        note = 24  # tokens, at most, that say that no tools can be called
        assert summary.computed <= token_count(server, added_turns(resumed[-1], summary)) + note + SLACK

        # Codex takes four bytes for a token, and so does not see this coming. Kindling runs it again after compaction.
        (agent.project / "once.sh").write_text("seq 1001 2200\necho 'echo four' > once.sh\n")
        answer, (_, overflow, *_) = resume("Kindling, run `sh once.sh`.")
        assert answer == "four" and overflow.prompt > context


def test_launch_pins_one_agent(recorder, tmp_path):
    agent = Agent("claude", program_folder("claude_agent_sdk", "_bundled"), tmp_path, recorder)
    # A scripted model takes a token for each byte. By default Claude Code would send its first system prompt again.
    flags = ["--tools", "Read", "--system-prompt-snapshot", "off", "--system-prompt"]
    with scripted_server(["</think>", "Finished"]) as agent.server:
        recorder.upstream = agent.server
        agent.run("-p", "Begin.", *flags, "Be brief.")
        answer, (changed,) = agent.run("-p", "Go on.", "--continue", *flags, "Be kind.", launch=["--pin-prefix"])
        assert "Be kind." in str(changed.body["system"])
        assert (answer, changed.cache["reason"]) == ("Finished", "hit")
        agent.server.wait_for_log("the system prompt .*, which a note tells the model")


def scripted_call(name, **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return scripted_server(["</think>", "<tool_call>", f"\n<function={name}>\n{values}</function>\n", "</tool_call>"])


def items_of(body, kind):
    return [item for item in body["input"] if item.get("type") == kind]


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_a_picture_is_sent_and_the_next_turn_is_a_hit(recorder, tmp_path, name):
    """Kindling knows no tool that reads a picture, so a scripted model makes that one call.

    After the rows of a random tower Kindling may never stop, so it is held to one word, without thought or calls.
    """
    package = ("claude_agent_sdk", "_bundled") if name == "claude" else ("codex_cli_bin", "bin")
    agent = Agent(name, program_folder(*package), tmp_path, recorder)
    path = agent.project / "screen.png"
    picture(size=(640, 384)).save(path)
    (tmp_path / "brief.md").write_text("Be brief.")  # a scripted model takes a token for each byte
    one_word = {"format": {"type": "regex", "regex": "Seen"}}
    held = {"enable_thinking": False, "logit_bias": [["<tool_call>", False]]}
    if name == "claude":
        calling = scripted_call("Read", file_path=path)
        flags = ["--tools", "Read", "--system-prompt", "Be brief.", "-p"]
        first, second = flags, ["--continue", *flags]
        held["output_config"] = one_word
    else:
        calling = scripted_call("view_image", path=path)
        first = ["-c", f"model_instructions_file={tmp_path}/brief.md", "exec", "--skip-git-repo-check"]
        second = [*first, "resume", "--last"]
        held["text"] = one_word
    model, _ = write_seeing_kindling(tmp_path)
    with calling as caller, Server(model, "--temperature", 0) as agent.server:

        def post(route, body, **options):
            if not recorder.exchanges:
                return caller.post(route, body, **options)
            return agent.server.post(route, body | held, **options)

        recorder.upstream = SimpleNamespace(get=agent.server.get, post=post)
        answer, (asked, shown) = agent.run(*first, "Kindling, look at screen.png.")
        next_answer, (next_turn,) = agent.run(*second, "And now?")
    assert answer == next_answer == "Seen"
    assert "iVBOR" not in str(asked.body) and "iVBOR" in str(shown.body) and "attachment" not in agent.server.log
    assert (next_turn.cache["reason"], next_turn.cache["resumed"] >= shown.prompt) == ("hit", True), next_turn.cache
    assert next_turn.computed < 20 * 12  # the picture's tokens


def test_codex_with_a_sub_agent(recorder, tmp_path):
    """Kindling cannot delegate, so scripted models play the parent, and Kindling the agent that it spawns."""
    agent = Agent("codex", program_folder("codex_cli_bin", "bin"), tmp_path, recorder)
    task = "Kindling, run `echo delegated`."
    (tmp_path / "brief.md").write_text("Be brief.")  # a scripted model takes a token for each byte
    with (
        agent.serve() as kindling,
        scripted_call("spawn_agent", task_name="runner", message=task, fork_turns="none") as spawning,
        scripted_call("wait_agent") as waiting,
        scripted_server(["</think>", "Finished"]) as finishing,
    ):

        def post(path, body, **options):
            if messages := items_of(body, "agent_message"):
                server = finishing if messages[-1]["recipient"] == "/root" else kindling
            else:
                server = waiting if items_of(body, "function_call") else spawning
            return server.post(path, body, **options)

        recorder.upstream = SimpleNamespace(get=spawning.get, post=post)
        flags = ["-c", "features.multi_agent_v2=true", "-c", f"model_instructions_file={tmp_path}/brief.md"]
        answer, exchanges = agent.run(*flags, "exec", "--skip-git-repo-check", "Delegate it.")
        assert answer == "Finished" and {exchange.status for exchange in exchanges} == {200}
        first, second = (
            exchange for exchange in exchanges if "encrypted_content" in str(items_of(exchange.body, "agent_message"))
        )
        assert "delegated" in items_of(second.body, "function_call_output")[0]["output"]
        assert second.cache["resumed"] >= first.prompt
        (report,) = items_of(exchanges[-1].body, "agent_message")
        assert report["author"] == "/root/runner" and "delegated" in str(report["content"])


@pytest.mark.parametrize(("settings", "shown"), [({}, "manual mode on"), ({"defaultMode": "plan"}, "plan mode on")])
def test_claude_code_starts_in_the_mode_that_asks(recorder, tmp_path, settings, shown):
    """Only on a terminal would it start in auto mode."""
    agent = Agent("claude", program_folder("claude_agent_sdk", "_bundled"), tmp_path, recorder)
    state = {"hasCompletedOnboarding": True, "projects": {str(agent.project): {"hasTrustDialogAccepted": True}}}
    (tmp_path / "home/.claude.json").write_text(json.dumps(state))
    (tmp_path / "home/.claude").mkdir()
    (tmp_path / "home/.claude/settings.json").write_text(json.dumps({"permissions": settings}))
    terminal, device = os.openpty()
    termios.tcsetwinsize(device, (40, 120))
    with agent.serve():
        process = subprocess.Popen(
            [BINARY, "launch", "claude", "--url", recorder.url],
            cwd=agent.project,
            env=agent.environment | {"TERM": "xterm"},
            **dict.fromkeys(["stdin", "stdout", "stderr"], device),
        )
        os.close(device)
        output, words = b"", ""
        try:
            while "mode on" not in words and select.select([terminal], [], [], TIMEOUT)[0]:
                output += os.read(terminal, 1 << 16)
                words = " ".join(re.sub(r"\x1b\[[0-9;?<>]*[a-zA-Z]", " ", output.decode(errors="replace")).split())
        finally:
            process.kill()
            process.wait()
            os.close(terminal)
    assert shown in words and "auto mode" not in words.lower(), words
