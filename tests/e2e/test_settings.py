"""The settings file, and the API key."""

import pytest
from harness import KINDLING_GGUF, KINDLING_MLX, Server, run_hearth, user

TEXT = f"""# Mine.
version = 1
parallel = 3   ; enough
context = 4k
memory = 8 GiB

[model café]
path = "{KINDLING_GGUF}"
context = 2k
prefill-chunk = 32
"""


def write_settings(home, content):
    path = home / "config/hearth/settings.ini"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(("encoding", "line_break"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_models_keys_win_over_global_ones_and_flags_over_both(tmp_path, encoding, line_break):
    write_settings(tmp_path, TEXT.replace("\n", line_break).encode(encoding))
    with Server("--parallel=5", home=tmp_path) as server:
        status = server.get("/status").json()
    assert [(model["id"], model["context"], model["parallel"]) for model in status["models"]] == [("café", 2048, 5)]
    assert status["memory"]["limit"] == 8 << 30


@pytest.mark.parametrize("key", ["draft", "sparse-prefill"])
def test_a_second_models_path_counts_from_the_file(tmp_path, key):
    path = write_settings(tmp_path, f"{key} = small".encode())
    path.with_name("small").symlink_to(KINDLING_MLX.parent / "dflash2" if key == "draft" else KINDLING_MLX)
    result = run_hearth("info", KINDLING_GGUF, "--settings", path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ncontxet = 4k", "line 2: contxet: unknown key; did you mean context?"),
        ("memory = lots", 'line 1: memory: "lots" is not a size'),
        ("[model a]\r\nport = 1", "line 2: port: is for the whole server"),
        ("[model a]\npath = absent.gguf", "line 2: path: absent.gguf: no such file"),
        ("version = 2", "line 1: version: this Hearth reads version 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    path = write_settings(tmp_path, text.encode())
    result = run_hearth("serve", "--port", 0, "--settings", path)
    assert (result.returncode, f"{path}, {message}" in result.stderr) == (1, True), result.stderr


def test_the_route_changes_only_what_it_is_asked_to(tmp_path):
    path = write_settings(tmp_path, ("api-key = secret\n" + TEXT).encode())
    before = path.read_text()
    key = {"x-api-key": "secret"}
    with Server("café", home=tmp_path) as server:
        for change in [
            {"global": {"parallel": "2", "context": "many"}},
            {"global": {"chat-template": "/tmp/template"}},
            {"global": {"cache-dir": "/tmp/elsewhere"}},
            {"global": {"api-key": None}},
            {"global": {"log-prompts": True}},
            {"models": {"café": {"path": str(KINDLING_MLX)}}},
            {"models": {"café": {"draft": "/tmp/drafter"}}},
            {"models": {"café": {"alias": "a\nchat-template = /tmp/template"}}},
            {"models": {"a]\nchat-template = /tmp/template\n[model b": {"pin": True}}},
            {"context": "2k"},
        ]:
            assert server.post("/admin/settings", change, headers=key).status_code == 400, change
        assert path.read_text() == before

        change = {"global": {"parallel": 2}, "models": {"café": {"context": None, "pin": True}}}
        response = server.post("/admin/settings", change, headers=key)
        assert response.json()["global"] == {"parallel": "2", "context": "4k"}
        assert response.json()["models"] == {"café": {"prefill-chunk": "32", "pin": "true"}}
        assert "secret" not in response.text
        expected = before.replace("parallel = 3", "parallel = 2").replace("context = 2k\n", "") + "pin = true\n"
        assert (path.read_text(), list(path.parent.iterdir())) == (expected, [path])

        server.post("/admin/models/caf%C3%A9/unload", headers=key)
        model = server.post("/admin/models/café/load", headers=key).json()
        assert (model["context"], model["parallel"], model["pinned"]) == (4096, 2, True)


@pytest.mark.parametrize("source", ["flag", "file", "variable"])
def test_all_but_health_needs_the_key(tmp_path, source):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    flags = {"flag": ["--api-key", "secret"], "file": ["--api-key-file", tmp_path / "key"], "variable": []}[source]
    with Server(KINDLING_GGUF, *flags, env={"HEARTH_API_KEY": "other" if flags else "secret"}) as server:
        assert server.get("/health").status_code == 200
        for path in ("/status", "/memory", "/metrics", "/v1/models", "/admin/settings", "/absent"):
            assert server.get(path).status_code == 401
        for path in ("/v1/messages", "/admin/pull", f"/admin/models/{KINDLING_GGUF.name}/unload"):
            assert server.post(path, {}).json()["error"]["type"] == "authentication_error"
        body = {"messages": [user("Hello")], "max_tokens": 1}
        for name, value, status in [
            ("Authorization", "Bearer secret", 200),
            ("Authorization", "bearer  secret", 200),
            ("X-Api-Key", "secret", 200),
            ("Authorization", "secret", 401),
            ("Authorization", "Bearer secre", 401),
            ("X-Api-Key", "secrets", 401),
            ("X-Api-Key", "other", 401),
            ("X-Api-Key", "", 401),
        ]:
            assert server.post("/v1/chat/completions", body, headers={name: value}).status_code == status
    assert "secret" not in server.log


def test_listening_beyond_loopback_needs_a_key_or_a_waiver(tmp_path):
    def failure(*flags):
        result = run_hearth("serve", tmp_path / "absent.gguf", "--port", 0, "--host", "0.0.0.0", *flags)
        assert result.returncode == 1
        return result.stderr

    assert "--no-api-key" in failure()
    assert "the API key must be" in failure("--api-key", "")
    assert "no such file" in failure("--api-key", "secret")
    assert "no such file" in failure("--no-api-key")
