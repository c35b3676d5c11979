#!/usr/bin/env python3
"""Writes an FP8 checkpoint: a dense Qwen3.5 of seeded random weights for speed benchmarks, or Kindling, rounded.

As in Qwen's own, each block of 128 by 128 weights has a scale, and the embedding, the head and the delta rule's two
narrow projections are BF16.
"""

import argparse
import functools
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import synth_mlx
from numpy.typing import NDArray
from synth_gguf import KINDLING, stored_type
from synth_mlx import Stored
from synth_shapes import Qwen, Spec
from synth_types import Type, random

BLOCK = 128
CODE_MAX = 448
CODE_DEVIATION = CODE_MAX / 4  # the largest of a block's normal weights is about four deviations
POOL_WEIGHTS = 8_000_009
BF16_MODULES = ("embed_tokens", "lm_head", "in_proj_a", "in_proj_b")

Floats = NDArray[np.float32]


def e4m3(values: Floats) -> NDArray[np.uint8]:
    """The nearest codes."""
    exponents, fractions = np.divmod(np.arange(127), 8)
    levels = np.where(exponents, (8 + fractions) * 2.0 ** (exponents - 10), fractions / 512)
    codes = np.searchsorted((levels[:-1] + levels[1:]) / 2, np.abs(values))
    return np.asarray(codes + 128 * (values < 0), np.uint8)


def bfloat16(values: Floats) -> NDArray[np.uint16]:
    return ((values.view(np.uint32) + 0x8000) >> 16).astype("<u2")


def held(name: str, dtype: str, array: NDArray[np.generic]) -> Stored:
    return Stored(name, dtype, array.shape, lambda: [array.tobytes()])


@functools.cache
def pool(dtype: str, deviation: float) -> memoryview:
    values = random.standard_normal(POOL_WEIGHTS, np.float32) * np.float32(deviation)
    return (bfloat16(values) if dtype == "BF16" else e4m3(values)).data


def repeated(name: str, dtype: str, dimensions: tuple[int, ...], deviation: float) -> Stored:
    """A pool of random weights over and over, from a random place, so that a large model takes only its writing."""

    def pieces() -> Iterator[memoryview]:
        first, left = int(random.integers(POOL_WEIGHTS)), math.prod(dimensions)
        while left:
            piece = pool(dtype, deviation)[first : first + left]
            first, left = 0, left - len(piece)
            yield piece

    return Stored(name, dtype, dimensions, pieces)


def random_tensors(gguf_name: str, spec: Spec) -> Iterator[Stored]:
    module, deviation = synth_mlx.module_name(gguf_name), spec.gain * spec.dimensions[-1] ** -0.5
    if stored_type(spec) == Type.F32:
        yield from synth_mlx.stored_tensors(gguf_name, spec)
    elif module.endswith(BF16_MODULES):
        yield repeated(f"{module}.weight", "BF16", spec.dimensions, deviation)
    else:
        yield repeated(f"{module}.weight", "F8_E4M3", spec.dimensions, CODE_DEVIATION)
        scales = random.uniform(0.9, 1.1, [math.ceil(size / BLOCK) for size in spec.dimensions])
        yield held(f"{module}.weight_scale_inv", "F32", (scales * deviation / CODE_DEVIATION).astype(np.float32))


def read_kindling() -> dict[str, Floats]:
    """Its MLX folder's weights, unpacked."""
    content = (KINDLING / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    del header["__metadata__"]
    tensors = {}
    for name, entry in header.items():
        stored = np.frombuffer(content[start:][slice(*entry["data_offsets"])], np.uint8)
        if entry["dtype"] == "U32":
            values = np.stack([stored & 15, stored >> 4], -1).astype(np.float32)
        else:
            values = (stored.view("<u2").astype(np.uint32) << 16).view(np.float32)
        tensors[name] = values.reshape(*entry["shape"][:-1], -1)
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        scales, biases = (tensors.pop(f"{module}.{part}").repeat(synth_mlx.GROUP, -1) for part in ("scales", "biases"))
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"] * scales + biases
    return tensors


def rounded_tensors(name: str, values: Floats) -> Iterator[Stored]:
    if values.ndim != 2 or name.removesuffix(".weight").endswith(BF16_MODULES):
        yield held(name, "BF16", bfloat16(values))
        return
    blocks = values.reshape(-1, BLOCK, values.shape[1] // BLOCK, BLOCK)
    scales = np.abs(blocks).max((1, 3), keepdims=True) / np.float32(CODE_MAX)
    yield held(name, "F8_E4M3", e4m3(blocks / scales).reshape(values.shape))
    yield held(f"{name}_scale_inv", "F32", scales[:, 0, :, 0])


def write_folder(folder: Path, shape: Qwen | None) -> None:
    """Without a shape, it is Kindling."""
    if shape:
        synth_mlx.write_settings(folder, shape)
        tensors = [each for name, spec in shape.tensors(Type.Q4_0).items() for each in random_tensors(name, spec)]
    else:
        shutil.copytree(KINDLING, folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
        tensors = [each for name, values in read_kindling().items() for each in rounded_tensors(name, values)]
    config = json.loads((folder / "config.json").read_bytes())
    del config["quantization"]
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    synth_mlx.write_tensors(folder / "model.safetensors", tensors)


def shape_or_kindling(name: str) -> Qwen | None:
    """An argument's type."""
    return None if name == "kindling" else synth_mlx.dense_qwen(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=shape_or_kindling, help="kindling, or a dense Qwen3.5 as for synth_gguf.py")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_folder(arguments.folder, arguments.shape)


if __name__ == "__main__":
    main()
