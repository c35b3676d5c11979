"""Small random models with each kind of tower, made by transformers, and the prompts that their processors make."""

import copy
import json
import re
from dataclasses import dataclass

import torch
import transformers
from flash_next_model import random_flash_next
from harness import KINDLING_MLX
from random_models import FAMILIES, SHAPE, in_mlx_form, random_model, randomize, save_checkpoint
from safetensors.torch import load_file

# By its short name, transformers takes this one to need torchvision.
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
ADDED = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|image>", "<|image|>", "<image|>"]
ADDED += ["<image>", "<fake_token_around_image>", "<global-img>"]
FIRST_ADDED, VOCABULARY = 4096, 4160
TEMPLATE = "{{ messages[0].content }}<|im_start|>"
# Two heads of 72, and rows that no usual block divides.
STACK = {"hidden_size": 144, "intermediate_size": 208}
GEMMA_STACK = STACK | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 72}
GEMMA_STACK |= {"position_embedding_size": 256}
GEMMA_TOKENS = 70
TOWERS = {
    "smolvlm": (
        "linear",
        STACK | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, "patch_size": 16},
    ),
    "qwen3.5": ("qwen3.5", STACK | {"depth": 2, "num_heads": 2, "num_position_embeddings": 36, "out_hidden_size": 128}),
    "gemma-31B": ("gemma-31B", GEMMA_STACK | {"standardize": True}),
    "gemma-E4B": ("gemma-E4B", GEMMA_STACK | {"use_clipped_linears": True}),
    "gemma-12B": ("gemma-12B", {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": GEMMA_TOKENS}),
}


@dataclass
class SeeingModel:
    name: str
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase
    image_processor: object
    placeholder: str


def tokenizer_with_images():
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(KINDLING_MLX / "tokenizer.json"), eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.add_special_tokens({"additional_special_tokens": [*ADDED, *TILE_TOKENS, "<end_of_utterance>"]})
    return tokenizer


def whole_config(name, text, image_token):
    parts = {"text_config": text, "vision_config": copy.deepcopy(TOWERS[name][1]), "image_token_id": image_token}
    if name == "smolvlm":
        return transformers.Idefics3Config(**parts, scale_factor=2, pad_token_id=0)
    if name == "qwen3.5":
        return transformers.Qwen3_5Config(**parts)
    text["use_bidirectional_attention"] = None if name == "gemma-E4B" else "vision"
    if name == "gemma-12B":
        return transformers.Gemma4UnifiedConfig(**parts, audio_config={})  # llama.cpp's converter needs one
    return transformers.Gemma4Config(**parts)


def image_processor_of(name):
    if name == "smolvlm":
        return Idefics3ImageProcessorPil(size={"longest_edge": 200}, max_image_size={"longest_edge": 64})
    if name == "qwen3.5":
        size, half = {"shortest_edge": 16 * 1024, "longest_edge": 90 * 1024}, [0.5] * 3
        return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16, image_mean=half, image_std=half)
    # The 12B's own needs torchvision. Its patches are those of this one at three times the side.
    sides = {"patch_size": 48, "pooling_kernel_size": 1} if name == "gemma-12B" else {}
    return transformers.Gemma4ImageProcessorPil(max_soft_tokens=GEMMA_TOKENS, **sides)


def randomize_tower(model, language_model):
    for part in model.model.children():
        if part is language_model:
            continue
        randomize(part)
        for name, tensor in part.state_dict().items():
            if "patch" in name and tensor.dim() > 1 and "table" not in name:
                tensor.normal_(std=tensor[0].numel() ** -0.5)
            elif "pos" in name and tensor.dim() > 1:
                tensor.normal_(std=0.5)
            elif name.endswith("q_norm.weight"):
                tensor.mul_(2 * len(tensor) ** -0.5)  # it stands in for the scale
            elif name.endswith(("_min", "_max")):
                tensor.uniform_(0.8, 1.6).mul_(-1 if name.endswith("_min") else 1)
            elif name.startswith("std_"):
                tensor.normal_(*((0, 10) if name == "std_bias" else (1, 0.3)))


def random_seeing_model(name):
    placeholder = {"s": "<image>", "q": "<|image_pad|>", "g": "<|image|>"}[name[0]]
    tokenizer = tokenizer_with_images()
    tokenizer.chat_template = TEMPLATE
    text_name = TOWERS[name][0]
    text = copy.deepcopy(SHAPE | FAMILIES[text_name][1])
    text |= {key: VOCABULARY for key in text if key.startswith("vocab_size")}
    text_model = random_model(text_name, **text)
    config = whole_config(name, text, tokenizer.convert_tokens_to_ids(placeholder))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    language_model = model.model.text_model if name == "smolvlm" else model.model.language_model
    language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    randomize_tower(model, language_model)
    return SeeingModel(name, model, tokenizer, image_processor_of(name), placeholder)


def seeing_flash_next():
    """It has Qwen3.5's tower. What is its own is that its indexer rotates blocks of an image's keys."""
    tokenizer, placeholder = tokenizer_with_images(), "<|image_pad|>"
    tokenizer.chat_template = TEMPLATE
    model = random_flash_next(VOCABULARY, tokenizer.convert_tokens_to_ids(placeholder))
    return SeeingModel("qwen3.5", model, tokenizer, image_processor_of("qwen3.5"), placeholder)


def model_inputs(seeing, text, images):
    """`text` has a placeholder for each image. The processors of Qwen and Gemma need torchvision, for videos."""
    if seeing.name == "smolvlm":
        processor = transformers.Idefics3Processor(seeing.image_processor, seeing.tokenizer, image_seq_len=4)
        return dict(processor(text=text, images=images, return_tensors="pt"))
    inputs = dict(seeing.image_processor(images, return_tensors="pt"))
    if seeing.name == "qwen3.5":
        runs = [
            f"<|vision_start|>{seeing.placeholder * int(count // 4)}<|vision_end|>"
            for count in inputs["image_grid_thw"].prod(1)
        ]
    else:
        runs = [
            f"<|image>{seeing.placeholder * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")
        ]
    text = re.sub(re.escape(seeing.placeholder), lambda _: runs.pop(0), text)
    return inputs | {"input_ids": torch.tensor([seeing.tokenizer.encode(text)])}


def save_as_published(seeing, folder):
    seeing.model.save_pretrained(folder)
    seeing.tokenizer.save_pretrained(folder)
    seeing.image_processor.save_pretrained(folder)


def save_as_mlx(seeing, published, folder):
    """What mlx-vlm's conversion does, but for quantizing: other prefixes, and kernels with their channels last."""
    tensors = {}
    for old_name, tensor in in_mlx_form(load_file(published / "model.safetensors"), False).items():
        name = re.sub(r"^model\.", "", old_name).replace("visual.", "vision_tower.")
        name = re.sub(r"^text_model\.|^(?=lm_head)", "language_model.", name)
        lacks_one = seeing.name == "qwen3.5" and re.match(r"language_model(?!.*linear_attn).*norm", name)
        tensors[name] = tensor.movedim(1, -1) if tensor.dim() > 3 else tensor + 1 if lacks_one else tensor
    save_checkpoint(folder, json.loads((published / "config.json").read_text()), tensors)
    seeing.tokenizer.save_pretrained(folder)
    seeing.image_processor.save_pretrained(folder)
