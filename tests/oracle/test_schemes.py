"""FP8, AWQ, GPTQ, compressed-tensors and ModelOpt: their weights against their makers' code, and whole models.

QUANTIZERS names the folder of the makers' packages. Without it, only the whole models are tested.
"""

import functools
import importlib
import json
import os
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from harness import DEVICE, Server, run_hearth
from quantized_models import SCHEMES, packed_scheme, quantize_modules
from random_models import FAMILIES, SHAPE, randomize, save_checkpoint
from safetensors.torch import load_file
from test_weights import assert_same_bits, hearth_weights

QUANTIZERS = Path(os.environ.get("QUANTIZERS", "/nonexistent"))
PROMPT = np.random.default_rng(0).integers(0, 4000, 80).tolist()


@functools.cache
def makers_file(path):
    """Their packages would import a GPU's kernels, and much else, around these files."""
    return runpy.run_path(QUANTIZERS / path)


def by_transformers(parts, _settings):
    unpacker = importlib.import_module("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)
    return unpacker._dequantize_one(parts["weight"], parts["weight_scale_inv"], torch.float32)


def by_autoawq(parts, settings):
    unpack = makers_file("awq/utils/packing_utils.py")["dequantize_gemm"]
    return unpack(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, settings["group_size"]).T


def by_auto_gptq(parts, settings):
    """It knows only the first format, which differs from the second by one scale."""
    inputs, outputs = len(parts["g_idx"]), parts["scales"].shape[1]
    layer = makers_file("auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py")["QuantLinear"](
        settings["bits"], settings["group_size"], inputs, outputs, bias=False, weight_dtype=torch.float32
    )
    layer.load_state_dict(parts)
    shift = layer.scales[parts["g_idx"]] if settings["checkpoint_format"] == "gptq_v2" else 0
    return (layer(torch.eye(inputs)) + shift).T


def by_compressed_tensors(parts, settings):
    with mock.patch.object(sys, "path", [*sys.path, str(QUANTIZERS)]):
        package = importlib.import_module("compressed_tensors")
    scheme = package.quantization.QuantizationScheme(**settings["config_groups"]["group_0"])
    compressor = package.BaseCompressor.get_value_from_registry(settings["format"])
    if parts["weight_scale"].dtype in (torch.float16, torch.bfloat16):  # or it would round the weights likewise
        parts = parts | {"weight_scale": parts["weight_scale"].float()}
    in_float32 = functools.partial(package.compressors.nvfp4.helpers.unpack_fp4_from_uint8, dtype=torch.float32)
    with mock.patch.object(package.compressors.nvfp4.base, "unpack_fp4_from_uint8", in_float32):
        return compressor.decompress(parts, scheme)["weight"].float()


def by_modelopt(parts, settings):
    name = "modelopt.torch.quantization"
    stand_ins = {
        f"{name}.{rest}": mock.MagicMock() for rest in ("utils", "utils.numeric_utils", "backends", "backends.utils")
    }
    for package in ("modelopt", "modelopt.torch", name, f"{name}.qtensor"):
        stand_ins[package] = types.ModuleType(package)
        stand_ins[package].__path__ = [str(QUANTIZERS.joinpath(*package.split(".")))]
    sys.modules.update(stand_ins)
    codes, scales = parts["weight"], parts["weight_scale"]
    if settings["quant_algo"] == "FP8":
        tensor = importlib.import_module(f"{name}.qtensor.fp8_tensor").FP8QTensor(codes.shape, torch.float32, codes)
        return tensor.dequantize(scale=scales, block_sizes=None)
    shape = (len(codes), 2 * codes.shape[1])
    tensor = importlib.import_module(f"{name}.qtensor.nvfp4_tensor").NVFP4QTensor(shape, torch.float32, codes)
    return tensor.dequantize(scale=scales, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})


MAKERS = {
    "fp8": by_transformers,
    "awq": by_autoawq,
    "gptq": by_auto_gptq,
    "compressed-tensors": by_compressed_tensors,
    "modelopt": by_modelopt,
}


def random_matrix(*shape):
    torch.manual_seed(1)
    return torch.randn(shape) * torch.randn(*shape[:-1], 1).exp() * 0.02


def read_back(folder, settings, stored):
    save_checkpoint(folder / "model", {"quantization_config": settings}, stored)
    return hearth_weights(folder / "model")


def assert_same_weights(actual, expected, scheme):
    """NVFP4's two factors are multiplied in another order, which may move the last bit."""
    if scheme in ("nvfp4", "modelopt"):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=3e-7)
    else:
        assert_same_bits({scheme: actual}, {scheme: expected.numpy()}, zeros_alike=True)


@pytest.mark.skipif(not QUANTIZERS.exists(), reason="QUANTIZERS does not name the makers' packages")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_weights_equal_their_makers(scheme, tmp_path):
    settings, pack = SCHEMES[scheme]
    parts, values = pack(random_matrix(256, 640))
    expected = MAKERS[settings["quant_method"]]({name: part.contiguous() for name, part in parts.items()}, settings)
    assert_same_weights(values.numpy(), expected, scheme)
    weights = read_back(tmp_path, settings, {f"m.{name}": part for name, part in parts.items()})
    assert_same_weights(weights["m.weight"], expected, scheme)


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        ("fp8", (200, 704)),
        ("fp8", (7, 192)),
        ("fp8", (3, 256, 192)),
        ("float-tensor", (3, 5, 64)),
        ("float-row", (3, 5, 64)),
        ("gptq", (40, 704)),
        ("packed-zeros", (37, 96)),
        ("packed-3-zeros", (3, 32, 128)),
        ("packed-zeros", (9, 70016)),
    ],
    ids=str,
)
def test_short_last_blocks_stacks_and_long_rows(scheme, shape, tmp_path):
    settings, pack = SCHEMES[scheme]
    name = "m.weight" if len(shape) == 2 else "experts.down_proj"
    stored, unpacked = quantize_modules({name: random_matrix(*shape)}, pack, bool)
    stored = {key.replace("down_proj_packed", "down_proj"): part for key, part in stored.items()}
    assert_same_weights(read_back(tmp_path, settings, stored)[name], unpacked[name], scheme)


def test_the_shards_of_a_table_share_its_scale(tmp_path):
    settings, pack = SCHEMES["modelopt-fp8"]
    parts, values = pack(random_matrix(6, 160))
    shards = {f"table.shard_{i}.weight": codes for i, codes in enumerate(parts["weight"].chunk(2))}
    weights = read_back(tmp_path, settings, shards | {"table.weight_scale": parts["weight_scale"]})
    assert_same_weights(np.concatenate([weights[name] for name in shards]), values, "fp8")


def test_widths_that_the_shapes_do_not_tell_follow_the_targets(tmp_path):
    (narrow, pack_narrow), (wide, pack_wide) = SCHEMES["packed-128"], packed_scheme(8, 64, True)
    groups = {"a": narrow["config_groups"]["group_0"], "b": wide["config_groups"]["group_0"] | {"targets": ["re:.*w$"]}}
    tensors = {"narrow_m.weight": random_matrix(8, 256), "m_w.weight": random_matrix(8, 128)}
    stored, first = quantize_modules(tensors, pack_narrow, lambda name: "narrow" in name)
    stored, second = quantize_modules(stored, pack_wide, lambda name: name == "m_w.weight")
    weights = read_back(tmp_path, narrow | {"config_groups": groups}, stored)
    assert_same_weights(weights["narrow_m.weight"], first["narrow_m.weight"], "packed")
    assert_same_weights(weights["m_w.weight"], second["m_w.weight"], "packed")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Attention, delta layers, a dense block and experts. All the experts are chosen, so that no near tie decides."""
    folder = tmp_path_factory.mktemp("floats")
    widths = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256, "hidden_size": 256}
    experts = {"num_experts": 4, "num_experts_per_tok": 4}
    torch.manual_seed(1)
    config = transformers.Qwen3_5MoeTextConfig(**SHAPE | FAMILIES["qwen3.5-moe"][1] | widths | experts)
    randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def is_quantized(name):
    return name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight"))


def scores_of(folder):
    with Server(folder, "--no-cache") as server:
        reply = server.complete(PROMPT, max_tokens=1, echo=True, logprobs=0)
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(PROMPT)])


@pytest.fixture(scope="module")
def unrounded(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unrounded") / "model"
    save_checkpoint(folder, *model)
    return scores_of(folder)


@pytest.mark.parametrize("scheme", ["fp8", "awq", "gptq", "packed", "packed-zeros", "nvfp4", "modelopt"])
def test_a_whole_model_answers_as_its_unpacked_twin(model, unrounded, scheme, tmp_path):
    """Integer matmuls round their activations, which must matter far less than the rounding of the weights."""
    (config, tensors), (settings, pack) = model, SCHEMES[scheme]
    stored, unpacked = quantize_modules(tensors, pack, is_quantized)
    assert any(".experts.3.down_proj.weight" in name for name in tensors)
    if scheme == "gptq":  # as AutoGPTQ once wrote them
        stored["model.layers.3.self_attn.o_proj.bias"] = torch.zeros(config["hidden_size"])
    save_checkpoint(tmp_path / "twin", config, unpacked)
    save_checkpoint(
        tmp_path / scheme, config | ({} if scheme == "modelopt" else {"quantization_config": settings}), stored
    )
    if scheme == "modelopt":
        (tmp_path / scheme / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    types_read = json.loads(run_hearth("info", tmp_path / scheme, "--json").stdout)["type_bytes"]
    assert len(types_read.keys() & {"FP8", "FP4", "INT"}) == 1

    scores, twin = scores_of(tmp_path / scheme), scores_of(tmp_path / "twin")
    error, rounding = np.median(np.abs(scores - twin)), np.median(np.abs(unrounded - twin))
    print(f"\n{scheme} on {DEVICE}: median {error:.5f} from its twin, which is {rounding:.4f} from the unrounded")
    assert 4 * error < rounding
    if scheme == "fp8" and DEVICE == "cpu":
        assert np.array_equal(scores, twin)
