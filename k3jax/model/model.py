"""The whole model: embedding, layers and output head. `plain_forward` shows what it computes."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from k3jax.errors import require
from k3jax.model import head, rows
from k3jax.model.config import LEARNING_KEYS, RUN_KEYS, ModelConfig
from k3jax.model.executor import first_residual, run_layers
from k3jax.model.images import NO_TOWER, ImageLike
from k3jax.model.mtp import Predictor
from k3jax.model.origin import Origin, Settings
from k3jax.model.residuals import AttnResidual, all_sources, attend
from k3jax.model.rows import Ids, as_ids, check_ids
from k3jax.model.schedule import Span
from k3jax.model.splicing import ImageTokens, spliced
from k3jax.model.stack import Stack, adapted_body
from k3jax.model.sublayer import Sublayer, check_mesh
from k3jax.model.types import Batch, BatchInfo, Cache, Output, Residual
from k3jax.model.vision import Vision, image_tokens
from k3jax.model.weights import Embedding, cast, key_stream, sharded_param
from k3jax.parallel.sharding import BATCH, SEQUENCE, mesh_of, per_shard, shard
from k3jax.settings import from_dict

type Images = Sequence[Sequence[ImageLike]]  # For each row, one for each of its placeholders.


def plain_forward(model: "Model", tokens: Array) -> Array:
    """Kimi K3, as its report defines it: maps ids [B, T], a document a row, to logits [B, T, V].

    Calling the model gives the same logits and gradients, on any mesh and from a program whose size
    does not grow with depth. This runs on one device, and is for reading and for copying.
    """
    config, info = (
        model.config,
        BatchInfo(kernels=model.config.kernels, indexer=model.config.indexer),
    )
    bank: list[Array] = []  # The embedding, and then the sum of each finished block.
    block = [model.embed(tokens)]  # The sum of the present block so far, once it has a term.
    for layer in range(len(config.layers)):
        if config.residual_block and layer % config.residual_block == 0:
            bank, block = bank + block, []
        # KDA or MLA, and then a dense MLP or the mixture of experts.
        for attn_residual, sublayer in model.sublayers(layer):
            y = sublayer(attn_residual.mix(bank + block), info, {}).y
            block = [sum(block, y)]
    return model.logits(model.read.mix(bank + block))


class Model(nnx.Module):
    """Kimi K3. It is a pytree, so `jax.jit` and `jax.grad` take it as an argument."""

    def __init__(self, config: ModelConfig, key: Array):
        require(config.vocab_size, "model.vocab_size is not set; give the tokenizer's size.")
        assert config.vocab_size
        check_mesh(config)
        keys = key_stream(key)
        vocabulary, width = config.vocab_size, config.width
        self._settings = Settings(config, Origin())
        self.embedding = sharded_param(Embedding, next(keys), (vocabulary, width), 1.0)
        self.stack = Stack(config.architecture, next(keys))
        self.read = AttnResidual(config)
        self.head = sharded_param(Embedding, next(keys), (width, vocabulary), 0.5 * width**-0.5)
        if config.mtp:
            self.mtp = Predictor(config, next(keys))
        if config.vision_layers:
            self.vision = Vision(config, jax.random.fold_in(key, 2**20))

    @property
    def config(self) -> ModelConfig:
        return self._settings.config

    @property
    def origin(self) -> Origin:
        return self._settings.origin

    def __call__(
        self, tokens: Ids, segment_ids: Ids | None = None, *, images: Images | None = None
    ) -> Array:
        """Maps ids [B, T] to float32 logits [B, T, V].

        A change in `segment_ids` [B, T] starts a new document. 0 is padding, which may be anywhere
        and is skipped as if it were not there; its logits mean nothing.

        `images` has, for each row, a path, bytes or a Pillow image for each `config.image_id` in
        it. That id gives way to all the image's tokens, so T grows, and shorter rows are padded.
        """
        batch = rows.checked(self.config, tokens, segment_ids)
        with mesh_of(self):
            return _logits_of_rows(self, batch if images is None else spliced(self, batch, images))

    def forward(
        self,
        tokens: Ids | Batch | None = None,
        segment_ids: Ids | None = None,
        *,
        embeddings: Array | None = None,
        images: Images | None = None,
        layers: Iterable[int] = (),
    ) -> Output:
        """Runs all but the head.

        Args:
            tokens: Ids [B, T], or a whole `Batch`.
            segment_ids: As in a call of the model.
            embeddings: [B, T, D], in place of `tokens`.
            images: As in a call of the model.
            layers: The numbers of the layers whose outputs to give in `Output.layers`.
        """
        if isinstance(tokens, Batch):
            require(
                segment_ids is None and embeddings is None and images is None,
                "A Batch holds its own segment_ids, embeddings and images; give it alone.",
            )
            given = (tokens.tokens, tokens.segment_ids, tokens.embeddings, tokens.is_packed)
            batch = dataclasses.replace(rows.checked(self.config, *given), patches=tokens.patches)
        else:
            batch = rows.checked(self.config, tokens, segment_ids, embeddings)
        with mesh_of(self):
            batch = batch if images is None else spliced(self, batch, images)
            return _forward_rows(self, batch, _layer_numbers(layers, self.config))

    def embed(self, tokens: Ids) -> Array:
        """Ids [B, T] -> [B, T, D]."""
        ids = check_ids(as_ids(tokens, "tokens"), self.config)
        with mesh_of(self):
            return head.embed(self.embedding, ids, self.config.pad_id, self.config.dtype)

    def logits(self, hidden: Array) -> Array:
        """[B, ..., D] -> float32 [B, ..., V]."""
        _check_hidden(hidden, self.config)
        with mesh_of(self):
            return head.logits(self.head, hidden)

    def cross_entropy(self, hidden: Array, targets: Ids) -> Array:
        """Each token's loss [B, T], without ever holding the logits of the whole batch."""
        ids = check_ids(as_ids(targets, "targets"), self.config)
        _check_hidden(hidden, self.config)
        require(
            ids.shape == hidden.shape[:2],
            f"targets must be {hidden.shape[:2]} like the hidden states, not {ids.shape}.",
        )
        with mesh_of(self):
            return head.cross_entropy(self.head, hidden, ids, self.config.kept_levels)

    def run_layers(
        self, residual: Residual | Array, start: int = 0, stop: int | None = None
    ) -> Residual:
        """Runs layers `start` to `stop - 1` on rows that are one document each.

        For layer 0, `residual` is the embeddings [B, T, D]. `read_out` takes the last one.
        """
        depth = len(self.config.layers)
        stop = depth if stop is None else stop
        require(0 <= start < stop <= depth, f"Layers {start} to {stop} are not among the {depth}.")
        require(
            isinstance(residual, Residual) or start == 0,
            f"Layer {start} takes the Residual that run_layers returned for the layers before it.",
        )
        if not isinstance(residual, Residual):
            rows.checked(self.config, None, None, residual)
        with mesh_of(self):
            return _run_span(self.stack, residual, Span(self.config, start, stop))

    def read_out(self, residual: Residual) -> Array:
        """The head's input [B, T, D], from what the last layer returned."""

        def local(read: AttnResidual, residual: Residual) -> tuple[Array, None]:
            return read(attend(read, all_sources(residual))[0]), None

        with mesh_of(self):
            return per_shard(local, self.read, residual, like=residual.running)[0]

    def sublayers(self, layer: int) -> Iterator[tuple[AttnResidual, Sublayer]]:
        """Copies of one layer's two sublayers, each with the attention residual that feeds it."""
        for kind, layers in self.config.layers_of.items():
            if layer in layers:
                branch = jax.tree.map(operator.itemgetter(layers.index(layer)), self.stack[kind])
                yield branch.read, adapted_body(cast(branch, self.config.dtype), self.config)

    def extend(
        self, cache: Cache, tokens: Array, info: BatchInfo, images: ImageTokens | None = None
    ) -> tuple[Array, Cache]:
        """Feeds in tokens [B, T] after what `cache` holds. Gives the head's input, and the cache.

        `info` is from `BatchInfo.after_cache`, or is a flat batch of such parts.
        """
        tokens, info = jax.tree.map(lambda x: shard(x, BATCH) if jnp.ndim(x) else x, (tokens, info))
        x = self.embed(tokens)
        output = _forward(self, images.over(x) if images else x, info, cache=cache)
        return output.hidden, output.cache

    def predict_next(
        self, hidden: Array, following: Array, info: BatchInfo, cache: Cache | None = None
    ) -> Output:
        """Multi-token prediction. From the head's input at each token, and the ids [B, T] that
        follow those tokens, it gives the head's input for the ids after that."""
        return self.mtp(self.config, hidden, self.embed(following), info, cache or {})

    def without_mtp(self) -> "Model":
        """The same weights, not copied, less the multi-token prediction layer if there is one."""
        if not self.config.mtp:
            return self
        model = self._with(Settings(dataclasses.replace(self.config, mtp=False), self.origin))
        del model.mtp
        return model

    def replace(self, **settings: Any) -> "Model":
        """The same weights, not copied, to be run in another way: as `replace(remat="none")`."""
        known = (*RUN_KEYS, *LEARNING_KEYS)
        others = sorted(settings.keys() - set(known))
        require(not others, f"replace takes {', '.join(known)}, not {', '.join(others)}.")
        return self._with(Settings(dataclasses.replace(self.config, **settings), self.origin))

    def with_origin(self, origin: Origin) -> "Model":
        """The same weights, not copied."""
        return self._with(Settings(self.config, origin))

    def _with(self, settings: Settings) -> "Model":
        model = jax.tree.map(lambda x: x, self)
        model._settings = settings
        return model

    def __repr__(self) -> str:
        config = self.config

        def line(name: str, part: object) -> str:
            sizes = [x.size for x in jax.tree.leaves(part) if hasattr(x, "size")]
            return f"  {name}: {sum(sizes):,} values\n"

        stacks = (
            line(f"{len(layers)} x {kind}", self.stack[kind])
            for kind, layers in config.layers_of.items()
        )
        tower = line("vision", self.vision) if config.vision_layers else ""
        return (
            f"Model(layers={config.layers!r}, width={config.width}, vocab_size={config.vocab_size},"
            f" dtype={config.dtype!r}\n{tower}{line('embedding', self.embedding)}"
            f"{''.join(stacks)}{line('head', (self.read, self.head))})"
        )

    __str__ = __repr__


def create_model(config: ModelConfig | Mapping[str, Any], seed: int = 0) -> Model:
    """A model with random float32 weights, born sharded on the current mesh.

    `config` is a ModelConfig, or the `model` section of a training config.
    """
    if not isinstance(config, ModelConfig):
        require(hasattr(config, "items"), f"config must be a ModelConfig, not {config!r}.")
        config = from_dict(ModelConfig, config, "model.")
    return _create_model(config, seed)


@jax.jit(static_argnums=0)
def _create_model(config: ModelConfig, seed: int) -> Model:
    return Model(config, jax.random.key(seed))


def _forward(
    model: Model, x: Array, info: BatchInfo, kept: tuple[int, ...] = (), cache: Cache | None = None
) -> Output:
    """Takes embeddings [B, T, D], in rows that are as `BatchInfo` promises."""
    config = model.config
    span = Span(config, 0, len(config.layers), kept)
    end = run_layers(span, model.stack, first_residual(config, x), info, cache)
    return Output(
        hidden=model.read_out(Residual(end.running, end.bank)),
        bank=end.bank,
        layers={} if end.kept is None else dict(zip(kept, jnp.unstack(end.kept), strict=True)),
        losses=end.losses,
        statistics=end.statistics,
        cache=end.cache,
    )


def _embedded(model: Model, batch: Batch) -> Array:
    if batch.embeddings is not None:
        return batch.embeddings.astype(model.config.dtype)
    assert batch.tokens is not None
    return model.embed(batch.tokens)


@jax.jit(static_argnums=2)
def _forward_rows(model: Model, batch: Batch, kept: tuple[int, ...]) -> Output:
    if batch.patches:
        require(model.config.vision_layers, NO_TOWER)
        vectors = image_tokens(model.vision, model.config, batch.patches)
        images = ImageTokens(vectors, batch.patches.places[..., 2] > 0)
        batch = dataclasses.replace(
            batch, tokens=None, embeddings=images.over(_embedded(model, batch))
        )
    batch, arrangement = rows.packed(batch, model.config)
    info = BatchInfo(batch.segment_ids, statistics=True)
    output = _forward(model, _embedded(model, batch), info, kept)

    def as_given(x: Array) -> Array:
        return arrangement.unpadded(arrangement.in_given_order(x))

    return dataclasses.replace(
        output,
        hidden=as_given(output.hidden),
        bank=None if output.bank is None else jax.vmap(as_given)(output.bank),
        layers={layer: as_given(x) for layer, x in output.layers.items()},
    )


@jax.jit
def _logits_of_rows(model: Model, batch: Batch) -> Array:
    batch, arrangement = rows.packed(batch, model.config)
    hidden = _forward(model, _embedded(model, batch), BatchInfo(batch.segment_ids)).hidden
    return arrangement.unpadded(model.logits(arrangement.in_given_order(hidden)))


@jax.jit(static_argnums=2)
def _run_span(stack: Stack, residual: Residual | Array, span: Span) -> Residual:
    if not isinstance(residual, Residual):
        x = shard(residual.astype(span.config.dtype), BATCH, SEQUENCE)
        residual = first_residual(span.config, x)
    end = run_layers(span, stack, residual, BatchInfo())
    return Residual(end.running, end.bank)


def _check_hidden(hidden: Array, config: ModelConfig) -> None:
    shape = list(np.shape(hidden))
    require(shape[-1:] == [config.width], f"hidden must be [..., {config.width}], not {shape}.")


def _layer_numbers(layers: Iterable[int], config: ModelConfig) -> tuple[int, ...]:
    depth = len(config.layers)
    numbers = list(layers) if isinstance(layers, Iterable) else [-1]
    require(
        all(isinstance(x, int | np.integer) and 0 <= x < depth for x in numbers),
        f"layers must be a list of numbers from 0 to {depth - 1}, not {layers!r}.",
    )
    return tuple(sorted(set(map(int, numbers))))
