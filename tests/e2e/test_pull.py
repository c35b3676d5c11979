"""Downloads, against a mock hub."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, KINDLING_MLX, TIMEOUT, private_environment, run_hearth
from mock_hub import NAME, MockHub, digest

WEIGHTS = random.Random(0).randbytes(300_000)
QUANTS = [
    "mmproj-Q8_0.gguf",
    "imatrix_acme.gguf",
    "M-4B-Q4_K_M.gguf",
    "M-4B-UD-Q4_K_M.gguf",
    "M-4B-UD-Q4_K_XL.gguf",
    "M 4B#.q8_0.gguf",
    "BF16/M-4B-BF16-00002-of-00002.gguf",
    "BF16/M-4B-BF16-00001-of-00002.gguf",
    "M-4B-Q6_K.gguf",
    "M-9B-Q6_K.gguf",
]


@pytest.fixture
def hub():
    with MockHub({"model-Q4_0.gguf": WEIGHTS}) as running:
        yield running


@pytest.fixture
def env(hub, tmp_path):
    return {"HF_ENDPOINT": hub.url + "/", "HF_HUB_OFFLINE": "", "HF_HOME": str(tmp_path), "no_proxy": "*"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "hub/models--acme--model"


def pull(env, model=NAME, **more):
    result = run_hearth("pull", model, env=env | more)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.removesuffix("\n"))


def refusal(env, model=NAME, **more):
    result = run_hearth("pull", model, env=env | more)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def snapshot_files(folder):
    return {"/".join(p.relative_to(folder).parts[2:]) for p in folder.glob("snapshots/**/*") if not p.is_dir()}


def test_writes_the_shared_layout_and_shows_progress(hub, env, folder):
    result = run_hearth("pull", NAME, env=env)
    path = folder / "snapshots" / hub.commit / "model-Q4_0.gguf"
    assert result.stdout == f"{path}\n"
    assert "model-Q4_0.gguf: 100% of 293.0 KiB" in result.stderr
    assert path.read_bytes() == WEIGHTS
    assert path.readlink() == Path("../../blobs", digest(path.name, WEIGHTS))
    assert (folder / "refs/main").read_text() == hub.commit


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("", ["M-4B-Q4_K_M.gguf"]),
        (":q4_k_m", ["M-4B-Q4_K_M.gguf"]),
        (":ud-Q4_K_M", ["M-4B-UD-Q4_K_M.gguf"]),
        (":Q4_K_XL", ["M-4B-UD-Q4_K_XL.gguf"]),
        (":Q8_0", ["M 4B#.q8_0.gguf"]),
        (":bf16", ["BF16/M-4B-BF16-00001-of-00002.gguf", "BF16/M-4B-BF16-00002-of-00002.gguf"]),
        (":M-9B-Q6_K.gguf", ["M-9B-Q6_K.gguf"]),
    ],
)
def test_fetches_only_the_quant_asked_for(hub, env, folder, quant, expected):
    hub.files = {name: name.encode() for name in QUANTS}
    assert pull(env, NAME + quant).read_text() == expected[0]
    assert snapshot_files(folder) == set(expected)


def test_an_unclear_quant_lists_the_choices(hub, env):
    hub.files = {name: name.encode() for name in QUANTS}
    assert "no quant F16; there are: Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL, q8_0, BF16, Q6_K" in refusal(env, NAME + ":F16")
    assert "no quant Q4_K;" in refusal(env, NAME + ":Q4_K")
    assert "M-4B-Q6_K.gguf, M-9B-Q6_K.gguf" in refusal(env, NAME + ":Q6_K")


def test_fetches_only_the_needed_safetensors(hub, env, folder):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    needed = [*shards, "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    others = ["README.md", "consolidated.safetensors", "onnx/model.onnx", "pytorch_model.bin", "model-Q4_0.gguf"]
    hub.files = {name: name.encode() for name in needed + others}
    hub.files["generation_config.json"] = b""
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(shards))}).encode()
    assert pull(env) == folder / "snapshots" / hub.commit
    assert snapshot_files(folder) == {*needed, "generation_config.json", "model.safetensors.index.json"}


@pytest.mark.parametrize("late", range(3))
def test_a_stale_index_gives_way_to_the_shards_that_are_there(hub, env, folder, late):
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    settings = {"config.json": b"{}", "tokenizer.json": b"{ }"}
    settings["model.safetensors.index.json"] = b'{"weight_map": {"a": "model-00001-of-00013.safetensors"}}'
    hub.files = settings | {"consolidated.safetensors": b"other", "models/old.safetensors": b"old"}
    assert "model-00001-of-00013.safetensors is missing" in refusal(env)
    hub.files |= {name: name.encode() for name in shards if name != shards[late]}
    assert f"{shards[late]} is missing" in refusal(env)
    hub.files[shards[late]] = b"late"
    assert pull(env) == pull(env, HF_HUB_OFFLINE="1")
    assert snapshot_files(folder) == {*settings, *shards}


def test_a_whole_copy_is_used_without_asking_the_hub(hub, env):
    hub.files = {path.name: path.read_bytes() for path in KINDLING_MLX.iterdir()}
    pull(env)
    info = ("info", NAME, "--device", "cpu", "--memory", "1G")  # so that free memory does not change the plan
    first = run_hearth(*info, env=env)
    assert "qwen3.5" in first.stdout
    hub.requests.clear()
    assert run_hearth(*info, env=env).stdout == first.stdout
    assert hub.requests == []


def test_a_copy_without_the_files_that_few_models_need_is_whole_until_it_is_pulled_again(hub, env):
    rare = ["preprocessor_config.json", "hf_quant_config.json"]
    hub.files = {path.name: path.read_bytes() for path in KINDLING_MLX.iterdir()} | dict.fromkeys(rare, b"{}")
    snapshot = pull(env)
    for name in rare:
        (snapshot / name).unlink()
    hub.requests.clear()
    assert "qwen3.5" in run_hearth("info", NAME, "--device", "cpu", env=env).stdout
    assert hub.requests == []
    assert all((pull(env) / name).exists() for name in rare)


def test_works_offline_once_done(hub, env, folder):
    assert "HF_HUB_OFFLINE" in refusal(env, HF_HUB_OFFLINE="1")
    assert hub.requests == []
    path = pull(env)
    hub.token = "now private"
    assert pull(env) == path
    shutil.rmtree(folder / "trees")  # as older versions of huggingface_hub leave it
    assert pull(env, HF_HUB_OFFLINE="true") == path


def test_an_update_fetches_only_what_changed_and_loses_nothing(hub, env):
    old = pull(env)
    hub.files["model-Q8_0.gguf"] = b"new"
    assert pull(env, NAME + ":Q8_0").read_bytes() == b"new"
    assert pull(env, NAME + ":Q4_0", HF_HUB_OFFLINE="1") == old
    assert pull(env, NAME + ":Q4_0").parent.name == hub.commit != old.parent.name
    assert len(hub.store_requests) == 2


def test_resumes_after_dropped_connections(hub, env):
    hub.cut_after = 100_000
    assert pull(env).read_bytes() == WEIGHTS
    assert [request.range for request in hub.store_requests] == [None, "bytes=100000-", "bytes=200000-"]


@pytest.mark.parametrize("trouble", [None, "ignored range", "damaged part"])
def test_resumes_in_a_later_run(hub, env, folder, trouble):
    hub.cut_after, hub.store_answers = 100_000, 1
    assert "model-Q4_0.gguf" in refusal(env)
    assert snapshot_files(folder) == set()
    (partial,) = folder.glob("blobs/*.incomplete")
    if trouble == "damaged part":
        partial.write_bytes(bytes(100_000))
    hub.cut_after, hub.store_answers, hub.ignores_range = None, None, trouble == "ignored range"
    hub.requests.clear()
    assert pull(env).read_bytes() == WEIGHTS
    assert hub.store_requests[0].range == "bytes=100000-"
    assert len(hub.store_requests) == (2 if trouble == "damaged part" else 1)


@pytest.mark.parametrize("files", [["a.gguf"], ["config.json", "model.safetensors"]], ids=["sha256", "git"])
def test_wrong_bytes_are_discarded(hub, env, folder, files):
    hub.files = dict.fromkeys(files, b"right")
    hub.alter = lambda content: b"wrong"
    assert f"{files[0]}: the download does not have the digest" in refusal(env)
    assert list(folder.glob("blobs/*")) == []
    hub.alter = lambda content: content + b"!"
    assert "more bytes than it lists" in refusal(env)
    assert snapshot_files(folder) == set()


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, env, tmp_path, source):
    hub.token = "hf_example"
    assert "answered 401" in refusal(env) and "HF_TOKEN" in refusal(env)
    if source == "file":
        (tmp_path / "token").write_text("hf_example\n")
    pull(env, HF_TOKEN="hf_example" if source == "variable" else "")
    assert [request.authorization for request in hub.store_requests] == [None]


@pytest.mark.parametrize("name", ["../../../../out.gguf", "a/../../../../../out.gguf", "{tmp}/out.gguf", "a\x1b.gguf"])
def test_file_names_cannot_leave_the_cache(hub, env, tmp_path, name):
    hub.files = {name.format(tmp=tmp_path): b"x"}
    assert "bad entry" in refusal(env)
    assert list(tmp_path.iterdir()) == []


def test_two_downloads_at_once_fetch_a_file_once(hub, env, tmp_path):
    hub.store_gate.clear()
    reader = ["sh", "-c", '"$0" pull "$1" 2>&1 & "$0" pull "$1" 2>&1; wait', str(BINARY), NAME]
    with subprocess.Popen(reader, stdout=subprocess.PIPE, text=True, env=private_environment(tmp_path, env)) as both:
        first_line = both.stdout.readline()
        hub.store_gate.set()
        rest = both.communicate(timeout=TIMEOUT)[0]
    assert "waiting for another download" in first_line
    assert rest.count(f"{hub.commit}/model-Q4_0.gguf\n") == 2
    assert len(hub.store_requests) == 1


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"HF_HUB_CACHE": "~/a"}, "a"),
        ({"HF_HOME": "~/b"}, "b/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "~/c"}, "c/huggingface/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_variables_place_the_cache(env, tmp_path, variables, cache):
    assert pull(env, HOME=str(tmp_path), **variables).parents[3] == tmp_path / cache


@pytest.mark.parametrize("model", ["gone.gguf", "models/gone.gguf", "./acme/model", "a/b/c", "../x", "acme/model:"])
def test_a_missing_path_is_not_sent_to_the_hub(hub, env, model, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert f"{model}: no such file or folder" in refusal(env, model)
    assert hub.requests == []


def test_an_unknown_repository_is_named(hub, env):
    assert f"acme/other: {hub.url} answered 404" in refusal(env, "acme/other")
