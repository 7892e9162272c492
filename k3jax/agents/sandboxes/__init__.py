"""Where a model's commands run."""

from k3jax.agents.sandboxes.local import LocalBackend
from k3jax.agents.sandboxes.protocol import Backend
from k3jax.agents.sandboxes.remote import RemoteBackend


def open_backend(url: str | None = None, template: str = "base") -> Backend:
    """An E2B-compatible service if one is named, and bubblewrap if not."""
    return RemoteBackend(url, template) if url else LocalBackend()
