"""Servers that tests share. A test that needs flags of its own starts a harness.Server."""

import pytest
from harness import KINDLING_GGUF, KINDLING_MLX, Server


@pytest.fixture(scope="session")
def server():
    with Server(KINDLING_GGUF) as running:
        yield running


@pytest.fixture(scope="session")
def mlx_server():
    with Server(KINDLING_MLX) as running:
        yield running


@pytest.fixture(params=["server", "mlx_server"], ids=["gguf", "mlx"])
def each_format(request):
    return request.getfixturevalue(request.param)
