"""`k3jax plan`."""

import argparse
import dataclasses
import json
import sys

from k3jax.errors import UserError, require
from k3jax.files import is_remote
from k3jax.planning.topology import CHIPS, absent_devices, chip_of, slices_of


def run(options: argparse.Namespace) -> None:
    require(
        not is_remote(options.config),
        f"Planning opens no bucket; copy {options.config}/run.json into a folder and name that.",
    )
    is_search = options.topology in CHIPS
    topologies = slices_of(options.topology) if is_search else [options.topology]
    absent_devices(topologies[0], options.slices)
    # Only now: these import JAX, which loads libtpu, and that must first be told it is offline.
    from k3jax.planning.plan import make_plan, planned_model
    from k3jax.planning.report import describe, verdict
    from k3jax.training.config import freeze, with_overrides

    def say(text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    config, plan = freeze(with_overrides(options.config, options.overrides)), None
    planned_model(config)  # What is wrong on every slice is said once.
    say(f"Planning for {options.topology}. A compile takes minutes.")
    for topology in topologies:
        try:
            plan = make_plan(config, absent_devices(topology, options.slices), chip_of(topology))
        except UserError as error:
            if not is_search:
                raise
            say(f"{topology}: {error}")
            continue
        if is_search:
            say(f"{topology}: {verdict(plan)}")
        if plan.fits:
            break
    if plan is None:
        raise UserError("No slice suits this config; see above, and let one mesh.AXIS be -1.")
    if options.json:
        found = {"topology": topology} if plan.fits or not is_search else {}
        print(json.dumps(found | dataclasses.asdict(plan), indent=1))
    else:
        print(describe(plan) + f"\nThe smallest slice is {topology}." * (is_search and plan.fits))
    if not plan.fits:
        raise SystemExit(1)
