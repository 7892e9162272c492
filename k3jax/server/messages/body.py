"""The body of a request in Anthropic's Messages API."""

import json
from typing import Annotated, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from k3jax.server.bodies import SamplingBody, Schema, Stops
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
    must,
    only_if,
)

_BY_TYPE = ChosenBy("type")


class Text(SentBack):
    type: Literal["text"]
    text: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.text}


class Base64Source(SentBack):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(SentBack):
    type: Literal["url"]
    url: str  # It must be a data URL, as in a chat.


class Picture(SentBack):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _BY_TYPE]

    @field_validator("source")
    @classmethod
    def _check(cls, source: object, info: ValidationInfo) -> object:
        check_sees_images(info)
        return source

    def as_part(self) -> Json:
        x = self.source
        url = x.url if isinstance(x, UrlSource) else f"data:{x.media_type};base64,{x.data}"
        return {"type": "image_url", "image_url": {"url": url}}


class Tool(OrderedFields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema
    input_examples: Items[Json] | None = None
    strict: bool | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = False
    allowed_callers: list[Literal["direct"]] | None = None
    cache_control: object = None  # Has no effect.

    @classmethod
    def other_key(cls, key: str, value: object, known: list[str]) -> None:
        if key == "function":
            raise Fault('must be like {"name": ..., "input_schema": ...} on this route.')
        super().other_key(key, value, known)

    def as_tool(self) -> Json:
        given = self.given("name", "description", "input_schema", "input_examples", "strict")
        function = {"parameters" if k == "input_schema" else k: x for k, x in given.items()}
        return {"type": "function", "function": function}


OwnTool = Annotated[
    Tool, ChosenBy("type", "custom", "; this server has none of Anthropic's tools, so leave it out")
]


class ToolReference(SentBack):
    """In a tool's result, it loads a tool that was deferred."""

    type: Literal["tool_reference"]
    tool_name: str

    def as_part(self) -> Json:
        return {"type": "text", "text": f"Loaded {self.tool_name}.\n"}


class ToolResult(SentBack):
    type: Literal["tool_result"]
    tool_use_id: NonEmpty
    content: Annotated[Items[Annotated[Text | Picture | ToolReference, _BY_TYPE]], OR_TEXT] = Field(
        default_factory=list
    )
    is_error: bool = False


class ToolUse(SentBack):
    type: Literal["tool_use"]
    id: str
    name: NonEmpty
    input: Json

    def as_call(self) -> Json:
        function = {"name": self.name, "arguments": json.dumps(self.input, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class Thought(SentBack):
    """What is redacted, only Anthropic can read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class NamedTool(SentBack):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(SentBack):
    type: Literal["tool_definition"]
    definition: OwnTool


class ToolChange(SentBack):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[NamedTool | DefinedTool, _BY_TYPE]


class UserTurn(SentBack):
    role: Literal["user"]
    content: Annotated[Items[Annotated[Text | Picture | ToolResult, _BY_TYPE]], OR_TEXT]


class AssistantTurn(SentBack):
    role: Literal["assistant"]
    content: Annotated[Items[Annotated[Text | Thought | ToolUse, _BY_TYPE]], OR_TEXT]


class SystemTurn(Fields):
    role: Literal["system"]
    content: Annotated[Items[Annotated[Text | ToolChange, _BY_TYPE]], OR_TEXT]


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, ChosenBy("role")]


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"
    budget_tokens: Whole | None = None  # Has no effect: K3 knows efforts, and no budget.


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: (
        Annotated[
            Effort, only_if(lambda x: x != "none", "be an effort; for none, disable thinking")
        ]
        | None
    ) = None
    format: OutputFormat | None = None


class KeepThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Fields):
    edits: Annotated[
        Items[KeepThinking], must("keep everything, since this server never edits a conversation")
    ] = Field(default_factory=list)


class MessagesBody(SamplingBody):
    OWN_NAMES: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("max_completion_tokens", "max_output_tokens"), "max_tokens"),
        **dict.fromkeys(("reasoning", "reasoning_effort"), "output_config.effort"),
        "input": "messages",
        "instructions": "system",
        "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
        "response_format": "output_config.format",
        "stop": "stop_sequences",
    }
    messages: Annotated[
        Items[Turn],
        only_if(bool, "be a list of at least one message"),
    ]
    system: Annotated[Items[Text], OR_TEXT] = Field(default_factory=list)
    max_tokens: TokenLimit | None = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: Items[OwnTool] = Field(default_factory=list)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # An earlier place for `output_config.format`.
    context_management: ContextManagement | None = None
