#!/usr/bin/env python3
"""Times images through the API: a new screenshot's first token, and a cached conversation of many screenshots.

The screenshots are PNG files of 1920x1080 and about 2 MB, with lines like text beside a photograph, and each is new to
the server. Hearth's times for decoding and for the tower are read from its log. What a cached turn takes beside the
model is its whole time at the client, from the first byte sent, less the server's own time for the prefill. Arguments
that this does not know go to `hearth serve`, such as --mmproj, --image-tokens and --device.
"""

import argparse
import base64
import json
import re
import struct
import time
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np
from bench_server import Json, Server, hearth, llama_server

ROOT = Path(__file__).resolve().parents[1]
WIDTH, HEIGHT, PHOTO_SIDE = 1920, 1080, 730
PAETH = 4
PEER_CONTEXT = 8192
LOGGED_TIMES = r"encoded an image as \d+ tokens in ([\d.]+) ms, after ([\d.]+) ms of decoding"


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def screenshot(seed: int) -> bytes:
    """In RGBA with Paeth's filter on every row, which is the slowest kind to decode."""
    generator = np.random.default_rng(seed)
    pixels = np.full((HEIGHT + 1, WIDTH + 1, 4), 255, np.int16)
    glyphs = generator.integers(0, 2, (64, 18, 8)) * 200 + 30
    page = glyphs[generator.integers(0, len(glyphs), (HEIGHT // 18, WIDTH // 8))]
    pixels[1:, 1:, :3] = page.transpose(0, 2, 1, 3).reshape(HEIGHT, WIDTH, 1)
    grain = generator.integers(0, 20, (PHOTO_SIDE, PHOTO_SIDE, 3))
    pixels[100 : 100 + PHOTO_SIDE, 1000 : 1000 + PHOTO_SIDE, :3] = grain + np.arange(PHOTO_SIDE)[:, None] // 4
    pixels[0], pixels[:, 0] = 0, 0
    left, up, corner = pixels[1:, :-1], pixels[:-1, 1:], pixels[:-1, :-1]
    from_left, from_up, from_corner = abs(up - corner), abs(left - corner), abs(left + up - 2 * corner)
    is_left = (from_left <= from_up) & (from_left <= from_corner)
    predicted = np.where(is_left, left, np.where(from_up <= from_corner, up, corner))
    rows = np.insert((pixels[1:, 1:] - predicted).astype(np.uint8).reshape(HEIGHT, -1), 0, PAETH, axis=1)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 6, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows.tobytes(), 3)) + png_chunk(b"IEND", b"")
    )


def showing(file: bytes) -> Json:
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(file).decode()}}
    return {"role": "user", "content": [image, {"type": "text", "text": "What is on the screen?"}]}


def first_token(server: Server, messages: list[Json]) -> tuple[float, Json]:
    """In milliseconds, without the client's own time for making the body."""
    body = json.dumps({"messages": messages, "max_tokens": 1, "temperature": 0}).encode()
    connection = HTTPConnection("127.0.0.1", server.port)
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    answer: Json = json.load(connection.getresponse())
    taken = 1000 * (time.perf_counter() - start)
    connection.close()
    if "error" in answer or "warnings" in answer:  # such as that the model cannot see
        raise SystemExit(answer.get("error") or answer["warnings"])
    return taken, answer


def spread(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return f"{median(ordered):.1f} ({ordered[0]:.1f} to {ordered[-1]:.1f})"


def time_new_screenshots(servers: dict[str, Server], rounds: int) -> None:
    files = [screenshot(seed) for seed in range(rounds + 1)]  # the first loads the tower, and does not count
    runs = [{name: first_token(server, [showing(file)]) for name, server in servers.items()} for file in files][1:]
    print(f"A new screenshot of {len(files[0]) / 1e6:.1f} MB: milliseconds, the median of {rounds} and their range\n")
    print("| | Prompt tokens | First token | Time over Hearth's |\n|---|---|---|---|")
    for name in servers:
        times, tokens = [run[name][0] for run in runs], runs[0][name][1]["usage"]["prompt_tokens"]
        print(
            f"| {name} | {tokens} | {spread(times)} | {median(times) / median(run['Hearth'][0] for run in runs):.2f} |"
        )
    logged = re.findall(LOGGED_TIMES, servers["Hearth"].log.read_text())[1:]
    print(f"\nDecoding and resizing: {spread(float(drawn) for _, drawn in logged)}")
    print(f"The tower: {spread(float(encoded) for encoded, _ in logged)}")


def time_cached_turns(server: Server, count: int, rounds: int) -> None:
    messages: list[Json] = []
    file, end = screenshot(0), png_chunk(b"IEND", b"")
    for number in range(count):  # a comment makes each another file
        numbered = file.removesuffix(end) + png_chunk(b"tEXt", b"Comment\0%d" % number) + end
        messages += [showing(numbered), {"role": "assistant", "content": "A page and a photograph."}]
    runs = []
    for number in range(rounds + 1):  # the first computes the screenshots
        messages.append({"role": "user", "content": f"Go on to step {number}."})
        runs.append(first_token(server, messages))
        messages.append({"role": "assistant", "content": "Done."})
    del runs[0]
    timings = runs[-1][1]["timings"]
    print(f"\nA turn after {count} screenshots, in a body of {len(json.dumps(messages)) / 1e6:.0f} MB,", end=" ")
    print(f"with {timings['cache_n']} tokens cached and {timings['prompt_n']} new\n")
    print(f"The whole turn: {spread(taken for taken, _ in runs)}")
    print(f"Beside the model: {spread(taken - answer['timings']['prompt_ms'] for taken, answer in runs)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--binary", default=str(ROOT / "build/hearth"))
    parser.add_argument(
        "--peer", nargs=3, metavar=("LLAMA_SERVER", "GGUF", "MMPROJ"), help="with the same model, for the first token"
    )
    parser.add_argument("--screenshots", type=int, default=50, help="in the cached conversation; 0 leaves it out")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()

    servers = {"Hearth": hearth(arguments.binary, arguments.model, *flags)}
    if arguments.peer:
        program, model, mmproj = arguments.peer
        servers["llama-server"] = llama_server(program, model, PEER_CONTEXT, "--mmproj", mmproj, "--parallel", "1")
    with ExitStack() as running:
        for server in servers.values():
            running.enter_context(server)
        time_new_screenshots(servers, arguments.rounds)
        if arguments.screenshots:
            time_cached_turns(servers["Hearth"], arguments.screenshots, arguments.rounds)


if __name__ == "__main__":
    main()
