"""`hearth bench`. These check what is sent and counted; no test depends on a speed."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import KINDLING_GGUF, Server, run_hearth

SMALL = ["--prompt", "64", "--reply", "8", "--repeats", "1"]


def bench(*arguments):
    result = run_hearth("bench", "--json", *arguments, env={"http_proxy": "http://127.0.0.1:1", "no_proxy": ""})
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


class Peer(BaseHTTPRequestHandler):
    """Another server under any path. It takes a word as two tokens, adds BOS, and caches whole earlier prompts."""

    def log_message(self, *_):
        pass

    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer('{"data": [{"id": "peer"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        earlier = [other["prompt"] for _, other in self.server.log if body["prompt"].startswith(other["prompt"])]
        self.server.log.append((self.path, body))
        usage = {
            "prompt_tokens": 1 + 2 * len(body["prompt"].split()),
            "completion_tokens": body["max_tokens"],
            "prompt_tokens_details": {"cached_tokens": 1 + 2 * len(earlier[-1].split()) if earlier else 0},
        }
        chunks = [{"choices": [{"text": "x"}]}] * body["max_tokens"] + [{"choices": [], "usage": usage}]
        self.answer("".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]\r\n\r\n")


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as running:
        running.log, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def test_times_hearth_at_each_depth(server):
    short, deep = bench(server.url + "/v1/", "--depth", "0,512", *SMALL, "--temperature", "1")
    assert (short["depth"], deep["depth"]) == (0, 512)
    assert short["fill"]["tokens_per_second"] is None
    assert short["prefill"]["tokens"] == pytest.approx(64, abs=8)
    assert deep["fill"]["tokens"] == pytest.approx(512, abs=64)
    assert short["prefill"]["tokens_per_second"] == short["prefill"]["tokens"] / short["prefill"]["seconds"]


def test_the_default_depth_shrinks_to_the_context_but_a_given_one_does_not():
    with Server(KINDLING_GGUF, "--context", "600") as small:
        assert [row["depth"] for row in bench(small.url, *SMALL)] == [0, 384]
        result = run_hearth("bench", small.url, "--depth", "1k", *SMALL, env={"no_proxy": "*"})
    assert result.returncode == 1
    assert "context" in result.stderr


def test_cached_tokens_are_not_counted_as_work(peer):
    (row,) = bench(peer.url, "--depth", "1001", "--streams", "3", *SMALL)
    assert (row["model"], row["streams"], row["recomputed"]) == ("peer", 3, False)
    assert (row["fill"]["tokens"], row["prefill"]["tokens"]) == (3 * 1001, 3 * 64)


def test_several_streams_decode_only_once_all_their_prompts_are_in(peer):
    bench(peer.url, "--depth", "0", "--streams", "3", *SMALL)
    bodies = [body for _, body in peer.log[-6:]]
    assert [body["max_tokens"] for body in bodies] == [1] * 3 + [8] * 3
    assert {body["prompt"].rsplit(" ", 1)[0] for body in bodies[3:]} == {body["prompt"] for body in bodies[:3]}


def test_servers_take_turns_with_fresh_prompts(peer):
    rows = bench(peer.url + "/a", peer.url + "/b", "--depth", "0", "--repeats", "3", "--reply", "9")
    assert [row["url"] for row in rows] == [peer.url + "/a", peer.url + "/b"]
    trials = [(path, body["prompt"]) for path, body in peer.log if body["max_tokens"] == 9]
    assert [path for path, _ in trials] == ["/a/v1/completions", "/b/v1/completions"] * 3
    assert len({prompt[:60] for _, prompt in trials}) == 6


def test_prints_a_table(peer):
    header, row = run_hearth("bench", peer.url, "--depth", "0", *SMALL, env={"no_proxy": "*"}).stdout.splitlines()
    assert header.split()[:4] == ["depth", "fill", "prefill", "decode"]
    assert row.split()[:2] == ["0", "-"] and row.endswith(peer.url)


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run_hearth("bench", address, env={"no_proxy": "*"})
    assert result.returncode == 1
    assert address in result.stderr
