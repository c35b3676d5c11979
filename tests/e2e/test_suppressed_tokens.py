"""Tokens that a model's files forbid are banned as `logit_bias` bans them."""

import json
import shutil
import struct

import pytest
from harness import KINDLING_GGUF, KINDLING_MLX, Server, run_hearth
from test_drafts import COUNT, DFLASH2

GGUF_STRING, GGUF_ARRAY, GGUF_INT32, GGUF_ALIGNMENT = 8, 9, 5, 32
PAST_THE_VOCABULARY = 1_000_000


def write_folder(place, ids):
    folder = shutil.copytree(KINDLING_MLX, place / "model")
    settings = folder / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"suppress_tokens": ids}))
    return folder


def write_gguf(place, ids):
    """A second new key keeps the tensors aligned."""

    def string(text):
        return struct.pack("<Q", len(text)) + text

    keys = string(b"tokenizer.ggml.suppress_tokens")
    keys += struct.pack(f"<IIQ{len(ids)}i", GGUF_ARRAY, GGUF_INT32, len(ids), *ids)
    keys += string(b"padding") + struct.pack("<I", GGUF_STRING)
    keys += string(b" " * (-len(keys + string(b"")) % GGUF_ALIGNMENT))
    whole = KINDLING_GGUF.read_bytes()
    (key_count,) = struct.unpack_from("<Q", whole, 16)
    (place / "model.gguf").write_bytes(whole[:16] + struct.pack("<Q", key_count + 2) + keys + whole[24:])
    return place / "model.gguf"


def drawn(server, **fields):
    return server.chat(COUNT, logprobs=True, max_tokens=80, **fields)["choices"][0]["logprobs"]


@pytest.mark.parametrize(("original", "write"), [(KINDLING_MLX, write_folder), (KINDLING_GGUF, write_gguf)])
def test_they_are_never_drawn_with_or_without_drafts(tmp_path, original, write):
    sampled = {"temperature": 1, "seed": 2}
    with Server(original) as server:
        ids = server.call("/tokenize", {"content": "57"})["tokens"]
        banned = [drawn(server, logit_bias=dict.fromkeys(ids, False), **fields) for fields in ({}, sampled)]
        assert banned[0] != drawn(server)
    with Server(write(tmp_path, [*ids, *ids, PAST_THE_VOCABULARY]), "--draft", DFLASH2, "--draft-width", 3) as server:
        assert [drawn(server), drawn(server, **sampled)] == banned
        assert drawn(server, draft=False, logit_bias=dict.fromkeys(ids, 100)) == banned[0]
        assert server.chat(COUNT, max_tokens=80)["timings"]["draft_n_accepted"] > 0


@pytest.mark.parametrize(("write", "ids"), [(write_folder, 5), (write_folder, ["a"]), (write_gguf, [-1])])
def test_a_bad_list_is_refused(tmp_path, write, ids):
    result = run_hearth("run", write(tmp_path, ids), "Hi")
    assert result.returncode != 0 and "suppress_tokens is not a list of token ids" in result.stderr
