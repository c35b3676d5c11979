"""Forward passes against transformers in float32."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from harness import DEVICE, KINDLING_BF16, KINDLING_GGUF, KINDLING_MLX, Server, user
from reference_models import convert_to_gguf, dequantized_gguf, dequantized_mlx, differences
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


@pytest.mark.parametrize("name", ["kindling", "smollm2"])
def test_bf16_checkpoints_match(name):
    path = KINDLING_BF16
    if name == "smollm2":
        from huggingface_hub import snapshot_download

        path = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*.json", "model.safetensors"],
            ignore_patterns=["*/*"],
        )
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


SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
SCALED = {"rope_theta": 1000.0, "factor": 8.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama3": (
        "Llama",
        {
            "hidden_size": 192,
            "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
        },
    ),
    "linear": (
        "Llama",
        {"hidden_size": 192, "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}},
    ),
    "qwen2-yarn": (
        "Qwen2",
        {"hidden_size": 384, "rope_parameters": {"rope_type": "yarn", "attn_factor": 0.83, **SCALED}},
    ),
    "qwen3-yarn": ("Qwen3", {"rope_parameters": {"rope_type": "yarn", "attention_factor": 1.4, **SCALED}}),
    "qwen3": ("Qwen3", {"tie_word_embeddings": True}),
    "qwen3.5": ("Qwen3_5Text", {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 6}),
}


def random_model(family, settings):
    """Every parameter is random: with the default initialisation a wrong forward pass passes too."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**SHAPE | settings)).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter) * 0.3)
        else:
            parameter.normal_(std=parameter.shape[-1] ** -0.5 * (2.5 if "lm_head" in name or "embed" in name else 1))
        if name.endswith("A_log"):
            parameter.uniform_(-4, 0)
    return model


@pytest.fixture(scope="module")
def random_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {name: random_model(*settings) for name, settings in FAMILIES.items()}
    for name, model in models.items():
        model.save_pretrained(folder / name, max_shard_size="3MB")
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(KINDLING_MLX / file, folder / name)
    return folder, models


@pytest.fixture(scope="module")
def converted(random_models):
    folder, _ = random_models
    convert_to_gguf(
        [
            [folder / name, "--outfile", folder / f"{name}.gguf", *["--no-mtp"] * (name == "qwen3.5")]
            for name in FAMILIES
        ]
    )


@pytest.mark.parametrize("suffix", ["", ".gguf"])
@pytest.mark.parametrize("name", FAMILIES)
def test_random_models_of_each_family_match(request, random_models, name, suffix):
    folder, models = random_models
    if suffix:
        request.getfixturevalue("converted")
    prompt = np.random.default_rng(0).integers(0, 4000, 300).tolist()
    assert models[name](torch.tensor([prompt])).logits.std() > 2
    with Server(folder / (name + suffix), "--no-cache") as server:
        assert differences(server, models[name], prompt).max() < 0.05
