"""/metrics against Prometheus's own checker."""

import shutil
import subprocess

import pytest
from harness import KINDLING_GGUF, KINDLING_MLX, Server

ODD_NAME = 'a "b" \\ {c},\nhearth_forged 1 é.gguf'


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool, of the prometheus package, is not installed")
def test_promtool_accepts_the_metrics_whatever_a_model_is_called(tmp_path):
    (tmp_path / ODD_NAME).symlink_to(KINDLING_GGUF)
    with Server(tmp_path / ODD_NAME, KINDLING_MLX) as server:
        server.chat("Kindling, count from 1 to 9.", model=ODD_NAME)
        response = server.get("/metrics")
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert r'hearth_model_loaded{model_name="a \"b\" \\ {c},\nhearth_forged 1 é.gguf"} 1' in response.text
    result = subprocess.run(["promtool", "check", "metrics"], input=response.content, capture_output=True, check=False)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
