"""Has a release write what users keep, for test_releases.py. releases/README.md says how to run it."""

import hashlib
import json
import sys
import tarfile
import tempfile
from math import prod
from pathlib import Path

from harness import Server, user
from model_files import f32_tensor, write_safetensors
from scripted import scripted_model

RELEASES = Path(__file__).with_name("releases")
HIDDEN, HEAD, DELTA_HEAD, BYTE_TOKENS = 64, 64, 128, 256
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
KEY = "release#key"

# A key of each kind: text, a list, a switch, a size, a count, a number, a choice and a path.
SETTINGS = f"""\
version = 1
; For the whole server.
host = 127.0.0.1
device = cpu
api-key = "{KEY}"
allow-origin = http://one.test, http://two.test
vllm-names = on
memory = 1 GiB
cache-dir = cache           # relative to this file
cache-disk = 64M
cache-min-free = 0
drain-timeout = 2.5

# For every model.
context = 2k
draft = none
pin-prefix = yes
temperature = 0

[model tiny]
path = model
alias = small, *
pin = true
parallel = 3
context = 1024
chat-template = template.jinja
"""


def write_model(folder):
    """A hybrid of one delta-rule layer and one of attention, whose snapshots are small. Its tokens are bytes.

    A record's key depends on the weights' bytes, so this must go on writing exactly what it writes now.
    """
    scripted_model(folder, [], "{{ raise_exception('the settings give the template') }}")
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": HEAD,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": DELTA_HEAD,
        "linear_value_head_dim": DELTA_HEAD,
        "linear_conv_kernel_dim": 4,
        "partial_rotary_factor": 0.25,
    }
    (folder / "config.json").write_text(json.dumps(config))

    delta = {"in_proj_qkv": 3 * DELTA_HEAD, "in_proj_z": DELTA_HEAD, "in_proj_a": 1, "in_proj_b": 1}
    attention = {"q_proj": 2 * HEAD, "k_proj": HEAD, "v_proj": HEAD, "o_proj": HIDDEN}
    layers = {f"0.linear_attn.{name}.weight": [rows, HIDDEN] for name, rows in delta.items()}
    layers |= {"0.linear_attn.A_log": [1], "0.linear_attn.dt_bias": [1], "0.linear_attn.norm.weight": [DELTA_HEAD]}
    layers["0.linear_attn.conv1d.weight"] = [3 * DELTA_HEAD, 1, 4]
    layers["0.linear_attn.out_proj.weight"] = [HIDDEN, DELTA_HEAD]
    layers |= {f"1.self_attn.{name}.weight": [rows, HIDDEN] for name, rows in attention.items()}
    layers |= {f"1.self_attn.{name}_norm.weight": [HEAD] for name in "qk"}
    for layer in (0, 1):
        layers |= {f"{layer}.{name}_layernorm.weight": [HIDDEN] for name in ("input", "post_attention")}
        layers |= {f"{layer}.mlp.{name}_proj.weight": [HIDDEN, HIDDEN] for name in ("gate", "up", "down")}
    shapes = {f"model.layers.{name}": shape for name, shape in layers.items()} | {"model.norm.weight": [HIDDEN]}
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], [config["vocab_size"], HIDDEN])

    tensors = {}
    for name, shape in shapes.items():
        values = [(byte - 128) / 512 for byte in hashlib.shake_128(name.encode()).digest(prod(shape))]
        if name == "lm_head.weight":  # so that it writes no control token
            values[BYTE_TOKENS * HIDDEN :] = [0] * (len(values) - BYTE_TOKENS * HIDDEN)
        tensors[name] = f32_tensor(shape, values)
    (folder / "model.safetensors").write_bytes(write_safetensors(tensors))


class SettingsServer(Server):
    """Serves the settings file of a folder, and writes the files that it names."""

    def __init__(self, folder, *flags):
        write_model(folder / "model")
        (folder / "template.jinja").write_text(TEMPLATE)
        super().__init__(f"--settings={folder}/settings.ini", "--device", "cpu", *flags)

    def request(self, method, path, headers=None, **options):
        return super().request(method, path, headers={"Authorization": f"Bearer {KEY}", **(headers or {})}, **options)


def record(server):
    """Each request that is made, beside its answer."""
    opening = {"role": "system", "content": "You are a careful agent.\nToday is Monday."}
    requests = {
        "completion": ("/v1/completions", {"prompt": "Keep this for later. " * 10, "max_tokens": 8, "logprobs": 5}),
        "chat": ("/v1/chat/completions", {"messages": [opening, user("Say something.")], "max_tokens": 24}),
        "response": ("/v1/responses", {"input": "Remember this.", "max_output_tokens": 24}),
    }
    return {name: {"request": body, "answer": server.call(path, body)} for name, (path, body) in requests.items()}


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write_fixture(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "settings.ini").write_text(SETTINGS)
        with SettingsServer(folder) as server:
            server.call("/admin/settings", {"models": {"tiny": {"prefill-chunk": "32"}}})
            exchanges = record(server)
        (folder / "exchanges.json").write_text(json.dumps(exchanges, indent=1) + "\n")
        with tarfile.open(archive, "x:xz") as kept:
            for part in ("cache", "exchanges.json", "settings.ini"):
                kept.add(folder / part, part, filter=without_owner)


if __name__ == "__main__":
    write_fixture(RELEASES / f"{sys.argv[1]}.tar.xz")
