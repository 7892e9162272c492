import itertools
import json
import re

import hypothesis
import pytest
from hypothesis import strategies as st

from k3jax.text.tokenizer import byte_tokenizer

BYTES = byte_tokenizer()
HI = {"role": "user", "content": "Hi"}
many = hypothesis.settings(deadline=None, max_examples=300)


def ids_of(shorthand):
    """`<a>` and `</a>` are tags, and `$` ends the message."""
    text = re.sub(
        r"<(/?)([^<>]*)>", lambda m: f"<|{'close' if m[1] else 'open'}|>{m[2]}<|sep|>", shorthand
    )
    return BYTES.encode(text.replace("$", "<|end_of_msg|>"), allow_special=True)


def parse(groups, thinking=True, stop=()):
    """The result, once the deltas are seen to add up to it as a client would add them."""
    parser = BYTES.reply_parser(thinking, stop)
    deltas = [*(delta for group in groups for delta in parser.feed(group)), *parser.finish()]
    joined = {"role": "assistant", "content": ""} | ({"reasoning_content": ""} if thinking else {})
    for [(field, value)] in (delta.items() for delta in json.loads(json.dumps(deltas))):
        if field != "tool_calls":
            joined[field] += value
        elif "id" in value[0]:
            assert value[0].pop("index") == len(joined.setdefault(field, []))
            joined[field] += value
        else:
            call = joined[field][value[0]["index"]]
            call["function"]["arguments"] += value[0]["function"]["arguments"]
    assert joined == parser.message
    calls = joined.get("tool_calls", [])
    assert len({call["id"] for call in calls}) == len(calls)
    functions = [tuple(call["function"].values()) for call in calls]
    return joined.get("reasoning_content"), joined["content"], functions, parser.finish_reason


CALL = '</think><tools><call tool="f">'


@pytest.mark.parametrize(
    ("shorthand", "want"),
    [
        ("a</think><response> b\n</response></message>$c", ("a", " b\n", [], "stop")),
        ("Paris.</response></message>", ("Paris.", "Paris.", [], "stop")),
        ("a<response>b</message>c", ("a", "b", [], "stop")),
        ("a</think>b<odd>c[PAD]<think>d[EOS]e", ("a", "bcd", [], "stop")),
        (CALL + "x</call>y</tools>z$", ("", "z", [("f", "{}")], "tool_calls")),
        ('<call index="1"><argument key="a">x</argument></call>$', ("", "", [], "stop")),
        (
            '<call tool="&amp;quot;&quot;"><argument key="a">1<argument key="b" type="number">1e2'
            '</argument><argument key="c" type="number">NaN<call tool="g"></message>',
            ("", "", [('&quot;"', '{"a": "1", "b": 1e2, "c": "NaN"}'), ("g", "{}")], "tool_calls"),
        ),
        (CALL + '<json>{"a": 1,}</json>x</call>$', ("", "", [("f", '{"a": 1,}')], "tool_calls")),
        (CALL + '<argument key="a">rm -r /', ("", "", [("f", '{"a": "rm -r /')], "length")),
        (CALL + '<argument key="a">rm -r /$', ("", "", [("f", '{"a": "rm -r /')], "stop")),
        (CALL + '<argument key="a" type="number">12', ("", "", [("f", '{"a": ')], "length")),
    ],
)
def test_odd_turns(shorthand, want):
    assert parse([ids_of(shorthand)]) == want


def test_in_instruct_mode_nothing_is_reasoning():
    assert parse([ids_of("a<think>b</think>c</response>$")], False) == (None, "abc", [], "stop")


def test_only_what_is_unfinished_is_held_back():
    parser = BYTES.reply_parser(False, stop=["END"])
    shown = [[delta["content"] for delta in parser.feed([byte])] for byte in "éENxEND!".encode()]
    assert shown == [[], ["é"], [], [], ["ENx"], [], [], [], []]
    assert parser.finish_reason == "stop"
    assert parse([ids_of("END</think>EN")], stop=["END"]) == ("END", "EN", [], "length")


def test_a_turn_cut_after_any_token_leaks_no_markup_and_closes_no_call():
    ids = ids_of(
        'é</think><response>ü</response><tools><call tool="é"><argument key="1">2</argument>'
        '</call><call tool="ü"><argument key="3" type="array">[4]</argument></call></tools>'
        "</message>"
    )
    whole = parse([ids])
    assert whole == ("é", "ü", [("é", '{"1": "2"}'), ("ü", '{"3": [4]}')], "tool_calls")
    for length in range(len(ids)):
        reasoning, content, calls, reason = cut = parse([ids[:length]])
        assert cut == parse([token] for token in ids[:length])
        assert reasoning in ("", "\ufffd", "é") and content in ("", "\ufffd", "ü")
        assert all(want[1].startswith(got[1]) for got, want in zip(calls, whole[2], strict=False))
        closed = BYTES.decode(ids[:length]).count("<|close|>call<|sep|>")
        assert (sum(x.endswith("}") for _, x in calls), reason) == (closed, "length")


NAMES = ["think", "response", "tools", "call", 'call tool="f"', "argument", "json", "odd", ""]
NAMES += ['argument key="k"', 'argument key="n" type="object"']
pieces = st.one_of(
    st.sampled_from([ids_of(f"<{slash}{name}>") for name in NAMES for slash in ("", "/")]),
    st.sampled_from(["[" * 3000, "9" * 5000, '"\\', "{}", "ab", "😀"]).map(BYTES.encode),
    st.lists(st.integers(-2, 520) | st.integers(259, 261), max_size=4),
)


@many
@hypothesis.given(st.lists(pieces, max_size=25), st.booleans(), st.booleans(), st.data())
def test_any_ids_in_any_grouping_give_one_result(parts, thinking, ended, data):
    ids = [*itertools.chain(*parts), *ids_of("</message>" * ended)]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(ids)))))
    groups = [ids[a:b] for a, b in itertools.pairwise([0, *cuts, len(ids)])]
    _, _, calls, reason = whole = parse([ids], thinking, ["ba"])
    assert parse(groups, thinking, ["ba"]) == whole
    # Only the last call can be unfinished, and only a `json` element need not be JSON.
    all_closed = reason == "tool_calls" and ended and not {257, 258} & set(ids)
    for _, arguments in () if ids_of("<json>") in parts else calls if all_closed else calls[:-1]:
        assert isinstance(json.loads(arguments, parse_int=len), dict)


texts = st.lists(
    st.text(max_size=5) | st.sampled_from(["<|close|>", "<|sep|>", "&amp;", '"']), max_size=4
).map("".join)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
objects = st.dictionaries(texts, values, max_size=3)
functions = st.fixed_dictionaries(
    {
        "name": texts.filter(bool),
        "arguments": objects | objects.map(lambda x: json.dumps(x, indent=1)),
    }
)


@many
@hypothesis.given(texts, texts, st.lists(functions, max_size=3), st.booleans())
def test_render_parse_render_is_the_identity(reasoning, content, calls, thinking):
    def render(message):
        return BYTES.encode_chat([HI, message], thinking=thinking, add_generation_prompt=False)

    message = {"role": "assistant", "reasoning_content": reasoning, "content": content}
    ids = render(message | {"tool_calls": calls})
    parsed = BYTES.parse_reply(ids[len(BYTES.encode_chat([HI], thinking=thinking)) :], thinking)
    assert render(parsed) == ids
    assert parsed["content"] == content
    assert [json.loads(call["function"]["arguments"]) for call in parsed.get("tool_calls", [])] == [
        x if isinstance(x := call["arguments"], dict) else json.loads(x) for call in calls
    ]
