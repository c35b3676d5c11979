"""The cache, stored responses and settings that earlier releases wrote are served."""

import json
import shutil

import pytest
from harness import run_hearth, user
from release_fixture import RELEASES, SettingsServer
from test_replay import goes_on_from, rendering, turn


@pytest.fixture(params=sorted(path.name for path in RELEASES.glob("*.tar.xz")))
def folder(request, tmp_path):
    shutil.unpack_archive(RELEASES / request.param, tmp_path / "release")
    return tmp_path / "release"


def exchange(folder, name):
    recorded = json.loads((folder / "exchanges.json").read_text())[name]
    return recorded["request"], recorded["answer"]


def test_every_record_is_sound(folder):
    records = sorted((folder / "cache/v1/records").iterdir())
    result = run_hearth("cache", "verify", "--cache-dir", folder / "cache")
    assert result.returncode == 0, result.stdout + result.stderr
    assert sorted((folder / "cache/v1/records").iterdir()) == records != []


def test_a_disk_hit_has_the_bits_of_a_cold_run(folder):
    request, answer = exchange(folder, "completion")
    with SettingsServer(folder) as server:
        resumed = server.call("/v1/completions", request)
    with SettingsServer(folder, "--no-cache") as server:
        cold = server.call("/v1/completions", request)
    assert (resumed["cache"]["tier"], resumed["cache"]["reason"]) == ("disk", "hit")
    assert resumed["cache"]["resumed"] == answer["usage"]["prompt_tokens"] - 1
    assert cold["cache"]["resumed"] == 0
    assert resumed["choices"] == cold["choices"] == answer["choices"]


def test_a_logged_reply_is_replayed(folder):
    request, answer = exchange(folder, "chat")
    messages = [*request["messages"], turn(answer), user("Go on.")]
    with SettingsServer(folder) as server:
        replayed = server.chat(messages, max_tokens=1)
    assert goes_on_from(replayed, answer) and replayed["cache"]["tier"] == "disk"
    # The reply's bytes were not UTF-8, so its text alone gives other tokens.
    with SettingsServer(folder, "--replay", "off") as server:
        assert server.chat(messages, max_tokens=1)["usage"]["prompt_tokens"] != replayed["usage"]["prompt_tokens"]


def test_a_pinned_opening_is_kept(folder):
    request, answer = exchange(folder, "chat")
    opening, question = request["messages"]
    changed = opening | {"content": opening["content"].replace("Monday", "Tuesday")}
    messages = [changed, question, turn(answer), user("Go on.")]
    with SettingsServer(folder) as server:
        assert goes_on_from(server.chat(messages, max_tokens=1), answer)
        text = rendering(server, messages)
    assert text.startswith(f"<|im_start|>system\n{opening['content']}<|im_end|>")
    assert "The system prompt now says:\nToday is Tuesday." in text


def test_a_stored_response_is_read_chained_and_deleted(folder):
    request, answer = exchange(folder, "response")
    path = f"/v1/responses/{answer['id']}"
    chained = {"previous_response_id": answer["id"], "input": "Go on.", "max_output_tokens": 1}
    referring = {"input": [user("Hi."), {"type": "item_reference", "id": answer["output"][0]["id"]}, user("Go on.")]}
    with SettingsServer(folder) as server:
        read = server.get(path).json()
        assert (read["id"], read["status"], read["output"]) == (answer["id"], answer["status"], answer["output"])
        assert server.get(path + "/input_items").json()["data"][0]["content"][0]["text"] == request["input"]
        assert goes_on_from(server.call("/v1/responses", chained), answer)
        assert server.post("/v1/responses/input_tokens", referring).status_code == 200
        assert server.request("DELETE", path).json()["deleted"]
    with SettingsServer(folder) as server:
        assert server.get(path).status_code == 404
        assert server.post("/v1/responses", chained).json()["error"]["code"] == "previous_response_not_found"
        assert server.post("/v1/responses/input_tokens", referring).status_code == 400


def test_the_settings_take_effect(folder):
    before = (folder / "settings.ini").read_bytes()
    with SettingsServer(folder) as server:
        status = server.get("/status").json()
        assert server.get("/status", headers={"Authorization": "Bearer another"}).status_code == 401
        origins = [server.get("/status", headers={"Origin": f"http://{name}.test"}) for name in ("one", "two", "three")]
        assert [response.status_code for response in origins] == [200, 200, 403]
        assert "vllm:" in server.get("/metrics").text
        assert server.get("/admin/settings").json()["models"]["tiny"]["prefill-chunk"] == "32"
    (model,) = status["models"]
    assert (model["id"], model["aliases"], model["pinned"]) == ("tiny", ["small", "*"], True)
    assert (model["context"], model["parallel"]) == (1024, 3)
    assert (status["memory"]["limit"], status["disk"]["cap"]) == (1 << 30, 64 << 20)
    assert (folder / "settings.ini").read_bytes() == before
