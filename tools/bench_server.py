"""Starts the servers that the benchmarks and the soak use: Hearth, and llama.cpp's llama-server as its peer."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, Self

Json = dict[str, Any]
START_SECONDS_MAX = 600
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """A server on a free port, with empty XDG folders of its own, which outlast a restart."""

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.folder = tempfile.TemporaryDirectory()
        self.home = Path(self.folder.name)
        self.log = self.home / "log"

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        folders = {f"XDG_{kind}_HOME": str(self.home / kind.lower()) for kind in ("CACHE", "CONFIG", "STATE")}
        environment = os.environ | folders
        environment.pop("HEARTH_API_KEY", None)
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*self.command, "--port", str(self.port)], stdout=output, stderr=output, env=environment
            )
        deadline = time.monotonic() + START_SECONDS_MAX
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise SystemExit(f"the server did not start:\n{self.log.read_text()}")
            time.sleep(0.02)

    def is_ready(self) -> bool:
        try:
            OPENER.open(f"{self.url}/health", timeout=1).close()
        except OSError:
            return False
        return True

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.folder.cleanup()

    def open(self, path: str, body: Json | bytes | None = None) -> HTTPResponse:
        payload = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(self.url + path, payload, {"Content-Type": "application/json"})
        response: HTTPResponse = OPENER.open(request)
        return response

    def call(self, path: str, body: Json | bytes | None = None) -> Json:
        with self.open(path, body) as response:
            answer: Json = json.load(response)
        return answer


def hearth(binary: str, *arguments: str) -> Server:
    return Server([binary, "serve", *arguments])


def llama_server(binary: str, model: str, context: int, *flags: str) -> Server:
    """With a thread for each processor, as Hearth has, and otherwise its own defaults."""
    threads = len(os.sched_getaffinity(0))
    return Server([binary, "--model", model, "--ctx-size", str(context), "--threads", str(threads), *flags])
