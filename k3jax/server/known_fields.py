"""Every field of a request is used, known to leave the reply as it is, or refused."""

import json
from collections.abc import Collection
from typing import Any

from k3jax.errors import UserError, require
from k3jax.server.fields import Json

_SHARED = {
    *("stream", "stream_options", "return_token_ids", "cache_salt", "max_tokens", "logprobs"),
    *("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("seed", "n", "stop", "stop_token_ids", "ignore_eos"),
}
COMPLETION = _SHARED | {"prompt", "echo"}
CHAT = _SHARED | {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("thinking", "reasoning_effort", "chat_template_kwargs"),
    *("max_completion_tokens", "top_logprobs"),
}

# These are for a provider's books, routing or speed. And no tokenizer here adds a special token.
_NO_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "request_id", "rid", "session_id"),
    *("service_tier", "priority", "prediction", "prompt_cache_key", "prompt_cache_retention"),
    *("add_special_tokens", "spaces_between_special_tokens"),
}
# What other servers implement, each with the value that asks for what this one does anyway.
# Clients and routers fill these in unasked.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("repetition_penalty", "length_penalty", "typical_p", "best_of"), 1),
    **dict.fromkeys(("min_p", "top_a", "min_tokens"), 0),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), True),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), True),
    **dict.fromkeys(("echo", "continue_final_message", "use_beam_search"), False),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), False),
    **dict.fromkeys(("return_hidden_states", "return_tokens_as_token_ids"), False),
    "return_token_strs": False,
    "bad_words": [],
    "functions": [],
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "suffix": "",
    "verbosity": "medium",
}
_INSTEAD = {
    **dict.fromkeys(
        ("guided_json", "structured_outputs", "json_schema"), "use a chat's response_format"
    ),
    **dict.fromkeys(
        ("continue_final_message", "add_generation_prompt"),
        'to go on from the last message, give that "partial": true',
    ),
    "functions": "declare them as a chat's tools",
    "function_call": "use a chat's tool_choice",
    "repetition_penalty": "use frequency_penalty or presence_penalty",
}
# Of a message, what would be part of the prompt elsewhere.
_OF_MESSAGES = {
    "function_call": "use tool_calls",
    "prefix": 'use "partial": true',
    "audio": "leave it out",
}


def check_fields(body: Json, used: Collection[str]) -> None:
    """A null counts as absent. `model` has been checked already."""
    for name, value in body.items():
        if value is None or name in used or name in _NO_EFFECT or name == "model":
            continue
        mend = _INSTEAD.get(name, "leave it out")
        if name not in _NEUTRAL:
            raise UserError(f"This route does not take the field {name:.60}; {mend}.")
        require(
            value == _NEUTRAL[name],
            f"This route does not take {name}, unless it is {json.dumps(_NEUTRAL[name])}; {mend}.",
        )


def check_message_fields(message: Json, where: str) -> None:
    for name, mend in _OF_MESSAGES.items():
        require(not message.get(name), f"{where}: this server does not take {name}; {mend}.")


def check_keys(section: Json, known: Collection[str], where: str) -> None:
    """For an object inside a request."""
    for name, value in section.items():
        require(
            value is None or name in known,
            f"{where} does not take {name:.60}; its keys are {', '.join(known)}.",
        )
