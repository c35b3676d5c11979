"""The kinds of request that users send, and how fast a server answers each. For bench_sweep.py."""

import itertools
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from bench_server import Json, Server

COUNTED = re.compile(rb'"(?:completion_tokens|output_tokens|eval_count)": ?(\d+)')
CHAT = "/v1/chat/completions"

# Random weights know no JSON. In the first schema nearly every token may stand, and in the second nearly none.
TEXT = {"type": "array", "items": {"type": "string"}, "minItems": 1000}
NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}


class Kind(NamedTuple):
    path: str
    settings: Json


def strict_tool(value: Json) -> Json:
    schema = {"type": "object", "properties": {"value": value}, "required": ["value"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "write", "parameters": schema, "strict": True}}
    return {"tools": [tool], "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": False}}


KINDS = {
    "greedy": Kind(CHAT, {"temperature": 0}),
    "top-k 20, top-p": Kind(CHAT, {"top_k": 20, "top_p": 0.95}),
    "top-p alone": Kind(CHAT, {"top_k": 0, "top_p": 0.95}),
    "min-p alone": Kind(CHAT, {"top_k": 0, "top_p": 1, "min_p": 0.05}),
    "top-k 5,000": Kind(CHAT, {"top_k": 5000}),
    "presence penalty": Kind(CHAT, {"presence_penalty": 1.5}),
    "repeat penalty": Kind(CHAT, {"repeat_penalty": 1.1, "repeat_last_n": -1}),
    "20 logprobs": Kind(CHAT, {"logprobs": True, "top_logprobs": 20}),
    "strict tool": Kind(CHAT, strict_tool(TEXT)),
    "strict, all masked": Kind(CHAT, strict_tool(NUMBERS)),
    "Completions": Kind("/v1/completions", {}),
    "Responses": Kind("/v1/responses", {"store": False}),
    "Messages": Kind("/v1/messages", {}),
    "Ollama": Kind("/api/chat", {}),
}


def body_for(kind: Kind, model: str, text: str, tokens: int) -> Json:
    messages, usage = [{"role": "user", "content": text}], {"stream_options": {"include_usage": True}}
    own: dict[str, Json] = {
        CHAT: {"messages": messages, "max_tokens": tokens} | usage,
        "/v1/completions": {"prompt": text, "max_tokens": tokens} | usage,
        "/v1/responses": {"input": messages, "max_output_tokens": tokens},
        "/v1/messages": {"messages": messages, "max_tokens": tokens},
        "/api/chat": {"messages": messages, "options": {"num_predict": tokens}},
    }
    return {"model": model, "stream": True, "temperature": 1} | own[kind.path] | kind.settings


class Requests:
    def __init__(self, server: Server) -> None:
        self.server, self.numbers = server, itertools.count()
        self.model: str = server.call("/v1/models")["data"][0]["id"]

    def run_one(self, kind: Kind, tokens: int) -> int:
        body = body_for(kind, self.model, f"Write story number {next(self.numbers)}.", tokens)
        with self.server.open(kind.path, body) as response:
            return int(COUNTED.findall(response.read())[-1])

    def run(self, kind: Kind, streams: int, tokens: int) -> tuple[int, float]:
        """The tokens that the streams got together, and the seconds."""
        start = time.perf_counter()
        with ThreadPoolExecutor(streams) as pool:
            made = sum(pool.map(self.run_one, [kind] * streams, [tokens] * streams))
        return made, time.perf_counter() - start

    def token_seconds(self, kind: Kind, streams: int, tokens: int) -> float:
        """Of each stream. A short reply is subtracted from a long one, which leaves out the prompt."""
        self.run(kind, 1, 2)
        (few, short), (many, long) = (self.run(kind, streams, count) for count in (tokens // 8, tokens))
        return (long - short) / max(many - few, 1) * streams
