"""The result of an MCP tool, as text for the model."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

from k3jax.agents.tools import shortened

LONGEST_RESULT = 2**18
_TEXT_TYPES = re.compile(r"text/|application/(.*\+)?(json|xml|yaml)\b")


def result_text(result: Any) -> str:
    """Structured content follows the rest, unless that says it all, as it usually does."""
    text = "\n".join(map(_part_text, result.content))
    if (structured := result.structured_content) is not None:
        is_whole = len(text) > LONGEST_RESULT or all(_holds(text, x) for x in _leaves(structured))
        if not (result.content and is_whole):
            text = "\n".join(filter(None, [text, json.dumps(structured, ensure_ascii=False)]))
    return shortened(text, LONGEST_RESULT)


def _part_text(part: Any) -> str:
    match part.type:
        case "text":
            return part.text
        case "resource_link":
            described = f" {part.description}" if part.description else ""
            return f"[{part.title or part.name}]({part.uri}){described}"
        case "resource":
            return f"[{part.resource.uri}]\n{_resource_text(part.resource)}"
    return f"[{getattr(part, 'mime_type', part.type)}, which cannot be shown as text]"


def _resource_text(resource: Any) -> str:
    if hasattr(resource, "text"):
        return resource.text
    if _TEXT_TYPES.match(resource.mime_type or ""):
        return base64.b64decode(resource.blob).decode(errors="replace")
    return f"[{resource.mime_type or 'binary data'}, which cannot be shown as text]"


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _holds(text: str, leaf: Any) -> bool:
    escaped = (json.dumps(leaf, ensure_ascii=x).removeprefix('"') for x in (False, True))
    return str(leaf) in text or any(x.removesuffix('"') in text for x in escaped)
