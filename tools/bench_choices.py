#!/usr/bin/env python3
"""Times `n: 8` against eight streams with a cached prompt, and scoring a prompt against prefilling it.

It starts its own server, and passes it any further flags. Each figure is the median of its rounds.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench_server import Json, Server, hearth

CHOICES = 8


def new_prompt(count: int) -> list[int]:
    return random.choices(range(300, 3000), k=count)


def seconds_for(server: Server, bodies: list[Json]) -> float:
    """From sending the requests together until the last answer has been read."""

    def send(body: Json) -> None:
        with server.open("/v1/completions", body) as response:
            response.read()

    with ThreadPoolExecutor(len(bodies)) as threads:
        start = time.perf_counter()
        list(threads.map(send, bodies))
        return time.perf_counter() - start


def one_round(server: Server, depth: int, reply_tokens: int) -> dict[str, float]:
    prompt = new_prompt(depth)
    reply = {"max_tokens": reply_tokens, "temperature": 1, "ignore_eos": True, "seed": 0, "draft": False}
    scored = {"prompt": new_prompt(depth), "max_tokens": 1, "echo": True, "logprobs": 1}
    return {
        "prefill": seconds_for(server, [{"prompt": prompt, "max_tokens": 1}]),
        "streams": seconds_for(server, [reply | {"prompt": prompt, "seed": seed} for seed in range(CHOICES)]),
        "cached": seconds_for(server, [reply | {"prompt": prompt, "n": CHOICES}]),
        "cold": seconds_for(server, [reply | {"prompt": new_prompt(depth), "n": CHOICES}]),
        "scoring": seconds_for(server, [scored]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--depth", type=int, default=2048, help="tokens in the prompt (default: 2048)")
    parser.add_argument("--reply", type=int, default=64, help="tokens in each reply (default: 64)")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    random.seed(0)
    with hearth(arguments.binary, arguments.model, *flags) as server:
        one_round(server, min(arguments.depth, 256), 4)  # warms up
        rounds = [one_round(server, arguments.depth, arguments.reply) for _ in range(arguments.rounds)]
    prefill, streams, cached, cold, scoring = (statistics.median(each[key] for each in rounds) for key in rounds[0])
    print(f"{CHOICES} streams, cached prompt {streams:9.3f} s")
    print(f"n: {CHOICES}, cached prompt      {cached:9.3f} s   {cached / streams:.2f} times the streams")
    print(f"n: {CHOICES}, new prompt         {cold:9.3f} s   {cold / (prefill + streams):.2f} times prefill + streams")
    print(f"prefill                  {arguments.depth / prefill:9.1f} tokens/s")
    print(f"scoring                  {arguments.depth / scoring:9.1f} tokens/s   {prefill / scoring:.0%} of prefill")


if __name__ == "__main__":
    main()
