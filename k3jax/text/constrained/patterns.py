"""Turns a schema's `pattern`, which may match anywhere in a text, into a lexeme for all of it."""

import re

from llguidance import regex_to_lark

ANY_TEXT = "/(?s:.*)/"
_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^]\\])*\]|\((?:\?:)?|.", re.DOTALL)
_ANCHORS = {"^", "$"}
_MOST_CHOICES = 256


def whole_match(pattern: str) -> str | None:
    """None if an anchor cannot be moved to an end, as when it is in a repeated group."""
    pending, wholes = _choices(_PIECE.findall(pattern)), []
    while pending:
        pieces = pending.pop()
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inside = pieces[starts : len(pieces) - ends]
        while inside[:1] == ["^"] or inside[-1:] == ["$"]:  # As in `^(^a|b)`, once it is opened.
            inside = inside[1:] if inside[0] == "^" else inside[:-1]
        if _ANCHORS.isdisjoint(inside):
            before, after = ("" if anchored else "(?s:.*)" for anchored in (starts, ends))
            wholes.append(f"{before}(?:{regex_to_lark(''.join(inside), 'dw')}){after}")
        elif (opened := _open_anchored_group(pieces)) and len(pending + wholes) < _MOST_CHOICES:
            pending += opened
        else:
            return None
    return f"/{'|'.join(wholes)}/"


def is_balanced(pattern: str) -> bool:
    depths = _depths(_PIECE.findall(pattern))
    return not depths or (min(depths) >= 0 and depths[-1] == 0)


def _depths(pieces: list[str]) -> list[int]:
    """How many groups are open after each piece."""
    depths, depth = [], 0
    for piece in pieces:
        if piece.startswith("("):
            depth += 1
        elif piece == ")":
            depth -= 1
        depths.append(depth)
    return depths


def _choices(pieces: list[str]) -> list[list[str]]:
    """Splits at each `|` that is in no group."""
    choices: list[list[str]] = [[]]
    for piece, depth in zip(pieces, _depths(pieces), strict=True):
        if piece == "|" and not depth:
            choices.append([])
        else:
            choices[-1].append(piece)
    return choices


def _open_anchored_group(pieces: list[str]) -> list[list[str]]:
    """`(^|,)x` becomes `^x` and `,x`. Empty if there is no plain group with an anchor."""
    start = 0
    for end, depth in enumerate(_depths(pieces), 1):
        if depth:
            continue
        inside, after = pieces[start + 1 : end - 1], pieces[end:]
        is_plain = inside[:1] != ["?"] and after[:1] not in (["*"], ["+"], ["?"], ["{"])
        if is_plain and not _ANCHORS.isdisjoint(inside):
            return [pieces[:start] + choice + after for choice in _choices(inside)]
        start = end
    return []
