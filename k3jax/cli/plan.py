"""`k3jax plan`."""

import argparse
import dataclasses
import json
import sys

from k3jax.errors import require
from k3jax.files import is_remote
from k3jax.planning.topology import absent_devices, chip_of


def run(options: argparse.Namespace) -> None:
    require(
        not is_remote(options.config),
        f"Planning opens no bucket; copy {options.config}/run.json into a folder and name that.",
    )
    devices = absent_devices(options.topology, options.slices)
    # Only now: these import JAX, which loads libtpu, and that must first be told it is offline.
    from k3jax.planning.plan import make_plan
    from k3jax.planning.report import describe
    from k3jax.training.config import freeze, with_overrides

    config = freeze(with_overrides(options.config, options.overrides))
    print(f"Planning for {options.topology}. A compile takes minutes.", file=sys.stderr, flush=True)
    plan = make_plan(config, devices, chip_of(options.topology))
    print(json.dumps(dataclasses.asdict(plan), indent=1) if options.json else describe(plan))
    if not plan.fits:
        raise SystemExit(1)
