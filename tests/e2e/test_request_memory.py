"""All that a client can cause is charged to the memory for requests."""

import contextlib
import gzip
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import (
    BINARY,
    KINDLING_GGUF,
    KINDLING_MLX,
    Server,
    backend_flags,
    needs_little_memory,
    run_hearth,
    user,
    wait_until,
)

pytestmark = needs_little_memory
MIB = 1 << 20
IS_SANITIZED = re.search(rb"__[at]san_init", BINARY.read_bytes())  # a sanitizer has memory of its own


@contextlib.contextmanager
def capped_server(*flags):
    """Its requests must stay in their part and the runtime's, since a full cache would leave them no more."""
    with Server(KINDLING_GGUF, "--memory", "256M", *flags) as server:
        server.complete("Hello. " * 200, max_tokens=1)
        before = server.get("/memory").json()
        yield server
        wait_until(lambda: server.get("/memory").json()["requests"]["used"] < MIB)
        after = server.get("/memory").json()
        assert IS_SANITIZED or after["peak"] - before["peak"] < after["requests"]["limit"] + after["runtime"]


def at_once(count, ask):
    with ThreadPoolExecutor(count) as clients:
        return list(clients.map(lambda _: ask(), range(count)))


def test_large_grammars_wait_for_each_other():
    names = [f"{i * 2654435761 % 2**32:x}_package_name_{i}" for i in range(3000)]
    wide = {
        "type": "object",
        "properties": {name: {"type": "null"} for name in names[:800]},
        "additionalProperties": False,
    }
    with capped_server() as server:
        for schema in {"enum": names}, wide:
            form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
            body = {"messages": [user("Kindling, name one.")], "response_format": form, "reasoning_effort": "none"}
            body |= {"temperature": 0, "max_tokens": 40}
            alone = server.call("/v1/chat/completions", body)["choices"]
            assert schema is wide or json.loads(alone[0]["message"]["content"]) in names
            assert at_once(16, lambda body=body: server.call("/v1/chat/completions", body)["choices"]) == [alone] * 16


def test_what_a_request_refers_to_is_charged():
    with capped_server() as server:
        long_token = max(
            range(300, 4000, 50), key=lambda i: len(server.call("/detokenize", {"tokens": [i]})["content"])
        )
        fields = {"logit_bias": {long_token: 100}, "max_output_tokens": 400, "reasoning": {"effort": "none"}}
        first = server.call("/v1/responses", {"input": "Go.", "temperature": 0, **fields})
        reference = {"id": first["output"][-1]["id"]}
        few, many = ({"input": [user("Go."), *[reference] * count]} for count in (200, 4000))
        expected = server.call("/v1/responses/input_tokens", few)
        assert at_once(16, lambda: server.call("/v1/responses/input_tokens", few)) == [expected] * 16
        for response in at_once(8, lambda: server.post("/v1/responses/input_tokens", many)):
            assert (response.status_code, "what it refers to" in response.text) == (413, True), response.text


def test_unread_answers_are_charged_and_give_way():
    body = {"content": "1 " * 30_000, "with_pieces": True}
    with capped_server() as server, contextlib.ExitStack() as stack:
        expected = server.call("/tokenize", body)
        payload = json.dumps(body).encode()
        for _ in range(60):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # keeps the server's send buffer small
            connection.connect(("127.0.0.1", server.port))
            connection.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(payload) + payload)
        assert server.call("/tokenize", {"content": "1"})["tokens"]
        waiting = wait_until(lambda: [r for r in server.get("/status").json()["requests"] if "memory" in r["state"]])
        wait_until(lambda: waiting[0]["id"] not in [r["id"] for r in server.get("/status").json()["requests"]])
        stack.close()
        wait_until(lambda: not server.get("/status").json()["requests"])
        assert server.call("/tokenize", body) == expected


def test_what_a_template_builds_is_charged(tmp_path):
    template = tmp_path / "wordy.jinja"
    template.write_text("{% for m in messages %}{{ m.content * 5000 }}{% endfor %}")
    with capped_server("--chat-template", template) as server:
        fits, does_not = ({"messages": [user("word " * count)]} for count in (10, 2000))
        assert at_once(16, lambda: server.call("/apply-template", fits)) == [{"prompt": "word " * 50_000}] * 16
        assert {response.status_code for response in at_once(8, lambda: server.post("/apply-template", does_not))} == {
            413
        }


def test_decompressed_bodies_are_charged():
    fits, does_not = (gzip.compress(b'{"content": "a"}'.ljust(size)) for size in (600_000, 30 * MIB))
    with capped_server() as server:
        for body, status in (fits, 200), (does_not, 413):
            ask = lambda body=body: server.post("/tokenize", data=body, headers={"Content-Encoding": "gzip"})  # noqa: E731
            assert {response.status_code for response in at_once(32, ask)} == {status}
        assert "once it is decompressed" in ask().text


def test_pipelined_requests_are_charged():
    with capped_server("--parallel", 1, "--context", 1024) as server, contextlib.ExitStack() as stack:
        body = {"prompt": "a", "ignore_eos": True, "temperature": 0}  # alike and short, to keep the cache small
        for _ in range(200):
            connection = stack.enter_context(server.send("/v1/completions", body))
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n" * 12_000)
        assert server.get("/health").ok


def test_small_requests_pass_a_large_one_that_waits_and_do_not_starve_it():
    def states():
        return [request["state"] for request in server.get("/status").json()["requests"]]

    endless = {"prompt": "a", "ignore_eos": True}
    with capped_server("--parallel", 1) as server, contextlib.ExitStack() as stack:
        first = stack.enter_context(server.send("/v1/completions", endless | {"user": "a" * 200_000}))
        wait_until(lambda: states() == ["decode"])
        large = stack.enter_context(server.send("/tokenize", {"content": "a " * 142_000}))
        wait_until(lambda: states() == ["decode", "waiting_for_memory"])
        assert server.call("/tokenize", {"content": "a"})["tokens"]
        for _ in range(60):
            stack.enter_context(server.send("/v1/completions", endless))
        wait_until(lambda: len(states()) == 62 and "queued" in states())
        assert states()[1] == "waiting_for_memory"
        first.close()
        assert b" 200 " in large.recv(16)


def test_a_tokenizer_is_read_within_the_limit(tmp_path):
    for file in KINDLING_MLX.iterdir():
        (tmp_path / file.name).symlink_to(file)
    padded = Path(tmp_path / "tokenizer.json")
    text = padded.read_bytes()
    padded.unlink()
    padded.write_bytes(text.replace(b'"vocab":', b'"vocab":' + b" " * (70 * MIB), 1))
    result = run_hearth("run", tmp_path, "Hello.", "--max-tokens", 1, "--memory", "96M", *backend_flags())
    assert re.search(r"reading the tokenizer needs at least \d+ MiB .* may use 96 MiB", result.stderr), result.stderr
