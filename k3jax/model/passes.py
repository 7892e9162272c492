"""One device's forward and backward pass over the layers, a step at a time. See schedule.py.

The backward pass is written out because autodiff would keep a copy of the whole residual bank for
every layer, whereas the bank only ever grows, so its last value serves them all.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P

from k3jax.model.cache import POOL, first_pool_layers, keys_of
from k3jax.model.config import ModelConfig
from k3jax.model.recomputation import pull_back, run_and_keep
from k3jax.model.residuals import (
    Attention,
    BankGradient,
    Sources,
    add_to_bank_gradient,
    attend,
    attend_gradients,
    mixed_again,
)
from k3jax.model.schedule import BLOCK, KEEP, Index, Step
from k3jax.model.stack import Branch, Stack, put, run_branch, take
from k3jax.model.sublayer import KINDS
from k3jax.model.trees import named_variables, with_leaves
from k3jax.model.types import Arrays, BatchInfo, Cache, Statistics
from k3jax.model.weights import Bits, Matrix, cast
from k3jax.parallel.sharding import gather_weight, row_major, scatter_gradient, sum_over_shards
from pallas_kernels.devices import target_platform
from pallas_kernels.scopes import RECOMPUTED


class Saved(NamedTuple):
    """What a sublayer leaves for the backward pass."""

    running: Array  # On the host, if `model.remat` says to offload.
    attention: Attention | None
    kept: dict[int, Array]


class Progress(NamedTuple):
    running: Array
    bank: Array | None
    cache: Cache
    statistics: Statistics
    losses: Arrays
    kept: Array | None  # The running sum after each layer in `Span.kept`.
    saved: dict[str, Saved]  # By kind, stacked.
    attention_sums: Arrays  # By kind, for `k3jax.probe`: each source's weight, over all tokens.


@dataclasses.dataclass(frozen=True)
class _Pass:
    config: ModelConfig
    stack: Stack
    info: BatchInfo
    specs: dict[str, dict[str, P]]  # How one layer of each weight is stored, by kind and name.
    prefetches: bool

    def weights(self, kind: str, index: Index) -> Branch:
        branch = cast(row_major(take(self.stack[kind], index)), self.config.dtype)
        variables, specs = named_variables(branch), self.specs[kind]
        if target_platform() == "cpu" and not isinstance(index, int):
            # A loop that finds its layer's norm scale or taps for itself is not vectorised.
            small = {k: x for k, x in variables.items() if not isinstance(x, Matrix | Bits)}
            variables |= {k: jax.lax.optimization_barrier(x) for k, x in small.items()}
        whole = {name: gather_weight(x, specs[name]) for name, x in variables.items()}
        return with_leaves(branch, {name: jax.tree.leaves(x)[0] for name, x in whole.items()})

    def sources(self, step: Step, running: Array, bank: Array | None) -> Sources:
        """When a block's first sublayer runs, the running sum has just moved to the bank."""
        size = self.config.residual_block or 1
        possible = range(step.layers[0] // size + 1, step.layers[-1] // size + 2)
        has_running = (step.layer % size > 0) | (KINDS[step.event].role != "attention")
        # With a cache the tokens are few, and a branch would cost more than reading every block.
        possible = possible[-1:] if self.info.is_cached else possible
        return Sources(running, bank, step.layer // size + 1, has_running, possible)


@dataclasses.dataclass(frozen=True)
class Forward(_Pass):
    is_paced: ClassVar[bool] = False
    read_from_stack: dict[str, tuple[str, ...]]  # See `Sublayer.read_from_stack`.

    def fetch(self, kind: str, index: Index) -> Branch:
        return self.weights(kind, index)

    def settle(self, now: Progress) -> Progress:
        return now

    def visit(self, step: Step, branch: Branch, now: Progress) -> Progress:
        kind, running = step.event, now.running
        if kind == BLOCK:
            bank = _put_if(step, now.bank, running)
            return now._replace(running=jnp.where(step.happens, 0, running), bank=bank)
        if kind == KEEP:
            return now._replace(kept=_put_if(step, now.kept, running))

        def recorded(stacks: dict[str, Any], value: Any) -> dict[str, Any]:
            return stacks | {kind: put(stacks[kind], step.number, value)} if stacks else stacks

        mix, attention = attend(branch.read, self.sources(step, running, now.bank))
        if now.saved:
            out, kept = run_and_keep(self.config, branch, mix, self.info)
            running, attention, kept = row_major((running, attention, kept))
            saved = Saved(self.offloaded(running), attention, kept)
            now = now._replace(saved=recorded(now.saved, saved))
        else:
            info, keys = self._place_in_cache(kind, step.number, now.cache)
            for name in self.read_from_stack.get(kind, ()):
                setattr(branch.body, name, getattr(self.stack[kind].body, name))
            own_cache = {name: now.cache[key] for name, key in keys.items()}
            out = run_branch(self.config, branch, mix, info, own_cache)
            written = {key: out.cache[name] for name, key in keys.items()}
            now = now._replace(cache=now.cache | written)
        if now.attention_sums:
            sums = recorded(now.attention_sums, summed(attention, self.info))
            now = now._replace(attention_sums=sums)
        return now._replace(
            running=running + out.y,
            statistics=recorded(now.statistics, out.statistics),
            losses=now.losses | {name: now.losses[name] + y for name, y in out.losses.items()},
        )

    def room_to_save(self, kind: str, now: Progress) -> Saved:
        def shapes(running: Array, bank: Array | None) -> Saved:
            branch = self.weights(kind, 0)
            mix, attention = attend(branch.read, Sources(running, bank, 1, True, range(1, 2)))
            return Saved(running, attention, run_and_keep(self.config, branch, mix, self.info)[1])

        count, one = len(self.config.layers_of[kind]), jax.eval_shape(shapes, now.running, now.bank)
        room = jax.tree.map(lambda x: jnp.empty((count, *x.shape), x.dtype), one)
        return room._replace(running=self.offloaded(room.running))

    def offloaded(self, x: Array) -> Array:
        return jax.device_put(x, jax.memory.Space.Host) if self.config.offloads else x

    def _place_in_cache(
        self, kind: str, index: Index, cache: Cache
    ) -> tuple[BatchInfo, dict[str, str]]:
        """Also returns the cache's key for each of the sublayer's own. It gets those arrays whole,
        since slicing out its layer would copy it."""
        if not self.info.is_cached:
            return self.info, {}
        keys = keys_of(kind, cache)
        first = first_pool_layers(self.config)[0].get(kind)
        if first is None:
            return dataclasses.replace(self.info, layer=index), keys
        info = dataclasses.replace(
            self.info, layer=index, pool_layer=self.info.pool_layer + first + index
        )
        return info, keys | {POOL: POOL}


def summed(attention: Attention | None, info: BatchInfo) -> Array:
    """Each source's weight [N + 1], summed over the batch's real tokens."""
    assert attention
    return sum_over_shards(attention.weights.sum((1, 2), where=info.real(attention.weights[0])))


def _put_if(step: Step, stack: Any, value: Array) -> Array:
    return put(stack, step.number, jnp.where(step.happens, value, take(stack, step.number)))


class Gradients(NamedTuple):
    running: Array
    bank: Array | None  # In float32.
    weights: dict[str, Arrays]  # By kind and name, stacked, in the dtype that each was used in.
    # These are put off: the bank's terms, and the last sublayer's gradients on their way.
    bank_terms: tuple[BankGradient, ...] = ()
    scattering: Arrays | None = None
    scattering_for: Step | None = None


@dataclasses.dataclass(frozen=True)
class Backward(_Pass):
    is_paced: ClassVar[bool] = True
    saved: dict[str, Saved]
    bank: Array | None
    d_kept: Array | None
    d_losses: Arrays

    def fetch(self, kind: str, index: Index) -> tuple[Branch, Array]:
        """With these, a sublayer's recomputation can begin, and send its tokens, while the one
        after it still runs."""
        running = take(self.saved[kind].running, index)
        if self.config.offloads:
            running = jax.device_put(running, jax.memory.Space.Device)
        with jax.named_scope(RECOMPUTED):
            return self.weights(kind, index), row_major(running)

    def settle(self, d: Gradients) -> Gradients:
        d = _store_scattered(d)
        if d.bank is None or self.bank is None:
            return d
        return d._replace(bank=add_to_bank_gradient(d.bank, self.bank, d.bank_terms), bank_terms=())

    def visit(self, step: Step, fetched: Any, d: Gradients) -> Gradients:
        if step.event == BLOCK:
            assert d.bank is not None and self.bank is not None
            d_block = add_to_bank_gradient(d.bank, self.bank, d.bank_terms, step.number)
            d_running = jnp.where(step.happens, d_block.astype(d.running.dtype), d.running)
            return d._replace(running=d_running)
        if step.event == KEEP:
            d_kept = jnp.where(step.happens, take(self.d_kept, step.number), 0)
            return d._replace(running=d.running + d_kept)
        (branch, running), saved = fetched, self.saved[step.event]
        d_y, (attention, kept) = d.running, row_major(take(saved[1:], step.number))
        sources = self.sources(step, running, self.bank)
        with jax.named_scope(RECOMPUTED):
            mix = mixed_again(sources, attention)
        own_losses = branch.body.loss_names(self.config)
        d_losses = {name: x for name, x in self.d_losses.items() if name in own_losses}
        d_branch, d_input = pull_back(self.config, branch, mix, self.info, kept, d_y, d_losses)
        if attention:
            d_read, d_input, term = attend_gradients(branch.read, sources, attention, d_input)
            d_read = {f"read.{name}": x for name, x in d_read.items()}
            d_branch = {name: d_read.get(name, x) for name, x in d_branch.items()}
            d = d._replace(bank_terms=(*d.bank_terms, term))
        # The last sublayer's gradients have had this one's time to arrive, and this one's have the
        # next one's. The barrier holds the compiler to that, so that no more than two are held.
        held = (d_y + d_input, d_branch, d.scattering)
        d_running, d_branch, arrived = jax.lax.optimization_barrier(held)
        d = _store_scattered(d._replace(scattering=arrived))
        variables, specs = named_variables(branch), self.specs[step.event]
        own = {k: scatter_gradient(x, variables[k], specs[k]) for k, x in d_branch.items()}
        return d._replace(running=d_running, scattering=own, scattering_for=step)


def _store_scattered(d: Gradients) -> Gradients:
    if not (step := d.scattering_for):
        return d
    stacks = put(d.weights[step.event], step.number, row_major(d.scattering))
    return d._replace(
        weights=d.weights | {step.event: stacks}, scattering=None, scattering_for=None
    )
