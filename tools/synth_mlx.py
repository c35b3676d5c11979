#!/usr/bin/env python3
"""Writes a dense Qwen3.5 of seeded random weights as an MLX 4-bit folder, for speed and memory benchmarks.

The tokenizer is Kindling's, padded to the model's vocabulary.
"""

import argparse
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from synth_gguf import KINDLING, content, padding_tokens, stored_type
from synth_shapes import Qwen, Spec, find_shape
from synth_types import Type, random

BITS, GROUP = 4, 64
MIDDLE_CODE, CODE_DEVIATION = 7.5, math.sqrt(255 / 12)
ITEM_BYTES = {"BF16": 2, "U32": 4, "F32": 4, "F8_E4M3": 1}

# By GGUF's names.
TRUNK_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_out": "linear_attn.out_proj",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


class Stored(NamedTuple):
    name: str
    dtype: str
    dimensions: tuple[int, ...]
    make: Callable[[], Iterable[bytes | memoryview]]

    @property
    def size(self) -> int:
        return math.prod(self.dimensions) * ITEM_BYTES[self.dtype]


def module_name(gguf_name: str) -> str:
    stem = gguf_name.removesuffix(".weight")
    if stem in TRUNK_NAMES:
        return f"language_model.{TRUNK_NAMES[stem]}"
    _, layer, role = stem.split(".", 2)
    return f"language_model.model.layers.{layer}.{LAYER_NAMES[role]}"


def bfloat16(spec: Spec) -> Iterator[bytes]:
    yield (content(spec).view(np.uint32) >> 16).astype("<u2").tobytes()


def stored_tensors(gguf_name: str, spec: Spec) -> Iterator[Stored]:
    module = module_name(gguf_name)
    if stored_type(spec) == Type.F32:
        name = f"{module}.weight" if gguf_name.endswith(".weight") else module
        if gguf_name.endswith("ssm_a"):
            spec = spec._replace(fill=0.0)  # the logarithm of the rate
        dimensions = (*spec.dimensions, 1) if len(spec.dimensions) == 2 else spec.dimensions  # the convolution
        yield Stored(name, "BF16", dimensions, partial(bfloat16, spec))
        return
    rows, columns = spec.dimensions
    scale = spec.gain * columns**-0.5 / CODE_DEVIATION
    code_bytes, groups = rows * columns * BITS // 8, (rows, columns // GROUP)
    yield Stored(f"{module}.weight", "U32", (rows, columns * BITS // 32), lambda: [random.bytes(code_bytes)])
    for part, value in (("scales", scale), ("biases", -MIDDLE_CODE * scale)):
        yield Stored(f"{module}.{part}", "BF16", groups, partial(bfloat16, Spec(groups, value)))


def write_tensors(path: Path, tensors: list[Stored]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "mlx"}}
    offset = 0
    for tensor in tensors:
        offsets = [offset, offset := offset + tensor.size]
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.dimensions, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.writelines(tensor.make())


def write_settings(folder: Path, shape: Qwen) -> None:
    """All of a folder but its tensors."""
    folder.mkdir(exist_ok=True)
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        shutil.copyfile(KINDLING / name, folder / name)

    config = json.loads((KINDLING / "config.json").read_bytes())
    settings = config["text_config"]
    settings |= {name: value for name, value in asdict(shape).items() if name in settings}
    del settings["layer_types"], settings["mtp_num_hidden_layers"]
    config["tie_word_embeddings"] = shape.tie_word_embeddings
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    tokenizer = json.loads((KINDLING / "tokenizer.json").read_bytes())
    first = len(tokenizer["model"]["vocab"]) + len(tokenizer["added_tokens"])
    tokenizer["model"]["vocab"] |= {text: i for i, text in enumerate(padding_tokens(first, shape.vocab_size), first)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_folder(folder: Path, shape: Qwen) -> None:
    write_settings(folder, shape)
    tensors = [each for name, spec in shape.tensors(Type.Q4_0).items() for each in stored_tensors(name, spec)]
    write_tensors(folder / "model.safetensors", tensors)


def dense_qwen(name: str) -> Qwen:
    """An argument's type."""
    shape = find_shape(name)
    if not isinstance(shape, Qwen) or shape.num_experts:
        raise argparse.ArgumentTypeError(f"{name} is not a dense Qwen3.5")
    return shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=dense_qwen, help="a dense Qwen3.5, named as for synth_gguf.py")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_folder(arguments.folder, arguments.shape)


if __name__ == "__main__":
    main()
