"""The benchmarks' random models are files that Hearth and their formats' own libraries read."""

import json
import math
import subprocess
import sys

import gguf
import mlx.core as mx
import pytest
from harness import BINARY, ROOT, Server
from safetensors.torch import load_file

SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "vocab_size": 4608,
}


def tool(name, *arguments):
    command = [sys.executable, ROOT / "tools" / name, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def shape(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE))
    return tmp_path / "config.json"


def test_a_mixed_file_has_each_of_its_types(shape, tmp_path):
    tool("synth_gguf.py", shape, tmp_path / "mixed.gguf", "mixed")
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "mixed.gguf").tensors}
    assert types == {"F32", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q8_0"}


def test_an_mlx_folder_has_weights_of_the_usual_size_and_a_token_for_every_id(shape, tmp_path):
    tool("synth_mlx.py", shape, tmp_path / "mlx")
    tensors = mx.load(str(tmp_path / "mlx/model.safetensors"))
    parts = [tensors[f"language_model.lm_head.{part}"] for part in ("weight", "scales", "biases")]
    head = mx.dequantize(*parts, group_size=64, bits=4).astype(mx.float32) * math.sqrt(256)
    assert head.shape == (4608, 256)
    assert (head.mean().item(), head.std().item()) == pytest.approx((0, 1), abs=0.02)
    with Server(tmp_path / "mlx") as server:
        assert server.call("/detokenize", {"tokens": [4607]})["content"] == " w4607"


def test_an_fp8_folder_has_weights_of_the_usual_size(shape, tmp_path):
    tool("synth_fp8.py", shape, tmp_path / "fp8")
    tensors = load_file(tmp_path / "fp8/model.safetensors")
    name = "language_model.model.layers.0.mlp.down_proj.weight"
    scales = tensors[f"{name}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    down = tensors[name].float() * scales * math.sqrt(512)
    assert (down.mean().item(), down.std().item()) == pytest.approx((0, 1), abs=0.05)


def test_each_format_is_timed(shape):
    _, _, *rows = tool("bench_formats.py", shape, "--binary", BINARY, "--prompt", "16").splitlines()
    assert [row.split("|")[1].strip() for row in rows] == ["Q4_K", "mixed", "MLX 4-bit"]


def test_a_drafter_is_right_at_its_set_rate(tmp_path):
    """With 7 drafts, a rate of 0.6 gives 2.46 tokens a round."""
    shape, model, drafter = (tmp_path / name for name in ("config.json", "model.gguf", "drafter.gguf"))
    shape.write_text(json.dumps(SHAPE | {"hidden_size": 2048, "vocab_size": 6144, "tie_word_embeddings": False}))
    tool("synth_gguf.py", shape, model)
    tool("synth_drafter.py", shape, model, drafter, "--rate", "0.6")
    cases = ["--tokens", "200", "--depths", "0", "--streams", "", "--copies", "", "--draft-width", "7"]
    row = tool("bench_drafts.py", model, drafter, "--binary", BINARY, *cases).splitlines()[2]
    assert float(row.split("|")[5]) == pytest.approx(2.46, abs=0.4)
