"""What episodes need besides a model: sandboxes, and any MCP servers and judge."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from k3jax.agents.endpoint import Endpoint
from k3jax.agents.judge import Judge
from k3jax.agents.mcp_servers import McpServers
from k3jax.agents.sandboxes import open_backend
from k3jax.agents.sandboxes.protocol import Backend

log = logging.getLogger(__name__)


class Services(NamedTuple):
    backend: Backend | None = None
    judge: Judge | None = None
    mcp: McpServers | None = None


@contextlib.contextmanager
def open_services(at: Any) -> Iterator[Services]:
    """Takes the flags of `k3jax agent` or a config's `rl` section, which name them alike."""
    if at.judge_model and not at.judge_url:
        log.warning("judge_model is unused, since there is no judge_url.")
    if at.sandbox_template != "base" and not at.sandbox_url:
        log.warning("sandbox_template is unused, since there is no sandbox_url.")
    with (
        contextlib.closing(open_backend(at.sandbox_url, at.sandbox_template)) as backend,
        McpServers(at.mcp) if at.mcp else contextlib.nullcontext() as mcp,
    ):
        key = os.environ.get("K3JAX_JUDGE_API_KEY")  # No config key, since a run stores those.
        judge = Judge(Endpoint(at.judge_url, at.judge_model, key)) if at.judge_url else None
        yield Services(backend, judge, mcp)
