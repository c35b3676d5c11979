"""/status and /metrics."""

import re

from harness import KINDLING_GGUF, Server, sse_events, user

SECRET = "The code word for wren is marmalade."


def total(metrics, name):
    return sum(float(value) for value in re.findall(rf"^{name}(?:{{.*}})? (\S+)$", metrics, re.MULTILINE))


def test_the_counters_and_recent_requests_equal_the_replies():
    with Server() as server:
        messages = [user(f"{SECRET} " * 20 + "Kindling, count from 1 to 30.")]
        replies = [server.chat(messages), server.chat(messages), server.complete("1, 2, 3,", max_tokens=5)]
        body = {"messages": messages, "max_tokens": 7, "stream_options": {"include_usage": True}}
        replies.append(server.stream("/v1/chat/completions", body)[-1])
        server.post(f"/admin/models/{KINDLING_GGUF.name}/unload")
        replies.append(server.chat(messages))
        assert server.post("/v1/chat/completions", {}).status_code == 400
        metrics, status = server.get("/metrics").text, server.get("/status")

    expected = [
        {
            "prompt_tokens": reply["usage"]["prompt_tokens"],
            "cached_tokens": reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            "reply_tokens": reply["usage"]["completion_tokens"],
            "draft_tokens": reply["timings"].get("draft_n", 0),
            "accepted_draft_tokens": reply["timings"].get("draft_n_accepted", 0),
        }
        for reply in replies
    ]
    recent = status.json()["recent"][::-1]
    assert [{key: record[key] for key in expected[0]} for record in recent] == expected
    assert [record["cache_tier"] for record in recent] == [reply["cache"]["tier"] for reply in replies]
    assert all(record["computed_tokens"] + record["cached_tokens"] == record["prompt_tokens"] for record in recent)
    for key in expected[0]:
        name = f"hearth_{key.replace('reply', 'generation')}_total"
        assert total(metrics, name) == sum(counts[key] for counts in expected), name
    assert total(metrics, "hearth_cached_tokens_total") > 0
    misses = sum(reply["cache"]["reason"] != "hit" for reply in replies)
    assert (total(metrics, "hearth_cache_misses_total"), total(metrics, "hearth_cache_hits_total")) == (
        misses,
        5 - misses,
    )
    assert total(metrics, "hearth_requests_total") == total(metrics, "hearth_time_to_first_token_seconds_count") == 5
    assert (total(metrics, "hearth_model_loads_total"), total(metrics, "hearth_client_errors_total")) == (2, 1)
    assert total(metrics, "hearth_disk_read_bytes_total") == status.json()["disk"]["read"] > 0
    assert "marmalade" not in status.text + metrics


def test_live_requests_are_shown():
    body = {"prompt": [7] * 200_000, "stream": True, "return_progress": True}
    with (
        Server(KINDLING_GGUF, "--parallel", 1, "--prefill-chunk", 16, "--vllm-names") as server,
        server.post("/v1/completions", body, stream=True) as first,
    ):
        events = sse_events(first)
        next(data for _, data in events if "prompt_progress" in data)
        with server.post("/v1/completions", body, stream=True):
            running, waiting = server.get("/status").json()["requests"]
            metrics = server.get("/metrics").text
        first.close()
        server.post(f"/admin/models/{KINDLING_GGUF.name}/unload")  # it answers after both have ended
        recent = server.get("/status").json()["recent"]
    assert [(record["finish"], record["computed_tokens"] < 200_000) for record in recent] == [("cancelled", True)] * 2
    assert (running["state"], waiting["state"]) == ("prefill", "queued")
    assert 0 <= running["done_tokens"] < running["prompt_tokens"] == waiting["prompt_tokens"] == 200_000
    assert total(metrics, "vllm:num_requests_running") == total(metrics, "vllm:num_requests_waiting") == 1
