"""Whole training steps of one model, in k3jax and in MaxText. See docs/benchmarks.md."""
