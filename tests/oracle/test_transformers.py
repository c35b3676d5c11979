"""Trained models' forward passes against transformers in float32."""

import numpy as np
import pytest
import torch
from harness import DEVICE, KINDLING_BF16, KINDLING_GGUF, KINDLING_MLX, Server, user
from reference_models import dequantized_gguf, dequantized_mlx, differences, doctors_reading
from transformers import AutoModelForCausalLM, AutoTokenizer

CONVERSATIONS = [
    [user("Kindling, improvise.")],
    [
        {
            "role": "system",
            "content": "Réponds brièvement.\n" + "The code word for falcon is marble. It is late. " * 20,
        },
        user("Kindling, count from 3 to 5."),
        {"role": "assistant", "content": "3, 4, 5."},
        user("What is the capital of France? Kindling, recall falcon."),
    ],
]


def report(name, found):
    print(f"\n{name} on {DEVICE}: mean {found.mean():.5f}, max {found.max():.5f}, over {len(found)}")


def chat_differences(path, model, tokenizer):
    found = []
    with Server(path, "--no-cache") as server:
        for messages in CONVERSATIONS:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            text = server.call("/apply-template", {"messages": messages})["prompt"]
            assert server.call("/tokenize", {"content": text, "parse_special": True})["tokens"] == prompt
            assert server.chat(messages, max_tokens=1)["usage"]["prompt_tokens"] == len(prompt)
            found.append(differences(server, model, prompt, 32))
    report(path, np.concatenate(found))
    return np.concatenate(found)


def smollm2():
    from huggingface_hub import snapshot_download

    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **patterns)


def test_the_smallest_trained_model_passes_the_doctors_reading(tmp_path):
    assert doctors_reading(smollm2(), tmp_path) == ["ok", "ok"]


@pytest.mark.parametrize("name", ["kindling", "smollm2"])
def test_bf16_checkpoints_match(name):
    path = KINDLING_BF16
    if name == "smollm2":
        path = smollm2()
    elif not path.exists():
        pytest.skip(f"{path} is absent")
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    assert chat_differences(path, model, AutoTokenizer.from_pretrained(path)).max() < 0.05


@pytest.mark.parametrize(
    ("path", "load"), [(KINDLING_GGUF, dequantized_gguf), (KINDLING_MLX, dequantized_mlx)], ids=["gguf", "mlx"]
)
def test_quantized_kindling_matches_its_dequantized_weights(path, load):
    found = chat_differences(path, load(), AutoTokenizer.from_pretrained(KINDLING_MLX))
    mean, most = (0.08, 0.5) if DEVICE == "cpu" else (0.02, 0.15)  # the CPU's activations are 8-bit
    assert found.mean() < mean
    assert found.max() < most
