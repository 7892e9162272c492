"""A model behind an OpenAI-compatible URL, as a policy."""

import json
import math
import re
from typing import Any

from k3jax.agents.api_client import ApiClient, ApiFailure
from k3jax.agents.policy import ContextFull, Conversation, Reply, Sampling
from k3jax.errors import UserError, name_some, require
from k3jax.text.messages import Message, text_of

FIRST_GUESS_OF_CONTEXT = 131_072
BYTES_PER_TOKEN = 3  # Until the server has counted some.
# A reply may take this long, and a second more for each token that it may have.
REPLY_SECONDS = 600.0
# As OpenAI, vLLM, SGLang, llama.cpp, Moonshot, Anthropic and Google say it. A bare "too long" is
# not among them: that is said of names and of single strings.
_CONTEXT_FULL = re.compile(
    r"context[ _](length|window|size)|maximum model length|model token limit|prompt is too long"
    r"|input length \(\d+ tokens\) exceeds|input token count|max_tokens must be at least 1, got -",
    re.IGNORECASE,
)
_LIMIT_REFUSED = re.compile(r"max_(completion_|output_|new_)?tokens")
_REFUSALS = (400, 413, 422)
_NO_LIST = (200, 400, 403, 404, 405, 501)  # What a server answers that lists no models to us.
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
# The values of `finish_reason` that are the model's doing. Any other is the server's.
_ENDED = (None, "", "stop", "stop_sequence", "eos", "eos_token", "end_turn")
_CALLED = ("tool_calls", "function_call", "tool_use")
_CUT_OFF = ("length", "model_length", "max_tokens", "repetition")
_TAKE_TOOL_MESSAGES = ("k3jax", "moonshot")


def _size(conversation: Conversation) -> int:
    parts = [conversation.tools, conversation.messages]
    return len(json.dumps(parts, ensure_ascii=False).encode(errors="replace"))


class Endpoint:
    """`model` and `context` are asked of the server if they are not given.

    If the server states no context, `context` is a guess, which falls when the server refuses a
    shorter conversation.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        api_key: str | None = None,
        context: int | None = None,
    ):
        self._client, self._url = ApiClient(url, api_key), url
        cards = self._cards(is_needed=not model)
        require(
            model or len(cards) == 1,
            f"{url} serves {name_some(list(cards)) or 'no model'}; name the one to use.",
        )
        self._model = model or next(iter(cards))
        card = cards.get(self._model, {})
        stated = next((card[x] for x in _CONTEXT_FIELDS if isinstance(card.get(x), int)), None)
        self.context: int = context or stated or FIRST_GUESS_OF_CONTEXT
        self._is_guess, self._own_limit = not (context or stated), context or math.inf
        self._takes_tool_messages = card.get("owned_by") in _TAKE_TOOL_MESSAGES

    def count(self, conversation: Conversation, sampling: Sampling) -> int:
        return math.ceil(_size(conversation) * (conversation.density or 1 / BYTES_PER_TOKEN))

    def reply(self, conversation: Conversation, sampling: Sampling, max_tokens: int) -> Reply:
        request = self._request(conversation) | {"model": self._model, "seed": sampling.seed}
        request |= {"temperature": sampling.temperature}
        request |= {"reasoning_effort": sampling.effort} if sampling.effort else {}
        try:
            answer = self._complete(request, max_tokens)
        except ContextFull:
            if self._is_guess:
                self.context = min(self.context, self.count(conversation, sampling))
            raise
        message, reason = self._message(answer, len(conversation.messages))
        usage = answer.usage
        if read := getattr(usage, "prompt_tokens", None) or 0:
            conversation.density = read / _size(conversation)
        if read >= self._own_limit:  # The server would take more than we were told to use.
            raise ContextFull
        estimate = len(json.dumps(message)) // BYTES_PER_TOKEN
        counted = getattr(usage, "completion_tokens", None)
        thinking = getattr(getattr(usage, "completion_tokens_details", None), "reasoning_tokens", 0)
        is_cut_off = reason in _CUT_OFF or (counted or 0) > min(max_tokens, self._own_limit - read)
        return Reply(message, counted or estimate, thinking or 0, is_cut_off)

    def _message(self, answer: Any, place: int) -> tuple[Message, str | None]:
        """With its finish reason. A reply that the server broke off is no reply of the model's."""
        try:
            choice = answer.choices[0]
            message, reason = _own_form(choice.message, place), choice.finish_reason
        except (AttributeError, LookupError, TypeError):
            raise UserError(f"{self._url} gave no chat completion, but {answer!r:.100}.") from None
        require(
            reason in _ENDED + _CALLED + _CUT_OFF,
            f"{self._url} broke off a reply, with the finish_reason {reason!r:.40}; read its log.",
        )
        require(
            reason not in _CALLED or "tool_calls" in message,
            f"{self._url} said that the model called a tool, but gave no call; read its log.",
        )
        return message, reason

    def _request(self, conversation: Conversation) -> dict[str, Any]:
        """Most servers know no message that declares tools, so they get those with the others."""
        messages = [{k: v for k, v in x.items() if k != "weight"} for x in conversation.messages]
        tools = list(conversation.tools)
        if not self._takes_tool_messages:
            tools += [tool for message in messages for tool in message.get("tools", ())]
            messages = [message for message in messages if "tools" not in message]
        request = {"messages": messages} | ({"tools": tools} if tools else {})
        # A model can write half a surrogate pair, which cannot be sent.
        return json.loads(json.dumps(request, ensure_ascii=False).encode(errors="replace"))

    def _cards(self, is_needed: bool) -> dict[str, dict[str, Any]]:
        try:
            return {card.id: card.model_dump(warnings=False) for card in self._client.models().data}
        except ApiFailure as failure:
            if is_needed or failure.status not in _NO_LIST:
                raise
        except (AttributeError, TypeError) as error:  # It answered with something else.
            if is_needed:
                raise ApiFailure(self._url, 200, "it gave no list of models") from error
        return {}

    def _complete(self, request: dict[str, Any], max_tokens: int) -> Any:
        """A limit that is refused is left out, since only the server knows what room is left."""
        seconds = REPLY_SECONDS + max_tokens
        try:
            return self._client.complete(request | {"max_completion_tokens": max_tokens}, seconds)
        except ApiFailure as failure:
            if not _is_refusal(failure, _CONTEXT_FULL, _LIMIT_REFUSED):
                raise
        try:
            return self._client.complete(request, seconds)
        except ApiFailure as failure:
            if _is_refusal(failure, _CONTEXT_FULL):
                raise ContextFull from failure
            raise


def _is_refusal(failure: ApiFailure, *causes: re.Pattern[str]) -> bool:
    return failure.status in _REFUSALS and any(cause.search(failure.said) for cause in causes)


def _own_form(given: Any, place: int) -> Message:
    message: Message = {"role": "assistant", "content": text_of(given.content or given.refusal)}
    if thought := getattr(given, "reasoning_content", None) or getattr(given, "reasoning", None):
        message["reasoning_content"] = thought
    calls = [call for call in given.tool_calls or () if getattr(call, "function", None)]
    for number, call in enumerate(calls):
        text = call.function.arguments
        arguments = text if isinstance(text, str) else json.dumps(text or {})
        function = {"name": call.function.name or "unnamed", "arguments": arguments}
        entry = {
            "id": call.id or f"call_{place}_{number}",
            "type": "function",
            "function": function,
        }
        message.setdefault("tool_calls", []).append(entry)
    return message
