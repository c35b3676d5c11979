"""Small random models of each family, made by transformers, and the forms in which they are published."""

import copy
import json
import re
import shutil

import torch
import transformers
from harness import KINDLING_MLX
from safetensors.torch import save_file

torch.set_grad_enabled(False)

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
HYBRID = {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
NEMOTRON = {
    "mamba_num_heads": 8,
    "mamba_head_dim": 80,
    "n_groups": 2,
    "chunk_size": 16,
    "time_step_min": 1e-9,  # transformers alone takes it for a floor, and only in a prefill
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
    "routed_scaling_factor": 2.5,
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": 24,
    "global_head_dim": 128,
    "final_logit_softcapping": 10.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 4096,
}
LARGE_GEMMA = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SMALL_GEMMA = GEMMA | {
    "num_hidden_layers": 7,
    "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,
    "hidden_size_per_layer_input": 32,
}
GEMMA3 = {"num_hidden_layers": 7, "num_attention_heads": 4, "sliding_window": 24, "query_pre_attn_scalar": 64}
GEMMA3_ROPE = {"rope_theta": 5e4, "rope_local_base_freq": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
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
    "qwen3-moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-partly": (
        "Qwen3Moe",
        EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "qwen3.5": ("Qwen3_5Text", HYBRID),
    "qwen3.5-moe": ("Qwen3_5MoeText", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3-next": ("Qwen3Next", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "nemotron": ("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M-M*-"}),
    "nemotron-moe": (
        "NemotronH",
        NEMOTRON | {"hybrid_override_pattern": "MEM*E", "ssm_state_size": 256, "mamba_head_dim": 32},
    ),
    "gemma-E2B": ("Gemma4Text", SMALL_GEMMA | {"num_key_value_heads": 1, "use_double_wide_mlp": True}),
    "gemma-E4B": ("Gemma4Text", SMALL_GEMMA),
    "gemma-26B-A4B": (
        "Gemma4Text",
        LARGE_GEMMA | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 96},
    ),
    "gemma-12B": ("Gemma4UnifiedText", {key: value for key, value in LARGE_GEMMA.items() if "per_layer" not in key}),
    "gemma-31B": (
        "Gemma4Text",
        LARGE_GEMMA | {"num_attention_heads": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 70},
    ),
    "gemma3-1B": ("Gemma3Text", GEMMA3 | {"num_key_value_heads": 1, "head_dim": 256, "query_pre_attn_scalar": 256}),
    "gemma3-4B": ("Gemma3Text", GEMMA3 | GEMMA3_ROPE),
    # GGUF tells the 27B's query scalar only by its layer count.
    "gemma3-27B": ("Gemma3Text", GEMMA3 | {"num_hidden_layers": 62, "query_pre_attn_scalar": 32}),
}


def randomize(module):
    """Every parameter: with the default initialisation a wrong forward pass passes too."""
    for name, parameter in module.named_parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter) * 0.3)
        else:
            is_vocabulary = "lm_head" in name or "embed" in name
            parameter.normal_(std=parameter.shape[-1] ** -0.5 * (2.5 if is_vocabulary else 1))
        if name.endswith("A_log"):
            parameter.uniform_(-4, 0)
        if name.endswith("mixer.dt_bias"):
            parameter.normal_(mean=-1)
    return module.eval()


def random_model(name, **changes):
    family, settings = FAMILIES[name]
    torch.manual_seed(1)
    config = getattr(transformers, f"{family}Config")(**copy.deepcopy(SHAPE | settings | changes))
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(mean=3, std=0.1)
    if family.startswith("Gemma3"):
        model.model.norm.weight.normal_(mean=-1)  # or the tied head would only repeat each token
    if family.startswith("Gemma4"):
        model.model.norm.weight.normal_()  # or the tied head would only repeat each token
        for layer in model.model.layers:
            layer.layer_scalar.uniform_(0.6, 1.2)
            layer.self_attn.q_norm.weight.mul_(2 * layer.self_attn.head_dim**-0.5)  # it stands in for the scale
            if getattr(layer, "enable_moe_block", False):
                layer.router.scale.mul_(config.hidden_size**0.5)
    return model


def add_tokenizer(folder):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(KINDLING_MLX / file, folder)


def save_text_only(model, folder):
    """Transformers gives each of Qwen's experts its own tensors, and Gemma's settings a `per_layer_config`."""
    model.save_pretrained(folder, max_shard_size="3MB")
    add_tokenizer(folder)


def gemma3_multimodal_checkpoint(name, model):
    """Its published settings have the older keys for RoPE, and no list of layers."""
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    tensors = {f"language_model.model.{key}": tensor for key, tensor in model.model.state_dict().items()}
    tensors["vision_tower.vision_model.post_layernorm.weight"] = torch.ones(32)
    return config | {"text_config": SHAPE | FAMILIES[name][1] | {"model_type": "gemma3_text"}}, tensors


def text_checkpoint(name, model):
    """Of a family that is published without a tower. Nemotron's has older names and keys than transformers saves."""
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    if not name.startswith("nemotron"):
        return config, model.state_dict()
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": model.config.hybrid_override_pattern, "num_hidden_layers": 5}
    return config, {re.sub(r"^model\.", "backbone.", key): tensor for key, tensor in model.state_dict().items()}


def multimodal_checkpoint(name, model):
    """Its settings and tensors as published: beside a vision tower, with fused experts and Gemma's older keys."""
    if name.startswith(("nemotron", "qwen3-next")):
        return text_checkpoint(name, model)
    if name.startswith("gemma3"):
        return gemma3_multimodal_checkpoint(name, model)
    text = model.config.to_dict() | {"architectures": None}
    if name.startswith("gemma"):
        del text["per_layer_config"]
        text |= {key: value for key, value in FAMILIES[name][1].items() if "global" in key}
    if name == "gemma-12B":
        config = transformers.Gemma4UnifiedConfig(text_config=text)
        text["moe_intermediate_size"] = None  # llama.cpp's converter needs the key
    elif name.startswith("gemma"):
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Gemma4Config(text_config=text, vision_config=vision | {"num_key_value_heads": 1})
    else:
        vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1, "out_hidden_size": 128}
        config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    tensors = whole.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return config.to_dict() | {"text_config": text, "architectures": [type(whole).__name__]}, tensors


def in_mlx_form(tensors, is_qwen):
    """What mlx-lm's conversion does, but for quantizing."""
    module = "switch_mlp" if is_qwen else "experts.switch_glu"
    converted, is_nested = {}, any("language_model" in name for name in tensors)
    for old_name, tensor in tensors.items():
        name = re.sub(r"^model\.language_model", "language_model.model", old_name)
        if is_nested:
            name = re.sub(r"^(lm_head|mtp)", r"language_model.\1", name)
        stem = name.split("experts.")[0] + module
        if ".mixer.experts." in name:
            converted[f"{name.split('experts.')[0]}switch_mlp.fc{1 if 'up_proj' in name else 2}.weight"] = tensor
        elif name.endswith("gate_up_proj"):
            converted[f"{stem}.gate_proj.weight"], converted[f"{stem}.up_proj.weight"] = tensor.chunk(2, 1)
        elif name.endswith("experts.down_proj"):
            converted[f"{stem}.down_proj.weight"] = tensor
        elif name.endswith("conv1d.weight"):
            converted[name] = tensor.transpose(1, 2)
        else:
            converted[name] = tensor + 1 if is_qwen and "norm" in name and "linear_attn" not in name else tensor
    return converted


def mlx_affine(weights, bits, group):
    """The codes, scales and biases of a matrix or a stack of them, and the weights that those stand for."""
    groups = weights.unflatten(-1, (-1, group))
    biases = groups.amax(-1, keepdim=True).bfloat16()
    scales = ((groups.amin(-1, keepdim=True) - biases) / (2**bits - 1)).bfloat16()
    codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
    stream = (codes.long().flatten(-2)[..., None] >> torch.arange(bits) & 1).flatten(-2)
    words = (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).to(torch.uint32)
    return words, scales[..., 0], biases[..., 0], (codes * scales + biases).flatten(-2)


def quantize_as_mlx(tensors, widths):
    """Returns the stored tensors and their settings. `tensors` are rounded in place, and their model with them."""
    stored, settings = dict(tensors), {"bits": 4, "group_size": 64, "mode": "affine"}
    for name, tensor in tensors.items():
        if re.search(r"vis(ion|ual)|audio|multi_modal|conv1d|mixer\.gate\.", name) or tensor.dim() < 2:
            continue
        module = name.removesuffix(".weight")
        bits = next((bits for ending, bits in widths.items() if module.endswith(ending)), 4)
        group = 32 if tensor.shape[-1] % 64 else 64
        stored[name], stored[f"{module}.scales"], stored[f"{module}.biases"], rounded = mlx_affine(tensor, bits, group)
        tensor.copy_(rounded)
        if (bits, group) != (4, 64):
            settings[module] = {"bits": bits, "group_size": group}
    return stored, settings


def save_checkpoint(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    add_tokenizer(folder)
