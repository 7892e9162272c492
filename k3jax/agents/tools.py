"""A tool: its declaration, and a call that the model cannot make raise."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from typing import Any

from k3jax.agents.sandboxes.protocol import FileError
from k3jax.errors import require
from k3jax.text.messages import Message

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class ToolError(Exception):
    """Its text goes to the model, which may try again."""


def shortened(text: str, most: int) -> str:
    """The start and the end of a text that is too long to show, with a mark between them."""
    if (excess := len(text) - most) <= 0:
        return text
    return f"{text[: most // 2]}\n[{excess:,} characters left out]\n{text[most // 2 + excess :]}"


@dataclasses.dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # A JSON schema.
    function: Callable[[dict[str, Any]], str]

    @property
    def declaration(self) -> Message:
        described = {"name": self.name, "description": self.description}
        return {"type": "function", "function": described | {"parameters": self.parameters}}

    def __call__(self, text: str) -> str:
        """Takes the arguments as the model wrote them."""
        try:
            arguments = json.loads(text or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return "Error: the arguments must be a JSON object."
        try:
            return self.function(arguments)
        except (ToolError, FileError) as error:
            return f"Error: {error}"


def tool(function: Callable[..., str], name: str | None = None) -> Tool:
    """Its docstring describes it. Its arguments are annotated as str, int, float or bool."""
    name = name or function.__name__
    signature = inspect.signature(function, eval_str=True).parameters
    require(
        all(x.annotation in _JSON_TYPES for x in signature.values()),
        f"Annotate each argument of the tool {name} as str, int, float or bool.",
    )
    kinds = {key: _JSON_TYPES[x.annotation] for key, x in signature.items()}
    required = [key for key, x in signature.items() if x.default is x.empty]

    def checked(arguments: dict[str, Any]) -> str:
        given = {key: value for key, value in arguments.items() if value is not None}
        if not set(required) <= given.keys() <= kinds.keys():
            raise ToolError(f"{name} takes {', '.join(kinds) or 'no arguments'}.")
        for key, value in given.items():
            kind = _JSON_TYPES.get(type(value))
            if kind != kinds[key] and (kind, kinds[key]) != ("integer", "number"):
                raise ToolError(f"{key} must be of type {kinds[key]}.")
        return str(function(**given))

    properties = {key: {"type": kind} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": required}
    return Tool(name, inspect.getdoc(function) or "", parameters, checked)
