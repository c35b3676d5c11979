"""Every stored type gives the same floats as the `gguf` package, or as MLX's published formula."""

import io
import json
import math
import subprocess

import gguf
import numpy as np
import pytest
from harness import BINARY, KINDLING_BF16, KINDLING_GGUF, KINDLING_MLX

TYPES = ["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]


def hearth_weights(model):
    output = io.BytesIO(subprocess.check_output([BINARY.parent / "tests/dump_weights", model]))
    weights = {}
    while line := output.readline():
        name, *sizes = line.decode().split()
        shape = [int(size) for size in sizes]
        weights[name] = np.frombuffer(output.read(4 * math.prod(shape)), np.float32).reshape(shape)
    return weights


def assert_same_bits(actual, expected):
    def bits(values):
        return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)

    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(bits(actual[name]), bits(values), name, strict=True)


def gguf_weights(*paths):
    tensors = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    with np.errstate(all="ignore"):
        return {t.name: gguf.dequantize(t.data, t.tensor_type).reshape(t.shape[::-1]) for t in tensors}


def write_random_gguf(path, types, **options):
    """Random bytes, so that every scale occurs: negative, subnormal and infinite too."""
    random = np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, "test", **options)
    for name in types:
        kind = gguf.GGMLQuantizationType[name]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor(name, random.integers(0, 256, (3, 37, 768 // block * size), np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", TYPES)
def test_gguf_type(name, tmp_path):
    write_random_gguf(tmp_path / "model.gguf", [name])
    assert_same_bits(hearth_weights(tmp_path / "model.gguf"), gguf_weights(tmp_path / "model.gguf"))


def test_split_gguf(tmp_path):
    write_random_gguf(tmp_path / "model.gguf", TYPES, split_max_tensors=4, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for name in (parts[0], parts[2], tmp_path):
        assert_same_bits(hearth_weights(name), gguf_weights(*parts))


def test_kindling_gguf():
    assert_same_bits(hearth_weights(KINDLING_GGUF), gguf_weights(KINDLING_GGUF))


def read_safetensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, info in json.loads(data[8:start]).items():
        if name != "__metadata__":
            begin, end = info["data_offsets"]
            dtype = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U32": "<u4"}[info["dtype"]]
            values = np.frombuffer(data[start + begin : start + end], dtype).reshape(info["shape"])
            yield name, (values.astype("<u4") << 16).view("<f4") if info["dtype"] == "BF16" else values


def folder_weights(folder):
    stored = dict(item for path in folder.glob("*.safetensors") for item in read_safetensors(path))
    quantization = json.loads((folder / "config.json").read_text()).get("quantization", {})
    for module in [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]:
        settings = quantization.get(module, quantization)
        words, bits = stored[f"{module}.weight"], settings["bits"]
        codes = (words[..., None] >> np.arange(0, 32, bits, dtype="<u4") & 2**bits - 1).reshape(*words.shape[:-1], -1)
        scales, biases = (
            stored.pop(f"{module}.{part}").astype("<f4").repeat(settings["group_size"], -1)
            for part in ("scales", "biases")
        )
        stored[f"{module}.weight"] = scales * codes.astype("<f4") + biases
    return {name: values.astype("<f4") for name, values in stored.items()}


@pytest.mark.parametrize("folder", [KINDLING_MLX, KINDLING_BF16], ids=["mlx", "bf16"])
def test_kindling_safetensors(folder):
    if not folder.exists():
        pytest.skip(f"{folder} is absent")
    assert_same_bits(hearth_weights(folder), folder_weights(folder))


def test_mlx_widths_groups_and_overrides(tmp_path):
    random = np.random.default_rng(2)
    quantization, header, data = {"bits": 4, "group_size": 64}, {}, b""

    def add(name, dtype, values):
        nonlocal data
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + values.nbytes]}
        data += values.tobytes()

    for bits, group, dtype in [(b, g, d) for b in (4, 8) for g in (32, 64, 128) for d in ("F16", "BF16")]:
        module = f"layers.{bits}.{group}.{dtype}"
        if (bits, group) != (4, 64):
            quantization[module] = {"bits": bits, "group_size": group}
        add(f"{module}.weight", "U32", random.integers(0, 2**32, (2, 19, 384 * bits // 32), "<u4"))
        for part in ("scales", "biases"):
            values = random.normal(size=(2, 19, 384 // group)).astype("<f4")
            halves = values.astype("<f2") if dtype == "F16" else (values.view("<u4") >> 16).astype("<u2")
            add(f"{module}.{part}", dtype, halves)
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (tmp_path / "config.json").write_text(json.dumps({"quantization": quantization}))
    assert_same_bits(hearth_weights(tmp_path), folder_weights(tmp_path))
