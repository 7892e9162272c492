"""What a loaded model remembers of its checkpoint, so that saving it loses nothing."""

from collections.abc import Mapping


class Origin:
    """Small files by name, such as the config and the tokenizer. To JAX it is a static value."""

    def __init__(self, files: Mapping[str, bytes] | None = None):
        self.files = dict(files or {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self.files == other.files

    def __hash__(self) -> int:
        return hash(frozenset(self.files.items()))

    def __repr__(self) -> str:
        return f"Origin({', '.join(sorted(self.files))})"
