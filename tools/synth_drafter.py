#!/usr/bin/env python3
"""Makes a model from synth_gguf.py count, and writes a DFlash2 drafter whose drafts for it are right at a set rate.

The model must be a Q4_K file whose head is not tied, and is changed in place: after token t it then says t + 1. Both
keep the shapes and types of real ones, and so their speed. The rate says nothing of a real drafter's.

Rows of the embedding and of the head are made of random codes, each a block of 256 columns:

    block         0         1         2             3      4 and on
    embedding t   constant  group(t)  group(t)      zeros  own(t + 1)
    head t        zeros     group(t)  group(t - 8)  zeros  own(t)

The embedding outweighs all that the layers add, so own() gives the model its next token. A group is 8 tokens. The
drafter's first layer hands the anchor's first blocks to its masks, and the rest add nothing. So its 16 candidates are
the anchor's group and the next. Its selector, whose features come from the constant, then takes the token after the
one before, except after tokens that were marked at random.
"""

import argparse
from pathlib import Path
from typing import cast

import gguf
import numpy as np
from numpy.typing import NDArray
from synth_gguf import content, stored_bytes, stored_type
from synth_shapes import SHAPES, Qwen, Spec, find_shape, network, norms
from synth_types import Type, random, set_scales

BLOCK, GROUP, RANK, MASK = 256, 8, 256, 1
LAYERS, QUERY_HEADS, KV_HEADS, HEAD, WINDOW = 5, 32, 8, 128, 2048
CODES, HANDED_BLOCKS = 1 << 16, 4  # the last code is all zeros
EMBEDDING_DEVIATION, LOGIT = 64, 60

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float16] | NDArray[np.float32]


def make_codes() -> tuple[Bytes, Bytes, NDArray[np.float32]]:
    """The same random blocks in Q4_K and in Q6_K, and their values in the latter, which have a deviation of 1."""
    wide = random.integers(0, 256, (CODES, Type.Q6_K.block[1]), np.uint8)
    set_scales(Type.Q6_K, wide, 1 / 74)
    values = gguf.dequantize(wide, gguf.GGMLQuantizationType.Q6_K)
    nibbles = np.clip(np.round(values * 4.6 + 7.5), 0, 15).astype(np.uint8).reshape(CODES, 4, 2, 32)
    narrow = np.zeros((CODES, Type.Q4_K.block[1]), np.uint8)
    narrow[:, 16:] = (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).reshape(CODES, -1)
    set_scales(Type.Q4_K, narrow, EMBEDDING_DEVIATION / (8 * 4.6))
    narrow[-1], wide[-1] = 0, 0
    return narrow, wide, values


def make_it_count(path: Path, shape: Qwen, narrow: Bytes, wide: Bytes) -> None:
    tokens, blocks = np.arange(shape.vocab_size), shape.hidden_size // BLOCK
    group = 1 + tokens // GROUP
    head = random.integers(1, CODES - 1, (len(tokens), blocks))
    embedding = np.roll(head, -1, 0)
    zeros = np.full(len(tokens), CODES - 1)
    embedding[:, :HANDED_BLOCKS] = np.stack([tokens * 0, group, group, zeros], 1)
    head[:, :HANDED_BLOCKS] = np.stack([zeros, group, np.roll(group, GROUP), zeros], 1)
    embedding[MASK] = CODES - 1
    changed: dict[str, Bytes | Floats] = {
        "token_embd.weight": narrow.take(embedding, 0),
        "output.weight": wide.take(head, 0),
        "output_norm.weight": np.full(shape.hidden_size, LOGIT / shape.hidden_size, np.float32),
    }
    sizes = {name: -(-stored_bytes(spec) // 32) * 32 for name, spec in shape.tensors(Type.Q4_K).items()}
    with path.open("r+b") as file:
        offset = file.seek(0, 2) - sum(sizes.values())
        places = {}
        for name, size in sizes.items():
            places[name], offset = offset, offset + size
        file.seek(max(places["output_norm.weight"], 0))
        if shape.tie_word_embeddings or len(set(np.fromfile(file, np.float32, shape.hidden_size))) != 1:
            raise SystemExit(f"{path} is not a Q4_K file of that shape from synth_gguf.py, with a head of its own")
        for name, values in changed.items():
            file.seek(places[name])
            values.tofile(file)


def layer_tensors(shape: Qwen, is_first: bool) -> dict[str, Spec | Floats]:
    hidden, queries, keys = shape.hidden_size, QUERY_HEADS * HEAD, KV_HEADS * HEAD
    passing = np.zeros((2, 2, hidden), np.float32)
    passing[:, 0] = 1
    tensors: dict[str, Spec | Floats] = {
        **norms(hidden, "attn_norm", "ffn_norm"),
        **norms(HEAD, "attn_k_norm"),
        "attn_q_norm.weight": Spec((HEAD,), 0.0 if is_first else 1.0),
        "attn_q.weight": Spec((queries, hidden), Type.Q4_K),
        "attn_k.weight": Spec((keys, hidden), Type.Q4_K),
        "attn_v.weight": Spec((keys, hidden), Type.Q4_K),
        "attn_output.weight": Spec((hidden, queries), Type.Q4_K, 0),
        **network("", Type.Q4_K, hidden, shape.intermediate_size or 3 * hidden),
        **{f"{part}_conv_base": passing for part in ("attn", "ffn")},
        **{f"{part}_conv_proj.weight": Spec((hidden // 4, hidden), Type.Q4_K, 0) for part in ("attn", "ffn")},
    }
    tensors["ffn_down.weight"] = cast(Spec, tensors["ffn_down.weight"])._replace(gain=0)
    if is_first:  # all keys weigh the same, and only the anchor has a value
        output, columns = np.zeros((hidden, queries), np.float16), np.arange(keys)
        output[columns, columns // HEAD * HEAD * (QUERY_HEADS // KV_HEADS) + columns % HEAD] = 64
        tensors |= {"attn_v.weight": 64 * np.eye(keys, hidden, dtype=np.float16), "attn_output.weight": output}
    return tensors


def drafter_tensors(shape: Qwen, constant: NDArray[np.float32], rate: float) -> dict[str, Spec | Floats]:
    hidden, tokens = shape.hidden_size, np.arange(shape.vocab_size)
    features = np.zeros((RANK, hidden), np.float16)
    features[:, :BLOCK] = np.sign(constant) / 4
    successors = np.array([-1, 1], np.float16).take(random.integers(0, 2, (len(tokens), RANK), np.uint8))
    chosen = np.where(random.random(len(tokens)) < rate, tokens + 1, tokens) % len(tokens)
    return {
        "fc.weight": Spec((hidden, LAYERS * hidden), Type.Q4_K, 0),
        **norms(hidden, "enc.output_norm", "output_norm"),
        "selector_hidden.weight": features,
        "selector_successor.weight": successors,
        "selector_predecessor.weight": successors[chosen],
        **{f"blk.{i}.{name}": each for i in range(LAYERS) for name, each in layer_tensors(shape, i == 0).items()},
    }


def write_drafter(path: Path, shape: Qwen, tensors: dict[str, Spec | Floats]) -> None:
    writer = gguf.GGUFWriter(path, "dflash")
    settings = {
        "block_count": LAYERS,
        "context_length": shape.max_position_embeddings,
        "embedding_length": shape.hidden_size,
        "feed_forward_length": shape.intermediate_size or 3 * shape.hidden_size,
        "attention.head_count": QUERY_HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.sliding_window": WINDOW,
        "attention.causal": 0,
        "block_size": GROUP,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": RANK,
        "selector_top_k": 2 * GROUP,
    }
    for name, value in settings.items():
        writer.add_uint32(f"dflash.{name}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_array("dflash.attention.sliding_window_pattern", [True] * LAYERS)
    writer.add_array("dflash.target_layers", [1 + i * shape.num_hidden_layers // LAYERS for i in range(LAYERS)])
    writer.add_mask_token_id(MASK)
    for name, each in tensors.items():
        if isinstance(each, Spec):
            kind = cast(gguf.GGMLQuantizationType, stored_type(each))
            writer.add_tensor_info(name, each.dimensions, np.dtype(np.float32), stored_bytes(each), kind)
        else:
            writer.add_tensor_info(name, each.shape, each.dtype, each.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for each in tensors.values():
        writer.write_tensor_data(content(each) if isinstance(each, Spec) else each)
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=find_shape, help=f"{', '.join(SHAPES)}, or the path of a config.json")
    parser.add_argument("model", type=Path)
    parser.add_argument("drafter", type=Path)
    parser.add_argument(
        "--rate", type=float, default=0.76, help="that a draft is right if those before it are; 0.76 gives 3.7 a round"
    )
    arguments = parser.parse_args()
    if not isinstance(arguments.shape, Qwen) or arguments.shape.hidden_size < 2 * HANDED_BLOCKS * BLOCK:
        parser.error("it needs a Qwen3.5 with a hidden size of 2048 or more")
    narrow, wide, values = make_codes()
    make_it_count(arguments.model, arguments.shape, narrow, wide)
    write_drafter(arguments.drafter, arguments.shape, drafter_tensors(arguments.shape, values[0], arguments.rate))


if __name__ == "__main__":
    main()
