"""Agents: harnesses, sandboxes, tasks and a judge. Nothing here needs JAX."""
