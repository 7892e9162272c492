"""The body of a chat request, checked as Moonshot's API checks it.

These models only check the messages, tools and formats. The prompt is made from the JSON itself,
so that nothing in it is filled in or reordered.
"""

import json
from typing import Annotated, Literal, Self, cast

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from k3jax.errors import UserError, require
from k3jax.inference.requests import MOST_TOP_LOGPROBS, ContextExceeded
from k3jax.server.bodies import LARGEST_INT32, SamplingBody, Stops, stop_limits
from k3jax.server.config import Served
from k3jax.server.fields import Fault, Fields, Items, Json, Whole, between, must, shown
from k3jax.text.messages import check_conversation, image_parts

MOST_SCHEMA_BYTES = 2**17
MOST_TOOLS = 1024
_TOOL_NAME = "[A-Za-z_][A-Za-z0-9_-]{0,255}"
# A message's keys that other servers would put in the prompt. Any other unknown key is dropped.
_REFUSED_IN_MESSAGES = {
    "function_call": "use tool_calls",
    "prefix": 'use "partial": true',
    "audio": "leave it out",
}


def _check_size(schema: Json) -> Json:
    if len(json.dumps(schema, separators=(",", ":"))) > MOST_SCHEMA_BYTES:
        raise Fault(f"is longer than the {MOST_SCHEMA_BYTES:,} bytes that a schema may have.")
    return schema


Schema = Annotated[dict, AfterValidator(_check_size)]
TokenLimit = Annotated[Whole, between(1, LARGEST_INT32)]


class Function(Fields):
    name: Annotated[str, Field(pattern=f"^{_TOOL_NAME}$"), must(f"match {_TOOL_NAME}")]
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


class ChatMessage(Fields):
    """What the server asks of a message, beyond the shape that `check_conversation` has checked."""

    role: str
    content: str | list[Json] = ""
    tools: Items[Tool] | None = None
    tool_call_id: object = None  # Only a tool message's is read.
    partial: bool = False

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        if value and key in _REFUSED_IN_MESSAGES:
            raise Fault(f"has {key}, which this server does not take; {_REFUSED_IN_MESSAGES[key]}.")

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if self.tools is not None and (self.role != "system" or self.content):
            raise Fault("has tools, which can be only in a system message with no content.")
        if self.role == "tool" and not (self.tool_call_id and isinstance(self.tool_call_id, str)):
            raise Fault("needs, as text, the tool_call_id of the call that it answers.")
        if image_parts([{"content": self.content}]):
            if not cast(Served, info.context).model:
                raise Fault("holds an image, and this model reads only text.")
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


class ChatBody(SamplingBody):
    messages: Items[ChatMessage]
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool,
        must("be auto, none, required or a named function"),
    ] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    thinking: Thinking = Thinking()
    reasoning_effort: Literal["none", "low", "medium", "high", "max"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    stop: Annotated[Stops, stop_limits(5, 32)] = Field(default_factory=list)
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
        check_conversation(messages, None)
        return messages

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs logprobs to be true.")
        for number, message in enumerate(self.messages):
            if message.partial and (message.role != "assistant" or number < len(self.messages) - 1):
                only = "only a last message of the assistant's can be partial"
                raise UserError(f"messages[{number}]: {only}.")
        tools = [*self.tools, *(tool for x in self.messages for tool in x.tools or ())]
        require(len(tools) <= MOST_TOOLS, f"At most {MOST_TOOLS:,} tools can be declared.")
        names: set[str] = set()
        for name in (tool.function.name for tool in tools):
            require(name not in names, f"The tool {name} is declared twice; keep one.")
            names.add(name)
        if self.tool_choice == "required":
            require(names, "tool_choice is required, but no tool is declared.")
        elif isinstance(self.tool_choice, NamedTool):
            name = self.tool_choice.function.name
            require(name in names, f"tool_choice names {shown(name)}, which is not declared.")
        return self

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

    def effort(self, known: tuple[str, ...]) -> str:
        """For a request that `thinks`, in the same order."""
        reasoning = None if self.reasoning_effort == "none" else self.reasoning_effort
        given = (self.thinking.effort, reasoning, self.chat_template_kwargs.thinking_effort)
        effort = next((x for x in given if x is not None), "max")
        name = "reasoning_effort" if effort is reasoning else "The effort"
        require(effort in known, f"{name} must be {' or '.join(known)}, not {effort!r:.60}.")
        return effort

    def with_strict_sampling(self, thinking: bool) -> Self:
        """Holds it to the values that Moonshot's API takes. The first of each is the default."""
        allowed = {
            "temperature": (1.0, 0.6, 0.0) if thinking else (0.6,),
            "top_p": (0.95,),
            "presence_penalty": (0.0,),
            "frequency_penalty": (0.0,),
            "n": (1,),
        }
        defaults = {}
        for name, values in allowed.items():
            if name not in self.model_fields_set:
                defaults[name] = values[0]
            elif getattr(self, name) not in values:
                choices = " or ".join(map(str, values))
                raise UserError(f"This server takes only a {name} of {choices}.")
        return self.model_copy(update=defaults)
