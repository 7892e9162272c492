"""The chat page, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.clients import KEY, eventually, script, tool, turn

pytestmark = [pytest.mark.slow, pytest.mark.ci]

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'
CHAT = "**/v1/chat/completions"
expect.set_options(timeout=60_000)


@pytest.fixture
def locked(tab, server):
    tab.goto(server.url)
    return tab


@pytest.fixture
def page(locked):
    """With the key typed in, and so with Settings open."""
    locked.fill("#key", KEY)
    locked.fill("#temperature", "0")
    expect(locked.locator("#model")).to_have_text("toy")
    return locked


def say(page, text, field="#input"):
    page.fill(field, text)
    page.press(field, "Enter")


def exchange(page, action):
    """Waits for the reply to what `action` sends, and returns the messages that it sent."""
    replies = page.locator(".usage").count()
    with page.expect_request(CHAT) as sent:
        action()
    expect(page.locator(".usage")).to_have_count(replies + 1)
    expect(page.locator("#send")).to_have_text("Send")
    return sent.value.post_data_json["messages"]


def held(page):
    """The page's chat requests wait in this list, until the test lets them go on."""
    routes = []
    page.route(CHAT, lambda route: routes.append(route))
    return routes


def endless(page):
    page.fill("#limit", "15000")
    page.select_option("#choice", "none")
    say(page, "Hi")
    page.wait_for_selector(".reasoning:not(:empty)")


def test_a_conversation_with_a_call_shows_all_text_as_text(locked):
    page = locked
    say(page, MARKUP)
    assert "API key" in page.text_content(".error")
    assert page.input_value("#input") == MARKUP

    says_markup = {"properties": {"html": {"const": MARKUP}}, "required": ["html"]}
    page.fill("#key", KEY)
    page.fill("#tools", json.dumps([tool("show", parameters=says_markup)]))
    page.fill("#temperature", "0")
    page.fill("#limit", "400")
    page.select_option("#choice", "required")
    exchange(page, lambda: page.click("#send"))
    assert page.text_content(".user") == MARKUP and not page.locator(".error").count()
    assert page.text_content(".call") == "show " + json.dumps({"html": MARKUP})
    assert page.locator(".reasoning").last.text_content()
    assert page.text_content("#model") == "toy"

    page.select_option("#choice", "none")
    for _ in range(page.locator(".call").count()):
        say(page, MARKUP, "#result")
    usage = page.locator(".usage").nth(1).text_content()
    assert int(usage.split(", ")[1].split()[0]) > 500
    assert page.locator("#log :not(div)").count() == 0 and page.title() == "k3jax"


def test_reasoning_shows_as_it_streams_and_stop_frees_the_request_and_is_marked(page, server):
    endless(page)
    assert page.text_content("#send") == "Stop"
    page.click("#send")
    eventually(lambda: not server.metric("k3jax_requests_running"))
    expect(page.locator(".stopped")).to_be_visible()
    assert page.text_content("#send") == "Send" and not page.locator(".usage, .error").count()


def test_a_calls_result_has_its_own_field_even_with_no_tools_declared(page):
    routes = held(page)
    say(page, script(turn(weather={}, clock={}), turn("Cold.")))
    page.fill("#input", "And tomorrow?")
    expect(page.locator(".waiting")).to_be_visible()
    routes.pop().continue_()
    page.unroute(CHAT)
    expect(page.get_by_label("The model called weather. Type its result")).to_be_visible()
    page.click("#skip")
    expect(page.get_by_label("The model called clock")).to_be_visible()
    _, reply, result = exchange(page, lambda: say(page, "Noon.", "#result"))
    call_id = reply["tool_calls"][1]["id"]
    assert result == {"role": "tool", "tool_call_id": call_id, "content": "Noon."}
    assert page.input_value("#input") == "And tomorrow?" and page.is_hidden("#call")
    assert not page.locator(".waiting").count()


@pytest.mark.parametrize("skips", [True, False])
def test_a_question_is_never_taken_for_a_result(page, skips):
    exchange(page, lambda: say(page, script(turn(weather={}), turn("Fine."))))
    if skips:
        page.click("#skip")
        assert page.is_hidden("#call") and page.text_content("#send") == "Send"
    sent = exchange(page, lambda: say(page, "Never mind."))
    assert [x["role"] for x in sent] == ["user", "assistant", "user"]
    assert page.text_content(".skipped") == "You skipped the call of weather."


def test_a_question_outlasts_the_server_and_so_does_what_was_typed_since(page):
    routes = held(page)
    say(page, "A long question")
    page.type("#input", "x")
    routes.pop().abort("connectionrefused")
    expect(page.locator(".error")).to_contain_text("Check that it is running")
    assert page.input_value("#input") == "A long question\nx"


def test_a_failed_question_leaves_a_call_open(page):
    exchange(page, lambda: say(page, script(turn(weather={}))))
    page.fill("#result", "Snow.")
    page.route(CHAT, lambda route: route.abort())
    say(page, "Never mind.")
    expect(page.locator(".error")).to_be_visible()
    assert page.is_visible("#call") and not page.locator(".skipped").count()
    assert (page.input_value("#result"), page.input_value("#input")) == ("Snow.", "Never mind.")


def test_what_came_of_a_broken_reply_stays(page):
    chunk = json.dumps({"choices": [{"delta": {"content": "Half"}}]})
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {chunk}\n\n"))
    say(page, "Tell me")
    expect(page.locator(".error")).to_contain_text("connection was lost")
    assert (page.text_content(".user"), page.text_content(".content")) == ("Tell me", "Half")
    assert page.is_visible(".stopped") and page.input_value("#input") == "Tell me"


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(page):
    asked = script(turn("One.", "Hm.", weather={}), turn("Two."))
    page.fill("#system", "Be brief.")
    exchange(page, lambda: say(page, asked))
    page.fill("#input", "A draft")
    before = page.inner_html("#log")
    page.reload()
    assert (page.inner_html("#log"), page.input_value("#input")) == (before, "A draft")
    assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.fill("#key", KEY)
    sent = exchange(page, lambda: say(page, "Snow.", "#result"))
    assert [x["content"] for x in sent] == ["Be brief.", asked, "One.", "Snow."]
    page.click("#clear")
    page.reload()
    assert not page.inner_html("#log")


def test_a_reload_during_a_reply_keeps_the_question(page):
    endless(page)
    page.reload()
    assert "Hi" in (*page.locator(".user").all_text_contents(), page.input_value("#input"))


def test_replies_and_errors_show_on_a_small_screen_with_settings_open(page):
    page.set_viewport_size({"width": 375, "height": 553})
    exchange(page, lambda: say(page, script(turn("A reply.", weather={}))))
    assert page.get_attribute("#settings", "open") is not None
    for shown in (".content", ".usage", "#skip", "#send"):
        expect(page.locator(shown)).to_be_in_viewport(ratio=0.99)
    page.set_viewport_size({"width": 375, "height": 360})  # As with a keyboard.
    for shown in (".usage", "#send"):
        expect(page.locator(shown)).to_be_in_viewport(ratio=0.99)
    page.set_viewport_size({"width": 375, "height": 553})
    page.fill("#tools", "{")
    say(page, "Again")
    expect(page.locator(".error")).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") == 375


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"status": 502, "body": "<html>Bad Gateway</html>"}, "proxy in front of it, answered 502"),
        ({"status": 200, "body": ": hello\n\n"}, "connection was lost"),
    ],
)
def test_a_failure_says_its_cause_and_is_cleared_by_the_next_try(page, answer, words):
    page.route(CHAT, lambda route: route.fulfill(**answer), times=2)
    say(page, script(turn("Back.")))
    for _ in range(2):
        expect(page.locator(".error")).to_contain_text([words])
        assert "send again" in page.text_content(".error")
        page.press("#input", "Enter")
    expect(page.locator(".content")).to_have_text("Back.")
    assert not page.locator(".error").count() and page.locator(".user").count() == 1


def test_the_advice_on_a_full_context_can_be_followed(page):
    exchange(page, lambda: say(page, "a" * 400 + script(turn("One."))))
    page.fill("#limit", "15700")
    say(page, script(turn("Two.")))
    expect(page.locator(".error")).to_contain_text("context of 16,384 tokens")
    assert "lower Most tokens under Settings, or press New chat" in page.text_content(".error")
    page.click("#clear")
    exchange(page, lambda: page.click("#send"))
    assert page.text_content(".content") == "Two."


def test_a_double_click_sends_once_and_stops_nothing(page):
    page.fill("#input", script(turn("Whole.")))
    exchange(page, lambda: page.dblclick("#send", delay=20))
    assert page.locator(".content").all_text_contents() == ["Whole."]


def test_each_text_runs_in_its_own_direction(page):
    exchange(page, lambda: say(page, "مرحبا! " + script(turn("أهلا K3!", "Greet."))))
    page.fill("#input", "نعم")
    direction = "node => getComputedStyle(node).direction"
    got = [
        page.locator(x).evaluate(direction) for x in (".user", ".reasoning", ".content", "#input")
    ]
    assert got == ["rtl", "ltr", "rtl", "rtl"]


def test_the_log_follows_a_reply_only_for_a_reader_at_its_end(page):
    gap = "log => log.scrollHeight - log.scrollTop - log.clientHeight"
    exchange(page, lambda: say(page, script(turn("line\n" * 40))))
    assert (
        page.locator("#log").evaluate(gap) < 2 < page.locator("#log").evaluate("x => x.scrollTop")
    )
    routes = held(page)
    say(page, "More")
    page.locator("#log").evaluate("log => log.scrollTop = 30")
    routes.pop().continue_()
    expect(page.locator(".usage")).to_have_count(2)
    expect(page.locator("#send")).to_have_text("Send")
    assert page.locator("#log").evaluate("log => log.scrollTop") == 30


def test_an_empty_page_offers_an_example(page):
    page.fill("#limit", "2")
    page.click("#example")
    [sent] = exchange(page, lambda: page.press("#input", "Enter"))
    assert sent["content"] == page.text_content("#example") and page.is_hidden("#example")
    page.click("#clear")
    assert page.is_visible("#example")


def test_a_burst_of_tokens_is_drawn_together(page):
    chunk = json.dumps({"choices": [{"delta": {"content": "word "}}]})
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {chunk}\n\n" * 3000))
    say(page, "Tell me")
    expect(page.locator(".content")).to_have_text("word " * 3000)
    # Each drawing appends a node.
    assert page.locator(".content").evaluate("node => node.childNodes.length") < 100
