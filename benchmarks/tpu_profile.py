"""Estimates one function's time on a TPU that is not there, op by op.

    python -m benchmarks.tpu_profile ours v6e backward=true heads=96
    python -m benchmarks.tpu_profile my_module:my_target tpu7x

A plain name is a target in benchmarks/tpu_targets.py. An estimate with gaps exits with 3.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks.estimator import CHIPS, CostError, describe, estimate


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text}")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return key, value


def main(argv: Sequence[str] | None = None) -> int | str:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target")
    parser.add_argument("chip", choices=CHIPS)
    parser.add_argument("arguments", nargs="*", type=_keyword, metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    options = parser.parse_args(argv)
    target = options.target if ":" in options.target else f"benchmarks.tpu_targets:{options.target}"
    try:
        report = estimate(target, options.chip, **dict(options.arguments))
    except CostError as error:
        return str(error)
    print(json.dumps(report, indent=1) if options.json else describe(report))
    return 3 if report["gaps"] else 0


if __name__ == "__main__":
    sys.exit(main())
