"""Repositories as they are published: their side files, and what is checked before a download."""

import json
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from harness import KINDLING_GGUF, KINDLING_MLX, Server, backend_flags, run_hearth, synthetic_model
from mock_hub import NAME, MockHub
from model_files import (
    f32_tensor,
    folder_files,
    integer_value,
    kindling_apart,
    kindling_mtp,
    read_gguf,
    string_value,
    with_side_file,
    write_gguf,
)

COUNT = "Kindling, count from 3 to 20."
DFLASH2 = KINDLING_MLX.parent / "dflash2"
GGUF = {"M-Q4_K_M.gguf": KINDLING_GGUF.read_bytes()}
HEADER_BYTES = 1 << 20  # more than is read of any file here for its header


@pytest.fixture
def hub():
    with MockHub(dict(GGUF)) as running:
        yield running


@pytest.fixture
def env(hub, tmp_path):
    return {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "", "HF_HOME": str(tmp_path), "no_proxy": "*"}


def weights_in(env):
    snapshots = Path(env["HF_HOME"]).glob("hub/*/snapshots/*")
    paths = [path.relative_to(top) for top in snapshots for path in top.rglob("*")]
    return {str(path) for path in paths if path.suffix in (".gguf", ".safetensors")}


def succeed(env, *arguments):
    result = run_hearth(*arguments, env=env)
    assert result.returncode == 0, result.stderr
    return result


def describe(env, model, *flags):
    info = json.loads(succeed(env, "info", model, "--json", "--device", "cpu", "--memory", "1G", *flags).stdout)
    return info | {"path": None}


def accepted_drafts(env, model, draft):
    with Server(model, "--draft", draft, "--draft-width", 3, env=env) as server:
        return server.chat(COUNT)["timings"]["draft_n_accepted"]


def test_a_drafter_needs_no_tokenizer(hub, env):
    hub.files = folder_files(DFLASH2)
    assert describe(env, KINDLING_GGUF, "--draft", NAME) == describe(env, KINDLING_GGUF, "--draft", DFLASH2)
    assert "this is a drafter; give it to --draft" in run_hearth("serve", NAME, "--port", 0, env=env).stderr
    assert weights_in(env) == set()
    assert accepted_drafts(env, KINDLING_GGUF, NAME) > 20


def test_a_drafter_can_be_pulled_but_one_for_another_model_is_not_downloaded(hub, env):
    hub.files = folder_files(DFLASH2)
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | {"num_target_layers": 64}).encode()
    assert "a model of 64 layers" in run_hearth("run", KINDLING_GGUF, "Hi", "--draft", NAME, env=env).stderr
    assert weights_in(env) == set()
    succeed(env, "pull", NAME)
    assert weights_in(env) == {"model.safetensors"}


@pytest.mark.parametrize("kind", ["dflash", "DFlash", "eagle3", "dspark", "mtp", "mmproj"])
def test_side_files_are_no_models(hub, env, tmp_path, kind):
    hub.files = {name: name.encode() for name in ("M-Q8_0.gguf", f"{kind}-M-Q8_0.gguf", f"{kind}-M-Q4_0.gguf")}
    assert succeed(env, "pull", NAME + ":Q8_0").stdout.endswith("/M-Q8_0.gguf\n")
    assert "no quant Q4_0; there are: Q8_0\n" in run_hearth("pull", NAME + ":Q4_0", env=env).stderr
    assert weights_in(env) == {"M-Q8_0.gguf"}

    (tmp_path / "local").mkdir()
    for name in hub.files:
        (tmp_path / "local" / name).symlink_to(KINDLING_GGUF)
    assert "/M-Q8_0.gguf\n" in succeed(env, "info", tmp_path / "local").stdout


@pytest.mark.parametrize(("folder", "mtp_folder"), [("", ""), ("", "MTP/"), ("Q4_K_M/", "MTP/"), ("Q4_K_M/", "")])
def test_an_mtp_file_is_fetched_and_used(hub, env, folder, mtp_folder):
    keys, tensors, mtp = kindling_apart()
    hub.files = {f"{folder}M-Q4_K_M.gguf": write_gguf(keys, tensors), f"{mtp_folder}mtp-M-Q4_0.gguf": mtp}
    wanted = set(hub.files)
    hub.files |= {f"{mtp_folder}mtp-{name}.gguf": b"other" for name in ("M-BF16", "M-Q8_0", "Large-Q4_K_M")}
    before = describe(env, NAME, "--draft", "mtp")
    assert before["plan"]["drafter"] > 0
    assert accepted_drafts(env, NAME, "mtp") > 20
    assert (weights_in(env), describe(env, NAME)["plan"]["drafter"]) == (wanted, before["plan"]["drafter"])


def test_an_mtp_file_is_left_where_the_model_has_its_own_layer(hub, env):
    hub.files["mtp-M-Q4_K_M.gguf"] = kindling_apart()[2]
    succeed(env, "pull", NAME)
    assert weights_in(env) == set(GGUF)


def test_draft_takes_the_drafter_of_a_repository_that_has_the_model_too(hub, env):
    hub.files["mtp-M-Q4_K_M.gguf"] = kindling_apart()[2]
    assert accepted_drafts(env, KINDLING_MLX, NAME + ":Q4_K_M") > 20
    assert weights_in(env) == {"mtp-M-Q4_K_M.gguf"}


@pytest.mark.parametrize("index", ["true", "stale"])
def test_an_index_may_name_side_files(hub, env, index):
    files = folder_files(KINDLING_MLX)
    if index == "stale":
        shard = b'"model-00001-of-00002.safetensors"'
        files["model.safetensors.index.json"] = files["model.safetensors.index.json"].replace(
            b'"model.safetensors"', shard
        )
    mtp = {f"mtp.{name}": f32_tensor(*tensor) for name, tensor in kindling_mtp().items()}
    files = with_side_file(files, "side/mtp.safetensors", mtp)
    hub.files = with_side_file(files, "vision.safetensors", {"vision_tower.weight": f32_tensor([1], [0])})
    del hub.files["vision.safetensors"]
    assert describe(env, NAME)["plan"]["drafter"] > 0
    succeed(env, "pull", NAME)
    assert weights_in(env) == {"model.safetensors", "side/mtp.safetensors"}
    assert describe(env | {"HF_HUB_OFFLINE": "1"}, NAME)["plan"]["drafter"] > 0


def split_gguf():
    keys, tensors = read_gguf(KINDLING_GGUF.read_bytes())
    parts = [(keys, {}), ({}, tensors)]
    return {
        f"M-0000{i + 1}-of-00002.gguf": write_gguf(
            own | {"split.no": integer_value(i), "split.count": integer_value(2)}, held
        )
        for i, (own, held) in enumerate(parts)
    }


@pytest.mark.parametrize("form", ["gguf", "split", "mlx", "ignored range", "dropped connections"])
def test_info_reads_only_headers_and_says_the_same(hub, env, form):
    hub.files = folder_files(KINDLING_MLX) if form == "mlx" else split_gguf() if form == "split" else GGUF
    hub.ignores_range = form == "ignored range"
    hub.cut_after = 50_000 if form == "dropped connections" else None
    assert describe(env, NAME) == describe(env, KINDLING_MLX if form == "mlx" else KINDLING_GGUF)
    assert all(request.range for request in hub.store_requests)
    assert hub.ignores_range or hub.sent_bytes < 2 * HEADER_BYTES
    assert all(blob.stat().st_size < HEADER_BYTES for blob in Path(env["HF_HOME"]).glob("hub/*/blobs/*"))


def test_a_model_that_keeps_settings_in_a_tensor_is_described_by_its_header(hub, env, tmp_path):
    gemma = synthetic_model("small-gemma", tmp_path)
    hub.files = {gemma.name: gemma.read_bytes()}
    assert "rope_freqs.weight" in read_gguf(hub.files[gemma.name])[1]
    assert describe(env, NAME) == describe(env, gemma)


def unsupported(fault):
    """A repository's files, and what its refusal says."""
    keys, tensors = read_gguf(KINDLING_GGUF.read_bytes())
    files = folder_files(KINDLING_MLX)
    config = json.loads(files["config.json"])
    if fault == "architecture":
        return {"M.gguf": write_gguf(keys | {"general.architecture": string_value("mamba")}, tensors)}, "mamba"
    if fault == "type":
        shape, _, content = tensors["blk.7.ffn_up.weight"]
        return {"M.gguf": write_gguf(keys, tensors | {"blk.7.ffn_up.weight": (shape, 34, content)})}, "TQ1_0"
    if fault == "tokenizer":
        return {name: content for name, content in files.items() if name != "tokenizer.json"}, "tokenizer.json"
    if fault == "scheme":
        config["quantization"] = {"quant_method": "awq", "version": "gemv"}
        return files | {"config.json": json.dumps(config).encode()}, "awq and version gemv"
    if fault == "modelopt":
        config["quantization"] = {"quant_method": "modelopt"}
        settings = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'
        return files | {"config.json": json.dumps(config).encode(), "hf_quant_config.json": settings}, "W4A8_AWQ"
    return files | {"config.json": b'{"model_type": "mamba"}'}, "mamba"


@pytest.mark.parametrize("fault", ["architecture", "type", "tokenizer", "scheme", "modelopt", "model_type"])
def test_what_cannot_run_is_refused_before_its_download(hub, env, fault):
    hub.files, cause = unsupported(fault)
    for verb in (["serve", NAME, "--port", 0], ["run", NAME, "Hi"], ["pull", NAME], ["doctor", NAME]):
        hub.sent_bytes = 0
        result = run_hearth(*verb, env=env)
        assert (result.returncode, cause in result.stderr + result.stdout) == (1, True), result.stderr
        assert (weights_in(env), hub.sent_bytes < HEADER_BYTES) == (set(), True)
    succeed(env, "pull", NAME, "--force")
    assert len(weights_in(env)) == 1


def test_what_does_not_fit_is_downloaded_only_by_pull(env, tmp_path):
    (tmp_path / "small.ini").write_text("memory = 64M\ncontext = 128k\ndevice = cpu")
    small = ("--settings", tmp_path / "small.ini")
    for verb in (["serve", NAME, "--port", 0], ["run", NAME, "Hi"]):
        result = run_hearth(*verb, *small, env=env)
        assert (result.returncode, "Raise --memory" in result.stderr) == (1, True), result.stderr
    assert not json.loads(succeed(env, "info", NAME, "--json", *small).stdout)["fits"]
    assert weights_in(env) == set()
    assert "would not load here" in succeed(env, "pull", NAME, *small).stderr
    assert weights_in(env) == set(GGUF)


def failure_of_pull(server):
    server.call("/admin/pull", {"model": NAME})
    start = len(server.log)
    while (model := server.get("/status").json()["models"][-1])["state"] == "downloading":
        time.sleep(0.02)
    assert model["error"], server.log[start:]
    return model["error"]


def test_the_page_checks_before_it_pulls(hub, env):
    with Server(KINDLING_MLX, "--device", "cpu", "--memory", "256M", env=env) as server:
        server.call("/admin/settings", {"models": {NAME: {"context": "256k"}}})
        assert "Raise --memory" in failure_of_pull(server)
        hub.files, cause = unsupported("type")
        assert cause in failure_of_pull(server)
    assert weights_in(env) == set()


def test_a_429_is_waited_out_as_the_hub_asks(hub, env):
    hub.refusals = {
        "/revision/": [{"RateLimit": '"api";r=0;t=1', "Retry_After": "5000"}],
        "/resolve/": [{"RateLimit": '"resolvers";r=9;t=5000', "Retry_After": "0"}],
        "/tree/": [{}],
    }
    start = time.monotonic()
    log = succeed(env, "run", NAME, COUNT, "--max-tokens", 1, *backend_flags()).stderr
    assert [line.split("; ")[-1] for line in log.splitlines() if "429" in line] == [
        f"trying again in {n} s" for n in (2, 1, 1)
    ]
    assert time.monotonic() - start >= 4


@pytest.mark.parametrize("where", ["/revision/", "/resolve/"])
@pytest.mark.parametrize(
    "headers",
    [
        {"RateLimit": '"api"; r=0; t=900'},
        {"Retry_After": "9" * 30},
        {"Retry_After": formatdate(time.time() + 86400, usegmt=True)},
    ],
    ids=["quota", "seconds", "date"],
)
def test_a_wait_past_the_limit_is_refused_at_once(hub, env, where, headers):
    hub.refusals = {where: [headers]}
    result = run_hearth("pull", NAME, env=env)
    assert (result.returncode, "at most 5 times and 900 s" in result.stderr) == (1, True), result.stderr


def test_a_server_that_waits_for_the_hub_can_be_stopped(hub, env):
    hub.refusals = {"/revision/": [{"Retry_After": "800"}]}
    with Server(KINDLING_MLX, env=env) as server:
        server.call("/admin/pull", {"model": NAME})
        server.wait_for_log("trying again in 801 s")
