"""Chat Completions, Messages and Responses behind one interface, for what they must all do alike."""

import json
from dataclasses import dataclass

from harness import BASH, sse_events, user

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"


def messages_tool(function=BASH["function"], **more):
    return {
        "name": function["name"],
        "description": function["description"],
        "input_schema": function["parameters"],
    } | more


def responses_tool(function=BASH["function"], **more):
    return {"type": "function", **function, **more}


def typed_events(server, path, body):
    """The events of a greedy stream, each named after its type."""
    with server.post(path, {"temperature": 0, **body, "stream": True}, stream=True) as response:
        named = [(name, json.loads(data)) for name, data in sse_events(response)]
    assert all(name == event["type"] for name, event in named)
    return [event for _, event in named]


@dataclass
class Reply:
    reasoning: str
    text: str
    calls: list  # of (name, arguments)
    is_whole: bool


class Api:
    """`choice` is "none", "required" (one call) or a tool's name, and `form` a format as Responses writes it."""

    def __init__(self, server):
        self.server = server

    def post(self, text, tools=(), choice=None, form=None, limit=300, **fields):
        body = self.body(text, tools, choice, form, limit)
        return self.server.post(self.path, {"temperature": 0, **body, **fields})

    def ask(self, *arguments, **fields):
        response = self.post(*arguments, **fields)
        assert response.status_code == 200, response.text
        return self.reply(json.loads(response.content.decode()))

    def refusal(self, *arguments, **fields):
        response = self.post(*arguments, **fields)
        assert response.status_code == 400, response.text
        return response.json()["error"]


class Chat(Api):
    path = "/v1/chat/completions"

    def body(self, text, tools, choice, form, limit):
        if choice not in (None, "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        if form and form["type"] == "json_schema":
            form = {"type": "json_schema", "json_schema": form}
        return {
            "messages": [user(text)],
            "tools": [{"type": "function", "function": function} for function in tools],
            "tool_choice": choice,
            "parallel_tool_calls": choice != "required",
            "response_format": form,
            "max_tokens": limit,
        }

    def reply(self, answer):
        (choice,) = answer["choices"]
        message = choice["message"]
        calls = [
            (call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in message.get("tool_calls", [])
        ]
        return Reply(
            message.get("reasoning_content", ""), message["content"] or "", calls, choice["finish_reason"] != "length"
        )


class Messages(Api):
    path = MESSAGES

    def body(self, text, tools, choice, form, limit):
        choices = {None: None, "none": {"type": "none"}, "required": {"type": "any", "disable_parallel_tool_use": True}}
        return {
            "messages": [user(text)],
            "tools": [messages_tool(function, strict=function.get("strict")) for function in tools],
            "tool_choice": choices.get(choice, {"type": "tool", "name": choice}),
            "output_config": {"format": form},
            "max_tokens": limit,
        }

    def reply(self, answer):
        blocks = answer["content"]
        reasoning, text = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
        calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        return Reply(reasoning, text, calls, answer["stop_reason"] != "max_tokens")


class Responses(Api):
    path = RESPONSES

    def body(self, text, tools, choice, form, limit):
        return {
            "input": text,
            "tools": [responses_tool(function) for function in tools],
            "tool_choice": choice if choice in (None, "none", "required") else {"type": "function", "name": choice},
            "parallel_tool_calls": choice != "required",
            "text": {"format": form},
            "max_output_tokens": limit,
        }

    def reply(self, answer):
        items = answer["output"]
        reasoning, text = (
            "".join(item["content"][0]["text"] for item in items if item["type"] == kind)
            for kind in ("reasoning", "message")
        )
        calls = [(item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"]
        return Reply(reasoning, text, calls, answer["status"] == "completed")


APIS = [Chat, Messages, Responses]
