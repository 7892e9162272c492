"""The body of a chat request.

These models only check the messages, tools and formats. The prompt is made from the JSON itself,
so that nothing in it is filled in or reordered.
"""

from typing import Annotated, Literal, Self, cast

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from k3jax.errors import UserError, require
from k3jax.inference.requests import MOST_TOP_LOGPROBS, ContextExceeded
from k3jax.server.bodies import LARGEST_INT32, ChoicesBody, Schema
from k3jax.server.config import Served
from k3jax.server.fields import Fault, Fields, Items, Json, Whole, between, must, shown
from k3jax.text.messages import (
    ToolChoice,
    check_conversation,
    image_parts,
    read_tool_choice,
    text_of,
)

MOST_TOOLS = 1024
_TOOL_NAME = "[A-Za-z0-9_.-]{1,256}"
# Other providers' efforts, each with the one that stands in for it where the model lacks it.
_NEAREST_EFFORT = {"minimal": "low", "medium": "high", "xhigh": "max"}
# A message's keys that other servers would put in the prompt. Any other unknown key is dropped.
_REFUSED_IN_MESSAGES = {
    "function_call": "use tool_calls",
    "prefix": 'use "partial": true',
    "audio": "leave it out",
}


TokenLimit = Annotated[Whole, between(1, LARGEST_INT32)]
ToolName = Annotated[str, Field(pattern=f"^{_TOOL_NAME}$"), must(f"match {_TOOL_NAME}")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def check_sees_images(info: ValidationInfo) -> None:
    if not cast(Served, info.context).model:
        raise Fault("holds an image, and this model reads only text.")


class SentBack(Fields, extra="ignore"):
    """A part of a conversation in another protocol.

    Clients send back many keys that are no part of the prompt, such as `id` and `cache_control`.
    A chat's own keys are refused, since a part of the prompt would be dropped with them.
    """

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        if value and key in ("tool_calls", "reasoning_content", "reasoning", "tools", "partial"):
            raise Fault(f"has {key}, which only a chat's message takes; see docs/agent-apis.md.")


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def as_content(parts: list[Json]) -> str | list[Json]:
    """One text alone is given plain, which a model's own template may render differently."""
    is_plain = len(parts) < 2 and not image_parts([{"content": parts}])
    return text_of(parts) if is_plain else parts


def _with_system_role(message: object) -> object:
    is_developers = isinstance(message, dict) and message.get("role") == "developer"
    return cast(Json, message) | {"role": "system"} if is_developers else message


class Function(Fields):
    name: ToolName
    strict: bool = False
    parameters: Schema | None = None

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        """Any other, such as `description`, is shown to the model as it is."""
        require(key != "input_schema", "A function's schema goes in its parameters.")


class Tool(Fields):
    type: Literal["function"]
    function: Function
    cache_control: object = None  # Has no effect.

    @model_validator(mode="before")
    @classmethod
    def _check_shape(cls, tool: object) -> object:
        match tool:
            case {"type": "function", "function": dict()}:
                return tool
        raise Fault('must be like {"type": "function", "function": {...}}.')


class FunctionName(Fields, extra="ignore"):
    name: str


class NamedTool(Fields, extra="ignore"):
    type: Literal["function"]
    function: FunctionName


def _as_named_tool(tool: object) -> object:
    match tool:
        case {"type": "function", "name": name}:
            return named_tool(name)
    return tool


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[NamedTool, BeforeValidator(_as_named_tool)]]


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, choice: object) -> object:
        """The Responses API spells it flat, and smg passes on only that spelling."""
        match choice:
            case {"type": kind, **rest} if "tools" in rest:
                return {"type": kind, "allowed_tools": rest}
        return choice


class ChatMessage(Fields):
    """What the server asks of a message, beyond the shape that `check_conversation` has checked."""

    role: str
    content: str | list[Json] = ""
    tools: Items[Tool] | None = None
    tool_calls: object = None
    tool_call_id: object = None  # Only a tool message's is read.
    partial: bool = False

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        if value and key in _REFUSED_IN_MESSAGES:
            raise Fault(f"has {key}, which this server does not take; {_REFUSED_IN_MESSAGES[key]}.")

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if self.tools is not None and (self.role not in ("system", "developer") or self.content):
            raise Fault("has tools, which can be only in a system message with no content.")
        if self.role == "tool" and not (self.tool_call_id and isinstance(self.tool_call_id, str)):
            raise Fault("needs, as text, the tool_call_id of the call that it answers.")
        if image_parts([{"content": self.content}]):
            check_sees_images(info)
            if self.role not in ("user", "tool"):
                raise Fault("holds an image, which only a user's or a tool's message can.")
        return self


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    schema_: Schema | None = Field(None, alias="schema")  # Pydantic has a use for the bare name.
    strict: bool = True


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        named = self.json_schema
        if self.type != "json_schema":
            require(not named, f"A response_format of type {self.type} does not take json_schema.")
        else:
            require(
                named and named.name and named.schema_ is not None,
                "response_format.json_schema must be an object with a name and a schema.",
            )
        return self


class Thinking(Fields):
    type: Literal["enabled", "disabled"] | None = None
    effort: str | None = None
    keep: Literal["all"] = "all"

    @model_validator(mode="before")
    @classmethod
    def _drop_the_rest_if_disabled(cls, thinking: object) -> object:
        is_disabled = isinstance(thinking, dict) and thinking.get("type") == "disabled"
        return {"type": "disabled"} if is_disabled else thinking


class TemplateOptions(Fields):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    thinking_effort: str | None = None
    preserve_thinking: bool = True  # Has no effect, as at Moonshot.


class ChatBody(ChoicesBody):
    messages: Items[ChatMessage]
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool | AllowedChoice,
        must("be auto, none, required, a named function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    thinking: Thinking = Thinking()
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: Annotated[Whole, between(0, MOST_TOP_LOGPROBS)] = 0

    @field_validator("messages", mode="before")
    @classmethod
    def _check_conversation(cls, messages: object, info: ValidationInfo) -> object:
        served = cast(Served, info.context)
        if not (isinstance(messages, list) and messages):
            raise Fault("must be a list of at least one message.")
        if len(messages) > served.context // 2:
            cause = f"{len(messages):,} messages exceed it; send fewer."
            raise ContextExceeded(served.context, cause)
        check_conversation(list(map(_with_system_role, messages)), None)
        return messages

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs logprobs to be true.")
        for number, message in enumerate(self.messages):
            if message.partial and (message.role != "assistant" or number < len(self.messages) - 1):
                only = "only a last message of the assistant's can be partial"
                raise UserError(f"messages[{number}]: {only}.")
        if self.continue_final_message:
            require(
                self.messages[-1].role == "assistant" and not self.add_generation_prompt,
                "continue_final_message needs a last message of the assistant's, and no "
                "add_generation_prompt.",
            )
        last = self.messages[-1]
        require(
            not (last.tool_calls and (last.partial or self.continue_final_message)),
            "A message with tool_calls cannot be continued; send their results.",
        )
        tools = self.declared_tools
        require(len(tools) <= MOST_TOOLS, f"At most {MOST_TOOLS:,} tools can be declared.")
        names: set[str] = set()
        for name in (tool.function.name for tool in tools):
            require(name not in names, f"The tool {name} is declared twice; keep one.")
            names.add(name)
        mode, allowed = read_tool_choice(self.choice)
        for name in allowed or ():
            require(name in names, f"tool_choice names {shown(name)}, which is not declared.")
        if mode == "required":
            require(names, "tool_choice is required, but no tool is declared.")
            require(allowed != [], "tool_choice is required, but allows no tool.")
        return self

    @property
    def declared_tools(self) -> list[Tool]:
        return [*self.tools, *(tool for x in self.messages for tool in x.tools or ())]

    @property
    def choice(self) -> ToolChoice:
        given = self.tool_choice
        return given if isinstance(given, str) else given.model_dump()

    @property
    def is_partial(self) -> bool:
        return self.continue_final_message or self.messages[-1].partial

    def as_rendered(self, messages: list[Json]) -> list[Json]:
        """The JSON of its messages, with other providers' spellings turned into Moonshot's."""
        *earlier, last = (cast(Json, _with_system_role(x)) for x in messages)
        return [*earlier, last | {"partial": True} if self.is_partial else last]

    def thinks(self, by_default: bool) -> bool:
        """Clients have three ways to say so. The first that is given decides."""
        own, template = self.thinking, self.chat_template_kwargs
        if own.type or own.effort is not None:
            return own.type != "disabled"
        if self.reasoning_effort:
            return self.reasoning_effort != "none"
        for switch in (template.thinking, template.enable_thinking):
            if switch is not None:
                return switch
        return template.thinking_effort is not None or by_default

    def effort(self, known: tuple[str, ...], is_strict: bool) -> str:
        """For a request that `thinks`, in the same order."""
        reasoning = None if self.reasoning_effort == "none" else self.reasoning_effort
        given = (self.thinking.effort, reasoning, self.chat_template_kwargs.thinking_effort)
        effort = next((x for x in given if x is not None), "max")
        taken = ({} if is_strict else _NEAREST_EFFORT) | {x: x for x in known}
        require(effort in taken, f"The effort must be {' or '.join(taken)}, not {effort!r:.60}.")
        return taken[effort]
