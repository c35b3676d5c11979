#!/usr/bin/env python3
"""Measures how many tokens a round lookup gives on real text, by replaying a repository's commits as an agent's work.

Each commit is a conversation. The agent reads each file that the commit changed, and then edits it hunk by hunk, or
writes it whole, by tool calls in Qwen's form. No model runs: a draft is right if it equals the commit's text. There is
no reasoning between the calls, and no drafter but lookup.
"""

import argparse
import difflib
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
FILE_BYTES_MAX, FILES_MAX = 40_000, 12  # larger commits are moves or reformattings
OPENER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
# The most drafts a round, and whether earlier replies are looked in.
SETTINGS = {"15, this conversation": (15, 0), "63, this conversation": (63, 0), "63, earlier replies too": (63, 1)}


class Change(NamedTuple):
    path: str
    old: str
    new: str


def git(repository: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", repository, *arguments]).decode(errors="replace")


def changes_of(repository: Path, commit: str) -> Iterator[Change]:
    fields = git(repository, "diff-tree", "-r", "-z", "--no-commit-id", "--diff-filter=AM", commit).split("\0")[:-1]
    for facts, path in zip(fields[::2], fields[1::2], strict=True) if len(fields) <= 2 * FILES_MAX else ():
        old, new = (git(repository, "cat-file", "blob", blob) if blob.strip("0") else "" for blob in facts.split()[2:4])
        if len(new) <= FILE_BYTES_MAX and "\0" not in new:
            yield Change(path, old, new)


def call(name: str, **arguments: str) -> str:
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call><|im_end|>"


def result(text: str) -> str:
    return f"\n<|im_start|>user\n<tool_response>\n{text}\n</tool_response>{OPENER}"


def edits(change: Change) -> Iterator[str]:
    old, new = change.old.splitlines(keepends=True), change.new.splitlines(keepends=True)
    for hunk in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(2):
        before, after = old[hunk[0][1] : hunk[-1][2]], new[hunk[0][3] : hunk[-1][4]]
        yield call("edit", file_path=change.path, old_string="".join(before), new_string="".join(after))


def conversation(message: str, changes: list[Change], writes: bool, numbers_lines: bool) -> list[str]:
    """What is read and what is replied, in turn."""
    texts = [f"<|im_start|>user\n{message}{OPENER}"]
    for change in changes:
        if change.old:
            numbered = "".join(f"{i:6}\t{line}" for i, line in enumerate(change.old.splitlines(keepends=True), 1))
            texts += [call("read", file_path=change.path), result(numbered if numbers_lines else change.old)]
        whole = [call("write", file_path=change.path, content=change.new)]
        for reply in whole if writes or not change.old else edits(change):
            texts += [reply, result("Done.")]
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabulary", help="a model, or llama.cpp's models/ggml-vocab-qwen35.gguf")
    parser.add_argument("--repository", type=Path, default=ROOT)
    parser.add_argument("--until", default="HEAD", help="the last commit to replay")
    parser.add_argument("--commits", type=int, default=200)
    parser.add_argument("--row-cost", default="0.025", help="of a draft, as a share of a step without drafts")
    parser.add_argument("--wide-row-cost", default="0.019", help="the same, for those past the first 15")
    parser.add_argument("--program", default=ROOT / "build/tests/replay_copies")
    arguments = parser.parse_args()
    repository = arguments.repository
    commits = git(repository, "rev-list", "--no-merges", "--reverse", f"-{arguments.commits}", arguments.until).split()
    history = [(git(repository, "log", "-1", "--format=%B", each), [*changes_of(repository, each)]) for each in commits]
    print("Tokens a round, and in brackets the speed over that without drafts, by the most drafts a round.\n")
    print(f"| Work | Files are read | Tokens | {' | '.join(SETTINGS)} |\n|{'---|' * (3 + len(SETTINGS))}")
    for writes, numbers_lines in ((False, False), (False, True), (True, False), (True, True)):
        cells = []
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump([conversation(*commit, writes, numbers_lines) for commit in history], file)
            file.flush()
            for width, earlier in SETTINGS.values():
                options = [str(width), str(earlier), arguments.row_cost, arguments.wide_row_cost]
                output = subprocess.check_output([arguments.program, arguments.vocabulary, file.name, *options])
                tokens, rounds, time = map(float, output.split())
                cells.append(f"{tokens / rounds:.2f} ({tokens / time:.2f})")
        work, read = "whole files" if writes else "edits", "with line numbers" if numbers_lines else "plain"
        print(f"| {work} | {read} | {tokens:,.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
