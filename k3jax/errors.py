"""The error for bad input."""


class UserError(ValueError):
    """Its message names the cause and the mend, so the command line shows it with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def name_some(names: list[str], most: int = 3) -> str:
    """Lists the first few names, and counts the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
