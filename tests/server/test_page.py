"""The chat page, in Chromium."""

import json
import shutil

import pytest

from tests.server.clients import KEY, QUIET, eventually, tool

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'


@pytest.fixture
def page(server):
    api = pytest.importorskip("playwright.sync_api", reason="see docs/contributing.md")
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path, args=QUIET).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        yield page
        assert not errors


def say(page, text):
    page.fill("#input", text)
    page.press("#input", "Enter")


def test_a_conversation_with_a_call_shows_all_text_as_text(page):
    say(page, MARKUP)
    assert "API key" in page.text_content(".error")
    assert page.input_value("#input") == MARKUP

    says_markup = {"properties": {"html": {"const": MARKUP}}, "required": ["html"]}
    page.fill("#key", KEY)
    page.fill("#tools", json.dumps([tool("show", parameters=says_markup)]))
    page.fill("#temperature", "0")
    page.fill("#limit", "400")
    page.select_option("#choice", "required")
    page.click("#send")
    page.wait_for_selector(".usage")
    assert page.text_content(".user") == MARKUP
    assert page.text_content(".call") == "show " + json.dumps({"html": MARKUP})
    assert page.locator(".reasoning").last.text_content()
    assert page.text_content("#model") == "toy"

    page.select_option("#choice", "none")
    for _ in range(page.locator(".call").count()):
        page.wait_for_selector("#input[placeholder='The result of show']")
        say(page, MARKUP)
    usage = page.locator(".usage").nth(1).text_content()
    assert int(usage.split(", ")[1].split()[0]) > 500
    assert page.locator("#log :not(div)").count() == 0 and page.title() == "k3jax"


def test_reasoning_shows_as_it_streams_and_stop_frees_the_request(page, server):
    page.fill("#key", KEY)
    page.fill("#temperature", "0")
    page.fill("#limit", "15000")
    page.select_option("#choice", "none")
    say(page, "Hi")
    page.wait_for_selector(".reasoning:not(:empty)")
    assert page.text_content("#send") == "Stop"
    page.click("#send")
    eventually(lambda: not server.metric("k3jax_requests_running"))
    assert page.text_content("#send") == "Send" and not page.locator(".usage, .error").count()
