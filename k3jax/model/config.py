"""The model's sizes and switches."""

import dataclasses
from typing import Any, Literal

from k3jax.errors import require
from k3jax.model.sublayer import Role, letters
from k3jax.model.types import KERNELS
from k3jax.settings import check_types
from pallas_kernels.delta_attention.gpu import HEAD_SIZES
from pallas_kernels.experts.mxfp4 import GROUP
from pallas_kernels.recomputation import LEVELS

# How the model is run, as against what it is: the same weights work under any of these.
EXECUTION_KEYS = ("dtype", "scan_layers", "remat", "kernels")
# All that leaves the weights' shapes and the logits alone, but for rounding.
RUN_KEYS = (*EXECUTION_KEYS, "stop_ids", "pad_id")
# Which of the optional parts learn. They too leave the weights' shapes alone.
LEARNING_KEYS = ("indexer", "tower")
# How the weights are held and tuned, which a run chooses whatever model it starts from.
TUNING_KEYS = (
    *("packed_experts", "quantize_experts", "lora_rank", "lora_alpha", "lora_targets"),
    *LEARNING_KEYS,
)
INDEXER_KEYS = ("index_topk", "index_heads", "index_head_size")
PREPROCESSING_KEYS = (
    *("image_patch_limit", "image_side_limit", "image_mean", "image_std"),
    *("image_background", "blend_before_resize"),
)
VISION_KEYS = (
    *("vision_layers", "vision_width", "vision_heads", "vision_head_size", "vision_hidden"),
    *("patch_size", "merge_size", "position_table", "projector_epsilon", "image_id"),
    *PREPROCESSING_KEYS,
)
# What a sublayer keeps for the backward pass, from its input alone to the most. See `model.remat`.
KEEPING = ("sublayer", *LEVELS)
UNFITTED = "latent"  # What "auto" keeps where nothing knows how much memory is free.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The defaults are K3's switches at a toy size. docs/config.md describes every field."""

    vocab_size: int | None = None  # Training fills this in from the tokenizer.
    width: int = 128
    layers: str = "KKKM"  # A letter for each layer's attention: K is KDA, M MLA, S sparse MLA.
    # The same for its feed-forward sublayer: D is dense and E has experts.
    # None leaves that to `dense_layers` and `moe_every`.
    feed_forward: str | None = None
    residual_block: int | None = 2  # Layers a block of attention residuals. None: plain residuals.
    norm_epsilon: float = 1e-5

    kda_heads: int = 4
    kda_head_size: int = 32
    conv_size: int = 4
    decay_lower_bound: float | None = -5.0  # None: the unbounded softplus decay.
    kda_full_rank_gate: bool = True

    mla_heads: int = 4
    query_rank: int | None = 64  # None: one full-rank projection.
    kv_rank: int = 64
    key_size: int = 32
    shared_key_size: int = 16  # The "rope" channels, which are never rotated.
    value_size: int = 32
    mla_gate: bool = True
    index_topk: int = 64  # How many tokens a query of a sparse layer attends to.
    index_heads: int = 4
    index_head_size: int = 32

    activation: str = "situ"
    situ_gate_cap: float = 4.0
    situ_up_cap: float | None = 25.0
    dense_layers: int = 1
    dense_hidden: int = 384
    moe_every: int = 1
    experts: int = 8  # 0: every layer is dense.
    experts_per_token: int = 2
    expert_hidden: int = 128
    expert_width: int | None = 64  # The latent that experts work in. None: the model's width.
    expert_norm: bool = True
    shared_experts: int = 1
    renormalize: bool = True
    routed_scale: float = 1.0

    mtp: bool = False  # One more layer, which predicts the token after the next.

    vision_layers: int = 0  # 0: there is no vision tower.
    vision_width: int = 64
    vision_heads: int = 2
    vision_head_size: int = 32
    vision_hidden: int = 128
    patch_size: int = 14
    merge_size: int = 2  # A token stands for a square of so many patches a side.
    position_table: tuple[int, ...] = (8, 8)
    projector_epsilon: float = 1e-5
    image_id: int | None = None  # The placeholder. Training fills this in from the tokenizer.
    image_patch_limit: int = 65_536
    image_side_limit: int = 512  # In patches.
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_background: tuple[int, ...] = (8, 255, 180)  # A chessboard's square and its two shades.
    blend_before_resize: bool = False

    pad_id: int | None = None
    stop_ids: tuple[int, ...] = ()

    packed_experts: bool = False  # The routed experts are held in MXFP4, and so are frozen.
    quantize_experts: bool = False  # They compute on MXFP4 weights and MXFP8 inputs.
    lora_rank: int | None = None
    lora_alpha: float = 32.0
    lora_targets: tuple[str, ...] = ("*",)
    # With None, the trainer decides these by the kind of run and by its data.
    indexer: Literal["frozen", "trained", "warm_up"] | None = None
    tower: Literal["frozen", "trained", "projector"] | None = None

    dtype: str = "float32"
    scan_layers: bool = True
    remat: str = "auto"
    kernels: str = "auto"

    def __post_init__(self) -> None:
        check_types(self, "model.")
        may_be_zero: tuple[str, ...] = (
            "dense_layers",
            "experts",
            "shared_experts",
            "shared_key_size",
            "pad_id",
        )
        may_be_zero += ("vision_layers", "image_id")
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, int | float):
                continue
            if name == "decay_lower_bound":
                require(value < 0, f"model.{name} must be negative, or None, not {value}.")
            elif name in may_be_zero:
                require(value >= 0, f"model.{name} must be 0 or more, not {value}.")
            else:
                require(value > 0, f"model.{name} must be positive, not {value}.")
        self._check_letters()
        self._check_vision()
        require(
            not self.experts or self.experts_per_token <= self.experts,
            f"model.experts_per_token ({self.experts_per_token}) cannot exceed model.experts "
            f"({self.experts}).",
        )
        choices = {
            "activation": ("situ", "silu"),
            "dtype": ("float32", "bfloat16"),
            "kernels": tuple(KERNELS),
        }
        for name, allowed in choices.items():
            value = getattr(self, name)
            require(
                value in allowed, f"model.{name} must be {' or '.join(allowed)}, not {value!r}."
            )
        require(
            self.remat in ("none", "offload")
            or self.remat.removeprefix("offload,") in ("auto", *KEEPING),
            f"model.remat must be auto, {', '.join(KEEPING)}, none or offload, not {self.remat!r}. "
            "To offload and to keep more as well, join the two, as in offload,auto.",
        )
        require(self.lora_targets, "model.lora_targets is empty; '*' names every matrix.")
        if self.uses_mxfp4:
            sizes: tuple[int, ...] = (self.expert_width or self.width, self.expert_hidden)
            require(
                "moe" in self.layers_of and all(size % GROUP == 0 for size in sizes),
                f"MXFP4 needs routed experts whose widths are multiples of {GROUP}; this model "
                + (f"has {sizes[0]} and {sizes[1]}." if "moe" in self.layers_of else "has none."),
            )
        if self.kernels.startswith("interpret") and "K" in self.layers:
            size, bound = self.kda_head_size, self.decay_lower_bound
            chip, sizes = ("TPU", (128,)) if self.kernels == "interpret" else ("GPU", HEAD_SIZES)
            require(
                size in sizes and bound is not None and bound >= -5,
                f"model.kernels={self.kernels} runs the {chip} kernel, which needs "
                f"model.kda_head_size={' or '.join(map(str, sizes))} and a model.decay_lower_bound "
                f"of -5 or more, not {size} and {bound}.",
            )

    def _check_letters(self) -> None:
        roles: dict[str, Role] = {"layers": "attention", "feed_forward": "feed_forward"}
        for key, role in roles.items():
            given, known = getattr(self, key), letters(role)
            choices = " and ".join(f"{letter} ({kind.upper()})" for letter, kind in known.items())
            require(
                given is None or (given and set(given) <= known.keys()),
                f"model.{key} must be letters {choices}, one for each layer, not {given!r}. For a "
                "kind of sublayer of your own, first import the file that registers it.",
            )
        if self.feed_forward:
            require(
                len(self.feed_forward) == len(self.layers),
                f"model.feed_forward has {len(self.feed_forward)} letters, but model.layers has "
                f"{len(self.layers)}; give each layer one in both.",
            )
            require(
                (self.dense_layers, self.moe_every) == (ModelConfig.dense_layers, 1),
                "model.feed_forward replaces model.dense_layers and model.moe_every; unset them.",
            )
            require(
                self.experts or "E" not in self.feed_forward,
                "model.feed_forward has an E, but model.experts is 0.",
            )

    def _check_vision(self) -> None:
        table, board = self.position_table, self.image_background
        is_board = len(board) == 3 and board[0] > 0 and all(0 <= x < 256 for x in board[1:])
        rules = {
            "vision_head_size": (self.vision_head_size % 4 == 0, "a multiple of 4"),
            "position_table": (len(table) == 2 and min(table) > 0, "its rows and its columns"),
            "image_mean": (len(self.image_mean) == 3, "three numbers"),
            "image_std": (len(self.image_std) == 3 and all(self.image_std), "three numbers, not 0"),
            "image_background": (is_board or not board, "a square's side and two shades, or empty"),
            "image_id": ((self.image_id or 0) < (self.vocab_size or 2**31), "in the vocabulary"),
        }
        for name, (holds, wanted) in rules.items():
            require(holds, f"model.{name} must be {wanted}, not {getattr(self, name)}.")

    @property
    def layers_of(self) -> dict[str, list[int]]:
        """The layers that have each kind of sublayer, with the kinds in the order they run."""
        feed_forward = self.feed_forward or [
            "E" if self.experts and i >= self.dense_layers and i % self.moe_every == 0 else "D"
            for i in range(len(self.layers))
        ]
        return {
            kind: [layer for layer, each in enumerate(given) if each == letter]
            for given, known in [
                (self.layers, letters("attention")),
                (feed_forward, letters("feed_forward")),
            ]
            for letter, kind in known.items()
            if letter in given
        }

    @property
    def architecture(self) -> "ModelConfig":
        """All that a sublayer is built from. It leaves out how the model is run, and the tower."""
        return self._with_defaults(*RUN_KEYS, *LEARNING_KEYS, *VISION_KEYS)

    def without_tower(self) -> "ModelConfig":
        return self._with_defaults("tower", *VISION_KEYS)

    def _with_defaults(self, *keys: str) -> "ModelConfig":
        return dataclasses.replace(self, **{key: getattr(ModelConfig, key) for key in keys})

    @property
    def trains_indexer(self) -> bool:
        return "S" in self.layers and self.indexer in ("trained", "warm_up")

    @property
    def mtp_layer(self) -> "ModelConfig":
        """The multi-token prediction layer, as a model of its own: MLA, which a rejected draft
        leaves no trace in, and then experts if the model has any. It never has adapters."""
        return dataclasses.replace(
            self,
            layers="M",
            feed_forward="E" if "moe" in self.layers_of else "D",
            dense_layers=ModelConfig.dense_layers,
            moe_every=1,
            residual_block=None,
            mtp=False,
            vision_layers=0,
            lora_rank=None,
        )

    @property
    def uses_mxfp4(self) -> bool:
        return self.packed_experts or self.quantize_experts

    def plain(self, packed_experts: bool = False) -> "ModelConfig":
        """The same model with no adapters, and with nothing quantised as it runs."""
        defaults: dict[str, Any] = {key: getattr(ModelConfig, key) for key in TUNING_KEYS}
        defaults["packed_experts"] = packed_experts
        return dataclasses.replace(self, **defaults)

    @property
    def offloads(self) -> bool:
        return self.remat.startswith("offload")

    @property
    def kept_levels(self) -> tuple[str, ...]:
        """A trainer has settled "auto" by now: see training/fitting.py."""
        name = self.remat.removeprefix("offload,")
        name = {"auto": UNFITTED, "offload": "sublayer", "none": "sublayer"}.get(name, name)
        return LEVELS[: KEEPING.index(name)]

    def keeping(self, name: str) -> "ModelConfig":
        """With one of `KEEPING`, and offloading or not as before."""
        return dataclasses.replace(self, remat="offload," * self.offloads + name)

    @property
    def is_scanned(self) -> bool:
        """Autodiff cannot go through the loop over layers, so `remat="none"` unrolls it."""
        return self.scan_layers and self.remat != "none"
