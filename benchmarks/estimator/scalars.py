"""The scalar unit's arithmetic, on values that may be unknown."""

import operator
from collections.abc import Callable, Sequence

Value = int | None  # None: depends on data.
_MASK = 0xFFFFFFFF


def signed(x: int) -> int:
    return x - (1 << 32) if x >> 31 else x


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "smov": lambda a: a,
    "pmov": lambda a: a,
    "int_to_ptr": lambda a: a,
    "scalar_lea": operator.add,
    "sadd": operator.add,
    "ssub": operator.sub,
    "smul": operator.mul,
    "smulhi": lambda a, b: a * b >> 32,
    "sand": operator.and_,
    "sor": operator.or_,
    "sxor": operator.xor,
    "sshll": lambda a, b: a << min(b, 32),
    "sshrl": operator.rshift,
    "sshra": lambda a, b: signed(a) >> b,
    "pneg": lambda a: 1 - a,
}


def evaluate(opcode: str, args: Sequence[Value]) -> Value:
    """Returns a scalar instruction's result, or None if it cannot be known."""
    name, *variant = opcode.split(".")
    if name == "por" and 1 in args:
        return 1
    if name == "pnand" and 0 in args:
        return 1
    if name == "scalar_select":
        return None if args[0] is None else args[1 if args[0] else 2]
    known = [arg for arg in args if arg is not None]
    if len(known) != len(args) or "f32" in variant:
        return None
    if name in ("por", "pnand"):
        return 0
    if name in ("scmp", "smin", "smax") and "s32" in variant:
        known = [signed(arg) for arg in known]
    if name == "scmp":
        return int(getattr(operator, variant[0])(*known))
    if name in ("smin", "smax"):
        return (min if name == "smin" else max)(known) & _MASK
    return _ARITHMETIC[name](*known) & _MASK if name in _ARITHMETIC else None
