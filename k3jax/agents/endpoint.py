"""A model behind an OpenAI-compatible URL, as a policy."""

import json
import math
import re
from typing import Any

from k3jax.agents.policy import ContextFull, Conversation, Reply, Sampling
from k3jax.errors import UserError, name_some, require
from k3jax.extras import import_extra
from k3jax.text.messages import Message, text_of

DEFAULT_CONTEXT = 131_072
BYTES_PER_TOKEN = 3  # Until the server has counted some.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|token limit|too long|max_(completion_)?tokens"
)
_TAKE_TOOL_MESSAGES = ("k3jax", "moonshot")


def _size(conversation: Conversation) -> int:
    parts = [conversation.tools, conversation.messages]
    return len(json.dumps(parts, ensure_ascii=False).encode(errors="replace"))


class Endpoint:
    """`model` and `context` are asked of the server if they are not given.

    No key is sent but `api_key`: one in the environment may belong to another host.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        api_key: str | None = None,
        context: int | None = None,
    ):
        require(
            url.startswith(("http://", "https://")),
            f"An endpoint must be a URL like http://localhost:8000/v1, not {url!r}.",
        )
        self._openai, self._url = import_extra("openai", "agents"), url
        self._client = self._openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=4)
        cards = self._cards(is_needed=not model)
        require(
            model or len(cards) == 1,
            f"{url} serves {name_some(list(cards)) or 'no model'}; name the one to use.",
        )
        self._model = model or next(iter(cards))
        card = cards.get(self._model, {})
        self.context: int = context or card.get("max_model_len") or DEFAULT_CONTEXT
        self._takes_tool_messages = card.get("owned_by") in _TAKE_TOOL_MESSAGES

    def count(self, conversation: Conversation, sampling: Sampling) -> int:
        return math.ceil(_size(conversation) * (conversation.density or 1 / BYTES_PER_TOKEN))

    def reply(self, conversation: Conversation, sampling: Sampling, max_tokens: int) -> Reply:
        request = self._request(conversation) | {"model": self._model, "seed": sampling.seed}
        request |= {"temperature": sampling.temperature}
        request |= {"reasoning_effort": sampling.effort} if sampling.effort else {}
        try:
            answer = self._complete(request | {"max_completion_tokens": max_tokens})
        except ContextFull:  # Only the server knows how much room is left.
            answer = self._complete(request)
        choices = getattr(answer, "choices", None)
        if not (choices and getattr(choices[0], "message", None)):
            raise UserError(f"{self._url} gave no chat completion, but {answer!r:.100}.")
        message, usage = _own_form(choices[0].message, len(conversation.messages)), answer.usage
        if read := getattr(usage, "prompt_tokens", None):
            conversation.density = read / _size(conversation)
        estimate = len(json.dumps(message)) // BYTES_PER_TOKEN
        counted = getattr(usage, "completion_tokens", None)
        thinking = getattr(getattr(usage, "completion_tokens_details", None), "reasoning_tokens", 0)
        is_cut_off = choices[0].finish_reason == "length" or (counted or 0) > max_tokens
        return Reply(message, counted or estimate, thinking or 0, is_cut_off)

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
            listed = self._client.with_options(max_retries=1, timeout=30).models.list()
            return {card.id: card.model_dump(warnings=False) for card in listed.data}
        except (self._openai.APIError, AttributeError, TypeError, ValueError) as error:
            is_fatal = (self._openai.APIConnectionError, self._openai.AuthenticationError)
            if is_needed or isinstance(error, is_fatal):
                raise self._failure(error) from error
            return {}

    def _complete(self, request: dict[str, Any]) -> Any:
        try:
            return self._client.chat.completions.create(**request)
        except (self._openai.APIError, ValueError) as error:
            said = str(error).lower()
            is_refused = isinstance(error, self._openai.BadRequestError)
            if is_refused and _TOO_LONG.search(said):
                raise ContextFull from error
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> UserError:
        return UserError(
            f"The request to {self._url} failed ({str(error)[:300]}); check that the server is up, "
            "that the URL ends as its API does, often in /v1, and the model's name and the key."
        )


def _own_form(given: Any, place: int) -> Message:
    message: Message = {"role": "assistant", "content": text_of(given.content)}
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
