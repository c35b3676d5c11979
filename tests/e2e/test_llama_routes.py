"""llama-server's own routes, and filling in the middle."""

import json
import math

import pytest
from apis import typed_events
from harness import KINDLING_GGUF, Server, backend_flags, run_hearth, sse_events, user, wait_until
from scripted import QWEN_TOKENS, scripted_server

COUNT = "<|im_start|>user\nKindling, count from 3 to 9.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


def complete(server, prompt=COUNT, **fields):
    return server.call("/completion", {"prompt": prompt, "temperature": 0, **fields})


@pytest.fixture(scope="module")
def coder():
    with scripted_server(["a + b", "<|file_sep|>", "beyond"], added=QWEN_TOKENS | dict.fromkeys(MARKS, True)) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({}, "3, 4, 5, 6, 7, 8, 9.", "eos", ""),
        ({"stop": ["x", "5"]}, "3, 4, ", "word", "5"),
        ({"n_predict": 2}, "3,", "limit", ""),
        ({"n_predict": 0}, "", "limit", ""),
    ],
)
def test_how_a_completion_ends(server, fields, content, stop_type, word):
    reply = complete(server, **fields)
    assert [reply[key] for key in ("content", "stop_type", "stopping_word")] == [content, stop_type, word]
    assert [reply[key] for key in ("stop", "truncated", "tokens", "prompt")] == [True, False, [], COUNT]
    assert reply["tokens_evaluated"] == reply["timings"]["prompt_n"] + reply["tokens_cached"]
    assert reply["generation_settings"]["n_predict"] == fields.get("n_predict", -1)


def test_a_stream_adds_up_to_the_whole(server):
    whole = complete(server, n_probs=2, return_tokens=True)
    body = {"prompt": COUNT, "temperature": 0, "n_probs": 2, "stream": True}
    with server.post("/completion", body, stream=True) as response:
        chunks = [json.loads(data) for _, data in sse_events(response)]
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    for key in ("tokens", "completion_probabilities"):
        assert [item for chunk in chunks for item in chunk.get(key, [])] == whole[key]
    assert [len(item["top_logprobs"]) for item in whole["completion_probabilities"]] == [2] * len(whole["tokens"])


@pytest.mark.parametrize(
    "fields",
    [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.5}, {"temperature": 0}, {"logit_bias": [["3", -2.5]]}],
)
def test_probabilities_after_sampling(server, fields):
    fields = {"temperature": 8, "top_k": 10, "top_p": 1, "min_p": 0, "seed": 1, "n_predict": 3, "n_probs": 20} | fields
    raw = complete(server, **fields)["completion_probabilities"]
    after = complete(server, post_sampling_probs=True, **fields)["completion_probabilities"]
    assert [item["id"] for item in after] == [item["id"] for item in raw]
    for before, item in zip(raw, after, strict=True):
        biases = dict(fields.get("logit_bias", []))
        logits = {top["id"]: top["logprob"] + biases.get(top["token"], 0) for top in before["top_logprobs"]}
        order = sorted(logits, key=logits.get, reverse=True)[: fields["top_k"] if fields["temperature"] else 1]
        weights = [math.exp((logits[token] - logits[order[0]]) / (fields["temperature"] or 1)) for token in order]
        enough = fields["top_p"] * sum(weights)
        kept = [weight for i, weight in enumerate(weights) if sum(weights[:i]) < enough and weight >= fields["min_p"]]
        assert [top["id"] for top in item["top_probs"]] == order[: len(kept)]
        assert [top["prob"] for top in item["top_probs"]] == pytest.approx([w / sum(kept) for w in kept], abs=1e-5)
        assert item["prob"] == item["top_probs"][order.index(item["id"])]["prob"]


def test_progress_and_timings_in_streams(server):
    asked = {"timings_per_token": True, "return_progress": True, "enable_thinking": False, "temperature": 0}
    question = "Kindling, count from 3 to 6."
    *events, last = typed_events(server, "/v1/responses", asked | {"input": question})
    usage = last["response"]["usage"]
    progress = [event for event in events if "prompt_progress" in event]
    assert {event["type"] for event in progress} == {"response.in_progress"}
    assert progress[-1]["prompt_progress"]["processed"] == usage["input_tokens"]
    counts = [event["timings"]["predicted_n"] for event in events if event["type"] == "response.output_text.delta"]
    assert counts == sorted(set(counts)) and counts[-1] < last["timings"]["predicted_n"] == usage["output_tokens"]
    first, *chunks = server.stream("/v1/chat/completions", asked | {"messages": [user(question)]})
    assert "timings" not in first
    assert [
        chunk["timings"]["predicted_n"] for chunk in chunks if chunk["choices"][0]["delta"].get("content")
    ] == counts


def test_templates_by_name(tmp_path):
    right = {
        "chatml": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
        "llama3": "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "command-r": "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>Hi<|END_OF_TURN_TOKEN|>"
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
        "gemma": "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
    }
    sections = (f"[model {name}]\npath = {KINDLING_GGUF}\nchat-template = {name}\n" for name in [*right, "zephyr"])
    (tmp_path / "s.ini").write_text("".join(sections))
    with Server(f"--settings={tmp_path}/s.ini", "--context=1k") as server:
        for name, prompt in right.items():
            assert server.call("/apply-template", {"model": name, "messages": [user("Hi")]})["prompt"] == prompt
        assert "one of chatml" in server.post("/apply-template", {"model": "zephyr", "messages": [user("Hi")]}).text


def test_a_template_given_as_text(tmp_path):
    text = "{% for m in messages %}{{ m.role }} # {{ m.content }} ; {% endfor %}"
    (tmp_path / "s.ini").write_text(f"[model m]\npath = {KINDLING_GGUF}\nchat-template = '{text}'\n")
    long_text = text + "{# " + "/long" * 2000 + " #}"
    for flags in ([f"--settings={tmp_path}/s.ini"], [KINDLING_GGUF, "--chat-template", long_text]):
        with Server(*flags, "--context=1k") as server:
            assert server.call("/apply-template", {"messages": [user("Hi")]})["prompt"] == "user # Hi ; "
    assert (
        "--chat-template: " in run_hearth("serve", KINDLING_GGUF, "--port", "0", "--chat-template", "{% for %}").stderr
    )


def test_a_seed_is_for_requests_and_for_run():
    assert "send 'seed' in each request" in run_hearth("serve", KINDLING_GGUF, "--no-webui", "--seed", 1).stderr
    assert run_hearth("run", KINDLING_GGUF, "Hi", "--seed", 1, "-n", 1, *backend_flags()).returncode == 0


def test_forms_of_prompts(server):
    ids = server.call("/tokenize", {"content": COUNT})["tokens"]
    prompts = [COUNT, ids, {"prompt_string": COUNT}, [ids[0], COUNT.removeprefix("<|im_start|>")]]
    replies = complete(server, prompts, n_cmpl=2, n_predict=2)
    assert [(reply["index"], reply["prompt"], reply["content"]) for reply in replies] == [
        (i, COUNT, "3,") for i in range(8)
    ]
    response = server.post("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["AAAA"]}})
    assert response.json()["error"]["param"] == "prompt.multimodal_data"


def test_response_fields(server):
    paths = ["content", "timings/predicted_n", "content", "absent/too"]
    assert complete(server, n_predict=2, response_fields=paths) == {"content": "3,", "timings/predicted_n": 2}


def test_biases_on_texts_and_in_pairs(server):
    (seven,) = server.call("/tokenize", {"content": "7"})["tokens"]
    for bias in ([[seven, 100]], [["7", 100]], [["x", False], [seven, 50], [seven, 50]]):
        assert complete(server, n_predict=3, logit_bias=bias)["content"] == "777"
    assert complete(server, n_predict=3, logit_bias={"x": 100})["content"] == "xxx"
    assert server.post("/completion", {"prompt": "a", "logit_bias": [[1]]}).json()["error"]["param"] == "logit_bias[0]"


def test_props_and_slots(server):
    props, slots = server.get("/props").json(), server.get("/slots").json()
    context = server.get("/v1/models").json()["data"][0]["max_model_len"]
    assert (props["default_generation_settings"]["n_ctx"], props["model_path"]) == (context, str(KINDLING_GGUF))
    defaults = server.call("/completion", {"prompt": "a", "n_predict": 0})["generation_settings"]
    assert props["default_generation_settings"]["params"] == defaults | {"seed": -1, "n_predict": -1, "max_tokens": -1}
    assert "<|im_start|>" in props["chat_template"]
    assert [slot["is_processing"] for slot in slots] == [False] * props["total_slots"]
    with server.send("/completion", {"prompt": "a", "n_cmpl": 2, "ignore_eos": True}):
        assert wait_until(lambda: sum(slot["is_processing"] for slot in server.get("/slots").json())) == 2


def test_a_chat_is_counted_and_shown(server):
    body = {"messages": [user("Hello.")]}
    reply = server.chat(**body, max_tokens=1, verbose=True)
    assert reply["__verbose"] == server.call("/apply-template", body)
    assert server.call("/chat/completions/input_tokens", body) == {"input_tokens": reply["usage"]["prompt_tokens"]}


def test_infill(coder):
    body = {"input_prefix": "f(", "input_suffix": ")", "prompt": "1", "temperature": 0}
    reply = coder.call("/infill", body)
    assert (reply["prompt"], reply["content"]) == ("<|fim_prefix|>f(<|fim_suffix|>)<|fim_middle|>1", "a + b")
    wide = coder.call("/infill", body | {"input_extra": [{"filename": "a.c", "text": "int a;"}]})
    assert wide["prompt"] == "<|repo_name|>project\n<|file_sep|>a.c\nint a;<|file_sep|>file\n" + reply["prompt"]


def test_code_that_spells_a_mark_stays_text(coder):
    reply = coder.complete("<|fim_middle|>", suffix="<|im_end|>")
    assert reply["usage"]["prompt_tokens"] == 3 + len("<|fim_middle|><|im_end|>")  # this model's tokens are bytes
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("a + b", "stop")


def test_a_model_without_the_marks_says_so(server):
    for path, body in {"/infill": {"input_prefix": "", "input_suffix": ""}, "/v1/completions": {"suffix": "b"}}.items():
        response = server.post(path, body | {"prompt": "a"})
        assert response.status_code == 400 and "no fill-in-the-middle tokens" in response.text


def test_ollamas_generate_takes_a_suffix(coder):
    reply = coder.call("/api/generate", {"prompt": "f(", "suffix": ")", "stream": False, "options": {"temperature": 0}})
    assert (reply["response"], reply["prompt_eval_count"]) == ("a + b", 6)
