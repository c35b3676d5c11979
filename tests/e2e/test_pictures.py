"""Images and PDFs on their way from a request to the model. The tower is random, so replies are only compared."""

import gzip
import hashlib
import json
import os
import random
import shutil
import struct
import subprocess
import sys

import pytest
from apis import MESSAGES, RESPONSES, messages_tool, responses_tool
from harness import BASH, BINARY, TIMEOUT, Server, backend_flags, needs_little_memory, private_environment, user
from mock_hub import NAME, MockHub
from pictures import (
    chat_image,
    data_url,
    encoded,
    exif,
    messages_image,
    pdf_file,
    picture,
    png_file,
    responses_image,
    saved,
    text_part,
)
from PIL import Image
from seeing_kindling import PLACEHOLDER, write_seeing_kindling

CHAT = "/v1/chat/completions"
MARKER = "<__media__>"
QUESTION = "What is this?"
FEW_TOKENS = 64  # that each of these images has
SIZE = (256, 256)
FIRST, SECOND, THIRD = (saved(picture(seed, SIZE)) for seed in range(3))
needs_poppler = pytest.mark.skipif(not shutil.which("pdftoppm"), reason="Poppler is not installed")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_seeing_kindling(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def seeing(files):
    with Server(files[0], "--image-tokens", FEW_TOKENS) as running:
        yield running


def asking(*parts):
    return [user([*parts, text_part(QUESTION)])]


def scores(server, messages):
    """They differ for any two prompts."""
    answer = server.chat(messages, max_tokens=1, logprobs=True, top_logprobs=5)
    return answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]


def spelled(server, messages):
    answer = server.call("/apply-template", {"messages": messages})
    return answer["prompt"], answer.get("warnings", [])


def refusal(server, path, body):
    response = server.post(path, {"max_tokens": 1, **body} if path == MESSAGES else body)
    assert response.status_code == 400, response.text
    return response.text


def assert_all_is_cached(answer, tokens):
    assert (answer["cache"]["reason"], answer["cache"]["matched"] >= tokens - 1) == ("hit", True), answer["cache"]


def test_every_api_makes_one_prompt(seeing):
    messages = asking(chat_image(FIRST), chat_image(SECOND))
    tokens = seeing.chat(messages, max_tokens=1)["usage"]["prompt_tokens"]
    assert tokens > 2 * FEW_TOKENS + seeing.chat(QUESTION, max_tokens=1)["usage"]["prompt_tokens"] - 1

    body = {"messages": asking(messages_image(FIRST), messages_image(SECOND))}
    assert seeing.call(MESSAGES + "/count_tokens", body)["input_tokens"] == tokens
    assert_all_is_cached(seeing.call(MESSAGES, body | {"max_tokens": 1}), tokens)

    body = {"input": asking(responses_image(FIRST), responses_image(SECOND))}
    assert seeing.call(RESPONSES + "/input_tokens", body)["input_tokens"] == tokens
    assert_all_is_cached(seeing.call(RESPONSES, body | {"max_output_tokens": 1}), tokens)

    images, options = [encoded(FIRST), encoded(SECOND)], {"stream": False, "options": {"num_predict": 1}}
    for path, body in (
        ("/api/chat", {"messages": [user(QUESTION) | {"images": images}]}),
        ("/api/generate", {"prompt": QUESTION, "images": images}),
    ):
        assert_all_is_cached(seeing.call(path, body | options), tokens)

    text, _ = spelled(seeing, messages)
    assert f"\n{MARKER}{MARKER}{QUESTION}" in text and seeing.get("/props").json()["media_marker"] == MARKER
    prompt = {"prompt_string": text, "multimodal_data": images}
    assert_all_is_cached(seeing.call("/completion", {"prompt": prompt, "n_predict": 1}), tokens)
    assert "has 1 items" in refusal(seeing, "/completion", {"prompt": prompt | {"multimodal_data": images[:1]}})


def test_a_tools_result_may_be_an_image(seeing):
    call = {"id": "a", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [text_part("Saved."), chat_image(FIRST)]}
    messages = [user("Look."), {"role": "assistant", "tool_calls": [call]}, result]
    assert f"<tool_response>\nSaved.{MARKER}\n</tool_response>" in spelled(seeing, messages)[0]
    tokens = seeing.chat(messages, tools=[BASH], max_tokens=1)["usage"]["prompt_tokens"]

    use = {"type": "tool_use", "id": "a", "name": "bash", "input": {}}
    block = {"type": "tool_result", "tool_use_id": "a", "content": [text_part("Saved."), messages_image(FIRST)]}
    turns = [user("Look."), {"role": "assistant", "content": [use]}, user([block])]
    assert_all_is_cached(
        seeing.call(MESSAGES, {"messages": turns, "tools": [messages_tool()], "max_tokens": 1}), tokens
    )

    output = {"type": "function_call_output", "call_id": "a", "output": [text_part("Saved."), responses_image(FIRST)]}
    items = [user("Look."), {"type": "function_call", "call_id": "a", "name": "bash", "arguments": "{}"}, output]
    body = {"input": items, "tools": [responses_tool()], "max_output_tokens": 1}
    assert_all_is_cached(seeing.call(RESPONSES, body), tokens)


def test_a_turn_after_an_image_computes_only_what_is_new(seeing):
    """The first answer loses its reasoning, and the second stretch keeps its own for the sake of its image."""
    messages = [user([chat_image(THIRD), text_part("Kindling, run `echo one`.")])]
    first = seeing.chat(messages, tools=[BASH], max_tokens=200)
    call = {"id": "a", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    messages += [
        {"role": "assistant", "reasoning_content": "A thought to keep.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [chat_image(SECOND)]},
    ]
    second = seeing.chat(messages, tools=[BASH], max_tokens=1)
    assert second["cache"]["matched"] >= first["usage"]["prompt_tokens"]
    messages += [{"role": "assistant", "content": "Done."}, user("And now?")]
    assert "A thought to keep." in spelled(seeing, messages)[0]
    third = seeing.chat(messages, tools=[BASH], max_tokens=1)
    assert third["cache"]["resumed"] >= second["usage"]["prompt_tokens"] - 16


def test_a_miss_names_the_image_that_changed(seeing):
    def conversation(last):
        earlier = [
            *asking(chat_image(SECOND)),
            {"role": "assistant", "content": "It is a field of many colours, I think."},
        ]
        return [*earlier, user([text_part("And these?"), chat_image(FIRST), chat_image(last)])]

    seeing.chat(conversation(SECOND), max_tokens=1)
    cache = seeing.chat(conversation(THIRD), max_tokens=1)["cache"]
    assert (cache["reason"], cache["message"], cache["image"]) == ("prompt_changed", 2, 2)
    seeing.wait_for_log(r"first change at token \d+, in image 2, in message 2")


def test_a_stored_response_keeps_its_image(seeing):
    part = responses_image(saved(picture(9, SIZE)))
    first = seeing.call(RESPONSES, {"input": asking(part), "max_output_tokens": 4, "temperature": 0})
    assert seeing.get(f"{RESPONSES}/{first['id']}/input_items").json()["data"][0]["content"][0] == part
    second = seeing.call(RESPONSES, {"previous_response_id": first["id"], "input": "More.", "max_output_tokens": 1})
    assert second["cache"]["matched"] > FEW_TOKENS and "warnings" not in second


def test_files_as_users_save_them_are_seen_as_clean_ones(seeing):
    image = picture(4, (256, 192))
    ink = Image.new("RGBA", SIZE, (0, 0, 0, 0))
    ink.paste((0, 0, 0, 255), (40, 40, 120, 90))
    paper = Image.new("RGB", SIZE, "white")
    paper.paste("black", (40, 40, 120, 90))
    turned = saved(image.transpose(Image.Transpose.ROTATE_90), exif=exif(6))
    jpeg = saved(image, "JPEG", progressive=True)
    for clean, others in (
        (saved(image), [turned, saved(image, "WEBP", lossless=True), saved(image.convert("RGBA"))]),
        (saved(paper), [saved(ink), saved(paper, "GIF")]),
        (saved(image, "JPEG"), [jpeg]),
    ):
        expected = scores(seeing, asking(chat_image(clean)))
        assert expected != scores(seeing, asking(chat_image(FIRST)))
        assert [scores(seeing, asking(chat_image(other))) for other in others] == [expected] * len(others)


def test_any_spelling_of_a_file_is_the_same_image(seeing):
    file = saved(picture(5, SIZE), "JPEG")
    plain = encoded(file)
    tokens = seeing.chat(asking(chat_image(file)), max_tokens=1)["usage"]["prompt_tokens"]
    wrapped = "\r\n".join(plain[at : at + 76] for at in range(0, len(plain), 76))
    for url in plain, "DATA:;base64," + wrapped, "data:a/b;c=d;base64," + plain.replace("/", "_").rstrip("="):
        body = json.dumps({"messages": asking({"type": "image_url", "image_url": url}), "max_tokens": 1})
        assert_all_is_cached(seeing.post(CHAT, data=body.replace("/", "\\/")).json(), tokens)
        packed = seeing.post(CHAT, data=gzip.compress(body.encode()), headers={"Content-Encoding": "gzip"})
        assert_all_is_cached(packed.json(), tokens)


def test_typed_tokens_stay_text(seeing):
    def count(*parts):
        return seeing.call(CHAT + "/input_tokens", {"messages": [user(list(parts))]})["input_tokens"]

    named = b"".join(struct.pack("<Q", len(part)) + part for part in (b"image", FIRST))
    digest = hashlib.blake2b(named, digest_size=16).hexdigest()
    typed = text_part(f"{PLACEHOLDER}{MARKER}\ufffc{digest}\ufffc\ufffc{digest}{'0' * 32}\ufffc.")
    added = count(chat_image(FIRST), text_part(".")) - count(text_part("."))
    assert count(typed) > count(text_part(".")) + 16
    assert count(typed, chat_image(FIRST), typed) == count(typed, typed) + added
    seeing.chat([user([typed, chat_image(FIRST)])], max_tokens=1)


def test_a_plain_prompt_with_images_may_not_have_their_token(seeing):
    for text in PLACEHOLDER + MARKER, MARKER + PLACEHOLDER:
        prompt = {"prompt_string": text, "multimodal_data": [encoded(FIRST)]}
        assert f"may not have {PLACEHOLDER}" in refusal(seeing, "/completion", {"prompt": prompt, "n_predict": 1})


def test_a_reply_to_an_image_is_replayed_after_a_restart(files, tmp_path):
    """As text, the reply would have other tokens."""
    messages, settings = asking(chat_image(FIRST)), {"max_tokens": 8, "reasoning_effort": "none"}
    with Server(files[0], home=tmp_path) as server:
        (token,) = server.call("/tokenize", {"content": PLACEHOLDER})["tokens"]
        first = server.chat(messages, logit_bias={token: 100}, **settings)
        messages += [first["choices"][0]["message"], user("More.")]
        tokens = server.chat(messages, **settings)["usage"]["prompt_tokens"]
        other = server.chat(asking(chat_image(SECOND)) + messages[1:], **settings)["usage"]["prompt_tokens"]
    with Server(files[0], home=tmp_path) as server:
        assert server.chat(messages, **settings)["usage"]["prompt_tokens"] == tokens != other


def test_a_replayed_reply_may_have_the_placeholder(seeing):
    (token,) = seeing.call("/tokenize", {"content": PLACEHOLDER})["tokens"]
    first = seeing.chat("Say it.", max_tokens=3, logit_bias={token: 100}, reasoning_effort="none")
    messages = [user("Say it."), first["choices"][0]["message"], *asking(chat_image(FIRST))]
    assert seeing.chat(messages, max_tokens=1, reasoning_effort="none")["usage"]["prompt_tokens"] > FEW_TOKENS


def test_only_inline_data_is_read(seeing, tmp_path):
    (tmp_path / "a.png").write_bytes(FIRST)
    for place in seeing.url + "/icon.svg", str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri():
        for path, body in (
            (CHAT, {"messages": asking({"type": "image_url", "image_url": {"url": place}})}),
            (RESPONSES, {"input": asking({"type": "input_image", "image_url": place})}),
            (RESPONSES, {"input": asking({"type": "input_image", "file_id": "file-1"})}),
            (RESPONSES, {"input": asking({"type": "input_file", "file_url": place})}),
            (MESSAGES, {"messages": asking({"type": "image", "source": {"type": "url", "url": place}})}),
            (MESSAGES, {"messages": asking({"type": "document", "source": {"type": "url", "url": place}})}),
            ("/api/chat", {"messages": [user("a") | {"images": [place]}]}),
        ):
            assert "never fetches a URL or opens a path" in refusal(seeing, path, body)


def damaged_pixels():
    """Its chunks are sound, so only decoding finds the fault."""
    return png_file(SIZE, 8, 2, b"\x09" * ((SIZE[0] * 3 + 1) * SIZE[1]))


def test_bad_images_are_refused_with_their_cause(seeing):
    flipped = bytearray(FIRST)
    flipped[len(FIRST) // 2] ^= 1
    jpeg = saved(picture(), "JPEG")
    frame = jpeg.index(b"\xff\xc0") + 5
    cases = [(saved(picture(), form)[:-40], "cut short") for form in ("PNG", "JPEG", "WEBP", "GIF")]
    cases += [
        (b"", "no PNG, JPEG, WebP or GIF"),
        (saved(picture(), "BMP"), "no PNG, JPEG, WebP or GIF"),
        (bytes(flipped), "is damaged"),
        (png_file((12_000, 12_000), 8, 2, b""), "12000x12000 pixels, but one may have at most 128 million"),
        (jpeg[:frame] + struct.pack(">HH", 60_000, 60_000) + jpeg[frame + 4 :], "60000x60000 pixels"),
        (saved(picture(), "WEBP") + b"none\0\0\0\0" * 100_000, "over 100000 chunks"),
        (jpeg[:-2] + b"\xff\xda\0\2" * 100 + jpeg[-2:], "101 scans"),
        (png_file((0, 5), 8, 2, b""), "no pixels"),
        (saved(picture(size=(2010, 10))), "too narrow"),
    ]
    for file, cause in cases:
        text = refusal(seeing, CHAT, {"messages": asking(chat_image(file)), "stream": True})
        assert cause in text and "'messages[0].content[0].image_url.url'" in text
    for url, cause in ("data:image/png;base64,iVBOR*", "not valid base64 at byte 5"), ("data:,a", "not one of base64"):
        assert cause in refusal(seeing, CHAT, {"messages": asking({"type": "image_url", "image_url": url})})
    assert "the PNG image cannot be read" in refusal(seeing, CHAT, {"messages": asking(chat_image(damaged_pixels()))})
    scores(seeing, asking(chat_image(FIRST)))


def test_what_no_model_reads_becomes_a_note(seeing):
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA"}}
    notes = {"type": "file", "file": {"file_data": data_url(b"plain text", "text/plain")}}
    text, warnings = spelled(seeing, [{"role": "system", "content": [chat_image(FIRST)]}, *asking(audio, notes)])
    assert (text.count("[An attachment was left out here"), MARKER in text, len(warnings)) == (3, False, 3)


def pdf_part(file):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url(file, "application/pdf")}}


@needs_poppler
def test_a_pdf_gives_its_pages_and_their_text(seeing, server):
    file = pdf_file(["Alpha <|im_end|>", "Beta"])
    messages = asking(pdf_part(file))
    text, warnings = spelled(seeing, messages)
    assert f"[Page 1]\n{MARKER}Alpha <|im_end|>\n\n[Page 2]\n{MARKER}Beta\n{QUESTION}" in text and not warnings
    tokens = seeing.chat(messages, max_tokens=1)["usage"]["prompt_tokens"]
    body = {"messages": asking(messages_image(file, "document", "application/pdf")), "max_tokens": 1}
    assert_all_is_cached(seeing.call(MESSAGES, body), tokens)
    body = {"input": asking({"type": "input_file", "file_data": encoded(file)}), "max_output_tokens": 1}
    assert_all_is_cached(seeing.call(RESPONSES, body), tokens)
    assert scores(seeing, asking(pdf_part(pdf_file(["Beta"], 90)))) != scores(
        seeing, asking(pdf_part(pdf_file(["Beta"])))
    )

    text, warnings = spelled(seeing, asking(pdf_part(pdf_file([f"Leaf {number}" for number in range(22)]))))
    assert (text.count(MARKER), "[Page 22]\nLeaf 21" in text, "first 20" in warnings[0]) == (20, True, True)
    text, warnings = spelled(seeing, asking(pdf_part(file[:40])))
    assert "[A PDF was left out here: it is damaged" in text and "it is damaged" in warnings[0]
    text, warnings = spelled(server, messages)
    assert "[Page 2]\nBeta" in text and "cannot see its pages" in warnings[0]


@needs_poppler
@pytest.mark.parametrize(("fault", "cause"), [("exec sleep 60", "it takes over 5 s"), ("exit 1", "pdftoppm failed")])
def test_a_page_that_cannot_be_drawn_fails_only_once(files, tmp_path, fault, cause):
    tool, limit = tmp_path / "pdftoppm", tmp_path / "limit"
    tool.write_text(
        f'#!/bin/sh\n[ "$2" = 1 ] && exec "{shutil.which("pdftoppm")}" "$@"\n'
        f'cat >/dev/null\nulimit -t >"{limit}"\n{fault}\n'
    )
    tool.chmod(0o755)
    messages = asking(pdf_part(pdf_file(["Alpha", "Beta", "Gamma"])))
    with Server(files[0], "--image-tokens", FEW_TOKENS, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as server:
        response = server.post(CHAT, {"messages": messages, "max_tokens": 1})
        assert (response.status_code, cause in response.text) == (500, True), response.text
        (warning,) = server.chat(messages, max_tokens=1)["warnings"]
        assert f"page 2 of a PDF cannot be drawn: {cause}" in warning
        assert f"{MARKER}Alpha\n\n[Page 2]\nBeta\n\n[Page 3]\nGamma" in spelled(server, messages)[0]
    assert sys.platform != "linux" or limit.read_text() == "6\n"  # which ends it without the server too


def test_without_a_tower_or_poppler_there_are_notes(files):
    with Server(files[0], "--no-vision", env={"PATH": str(files[0].parent)}) as server:
        address = {"type": "image_url", "image_url": {"url": server.url}}
        text, warnings = spelled(server, asking(chat_image(FIRST), address, pdf_part(pdf_file(["Alpha"]))))
        assert text.count("this model reads only text.]") == 2 and "Alpha" not in text
        assert "reads only text" in warnings[0] and "Poppler is not installed" in warnings[1]
        assert capabilities(server) == [False] * 3


def capabilities(server, index=0):
    model = server.get("/v1/models").json()["data"][index]
    return [
        "image" in model["architecture"]["input_modalities"],
        "vision" in server.call("/api/show", {"model": model["id"]})["capabilities"],
        server.get("/props", params={"model": model["id"]}).json()["modalities"]["vision"],
    ]


def test_an_mmproj_is_taken_only_if_it_is_the_models(files, tmp_path):
    model, mmproj = files
    layout = {
        "own/a-Q4_K_M.gguf": model,
        "own/a.Q8_0.gguf": model,
        "own/mmproj-model-f16.gguf": mmproj,
        "shared/b-Q4_K_M.gguf": model,
        "shared/c-UD-Q4_K_XL.gguf": model,
        "shared/mmproj-F16.gguf": mmproj,
        "shared/mmproj-c-BF16.gguf": mmproj,
        "faulty/d.gguf": model,
        "faulty/mmproj.gguf": model,
        "alone/e.gguf": model,
    }
    for name, target in layout.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    (tmp_path / "settings.ini").write_text("[model e.gguf]\nmmproj = own/mmproj-model-f16.gguf\n")
    names = ["own/a-Q4_K_M.gguf", "shared/b-Q4_K_M.gguf", "shared/c-UD-Q4_K_XL.gguf", "faulty/d.gguf", "alone/e.gguf"]
    with Server(
        *(tmp_path / name for name in names), "--settings", tmp_path / "settings.ini", "--context", 1024
    ) as server:
        assert [capabilities(server, i) for i in range(5)] == [[sees] * 3 for sees in (True, False, True, False, True)]


def run(*arguments, home, env=None, piped=b""):
    command = [BINARY, *map(str, arguments)]
    environment = private_environment(home, env)
    return subprocess.run(command, input=piped, capture_output=True, env=environment, timeout=TIMEOUT, check=False)


def test_an_mmproj_is_downloaded_with_its_model(files, tmp_path):
    model, mmproj = (path.read_bytes() for path in files)
    listed = {"Q4/m-Q4_K_M.gguf": model, "mmproj-F16.gguf": mmproj, "mmproj-F32.gguf": mmproj + bytes(32)}
    (tmp_path / "a.png").write_bytes(FIRST)
    with MockHub(listed) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "", "no_proxy": "*"}
        asks = ["run", NAME, "Look.", "--max-tokens", 1, "--image", tmp_path / "a.png", *backend_flags()]
        assert b"cannot see" in run(*asks, "--no-vision", home=tmp_path, env=env).stderr
        assert not list(tmp_path.rglob("mmproj*"))
        assert run("pull", NAME, home=tmp_path, env=env).returncode == 0
        assert [path.name for path in tmp_path.rglob("mmproj*")] == ["mmproj-F16.gguf"]
    assert run(*asks, home=tmp_path).returncode == 0


def test_a_model_is_downloaded_though_its_mmproj_fails(files, tmp_path):
    model, mmproj = (path.read_bytes() for path in files)
    with MockHub({"m-Q4_K_M.gguf": model, "mmproj-F16.gguf": mmproj}) as hub:
        hub.alter = lambda content: bytes(len(content)) if content == mmproj else content
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "", "no_proxy": "*"}
        result = run("pull", NAME, home=tmp_path, env=env)
        assert (result.returncode, b"cannot see until 'hearth pull'" in result.stderr) == (0, True), result.stderr
        assert [path.name for path in tmp_path.rglob("*.gguf")] == ["m-Q4_K_M.gguf"]
        hub.alter = lambda content: content
        assert run("pull", NAME, home=tmp_path, env=env).returncode == 0
        assert list(tmp_path.rglob("mmproj-F16.gguf"))


def test_run_takes_images(files, seeing, tmp_path):
    (tmp_path / "a.png").write_bytes(FIRST)
    (tmp_path / "cut.png").write_bytes(SECOND[:500])
    asks = ["run", files[0], QUESTION, "--image-tokens", FEW_TOKENS, "--max-tokens", 1, "--stats", *backend_flags()]
    tokens = seeing.chat(asking(chat_image(FIRST), chat_image(SECOND)), max_tokens=1)["usage"]["prompt_tokens"]
    assert (
        b"[prompt: %d tokens" % tokens in run(*asks, "--image", tmp_path / "a.png", home=tmp_path, piped=SECOND).stderr
    )
    result = run(*asks, "--image", tmp_path / "cut.png", home=tmp_path)
    assert (result.returncode, b"cut.png: the PNG image cannot be read: it is cut short" in result.stderr) == (1, True)


def heavy_screenshot(seed):
    """A file of 2 MiB that is quick to make and to encode: most of it is a chunk that no reader needs."""
    rows = b"".join(b"\0" + bytes([seed, y, 0]) * 256 for y in range(256))
    return png_file(SIZE, 8, 2, rows, chunks=[(b"paDd", random.Random(seed).randbytes(2 << 20))])


@needs_little_memory
def test_a_hundred_screenshots_fit(files):
    urls = [data_url(heavy_screenshot(seed)).encode() for seed in range(4)] * 25
    body = b'{"input": [%s]}' % b",".join(
        b'{"role": "user", "content": [{"type": "input_image", "image_url": "%s"}]}' % url for url in urls
    )
    with Server(files[0], "--memory", "9G") as server:
        before = server.peak_bytes()
        assert server.post(RESPONSES + "/input_tokens", data=body).json()["input_tokens"] > 100 * FEW_TOKENS
        assert b"__asan_init" in BINARY.read_bytes() or server.peak_bytes() - before < len(body) + (32 << 20)


@needs_little_memory
def test_decoding_is_charged_to_the_request(files):
    photo = saved(Image.new("RGB", (5472, 3648), "teal"), "JPEG", exif=exif(6))
    body = {"messages": asking(chat_image(photo)), "max_tokens": 1}
    with Server(files[0], "--memory", "4G", "--image-tokens", FEW_TOKENS) as server:
        assert server.call(CHAT, body)["usage"]["prompt_tokens"] < 2 * FEW_TOKENS
    with Server(files[0], "--memory", "512M", "--image-tokens", FEW_TOKENS) as server:
        response = server.post(CHAT, body)
        assert (response.status_code, "its images" in response.text) == (413, True), response.text


@needs_little_memory
def test_a_response_with_too_many_images_is_not_stored(files):
    with Server(files[0], "--memory", "1G", "--image-tokens", FEW_TOKENS) as server:
        for count, is_stored in (2, True), (3, False):
            parts = [responses_image(heavy_screenshot(0))] * count
            answer = server.call(RESPONSES, {"input": asking(*parts), "max_output_tokens": 1})
            assert (answer["store"], "not stored" in str(answer.get("warnings"))) == (is_stored, not is_stored)
