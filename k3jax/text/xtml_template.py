"""XTML as the Jinja chat template that an export gives to transformers, vLLM and SGLang.

k3jax never runs it. It knows the template by its first line, and uses `xtml.render` instead.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from k3jax.errors import require
from k3jax.text import xtml
from k3jax.text.messages import IMAGE_PARTS

# Pairs of Unicode's noncharacters, which are set aside for such uses. xtml.jinja explains them.
BREAK, GUARD = "\ufdd0\ufdd1", "\ufdd0\ufdd2"
_FIRST_LINE = "{{#- k3jax wrote this XTML template. The SHA-256 of the rest is {} -#}}"
_FROM_XTML = (
    *("OPEN", "CLOSE", "SEP", "END", "IMAGE", "EFFORT", "TOOLS", "MORE_TOOLS"),
    *("INVOKED", "CHOICES", "JSON_FORMATS", "RAW_JSON", "SCHEMA"),
)


def write_template(
    specials: Iterable[str], thinks_by_default: bool, efforts: Sequence[str] = xtml.K3_EFFORTS
) -> str:
    """`specials` spell the tokenizer's control tokens."""
    constants = {name: getattr(xtml, name) for name in _FROM_XTML} | {
        "THINKS_BY_DEFAULT": thinks_by_default,
        "EFFORTS": efforts,
        "BREAK": BREAK,
        "GUARD": GUARD,
        # One entry covers all of `<|reserved_token_N|>`.
        "SPELLINGS": sorted({re.sub(r"(?<=<\|reserved_token_)\d+\|>$", "", x) for x in specials}),
        "IMAGE_PARTS": IMAGE_PARTS,
        "ESCAPES": {letter: json.loads(f'"\\{letter}"') for letter in '"/bfnrt'},
        "DIGITS": "0123456789",
    }
    lines = [f"{{%- set {name} = {json.dumps(value)} %}}\n" for name, value in constants.items()]
    body = "".join(lines) + Path(__file__).with_name("xtml.jinja").read_text()
    return f"{_first_line(body)}\n{body}"


def is_xtml_template(template: str, name: object) -> bool:
    """Whether `write_template` made it. An edited one is refused, or the edit would be lost."""
    first, *rest = template.splitlines()
    if not first.startswith(_first_line("").partition(".")[0]):
        return False
    require(
        first.strip() == _first_line("\n".join(rest)),
        f"The chat template beside {name} is k3jax's XTML template, but edited, and k3jax would "
        "not follow the edit; export the model again, or put a template of your own in its place.",
    )
    return True


def _first_line(body: str) -> str:
    """It does not depend on how the lines end, which editors and Git change."""
    lines = "\n".join(line.rstrip() for line in body.strip().splitlines())
    return _FIRST_LINE.format(hashlib.sha256(lines.encode()).hexdigest())
