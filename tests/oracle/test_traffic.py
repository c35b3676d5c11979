"""The recorded requests of real clients are served."""

import json
import os
from pathlib import Path

import pytest
from harness import KINDLING_GGUF, ROOT, Server, sse_events

TRAFFIC = ROOT.parent / "shared/reference/traffic"
TEMPLATES = Path(os.environ.get("LLAMA_CPP_SOURCE", "/nonexistent")) / "models/templates"
LIMITS = {"max_tokens": 2, "max_completion_tokens": 2, "max_output_tokens": 2}
ENDINGS = {"/v1/chat/completions": None, "/v1/messages": "message_stop", "/v1/responses": "response.incomplete"}

pytestmark = pytest.mark.skipif(not TRAFFIC.exists(), reason=f"{TRAFFIC} is absent")


@pytest.fixture(scope="module")
def server():
    with Server(KINDLING_GGUF) as running:
        yield running


@pytest.mark.parametrize("folder", sorted({path.parent.name for path in TRAFFIC.glob("*/*.json")}))
def test_recorded_requests_are_served(server, folder):
    for path in sorted((TRAFFIC / folder).glob("*.json")):
        request = json.loads(path.read_text())
        route = request["path"].partition("?")[0]
        headers = {name: value for name, value in request["headers"].items() if name.lower() != "host"}
        with server.post(request["path"], request["body"] | LIMITS, headers=headers, stream=True) as response:
            if route.endswith("count_tokens"):
                assert response.json()["input_tokens"] > 0
                continue
            name, data = list(sse_events(response))[-1]
            assert name == ENDINGS[route] and (name or data == "[DONE]"), path


@pytest.mark.skipif(not TEMPLATES.exists(), reason="LLAMA_CPP_SOURCE does not name llama.cpp's source")
@pytest.mark.parametrize("template", ["Qwen3.5-4B.jinja", "Qwen-Qwen3-0.6B.jinja"])
def test_published_templates_render_them(template):
    counters = {
        "/v1/chat/completions": "/apply-template",
        "/v1/messages": "/v1/messages/count_tokens",
        "/v1/responses": "/v1/responses/input_tokens",
    }
    with Server(KINDLING_GGUF, "--chat-template", TEMPLATES / template) as server:
        for path in sorted(TRAFFIC.glob("*/*.json")):
            request = json.loads(path.read_text())
            route = request["path"].partition("?")[0]
            response = server.post(counters.get(route, route), request["body"])
            assert response.status_code == 200, (path, response.text)
