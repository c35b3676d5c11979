"""The connection layer: framing, limits, hang-ups and who may call."""

import contextlib
import itertools
import json
import re
import socket

import pytest
from harness import KINDLING_GGUF, Server, sse_events, user, wait_until

CHAT = "/v1/chat/completions"
ENDLESS = {"messages": [user("Kindling, improvise.")], "ignore_eos": True}
BODY = b'{"content": "Hello."}'
POST = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def narrow_server():
    flags = ["--allow-host", "box.test", "--allow-origin", "https://app.test", "--idle-timeout", 1]
    with Server(KINDLING_GGUF, "--parallel", 1, *flags) as running:
        yield running


def read_response(reader):
    """The status, headers and body; a stream's body is left unread."""
    status = int(reader.readline().split()[1])
    headers = dict(line.decode().rstrip().split(": ", 1) for line in iter(reader.readline, b"\r\n"))
    return status, headers, reader.read(int(headers.get("Content-Length", 0)))


@contextlib.contextmanager
def opened(connection):
    with connection, connection.makefile("rb") as reader:
        yield connection, reader


def test_one_connection_carries_pipelined_chunked_and_piecemeal_requests(server):
    expected = server.post("/tokenize", data=BODY).content
    plain = POST + b"X-Empty:\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
    chunked = POST + b"Transfer-Encoding: chunked\r\n\r\n5\r\n%s\r\n10\r\n%s\r\n0\r\n\r\n" % (BODY[:5], BODY[5:])
    upgrade = plain.replace(b"X-Empty:", b"Connection: Upgrade\r\nUpgrade: h2c")
    with opened(server.connect()) as (connection, reader):
        connection.sendall(plain + chunked + upgrade + plain)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in chunked:
            connection.sendall(bytes([byte]))
        assert [read_response(reader)[::2] for _ in range(5)] == [(200, expected)] * 5


def test_expect_continue(server):
    with opened(server.connect()) as (connection, reader):
        connection.sendall(POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(BODY))
        assert read_response(reader)[0] == 100
        connection.sendall(BODY)
        assert read_response(reader)[0] == 200


def test_http_1_0_gets_a_stream_without_chunks(server):
    body = json.dumps(ENDLESS | {"stream": True, "max_tokens": 2}).encode()
    with opened(server.connect()) as (connection, reader):
        connection.sendall(b"POST %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (CHAT.encode(), len(body), body))
        assert read_response(reader)[0] == 200
        assert re.fullmatch(rb"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", reader.read())


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        pytest.param(b"nonsense\r\n\r\n", 400, id="not-http"),
        pytest.param(POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400, id="two-lengths"),
        pytest.param(POST + b"X-Long: " + b"a" * 70_000 + b"\r\n\r\n", 431, id="headers"),
        pytest.param(POST + b"Expect: 100-continue\r\nContent-Length: 410000000\r\n\r\n", 413, id="declared-body"),
        pytest.param(POST + b"Transfer-Encoding: chunked\r\n\r\n1fffffff\r\n" + b" " * (1 << 20), 413, id="chunks"),
    ],
)
def test_a_broken_or_oversized_request_ends_only_its_connection(server, sent, status):
    with opened(server.connect()) as (connection, reader):
        connection.sendall(sent)
        answered, headers, body = read_response(reader)
        assert (answered, headers["Connection"], reader.read()) == (status, "close", b"")
        assert json.loads(body)["error"]["message"]
    assert server.get("/health").status_code == 200


def test_idle_and_unfinished_connections_are_closed(narrow_server):
    with opened(narrow_server.connect()) as (_, idle), opened(narrow_server.connect()) as (connection, unfinished):
        connection.sendall(POST)
        assert read_response(unfinished)[0] == 408
        assert idle.read() == b""


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "box.test:1"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "[::1].other.test"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Origin": "http://localhost:PORT"}, 200),
        ({"Origin": "https://app.test"}, 200),
        ({"Origin": "https://app.test.other.test"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(narrow_server, headers, status):
    headers = {name: value.replace("PORT", str(narrow_server.port)) for name, value in headers.items()}
    response = narrow_server.post("/tokenize", data=BODY, headers=headers)
    assert response.status_code == status
    assert response.headers.get("Access-Control-Allow-Origin") == (headers.get("Origin") if status == 200 else None)


def test_a_stranger_is_answered_before_its_body_and_none_of_that_is_read_as_a_request():
    key = b"X-Api-Key: secret\r\n"
    strangers = [
        (POST, 401),
        (POST + b"X-Api-Key: wrong\r\nExpect: 100-continue\r\n", 401),
        (POST + key + b"Origin: http://other.test\r\n", 403),
        (POST.replace(b"localhost", b"other.test") + key, 403),
        (b"GET /health HTTP/1.1\r\n", 200),
    ]
    framings = [b"Content-Length: 1000000\r\n\r\nGET /health HTTP/1.1\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n"]
    with Server(KINDLING_GGUF, "--api-key", "secret") as server:
        for (head, status), framing in itertools.product(strangers, framings):
            with opened(server.connect()) as (connection, reader):
                connection.sendall(head + framing)
                answered, headers, _ = read_response(reader)
                assert (answered, headers["Connection"], reader.read()) == (status, "close", b"")
        response = server.post("/tokenize", data=b" " * (20 << 20))  # a client that sends all before it reads
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_only_an_allowed_origin_passes_the_preflight(server, narrow_server):
    headers = {"Origin": "https://app.test", "Access-Control-Request-Headers": "authorization"}
    response = narrow_server.request("OPTIONS", CHAT, headers=headers)
    assert (response.status_code, response.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    assert server.request("OPTIONS", CHAT, headers=headers).status_code == 403


@pytest.mark.parametrize("streams", [False, True])
def test_a_hang_up_cancels_decoding(server, streams):
    start = len(server.log)
    with server.send(CHAT, ENDLESS | {"stream": streams}):
        server.chat("Kindling, count from 1 to 20.")  # lets the other one get going
    server.wait_for_log(r"reply tokens .*, cancelled", start)


def test_a_hang_up_cancels_the_prefill(server):
    start = len(server.log)
    with opened(server.send("/v1/completions", {"prompt": [70] * 200_000, "stream": True})) as (_, reader):
        assert read_response(reader)[0] == 200
    assert server.wait_for_log(r"200000 prompt tokens .* (\d+) reply tokens .*, cancelled", start)[1] == "0"


def test_a_client_that_stops_reading_blocks_nobody(server):
    with server.send(CHAT, ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}) as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        assert server.chat("Kindling, count from 1 to 60.")["choices"][0]["message"]["content"].endswith("59, 60.")


def test_waiting_streams_get_real_events_and_a_full_queue_gets_429(narrow_server):
    body = ENDLESS | {"stream": True}
    with contextlib.ExitStack() as stack:

        def enqueue():
            return read_response(stack.enter_context(opened(narrow_server.send(CHAT, body)))[1])

        for _ in range(20):
            enqueue()
        events = sse_events(stack.enter_context(narrow_server.post(CHAT, body, stream=True)))
        deltas = [json.loads(next(events)[1])["choices"][0]["delta"] for _ in range(2)]
        assert deltas == [{"role": "assistant", "content": ""}, {}]

        status, headers, answer = next(response for _ in range(300) if (response := enqueue())[0] != 200)
        assert (status, json.loads(answer)["error"]["type"]) == (429, "rate_limit_error")
        assert int(headers["Retry-After"]) >= 1
        start = len(narrow_server.log)
    wait_until(lambda: narrow_server.log.count("cancelled", start) >= 200)
    assert narrow_server.chat("Hello.", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_wrong_method_is_told_all_the_right_ones(server):
    response = server.request("PUT", "/admin/settings")
    assert (response.status_code, response.headers["Allow"]) == (405, "GET, POST")
