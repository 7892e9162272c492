"""`k3jax plan`."""

import argparse
import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

from k3jax.errors import UserError, require
from k3jax.files import is_remote
from k3jax.parallel.chips import CHIPS
from k3jax.planning.topology import absent_devices, chip_of, slices_of

MOST_COMPILES = 3  # Of a search's best settings.


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _training(options: argparse.Namespace) -> tuple[Callable[..., Any], Callable[..., str]]:
    """A function from a slice's devices and chip to its plan, and one that describes a plan."""
    from k3jax.cli.models import settings_in
    from k3jax.inference.config import EngineConfig
    from k3jax.planning.plan import make_plan, planned_model
    from k3jax.planning.report import describe
    from k3jax.training.presets import freeze, with_overrides

    for_engine = settings_in(options, EngineConfig) != {"prefix_cache": True} or options.mesh
    require(
        not for_engine, "The engine's flags need --serve. Training's mesh is --config.mesh.AXIS."
    )
    config = freeze(with_overrides(options.config, options.overrides))
    planned_model(config)  # What is wrong on every slice is said once.
    plan: Callable[..., Any] = (
        functools.partial(_fastest, options) if options.fastest else make_plan
    )
    return functools.partial(plan, config), describe


def _fastest(options: argparse.Namespace, config: Any, devices: list[Any], chip: Any) -> Any:
    """Searches on paper. Unless told not to, it then compiles the best few until one fits."""
    from k3jax.planning.plan import make_plan
    from k3jax.planning.search import fastest_settings
    from k3jax.training.fitting import likely_fullness

    on_paper = absent_devices(options.topology, options.slices, on_paper=True)
    for setting in fastest_settings(config, on_paper, chip, _say)[:MOST_COMPILES]:
        plan = make_plan(setting.applied_to(config), devices, chip)
        if plan.fits is not False:
            found = "The fastest found"
            if (
                not plan.fits
                and likely_fullness(plan.traced_memory, plan.memory_limit, chip.platform) > 1
            ):
                found = "None that was tried is likely to fit once compiled. The smallest"
            return dataclasses.replace(plan, advice=[f"{found} is {setting}"])
        _say(f"It does not fit: {setting}")
    return plan


def _serving(options: argparse.Namespace) -> tuple[Callable[..., Any], Callable[..., str]]:
    from k3jax.checkpoints.loading import Checkpoint
    from k3jax.cli.models import mesh_sizes, settings_in
    from k3jax.inference.config import EngineConfig
    from k3jax.planning.plan import planned_model
    from k3jax.planning.report import describe_serving
    from k3jax.planning.serving import make_serving_plan
    from k3jax.training.presets import freeze, with_overrides

    for key, _ in options.overrides:
        require(
            key.startswith("model.") and options.config,
            f"--config.{key} has no effect here; a serving plan takes --config.model.KEY with "
            "--config, and its mesh as --mesh.",
        )
    if options.model:
        checkpoint = Checkpoint(options.model)
        model, packed = checkpoint.config, checkpoint.is_packed(by_config=True)
    else:
        settings = with_overrides(options.config, options.overrides)
        # Training would refuse packed experts that have no adapters.
        packed, settings.model.packed_experts = settings.model.packed_experts, False
        model = planned_model(freeze(settings))
    model = model.plain(packed or model.uses_mxfp4)
    model = dataclasses.replace(model, scan_layers=True, remat="sublayer")
    engine = EngineConfig(**settings_in(options, EngineConfig))
    return functools.partial(
        make_serving_plan, model, engine, mesh_sizes(options.mesh)
    ), describe_serving


def run(options: argparse.Namespace) -> None:
    source = options.config or options.model
    require(
        not is_remote(source),
        f"Planning opens no bucket; copy {source}/run.json (or config.json) into a folder and name "
        "that.",
    )
    is_search = options.topology in CHIPS
    require(
        not options.fastest or not (is_search or options.serve or options.model),
        "--fastest searches the training settings of one slice; give --config, and a --topology "
        "with its size, as in v5p:4x4x4.",
    )
    topologies = slices_of(options.topology) if is_search else [options.topology]
    devices_of = functools.partial(
        absent_devices, slices=options.slices, on_paper=options.nocompile
    )
    devices_of(topologies[0])
    # Only now may JAX be imported: it loads libtpu, and that must first be told it is offline.
    from k3jax.planning.report import verdict

    make_plan, describe = (_serving if options.serve or options.model else _training)(options)
    plan = None
    _say(
        f"Planning for {options.topology}." + " A compile takes minutes." * (not options.nocompile)
    )
    for topology in topologies:
        try:
            plan = make_plan(devices_of(topology), chip_of(topology))
        except UserError as error:
            if not is_search:
                raise
            _say(f"{topology}: {error}")
            continue
        if is_search:
            _say(f"{topology}: {verdict(plan)}")
        if plan.fits is not False:
            break
    if plan is None:
        raise UserError("No slice suits this config; see above, and let one mesh.AXIS be -1.")
    is_refused = plan.fits is False
    if options.json:
        found = {} if is_search and is_refused else {"topology": topology}
        print(json.dumps(found | dataclasses.asdict(plan), indent=1))
    else:
        print(describe(plan))
        if is_search and not is_refused:
            print(f"The smallest slice {'is' if plan.fits else 'that may fit is'} {topology}.")
    if is_refused:
        raise SystemExit(1)
