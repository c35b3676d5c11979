"""`hearth launch`, with stand-ins for the clients that print what they were given."""

import json
import re
import socket
import sys
import tomllib
from pathlib import Path

import pytest
from harness import KINDLING_GGUF, Server, run_hearth
from seeing_kindling import write_seeing_kindling

MODEL = 'a "quoted" modèl.gguf'
CONTEXT = 40_000
STAND_IN = (
    f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))\nsys.exit(7)\n"
)
OWN_ARGUMENTS = ["--help", "two words", "--", *map(str, range(40))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / MODEL
    path.symlink_to(KINDLING_GGUF)
    with Server(path, "--context", CONTEXT) as running:
        yield running


@pytest.fixture
def launch(server, tmp_path):
    """Gives the arguments that were added, and the environment."""

    def run(client, *flags):
        for name in ("bin", "home"):
            (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / "bin" / client).write_text(STAND_IN)
        (tmp_path / "bin" / client).chmod(0o755)
        folders = {"PATH": "bin", "HOME": "home", "XDG_CONFIG_HOME": "home", "XDG_STATE_HOME": "state"}
        keys = {"ANTHROPIC_API_KEY": "real", "OPENAI_API_KEY": "real", "HEARTH_API_KEY": "s3cret"}
        env = {name: str(tmp_path / folder) for name, folder in folders.items()} | keys
        result = run_hearth("launch", client, "--url", server.url + "/v1/", *flags, "--", *OWN_ARGUMENTS, env=env)
        assert result.returncode == 7, result.stderr
        assert (f"context of {CONTEXT} tokens" in result.stderr) == (client == "claude")
        arguments, environment = json.loads(result.stdout)
        assert arguments[-len(OWN_ARGUMENTS) :] == OWN_ARGUMENTS
        assert list((tmp_path / "home").iterdir()) == []
        assert "s3cret" not in str(arguments) + "".join(path.read_text() for path in tmp_path.glob("state/*/*/*"))
        return arguments[: -len(OWN_ARGUMENTS)], environment

    return run


def flags_of(arguments):
    return dict(zip(arguments[::2], arguments[1::2], strict=True))


def test_claude(launch, server):
    arguments, environment = launch("claude")
    for variables in (environment, json.loads(flags_of(arguments)["--settings"])["env"]):
        assert variables["ANTHROPIC_BASE_URL"] == server.url
        assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == MODEL
        assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(CONTEXT)
        assert not variables.get("ANTHROPIC_API_KEY")
    assert environment["ANTHROPIC_AUTH_TOKEN"] == "s3cret"


def mode(name):
    return json.dumps({"permissions": {"defaultMode": name}})


@pytest.mark.parametrize(
    ("files", "arguments", "is_chosen"),
    [
        ({}, [], False),
        ({"home/.claude/settings.json": '{"permissions": {"allow": []}}'}, ["--", "--permission-mode"], False),
        ({"home/.claude/settings.json": "{"}, ["--allow-dangerously-skip-permissions"], False),
        ({}, ["--permission-mode", "auto"], True),
        ({}, ["--permission-mode=plan"], True),
        ({}, ["--dangerously-skip-permissions"], True),
        ({}, ["--settings", mode("plan")], True),
        ({"repo/sub/mine.json": mode("plan")}, ["--settings=mine.json"], True),
        ({"home/.claude/settings.json": mode("auto")}, [], True),
        ({"home/.claude/settings.json": mode("auto")}, ["--setting-sources", "project"], False),
        ({"repo/sub/.claude/settings.json": mode("acceptEdits")}, [], True),
        ({"repo/sub/.claude/settings.json": mode("bypassPermissions")}, [], False),
        ({"repo/.claude/settings.local.json": mode("plan"), "repo/.git": ""}, [], True),
        ({".claude/settings.local.json": mode("plan"), "repo/.git": ""}, [], False),
    ],
)
def test_claude_asks_unless_the_user_chose_a_mode(server, tmp_path, monkeypatch, files, arguments, is_chosen):
    for name, text in {"bin/claude": STAND_IN, "repo/sub/file": "", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/claude").chmod(0o755)
    monkeypatch.chdir(tmp_path / "repo/sub")
    home = tmp_path / "home"
    for folders in (
        {"HOME": home, "CLAUDE_CONFIG_DIR": ""},
        {"HOME": tmp_path / "bin", "CLAUDE_CONFIG_DIR": home / ".claude"},
    ):
        env = {name: str(value) for name, value in (folders | {"PATH": tmp_path / "bin"}).items()}
        given, _ = json.loads(run_hearth("launch", "claude", "--url", server.url, "--", *arguments, env=env).stdout)
        added = flags_of(given[: len(given) - len(arguments)])
        assert added.get("--permission-mode") == (None if is_chosen else "default")


def test_codex(launch, server):
    arguments, environment = launch("codex")
    assert set(arguments[::2]) == {"-c"}
    config = tomllib.loads("\n".join(arguments[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (MODEL, CONTEXT)
    assert (provider["base_url"], provider["wire_api"]) == (server.url + "/v1", "responses")
    assert provider["http_headers"] == {"Hearth-Compacts-At": str(CONTEXT)}
    assert environment[provider["env_key"]] == "s3cret"


def test_opencode(launch, server):
    config = json.loads(launch("opencode")[1]["OPENCODE_CONFIG_CONTENT"])
    provider = config["provider"]["hearth"]
    assert config["model"] == config["small_model"] == "hearth/" + MODEL
    assert provider["options"] == {"baseURL": server.url + "/v1", "apiKey": "{env:HEARTH_API_KEY}"}
    assert provider["models"][MODEL]["limit"] == {"context": CONTEXT, "output": CONTEXT // 4}


def test_pi(launch, server):
    flags = flags_of(launch("pi")[0])
    script = Path(flags["--extension"]).read_text()
    name, provider = json.loads("[" + re.fullmatch(r"export default .*registerProvider\((.*)\);\n", script)[1] + "]")
    assert (flags["--provider"], flags["--model"], provider["baseUrl"]) == (name, MODEL, server.url + "/v1")
    assert (provider["models"][0]["id"], provider["models"][0]["contextWindow"]) == (MODEL, CONTEXT)


def test_qwen(launch, server):
    arguments, environment = launch("qwen")
    assert flags_of(arguments) == {"--auth-type": "openai", "--openai-base-url": server.url + "/v1", "--model": MODEL}
    assert environment["OPENAI_API_KEY"] == "s3cret"
    settings = json.loads(Path(environment["QWEN_CODE_SYSTEM_DEFAULTS_PATH"]).read_text())
    assert settings["model"]["generationConfig"]["contextWindowSize"] == CONTEXT


def test_every_client_can_ask_for_a_pinned_opening(launch, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Own: s3cret")
    assert launch("claude")[1]["ANTHROPIC_CUSTOM_HEADERS"] == "X-Own: s3cret"
    assert launch("claude", "--pin-prefix")[1]["ANTHROPIC_CUSTOM_HEADERS"] == "X-Own: s3cret\nHearth-Pin-Prefix: on"
    codex = tomllib.loads("\n".join(launch("codex", "--pin-prefix")[0][1::2]))
    opencode = json.loads(launch("opencode", "--pin-prefix")[1]["OPENCODE_CONFIG_CONTENT"])
    script = Path(flags_of(launch("pi", "--pin-prefix")[0])["--extension"]).read_text()
    qwen = json.loads(Path(launch("qwen", "--pin-prefix")[1]["QWEN_CODE_SYSTEM_DEFAULTS_PATH"]).read_text())
    for headers in (
        codex["model_providers"]["hearth"]["http_headers"],
        opencode["provider"]["hearth"]["options"]["headers"],
        json.loads(re.search(r"\{.*\}", script)[0])["headers"],
        qwen["model"]["generationConfig"]["customHeaders"],
    ):
        assert headers["Hearth-Pin-Prefix"] == "on"


def test_clients_are_told_whether_the_model_sees(launch, tmp_path):
    def told(*flags):
        config = json.loads(launch("opencode", *flags)[1]["OPENCODE_CONFIG_CONTENT"])
        (opencode,) = config["provider"]["hearth"]["models"].values()
        script = Path(flags_of(launch("pi", *flags)[0])["--extension"]).read_text()
        qwen = json.loads(Path(launch("qwen", *flags)[1]["QWEN_CODE_SYSTEM_DEFAULTS_PATH"]).read_text())
        return [
            "image" in opencode.get("modalities", {}).get("input", []),
            "image" in json.loads(re.search(r"\{.*\}", script)[0])["models"][0]["input"],
            qwen["model"]["generationConfig"].get("modalities", {}).get("image", False),
        ]

    assert told() == [False] * 3
    with Server(write_seeing_kindling(tmp_path)[0], "--context", CONTEXT) as seeing:
        assert told("--url", seeing.url) == [True] * 3


def test_aliases_choose_among_several_models(tmp_path):
    (tmp_path / "second.gguf").symlink_to(KINDLING_GGUF)
    (tmp_path / "settings.ini").write_text("[model second.gguf]\nalias = coder, *\n")
    (tmp_path / "claude").write_text(STAND_IN)
    (tmp_path / "claude").chmod(0o755)
    with Server(KINDLING_GGUF, tmp_path / "second.gguf", "--settings", tmp_path / "settings.ini") as server:
        for flags in ([], ["--model", "coder"]):
            result = run_hearth("launch", "claude", "--url", server.url, *flags, env={"PATH": str(tmp_path)})
            assert json.loads(result.stdout)[1]["ANTHROPIC_MODEL"] == "second.gguf"


def test_failures_name_their_cause(server, tmp_path):
    def failure(*arguments):
        result = run_hearth("launch", *arguments, env={"PATH": str(tmp_path)})
        return result.returncode, result.stderr

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        for arguments, status, cause in [
            (["emacs", "--url", server.url], 2, 'unknown client "emacs"'),
            (["codex", "--url", server.url], 1, "codex is not on the PATH"),
            (["codex", "--url", server.url, "--model", "other"], 1, "lists no model other"),
            (["codex", "--url", closed], 1, "`hearth serve` must be ready"),
        ]:
            code, message = failure(*arguments)
            assert code == status and cause in message
