"""Agents: harnesses, sandboxes, tasks and a judge. Nothing here needs JAX.

These names are what verifiers and harness modules are written against.
"""

from k3jax.agents.agent import Agent
from k3jax.agents.sandboxes import open_backend
from k3jax.agents.sandboxes.protocol import FileError, Limits, Sandbox
from k3jax.agents.tools import ToolError

__all__ = ["Agent", "FileError", "Limits", "Sandbox", "ToolError", "open_backend"]
