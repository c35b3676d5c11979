"""OpenAI's own SDK validates every shape of the two completion routes, and real clients' requests are served."""

import json

import openai
import pytest
from harness import BASH, ROOT, Server, user

TRAFFIC = ROOT.parent / "shared/reference/traffic"
COUNT = "Kindling, count from 3 to 6."


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=server.url + "/v1", api_key="any", http_client=direct, max_retries=0) as opened:
        yield opened


def validated(parsed):
    """The SDK builds its objects without checking them."""
    return type(parsed).model_validate(parsed.to_dict())


def test_models(client):
    (model,) = client.models.list()
    assert validated(model) == validated(client.models.retrieve(model.id))


def test_a_chat_with_logprobs(client):
    request = {"model": "any", "messages": [user(COUNT)], "temperature": 0, "logprobs": True, "top_logprobs": 2}
    (choice,) = validated(client.chat.completions.create(**request)).choices
    assert choice.message.content == "3, 4, 5, 6."
    chunks = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    *parts, last = map(validated, chunks)
    assert "".join(part.choices[0].delta.content or "" for part in parts) == choice.message.content
    assert last.usage.completion_tokens == len(choice.logprobs.content)


def test_streamed_calls_add_up_to_the_whole_ones(client):
    request = {"model": "any", "messages": [user("Kindling, run `ls` and `pwd`.")], "tools": [BASH], "temperature": 0}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, validated(client.chat.completions.create(**request))):
        calls = reply.choices[0].message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == [{"command": "ls"}, {"command": "pwd"}]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_legacy_completion(client):
    request = {"model": "any", "prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 5, "logprobs": 2}
    (choice,) = validated(client.completions.create(**request)).choices
    assert len(choice.logprobs.token_logprobs) == 5
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == choice.text


def test_an_error_names_its_field(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="any", messages=[user(COUNT)], top_p=2)
    assert raised.value.param == "top_p"


@pytest.mark.skipif(not TRAFFIC.exists(), reason=f"{TRAFFIC} is absent")
def test_recorded_chat_requests_are_served(server):
    recorded = [json.loads(path.read_text()) for path in sorted(TRAFFIC.glob("*/*.json"))]
    bodies = [request["body"] for request in recorded if request["path"] == "/v1/chat/completions"]
    assert bodies
    for body in bodies:
        chunks = server.stream("/v1/chat/completions", body | {"max_completion_tokens": 1})
        assert chunks[-1]["usage"]["completion_tokens"] == 1
