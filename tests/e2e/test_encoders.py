"""Embeddings and reranking, from encoders that are served beside a chat model."""

import base64
import json
import math
import random
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from encoder_files import CLS, LONGEST, POSITIONS, SEP, TOKENS, WIDTH, encoder_files, write_encoder
from harness import KINDLING_GGUF, ON_GPU, Server, backend_flags, run_hearth, user
from mock_hub import NAME, MockHub

DOCUMENTS = ["a cat", "the dog ran far", "", "zebra"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_encoder(folder / "embedder")
    write_encoder(folder / "reranker", reranks=True)
    (folder / "chat.gguf").symlink_to(KINDLING_GGUF)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as running:
        yield running


def embed(server, texts, **fields):
    answer = server.call("/v1/embeddings", {"model": "embedder", "input": texts, **fields})
    assert [item["index"] for item in answer["data"]] == list(range(len(answer["data"])))
    return [item["embedding"] for item in answer["data"]]


def rerank(server, path="/v1/rerank", **fields):
    return server.call(path, {"model": "reranker", "query": "cat", "documents": DOCUMENTS, **fields})


def refusal(server, path, body):
    response = server.post(path, body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def letters(count):
    return " ".join("abcdefg"[i % 7] for i in range(count))


def test_an_answer_has_openais_shape_in_both_formats(server):
    answer = server.call("/v1/embeddings", {"model": "embedder", "input": "a cat"})
    assert (answer["object"], answer["model"], answer["data"][0]["object"]) == ("list", "embedder", "embedding")
    assert answer["usage"] == {"prompt_tokens": 6, "total_tokens": 6}
    vector = answer["data"][0]["embedding"]
    assert math.hypot(*vector) == pytest.approx(1)
    [packed] = embed(server, ["a cat"], encoding_format="base64")
    assert base64.b64decode(packed) == struct.pack(f"<{WIDTH}f", *vector)
    assert embed(server, [{"text": "a cat"}]) == [vector]
    [cut] = embed(server, "a cat", dimensions=8)
    assert cut == pytest.approx([value / math.hypot(*vector[:8]) for value in vector[:8]], abs=1e-6)


def test_a_vector_has_the_same_bits_alone_and_in_any_batch(server, folder):
    generator = random.Random(1)
    texts = [" ".join(generator.choices("abcxyz", k=generator.choice([0, 1, 5, 62, 63, 148]))) for _ in range(100)]
    together = embed(server, texts)
    assert len({tuple(vector) for vector in together}) == len(set(texts))
    assert [embed(server, text)[0] for text in texts[:12]] == together[:12]
    with ThreadPoolExecutor(5) as threads:
        parts = list(threads.map(lambda first: embed(server, texts[first::5]), range(5)))
    assert parts == [together[first::5] for first in range(5)]
    with Server(folder / "embedder", "--threads", 3, "--prefill-chunk", 70) as other:
        assert embed(other, texts[::-1])[::-1] == together


def test_users_text_stays_text(server):
    ids = [CLS, *map(TOKENS.index, ["[", "s", "##e", "##p", "]"]), SEP]
    assert embed(server, "[SEP]") == embed(server, ids) == embed(server, [ids])


def test_a_long_input_is_refused_with_the_numbers_unless_it_may_be_cut(server):
    error = refusal(server, "/v1/embeddings", {"input": ["a", letters(200)]})
    assert f"'input[1]' has 202 tokens, but the limit is {LONGEST}" in error["message"]
    assert error["code"] == "context_length_exceeded"
    assert embed(server, letters(200), truncate=True) == embed(server, letters(LONGEST - 2))
    assert embed(server, letters(200), truncate_prompt_tokens=12) == embed(server, letters(10))

    error = refusal(server, "/v1/rerank", {"query": "cat", "documents": [letters(200)]})
    assert f"'documents[0]' has 206 tokens with the query, but the limit is {POSITIONS}" in error["message"]

    def score(document, **fields):
        return rerank(server, documents=[document], **fields)["results"][0]["relevance_score"]

    assert score(letters(200), truncate=True) == score(letters(POSITIONS - 6))
    assert score(letters(200), max_tokens_per_doc=9) == score(letters(9))
    assert score("a", query=letters(300), truncate=True) == score("a", query=letters(POSITIONS - 4))


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("embeddings", {}, "'input' must be a string"),
        ("embeddings", {"input": []}, "must not be empty"),
        ("embeddings", {"input": ["a", 5]}, "'input[1]' must be a string"),
        ("embeddings", {"input": [{"image": "x"}]}, "'input[0].text'"),
        ("embeddings", {"input": ["a"] * 2049}, "has 2049 items, but the limit is 2048"),
        ("embeddings", {"input": "a", "dimensions": WIDTH + 1}, "'dimensions'"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "'encoding_format'"),
        ("embeddings", {"input": "a", "task": "retrieval.query"}, "'task'"),
        ("embeddings", {"input": [[7, 8, 9]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[]]}, "is not this model's token ids"),
        ("embeddings", {"input": [CLS, 999, SEP]}, "has the token 999"),
        ("embeddings", {"input": [CLS, -1, SEP]}, "'input[1]' must be a token id"),
        ("embeddings", {"input": "a b", "truncate_prompt_tokens": 1}, "the limit is 1"),
        ("rerank", {"documents": ["a"]}, "'query'"),
        ("rerank", {"query": "a"}, "'documents'"),
        ("rerank", {"query": "a", "documents": [{"image": "x"}]}, "'documents[0].text'"),
        ("rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "'top_n'"),
        ("embeddings", {"model": "chat.gguf", "input": "a"}, "chat.gguf is a chat model"),
        ("embeddings", {"model": "reranker", "input": "a"}, "is a reranker, which cannot make embeddings"),
        ("rerank", {"model": "embedder", "query": "a", "documents": []}, "it is served at /v1/embeddings"),
        ("chat/completions", {"model": "embedder", "messages": [user("Hi")]}, "embedder is an embedding model"),
    ],
)
def test_bad_input_names_its_cause(server, path, body, words):
    assert words in refusal(server, f"/v1/{path}", body)["message"]


def test_reranking_in_each_clients_shape(server):
    answer = rerank(server)
    results = answer["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(set(scores), reverse=True) and 0 < scores[-1] < scores[0] < 1
    assert [result["document"]["text"] for result in results] == [DOCUMENTS[result["index"]] for result in results]
    assert answer["usage"]["total_tokens"] == answer["meta"]["tokens"]["input_tokens"] == 4 * 6 + 21
    for path in ("/rerank", "/v1/reranking", "/reranking"):
        assert rerank(server, path, documents=[{"text": text} for text in DOCUMENTS])["results"] == results
    plain = [{key: result[key] for key in ("index", "relevance_score")} for result in results]
    assert rerank(server, "/v2/rerank", top_n=2)["results"] == plain[:2]
    assert rerank(server, return_documents=False)["results"] == plain
    assert rerank(server, documents=[])["results"] == []
    assert "'instruction' was ignored" in rerank(server, instruction="Be fair")["warnings"][0]

    bare = server.call("/rerank", {"query": "cat", "texts": DOCUMENTS, "raw_scores": True})
    assert [item["index"] for item in bare] == [result["index"] for result in results]
    assert [1 / (1 + math.exp(-item["score"])) for item in bare] == pytest.approx(scores)


def test_ollamas_routes(server):
    answer = server.call("/api/embed", {"model": "embedder", "input": ["a cat", letters(200)]})
    assert answer["embeddings"] == embed(server, ["a cat", letters(LONGEST - 2)])
    assert answer["prompt_eval_count"] == 6 + LONGEST
    assert "has 202 tokens" in refusal(server, "/api/embed", {"input": letters(200), "truncate": False})
    assert server.call("/api/embed", {"model": "embedder"})["embeddings"] == []
    plain = server.call("/api/embeddings", {"prompt": "a cat"})["embedding"]
    assert math.hypot(*plain) > 2
    assert [value / math.hypot(*plain) for value in plain] == pytest.approx(answer["embeddings"][0], abs=1e-6)
    assert server.call("/api/embeddings", {"prompt": ""}) == {"embedding": []}
    assert "is an embedding model" in refusal(server, "/api/generate", {"model": "embedder", "prompt": "Hi"})


def test_encoders_load_beside_a_chat_model_that_could_use_all_the_memory(folder):
    with Server(folder, "--memory", "180M", "--device", "cpu", "--threads", 2) as server:
        # Each is the only model of its purpose, so it needs no name.
        server.chat("Hi", max_tokens=1)
        server.call("/v1/embeddings", {"input": [letters(100)] * 30})
        server.call("/v1/rerank", {"query": "cat", "documents": [letters(100)] * 30})
        models = {model["id"]: model for model in server.get("/status").json()["models"]}
        assert all(model["loaded"] for model in models.values()) and "must make room" not in server.log
        assert (
            models["chat.gguf"]["context"] < json.loads(run_hearth("info", KINDLING_GGUF, "--json").stdout)["context"]
        )
        listed = {model["id"]: model for model in server.get("/v1/models").json()["data"]}
        assert (listed["embedder"]["purpose"], listed["embedder"]["max_model_len"]) == ("embedding", LONGEST)
        assert "nan" not in server.get("/metrics").text.lower().split()
    estimate = json.loads(run_hearth("info", folder / "embedder", "--json", "--device", "cpu", "--threads", 2).stdout)
    planned, measured = estimate["plan"], models["embedder"]["plan"]
    assert measured["weights"] + measured["scratch"] <= planned["weights"] + planned["scratch"]


@pytest.mark.skipif(not ON_GPU, reason="HEARTH_TEST_DEVICE names no GPU")
def test_an_encoder_takes_the_gpu_unless_it_has_no_room_there(folder):
    with Server(folder / "embedder") as on_gpu, Server(folder / "embedder", "--device-memory", "8M") as on_cpu:
        assert "on the GPU" in on_gpu.log and "has too little room for it" in on_cpu.log
        for ours, theirs in zip(embed(on_gpu, DOCUMENTS), embed(on_cpu, DOCUMENTS), strict=True):
            assert ours == pytest.approx(theirs, abs=2e-3)
        measured = on_gpu.get("/status").json()["models"][0]["plan"]
    planned = json.loads(run_hearth("info", folder / "embedder", "--json", *backend_flags()).stdout)["plan"]
    assert measured["weights"] + measured["scratch"] <= planned["weights"] + planned["scratch"]


@pytest.mark.skipif(not ON_GPU, reason="HEARTH_TEST_DEVICE names no GPU")
def test_encoders_get_room_on_the_gpu_beside_a_chat_model(folder):
    with Server(folder, "--device-memory", "1G", "--prefill-chunk", 16) as server:
        server.complete([300], max_tokens=1)
        embed(server, "a cat")
        rerank(server)
        assert all(model["loaded"] for model in server.get("/status").json()["models"])
        assert "must make room" not in server.log and server.log.count("on the GPU; rows in passing") == 2


def test_a_request_that_hangs_up_harms_no_other(server):
    expected = embed(server, "a cat")
    for _ in range(3):
        server.send("/v1/embeddings", {"input": [letters(140)] * 200}).close()
        assert embed(server, "a cat") == expected


def test_the_pooling_is_fetched_with_the_model_and_followed(server):
    with MockHub(encoder_files(pooling={"pooling_mode": "cls"})) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "", "no_proxy": "*"}
        with Server(NAME, env=env) as first:
            assert f"embeddings of {WIDTH} dimensions, with first pooling" in first.log
            assert embed(first, "a cat") != embed(server, "a cat")


@pytest.mark.parametrize(
    ("replaced", "words"),
    [
        ({"modules": [{"type": "models.Dense"}]}, '"models.Dense", which is not supported'),
        ({"modules": [{"type": "models.Pooling", "path": "gone"}]}, "gone/config.json is missing"),
        ({"pooling": {"pooling_mode_max_tokens": True}}, "the pooling mode is not supported"),
        ({"pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}}, "the pooling mode"),
    ],
)
def test_what_would_give_other_vectors_is_refused(tmp_path, replaced, words):
    result = run_hearth("info", write_encoder(tmp_path, **replaced))
    assert result.returncode and words in result.stderr


def test_run_says_what_an_encoder_is_for(folder):
    result = run_hearth("run", folder / "reranker", "Hi", *backend_flags())
    assert result.returncode and "reranker is a reranker, which cannot generate text" in result.stderr
