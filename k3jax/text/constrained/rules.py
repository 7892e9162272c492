"""The replies that `tool_choice` and `response_format` allow, as a grammar in llguidance's Lark."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from k3jax.errors import UserError, require
from k3jax.text import xtml
from k3jax.text.chat import Chat
from k3jax.text.constrained import schemas
from k3jax.text.grammar import Grammar
from k3jax.text.messages import Message, Segment

MOST_CALLS = 32
MOST_BYTES = 2**22  # Of a grammar, which can be far larger than its schemas.
_SECTION = "<|tool_calls_section_begin|>"
_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}


class _Rules:
    def __init__(self, chat: Chat):
        self._chat, self._size = chat, 0
        self._names: dict[str, str] = {}
        self.lines = [f"TEXT: {schemas.ANY_TEXT}"]
        self.needed: list[list[int]] = []

    def encode(self, segments: Sequence[Segment]) -> list[int]:
        return [token for x in segments for token in self._chat.encode(x.text, x.special)]

    def named(self, body: str, is_lexeme: bool = False) -> str:
        if body not in self._names:
            self._names[body] = f"{'T' if is_lexeme else 'r'}{len(self._names)}"
            self.lines.append(f"{self._names[body]}: {body}")
            self._size += len(body)
            require(
                self._size <= MOST_BYTES,
                "These schemas are too large to enforce; declare fewer tools, or simplify them.",
            )
        return self._names[body]

    def ids(self, segments: Sequence[Segment]) -> str:
        """Markup is given as ids, so that it is split just as it will be in the next prompt."""
        return " ".join(f"<[{i}]>" for i in self.encode(segments))

    def opening(self, name: str, /, **attributes: str) -> str:
        return self.ids(xtml.opening(name, attributes))

    def closing(self, name: str) -> str:
        return self.ids(xtml.closing(name))

    def special(self, spelling: str) -> str:
        require(
            spelling in self._chat.special_ids,
            f"This model's tokenizer has no {spelling}, so tool calls cannot be enforced.",
        )
        return self.ids([Segment(spelling, True)])


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The schema of {what} cannot be enforced ({error}); mend or simplify it."
        ) from None


def _parameters(function: Message) -> Message:
    schema = function.get("parameters") or _NO_PARAMETERS
    kind = schema.get("type", "object")
    require(
        "object" in (kind if isinstance(kind, list) else [kind]),
        f"The schema of {function['name']}'s parameters must have the type object.",
    )
    return schema


def _whole_object(rules: _Rules, function: Message) -> str:
    schema, strict = _parameters(function) | {"type": "object"}, function.get("strict") is True
    with _naming(f"{function['name']}'s parameters"):
        if fault := schemas.fault_in(lark := schemas.json_rule(schema, strict)):
            require(not strict, fault)
            lark = schemas.json_rule({"type": "object"}, strict)
    return rules.named(lark)


def _xtml_arguments(rules: _Rules, function: Message) -> str:
    """Each at most once, in any order, and all the required ones."""
    root, strict = _parameters(function), function.get("strict") is True
    if (properties := schemas.properties_of(root)) is None:
        whole = _whole_object(rules, function)
        return f"{rules.opening('json', type='object')} {whole} {rules.closing('json')}"
    name, required = f"p{len(rules.lines)}", len(set(root.get("required", [])))
    choices = [f'"" %if is_ones([0:{required}])' if required else '""']
    for bit, (key, schema) in enumerate(properties.items()):
        with _naming(f"{function['name']}'s parameter {key:.60}"):
            ways, spellings = [], schemas.spellings(schema, root, strict)
        for kind, lark in spellings:
            tag = xtml.opening("argument", {"key": key, "type": kind})
            ways.append(f"{rules.ids(tag)} {rules.named(lark, is_lexeme=kind == 'string')}")
            rules.needed += [rules.encode(tag)] * (bit < required)
        argument = rules.named(f"({' | '.join(ways)}) {rules.closing('argument')}")
        choices.append(f"{argument} {name}::set_bit({bit}) %if bit_clear({bit})")
    if not properties:
        return ""
    rules.lines.append(f"{name}::_ : " + "\n  | ".join(choices))
    return f"{name}::0x0"


def _xtml_calls(rules: _Rules, functions: list[Message], most: int) -> str:
    index = rules.named(" | ".join(rules.ids([Segment(str(n + 1))]) for n in range(most)))
    calls = []
    for function in functions:
        *head, _, quote, sep = xtml.opening("call", {"tool": function["name"], "index": "1"})
        tag = f"{rules.ids(head)} {index} {rules.ids([quote, sep])}"
        calls.append(rules.named(f"{tag} {_xtml_arguments(rules, function)}"))
    call = rules.named(f"({' | '.join(calls)}) {rules.closing('call')}")
    return f"{rules.opening('tools')} {call}{{1,{most}}} {rules.closing('tools')}"


def _template_calls(rules: _Rules, functions: list[Message], most: int) -> str:
    """As Kimi Linear writes them."""
    number, arguments = rules.named("/[0-9]{1,4}/", True), "<|tool_call_argument_begin|>"
    calls = [
        f"{rules.ids([Segment(f'functions.{function["name"]}:')])} {number} "
        f"{rules.special(arguments)} {_whole_object(rules, function)}"
        for function in functions
    ]
    begin, end = rules.special("<|tool_call_begin|>"), rules.special("<|tool_call_end|>")
    call = rules.named(f"{begin} ({' | '.join(calls)}) {end}")
    last = rules.special("<|tool_calls_section_end|>")
    return f"{rules.special(_SECTION)} {call}{{1,{most}}} {last}"


def _content(rules: _Rules, response_format: Message | None) -> str | None:
    """Without `strict`, only an object is promised."""
    kind = (response_format or {}).get("type")
    if response_format is None or kind not in ("json_object", "json_schema"):
        return None
    described = response_format.get("json_schema") if kind == "json_schema" else None
    is_strict = described and described.get("strict") is not False
    schema = described["schema"] if described and is_strict else {"type": "object"}
    return rules.named(schemas.json_rule(schema, strict=True))


def reply_grammar(
    chat: Chat,
    tools: Sequence[Message],
    thinking: bool,
    tool_choice: Any,
    response_format: Message | None,
    parallel_tool_calls: bool,
    written: str,
) -> Grammar | None:
    """See `Chat.reply_grammar`."""
    functions = [tool["function"] for tool in tools] if tool_choice != "none" else []
    is_required = tool_choice == "required" or isinstance(tool_choice, dict)
    if isinstance(tool_choice, dict):
        functions = [x for x in functions if x["name"] == tool_choice["function"]["name"]]
    require(functions or not is_required, "tool_choice asks for a tool that was not declared.")
    rules, is_xtml = _Rules(chat), not chat.chat_template
    content = None if is_required else _content(rules, response_format)
    binds_calls = functions and (not parallel_tool_calls or any(x.get("strict") for x in functions))
    if not (is_required or content or binds_calls or tool_choice == "none"):
        return None

    thinking = thinking and is_xtml
    thought = f"TEXT {rules.closing('think')} {rules.opening('response')}" if thinking else ""
    after = rules.closing("response") if is_xtml else ""
    answers = [] if is_required else [f"{content or rules.named('/(?s:.+)/', True)} {after}"]
    if functions:
        write = _xtml_calls if is_xtml else _template_calls
        calls = write(rules, functions, MOST_CALLS if parallel_tool_calls else 1)
        lead = "" if content else f"{rules.named('/(?s:.+)/', True)}?"
        answers.append(f"{lead} {after} {calls}")
    start = (
        f"start: {thought} ({' | '.join(answers)}) {rules.closing('message') if is_xtml else ''}"
    )
    marker = chat.special_ids.get(xtml.SEP if is_xtml else _SECTION, -1)
    markers = 2 * (thinking + is_required) if is_xtml else int(is_required)
    lark = "\n".join([start, *rules.lines])
    return Grammar(lark, marker, markers, chat.encode(written), rules.needed)
