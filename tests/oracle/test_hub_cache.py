"""Hearth and huggingface_hub each use what the other has downloaded."""

from pathlib import Path

import huggingface_hub
import pytest
from harness import run_hearth
from mock_hub import NAME, MockHub

FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights", "Q8_0/m-Q8_0.gguf": b"quant"}


@pytest.fixture
def hub():
    with MockHub(FILES) as running:
        yield running


def pull(model, cache, **env):
    result = run_hearth("pull", model, env={"HF_HUB_CACHE": str(cache), "no_proxy": "*", **env})
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


def test_the_library_reads_what_hearth_wrote(hub, tmp_path):
    folder = pull(NAME, tmp_path, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="")
    pull(NAME + ":Q8_0", tmp_path, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="")
    assert Path(huggingface_hub.snapshot_download(NAME, cache_dir=tmp_path, local_files_only=True)) == folder
    scan = huggingface_hub.scan_cache_dir(tmp_path)
    assert scan.warnings == []
    assert scan.size_on_disk == sum(map(len, FILES.values()))


def test_hearth_reads_what_the_library_wrote(hub, tmp_path):
    folder = Path(huggingface_hub.snapshot_download(NAME, cache_dir=tmp_path, endpoint=hub.url, token=False))
    assert pull(NAME, tmp_path) == folder
    assert pull(NAME + ":Q8_0", tmp_path).read_bytes() == b"quant"


def test_hearth_reads_a_single_file_that_the_library_wrote(hub, tmp_path):
    path = huggingface_hub.hf_hub_download(NAME, "Q8_0/m-Q8_0.gguf", cache_dir=tmp_path, endpoint=hub.url, token=False)
    assert pull(NAME + ":q8_0", tmp_path) == Path(path)
