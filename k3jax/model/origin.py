"""What a model carries beside its weights: its config, and the small files of its checkpoint."""

import dataclasses
import inspect
from collections.abc import Mapping

from k3jax.model.config import ModelConfig


class Origin:
    """Small files by name, such as the config and the tokenizer, so that saving loses nothing."""

    def __init__(self, files: Mapping[str, bytes] | None = None):
        self.files = dict(files or {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self.files == other.files

    def __hash__(self) -> int:
        return hash(frozenset(self.files.items()))

    def __repr__(self) -> str:
        return f"Origin({', '.join(sorted(self.files))})"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static part of a model's pytree.

    JAX has one comparison of static parts for two purposes. `jax.tree.map` should take any two
    models of one architecture, and give the first one's settings. But `jax.jit` must tell them
    apart, or it would run the second in the first one's dtype, and return it with the first one's
    tokenizer and stop ids. So the comparison is exact, except when `jax.tree.map` makes it.
    """

    config: ModelConfig
    origin: Origin

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Settings):
            return False
        if (self.config, self.origin) == (other.config, other.origin):
            return True
        frame = inspect.currentframe()
        caller = frame.f_back.f_code.co_name if frame and frame.f_back else None
        is_mapping = caller in ("tree_map", "tree_map_with_path")
        return is_mapping and self.config.architecture == other.config.architecture

    def __hash__(self) -> int:
        return hash((self.config.layers, self.config.width))
