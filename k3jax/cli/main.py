"""Parses the command line, runs a command, and shows bad input as a sentence."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from k3jax.cli.flags import make_parser
from k3jax.errors import UserError

OVERRIDE = "--config."


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Takes out each `--config.key=value` or `--config.key value`."""
    rest, overrides = [], []
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith(OVERRIDE):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(OVERRIDE).partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
        overrides.append((key, value))
    return rest, overrides


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdin, io.TextIOWrapper) and arguments[:1] == ["chat"]:
        sys.stdin.reconfigure(errors="replace")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write any character, whatever the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        takes_config = arguments[:1] in (["train"], ["plan"])
        rest, overrides = _split_overrides(arguments) if takes_config else (arguments, [])
        options, unknown = make_parser().parse_known_args(
            rest, argparse.Namespace(overrides=overrides)
        )
        if unknown:
            mend = f"see k3jax {options.command} --help"
            if takes_config:
                mend = f"config keys are set as in {OVERRIDE}steps=100"
            raise UserError(f"{options.command} does not take {' '.join(unknown)}; {mend}.")
        # Imported only now, so that --help does not wait for JAX.
        importlib.import_module(f"k3jax.cli.{options.command}").run(options)
    except (UserError, OSError) as error:
        print(f"k3jax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
