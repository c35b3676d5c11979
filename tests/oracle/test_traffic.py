"""The recorded requests of real clients are served."""

import json

import pytest
from harness import KINDLING_GGUF, ROOT, Server, sse_events

TRAFFIC = ROOT.parent / "shared/reference/traffic"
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
