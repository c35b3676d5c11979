"""Hearth's templates against jinja2, set up by transformers itself."""

import json
import os
import re
import subprocess
import sys
import unicodedata
from copy import deepcopy
from datetime import date
from pathlib import Path
from random import Random

import jinja_samples as samples
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

ROOT = Path(__file__).resolve().parents[2]
DRIVER = Path(os.environ.get("HEARTH_BINARY", ROOT / "build/hearth")).resolve().parent / "tests/jinja_driver"
PUBLISHED = Path(os.environ.get("LLAMA_CPP_SOURCE", "/nonexistent")) / "models/templates"
CORE = ("Qwen", "google-gemma-4", "meta-llama")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")


def render_with_hearth(requests):
    lines = "".join(json.dumps({"template": source, "cases": cases}) + "\n" for source, cases in requests)
    done = subprocess.run([DRIVER], input=lines.encode(), stdout=subprocess.PIPE, check=True, timeout=300)
    return [json.loads(line) for line in done.stdout.splitlines()]


def render_with_jinja2(source, variables):
    try:
        return _compile_jinja_template(source).render(**deepcopy(variables))  # |indent can change a list
    except Exception as error:
        return error


def marks_of(result, pattern):
    """The marks (1 for literal) found on the bytes that match."""
    data = result["text"].encode()
    marks = bytearray(len(data))
    for begin, end in result["literal"]:
        marks[begin:end] = b"\1" * (end - begin)
    return {mark for match in re.finditer(pattern.encode(), data) for mark in marks[match.start() : match.end()]}


def disagreement(result, expected, own_pattern):
    if isinstance(expected, Exception):
        return None if "error" in result else f"gave {result['text']!r} where jinja2 raised {expected!r}"
    if result.get("text") != expected:
        return f"gave {result.get('text', result)!r}, not {expected!r}"
    if 0 in marks_of(result, samples.USERS_MARK) or 1 in marks_of(result, own_pattern):
        return f"marked {result['literal']} of {expected!r}"
    return None


def compare_sources(sources, variables):
    results = [cases[0] for cases in render_with_hearth((source, [variables]) for source in sources)]
    problems = []
    for source, result in zip(sources, results, strict=True):
        if result.get("unsupported"):
            continue
        if problem := disagreement(result, render_with_jinja2(source, variables), samples.OWN_MARK):
            problems.append(f"{source!r} {problem}")
    assert not problems, "\n".join(sorted(problems, key=len)[:20])
    assert sum("text" in result for result in results) >= 0.7 * len(sources)
    assert sum(result.get("unsupported", False) for result in results) <= 0.02 * len(sources)


def test_expressions():
    random = Random(1)
    sources = ["{{ " + samples.expression(random, random.randint(1, 3)) + " }}" for _ in range(5000)]
    compare_sources(sources, samples.VARIABLES)


def test_statements_scopes_and_white_space():
    random = Random(2)
    compare_sources([samples.template(random) for _ in range(500)], samples.VARIABLES)


def test_spelling_of_numbers():
    compare_sources(["{{ x }}", "{{ x|tojson }}"], {"x": samples.floats(Random(3), 5000)})


def test_every_character():
    # Later characters depend on the two sides' versions of Unicode.
    known = (chr(c) for c in range(sys.maxunicode) if unicodedata.ucd_3_2_0.category(chr(c)) not in ("Cn", "Cs", "Co"))
    characters = [c for c in known if c not in samples.USERS_MARK + samples.OWN_MARK and ord(c) < 0x3100]
    uses = ["[c]", "c|tojson(true)", "c|upper", "c|lower", "c|trim", "(c ~ 'x').splitlines()|length", "c.isalnum()"]
    sources = ["{% for c in x %}{{ " + use + " }} {% endfor %}" for use in uses]
    compare_sources(sources, {"x": [*characters, "😀", "\U000e0001", "\ue000", "ﬃ"]})


def published_templates():
    missing = pytest.param(None, marks=pytest.mark.skip(reason="LLAMA_CPP_SOURCE does not name llama.cpp's source"))
    published = [pytest.param(path, id=path.stem) for path in sorted(PUBLISHED.glob("*.jinja"))] or [missing]
    return [pytest.param(ROOT / "tests/models/kindling/recipe/chat_template.jinja", id="kindling"), *published]


@pytest.mark.parametrize("path", published_templates())
def test_published_template(path):
    source, random, is_core = path.read_text(), Random(path.stem), path.stem.startswith(CORE)
    cases = [samples.conversation(random, random.randint(1, 3)) for _ in range(100 if is_core else 30)]
    for case in cases:  # what FireFunction's template takes in place of tools
        case |= {"functions": json.dumps(case.get("tools")), "datetime": "today"}
    while True:  # some templates print the date
        day = date.today()
        results, with_crlf = render_with_hearth([(source, cases), (source.replace("\n", "\r\n"), cases)])
        expected = [render_with_jinja2(source, case) for case in cases]
        if day == date.today():
            break
    for case, result, wanted in zip(cases, results, expected, strict=True):
        assert not disagreement(result, wanted, r"<\|\w+\|>"), case
    assert [result.get("text") for result in with_crlf] == [result.get("text") for result in results]
    # Agreeing to refuse is no proof. Most refusals are of lists as content, or of several calls at once.
    assert sum("text" in result for result in results) > (len(cases) / 2 if is_core else 0)
