"""A proxy on loopback that keeps the requests of a client, and the usage that the server reports for each."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Exchange:
    body: dict
    status: int
    prompt: int = 0  # tokens
    computed: int = 0
    cache: dict | None = None


def exchange_of(body, response):
    exchange = Exchange(body, response.status_code)
    for line in response.content.split(b"\n"):
        event = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: ") else {}
        if event.get("type") == "message_delta":
            exchange.computed, exchange.cache = event["usage"]["input_tokens"], event.get("cache")
            exchange.prompt = exchange.computed + event["usage"]["cache_read_input_tokens"]
        elif event.get("type") == "response.completed":
            usage, exchange.cache = event["response"]["usage"], event["response"].get("cache")
            exchange.prompt = usage["input_tokens"]
            exchange.computed = exchange.prompt - usage["input_tokens_details"]["cached_tokens"]
    return exchange


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_stale = self.server.stale_listing is not None and self.path == "/v1/models"
        self.answer(self.server.stale_listing if is_stale else self.server.upstream.get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name: value for name, value in self.headers.items() if name.lower().startswith("hearth-")}
        response = self.server.upstream.post(self.path, body, headers=headers)
        self.server.exchanges.append(exchange_of(body, response))
        self.answer(response)

    def answer(self, response):
        self.send_response(response.status_code)
        self.send_header("Content-Type", response.headers["Content-Type"])
        self.send_header("Content-Length", str(len(response.content)))
        self.end_headers()
        self.wfile.write(response.content)

    def log_message(self, *_):
        pass


class Recorder(ThreadingHTTPServer):
    """Set `upstream` to a harness.Server. The recorder's own address outlasts restarts of that."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = None
        self.stale_listing = None  # a response that stands in for /v1/models
        self.exchanges = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)
