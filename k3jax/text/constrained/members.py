"""The rule for an object's members, in any order. llguidance's own JSON has them in one order."""

from typing import NamedTuple

from k3jax.errors import require
from k3jax.text.constrained.lark import Rules

_BITS = 64  # Of the parameter that llguidance lets a rule carry.


class Members(NamedTuple):
    """Lark for a key with its value."""

    required: dict[str, str]
    optional: dict[str, str]
    extra: list[str]  # For keys that are not declared, which can come any number of times.


def members_rule(
    rules: Rules, members: Members, bounds: tuple[int, int | None], comma: str, end: str = ""
) -> str | None:
    """As many members as `bounds` allow, or None if there cannot be so many or so few.

    `comma` stands between two, and must not be empty. `end` follows the last, if there is any.
    """
    least, most = bounds
    required, optional, extra = members
    # From here on, the bounds are on the members that are not required.
    least = max(least - len(required), 0)
    most = None if most is None else most - len(required)
    if (most is not None and most < least) or (least > len(optional) and not extra):
        return None
    if most == 0:
        members = Members(required, {}, [])
    if not any(members):
        return '""'
    if len(required) + max(least, most or 0).bit_length() > _BITS:
        require(not (least or most), "it bounds the number of too many properties")
        return f"{_in_two_orders(rules, members, comma)} {end}"
    some = f"{_in_any_order(rules, members, comma, least, most)} {end}"
    return some if required or least else f"{rules.named(some)}?"


def _in_any_order(rules: Rules, members: Members, comma: str, least: int, most: int | None) -> str:
    """One member or more. The parameter has a bit for each key that has come, the required ones
    first, and in its top bits a count of the other members. A key with no bit could come twice."""
    needed, room = len(members.required), _BITS - max(least, most or 0).bit_length()
    declared = [*members.required.values(), *members.optional.values()]
    tracked, untracked = declared[:room], [*declared[room:], *members.extra]
    count = f"[{room}:{_BITS}]"
    has_required = f"is_ones([0:{needed}])" if needed else "true"
    has_unused = "true" if untracked else f"not(is_ones([0:{len(tracked)}]))"
    member, missing, after_required, after_other = (rules.new_name() for _ in range(4))

    def has_room(uncounted: int) -> str:
        return f"lt({count}, {most - uncounted})" if most else "true"

    def define_rest(name: str, uncounted: int) -> None:
        """What follows a member. The count goes up here, as a rule can change one thing only."""
        has_enough = f"ge({count}, {least - uncounted})" if least > uncounted else "true"
        may_go_on = f"or(not({has_required}), and({has_unused}, {has_room(uncounted)}))"
        parameter = f"incr({count})" if uncounted else "_"
        end = f'"" %if and({has_required}, {has_enough})'
        rules.define(f"{name}::_", [end, f"{comma} {member}::{parameter} %if {may_go_on}"])

    define_rest(after_required, 0)
    define_rest(after_other, int(room < _BITS))
    choices = [
        f"{lark} {after_required}::set_bit({bit}) %if bit_clear({bit})"
        if bit < needed
        else f"{lark} {after_other}::set_bit({bit}) %if and(bit_clear({bit}), {has_room(0)})"
        for bit, lark in enumerate(tracked)
    ]
    choices += [f"{lark} {after_other}::_ %if {has_room(0)}" for lark in untracked]
    if 0 < needed < len(choices):
        rules.define(f"{missing}::_", choices[:needed])
        choices.append(f"{rules.hint} {missing}::_ %if not({has_required})")
    rules.define(f"{member}::_", choices)
    return f"{member}::0x0"


def _in_two_orders(rules: Rules, members: Members, comma: str) -> str:
    """For more required keys than there are bits. They come as declared, or sorted as the prompt
    shows them, and the others anywhere."""
    before = after = ""
    if others := [*members.optional.values(), *members.extra]:
        other = rules.named(" | ".join(others))
        before = f"{rules.named(f'{other} {comma}')}* {rules.hint}?"
        after = f"{rules.named(f'{comma} {other}')}*"
    orders = dict.fromkeys([tuple(members.required), tuple(sorted(members.required))])
    lists = (f" {comma} ".join(f"{before} {members.required[x]}" for x in keys) for keys in orders)
    return f"({' | '.join(lists)}) {after}"
