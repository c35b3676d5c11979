#!/usr/bin/env python3
"""Times all that a running server does for a cached conversation apart from computing.

That is the upload, the JSON, rendering, replay, tokenizing, matching and the answer: the time of a repeated request
less its prefill. The conversation is an agent's, made of this project's sources, and is grown with the
server's own replies. The model only has to be quick: a tiny one from synth_gguf.py will do.
"""

import argparse
import http.client
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
SOURCES = Path(__file__).resolve().parent.parent / "src"
TOOL_COUNT = 12
TRIALS = 15


def passages(size: int) -> Iterator[str]:
    text = "".join(path.read_text(encoding="utf-8") for path in sorted(SOURCES.rglob("*.[ch]")))
    return (text[start : start + size] for start in itertools.cycle(range(0, len(text) - size, size)))


def tool(name: str, description: str) -> Json:
    parameters = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Client:
    def __init__(self, url: str) -> None:
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc)

    def chat(self, messages: list[Json], tools: list[Json], max_tokens: int) -> tuple[Json, float]:
        """The answer, and the seconds from the first byte sent to the last received."""
        limits = {"max_tokens": max_tokens, "ignore_eos": True, "seed": 1}
        body = json.dumps({"messages": messages, "tools": tools, **limits}).encode()
        start = time.perf_counter()
        self.connection.request("POST", "/v1/chat/completions", body)
        response = self.connection.getresponse()
        text = response.read()
        seconds = time.perf_counter() - start
        if response.status != 200:
            raise SystemExit(text.decode())
        return json.loads(text), seconds


def add_round(messages: list[Json], text: Iterator[str]) -> None:
    """A request, and calls that the server did not make, which it has to render."""
    messages.append({"role": "user", "content": next(text)[:200]})
    for _ in range(3):
        thought, identifier = next(text), f"call_{len(messages)}"
        function = {"name": "tool_0", "arguments": json.dumps({"command": thought[:80]})}
        call = {"id": identifier, "type": "function", "function": function}
        messages.append({"role": "assistant", "reasoning_content": thought[80:300], "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": identifier, "content": next(text)})


def report(client: Client, messages: list[Json], tools: list[Json]) -> None:
    overheads = []
    for _ in range(TRIALS):
        answer, seconds = client.chat(messages, tools, 1)
        if answer["timings"]["prompt_n"] > 16:
            raise SystemExit(f"the conversation was not cached: {answer['cache']}")
        overheads.append(seconds * 1000 - answer["timings"]["prompt_ms"])
    print(
        f"{len(messages)} messages, {answer['usage']['prompt_tokens']} tokens: "
        f"median {statistics.median(overheads):.1f} ms, least {min(overheads):.1f} ms",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080")
    parser.add_argument("--tokens", type=int, default=200_000, help="it also reports at a tenth of its rounds")
    arguments = parser.parse_args()

    client, text = Client(arguments.url), passages(1000)
    tools = [tool(f"tool_{i}", next(text)[:200]) for i in range(TOOL_COUNT)]
    messages: list[Json] = [{"role": "system", "content": next(text)}]
    lengths = []
    while True:
        add_round(messages, text)
        lengths.append(len(messages))
        answer, _ = client.chat(messages, tools, 4)
        if answer["usage"]["prompt_tokens"] >= arguments.tokens:
            break
        messages.append(answer["choices"][0]["message"])
    tenth = messages[: lengths[max(round(len(lengths) / 10) - 1, 0)]]
    for conversation in (tenth, messages):
        client.chat(conversation, tools, 1)
        report(client, conversation, tools)


if __name__ == "__main__":
    main()
