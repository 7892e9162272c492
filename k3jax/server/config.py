"""The server's settings, and the limits that follow from them and from the engine's sizes."""

import dataclasses
from typing import NamedTuple

from k3jax.errors import require
from k3jax.inference.sequences import Sizes
from k3jax.model.config import ModelConfig
from k3jax.settings import check_types
from k3jax.text.tokenizer import Tokenizer

MOONSHOT_MAX_TOKENS = 131_072
MOONSHOT_BODY_BYTES = 100 * 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """None picks by the engine's sizes. docs/serving.md describes every field."""

    api_keys: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    allow_no_key: bool = False
    strict_sampling: bool = False
    default_max_tokens: int | None = None
    long_prompt: int | None = None
    short_budget: int | None = None
    long_budget: int | None = None
    drain_seconds: float = 30.0

    def __post_init__(self) -> None:
        check_types(self, "")
        require(
            all(map(str.strip, self.api_keys)),
            "The API key is empty; give one, or leave the option out.",
        )
        for name, value in vars(self).items():
            is_number = type(value) in (int, float)
            require(not is_number or value > 0, f"{name} must be positive, not {value}.")


class Served(NamedTuple):
    """What reading a request needs to know."""

    names: tuple[str, ...]  # The first is listed, and all are accepted.
    tokenizer: Tokenizer | None
    stop_ids: tuple[int, ...]
    thinks: bool  # By default.
    context: int
    config: ServerConfig
    model: ModelConfig | None = None  # If it has a vision tower.
    client: int = 0  # Which of the API keys the request came with.

    @property
    def most_body_bytes(self) -> int:
        return max(MOONSHOT_BODY_BYTES if self.model else 2**22, 16 * self.context)


def with_defaults(config: ServerConfig, sizes: Sizes, replicas: int) -> ServerConfig:
    """Long requests may fill half of the cache, and short ones every slot."""
    long_prompt = config.long_prompt or max(sizes.context // 16, min(sizes.context, 1024))
    half_cache = replicas * sizes.blocks * sizes.page_size // 2
    return dataclasses.replace(
        config,
        default_max_tokens=config.default_max_tokens
        or min(MOONSHOT_MAX_TOKENS, max(sizes.context // 8, 2048)),
        long_prompt=long_prompt,
        short_budget=config.short_budget or replicas * max(sizes.slots, 2) * long_prompt,
        long_budget=config.long_budget or max(sizes.context, half_cache),
    )
