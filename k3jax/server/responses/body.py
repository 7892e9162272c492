"""The body of a request in OpenAI's Responses API."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from k3jax.errors import require
from k3jax.server.bodies import SamplingBody, Schema, Source, Stops, StreamOptions
from k3jax.server.chat_body import Effort, SentBack, TokenLimit, ToolName, check_sees_images
from k3jax.server.fields import (
    OR_TEXT,
    ChosenBy,
    Fault,
    Fields,
    Items,
    Json,
    NonEmpty,
    OrderedFields,
    Whole,
    only_if,
)

STATELESS = "This server keeps no state; send the whole conversation as input each time."
_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background", "context_management")
_BY_TYPE = ChosenBy("type")


class Text(SentBack):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.text}


class Refusal(SentBack):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.refusal}


class Picture(SentBack):
    type: Literal["input_image"]
    image_url: str | None = None

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        check_sees_images(info)
        if not self.image_url:
            raise Fault("needs a data URL as its image_url, since this server stores no files.")
        return self

    def as_part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


Content = Annotated[Items[Annotated[Text | Refusal | Picture, _BY_TYPE]], OR_TEXT]


class Tool(OrderedFields):
    name: ToolName
    description: str | None = None
    defer_loading: Literal[False] = False
    allowed_callers: list[Literal["direct"]] | None = None

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        if key == "function":
            raise Fault('must be like {"type": "function", "name": ...} on this route.')
        super().other_key(key, value, known)


class FunctionTool(Tool):
    type: Literal["function"]
    parameters: Schema | None = None
    strict: bool | None = None
    output_schema: Schema | None = None


class AnyText(Fields):
    type: Literal["text"]


class InputGrammar(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: Source


class CustomTool(Tool):
    """Its input is free text."""

    type: Literal["custom"]
    format: Annotated[AnyText | InputGrammar, _BY_TYPE] | None = None


class Namespace(Tool):
    type: Literal["namespace"]
    tools: Items[Annotated[FunctionTool | CustomTool, _BY_TYPE]]


_NOT_HOSTED = (
    "; this server has none of OpenAI's tools, so leave it out "
    '(for Codex\'s search, set web_search = "disabled")'
)
Tools = Items[Annotated[FunctionTool | CustomTool | Namespace, ChosenBy("type", mend=_NOT_HOSTED)]]


class Message(SentBack):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.role != "user" and any(isinstance(x, Picture) for x in self.content):
            raise Fault("holds an image, which only a user's message or a call's output can.")
        return self


class Reasoning(SentBack):
    type: Literal["reasoning"]
    content: Items[Text] = Field(default_factory=list)
    encrypted_content: str = ""
    summary: Items[Text] = Field(default_factory=list)


class Call(SentBack):
    call_id: str
    name: NonEmpty
    namespace: str | None = None


class FunctionCall(Call):
    type: Literal["function_call"]
    arguments: str


class CustomCall(Call):
    type: Literal["custom_tool_call"]
    input: str


class CallOutput(SentBack):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: NonEmpty
    output: Content


class MoreTools(SentBack):
    type: Literal["additional_tools"]
    tools: Tools


def _refuse_reference(item: object) -> object:
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise Fault(f"refers to a stored item. {STATELESS}")
    return item


InputItem = Annotated[
    Message | Reasoning | FunctionCall | CustomCall | CallOutput | MoreTools,
    ChosenBy("type", "message"),
    BeforeValidator(_refuse_reference),
]


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        Tool.other_key(key, value, known)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class Mode(Fields):
    """A `tool_choice` that is one word."""

    type: Literal["auto", "none", "required"]


class ReasoningOptions(Fields):
    effort: Effort | None = None
    context: Literal["auto", "all_turns"] = "auto"
    summary: str | None = None  # The reasoning itself is sent, so none is made.
    generate_summary: str | None = None


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: NonEmpty = "output"
    description: str = ""
    schema_: Schema = Field(alias="schema")
    strict: bool = True


class TextOptions(Fields):
    format: Annotated[PlainFormat | SchemaFormat, _BY_TYPE] | None = None
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(SamplingBody):
    OWN_NAMES: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
        **dict.fromkeys(("thinking", "reasoning_effort"), "reasoning.effort"),
        "messages": "input",
        "response_format": "text.format",
        "system": "instructions",
    }
    input: Annotated[
        Items[InputItem],
        BeforeValidator(lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x),
    ] = Field(default_factory=list)
    instructions: str = ""
    max_output_tokens: TokenLimit | None = None
    stop: Stops = Field(default_factory=list)
    tools: Tools = Field(default_factory=list)
    tool_choice: (
        Annotated[
            Mode | NamedTool | AllowedTools,
            _BY_TYPE,
            BeforeValidator(lambda x: {"type": x} if isinstance(x, str) else x),
        ]
        | None
    ) = None
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: Annotated[
        Items[str],
        only_if(
            lambda x: "message.output_text.logprobs" not in x,
            "leave out logprobs, which only /v1/chat/completions gives",
        ),
    ] = Field(default_factory=list)
    truncation: Literal["disabled"] = "disabled"
    stream_options: StreamOptions = StreamOptions()  # Usage is always sent.
    max_tool_calls: Whole | None = None  # It limits only OpenAI's own tools.

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        if key in _NEED_STATE:
            require(not value, f"{key} needs stored state. {STATELESS}")
        else:
            super().other_key(key, value, known)

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.input or self.instructions, "input must be text, or a list of items.")
        return self
