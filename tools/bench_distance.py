#!/usr/bin/env python3
"""Prints how far Hearth and llama.cpp each are from transformers in float32, on the same quantized weights.

The distance is the mean difference in log-probability of the reference's five likeliest tokens, over the second half
of each run of 256 tokens. It needs the packages of the oracle tests. Flags that are not listed here go to Hearth.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from bench_server import Server, hearth
from numpy.typing import NDArray

RUN_TOKENS = 256
SCORED = slice(RUN_TOKENS // 2, RUN_TOKENS - 1)
TOP = 5

Floats = NDArray[np.float32]


def peer_logprobs(program: str, model: Path, text: Path, runs: int) -> tuple[list[list[int]], Floats]:
    """The tokens of each run, and [run][scored row][token], from the file that llama-perplexity saves."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "logits"
        flags = ["--ctx-size", RUN_TOKENS, "--batch-size", RUN_TOKENS, "--chunks", runs, "--kl-divergence-base", path]
        flags += ["--ubatch-size", 16]  # a build with BLAS would multiply more rows than this in float32
        subprocess.run([program, *map(str, ["-m", model, "-f", text, *flags])], capture_output=True, check=True)
        saved = path.read_bytes()
    _, vocabulary, runs = np.frombuffer(saved, np.int32, 3, 8).tolist()
    tokens = np.frombuffer(saved, np.int32, runs * RUN_TOKENS, 20)
    row = np.dtype([("scale", np.float32), ("least", np.float32), ("codes", np.uint16, vocabulary + vocabulary % 2)])
    rows = np.frombuffer(saved, row, offset=20 + tokens.nbytes).reshape(runs, -1)
    return tokens.reshape(runs, -1).tolist(), rows["codes"] * rows["scale"][..., None] + rows["least"][..., None]


def own_logprobs(server: Server, tokens: list[int]) -> list[dict[str, float]]:
    """For each scored row, the twenty likeliest tokens by their text."""
    reply = server.call("/v1/completions", {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 20})
    rows: list[dict[str, float]] = reply["choices"][0]["logprobs"]["top_logprobs"][1:][SCORED]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("text", type=Path)
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--peer", metavar="LLAMA_PERPLEXITY", required=True)
    parser.add_argument("--runs", type=int, default=4)
    arguments, flags = parser.parse_known_args()

    runs, peers = peer_logprobs(arguments.peer, arguments.model, arguments.text, arguments.runs)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model.parent, gguf_file=arguments.model.name, dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model.parent, gguf_file=arguments.model.name)
    ours, theirs = [], []
    with hearth(arguments.binary, str(arguments.model), *flags) as server, torch.no_grad():
        for tokens, peer in zip(runs, peers, strict=True):
            top = reference(torch.tensor([tokens])).logits[0, SCORED].log_softmax(-1).topk(TOP)
            rows = zip(top.indices.tolist(), top.values.tolist(), own_logprobs(server, tokens), peer, strict=True)
            for likeliest, expected, own_row, peer_row in rows:
                for token, logprob in zip(likeliest, expected, strict=True):
                    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
                    if text in own_row:  # a piece of a character has no text to be found by
                        ours.append(abs(own_row[text] - logprob))
                        theirs.append(abs(peer_row[token] - logprob))
    print(f"of {len(ours)} tokens:", end=" ")
    print(f"Hearth {np.mean(ours):.4f}, llama.cpp {np.mean(theirs):.4f}, ratio {np.mean(ours) / np.mean(theirs):.2f}")


if __name__ == "__main__":
    main()
