#!/usr/bin/env python3
"""Prints a table of docs/performance.md, by starting servers with no drafts and running `hearth bench` on them.

A row is DEPTH[xSTREAMS], in tokens or with k. With a peer, the two servers take turns. Flags that are not listed here
go to Hearth.
"""

import argparse
import contextlib
import json
import subprocess
from pathlib import Path

from bench_plot import Series, write_plot
from bench_server import Json, Server, hearth, llama_server

PHASES = ("prefill", "decode")
NAMES = ("Hearth", "llama.cpp")
REPLY_TOKENS = 128
STREAM_PROMPT_TOKENS_MAX = 512


def tokens(text: str) -> int:
    return int(text[:-1]) * 1024 if text.lower().endswith("k") else int(text)


def row(text: str) -> tuple[int, int]:
    depth, _, streams = text.partition("x")
    return tokens(depth), int(streams or 1)


def prompt_tokens(arguments: argparse.Namespace, streams: int) -> int:
    prompt: int = arguments.prompt
    return prompt if streams == 1 else min(prompt, STREAM_PROMPT_TOKENS_MAX)


def measure(arguments: argparse.Namespace, servers: list[Server], depth: int, streams: int) -> list[Json]:
    """A result for each server. Only depth 0 is repeated."""
    flags = {
        "--depth": depth,
        "--streams": streams,
        "--prompt": prompt_tokens(arguments, streams),
        "--reply": REPLY_TOKENS,
        "--repeats": 1 if depth else arguments.repeats,
    }
    command = [arguments.binary, "bench", "--json", *(server.url for server in servers)]
    command += [str(word) for flag in flags.items() for word in flag]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def cell(results: list[Json], phase: str) -> str:
    ours, *theirs = (result[phase]["tokens_per_second"] for result in results)
    return f"{ours:,.1f}" + "".join(f" ({ours / rate:.2f} times {rate:,.1f})" for rate in theirs)


def curves(table: list[list[Json]], phase: str) -> Series:
    return {
        name: sorted((each["depth"], each[phase]["tokens_per_second"]) for each in column if each["streams"] == 1)
        for name, column in zip(NAMES, zip(*table, strict=True), strict=False)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("rows", nargs="+", type=row)
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--peer", metavar="LLAMA_SERVER", help="times this binary beside Hearth")
    parser.add_argument("--prompt", type=tokens, default=512, help="tokens whose prefill is timed (default: 512)")
    parser.add_argument("--repeats", type=int, default=3, help="trials at depth 0 (default: 3)")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="draws the speeds against depth")
    arguments, flags = parser.parse_known_args()

    table = []
    print("| Depth | Streams | Prefill, tokens/s | Decode, tokens/s |\n|---|---|---|---|")
    with hearth(arguments.binary, arguments.model, "--draft", "none", *flags) as ours:
        for depth, streams in arguments.rows:
            with contextlib.ExitStack() as stack:
                servers = [ours]
                if arguments.peer:  # started for each row, since spare slots and context cost it speed
                    context = streams * (depth + prompt_tokens(arguments, streams) + 4 * REPLY_TOKENS)
                    peer = llama_server(arguments.peer, arguments.model, context, "--parallel", str(streams))
                    servers.append(stack.enter_context(peer))
                table.append(measure(arguments, servers, depth, streams))
            print(f"| {depth:,} | {streams} | {' | '.join(cell(table[-1], phase) for phase in PHASES)} |", flush=True)
    if arguments.plot:
        write_plot(arguments.plot, {phase.capitalize(): curves(table, phase) for phase in PHASES})


if __name__ == "__main__":
    main()
