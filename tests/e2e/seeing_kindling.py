"""Kindling with a random tower. Its mask token stands for an image, and its template writes that for an image."""

import subprocess
import sys
from pathlib import Path

from harness import KINDLING_GGUF
from model_files import gguf_text, read_gguf, string_value, write_gguf

SYNTH_MMPROJ = Path(__file__).resolve().parents[2] / "tools/synth_mmproj.py"
PLACEHOLDER = "<|image_pad|>"
IMAGE_PART = f"'{PLACEHOLDER}' if 'image' in part or 'image_url' in part or part.type == 'image' else part.text"


def write_seeing_kindling(folder):
    """Returns the paths of the model and of the mmproj file beside it."""
    model, mmproj = folder / "kindling.gguf", folder / "mmproj-F16.gguf"
    keys, tensors = read_gguf(KINDLING_GGUF.read_bytes())
    tokens, template = keys["tokenizer.ggml.tokens"], keys["tokenizer.chat_template"][12:].decode()
    keys["tokenizer.ggml.tokens"] = tokens.replace(gguf_text("<|mask|>"), gguf_text(PLACEHOLDER))
    keys["tokenizer.chat_template"] = string_value(template.replace("part.text", IMAGE_PART))
    model.write_bytes(write_gguf(keys, tensors))
    subprocess.run([sys.executable, SYNTH_MMPROJ, "kindling", mmproj], check=True)
    return model, mmproj
