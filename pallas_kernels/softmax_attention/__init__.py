"""Causal softmax attention that never holds a T x T score matrix."""
