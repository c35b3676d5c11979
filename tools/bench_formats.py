#!/usr/bin/env python3
"""Prints a table of docs/performance.md: one shape of random weights as Q4_K, as a mixed GGUF and as MLX 4-bit.

Each is written to the temporary folder, loaded from a cold disk, and timed through the API without drafts. A token's
bytes are the weights', less an embedding that is not also the head. Flags that are not listed here go to Hearth.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bench_disk import time_reading
from bench_server import Json, hearth
from synth_gguf import mixed, stored_bytes, write_model
from synth_mlx import dense_qwen, write_folder
from synth_shapes import Qwen
from synth_types import Type

# With the type of each one's embedding; MLX's is as large as Q4_0.
FORMATS: dict[str, tuple[Callable[[Path, Qwen], None], Type]] = {
    "Q4_K": (lambda path, shape: write_model(path, shape, shape.tensors(Type.Q4_K)), Type.Q4_K),
    "mixed": (lambda path, shape: write_model(path, shape, mixed(shape)), Type.Q4_K),
    "MLX 4-bit": (write_folder, Type.Q4_0),
}
COLUMNS = ("Format", "Prefill", "Decode", "Decode, GB/s", "Over Q4_K's", "Start-up, s", "Over a plain read")


def answer_of(*command: object) -> Json:
    output = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True).stdout
    answer: Json = json.loads(output)
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("shape", type=dense_qwen, help="a dense Qwen3.5, named as for synth_gguf.py")
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--prompt", default="512", help="tokens whose prefill is timed (default: 512)")
    arguments, flags = parser.parse_known_args()
    shape: Qwen = arguments.shape

    print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|")
    byte_rates = []
    for name, (write, embedding_type) in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "model"
            write(model, shape)
            token_bytes = answer_of(arguments.binary, "info", "--json", model)["weight_bytes"]
            if not shape.tie_word_embeddings:
                token_bytes -= stored_bytes(shape.tensors(embedding_type)["token_embd.weight"])
            read_seconds = time_reading([path for path in Path(folder).rglob("*") if path.is_file()])
            began = time.perf_counter()
            with hearth(arguments.binary, str(model), "--draft", "none", *flags) as server:
                start_seconds = time.perf_counter() - began
                timed = ["--depth", 0, "--prompt", arguments.prompt]
                result = answer_of(arguments.binary, "bench", "--json", server.url, *timed)
        prefill, decode = (result[phase]["tokens_per_second"] for phase in ("prefill", "decode"))
        byte_rates.append(decode * token_bytes)
        print(
            f"| {name} | {prefill:,.1f} | {decode:,.1f} | {byte_rates[-1] / 1e9:,.1f} "
            f"| {byte_rates[-1] / byte_rates[0]:.2f} | {start_seconds:.2f} | {start_seconds / read_seconds:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
