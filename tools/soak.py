#!/usr/bin/env python3
"""Starts a server of the test models on loopback, loads it for a while, and exits with 1 if anything went wrong.

mixed: clients chat, stream, hang up and send long prompts to one model, under a small --memory.
race: the same on three models that do not fit together, while others load, unload and change settings.

A request is lost if it gets no whole answer, or if a greedy one gets other text than it got before.
"""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bench_server import Json, Server, hearth

ROOT = Path(__file__).resolve().parent.parent
KINDLING = ROOT / "tests/models/kindling"
MODELS = {"a": KINDLING / "kindling-Q4_K_M.gguf", "b": KINDLING / "kindling-Q4_K_M.gguf", "c": KINDLING / "mlx-4bit"}
MIB = 1 << 20
SECONDS_MAX, CLIENTS_MAX, REQUESTS_MAX, RETRIES_MAX = 7200, 64, 1_000_000, 100
TIMEOUT = 600
GROWTH_MAX = 4 * MIB  # between the peaks of the run's second and last quarters
WORDS = "oak ash elm fir yew log coal ember spark smoke flue grate".split()


class Lost(Exception):
    pass


class Soak:
    def __init__(self, port: int, models: list[str], seconds: float, longest: int) -> None:
        self.port, self.models, self.longest = port, models, longest
        self.end = time.monotonic() + seconds
        self.lock = threading.Lock()
        self.counts: Counter[str] = Counter()
        self.first_answers: dict[str, str] = {}

    def count(self, name: str) -> None:
        with self.lock:
            self.counts[name] += 1

    def goes_on(self) -> bool:
        with self.lock:
            return time.monotonic() < self.end and self.counts.total() < REQUESTS_MAX

    def send(self, path: str, body: Json | None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        return connection

    def fetch(self, path: str, body: Json | None = None) -> str:
        for _ in range(RETRIES_MAX):
            connection = self.send(path, body)
            response = connection.getresponse()
            text = response.read().decode()
            connection.close()
            if response.status == 200:
                return text
            if response.status != 429:
                raise Lost(f"{path}: {response.status} {text}")
            self.count("retries")
            time.sleep(int(response.headers["Retry-After"]))
        raise Lost(f"{path}: still 429 after {RETRIES_MAX} tries")

    def request(self, rng: random.Random, text: str, **fields: object) -> Json:
        return {"model": rng.choice(self.models), "messages": [{"role": "user", "content": text}], **fields}

    def repeated(self, rng: random.Random) -> None:
        start = rng.randrange(20)
        body = self.request(rng, f"Kindling, count from {start} to {start + 9}.", temperature=0, max_tokens=48)
        message = json.dumps(json.loads(self.fetch("/v1/chat/completions", body))["choices"][0]["message"])
        with self.lock:
            first = self.first_answers.setdefault(json.dumps(body), message)
        if message != first:
            raise Lost(f"{body} got {message}, but earlier {first}")

    def conversation(self, rng: random.Random) -> None:
        body = self.request(rng, f"{filler(rng, self.longest // 8)} Kindling, improvise.", max_tokens=24)
        for _ in range(3):
            message = json.loads(self.fetch("/v1/chat/completions", body))["choices"][0]["message"]
            body["messages"] += [message, {"role": "user", "content": "Kindling, improvise."}]

    def long_prompt(self, rng: random.Random) -> None:
        body = self.request(rng, f"{filler(rng, self.longest)} Kindling, repeat `ash`.", max_tokens=16)
        json.loads(self.fetch("/v1/messages", body))["usage"]

    def stream(self, rng: random.Random) -> None:
        body = self.request(rng, "Kindling, improvise.", stream=True, max_tokens=rng.randrange(1, 100), logprobs=True)
        text = self.fetch("/v1/chat/completions", body)
        if not text.endswith("data: [DONE]\n\n") or '{"error":' in text:
            raise Lost(f"a stream ended with {text[-300:]}")

    def hang_up(self, rng: random.Random) -> None:
        body = self.request(rng, filler(rng, self.longest // 2), stream=rng.random() < 0.5, ignore_eos=True)
        connection = self.send("/v1/chat/completions", body)
        time.sleep(rng.random() / 2)
        connection.close()

    def watch(self, rng: random.Random) -> None:
        self.fetch(rng.choice(["/status", "/metrics", "/memory", "/health", "/v1/models"]))

    def manage(self, rng: random.Random) -> None:
        model = rng.choice(self.models)
        if rng.random() < 0.2:
            self.fetch("/admin/settings", {"models": {model: {"idle-unload": rng.choice(["0.01", None])}}})
        else:
            self.fetch(f"/admin/models/{model}/{rng.choice(['load', 'unload'])}", {})
        time.sleep(rng.random() / 4)

    def run_client(self, seed: int, actions: list[Callable[[random.Random], None]]) -> None:
        rng = random.Random(seed)
        while self.goes_on():
            action = rng.choice(actions)
            try:
                action(rng)
                self.count(action.__name__)
            except (Lost, OSError, http.client.HTTPException, LookupError, ValueError) as error:
                self.count("lost")
                print(f"lost: {action.__name__}: {error!r}", flush=True)
                return


def filler(rng: random.Random, most_words: int) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most_words)))


def status_bytes(process: "subprocess.Popen[bytes]", name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def new_server(options: argparse.Namespace, models: list[str]) -> Server:
    flags = ["--host", "127.0.0.1", "--device", "cpu"]
    flags += ["--memory", f"{options.memory}M", "--cache-disk", "256M", "--context", "4k"]
    server = hearth(options.binary, *flags)
    settings = server.home / "settings.ini"
    settings.write_text("".join(f"[model {name}]\npath = {MODELS[name]}\n" for name in models))
    server.command += ["--settings", str(settings)]
    return server


def memory_is_good(samples: list[int], peak: int, limit: int) -> bool:
    quarters = [max(samples[i * len(samples) // 4 : (i + 1) * len(samples) // 4], default=0) for i in range(4)]
    is_flat = quarters[3] - quarters[1] <= GROWTH_MAX
    print("resident MiB, the most in each quarter:", ", ".join(f"{size / MIB:.1f}" for size in quarters))
    print(f"memory is {'flat' if is_flat else 'GROWING'}; its peak was {peak / MIB:.1f} of {limit // MIB} MiB")
    return is_flat and peak <= limit


def load(options: argparse.Namespace, process: "subprocess.Popen[bytes]", soak: Soak) -> bool:
    actions = [soak.repeated, soak.repeated, soak.conversation, soak.long_prompt, soak.stream, soak.hang_up, soak.watch]
    roles = [actions] * options.clients + [[soak.manage]] * (2 if options.mode == "race" else 0)
    clients = [threading.Thread(target=soak.run_client, args=client, daemon=True) for client in enumerate(roles)]
    for client in clients:
        client.start()
    samples = []
    while soak.goes_on() and process.poll() is None:
        samples.append(status_bytes(process, "VmRSS"))
        time.sleep(0.25)
    for client in clients:
        client.join()
    print(", ".join(f"{count} {name}" for name, count in sorted(soak.counts.items())), f"({soak.counts['lost']} lost)")
    if process.poll() is not None:
        return False
    loads = re.findall(r"^hearth_model_loads_total\S+ (\d+)", soak.fetch("/metrics"), re.MULTILINE)
    print(sum(map(int, loads)), "loads")
    peak = status_bytes(process, "VmHWM")
    if options.mode == "race":  # it is meant for sanitizers, which have memory of their own
        print(f"the peak was {peak / MIB:.1f} MiB")
    return (options.mode == "race" or memory_is_good(samples, peak, options.memory * MIB)) and not soak.counts["lost"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["mixed", "race"])
    parser.add_argument("--binary", default=str(ROOT / "build/hearth"))
    parser.add_argument("--seconds", type=float, default=60, help=f"at most {SECONDS_MAX}")
    parser.add_argument("--clients", type=int, help=f"at most {CLIENTS_MAX} (default: 32, or 6 for race)")
    parser.add_argument("--memory", type=int, default=160, help="in MiB")
    options = parser.parse_args()
    is_race = options.mode == "race"
    options.clients = options.clients or (6 if is_race else 32)
    if not (0 < options.seconds <= SECONDS_MAX and 0 < options.clients <= CLIENTS_MAX):
        parser.error("--seconds or --clients is out of range")

    models = list(MODELS) if is_race else ["a"]
    with new_server(options, models) as server:
        process, port = server.process, server.port
        try:
            is_good = load(options, process, Soak(port, models, options.seconds, longest=40 if is_race else 1000))
            process.terminate()
            status = process.wait(TIMEOUT)
        finally:
            process.kill()
        log = server.log.read_text(errors="replace")
    if status != 0 or "Sanitizer" in log:
        print(log[log.find("WARNING: ") :][:8000] if "WARNING: " in log else log[-4000:])
        print(f"the server ended with status {status}")
        is_good = False
    print("passed" if is_good else "FAILED")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
