"""The page at /, in headless Chromium."""

import ast
import base64
import json
import re
import shlex

import pytest
from browser import Browser, wait_until
from harness import KINDLING_GGUF, ROOT, Server, user
from mock_hub import NAME, MockHub

MARKUP = "<img src=x onerror=alert(1)><b id=injected>&amp;"
MODEL = f"{MARKUP}.gguf"
VIEWS = ["activity", "models", "chat", "connect", "settings"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    running = Browser(tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.fixture(scope="module")
def hub():
    with MockHub({"model-Q4_K_M.gguf": KINDLING_GGUF.read_bytes()}) as running:
        huge = {"oid": "0" * 64, "size": 1 << 50, "pointerSize": 134}
        tree = [
            *running.tree(),
            {"type": "file", "oid": "0" * 40, "size": 1 << 50, "path": "model-F16.gguf", "lfs": huge},
        ]
        running.tree = lambda: tree
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    model = tmp_path_factory.mktemp("models") / MODEL
    model.symlink_to(KINDLING_GGUF)
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "", "no_proxy": "*"}
    library = tmp_path_factory.mktemp("library")
    (library / "gone.gguf").symlink_to(library / "nowhere")
    with Server(model, "--temperature", 0, "--threads", 1, "--library", library, env=environment) as running:
        yield running


@pytest.fixture
def page(browser, server):
    """Every test also checks that the page raised nothing, asked only its server, and made no text into markup."""
    browser.open(server.url)
    browser.wait_for("#connection.up")
    yield browser
    browser.evaluate("localStorage.clear()")
    assert browser.evaluate("document.querySelectorAll('#injected, main img:not(.thumbnail)').length") == 0
    assert browser.problems() == []
    assert all(url.startswith((server.url + "/", "data:image/png")) for url in browser.requested_urls())


def go_to(page, view):
    page.click(f"nav a[href='#{view}']")
    page.wait_for(f"[data-view={view}]")


def ask(page, question, answer):
    page.type("#composer textarea", question)
    wait_for_answer(page, answer)


def wait_for_answer(page, answer):
    page.wait_for("[aria-busy=false] article:last-child .answer", answer)
    page.wait_for("article:last-child footer", "reused")


def press(page, place, text):
    page.wait_for(f"{place} button", text)
    assert sum(page.each(f"{place} button", f"node.textContent === {json.dumps(text)} && !node.click()")) == 1


def reply_with(page, pieces):
    """The next reply is these pieces, whatever the model would say. They arrive at once."""
    chunks = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    page.evaluate(f"""{{
        const realFetch = fetch;
        fetch = async (path, options) =>
            options.body ? ((fetch = realFetch), new Response({json.dumps(stream)})) : realFetch(path, options);
    }}""")
    page.wait_for("#chat-send", "Send")
    page.type("#composer textarea", "Hello")


def test_the_policy_stops_markup_and_inline_code(browser, server):
    browser.open(server.url)
    attempt = "try { document.body.innerHTML = '<p>'; 'allowed' } catch (error) { error.name }"
    assert browser.evaluate(attempt) == "TypeError"
    attempt = "try { trustedTypes.createPolicy('inert-document', {}); 'allowed' } catch (error) { error.name }"
    assert browser.evaluate(attempt) == "TypeError"
    response = server.get("/")
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert "unsafe" not in response.headers["Content-Security-Policy"]
    assert not re.search(r"\son\w+=|\sstyle=", response.text)
    assert server.get("/page/missing.js").status_code == 404


def test_a_request_shows_what_it_reused_and_why(page, server):
    messages = [user("The build is green. " * 60 + "Kindling, count from 1 to 9.")]
    messages += [server.chat(messages)["choices"][0]["message"], user("Kindling, count from 2 to 8.")]
    usage = server.chat(messages)["usage"]
    reused = usage["prompt_tokens_details"]["cached_tokens"]
    newest = "#recent li:first-child"
    page.wait_for(newest, f"{reused:,} reused · {usage['prompt_tokens'] - reused:,} computed")
    page.wait_for(newest, "Resumed from memory")
    page.wait_for(newest, MODEL)
    share = page.each(f"{newest} .bar .reused", "node.offsetWidth / node.parentNode.offsetWidth")
    assert share == [pytest.approx(reused / usage["total_tokens"], abs=0.02)]
    assert len(page.each("#chart circle")) >= 2
    page.wait_for("#memory", "weights")

    messages[1] = {"role": "assistant", "content": "No."}
    assert server.chat(messages)["cache"]["reason"] == "prompt_changed"
    page.wait_for(newest, "The prompt changed in message 1, at token")

    for description in ("Lists files.", "Lists folders."):
        tools = [{"type": "function", "function": {"name": "list_files", "description": description}}]
        cache = server.chat(messages, tools=tools, max_tokens=1)["cache"]
    assert cache["tool"] == "list_files"
    page.wait_for(newest, f"in the tool list_files, at token {cache['matched']:,}")


def test_refusals_are_shown(page, server):
    newest = "#recent li:first-child"
    for _ in range(2):
        refusal = server.post("/v1/chat/completions", {"messages": [{"role": MARKUP, "content": "Hello"}]})
    page.wait_for(newest, "2 times")
    page.wait_for(newest, refusal.json()["error"]["message"])
    assert page.each(f"{newest} .badge") == ["400"]
    assert server.post("/v2/chat").status_code == 404
    page.wait_for(newest, "POST /v2/chat")


def test_each_client_is_given_the_address_and_the_model(page, server):
    go_to(page, "connect")
    page.wait_for("#snippet pre", MODEL)
    snippets = {}
    for client in page.each("#connect-clients label"):
        page.click(f"[name=client][value='{client}']")
        (snippets[client],) = page.each("#snippet pre")
    assert all(f":{server.port}" in text for text in snippets.values())
    assert shlex.split(snippets["Codex"]) == ["hearth", "launch", "codex", "--url", server.url, "--model", MODEL]
    assert shlex.split(snippets["aider"])[-1] == f"openai/{MODEL}"
    assert f"contextLength: {server.get('/v1/models').json()['data'][0]['max_model_len']}" in snippets["Continue"]
    for client in ("OpenAI SDK", "Anthropic SDK"):
        assert MODEL in [node.value for node in ast.walk(ast.parse(snippets[client])) if isinstance(node, ast.Constant)]
    _, url, *_, body = shlex.split(snippets["curl"])
    assert server.call(url.removeprefix(server.url), json.loads(body) | {"max_tokens": 1})["model"] == MODEL


def test_a_prefill_shows_its_progress(page, server):
    with server.send("/v1/completions", {"prompt": [100 + index % 900 for index in range(100000)], "max_tokens": 1}):
        page.wait_for("#live li", "of 100,000 tokens")
        first = page.each("#live .line")[0]
        wait_until(lambda: page.each("#live .line")[:1] != [first], lambda: "the progress stood still")
        assert page.each("#live .bar .computed")
    page.wait_for("#live", "Nothing is running.")
    page.wait_for("#recent li:first-child .badge", "cancelled")


def test_a_chat_streams_reasoning_and_keeps_markup_as_text(page):
    go_to(page, "chat")
    assert page.each("#chat-model") == [MODEL]
    question = f"{MARKUP} Kindling, repeat `<b>bold</b>`."
    ask(page, question, "bold")
    assert page.each(".bubble") == [question]
    assert page.each(".answer") == ["<b>bold</b>"]
    assert page.each(".assistant details", "node.lastChild.textContent") != [""]
    page.wait_for("#chat-list .open", MARKUP)

    page.type("#composer textarea", "Kindling, count from 1 to 999.")
    page.wait_for(".answer", "1, 2, 3")
    page.click("#chat-send")
    page.wait_for(".assistant .muted", "Stopped.")
    assert "999" not in page.each(".answer")[1]
    page.click("#chat-new")
    assert page.each(".message") == []


def test_a_burst_of_tokens_is_drawn_once_a_frame(page):
    """A layout for each token would freeze the page."""
    go_to(page, "chat")
    page.evaluate("""
        var changes = 0;
        new MutationObserver((records) => (changes += records.length))
            .observe(document.getElementById("messages"), { childList: true, subtree: true });
    """)
    reply_with(page, ["word "] * 500)
    page.wait_for(".answer", "word " * 499)
    assert page.evaluate("changes") < 50


def test_markdown_is_shown_and_its_code_is_highlighted_and_copied(page):
    go_to(page, "chat")
    code = '  def f(x):\n    return "<b>&amp;" if x < 1 else 2'
    text = f"## Plan\n\n3. **Bold** &amp; `a<b`\n4. [x](https://example.com/?a=1&b=2)\n\n```python\n{code}\n```\n\n"
    text += "| a | b |\n|--|--:|\n| 1 | 2 |\n\n- [x] done\n\n```nonesuch\nplain\n```\nThe end."
    reply_with(page, text)
    page.wait_for("[aria-busy=false] .answer", "The end.")
    assert page.each(".answer :is(h2, strong, li code, td.right)") == ["Plan", "Bold", "a<b", "2"]
    assert page.each(".answer ol", "[node.start, node.firstElementChild.textContent]") == [[3, "Bold & a<b"]]
    assert page.each(".answer ul li") == ["☑ done"]
    assert page.each(".answer a", "[node.href, node.rel]") == [["https://example.com/?a=1&b=2", "noopener noreferrer"]]
    assert page.each(".answer pre") == [code, "plain"]
    assert page.each(".answer .hljs-keyword") == ["def", "return", "if", "else"]

    page.evaluate("var copied = []; navigator.clipboard.writeText = async (text) => copied.push(text)")
    page.each(".code button", "node.click()")
    press(page, ".assistant footer", "Copy")
    assert page.evaluate("copied") == [code, "plain", text]


def test_a_reply_can_run_nothing_and_load_nothing(page, server):
    go_to(page, "chat")
    literal = [MARKUP, "<script>alert(1)</script>", f"a <code> {MARKUP}", "<style>*{color:red}</style>", "<!-- a -->"]
    links = ["[a](javascript:alert(1))", "[b](java&#115;cript:alert(1))", "[c](data:text/html,c)", "[d](/admin/pull)"]
    picture = f"{server.url}/picture.png"
    reply_with(page, ["\n\n".join([*literal, *links, f"![cat]({picture})", '```"><img src=x>\nThe end.'])])
    page.wait_for(".answer", "The end.")
    shown = [text.replace("&amp;", "&") for text in literal]
    assert page.each(".answer p") == [*shown, *"abcd", "[image: cat]"]
    assert page.each(".answer a", "node.href") == [picture]
    assert picture not in page.requested_urls()
    tags = page.evaluate("[...document.querySelectorAll('.answer *')].map((node) => node.localName)")
    assert set(tags) == {"div", "p", "span", "a", "figure", "figcaption", "button", "pre", "code"}


@pytest.mark.parametrize(
    ("piece", "times"), [("a" * 999 + "\n\n", 201), ("_a ", 60000), ("> ", 10000)], ids=["long", "unclosed", "nested"]
)
def test_a_reply_that_would_freeze_the_parser_stays_plain(page, piece, times):
    """A model that is caught in a loop writes such things. The second would take minutes."""
    go_to(page, "chat")
    page.evaluate("document.getElementById('messages').style.contentVisibility = 'hidden'")  # to save its layout
    reply_with(page, [piece * times])
    length = "document.querySelector('.answer .plain')?.textContent.length"
    wait_until(lambda: page.evaluate(length) == len(piece) * times, page.problems)


def test_a_chat_is_saved_edited_regenerated_and_deleted(page):
    go_to(page, "chat")
    page.click("#chat-thinks")
    first, second, other = (f"Kindling, count from {start} to 7." for start in (3, 5, 4))
    ask(page, first, "3, 4, 5, 6, 7.")
    ask(page, second, "5, 6, 7.")
    page.reload()
    page.wait_for("article:nth-child(2) .answer", "5, 6, 7.")
    assert page.each(".bubble") == [first, second]
    page.wait_for("#chat-model", MODEL)

    press(page, "article:last-child", "Regenerate")
    wait_for_answer(page, "5, 6, 7.")
    *_, original, again = page.posted("/chat/completions")
    assert again == original and len(again["messages"]) == 3
    assert page.each(".bubble") == [first, second]

    press(page, "article:first-child", "Edit")
    page.type(".editor textarea", other)
    wait_for_answer(page, "4, 5, 6, 7.")
    assert page.each(".bubble") == [other]
    page.wait_for("#chat-list .open", other)
    press(page, "#chat-list", first)
    page.wait_for("article:nth-child(2)", second)

    page.wait_for("#chat-list .open", first)
    page.click("#chat-list .open [title=Delete]")
    press(page, "#confirm", "Delete")
    wait_until(lambda: not page.each("article"), lambda: "the chat stayed open")
    page.reload()
    page.wait_for("#chat-list", other)
    assert first not in page.each("#chat-list button")


def test_options_and_images_are_sent_and_warnings_are_shown(page, tmp_path):
    go_to(page, "chat")
    page.click("#chat-options-open")
    page.fill("[name=system]", "Be brief.")
    page.fill("[name=temperature]", "0")
    page.type("[name=max_tokens]", "3")
    picture, notes, huge = ROOT / "docs/guide/page.png", tmp_path / "notes.txt", tmp_path / "huge.png"
    notes.write_text("text")
    huge.write_bytes(bytes(33 << 20))
    page.choose_files("#chat-files", [picture, notes, huge])
    page.wait_for("#chat-problem", "notes.txt was not attached: it is no PNG")
    page.wait_for("#chat-problem", "huge.png was not attached: it is over 32.0 MiB")
    ask(page, "What is this?", "")
    page.wait_for(".warning", "an attachment of the type 'image_url' was left out")
    page.wait_for(".warning", "limit of tokens")
    assert page.each(".bubble img", "node.naturalWidth > 0") == [True]
    assert page.each("#attachments img") == []

    (body,) = page.posted("/chat/completions")
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    assert (body["temperature"], body["max_tokens"], "top_p" in body) == (0, 3, False)


def test_settings_are_saved_and_mistakes_are_shown(page, server):
    go_to(page, "settings")
    page.type("[name=context]", MARKUP)
    page.wait_for("#settings-outcome.problem", "context")
    for typed, saved in (("31k", {"context": "31k"}), (" ", {})):
        page.type("[name=context]", typed)
        wait_until(lambda saved=saved: server.get("/admin/settings").json()["global"] == saved, lambda: "not saved")
        wait_until(
            lambda typed=typed: page.each("[name=context]", "node.value") == [typed.strip()], lambda: "not shown"
        )
        page.wait_for("#settings-outcome", "Saved.")


def test_settings_show_the_value_in_effect_and_its_source(page, server):
    go_to(page, "settings")
    badge = ".field:has([name={}]) .badge".format
    page.wait_for(badge("temperature"), "0 from a flag")
    page.type("[name=top-k]", "7")
    page.wait_for(badge("top-k"), "7 set for all models")
    page.each("#settings-scope", "(node.selectedIndex = 1, node.dispatchEvent(new Event('change')))")
    page.wait_for(badge("top-p"), "by default")
    page.type("[name=top-k]", "9")
    page.wait_for(badge("top-k"), "9 set for this model")
    assert page.each("select[name=kv-type]", "node.length > 2") == [True]
    server.call("/admin/settings", {"global": {"top-k": None}, "models": {MODEL: {"top-k": None}}})


def test_a_model_is_unloaded_and_loaded(page, server):
    go_to(page, "models")
    assert page.each("#model-list .model:first-child b") == [MODEL]
    for state, action in (("unloaded", "Load"), ("loaded", "Unload")):
        page.click("#model-list .model:first-child button:enabled")
        page.wait_for("#model-list .model:first-child button:enabled", action)
        assert server.get("/status").json()["models"][0]["state"] == state


def test_every_view_fits_a_phone_and_follows_the_colour_scheme(page):
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate(360, 740, scheme)
        backgrounds.update(page.each("body", "getComputedStyle(node).backgroundColor"))
        for view in VIEWS:
            go_to(page, view)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, view
    assert len(backgrounds) == 2


def test_a_model_is_found_downloaded_and_deleted(page, server, hub):
    go_to(page, "models")
    page.wait_for("#library", "gone.gguf")
    assert page.each("#library .problem") != [] and page.each("#library button") == []
    page.type("#pull input", f"hf.co/{NAME}")
    page.wait_for("#quants", "Q4_K_M")
    assert page.each("#quants .badge") == ["fits in memory", "too large"]

    hub.store_gate.clear()
    press(page, "#quants li:first-child", "Download")
    added = "#model-list .model:last-child"
    page.wait_for(added, "downloading")
    hub.store_gate.set()
    page.wait_for(f"{added} button:enabled", "Load")
    page.wait_for(added, "qwen3.5")
    page.wait_for(added, "on disk · from the hub")
    page.wait_for("#quants li:first-child", "downloaded")

    press(page, added, "Delete")
    press(page, "#confirm", "Delete")
    page.wait_for("#models-outcome", "was deleted, which freed")
    page.wait_for("#quants li:first-child button", "Download")
    assert [model["name"] for model in server.get("/admin/library").json()["models"]] == ["gone.gguf"]
    page.type("#pull input", MARKUP)
    page.wait_for("#models-outcome.problem", "owner/name")


def test_it_asks_for_the_api_key(browser):
    with Server(KINDLING_GGUF, "--api-key", "secret") as server:
        browser.open(server.url)
        browser.type("dialog input", "wrong")
        browser.wait_for("dialog", "refused")
        browser.type("dialog input", "secret")
        browser.wait_for("#connection.up")
        assert browser.each("dialog") == []
    browser.wait_for("#connection.down", "does not answer")
    assert browser.problems() == []
