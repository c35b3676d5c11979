"""Models that see against transformers: SmolVLM as it was trained, and random ones from each form of their files."""

import contextlib
import copy
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from flash_next_model import choosing
from harness import DEVICE, Server, user
from huggingface_hub import snapshot_download
from pictures import chat_image, picture, saved, text_part
from PIL import Image, ImageDraw
from random_towers import (
    FIRST_ADDED,
    GEMMA_TOKENS,
    TOWERS,
    VOCABULARY,
    Idefics3ImageProcessorPil,
    model_inputs,
    random_seeing_model,
    save_as_mlx,
    save_as_published,
)
from reference_models import convert_to_gguf, position_differences
from transformers.convert_slow_tokenizer import bytes_to_unicode

TOLERANCE = 0.05
IMAGES = [picture(1, (420, 250)), picture(2, (40, 90))]  # one is scaled down, and one up
TEXTS = ["Two pictures follow:", "and then", ". What differs between them?"]
FORMS = [(name, form) for name in TOWERS for form in ("", "-mlx", ".gguf")]
CONTROL_TOKENS = range(FIRST_ADDED - 10, VOCABULARY)

model_of = functools.cache(random_seeing_model)


def reply_logprobs(server, content, tokenizer, **fields):
    """In the form of a text completion's, and with the prompt's length."""
    answer = server.chat([user(content)], logprobs=True, top_logprobs=5, **fields)
    rows, letters = answer["choices"][0]["logprobs"]["content"], bytes_to_unicode()
    return {
        "token_ids": tokenizer.convert_tokens_to_ids(["".join(letters[byte] for byte in row["bytes"]) for row in rows]),
        "token_logprobs": [row["logprob"] for row in rows],
        "top_logprobs": [dict(enumerate(top["logprob"] for top in row["top_logprobs"])) for row in rows],
        "prompt_tokens": answer["usage"]["prompt_tokens"],
    }


def worst_difference(reply, model, inputs):
    prompt = inputs["input_ids"][0].tolist()
    assert reply["prompt_tokens"] == len(prompt)
    images = {key: value for key, value in inputs.items() if key not in ("input_ids", "attention_mask")}

    def with_images(ids, **options):
        if not isinstance(model.config, transformers.Idefics3Config):
            options["mm_token_type_ids"] = (ids == model.config.image_token_id).long()
        if isinstance(model.config, transformers.Gemma4UnifiedConfig):
            # Its plain forward pass lets an image see itself in every layer, against its own account of the masks.
            rows, types = model.get_input_embeddings()(ids), options["mm_token_type_ids"]
            options["attention_mask"] = model.create_masks_for_generate(model.config, rows, None, None, None, types)
        with choosing() if isinstance(model.config, transformers.Qwen4ExpConfig) else contextlib.nullcontext():
            return model(input_ids=ids, **images, **options)

    return np.concatenate(position_differences(reply, with_images, prompt)).max()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("towers")
    for name in TOWERS:
        save_as_published(model_of(name), made / name)
        save_as_mlx(model_of(name), made / name, made / f"{name}-mlx")
    return made


@pytest.fixture(scope="module")
def converted(folder):
    """Only the towers: test_families.py has the text models in GGUF."""
    convert_to_gguf([[folder / name, "--mmproj", "--outfile", folder / f"mmproj-{name}.gguf"] for name in TOWERS])


@functools.cache
def reply_of(folder, name, form):
    content = [text_part(TEXTS[0])]
    for image, text in zip(IMAGES, TEXTS[1:], strict=True):
        content += [chat_image(saved(image)), text_part(text)]
    flags = ["--no-cache", "--prefill-chunk", 50]
    if form == ".gguf":
        flags += ["--mmproj", folder / f"mmproj-{name}.gguf"]
        flags += {"s": [], "q": ["--image-tokens", 90], "g": ["--image-tokens", GEMMA_TOKENS]}[name[0]]
    with Server(folder / (name + form.removesuffix(".gguf")), *flags) as server:
        banned = dict.fromkeys(map(str, CONTROL_TOKENS), -100)
        return reply_logprobs(
            server, content, model_of(name).tokenizer, max_tokens=24, temperature=1, seed=1, logit_bias=banned
        )


def difference_from(folder, form, seeing):
    text = seeing.placeholder.join(TEXTS) + "<|im_start|>"
    return worst_difference(reply_of(folder, seeing.name, form), seeing.model, model_inputs(seeing, text, IMAGES))


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_each_tower_matches(request, folder, name, form):
    seeing = model_of(name)
    if form == ".gguf":
        request.getfixturevalue("converted")
    if (name, form) == ("qwen3.5", ".gguf"):  # the file holds no limits, so the least is the published models'
        seeing = copy.deepcopy(seeing)
        seeing.image_processor.size["shortest_edge"] = 64 * 1024
    worst = difference_from(folder, form, seeing)
    print(f"\n{name}{form} on {DEVICE}: max {worst:.5f}")
    assert worst < TOLERANCE


def tensors_named(model, *parts):
    found = [
        tensor
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]
        if all(part in name for part in parts)
    ]
    assert found
    return found


def tower_without_rope(model):
    tensors_named(model, "vis", "inv_freq")[0].zero_()


def learned_positions_backwards(model):
    table = next(tensor for tensor in tensors_named(model, "vis", "pos") if tensor.dim() > 1)
    table.copy_(table.flip(-2))


def no_last_bias(model):
    tensors_named(model, "vis", ".1.mlp", "fc2.bias")[0].zero_()


def positions_on_one_axis(model):
    model.model.language_model.rotary_emb.mrope_section = [32, 0, 0]


def text_resumes_after_every_row(model):
    find = model.model.get_rope_index

    def with_late_text(input_ids, *arguments, **options):
        positions, deltas = find(input_ids, *arguments, **options)
        is_text = input_ids != model.config.image_token_id
        return torch.where(is_text, torch.arange(input_ids.shape[1]), positions), deltas

    model.model.get_rope_index = with_late_text


def other_attention_in_images(model):
    text = model.config.text_config
    text.use_bidirectional_attention = None if text.use_bidirectional_attention else "vision"


def no_bounds_on_a_gate(model):
    tensors_named(model, "layers.1.mlp.gate_proj.output_max")[0].fill_(torch.inf)


def not_centered(model):
    tensors_named(model, "std_bias")[0].zero_()


def placeholders_embedding_in_each_layer(model):
    model.config.text_config.pad_token_id = model.config.image_token_id


FAULTS = [
    *[(name, learned_positions_backwards) for name in TOWERS],
    *[(name, tower_without_rope) for name in ("qwen3.5", "gemma-31B")],
    *[(name, no_last_bias) for name in ("smolvlm", "qwen3.5")],
    *[("qwen3.5", fault) for fault in (positions_on_one_axis, text_resumes_after_every_row)],
    *[(name, other_attention_in_images) for name in ("gemma-31B", "gemma-E4B")],
    *[("gemma-E4B", fault) for fault in (no_bounds_on_a_gate, placeholders_embedding_in_each_layer)],
    ("gemma-31B", not_centered),
]


@pytest.mark.parametrize(("name", "plant"), FAULTS)
def test_a_fault_in_the_reference_is_caught(folder, name, plant):
    seeing = copy.deepcopy(model_of(name))
    plant(seeing.model)
    worst = difference_from(folder, "", seeing)
    print(f"\n{name} with {plant.__name__}: max {worst:.3f}")
    assert worst > 1.5 * TOLERANCE


@functools.cache
def smolvlm():
    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    path = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", **patterns)
    template = json.loads(Path(path, "chat_template.json").read_text())["chat_template"]
    parts = Idefics3ImageProcessorPil.from_pretrained(path), transformers.AutoTokenizer.from_pretrained(path)
    return path, transformers.Idefics3Processor(*parts, image_seq_len=64, chat_template=template)


def smolvlm_prompt(image, question, **sizes):
    processor = smolvlm()[1]
    text = processor.apply_chat_template([user([{"type": "image"}, text_part(question)])], add_generation_prompt=True)
    return dict(processor(text=text, images=[image], return_tensors="pt", **sizes))


def test_smolvlm_has_as_many_prompt_tokens_at_any_size():
    with Server(smolvlm()[0], "--no-cache") as server:
        for size in [(1920, 1080), (3, 250), (1025, 257)]:
            messages = [user([chat_image(saved(Image.new("RGB", size))), text_part("What is this?")])]
            counted = server.call("/v1/chat/completions/input_tokens", {"messages": messages})["input_tokens"]
            expected = smolvlm_prompt(Image.new("RGB", size), "What is this?")["input_ids"]
            assert counted == expected.shape[1]


def test_smolvlm_answers_as_in_transformers():
    """With one tile, since each takes seconds. The random SmolVLM has several."""
    image, question = Image.new("RGB", (640, 400), "white"), "What shapes and colors are in this picture?"
    ImageDraw.Draw(image).ellipse((40, 80, 280, 320), "red")
    ImageDraw.Draw(image).rectangle((360, 80, 600, 320), "blue")
    path, processor = smolvlm()
    with Server(path, "--no-cache", "--image-tokens", 64) as server:
        reply = reply_logprobs(
            server, [chat_image(saved(image)), text_part(question)], processor.tokenizer, max_tokens=24
        )
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)
    worst = worst_difference(reply, model, smolvlm_prompt(image, question, size={"longest_edge": 512}))
    answer = processor.tokenizer.decode(reply["token_ids"])
    print(f"\nSmolVLM on {DEVICE}, {reply['prompt_tokens']} tokens: max {worst:.5f}, {answer!r}")
    assert worst < TOLERANCE
    assert all(word in answer.lower() for word in ("red", "blue"))
