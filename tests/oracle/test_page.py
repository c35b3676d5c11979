"""The page at /, in headless Chromium."""

import re

import pytest
from browser import Browser, wait_until
from harness import KINDLING_GGUF, Server, user
from mock_hub import NAME, MockHub

MARKUP = "<img src=x onerror=alert(1)><b id=injected>&amp;"
MODEL = f"{MARKUP}.gguf"
VIEWS = ["activity", "models", "chat", "settings"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    running = Browser(tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.fixture(scope="module")
def hub():
    with MockHub({"model-Q4_K_M.gguf": KINDLING_GGUF.read_bytes()}) as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    model = tmp_path_factory.mktemp("models") / MODEL
    model.symlink_to(KINDLING_GGUF)
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "", "no_proxy": "*"}
    with Server(model, "--temperature", 0, "--threads", 1, env=environment) as running:
        yield running


@pytest.fixture
def page(browser, server):
    """Every test also checks that the page raised nothing, asked only its server, and made no text into markup."""
    browser.open(server.url)
    browser.wait_for("#connection.up")
    yield browser
    assert browser.evaluate("document.querySelectorAll('#injected, main img').length") == 0
    assert browser.problems() == []
    assert all(url.startswith(server.url + "/") for url in browser.requested_urls())


def go_to(page, view):
    page.click(f"nav a[href='#{view}']")
    page.wait_for(f"[data-view={view}]")


def test_the_policy_stops_markup_and_inline_code(browser, server):
    browser.open(server.url)
    attempt = "try { document.body.innerHTML = '<p>'; 'allowed' } catch (error) { error.name }"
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

    messages[-1] = user("Now something else. Kindling, count from 5 to 6.")
    server.chat(messages)
    page.wait_for(newest, "The prompt changed at token")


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
    page.type("#composer textarea", question)
    page.wait_for(".assistant .muted", "reused")
    assert page.each(".user") == [question]
    assert page.each(".answer") == ["<b>bold</b>"]
    assert page.each(".assistant details", "node.lastChild.textContent") != [""]

    page.type("#composer textarea", "Kindling, count from 1 to 999.")
    page.wait_for(".answer", "1, 2, 3")
    page.click("#composer button")
    page.wait_for(".assistant .muted", "Stopped.")
    assert "999" not in page.each(".answer")[1]
    page.click("#chat-clear")
    assert page.each(".message") == []


def test_a_burst_of_tokens_is_drawn_once_a_frame(page):
    """A layout for each token would freeze the page."""
    go_to(page, "chat")
    page.evaluate("""
        const event = (chunk) => `data: ${JSON.stringify(chunk)}\\n\\n`;
        const burst = event({ choices: [{ delta: { content: "word " } }] }).repeat(500) + "data: [DONE]\\n\\n";
        const realFetch = fetch;
        fetch = async (path, options) => (options.body ? new Response(burst) : realFetch(path, options));
        var changes = 0;
        new MutationObserver((records) => (changes += records.length))
            .observe(document.getElementById("messages"), { childList: true, subtree: true });
    """)
    page.type("#composer textarea", "Hello")
    page.wait_for(".answer", "word " * 500)
    assert page.evaluate("changes") < 50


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


def test_a_model_is_unloaded_and_loaded(page, server):
    go_to(page, "models")
    assert page.each(".model:first-child b") == [MODEL]
    for state, action in (("unloaded", "Load"), ("loaded", "Unload")):
        page.click(".model:first-child button:enabled")
        page.wait_for(".model:first-child button:enabled", action)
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


def test_a_model_is_downloaded(page, hub):
    go_to(page, "models")
    hub.store_gate.clear()
    page.type("#pull input", NAME)
    page.wait_for(".model:last-child", "downloading")
    hub.store_gate.set()
    page.wait_for(".model:last-child button:enabled", "Load")
    page.wait_for(".model:last-child", "qwen3.5")
    page.type("#pull input", MARKUP)
    wait_until(lambda: any(page.each(".problem")), lambda: "a bad name was not refused")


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
