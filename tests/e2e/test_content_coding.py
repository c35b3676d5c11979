"""Compressed bodies, and routes without /v1."""

import ctypes
import gzip
import json
import zlib

import pytest
from harness import ON_LINUX, user

COUNT = "Kindling, count from 1 to 5."


def zstd(data):
    library = ctypes.CDLL("libzstd.so.1" if ON_LINUX else "/opt/homebrew/opt/zstd/lib/libzstd.dylib")
    out = ctypes.create_string_buffer(len(data) + len(data) // 100 + 1000)
    size = library.ZSTD_compress(out, ctypes.c_size_t(len(out)), data, ctypes.c_size_t(len(data)), 3)
    return out.raw[:size]


def zstd_of_unknown_size(data):
    """A frame as a streaming compressor begins it, here with a window of 1 GiB and one raw block."""
    return bytes.fromhex("28b52ffd00a0") + (len(data) << 3 | 1).to_bytes(3, "little") + data


CODINGS = [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd)]


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        *CODINGS,
        ("X-GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("zstd", lambda data: zstd_of_unknown_size(data[:9]) + zstd(data[9:])),
        ("identity", bytes),
    ],
)
def test_a_compressed_body_is_answered(server, coding, compress):
    body = json.dumps({"input": COUNT, "temperature": 0}).encode() + b" " * 300_000
    response = server.post("/v1/responses", data=compress(body), headers={"Content-Encoding": coding})
    assert response.json()["output"][-1]["content"][0]["text"] == "1, 2, 3, 4, 5."


@pytest.mark.parametrize(("coding", "compress"), CODINGS)
def test_a_damaged_or_oversized_one_is_refused(server, coding, compress):
    headers = {"Content-Encoding": coding}
    body = b'{"content": "Hello."}'
    for damaged in body, compress(body)[:-3], compress(body) + b"more":
        response = server.post("/tokenize", data=damaged, headers=headers)
        assert (response.status_code, f"not valid {coding}" in response.text) == (400, True), response.text
    response = server.post("/tokenize", data=compress(body.ljust((32 << 20) + 1)), headers=headers)
    assert (response.status_code, "over 32 MiB, apart from its images" in response.text) == (413, True), response.text


@pytest.mark.parametrize("coding", ["br", "gzip, gzip"])
def test_another_coding_is_named(server, coding):
    response = server.post("/tokenize", {"content": "a"}, headers={"Content-Encoding": coding})
    assert (response.status_code, response.headers["Accept-Encoding"]) == (415, "gzip, deflate, zstd")
    assert f"Content-Encoding is '{coding}'" in response.text


def test_the_apis_routes_answer_without_v1(server):
    chat = {"messages": [user(COUNT)], "temperature": 0, "max_tokens": 200}
    for path, body in (
        ("/chat/completions", chat),
        ("/messages", chat),
        ("/responses", {"input": COUNT, "temperature": 0}),
    ):
        assert "1, 2, 3, 4, 5." in json.dumps(server.call(path, body))
    assert server.call("/completions", {"prompt": "a", "max_tokens": 1})["usage"]["completion_tokens"] == 1
    assert server.call("/messages/count_tokens", chat) == server.call("/v1/messages/count_tokens", chat)
    model = server.get("/models").json()["data"][0]["id"]
    assert server.get(f"/models/{model}").json()["id"] == model
    assert server.get("/chat/completions").status_code == 405
