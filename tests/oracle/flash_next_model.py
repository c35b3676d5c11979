"""A small random Qwen3.8-Flash-Next, the forms in which it is published, and a reference that follows near ties."""

import contextlib
import copy
import itertools
import types
from unittest import mock

import numpy as np
import torch
import transformers
from random_models import in_mlx_form

EOS = 4000
BUDGET, SHARDS = 32, 12  # over 10 shards, so that sorting their names as text fails
NEAR_TIE = 0.01  # as a share of the greater score
TEXT = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "full_attention"],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "output_gate_type": "sigmoid",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64,
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": BUDGET,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": SHARDS,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
}
VISION = {
    "depth": 1,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 208,
    "num_position_embeddings": 36,
    "out_hidden_size": TEXT["hidden_size"],
}


def randomize(module):
    """By default the norms and the n-gram convolution are zeros."""
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-4, 0)
        elif parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter) * 0.3)
        elif name.endswith(("embed_tokens.weight", "ngram_embedding.weight", "pos_embed.weight")):
            parameter.normal_()
        else:
            inputs = parameter[0].numel() if "patch_embed" in name else parameter.shape[-1]
            is_quartered = "_down." in name or "inject" in name  # by the model
            gain = 5 if "lm_head" in name else 4 if is_quartered else 1
            parameter.normal_(std=gain * inputs**-0.5)
    return module.eval()


def random_flash_next(vocabulary=TEXT["vocab_size"], image=4002):
    torch.manual_seed(1)
    tokens = {"image_token_id": image, "vision_start_token_id": image - 1, "vision_end_token_id": image + 1}
    text = copy.deepcopy(TEXT) | {"vocab_size": vocabulary}
    config = transformers.Qwen4ExpConfig(text_config=text, vision_config=VISION, **tokens)
    return randomize(transformers.Qwen4ExpForConditionalGeneration(config))


def as_published(model, extra=None):
    """The settings and tensors, with the names of layers and shards that `save_pretrained` would change."""
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    config["text_config"]["layer_types"] = TEXT["layer_types"]
    config["vision_config"]["deepstack_visual_indexes"] = []
    tensors = model.state_dict() | (extra or {})
    table = next(name for name in tensors if name.endswith("ngram_embedding.weight"))
    for index, shard in enumerate(tensors.pop(table).tensor_split(SHARDS)):
        tensors[table.replace(".weight", f".shard_{index}.weight")] = shard
    return config, tensors


def as_mlx(tensors, adds_one):
    """MLX's converters differ in whether they add 1 to the norms."""
    converted = in_mlx_form(tensors, is_qwen=True)
    for name, tensor in converted.items():
        if not adds_one and "norm" in name and "linear_attn" not in name:
            converted[name] = tensor - 1
    return {name.replace(".shard_", ".shards."): tensor for name, tensor in converted.items()}


@contextlib.contextmanager
def choosing(flipped=frozenset(), ties_go_to_earlier=True):
    """Gives the routers and indexers Hearth's rule for ties, and yields a list of the near ties that they meet.

    Each is (position, place). At those in `flipped`, the runner-up is taken in place of the last choice.
    """
    ties, routers, calls, topk = [], itertools.count(), itertools.count(), torch.topk

    def choose(scores, count, first_position, place):
        """Each row of the scores is a position's."""
        values, order = (scores if ties_go_to_earlier else scores.flip(1)).sort(descending=True, stable=True)
        if scores.shape[1] > count:
            last, runner_up = values[:, count - 1].numpy(), values[:, count].numpy()
            for row in np.flatnonzero((last > runner_up) & (last - runner_up < NEAR_TIE * np.maximum(last, 0.1))):
                ties.append((first_position + row, place))
                if ties[-1] in flipped:
                    order[row, count - 1] = order[row, count]
        return order[:, :count] if ties_go_to_earlier else scores.shape[1] - 1 - order[:, :count]

    def route(shares, k, dim):
        experts = choose(shares, k, 0, f"router {next(routers)}")
        return shares.gather(dim, experts), experts

    layer = {"first_call": 0, "blocks": 0, "number": 0}

    def index(scores, k, dim=-1):
        """A layer calls it once for each position from 3 on."""
        if dim != 0:
            return topk(scores, k, dim)
        call = next(calls)
        if len(scores) < layer["blocks"]:
            layer.update(first_call=call, number=layer["number"] + 1)
        layer["blocks"] = len(scores)
        chosen = choose(scores[None], k, call - layer["first_call"] + 3, f"indexer {layer['number']}")
        return types.SimpleNamespace(indices=chosen[0])

    with mock.patch("torch.topk", route), mock.patch("torch.Tensor.topk", index):
        yield ties
