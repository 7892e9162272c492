"""Looks for the fastest mesh, micro-batch and recomputation that fit a slice.

A plan on paper takes seconds, and there are hundreds of meshes. So this climbs from the config's
own settings, one change at a time, until no change gains. It can miss a faster mesh that lies
beyond a slower one.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from k3jax.errors import UserError
from k3jax.model.config import KEEPING, ModelConfig
from k3jax.parallel.chips import GIB, Chip
from k3jax.parallel.mesh import MeshConfig, mesh_shape
from k3jax.parallel.sharding import BATCH
from k3jax.planning.plan import Plan, make_plan
from k3jax.planning.step_time import OVERLAPPED
from k3jax.training.config import TrainConfig
from k3jax.training.fitting import likely_fullness

LEAST_GAIN = 0.005  # A plan is not exact enough to tell closer ones apart.


class Setting(NamedTuple):
    mesh: MeshConfig
    accumulation_steps: int
    remat: str

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        model = dataclasses.replace(config.model, remat=self.remat)
        steps = self.accumulation_steps
        return dataclasses.replace(config, mesh=self.mesh, accumulation_steps=steps, model=model)

    def __str__(self) -> str:
        values = {f"mesh.{axis}": size for axis, size in dataclasses.asdict(self.mesh).items()}
        values |= {"accumulation_steps": self.accumulation_steps, "model.remat": self.remat}
        return " ".join(f"--config.{key}={value}" for key, value in values.items())


def _rank(plan: Plan, chip: Chip) -> tuple[float, float]:
    """The lower the better: by how much it is too large, and then by its time."""
    excess = max(likely_fullness(plan.traced_memory, plan.memory_limit, chip.platform), 1)
    return excess, plan.step_seconds.get(OVERLAPPED, math.inf)


def fastest_settings(
    config: TrainConfig, devices: Sequence[Any], chip: Chip, say: Callable[[str], None]
) -> list[Setting]:
    """All that it tried on these paper `devices`, from the best."""
    plans: dict[Setting, Plan | None] = {}

    def rank(setting: Setting) -> tuple[float, float]:
        if setting not in plans:
            try:
                plans[setting] = plan = make_plan(setting.applied_to(config), devices, chip)
                excess, seconds = _rank(plan, chip)
                verdict = "too large" if excess > 1 else f"{seconds:#.3g} s"
                say(f"{verdict}, at about {plan.traced_memory / GIB:.1f} GiB: {setting}")
            except UserError:  # The mesh does not divide the model or the batch.
                plans[setting] = None
        return _rank(found, chip) if (found := plans[setting]) else (math.inf, math.inf)

    def keeping_what_fits(setting: Setting) -> Setting:
        while 1 < rank(setting)[0] < math.inf and (less := _keeping(setting, -1)):
            setting = less
        return setting

    first = make_plan(config, devices, chip)
    mesh = MeshConfig(**mesh_shape(devices, dataclasses.asdict(config.mesh)))
    best = Setting(mesh, config.accumulation_steps, first.remat)
    while True:
        excess, seconds = rank(best)
        other = min(map(keeping_what_fits, _neighbours(best, config.data.batch_size)), key=rank)
        if rank(other) >= (excess, seconds * (1 - LEAST_GAIN)):
            others = (each for each in plans if plans[each] and each != best)
            return [best, *sorted(others, key=rank)]
        best = other


def _keeping(setting: Setting, more: int) -> Setting | None:
    model = ModelConfig(remat=setting.remat)
    level = more + (len(KEEPING) if model.remat == "none" else len(model.kept_levels))
    if not 0 <= level < len(KEEPING):
        return None
    return setting._replace(remat=model.keeping(KEEPING[level]).remat)


def _neighbours(setting: Setting, batch_size: int) -> Iterator[Setting]:
    sizes, steps = dataclasses.asdict(setting.mesh), setting.accumulation_steps
    yield from filter(None, (_keeping(setting, more) for more in (1, -1)))
    if same := _keeping(setting, 0):
        on_device = same.remat.removeprefix("offload,")
        yield same._replace(remat=on_device if on_device != same.remat else f"offload,{on_device}")
    if steps > 1:
        yield setting._replace(accumulation_steps=steps // _least_factor(steps))
    rows = batch_size // steps // math.prod(sizes[axis] for axis in BATCH)
    if rows > 1:
        yield setting._replace(accumulation_steps=steps * _least_factor(rows))
    for source, target in itertools.permutations(sizes, 2):
        if sizes[source] > 1:
            factor = _least_factor(sizes[source])
            moved = sizes | {source: sizes[source] // factor, target: sizes[target] * factor}
            total = batch_size // math.prod(moved[axis] for axis in BATCH)
            yield setting._replace(
                mesh=MeshConfig(**moved), accumulation_steps=math.gcd(steps, total)
            )


def _least_factor(number: int) -> int:
    return next(factor for factor in range(2, number + 1) if number % factor == 0)
