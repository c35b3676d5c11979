#!/usr/bin/env python3
"""Times drafts through the API, with a model and a drafter from synth_drafter.py. Other flags go to `hearth serve`.

That model counts, so a reply repeats nothing unless its prompt already has the numbers to come. Each case is run
without drafts and then with them, and the replies must be equal. The figures hold for the drafter's set rate alone.
"""

import argparse
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from bench_server import Json, Server, hearth

FIRST_NUMBER, LAST_NUMBER = 5000, 240_000  # past the tokens that mean something


class Reply(NamedTuple):
    text: str
    timings: Json
    arrivals: list[tuple[float, int]]  # a time, and the tokens that had come by then


def stream(server: Server, prompt: list[int], tokens: int, drafts: bool, scope: str) -> Reply:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "draft": drafts, "cache_salt": scope}
    pieces: list[str] = []
    timings: Json = {}
    arrivals, count = [], 0
    with server.open("/v1/completions", body | {"stream": True, "temperature": 1, "seed": 1}) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                timings = event.get("timings", timings)
                pieces += (choice["text"] for choice in event["choices"])
                count += sum(choice["text"].count("w") for choice in event["choices"])
                if count:  # a long prefill sends empty chunks
                    arrivals.append((time.monotonic(), count))
    return Reply("".join(pieces), timings, arrivals)


def rate_together(replies: list[Reply]) -> float:
    """Tokens a second, while all the streams were decoding."""
    start, end = max(reply.arrivals[0][0] for reply in replies), min(reply.arrivals[-1][0] for reply in replies)
    by = [sum(max(n for at, n in reply.arrivals if at <= moment) for reply in replies) for moment in (start, end)]
    return (by[1] - by[0]) / (end - start) if end > start else float("nan")


class Bench:
    def __init__(self, server: Server, tokens: int, compares: bool) -> None:
        self.server, self.tokens, self.compares, self.scopes = server, tokens, compares, itertools.count()

    def run(self, prompts: list[list[int]], tokens: int, drafts: bool) -> list[Reply]:
        """In a scope of its own, so that nothing is copied from an earlier run's replies."""
        scope = str(next(self.scopes))
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: stream(self.server, prompt, tokens, drafts, scope), prompts))

    def case(self, name: str, prompts: list[list[int]]) -> None:
        plain = self.run(prompts, self.tokens // 4, drafts=False) if self.compares else []
        drafted = self.run(prompts, self.tokens, drafts=True)
        if not all(long.text.startswith(short.text) for short, long in zip(plain, drafted, strict=False)):
            raise SystemExit(f"{name}: drafts changed a reply")
        made = sum(reply.timings["predicted_n"] - 1 for reply in drafted)
        rounds = made - sum(reply.timings["draft_n_accepted"] for reply in drafted)
        width = sum(reply.timings["draft_n"] for reply in drafted) / rounds
        rate, without = rate_together(drafted), f"{rate_together(plain):,.0f}" if plain else ""
        round_ms = 1e3 * made / rounds * len(prompts) / rate
        print(f"| {name} | {without} | {rate:,.0f} | {width:.1f} | {made / rounds:.2f} | {round_ms:.2f} |", flush=True)


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",") if count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafter", help="or `lookup`")
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--tokens", type=int, default=1024, help="of each reply with drafts")
    parser.add_argument("--depths", type=counts, default=[0, 131072])
    parser.add_argument("--streams", type=counts, default=[8, 32, 64])
    parser.add_argument("--copies", type=counts, default=[1], help="streams that copy their prompts")
    parser.add_argument("--only-drafts", action="store_true", help="leave out the runs without drafts")
    arguments, flags = parser.parse_known_args()
    tokens, most = arguments.tokens, max([1, *arguments.streams, *arguments.copies])
    starts = range(FIRST_NUMBER, LAST_NUMBER, 2 * tokens)
    serving = ["--draft", arguments.drafter, "--parallel", str(most), "--cache-disk", "0", *flags]
    with hearth(arguments.binary, arguments.model, *serving) as server:
        bench = Bench(server, tokens, not arguments.only_drafts)
        bench.run([[FIRST_NUMBER]], tokens // 4, drafts=True)
        print("| Case | Without drafts | With them | Drafts a round | Tokens a round | ms a round |")
        print("|---|---|---|---|---|---|")
        for depth in arguments.depths:
            bench.case(f"depth {depth:,}", [[FIRST_NUMBER + depth - i for i in range(depth + 1)]])
        for count in arguments.copies:
            bench.case(
                f"{count} copying", [[*range(at, at + tokens + 64), *range(at, at + 8)] for at in starts[:count]]
            )
        for count in arguments.streams:
            bench.case(f"{count} streams", [[at] for at in starts[:count]])


if __name__ == "__main__":
    main()
