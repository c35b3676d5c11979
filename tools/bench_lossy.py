#!/usr/bin/env python3
"""Measures what lossy options cost and save: a model's divergence from its exact self, Kindling's recall, and time.

Each OPTION is a string of flags, and gets a row beside the exact one. The text is from Python's standard library.
"""

import argparse
import math
import random
import shlex
import sysconfig
import time
from pathlib import Path
from pydoc_data.topics import topics

from bench_server import Json, Server, hearth

ROOT = Path(__file__).resolve().parent.parent
KINDLING = ROOT / "tests/models/kindling/kindling-Q4_K_M.gguf"
TOP_TOKENS = 20
FACTS = 25


def texts() -> list[str]:
    """Prose, and code."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    return ["\n".join(topics.values()), "".join(path.read_text(encoding="utf-8") for path in sources)]


def excerpt(server: Server, number: int, length: int) -> list[int]:
    text = texts()[number % 2]
    start = random.Random(number).randrange(len(text))
    tokens: list[int] = server.call("/tokenize", {"content": (text * 2)[start : start + 8 * length]})["tokens"]
    return tokens[:length]


def predictions(server: Server, arguments: argparse.Namespace) -> list[Json]:
    """The likeliest tokens' log-probabilities, at each of the last positions of each passage."""
    found = []
    for number in range(arguments.passages):
        tokens = excerpt(server, number, arguments.length)
        for end in range(len(tokens) - arguments.positions, len(tokens)):
            body = {"prompt": tokens[:end], "max_tokens": 1, "temperature": 0, "logprobs": TOP_TOKENS}
            found.append(server.call("/v1/completions", body)["choices"][0]["logprobs"]["top_logprobs"][0])
    return found


def divergence(exact: Json, lossy: Json) -> float:
    """Kullback-Leibler, in nats, with the tokens that either list lacks counted as one."""
    pairs = [(math.exp(exact[token]), math.exp(lossy[token])) for token in exact if token in lossy]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return sum(p * math.log(p / max(q, 1e-9)) for p, q in pairs if p > 1e-9)


def recalled(server: Server, number: int, depth: int) -> int:
    """How many of the facts that are spread evenly over one long message come back."""
    chance = random.Random(number)

    def word() -> str:
        return "".join(chance.choice("bcdfghjklmnprstvwz") + chance.choice("aeiou") for _ in range(3))

    facts = {word(): word() for _ in range(FACTS)}
    filler = server.call("/detokenize", {"tokens": excerpt(server, number, depth - 32 * FACTS)})["content"]
    lines = filler.split("\n")
    for index, (name, value) in reversed(list(enumerate(facts.items()))):
        lines.insert(len(filler.split("\n")) * index // FACTS, f"The code word for {name} is {value}.")
    right = 0
    for name, value in facts.items():
        message = {"role": "user", "content": "\n".join([*lines, f"Kindling, recall {name}."])}
        body = {"messages": [message], "temperature": 0, "max_tokens": 32, "reasoning_effort": "none"}
        reply = server.call("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        right += reply == f"The code word for {name} is {value}."
    return right


def measure_divergence(arguments: argparse.Namespace) -> None:
    print("| Flags | KV bytes a token | Divergence, nats | Same likeliest token |\n|---|---|---|---|")
    exact: list[Json] = []
    for option in ["", *arguments.options]:
        with hearth(arguments.hearth, arguments.model, *shlex.split(option)) as server:
            found = predictions(server, arguments)
            token_bytes = server.call("/status")["models"][0]["plan"]["token_bytes"]
        exact = exact or found
        mean = sum(map(divergence, exact, found)) / len(found)
        same = sum(next(iter(a)) == next(iter(b)) for a, b in zip(exact, found, strict=True))
        print(f"| {option or 'none'} | {token_bytes:,} | {mean:.4f} | {same} of {len(found)} |", flush=True)


def measure_recall(arguments: argparse.Namespace) -> None:
    print(f"| Flags | Facts recalled at {arguments.depth:,} tokens |\n|---|---|")
    for option in ["", *arguments.options]:
        with hearth(arguments.hearth, arguments.kindling, *shlex.split(option)) as server:
            right = sum(recalled(server, number, arguments.depth) for number in range(arguments.passages))
        print(f"| {option or 'none'} | {right} of {arguments.passages * FACTS} |", flush=True)


def measure_prefill(arguments: argparse.Namespace) -> None:
    print(f"| Flags | Seconds to the first token of {arguments.prefill:,} |\n|---|---|")
    for option in ["", *arguments.options]:
        with hearth(arguments.hearth, arguments.model, *shlex.split(option)) as server:
            server.call("/v1/completions", {"prompt": excerpt(server, 0, 64), "max_tokens": 1})
            body = {"prompt": excerpt(server, 1, arguments.prefill), "max_tokens": 1}
            start = time.monotonic()
            server.call("/v1/completions", body)
            print(f"| {option or 'none'} | {time.monotonic() - start:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("options", nargs="*", metavar="OPTION", default=["--kv-type q8", "--kv-type turbo4"])
    parser.add_argument("--hearth", default=str(ROOT / "build/hearth"))
    parser.add_argument("--model", help="for the divergence, such as SmolLM2's folder; without it, only the recall")
    parser.add_argument("--kindling", default=str(KINDLING), help="for the recall, such as synth_fp8.py's")
    parser.add_argument("--passages", type=int, default=2, help="of prose and code by turns")
    parser.add_argument("--length", type=int, default=2048, help="of a passage, for the divergence")
    parser.add_argument("--positions", type=int, default=256, help="that are compared, at a passage's end")
    parser.add_argument("--depth", type=int, default=32768, help="of the recall; 0 leaves it out")
    parser.add_argument("--prefill", type=int, help="time a prompt of this length, in place of the divergence")
    arguments = parser.parse_args()
    if arguments.model and arguments.prefill:
        measure_prefill(arguments)
    elif arguments.model:
        measure_divergence(arguments)
    if arguments.depth:
        measure_recall(arguments)


if __name__ == "__main__":
    main()
