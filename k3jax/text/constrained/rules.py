"""The replies that `tool_choice` and `response_format` allow, as a grammar in llguidance's Lark."""

from collections.abc import Sequence

from k3jax.errors import UserError, require
from k3jax.text import xtml
from k3jax.text.constrained.content import content_rule
from k3jax.text.constrained.lark import Rules, naming
from k3jax.text.constrained.patterns import ANY_TEXT
from k3jax.text.constrained.values import ANY_SPACE, Values
from k3jax.text.constrained.xtml_arguments import XtmlArguments
from k3jax.text.grammar import Grammar
from k3jax.text.messages import Message, Segment, ToolChoice, read_tool_choice
from k3jax.text.vocabulary import Vocabulary

MOST_CALLS = 32
_SECTION = "<|tool_calls_section_begin|>"
_NO_OBJECT = "no object fits it"


def _parameters(rules: Rules, function: Message) -> Values:
    schema = function.get("parameters")
    schema = {"additionalProperties": False} if schema is None else schema
    return Values(rules, schema, function.get("strict") is True, ANY_SPACE)


def _json_arguments(rules: Rules, function: Message) -> str:
    with naming(lambda: f"{function['name']}'s parameters"):
        values = _parameters(rules, function)
        if not (lark := values.value([values.document.root, {"type": "object"}])):
            raise UserError(_NO_OBJECT)
    return lark


def _xtml_arguments(rules: Rules, function: Message) -> str:
    arguments = None

    def what() -> str:
        name = arguments and arguments.name
        return f"{function['name']}'s " + (f"parameter {name:.60}" if name else "parameters")

    with naming(what):
        arguments = XtmlArguments(rules, _parameters(rules, function))
        if not (lark := arguments.rule()):
            raise UserError("no value fits it" if arguments.name else _NO_OBJECT)
        return rules.named(lark)


def _xtml_calls(rules: Rules, functions: list[Message], most: int) -> str:
    index = rules.named(" | ".join(rules.ids([Segment(str(n + 1))]) for n in range(most)))
    calls = []
    for function in functions:
        *head, _, quote, sep = xtml.opening("call", {"tool": function["name"], "index": "1"})
        tag = f"{rules.ids(head)} {index} {rules.ids([quote, sep])}"
        calls.append(rules.named(f"{tag} {_xtml_arguments(rules, function)}"))
    call = rules.named(f"({' | '.join(calls)}) {rules.closing('call')}")
    return f"{rules.opening('tools')} {call}{{1,{most}}} {rules.closing('tools')}"


def _template_calls(rules: Rules, functions: list[Message], most: int) -> str:
    """As Kimi Linear writes them."""
    number, arguments = rules.named("/[0-9]{1,4}/", True), "<|tool_call_argument_begin|>"
    calls = [
        f"{rules.ids([Segment(f'functions.{function["name"]}:')])} {number} "
        f"{rules.special(arguments)} {_json_arguments(rules, function)}"
        for function in functions
    ]
    begin, end = rules.special("<|tool_call_begin|>"), rules.special("<|tool_call_end|>")
    call = rules.named(f"{begin} ({' | '.join(calls)}) {end}")
    last = rules.special("<|tool_calls_section_end|>")
    return f"{rules.special(_SECTION)} {call}{{1,{most}}} {last}"


def reply_grammar(
    vocabulary: Vocabulary,
    tools: Sequence[Message],
    thinking: bool,
    tool_choice: ToolChoice,
    response_format: Message | None,
    structured_outputs: Message | None,
    parallel_tool_calls: bool,
    written: str,
) -> Grammar | None:
    """See `Chat.reply_grammar`."""
    mode, allowed = read_tool_choice(tool_choice)
    functions = [tool["function"] for tool in tools] if mode != "none" else []
    functions = [x for x in functions if allowed is None or x["name"] in allowed]
    is_required = mode == "required"
    require(functions or not is_required, "tool_choice asks for a tool that was not declared.")
    rules, is_xtml = Rules(vocabulary), not vocabulary.chat_template
    content = content_rule(rules, response_format, structured_outputs, written)
    binds_calls = functions and (not parallel_tool_calls or any(x.get("strict") for x in functions))
    if mode == "auto" and allowed is None and not (content or binds_calls):
        return None

    thinking = thinking and is_xtml
    text = rules.named(ANY_TEXT, is_lexeme=True)
    thought = f"{text} {rules.closing('think')} {rules.opening('response')}" if thinking else ""
    after = rules.closing("response") if is_xtml else ""
    answers = [] if is_required else [f"{content or rules.named('/(?s:.+)/', True)} {after}"]
    if functions:
        write = _xtml_calls if is_xtml else _template_calls
        calls = write(rules, functions, MOST_CALLS if parallel_tool_calls else 1)
        lead = "" if content else f"{rules.named('/(?s:.+)/', True)}?"
        answers.append(f"{lead} {after} {calls}")
    start = f"{thought} ({' | '.join(answers)}) {rules.closing('message') if is_xtml else ''}"
    marker = vocabulary.special_ids.get(xtml.SEP if is_xtml else _SECTION, -1)
    # Reasoning is free text, and so is what precedes a required call. In XTML each is ended by a
    # closing and an opening tag, which have a marker each.
    free_texts = [thinking, is_required].count(True)
    markers = 2 * free_texts if is_xtml else free_texts
    return Grammar(rules.grammar(start), marker, markers, vocabulary.encode(written))
