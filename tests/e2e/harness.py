"""Runs the hearth binary for tests.

HEARTH_BINARY (default build/hearth), HEARTH_TEST_DEVICE (default cpu), HEARTH_TEST_KERNELS, HEARTH_TEST_ARITHMETIC and
HEARTH_TEST_CPU_EXPERTS choose what is tested. HEARTH_TEST_KERNEL_CACHE names a folder in which all servers keep their
compiled kernels.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest
import requests

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("HEARTH_BINARY", ROOT / "build/hearth")).resolve()
KINDLING_GGUF = ROOT / "tests/models/kindling/kindling-Q4_K_M.gguf"
KINDLING_MLX = ROOT / "tests/models/kindling/mlx-4bit"
KINDLING_BF16 = ROOT.parent / "shared/kindling/bf16"  # too large for the repository, so it may be absent
DEVICE = os.environ.get("HEARTH_TEST_DEVICE", "cpu")
ON_GPU = not DEVICE.startswith("cpu")
TIMEOUT = 300  # seconds; only a hang reaches it, even under sanitizers

ON_LINUX = sys.platform == "linux"
needs_linux = pytest.mark.skipif(not ON_LINUX, reason="it uses /proc, or a call or tool that only Linux has")
needs_little_memory = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's driver alone needs more than these limits")

Json = dict[str, Any]

# A shell tool that Kindling knows how to call.
BASH = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Runs a shell command.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string"}, "timeout": {"type": "number"}},
            "required": ["command"],
        },
    },
}


def backend_flags(*flags: object) -> list[str]:
    """The flags that choose the back end under test, but for those that `flags` sets itself."""
    chosen = {"--device": DEVICE, "--kernels": os.environ.get("HEARTH_TEST_KERNELS", "")}
    chosen["--arithmetic"] = os.environ.get("HEARTH_TEST_ARITHMETIC", "")
    if "HEARTH_TEST_CPU_EXPERTS" in os.environ:
        chosen["--cpu-experts"] = "512"
    if ON_GPU and "--device" in flags and str(flags[flags.index("--device") + 1]).startswith("cpu"):
        return []  # the others are meant for a GPU
    return [word for flag, value in chosen.items() if value and flag not in flags for word in (flag, value)]


def private_environment(home: Path, extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """An environment in which hearth touches none of the user's files and no network."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    for kind in ("cache", "config", "data", "state"):
        environment[f"XDG_{kind.upper()}_HOME"] = str(home / kind)
    if shared := os.environ.get("HEARTH_TEST_KERNEL_CACHE"):  # a GPU's driver takes seconds to compile for each server
        with contextlib.suppress(FileExistsError):
            (home / "cache/hearth").mkdir(mode=0o700, parents=True, exist_ok=True)
            (home / "cache/hearth/kernels").symlink_to(shared)
    environment |= {"HOME": str(home), "OLLAMA_MODELS": str(home / "ollama")}  # where other programs' models lie
    return {**environment, "HF_HOME": str(home / "hub"), "HF_HUB_OFFLINE": "1", **(extra or {})}


def run_hearth(
    *arguments: object, stdin: str = "", env: Mapping[str, str] | None = None
) -> "subprocess.CompletedProcess[str]":
    """Runs a verb to its end."""
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(
            [str(BINARY), *map(str, arguments)],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            env=private_environment(Path(home), env),
            timeout=TIMEOUT,
            check=False,
        )


def synthetic_model(shape: str, folder: Path, kind: str = "Q4_K") -> Path:
    """Random weights in a shape of tests/unit/model/synthetic_shapes.c, with Kindling's tokenizer."""
    path = folder / f"{shape}.gguf"
    subprocess.run([BINARY.parent / "tests/write_synthetic", shape, KINDLING_GGUF, path, kind], check=True)
    return path


def wait_until(condition: Callable[[], Any]) -> Any:
    """Returns the condition's first true result."""
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def sse_events(response: requests.Response) -> Iterator[tuple[str | None, str]]:
    """The name and data of each event, as it arrives."""
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"].startswith("text/event-stream")
    pending = b""
    for piece in response.iter_content(chunk_size=None):
        *events, pending = (pending + piece).split(b"\n\n")
        for event in events:
            fields = dict(line.split(": ", 1) for line in event.decode().split("\n"))
            yield fields.get("event"), fields["data"]
    assert pending == b""


class Server:
    """`hearth serve` on a free port. As a context manager it also checks that the server stops cleanly.

    Servers that are given the same `home` share their XDG folders.
    """

    def __init__(
        self,
        model: object = KINDLING_GGUF,
        *flags: object,
        home: Path | None = None,
        env: Mapping[str, str] | None = None,
        wait: bool = True,
        binary: Path = BINARY,
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        self.home = home or Path(self._temporary.name)
        self.log = ""
        self._log_ended = False
        self._log_changed = threading.Condition()
        self.process = subprocess.Popen(
            [str(binary), "serve", str(model), "--port", "0", *backend_flags(*flags), *map(str, flags)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=private_environment(self.home, env),
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            self.port = int(self.wait_for_log(r"listening on http://\S+:(\d+)")[1])
            self.url = f"http://127.0.0.1:{self.port}"
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.process.kill()
            self.stop()
            raise

    def _read_log(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                with self._log_changed:
                    self.log += line
                    self._log_changed.notify_all()
        with self._log_changed:
            self._log_ended = True
            self._log_changed.notify_all()

    def log_unread(self) -> threading.Condition:
        """A context within which nobody reads the server's output."""
        return self._log_changed

    def wait_for_log(self, pattern: str, start: int = 0) -> re.Match[str]:
        """Waits for the pattern in `log[start:]`."""
        with self._log_changed:
            self._log_changed.wait_for(lambda: self._log_ended or re.search(pattern, self.log[start:]), TIMEOUT)
            match = re.search(pattern, self.log[start:])
        assert match, f"the log lacks {pattern!r}:\n{self.log}"
        return match

    def wait_until_ready(self) -> None:
        self.wait_for_log(r"ready at http://")

    def stop(self) -> int:
        """Sends SIGTERM and returns the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(TIMEOUT)
        finally:
            self.process.kill()
            self._reader.join()
            self._temporary.cleanup()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        status = self.stop()
        if exception_type:
            print(self.log)
        else:
            assert status == 0, f"the exit status is {status}:\n{self.log}"

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        session = requests.Session()
        session.trust_env = False  # no proxies
        return session.request(method, self.url + path, timeout=TIMEOUT, **options)

    def get(self, path: str, **options: Any) -> requests.Response:
        return self.request("GET", path, **options)

    def post(self, path: str, body: object = None, **options: Any) -> requests.Response:
        return self.request("POST", path, json=body, **options)

    def call(self, path: str, body: object) -> Json:
        """The answer to a request that must succeed."""
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        answer: Json = json.loads(response.content.decode())
        return answer

    def chat(self, messages: str | list[Json], **fields: object) -> Json:
        """A chat completion, greedy unless `fields` says otherwise."""
        conversation = [user(messages)] if isinstance(messages, str) else messages
        return self.call("/v1/chat/completions", {"messages": conversation, "temperature": 0, **fields})

    def complete(self, prompt: str | list[int], **fields: object) -> Json:
        return self.call("/v1/completions", {"prompt": prompt, "temperature": 0, **fields})

    def stream(self, path: str, body: Json) -> list[Json]:
        """The chunks of a greedy OpenAI-style stream, which must end with [DONE]."""
        with self.post(path, {"temperature": 0, "stream": True, **body}, stream=True) as response:
            *chunks, last = (data for _, data in sse_events(response))
        assert last == "[DONE]"
        return [json.loads(chunk) for chunk in chunks]

    def peak_bytes(self) -> int:
        """The most memory that the process has had: by the kernel's own account, where that can be read."""
        if not ON_LINUX:
            return self.get("/memory").json()["peak"]
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * 1024

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT)

    def send(self, path: str, body: object) -> socket.socket:
        """Sends a request and returns its connection, unread."""
        payload = json.dumps(body).encode()
        connection = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n\r\n"
        connection.sendall(head.encode() + payload)
        return connection
