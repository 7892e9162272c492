"""The JSON file that lists MCP servers, as coding agents and editors keep it."""

import dataclasses
import logging
import os
import re
from pathlib import Path
from typing import Any

from k3jax.errors import UserError, name_some, require
from k3jax.files import read_json

log = logging.getLogger(__name__)

# Each transport's keys, of which the first is required.
_KEYS = {"stdio": ("command", "args", "env", "cwd"), "http": ("url", "headers")}
_KEYS["sse"] = _KEYS["http"]
_SHARED_KEYS = ("type", "transport", "disabled")
# Other clients' keys that change neither what is started nor which tools the model gets.
_HARMLESS = ("alwaysAllow", "autoApprove", "description", "name", "timeout", "trust")
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


@dataclasses.dataclass(frozen=True)
class ServerEntry:
    transport: str  # stdio, http or sse.
    options: dict[str, Any]  # That transport's keys, with their variables filled in.


def read_entries(path: Path) -> dict[str, ServerEntry]:
    """The servers that are not disabled, by name."""
    whole = read_json(path)
    listed = whole.pop("mcpServers", None)
    if not (listed and isinstance(listed, dict)):
        raise UserError(f'{path} must be like {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.')
    entries, unused = {}, [key for key in whole if key != "$schema"]
    for name, given in listed.items():
        place = f"{path}: the server {name}"
        require(isinstance(given, dict), f"{place} needs either a command or a url.")
        is_disabled = given.get("disabled", False)
        require(isinstance(is_disabled, bool), f"{place} needs true or false for disabled.")
        if is_disabled:
            unused.append(f"{name}, which is disabled")
        else:
            entries[name] = _entry(given, place)
            unused += [f"{name}.{key}" for key in given if key in _HARMLESS]
    require(entries, f"Every server in {path} is disabled; enable one, or leave the file out.")
    if unused:
        log.warning("Not used in %s: %s.", path, name_some(unused, 10))
    return entries


def _entry(given: dict[str, Any], place: str) -> ServerEntry:
    given = {key: value for key, value in given.items() if value not in (None, "", [], {})}
    require(("command" in given) != ("url" in given), f"{place} needs either a command or a url.")
    possible = ("stdio",) if "command" in given else ("http", "sse")
    named = str(given.get("type") or given.get("transport") or possible[0])
    transport = re.sub("^streamable[-_]?", "", named.lower())
    require(transport in possible, f"{place} has the type {named}, not {' or '.join(possible)}.")
    keys = _KEYS[transport]
    unknown = [key for key in given if key not in keys + _SHARED_KEYS + _HARMLESS]
    require(
        not unknown,
        f"{place} has {name_some(unknown)}, but one with a {keys[0]} takes only {', '.join(keys)}.",
    )
    options = {key: _value(key, given[key], place) for key in keys if key in given}
    return ServerEntry(transport, options)


def _value(key: str, value: Any, place: str) -> Any:
    """No message quotes a value, which may be a secret."""
    if key == "args":
        is_valid = isinstance(value, list) and all(isinstance(x, str) for x in value)
        require(is_valid, f"{place} needs a list of strings for args.")
        return value
    if key in ("env", "headers"):
        is_valid = isinstance(value, dict) and all(isinstance(x, str) for x in value.values())
        require(is_valid, f"{place} needs an object of strings for {key}.")
        filled = {name: _with_variables(text, place) for name, text in value.items()}
        for name, text in filled.items() if key == "headers" else ():
            is_valid = text.isascii() and text.isprintable() and text == text.strip()
            require(is_valid, f"{place} needs one trimmed line of ASCII for its header {name}.")
        return filled
    require(isinstance(value, str), f"{place} needs a string for {key}.")
    return _with_variables(value, place) if key == "url" else os.path.expanduser(value)


def _with_variables(text: str, place: str) -> str:
    def value(match: re.Match[str]) -> str:
        found = os.environ.get(match[1], match[2])
        if found is None:
            raise UserError(f"{place} needs the environment variable {match[1]}; set it.")
        return found

    return _VARIABLE.sub(value, text)
