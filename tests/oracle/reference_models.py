"""Models in transformers, in float32, and how far a server's log-probabilities are from theirs."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import BINARY, KINDLING_GGUF, KINDLING_MLX, backend_flags, private_environment
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

torch.set_grad_enabled(False)

GGUF_LAYER_NAMES = {
    "attn_norm.weight": "input_layernorm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "attn_output.weight": "self_attn.o_proj.weight",
    "attn_qkv.weight": "linear_attn.in_proj_qkv.weight",
    "attn_gate.weight": "linear_attn.in_proj_z.weight",
    "ssm_alpha.weight": "linear_attn.in_proj_a.weight",
    "ssm_beta.weight": "linear_attn.in_proj_b.weight",
    "ssm_conv1d.weight": "linear_attn.conv1d.weight",
    "ssm_norm.weight": "linear_attn.norm.weight",
    "ssm_out.weight": "linear_attn.out_proj.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    **{f"attn_{x}.weight": f"self_attn.{x}_proj.weight" for x in "qkv"},
    **{f"attn_{x}_norm.weight": f"self_attn.{x}_norm.weight" for x in "qk"},
    **{f"ffn_{x}.weight": f"mlp.{x}_proj.weight" for x in ("gate", "up", "down")},
}


def sampled_logprobs(server, prompt, count):
    reply = server.complete(prompt, max_tokens=count, logprobs=5, ignore_eos=True, temperature=1, seed=1)
    return reply["choices"][0]["logprobs"]


def position_differences(logprobs, model, prompt):
    """For each position of a reply: of its token, and of the top five."""
    tokens = logprobs["token_ids"]
    expected = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0].log_softmax(-1)
    found = []
    rows = zip(tokens, logprobs["token_logprobs"], logprobs["top_logprobs"], expected, strict=True)
    for token, logprob, top, theirs in rows:
        # Tokens are keyed by their text, which two can share, so the top ones are compared by rank.
        ranked = np.array(sorted(top.values(), reverse=True)) - theirs.topk(5).values.numpy() if len(top) == 5 else []
        found.append(np.abs([theirs[token].item() - logprob, *ranked]))
    assert sum(len(position) > 1 for position in found) > len(tokens) // 2
    return found


def differences(server, model, prompt, count=16):
    return np.concatenate(position_differences(sampled_logprobs(server, prompt, count), model, prompt))


def doctors_reading(model, home):
    """Its verdicts on the two passages, which come first. The other checks are not waited for."""
    command = [BINARY, "doctor", model, "--context", "1024", *backend_flags()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=private_environment(home)) as process:
        lines = list(itertools.islice((line for line in process.stdout if " reads " in line), 2))
        process.terminate()
    print("", *lines, sep="\n", end="")
    return [line.split()[0] for line in lines]


def drafted_rounds(model, drafter, width, prompt):
    """Each whole round's position, and its first token and drafts."""
    command = [BINARY.parent / "tests/dump_drafts", model, drafter, width, *prompt]
    rows = [list(map(int, line.split())) for line in subprocess.check_output(list(map(str, command))).splitlines()]
    rounds = [(row[0], row[1:]) for row in rows if len(row) == 2 + width]
    assert len(rounds) >= 8
    return rounds


def kept_tokens(prompt, rounds):
    """For one pass of a reference, which then has no state to roll back."""
    tokens = list(prompt)
    for position, block in rounds:
        tokens[position:] = block
    return tokens


def kindling_from(weights):
    """Converters add 1 to the norms, and change the convolution's shape."""
    config = Qwen3_5TextConfig(**json.loads((KINDLING_MLX / "config.json").read_text())["text_config"])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        has_one = name.endswith("norm.weight") and "linear_attn" not in name
        parameter.copy_(weights[name].reshape(parameter.shape) - int(has_one))
    return model


def dequantized_mlx():
    stored = load_file(KINDLING_MLX / "model.safetensors")
    weights = {}
    for name, tensor in stored.items():
        module = name.removesuffix(".weight")
        values = tensor
        if f"{module}.scales" in stored:
            packed = tensor.view(torch.uint8)
            codes = torch.stack([packed & 15, packed >> 4], -1).reshape(len(tensor), -1, 64)
            values = (
                codes * stored[f"{module}.scales"].float()[..., None] + stored[f"{module}.biases"].float()[..., None]
            )
        weights[name.removeprefix("language_model.")] = values.float()
    return kindling_from(weights)


def in_grouped_order(name, tensor, key_heads=2):
    """GGUF tiles the value heads over the key heads."""

    def regroup(values, width):
        return values.reshape(-1, key_heads, width, *values.shape[1:]).transpose(0, 1).reshape(values.shape)

    if name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        return torch.cat([tensor[: 2 * key_heads * 128], regroup(tensor[2 * key_heads * 128 :], 128)])
    if name == "ssm_out.weight":
        return regroup(tensor.T, 128).T
    if name in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
        return regroup((-tensor).log() if name == "ssm_a" else tensor, 1)
    return regroup(tensor, 128) if name == "attn_gate.weight" else tensor


def dequantized_gguf():
    gguf = pytest.importorskip("gguf")
    weights = {}
    for stored in gguf.GGUFReader(KINDLING_GGUF).tensors:
        tensor = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        weights[stored.name] = tensor
        if stored.name.startswith("blk."):
            _, layer, name = stored.name.split(".", 2)
            weights[f"model.layers.{layer}.{GGUF_LAYER_NAMES.get(name, name)}"] = in_grouped_order(name, tensor)
    weights["model.embed_tokens.weight"] = weights["token_embd.weight"]
    weights["model.norm.weight"] = weights["output_norm.weight"]
    return kindling_from(weights)


def convert_to_gguf(conversions):
    """Runs llama.cpp's converter on each list of arguments, in one process. It does not know Kindling's tokenizer."""
    source = Path(os.environ.get("LLAMA_CPP_SOURCE", "/nonexistent"))
    if not source.exists():
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source")
    script = """if True:
        import json, sys
        import convert_hf_to_gguf as converter
        from conversion.base import TextModel
        from conversion.gemma import Gemma4Model
        Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
        TextModel.get_vocab_base_pre = lambda *_: "qwen35"
        for arguments in json.loads(sys.argv[1]):
            sys.argv[1:] = arguments
            converter.main()
    """
    arguments = json.dumps([[*map(str, conversion), "--outtype", "f32"] for conversion in conversions])
    done = subprocess.run(
        [sys.executable, "-c", script, arguments], cwd=source, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
