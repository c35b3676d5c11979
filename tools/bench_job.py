#!/usr/bin/env python3
"""Times an agent's whole job: a conversation with tool turns, side requests, a cancel, an edit and a restart.

The client sends back the server's own replies, as agents do. Where the model makes no call, as with random weights,
the client adds one to the reply. Flags that are not listed here go to Hearth.
"""

import argparse
import itertools
import json
import time
from collections import defaultdict
from dataclasses import astuple, dataclass

from bench_prompt import passages, tool
from bench_server import Json, Server, hearth, llama_server

ROUNDS = 16
SIDE_REQUEST_EVERY = 3
CANCEL_ROUND, EDIT_ROUND, RESTART_ROUND = 6, 11, 14
REPLY_TOKENS = 64
CHUNKS_BEFORE_CANCEL = 4


@dataclass
class Cost:
    requests: int = 0
    seconds: float = 0
    computed: int = 0
    new: int = 0


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def words(part: Json) -> str:
    """What a tool or a message says."""
    functions = [json.dumps(each["function"]) for each in (part, *(part.get("tool_calls") or [])) if "function" in each]
    return "".join([part.get("reasoning_content") or "", part.get("content") or "", *functions])


class Agent:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.text = passages(200)
        self.costs: defaultdict[str, Cost] = defaultdict(Cost)
        self.seen: list[list[Json]] = [[]]  # the tools and messages of each request, with its reply
        self.longest_prompt = 0

    def count(self, text: str) -> int:
        return len(self.server.call("/tokenize", {"content": text})["tokens"])

    def passage(self, tokens: int) -> str:
        text = ""
        while (missing := tokens - self.count(text)) > 0:
            text += "".join(itertools.islice(self.text, missing // 200 + 1))
        return text

    def count_new(self, parts: list[Json]) -> int:
        """The tokens of the tools and messages that no earlier request began with, without the template's own."""
        known = max(
            next((i for i, (a, b) in enumerate(zip(parts, earlier, strict=False)) if a != b), len(earlier))
            for earlier in self.seen
        )
        return sum(self.count(words(part)) for part in parts[known:])

    def record(self, kind: str, parts: list[Json], seconds: float, computed: int) -> None:
        cost = self.costs[kind]
        cost.requests += 1
        cost.seconds += seconds
        cost.computed += computed
        cost.new += self.count_new(parts)

    def ask(self, kind: str, messages: list[Json], tools: list[Json]) -> Json:
        start = time.perf_counter()
        body = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": REPLY_TOKENS}
        answer = self.server.call("/v1/chat/completions", body)
        self.record(kind, tools + messages, time.perf_counter() - start, answer["timings"]["prompt_n"])
        self.longest_prompt = max(self.longest_prompt, answer["usage"]["prompt_tokens"])
        reply: Json = answer["choices"][0]["message"]
        self.seen.append([*tools, *messages, reply])
        return reply

    def ask_and_hang_up(self, messages: list[Json], tools: list[Json]) -> None:
        """Such a reply has no usage, so what it computed is known only from the reports of its progress."""
        start, computed, chunks = time.perf_counter(), 0, 0
        body = {"messages": messages, "tools": tools, "temperature": 0, "stream": True, "return_progress": True}
        with self.server.open("/v1/chat/completions", body) as response:
            for line in filter(lambda line: line.startswith(b"data: {"), response):
                chunk = json.loads(line.removeprefix(b"data: "))
                if progress := chunk.get("prompt_progress"):
                    computed = progress["total"] - progress["cache"]
                chunks += any(value for key, value in chunk["choices"][0]["delta"].items() if key != "role")
                if chunks == CHUNKS_BEFORE_CANCEL:
                    break
        self.record("cancelled", tools + messages, time.perf_counter() - start, computed)
        self.seen.append(tools + messages)

    def restart(self) -> None:
        start = time.perf_counter()
        self.server.stop()
        self.server.start()
        self.costs["restart"].seconds += time.perf_counter() - start

    def work(self, depth: int) -> None:
        size = depth // (ROUNDS + 2)
        tools = [tool(name, self.passage(size // 16)) for name in ("bash", "read", "write", "search")]
        messages: list[Json] = [{"role": "system", "content": self.passage(size)}]
        for number in range(ROUNDS):
            kind = "turns" if number else "first"
            if number == CANCEL_ROUND:
                messages.append(user("Kindling, count from 1 to 900."))
                self.ask_and_hang_up(messages, tools)
            if number == EDIT_ROUND:
                kind, results = "edit", [i for i, message in enumerate(messages) if message["role"] == "tool"]
                middle = results[len(results) // 2]
                messages[middle] = messages[middle] | {"content": self.passage(size)}
            if number == RESTART_ROUND:
                kind = "restart"
                self.restart()

            command = f"cat part{number}.c"
            messages.append(user(f"Kindling, run `{command}`."))
            reply = self.ask(kind, messages, tools)
            function = {"name": "bash", "arguments": json.dumps({"command": command})}
            calls = reply.get("tool_calls") or [{"id": f"call_{number}", "type": "function", "function": function}]
            messages.append(reply | {"tool_calls": calls})
            for call in calls:
                result = self.passage((size - REPLY_TOKENS) // len(calls))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            messages.append(self.ask("turns", messages, tools))

            if number % SIDE_REQUEST_EVERY == 0:
                self.ask("side", [{"role": "system", "content": "Give this a title."}, user(self.passage(256))], [])


def run(name: str, server: Server, depth: int) -> float:
    with server:
        agent = Agent(server)
        agent.work(depth)
    total = Cost(*map(sum, zip(*map(astuple, agent.costs.values()), strict=True)))
    print(f"\n| {name}, to {agent.longest_prompt:,} tokens | Requests | Waited, s | Computed | New |")
    print("|---|---|---|---|---|")
    for kind, cost in [*agent.costs.items(), ("all", total)]:
        print(f"| {kind} | {cost.requests} | {cost.seconds:.1f} | {cost.computed:,} | {cost.new:,} |")
    print(f"\nComputed over new: {total.computed / total.new:.2f}", flush=True)
    return total.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--peer", metavar="LLAMA_SERVER", help="runs the same job on this binary too")
    parser.add_argument("--depth", type=int, default=32768, help="about where it ends (default: 32768 tokens)")
    arguments, flags = parser.parse_known_args()
    ours = run("Hearth", hearth(arguments.binary, arguments.model, *flags), arguments.depth)
    if arguments.peer:
        theirs = run("llama.cpp", llama_server(arguments.peer, arguments.model, arguments.depth * 2), arguments.depth)
        print(f"\nllama.cpp's wait is {theirs / ours:.1f} times Hearth's")


if __name__ == "__main__":
    main()
