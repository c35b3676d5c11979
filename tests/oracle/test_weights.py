"""Every stored type gives the same floats as the `gguf` package, or as MLX."""

import io
import itertools
import json
import math
import struct
import subprocess

import gguf
import numpy as np
import pytest
from harness import BINARY, KINDLING_BF16, KINDLING_GGUF, KINDLING_MLX

TYPES = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4
    IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S""".split()


def hearth_weights(model):
    output = io.BytesIO(subprocess.check_output([BINARY.parent / "tests/dump_weights", model]))
    weights = {}
    while line := output.readline():
        name, *sizes = line.decode().split()
        shape = [int(size) for size in sizes]
        weights[name] = np.frombuffer(output.read(4 * math.prod(shape)), np.float32).reshape(shape)
    return weights


def assert_same_bits(actual, expected, zeros_alike=False):
    def bits(values):
        values = np.where((values == 0) & zeros_alike, np.float32(0), values)
        return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)

    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(bits(actual[name]), bits(values), name, strict=True)


def gguf_weights(*paths):
    tensors = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    with np.errstate(all="ignore"):
        return {t.name: gguf.dequantize(t.data, t.tensor_type).reshape(t.shape[::-1]) for t in tensors}


def random_blocks(name):
    """Random bytes, so that every scale occurs: negative, subnormal and infinite too."""
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = np.random.default_rng(1).integers(0, 256, (3, 37, 1536 // block, size), np.uint8)
    if name == "MXFP4":  # 255 is not a number, which the package reads as 2^128
        blocks[..., 0] = np.minimum(blocks[..., 0], 254)
    return blocks.reshape(3, 37, -1)


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    for name, (values, kind) in tensors.items():
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", TYPES)
def test_gguf_type(name, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", {name: (random_blocks(name), name)})
    assert_same_bits(hearth_weights(path), gguf_weights(path))


def test_q2_0(tmp_path):
    """The package lacks it. Its blocks are as large as Q4_0's, and hold twice the weights."""
    blocks = random_blocks("Q4_0").reshape(-1, 18)
    path = write_gguf(tmp_path / "model.gguf", {"w": (blocks, "Q4_0")})
    old, new = (struct.pack("<QQI", columns, len(blocks), kind) for columns, kind in ((32, 2), (64, 42)))
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2, np.uint8) & 3).reshape(-1, 64)
    with np.errstate(all="ignore"):
        expected = (codes.astype("<f4") - 1) * blocks[:, :2].copy().view("<f2").astype("<f4")
    assert_same_bits(hearth_weights(path), {"w": expected})


@pytest.mark.parametrize("factors", [[0.3], [0.3, -7, 1e-4]])
def test_nvfp4_factors(factors, tmp_path):
    factors = np.array(factors, "<f4")
    tensors = {"m.weight": (random_blocks("NVFP4"), "NVFP4"), "m.scale": (factors, "F32")}
    path = write_gguf(tmp_path / "model.gguf", tensors)
    expected = gguf_weights(path)
    expected["m.weight"] = expected["m.weight"] * factors[:, None, None]
    assert_same_bits(hearth_weights(path), expected)


def test_split_gguf(tmp_path):
    tensors = {name: (random_blocks(name), name) for name in TYPES}
    write_gguf(tmp_path / "model.gguf", tensors, split_max_tensors=8, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for name in (parts[0], parts[2], tmp_path):
        assert_same_bits(hearth_weights(name), gguf_weights(*parts))


def test_kindling_gguf():
    assert_same_bits(hearth_weights(KINDLING_GGUF), gguf_weights(KINDLING_GGUF))


@pytest.fixture(name="mx")
def mlx_core():
    return pytest.importorskip("mlx.core")


def mlx_weights(mx, folder):
    """In float32, since MLX would round the weights to the type of their scales."""
    stored = {name: array for path in folder.glob("*.safetensors") for name, array in mx.load(str(path)).items()}
    quantization = json.loads((folder / "config.json").read_text()).get("quantization", {})
    for module in [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]:
        settings = quantization.get(module, quantization)
        parts = [stored.pop(f"{module}.{part}") for part in ("scales", "biases") if f"{module}.{part}" in stored]
        stored[f"{module}.weight"] = mx.dequantize(
            stored[f"{module}.weight"],
            *(part if part.dtype == mx.uint8 else part.astype(mx.float32) for part in parts),
            **{key: settings[key] for key in ("bits", "group_size", "mode") if key in settings},
            dtype=mx.float32,
        )
    return {name: np.array(array.astype(mx.float32)) for name, array in stored.items()}


@pytest.mark.parametrize("folder", [KINDLING_MLX, KINDLING_BF16], ids=["mlx", "bf16"])
def test_kindling_safetensors(mx, folder):
    if not folder.exists():
        pytest.skip(f"{folder} is absent")
    assert_same_bits(hearth_weights(folder), mlx_weights(mx, folder))


def write_mlx(mx, folder, tensors, quantization):
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps({"quantization": quantization}))


AFFINE = [{"bits": bits, "group_size": group} for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
MODES = [
    {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    {"bits": 4, "group_size": 16, "mode": "nvfp4"},
    {"bits": 8, "group_size": 32, "mode": "mxfp8"},
]


@pytest.mark.parametrize("usual", [{"bits": 4, "group_size": 64}, MODES[0]], ids=["affine", "mxfp4"])
def test_mlx_widths_groups_modes_and_overrides(mx, usual, tmp_path):
    mx.random.seed(2)
    tensors, quantization = {}, dict(usual)
    for index, (settings, dtype) in enumerate(itertools.product(AFFINE + MODES, (mx.float16, mx.bfloat16, mx.float32))):
        module = f"layers.{index}"
        if settings != usual:
            quantization[module] = settings
        weights = mx.random.normal((2, 19, 384)) * mx.exp(mx.random.normal((2, 19, 1)))
        parts = mx.quantize(weights.astype(dtype), **settings)
        tensors |= {f"{module}.{name}": part for name, part in zip(("weight", "scales", "biases"), parts, strict=False)}
    write_mlx(mx, tmp_path, tensors, quantization)
    assert_same_bits(hearth_weights(tmp_path), mlx_weights(mx, tmp_path), zeros_alike=True)


def test_mlx_global_scales(mx, tmp_path):
    mx.random.seed(3)
    weights = mx.random.normal((3, 19, 96)) * mx.array([1, 0.01, 30]).reshape(3, 1, 1)
    greatest = mx.abs(weights).max(axis=(1, 2))
    experts = [mx.quantize(weights[i], mode="nvfp4", global_scale=greatest[i]) for i in range(3)]
    codes, scales = (mx.stack(list(parts)) for parts in zip(*experts, strict=True))
    write_mlx(mx, tmp_path, {"m.weight": codes, "m.scales": scales, "m.global_scale": greatest}, MODES[1])
    expected = [mx.dequantize(*experts[i], mode="nvfp4", global_scale=greatest[i], dtype=mx.float32) for i in range(3)]
    np.testing.assert_allclose(hearth_weights(tmp_path)["m.weight"], np.array(mx.stack(expected)), rtol=3e-7)
