#!/usr/bin/env python3
"""Times what the cache saves in a long conversation: a new turn, an edit, and the first turn after a restart.

It starts its own servers, with a cache folder of their own, and passes them any further flags. Before the restart the
cache's files are dropped from the page cache, and the time that reading them takes is measured in the same way.
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ADDED_TOKENS = 200
REPLY_TOKENS = 64
READERS = 8
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(command: list[str], home: Path) -> Iterator[str]:
    environment = os.environ | {f"XDG_{kind}_HOME": str(home / kind.lower()) for kind in ("CACHE", "CONFIG", "STATE")}
    log = home / "log"
    with log.open("w") as output, subprocess.Popen([*command, "--port", "0"], stderr=output, env=environment) as server:
        try:
            while not (ready := re.search(r"ready at (http://\S+)", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.05)
            yield ready[1]
        finally:
            server.terminate()


def post(url: str, prompt: list[int], max_tokens: int) -> tuple[dict[str, Any], float]:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    request = urllib.request.Request(
        f"{url}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    with OPENER.open(request) as response:
        return json.load(response), time.perf_counter() - start


def first_token(name: str, url: str, prompt: list[int]) -> float:
    answer, seconds = post(url, prompt, 1)
    cache = answer["cache"]
    computed = len(prompt) - cache["resumed"]
    print(
        f"{name:<22} {seconds:8.3f} s   {computed:>7} of {len(prompt)} computed   {cache['reason']}, {cache['tier']}",
        flush=True,
    )
    return seconds


def new_tokens(count: int) -> list[int]:
    return random.choices(range(300, 4000), k=count)


def forget(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(path: Path) -> None:
    piece = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(piece):
            pass


def time_reading(files: list[Path]) -> float:
    list(map(forget, files))
    start = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read, files))
    return time.perf_counter() - start


def bytes_read(url: str) -> int:
    with OPENER.open(url.removesuffix("/v1") + "/status") as response:
        return int(json.load(response)["disk"]["read"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--depth", type=int, default=131072, help="tokens in the conversation (default: 131072)")
    arguments, flags = parser.parse_known_args()
    command = [arguments.binary, "serve", arguments.model, *flags]
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        home, conversation = Path(folder), new_tokens(arguments.depth)
        with serving(command, home) as url:
            first_token("cold", url, conversation)
            for _ in range(3):
                answer, _ = post(url, conversation, REPLY_TOKENS)
                conversation += answer["choices"][0]["logprobs"]["token_ids"] + new_tokens(ADDED_TOKENS)
                first_token(f"{ADDED_TOKENS} more tokens", url, conversation)
            print(f"{'decode at that depth':<22} {answer['timings']['predicted_per_second']:8.1f} tokens/s")
            cut = len(conversation) - arguments.depth // 16
            first_token("an edit 1/16 back", url, conversation[:cut] + new_tokens(1))

        files = list((home / "cache").rglob("records/*"))
        stored = sum(path.stat().st_size for path in files)
        rate = stored / time_reading(files)
        list(map(forget, files))
        with serving(command, home) as url:
            seconds = first_token("after a restart", url, conversation + new_tokens(ADDED_TOKENS))
            needed = bytes_read(url)
        print(f"the disk reads {rate / 1e9:.2f} GB/s, so its {needed / 1e9:.2f} GB take {needed / rate:.3f} s")
        print(f"the restart took {seconds / (needed / rate):.2f} times that")


if __name__ == "__main__":
    main()
