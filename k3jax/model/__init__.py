"""Kimi K3, K3.1 and Kimi Linear: one model, told apart by the switches in its config."""

# Each of these enters its kind of sublayer in the table of kinds.
from k3jax.model import kda, mla, mlp, moe, sparse  # noqa: F401
