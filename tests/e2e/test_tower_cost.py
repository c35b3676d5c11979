"""What a vision tower takes from a user who sends only text."""

import json

import pytest
from harness import Server, needs_little_memory, run_hearth
from seeing_kindling import write_seeing_kindling

ON_CPU = ["--device", "cpu", "--threads", 2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_seeing_kindling(tmp_path_factory.mktemp("seeing"))[0]


def described(model, mebibytes, *flags):
    """Returns the context that would be served, whether there is a tower, and what is said of it."""
    info = json.loads(run_hearth("info", model, "--json", "--memory", f"{mebibytes}M", *ON_CPU, *flags).stdout)
    return min(info["context"], info["plan"]["longest_context"]), info["plan"]["tower"] > 0, info["vision"]


def test_by_default_a_tower_takes_at_most_a_third_of_the_context(model):
    notes = []
    for mebibytes in 280, 600, 850, 1750, 2200:
        context, has_tower, note = described(model, mebibytes)
        whole, *rest = described(model, mebibytes, "--no-vision")
        assert rest == [False, None]
        assert has_tower != ("left out" in note)
        assert whole * 2 // 3 <= context <= whole if has_tower else context == whole
        notes.append(note)
    assert "left out" in notes[0] and "--image-tokens 1024" in notes[0]
    assert "up to 1024 tokens" in notes[1] and "Memory is short" in notes[1] and "shortens" in notes[1]
    assert "up to 4096 tokens" in notes[-1] and "none of the context" in notes[-1]


def test_a_shorter_context_makes_room_for_larger_images(model):
    assert "up to 4096 tokens" in described(model, 700, "--context", 32768)[2]


@needs_little_memory
def test_info_and_the_log_say_what_a_tower_that_was_asked_for_costs(model):
    flags = ["--image-tokens", 4096]
    context, has_tower, note = described(model, 700, *flags)
    assert has_tower and f"from {described(model, 700, '--no-vision')[0]} to {context} tokens" in note
    flags += ["--memory", "700M", *ON_CPU]
    assert f"\nvision      {note}\n" in run_hearth("info", model, *flags).stdout
    with Server(model, *flags) as server:
        server.wait_for_log(r"warning: a vision tower .* shortens the longest context from \d+ to \d+ .*--no-vision")
