"""What a sublayer is, and the table of its kinds.

Every layer is an attention sublayer and then a feed-forward one. All that the rest of k3jax needs
to know of a kind, it asks of the kind's class. docs/extending.md shows how to write one.
"""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from k3jax.errors import require
from k3jax.model.types import Arrays, BatchInfo, Statistics, SublayerOutput
from k3jax.parallel.sharding import Axes, is_variable, shards
from pallas_kernels.experts.mxfp4 import GROUP

if TYPE_CHECKING:  # A config looks its letters up in the table.
    from k3jax.model.config import ModelConfig

type Role = Literal["attention", "feed_forward"]


class State(NamedTuple):
    """An array of fixed size that the cache keeps for each sequence. It starts as zeros."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    axes: tuple[Axes, ...] = ()  # The mesh axes that split it.


class Statistic(NamedTuple):
    """An array that a sublayer counts of a batch."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    combine: Literal["sum", "max"] = "sum"  # Over devices and micro-batches.


class UpdateOptions(NamedTuple):
    """The optimiser's settings that `Sublayer.after_update` follows."""

    qk_clip: float | None
    balance_experts: bool


class Sublayer(nnx.Module):
    """A kind of sublayer. Only `__init__` and `__call__` must be written.

    Attributes:
        splits: The mesh axes that it can be split along, each with the config key that the axis
            must divide, if any. Unless `context` and `tensor` are here, it needs whole rows.
        losses: The names of the losses that it returns.
        takes_flat_batches: Whether its call may get a flat batch (see `BatchInfo.parts`), and so
            read its weights once in a step. If not, it is called once for each part.
    """

    kind: ClassVar[str]
    letter: ClassVar[str]
    role: ClassVar[Role]
    splits: ClassVar[Mapping[str, str | None]] = {}
    losses: ClassVar[tuple[str, ...]] = ()
    takes_flat_batches: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls):  # What holds for its base's call may not hold for its own.
            cls.takes_flat_batches = vars(cls).get("takes_flat_batches", False)

    def __init__(self, config: "ModelConfig", key: Array):
        raise NotImplementedError

    def __call__(self, x: Array, info: BatchInfo, cache: Arrays) -> SublayerOutput:
        """Takes one device's share of the normalised input [B, T, D], with the weights gathered."""
        raise NotImplementedError

    @classmethod
    def loss_names(cls, config: "ModelConfig") -> tuple[str, ...]:
        """For a kind whose `losses` depend on the config."""
        return cls.losses

    @classmethod
    def states(cls, config: "ModelConfig") -> dict[str, State]:
        """What it caches for each sequence, as KDA does."""
        return {}

    @classmethod
    def draft_states(cls, config: "ModelConfig", length: int) -> dict[str, State]:
        """What its call writes, for each row, in place of its states if `info.has_drafts`."""
        return {}

    @classmethod
    def commit(cls, cache: Arrays, info: BatchInfo) -> Arrays:
        """Brings its states past the accepted tokens, which are those that `info` marks as real."""
        raise NotImplementedError

    @classmethod
    def entry_width(cls, config: "ModelConfig") -> int:
        """How many values it caches for each token, as softmax attention does."""
        return 0

    @classmethod
    def statistics(cls, config: "ModelConfig") -> dict[str, Statistic]:
        return {}

    @classmethod
    def metrics(cls, statistics: Arrays) -> Arrays:
        """The numbers to record of a step, from the stacked statistics of all its layers."""
        return {}

    def after_update(self, statistics: Arrays, options: UpdateOptions) -> Arrays:
        """New values for some of its weights, by name, once the optimiser has taken its step."""
        return {}

    @classmethod
    def mixing_multiplies(cls, config: "ModelConfig", length: int) -> float:
        """A token's multiply-adds that involve no weight, in a document of `length` tokens."""
        return 0

    @classmethod
    def idle_parameters(cls, config: "ModelConfig") -> int:
        """How many of its parameters one token does not use."""
        return 0

    @classmethod
    def chosen_kernels(
        cls, config: "ModelConfig", is_cached: bool
    ) -> dict[str, tuple[str, str | None]]:
        """For the log: the kernel that each of its ops gets here, and the reason for a fallback."""
        return {}

    def read_from_stack(self, config: "ModelConfig") -> tuple[str, ...]:
        """Asked of a whole stack: the attributes that, with a cache, it takes with all their layers
        and indexes by `info.layer`, since slicing out one layer would copy it."""
        return ()


KINDS: dict[str, type[Sublayer]] = {}
BUILT_IN = ("kda", "mla", "sparse", "dense", "moe")


def register[T: type[Sublayer]](kind: str, *, letter: str, role: Role) -> Callable[[T], T]:
    """A decorator that enters a subclass of `Sublayer` in the table of kinds.

    Args:
        kind: The name under which its weights are stored.
        letter: Stands for it in `model.layers` or in `model.feed_forward`.
        role: "attention" or "feed_forward", which says in which of those two.
    """
    require(
        kind.isidentifier() and kind.islower() and not hasattr(nnx.Module, kind),
        f"A kind's name must be a lower-case word of its own, like rope, not {kind!r}.",
    )
    require(len(letter) == 1 and letter.isalpha(), f"letter must be one letter, not {letter!r}.")
    require(
        role in ("attention", "feed_forward"),
        f"role must be attention or feed_forward, not {role!r}.",
    )
    require(kind not in BUILT_IN or kind not in KINDS, f"{kind} is built in; choose another name.")
    owner = letters(role).get(letter, kind)
    require(owner == kind, f"The letter {letter} stands for {owner} already; choose another.")

    def enter(cls: T) -> T:
        require(issubclass(cls, Sublayer), f"{cls.__name__} must be a subclass of Sublayer.")
        if kind in KINDS:  # As when a notebook's cell is run again.
            jax.clear_caches()
        cls.kind, cls.letter, cls.role = kind, letter, role
        KINDS[kind] = cls
        return cls

    return enter


def letters(role: Role) -> dict[str, str]:
    """The kinds that have this role, by their letters."""
    return {cls.letter: kind for kind, cls in KINDS.items() if cls.role == role}


def check_attributes(sublayer: Sublayer) -> None:
    """Refuses what would be trained, or stay fixed, against its author's intent."""
    kind = type(sublayer).__name__
    for path, module in nnx.iter_modules(sublayer):
        for name, value in vars(module).items():
            held = jax.tree.leaves(value, lambda x: is_variable(x) or isinstance(x, nnx.Module))
            where = ".".join(map(str, (kind, *path, name)))
            require(
                not any(isinstance(x, Array | np.ndarray) for x in held),
                f"{where} is a bare array; wrap it in nnx.Param to train it, or in nnx.Variable to "
                "keep it as it is.",
            )
            require(
                not any(isinstance(x, nnx.RngState) for x in held),
                f"{where} is random state, which a sublayer's call cannot advance: it would draw "
                "the same numbers in every step. Leave it out.",
            )


def check_output(
    kind: type[Sublayer],
    config: "ModelConfig",
    out: object,
    x: Array,
    info: BatchInfo,
    cache: Arrays,
) -> None:
    """A user's sublayer is told what is wrong, and nothing that it returns is dropped unseen."""
    require(
        isinstance(out, SublayerOutput) and out.y.shape == x.shape,
        f"{kind.__name__} must return a SublayerOutput whose y is shaped like its input.",
    )
    assert isinstance(out, SublayerOutput)
    stale = [name for name, old in cache.items() if out.cache.get(name, old) is old]
    if any(part.has_drafts for part in (info, *info.parts)):
        stale = [name for name in stale if name not in kind.states(config)]
    require(
        not stale,
        f"{kind.__name__} did not update {stale} in its cache; return SublayerOutput(y, cache) "
        "with the cache that layers.write_states or layers.attention gave it.",
    )
    losses = dict.fromkeys(kind.loss_names(config))
    declared = {"cache": cache} if info.is_cached else {"losses": losses}
    for part, names in (declared | {"statistics": kind.statistics(config)}).items():
        returned = getattr(out, part)
        require(
            returned.keys() == names.keys() or (part == "statistics" and not info.statistics),
            f"{kind.__name__} returned the {part} {sorted(returned)}, but its class declares "
            f"{sorted(names)}; make the two agree.",
        )


def empty_statistics(config: "ModelConfig") -> Statistics:
    """The statistics before any token is counted."""

    def empty(statistic: Statistic, count: int) -> Array:
        is_integer = jnp.issubdtype(statistic.dtype, jnp.integer)
        lowest = jnp.iinfo(statistic.dtype).min if is_integer else -jnp.inf
        value = 0 if statistic.combine == "sum" else lowest
        return jnp.full((count, *statistic.shape), value, statistic.dtype)

    return {
        kind: {name: empty(x, len(layers)) for name, x in KINDS[kind].statistics(config).items()}
        for kind, layers in config.layers_of.items()
    }


def merge_statistics(config: "ModelConfig", a: Statistics, b: Statistics) -> Statistics:
    """The statistics of two batches together. A kind may have a prefix, as in mtp.moe."""
    combine = {"sum": jnp.add, "max": jnp.maximum}
    return {
        kind: {
            name: combine[statistic.combine](a[kind][name], b[kind][name])
            for name, statistic in KINDS[kind.rpartition(".")[2]].statistics(config).items()
        }
        for kind in a
    }


def check_mesh(config: "ModelConfig") -> None:
    """Names the first size that the current mesh cannot split evenly."""
    splits: list[tuple[str, str]] = [("fsdp", "width")]
    for kind in config.layers_of | (config.mtp_layer.layers_of if config.mtp else {}):
        own = KINDS[kind].splits
        splits += [(axis, key) for axis, key in own.items() if key]
        for axis in ("context", "tensor"):
            require(
                axis in own or shards(axis) == 1,
                f"mesh.{axis}={shards(axis)} splits rows, which the {kind} sublayer needs whole: "
                f"its `splits` lack {axis}. Give those devices to mesh.fsdp or mesh.data.",
            )
    for axis, key in splits:
        size = getattr(config, key)
        require(
            size % shards(axis) == 0,
            f"mesh.{axis}={shards(axis)} does not divide the model: model.{key} is {size}. Make "
            f"it {math.gcd(size, shards(axis))}, and give the other devices to another axis.",
        )
    require(
        not config.uses_mxfp4 or config.expert_hidden // GROUP % shards("tensor") == 0,
        f"mesh.tensor={shards('tensor')} would split MXFP4's groups of {GROUP}; it must divide "
        f"{config.expert_hidden // GROUP}, since model.expert_hidden is {config.expert_hidden}.",
    )


def padded_length(config: "ModelConfig", length: int) -> int:
    """The shortest row of `length` tokens or more that the current mesh can split."""
    pieces, unit = shards("context"), shards("tensor")
    if pieces > 1:
        # MLA trades halves of pieces, and a convolution looks back no further than one piece.
        length, unit = max(length, pieces * (config.conv_size - 1)), pieces * math.lcm(unit, 2)
    return length + -length % unit
