"""Random models of each family against transformers, from each form of their files."""

import copy
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from harness import DEVICE, Server
from random_models import (
    FAMILIES,
    in_mlx_form,
    multimodal_checkpoint,
    quantize_as_mlx,
    random_model,
    save_checkpoint,
    save_text_only,
)
from reference_models import convert_to_gguf, position_differences, sampled_logprobs

TOLERANCE = 0.05
PROMPT = np.random.default_rng(0).integers(0, 4000, 300).tolist()
REPLY_TOKENS = 48
NEAR_TIE = 0.01  # between two of a router's scores, which have a deviation of 1

MULTIMODAL = ["qwen3.5-moe", "gemma-E4B", "gemma-12B", "gemma-26B-A4B", "gemma3-4B"]
TEXT_ONLY = ["qwen3-next", "nemotron", "nemotron-moe"]
# GGUF cannot describe the first, and the converter knows the second only in its multimodal form.
IN_GGUF = [name for name in FAMILIES if name not in ("qwen3-moe-partly", "gemma-12B")]
FUSED = ["llama3", "qwen2-yarn", "qwen3", "qwen3.5-moe", "gemma-E4B", "gemma-26B-A4B"]
FORMS = [
    *[(name, "") for name in FAMILIES],
    *[(name, ".gguf") for name in IN_GGUF],
    *[(name, form) for name in MULTIMODAL for form in ("-multimodal", "-multimodal.gguf", "-mlx")],
    *[(name, form) for name in TEXT_ONLY for form in ("-stacked", "-mlx")],
]

model_of = functools.cache(random_model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("models")
    for name in FAMILIES:
        save_text_only(model_of(name), made / name)
    for name in MULTIMODAL + TEXT_ONLY:
        config, tensors = multimodal_checkpoint(name, model_of(name))
        save_checkpoint(made / f"{name}-{'multimodal' if name in MULTIMODAL else 'stacked'}", config, tensors)
        save_checkpoint(made / f"{name}-mlx", config, in_mlx_form(tensors, name.startswith("qwen")))
    return made


@pytest.fixture(scope="module")
def converted(folder):
    names = [name + form.removesuffix(".gguf") for name, form in FORMS if form.endswith(".gguf")]
    convert_to_gguf(
        [
            [folder / name, "--outfile", folder / f"{name}.gguf", *["--no-mtp"] * ("3.5" in name or "next" in name)]
            for name in names
        ]
    )


@functools.cache
def reply_of(path, *flags):
    with Server(path, "--no-cache", *flags) as server:
        return sampled_logprobs(server, PROMPT, REPLY_TOKENS)


def compare(reply, model, flipped):
    """The worst difference at each position, and the routers' near ties as (token, layer).

    At those in `flipped`, the reference takes the runner-up in place of its last expert.
    """
    ties, layers = [], itertools.count()

    def route(shares, k, dim, **options):
        if shares.shape[dim] == 1:  # Nemotron first chooses its only group
            return shares.topk(k, dim)
        layer, (values, experts) = next(layers), shares.topk(k + 1, dim)
        # Its shares are sigmoids with a bias, whose slope is at most a quarter.
        gaps = 4 * (values[:, k - 1] - values[:, k]) if options else (values[:, k - 1] / values[:, k]).log()
        for token in torch.nonzero(gaps < NEAR_TIE).flatten().tolist():
            ties.append((token, layer))
            if (token, layer) in flipped:
                experts[token, k - 1] = experts[token, k]
        return values[:, :k], experts[:, :k]

    with mock.patch("torch.topk", route):
        return np.array([found.max() for found in position_differences(reply, model, PROMPT)]), ties


def worst_differences(path, model):
    """Rounding may decide a near tie either way, and later tokens feel it, so the reference may follow suit."""
    reply, flipped, tried = reply_of(path), set(), (-1, 0)
    worst, ties = compare(reply, model, flipped)
    while np.median(worst) < TOLERANCE <= worst.max() and (later := [tie for tie in ties if tie > tried]):
        tried = min(later)
        other_worst, other_ties = compare(reply, model, flipped | {tried})
        if np.sum(other_worst**2) < 0.98 * np.sum(worst**2):
            worst, ties, flipped = other_worst, other_ties, flipped | {tried}
    return worst, len(flipped)


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_each_family_matches(request, folder, name, form):
    if form.endswith(".gguf"):
        request.getfixturevalue("converted")
    model = model_of(name)
    assert model(torch.tensor([PROMPT[:32]])).logits.std() > 2
    worst, flips = worst_differences(folder / (name + form), model)
    print(f"\n{name}{form} on {DEVICE}: median {np.median(worst):.5f}, max {worst.max():.5f}, {flips} flips")
    assert worst.max() < TOLERANCE


def test_activations_as_large_as_the_published_gemma_3s(tmp_path):
    """The 270M's residual reaches 104,000 in a few columns, its normed rows 280, and its values 470."""
    model = copy.deepcopy(model_of("gemma3-4B"))
    branch_gains = torch.full([model.config.hidden_size], 2000.0)
    branch_gains[[5, 77]] = 20000
    for name, weight in model.named_parameters():
        if "layernorm" in name or name == "model.norm.weight":
            weight.copy_((weight + 1) * (branch_gains if "post_" in name else 30) - 1)
        elif name.endswith(("gate_proj.weight", "up_proj.weight", "embed_tokens.weight")):
            weight.div_(30 if "embed" in name else 10)
        elif name.endswith("v_proj.weight"):
            weight.mul_(4)
    residuals = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[:-1]
    assert max(rows.abs().max() for rows in residuals) > 104000
    save_text_only(model, tmp_path / "loud")
    worst, _ = worst_differences(tmp_path / "loud", model)
    print(f"\nloud Gemma 3 on {DEVICE}: median {np.median(worst):.5f}, max {worst.max():.5f}")
    assert worst.max() < TOLERANCE


@pytest.fixture(scope="module")
def fused(folder):
    convert_to_gguf(
        [
            [folder / name, "--outfile", folder / f"{name}-qkv.gguf", "--fuse-qkv", *["--no-mtp"] * ("3.5" in name)]
            for name in FUSED
        ]
    )


@pytest.mark.usefixtures("converted", "fused")
@pytest.mark.parametrize("flags", [(), ("--quantize", "q4")], ids=["floats", "quantized"])
@pytest.mark.parametrize("name", FUSED)
def test_fused_queries_keys_and_values_change_no_bit(folder, name, flags):
    apart, together = folder / f"{name}.gguf", folder / f"{name}-qkv.gguf"
    assert together.read_bytes().count(b"attn_qkv.") > apart.read_bytes().count(b"attn_qkv.")
    assert reply_of(together, *flags) == reply_of(apart, *flags)


@pytest.mark.parametrize("name", [*MULTIMODAL, "qwen3-next", "nemotron-moe"])
def test_a_quantized_mlx_folder_matches(tmp_path, name):
    """Quantized products round their activations too. That must matter far less than the rounding of the weights."""
    model = copy.deepcopy(model_of(name))
    config, tensors = multimodal_checkpoint(name, model)
    widths = {"mlp.gate": 8, "shared_expert_gate": 8, "router.proj": 8, "up_proj": 5, "down_proj": 3, "per_layer": 6}
    stored, settings = quantize_as_mlx(in_mlx_form(tensors, name.startswith("qwen")), widths)
    save_checkpoint(tmp_path / name, config | {"quantization": settings}, stored)
    rounded, original = (compare(reply_of(tmp_path / name), each, set())[0] for each in (model, model_of(name)))
    print(f"\n{name}: median {np.median(rounded):.4f}, and {np.median(original):.4f} from the unrounded weights")
    assert 4 * np.median(rounded) < np.median(original)


def no_rope(model):
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq"):
            buffer.zero_()


def every_pair_turns(model):
    frequencies = model.model.rotary_emb.full_attention_inv_freq
    frequencies.copy_(frequencies[1] ** torch.arange(len(frequencies)))


def longer_window(model):
    model.config.sliding_window += 1


def shorter_window(model):
    model.config.sliding_window -= 1


def swapped_norms(model):
    layer = model.model.layers[1]
    layer.input_layernorm, layer.post_attention_layernorm = layer.post_attention_layernorm, layer.input_layernorm


def dropped_expert(model):
    layer = model.model.layers[1]
    (layer if hasattr(layer, "experts") else layer.mlp).experts.down_proj[0].zero_()


def no_layer_scalar(model):
    model.model.layers[1].layer_scalar.fill_(1)


def no_softcap(model):
    model.config.final_logit_softcapping = None


def kv_of_an_earlier_layer(model):
    model.model.layers[0].self_attn.store_full_length_kv = True
    model.model.layers[2].self_attn.store_full_length_kv = False


def unscaled_rope(model):
    model.model.rotary_emb.full_attention_inv_freq.mul_(8)


def one_rope_for_all(model):
    rope = model.model.rotary_emb
    rope.sliding_attention_inv_freq.copy_(rope.full_attention_inv_freq)


def scaled_by_head_size(model):
    for layer in model.model.layers:
        layer.self_attn.scaling = model.config.head_dim**-0.5


def norm_without_one(model):
    model.model.layers[1].post_feedforward_layernorm.weight.sub_(1)


def gates_in_the_wrong_order(model):
    weight = model.model.layers[1].linear_attn.in_proj_ba.weight
    weight.copy_(weight.unflatten(0, (2, 2, -1)).transpose(0, 1).flatten(0, 2).clone())


def no_skip(model):
    model.model.layers[2].mixer.D.zero_()


def no_convolution_bias(model):
    model.model.layers[2].mixer.conv1d.bias.zero_()


def one_norm_for_all_groups(model):
    model.model.layers[2].mixer.norm.group_size *= 2


def slower_decay(model):
    model.model.layers[0].mixer.A_log.sub_(0.2)


def no_choice_bias(model):
    model.model.layers[1].mixer.gate.e_score_correction_bias.zero_()


def unscaled_experts(model):
    model.model.layers[1].mixer.gate.routed_scaling_factor = 1


GEMMAS = [name for name in FAMILIES if name.startswith("gemma") and name != "gemma3-27B"]
MIXTURES = ["qwen3-moe", "qwen3.5-moe", "gemma-26B-A4B"]
FAULTS = [
    *[(name, fault) for name in ["qwen3-moe", "qwen3.5-moe", *GEMMAS] for fault in (no_rope, swapped_norms)],
    *[(name, fault) for name in GEMMAS for fault in (longer_window, shorter_window)],
    *[(name, dropped_expert) for name in MIXTURES],
    *[("gemma-E2B", fault) for fault in (every_pair_turns, no_layer_scalar, no_softcap, kv_of_an_earlier_layer)],
    *[("gemma3-4B", fault) for fault in (unscaled_rope, one_rope_for_all, norm_without_one)],
    ("gemma3-27B", scaled_by_head_size),
    *[("qwen3-next", fault) for fault in (no_rope, gates_in_the_wrong_order)],
    *[("nemotron", fault) for fault in (no_skip, no_convolution_bias, one_norm_for_all_groups, slower_decay)],
    *[("nemotron-moe", fault) for fault in (no_choice_bias, unscaled_experts)],
]


@pytest.mark.parametrize(("name", "plant"), FAULTS)
def test_a_fault_in_the_reference_is_caught(folder, name, plant):
    model = copy.deepcopy(model_of(name))
    plant(model)
    worst, _ = worst_differences(folder / name, model)
    print(f"\n{name} with {plant.__name__}: {np.sum(worst >= TOLERANCE)} positions fail, by up to {worst.max():.3f}")
    assert worst.max() > 4 * TOLERANCE
