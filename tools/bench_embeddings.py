#!/usr/bin/env python3
"""Times the embedding of texts of mixed length through the API, beside llama-server and ONNX Runtime if they are given.

The servers get the texts in their own order, from several clients at once. ONNX Runtime runs in this process, without
HTTP, on batches that are sorted by length so that it pads little. Each peer's vectors are compared with Hearth's.
"""

import argparse
import base64
import math
import os
import random
import re
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from bench_server import Server, hearth, llama_server

ROOT = Path(__file__).resolve().parents[1]
WORDS_MAX = 150  # which stays within MiniLM's 256 tokens
PEER_SLOTS, PEER_SLOT_TOKENS = 8, 512

Vectors = list[Sequence[float]]
Embed = Callable[[list[str]], Vectors]


def make_texts(count: int) -> list[str]:
    """From a query's length to a passage's, evenly on a logarithmic scale."""
    words = re.findall(r"[A-Za-z]+[.,]?", (ROOT / "tests/oracle/passage.txt").read_text())
    generator = random.Random(1)
    lengths = (round(4 * (WORDS_MAX / 4) ** generator.random()) for _ in range(count))
    return [" ".join(generator.choices(words, k=length)) for length in lengths]


def batches(texts: list[str], size: int) -> list[list[str]]:
    return [texts[first : first + size] for first in range(0, len(texts), size)]


def through_api(server: Server, batch: int, clients: int) -> Embed:
    def ask(texts: list[str]) -> Vectors:
        answer = server.call("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
        return [array("f", base64.b64decode(item["embedding"])) for item in answer["data"]]

    def embed(texts: list[str]) -> Vectors:
        with ThreadPoolExecutor(clients) as threads:
            return [vector for part in threads.map(ask, batches(texts, batch)) for vector in part]

    return embed


def through_onnx_runtime(model: Path, batch: int) -> Embed:
    """With mean pooling, as MiniLM has."""
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model.parent.parent / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def embed(texts: list[str]) -> Vectors:
        vectors = {}
        for part in batches(sorted(texts, key=len), batch):
            encodings = tokenizer.encode_batch(part)
            inputs = {
                "input_ids": [encoding.ids for encoding in encodings],
                "attention_mask": [encoding.attention_mask for encoding in encodings],
                "token_type_ids": [encoding.type_ids for encoding in encodings],
            }
            for text, rows, mask in zip(part, session.run(None, inputs)[0], inputs["attention_mask"], strict=True):
                vectors[text] = rows[: sum(mask)].mean(0)
        return [vectors[text] for text in texts]

    return embed


def cosine(a: Sequence[float], b: Sequence[float]) -> float:
    return sum(x * float(y) for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--binary", default=str(ROOT / "build/hearth"))
    parser.add_argument("--device", default="cpu", help="Hearth's; the peers run on the CPU")
    parser.add_argument("--quantize", help="also time Hearth with this --quantize, such as q8")
    parser.add_argument("--peer", nargs=2, metavar=("LLAMA_SERVER", "GGUF"), help="with the same model as a GGUF file")
    parser.add_argument("--onnx", type=Path, help="the same model's onnx/model.onnx; needs onnxruntime and tokenizers")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=32, help="texts in a request")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns, and each one's best counts")
    arguments = parser.parse_args()

    texts = make_texts(arguments.texts)
    command = (arguments.binary, arguments.model, "--device", arguments.device)
    servers = {"Hearth": hearth(*command)}
    if arguments.quantize:
        servers[f"Hearth, {arguments.quantize}"] = hearth(*command, "--quantize", arguments.quantize)
    if arguments.peer:
        flags = ["--embeddings", "--parallel", str(PEER_SLOTS), "--cache-ram", "0"]
        servers["llama-server"] = llama_server(
            arguments.peer[0], arguments.peer[1], PEER_SLOTS * PEER_SLOT_TOKENS, *flags
        )
    with ExitStack() as running:
        contenders = {
            name: through_api(running.enter_context(server), arguments.batch, arguments.clients)
            for name, server in servers.items()
        }
        if arguments.onnx:
            contenders["ONNX Runtime"] = through_onnx_runtime(arguments.onnx, arguments.batch)
        seconds, vectors = dict.fromkeys(contenders, math.inf), {}
        for _ in range(arguments.rounds):
            for name, embed in contenders.items():
                start = time.perf_counter()
                vectors[name] = embed(texts)
                seconds[name] = min(seconds[name], time.perf_counter() - start)

    print(f"{len(texts)} texts of {sum(len(text.split()) for text in texts)} words\n")
    print("| | Seconds | Texts a second | Time over Hearth's | Least cosine with Hearth |\n|---|---|---|---|---|")
    for name, taken in seconds.items():
        least = min(map(cosine, vectors["Hearth"], vectors[name]))
        print(f"| {name} | {taken:.2f} | {len(texts) / taken:.0f} | {taken / seconds['Hearth']:.2f} | {least:.5f} |")


if __name__ == "__main__":
    main()
