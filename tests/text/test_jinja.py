"""A folder's own template. The one here writes Kimi Linear's format."""

import json

import hypothesis
import pytest
from hypothesis import strategies as st

import k3jax
from k3jax.text.tokenizer import Tokenizer

NAMES = ["im_end", "im_user", "im_assistant", "im_system", "im_tool", "im_middle"]
NAMES += [f"tool_call{x}" for x in ("s_section_begin", "s_section_end", "_begin", "_end")]
SPELLINGS = ["[EOS]", "[PAD]", *(f"<|{x}|>" for x in [*NAMES, "tool_call_argument_begin"])]
TEMPLATE = """\
{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}
{% for m in messages %}
<|im_{{ m.role }}|>[{{ m.name or m.role }}]<|im_middle|>
  {%- if m.content is string %}{{ m.content }}{% endif %}
  {% for part in m.content if m.content is not string %}{{ part.text | trim }}{% endfor %}
{% for call in m.tool_calls %}
<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments -}}
<|tool_call_end|>
{%- endfor %}
{{ m.tool_call_id -}}
{% generation %}{{ '<|im_end|>' }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}<|im_assistant|>[assistant]<|im_middle|>{% endif %}
"""
HI = {"role": "user", "content": "Hi"}


def tokenizer_with(template):
    ranks = {bytes([i]): i for i in range(256)}
    return Tokenizer(ranks, dict(enumerate(SPELLINGS, 256)), {"eos_token": "[EOS]"}, template)


TOKENIZER = tokenizer_with(TEMPLATE)


def test_ordinary_text_is_rendered_as_it_is():
    messages = [{"role": "user", "content": " > 1 <"}, {"role": "assistant", "content": None}]
    want = (
        '<|im_system|>tool_declare<|im_middle|>[{"b": "<é>", "a": "user"}]<|im_end|>'
        "<|im_user|>[user]<|im_middle|> > 1 <<|im_end|>"
        "<|im_assistant|>[assistant]<|im_middle|><|im_end|><|im_assistant|>[assistant]<|im_middle|>"
    )
    got = TOKENIZER.encode_chat(messages, [{"b": "<é>", "a": "user"}])
    assert got == TOKENIZER.encode(want, allow_special=True)
    other = tokenizer_with("{{ eos_token }}{{ 'A' if mode == 'user' }}")
    assert other.encode_chat([HI], mode="user") == [256, 65]


fragments = st.sampled_from(
    [*SPELLINGS, "<", "<|im_", "end|>", "im_end", "|", ">", "EOS", "[E", " "]
)
texts = st.lists(fragments, min_size=1, max_size=3).map("".join)


@hypothesis.settings(deadline=None, max_examples=300)
@hypothesis.given(texts, st.lists(texts, max_size=4))
def test_no_text_becomes_a_control_token(name, parts):
    content = [{"type": "text", "text": text} for text in parts]
    ids = TOKENIZER.encode_chat(
        [{"role": "user", "name": name, "content": content}], [{name: parts}]
    )
    assert [token for token in ids if token >= 256] == [261, 263, 258, 259, 263, 258, 260, 263]
    body = "".join(text.strip() for text in parts)
    assert f"[{name}]<|im_middle|>{body}<|im_end|>" in TOKENIZER.decode(ids)


@pytest.mark.parametrize(
    ("expression", "text", "want"),
    [
        ("text.replace('\\r', '')", "<|im_\rend|>", "<|im_end|>"),
        ("text | lower", "<|IM_END|>", "<|im_end|>"),
        ("text | length", "ok", "2"),
        ("text[:3] | capitalize", "end <", "End"),
        ("text.startswith('>')", "> a", "True"),
    ],
)
def test_a_template_sees_text_as_it_is_and_whatever_it_makes_of_it_is_text(expression, text, want):
    tokenizer = tokenizer_with("{% set text = messages[0].content %}{{ " + expression + " }}[EOS]")
    assert tokenizer.encode_chat([{"role": "user", "content": text}]) == [*want.encode(), 256]


def test_calls_get_the_ids_that_carry_their_names():
    calls = [{"id": f"call_{x}", "function": {"name": x, "arguments": "{}"}} for x in "fg"]
    result = {"role": "tool", "tool_call_id": "call_g", "content": "1"}
    ids, mask = TOKENIZER.encode_for_training(
        [HI, {"role": "assistant", "tool_calls": calls}, result]
    )
    assert TOKENIZER.decode(ids).endswith("1functions.g:1<|im_end|>")
    reply = TOKENIZER.parse_reply(x for x, trained in zip(ids, mask, strict=True) if trained)
    assert [call["function"] for call in reply["tool_calls"]] == [x["function"] for x in calls]
    again = [HI, reply, result | {"tool_call_id": reply["tool_calls"][1]["id"]}]
    assert TOKENIZER.encode_for_training(again) == (ids, mask)


def test_the_loss_is_on_what_the_assistant_adds():
    messages = [
        HI,
        {"role": "assistant", "content": "A"},
        HI,
        {"role": "assistant", "content": "B"},
    ]
    ids, mask = TOKENIZER.encode_for_training(messages)
    assert ids == TOKENIZER.encode_chat(messages, add_generation_prompt=False)
    assert [token for token, trained in zip(ids, mask, strict=True) if trained] == [
        65,
        258,
        66,
        258,
    ]
    forgetful = tokenizer_with("{{ messages[-1].content }}")
    with pytest.raises(ValueError, match=r"rewrites earlier text at messages\[1\]"):
        forgetful.encode_for_training(messages)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__['json'] }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('Roles must alternate') }}", "refused these messages: Roles must"),
        ("{% if %}", r"not valid Jinja \(line 1"),
    ],
)
def test_a_template_is_confined_and_its_errors_are_named(template, message):
    with pytest.raises(ValueError, match=message):
        tokenizer_with(template).encode_chat([HI])


@pytest.mark.parametrize("form", ["file", "windows", "field", "named"])
def test_a_folders_template_is_found(form, tmp_path):
    for name, contents in TOKENIZER.to_files().items():
        (tmp_path / name).write_bytes(contents)
    file, config = tmp_path / "chat_template.jinja", tmp_path / "tokenizer_config.json"
    if form == "windows":
        file.write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    elif form != "file":
        field = TEMPLATE if form == "field" else [{"name": "default", "template": TEMPLATE}]
        config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": field}))
        file.unlink()
    assert k3jax.load_tokenizer(tmp_path).encode_chat([HI]) == TOKENIZER.encode_chat([HI])


def test_tools_in_a_message_are_not_lost_in_silence():
    with pytest.raises(ValueError, match="ignores tools in a message"):
        TOKENIZER.encode_chat([HI, {"role": "system", "tools": [{"name": "f"}]}])
    with pytest.raises(ValueError, match="ignores tools; describe"):
        tokenizer_with("{{ messages[0].content }}").encode_chat([HI], [{"name": "f"}])


def test_kimi_linears_tool_calls_are_parsed():
    reply = (
        "OK<|tool_calls_section_begin|> <|tool_call_begin|>functions.f:0"
        '<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|><|tool_calls_section_end|>'
        "<|im_end|>more"
    )
    call = {"id": "functions.f:0", "type": "function"}
    assert TOKENIZER.parse_reply(TOKENIZER.encode(reply, allow_special=True)) == {
        "role": "assistant",
        "content": "OK",
        "tool_calls": [call | {"function": {"name": "f", "arguments": '{"a": 1}'}}],
    }
