"""Kindling still calls tools once llama.cpp has quantized it to each type from Q2_K up."""

import json
import os
import shutil
import subprocess

import gguf
import numpy as np
import pytest
from harness import BASH, KINDLING_GGUF, Server, user

QUANTIZE = shutil.which(os.environ.get("LLAMA_QUANTIZE", "llama-quantize"))
TYPES = "Q2_K Q3_K MXFP4 Q4_0 Q4_1 Q5_0 Q5_1 Q5_K Q6_K Q8_0".split()
# Their quantizers take a second for a million weights, so they get one layer unless every layer is asked for.
SLOW_TYPES = "IQ3_XXS IQ3_S IQ4_XS IQ4_NL".split()
SLOW_LAYERS = "." if os.environ.get("QUANTIZE_EVERY_LAYER") else r"blk\.3\."

pytestmark = pytest.mark.skipif(not QUANTIZE, reason="LLAMA_QUANTIZE does not name llama.cpp's llama-quantize")


def write_even_importance(path):
    writer = gguf.GGUFWriter(path, "")
    writer.add_array("imatrix.datasets", ["even"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(KINDLING_GGUF).tensors:
        writer.add_tensor(f"{tensor.name}.in_sum2", np.ones((1, tensor.shape[0]), np.float32))
        writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def requantize(name, path):
    flags = ["--allow-requantize", "--tensor-type", f"{SLOW_LAYERS if name in SLOW_TYPES else '.'}={name}"]
    if name == "IQ3_XXS":
        flags += ["--imatrix", write_even_importance(path.with_name("importance.gguf"))]
    done = subprocess.run([QUANTIZE, *flags, KINDLING_GGUF, path, "Q8_0"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    types = [tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors]
    assert types.count(name) >= (7 if name in SLOW_TYPES else 50)


def assert_calls_a_tool(model, *flags):
    with Server(model, "--no-cache", *flags) as server:
        reply = server.chat([user("Kindling, run `ls -la` with timeout 5000.")], tools=[BASH])
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "bash"
    assert json.loads(call["function"]["arguments"]) == {"command": "ls -la", "timeout": 5000}


@pytest.mark.parametrize("name", TYPES + SLOW_TYPES)
def test_each_type(name, tmp_path):
    requantize(name, tmp_path / "model.gguf")
    assert_calls_a_tool(tmp_path / "model.gguf")


def test_quantizing_at_load(tmp_path):
    requantize("BF16", tmp_path / "model.gguf")
    for choice in ("q8", "q4"):
        assert_calls_a_tool(tmp_path / "model.gguf", "--quantize", choice)
