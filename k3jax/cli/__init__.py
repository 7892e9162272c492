"""The `k3jax` command."""
