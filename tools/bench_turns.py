#!/usr/bin/env python3
"""Times what the cache saves in a long conversation: a new turn, an edit, and the first turn after a restart.

It starts its own servers, with a cache folder of their own, and passes them any further flags. Before the restart the
cache's files are dropped from the page cache, and the time that reading them takes is measured in the same way.
"""

import argparse
import json
import random
import time

from bench_disk import time_reading
from bench_server import Json, Server, hearth

ADDED_TOKENS = 200
REPLY_TOKENS = 64


def post(server: Server, prompt: list[int], max_tokens: int) -> tuple[Json, float]:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    payload = json.dumps(body).encode()  # takes milliseconds, which are not the server's
    start = time.perf_counter()
    return server.call("/v1/completions", payload), time.perf_counter() - start


def first_token(name: str, server: Server, prompt: list[int]) -> float:
    answer, seconds = post(server, prompt, 1)
    cache = answer["cache"]
    computed = len(prompt) - cache["resumed"]
    print(
        f"{name:<22} {seconds:8.3f} s   {computed:>7} of {len(prompt)} computed   {cache['reason']}, {cache['tier']}",
        flush=True,
    )
    return seconds


def new_tokens(count: int) -> list[int]:
    return random.choices(range(300, 4000), k=count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--depth", type=int, default=131072, help="tokens in the conversation (default: 131072)")
    arguments, flags = parser.parse_known_args()
    random.seed(0)
    conversation = new_tokens(arguments.depth)
    with hearth(arguments.binary, arguments.model, *flags) as server:
        first_token("cold", server, conversation)
        for _ in range(3):
            answer, _ = post(server, conversation, REPLY_TOKENS)
            conversation += answer["choices"][0]["logprobs"]["token_ids"] + new_tokens(ADDED_TOKENS)
            first_token(f"{ADDED_TOKENS} more tokens", server, conversation)
        print(f"{'decode at that depth':<22} {answer['timings']['predicted_per_second']:8.1f} tokens/s")
        cut = len(conversation) - arguments.depth // 16
        first_token("an edit 1/16 back", server, conversation[:cut] + new_tokens(1))
        server.stop()

        files = list((server.home / "cache").rglob("records/*"))
        rate = sum(path.stat().st_size for path in files) / time_reading(files)
        server.start()
        seconds = first_token("after a restart", server, conversation + new_tokens(ADDED_TOKENS))
        needed = server.call("/status")["disk"]["read"]
    print(f"the disk reads {rate / 1e9:.2f} GB/s, so its {needed / 1e9:.2f} GB take {needed / rate:.3f} s")
    print(f"the restart took {seconds / (needed / rate):.2f} times that")


if __name__ == "__main__":
    main()
