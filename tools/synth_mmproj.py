#!/usr/bin/env python3
"""Writes Qwen3.5's vision tower with seeded random weights, as an mmproj file for the models of synth_gguf.py."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from synth_types import random

PATCH_SIDE, MERGED_SIDE, TABLE_SIDE = 16, 2, 48


class Tower(NamedTuple):
    layers: int
    width: int
    ffn: int
    heads: int
    output_width: int


TOWERS = {
    "kindling": Tower(2, 64, 96, 1, 256),
    "0.8B": Tower(12, 768, 3072, 12, 1024),
    "4B": Tower(24, 1024, 4096, 16, 2560),
    "27B": Tower(27, 1152, 4304, 16, 5120),
    "35B-A3B": Tower(27, 1152, 4304, 16, 2048),
}

Tensors = Iterator[tuple[str, NDArray[np.floating]]]


def normal(deviation: float, *shape: int) -> NDArray[np.float32]:
    return random.standard_normal(shape, np.float32) * np.float32(deviation)


def linear(name: str, outputs: int, inputs: int, gain: float = 1) -> Tensors:
    yield f"{name}.weight", normal(gain * inputs**-0.5, outputs, inputs).astype(np.float16)
    yield f"{name}.bias", normal(gain / 10, outputs)


def norm(name: str, width: int) -> Tensors:
    yield f"{name}.weight", np.ones(width, np.float32)
    yield f"{name}.bias", np.zeros(width, np.float32)


def tensors(tower: Tower) -> Tensors:
    width, merged = tower.width, MERGED_SIDE**2 * tower.width
    for frame in ("", ".1"):
        yield f"v.patch_embd.weight{frame}", normal(1 / 32, width, 3, PATCH_SIDE, PATCH_SIDE)
    yield "v.patch_embd.bias", normal(0.1, width)
    yield "v.position_embd.weight", normal(0.5, TABLE_SIDE**2, width)
    for layer in range(tower.layers):
        yield from norm(f"v.blk.{layer}.ln1", width)
        yield from linear(f"v.blk.{layer}.attn_qkv", 3 * width, width)
        yield from linear(f"v.blk.{layer}.attn_out", width, width)
        yield from norm(f"v.blk.{layer}.ln2", width)
        yield from linear(f"v.blk.{layer}.ffn_up", tower.ffn, width)
        yield from linear(f"v.blk.{layer}.ffn_down", width, tower.ffn)
    yield from norm("v.post_ln", width)
    yield from linear("mm.0", merged, merged)
    yield from linear("mm.2", tower.output_width, merged, gain=0.05)  # about as long as a token's embedding


def write_tower(path: Path, tower: Tower) -> None:
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    writer.add_bool("clip.use_gelu", True)
    for key, count in {
        "block_count": tower.layers,
        "embedding_length": tower.width,
        "feed_forward_length": tower.ffn,
        "attention.head_count": tower.heads,
        "projection_dim": tower.output_width,
        "patch_size": PATCH_SIDE,
        "image_size": TABLE_SIDE * PATCH_SIDE,
        "spatial_merge_size": MERGED_SIDE,
    }.items():
        writer.add_uint32(f"clip.vision.{key}", count)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    for name, values in tensors(tower):
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=TOWERS, help="of the model that it is for")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    write_tower(arguments.output, TOWERS[arguments.shape])


if __name__ == "__main__":
    main()
