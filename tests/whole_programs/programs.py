"""The presets' real programs, a few layers deep, and a walk over what they would run."""

import dataclasses
from typing import NamedTuple

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from k3jax.inference.config import EngineConfig, choose_sizes
from k3jax.inference.placement import resident, serving_mesh
from k3jax.inference.programs import largest_shapes, trace_programs
from k3jax.model.accounting import abstract_model
from k3jax.model.trees import on_devices
from k3jax.planning.meshes import planned_mesh
from k3jax.planning.plan import planned_model
from k3jax.training.compiling import trace_step
from k3jax.training.presets import freeze, with_overrides

LAYERS = "KKM"  # A dense layer and two with experts: each kind of sublayer is compiled only once.


def shallow(preset, **settings):
    """Keys are spelt as in `model__dtype`."""
    overrides = [(key.replace("__", "."), str(value)) for key, value in settings.items()]
    return freeze(with_overrides(preset, [("model.layers", LAYERS), *overrides]))


def training_mesh(config, devices):
    return planned_mesh(devices, dataclasses.asdict(config.mesh))


def training_step(config):
    return trace_step(config, planned_model(config))


def served_model(config):
    model = planned_model(config)
    return model.plain(model.uses_mxfp4)


def engine_mesh(model, devices):
    return planned_mesh(devices, serving_mesh(model, devices))


def engine_programs(model, **options):
    """The largest prefill and decode, for the longest context."""
    sizes = choose_sizes(EngineConfig(**options), model, 2**33, 0)
    sizes = dataclasses.replace(sizes, context=2**20)
    weights = on_devices(jax.eval_shape(resident, abstract_model(model, model.dtype)))
    decode, *drafts, prefill = shapes = largest_shapes(sizes)
    programs = trace_programs(weights, sizes, shapes)
    found = {"prefill": programs["forward", prefill], "decode": programs["forward", decode]}
    for shape in drafts:
        found |= {"verify": programs["forward", shape], "commit": programs["pick", shape]}
    return found


class Op(NamedTuple):
    equation: core.JaxprEqn
    kernel: str | None  # The name of the Pallas kernel that it is, or is in.
    is_widened: bool  # Whether all its operands were bfloat16 a moment ago.


def operations(traced):
    """Every equation that is not dead code, at any depth."""
    jaxpr = traced.jaxpr.jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))

    def walk(jaxpr, kernel):
        widened = set()
        for equation in jaxpr.eqns:
            operands, inside = equation.invars, kernel
            is_cast = equation.primitive.name == "convert_element_type"
            if is_cast and operands[0].aval.dtype == "bfloat16":
                widened.add(id(equation.outvars[0]))
            if equation.primitive.name == "pallas_call":
                inside = equation.params["name"] or "megablox"  # The only one with no name.
            yield Op(equation, inside, all(id(x) in widened for x in operands))
            for inner in core.jaxprs_in_params(equation.params):
                yield from walk(inner, inside)

    return list(walk(live, None))


def named(ops, primitive):
    return [op for op in ops if op.equation.primitive.name == primitive]
