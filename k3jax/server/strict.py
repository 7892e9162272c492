"""`--strict_sampling`: the narrower limits of Moonshot's API, which its Vendor Verifier checks."""

import re

from k3jax.errors import require
from k3jax.server.bodies import stops_fit
from k3jax.server.chat_body import AllowedChoice, ChatBody

_TOOL_NAME = "[A-Za-z_][A-Za-z0-9_-]{0,255}"


def within_moonshots_limits(body: ChatBody, thinking: bool, is_translated: bool) -> ChatBody:
    """Refuses what Moonshot does, and gives the body Moonshot's defaults."""

    def only(holds: object, what: str) -> None:
        require(holds, f"Under --strict_sampling, this server takes only {what}.")

    only(stops_fit(body.stop, 5, 32), "a stop of at most 5 strings of at most 32 bytes each")
    only(all(x.role != "developer" for x in body.messages), "the role system, not developer")
    only(body.structured_outputs is None, "a response_format, not structured_outputs")
    is_narrowed = isinstance(body.tool_choice, AllowedChoice) and not is_translated
    only(not is_narrowed, "a tool_choice without allowed_tools")
    for name in (tool.function.name for tool in body.declared_tools):
        only(re.fullmatch(_TOOL_NAME, name), f"tool names that match {_TOOL_NAME}, not {name}")
    allowed = {  # The first of each is the default.
        "temperature": (1.0, 0.6, 0.0) if thinking else (0.6,),
        "top_p": (0.95,),
        "presence_penalty": (0.0,),
        "frequency_penalty": (0.0,),
        "repetition_penalty": (1.0,),
        "min_p": (0.0,),
        "min_tokens": (0,),
        "n": (1,),
    }
    defaults = {}
    for name, values in allowed.items():
        if name in body.model_fields_set:
            only(getattr(body, name) in values, f"a {name} of {' or '.join(map(str, values))}")
        else:
            defaults[name] = values[0]
    return body.model_copy(update=defaults)
