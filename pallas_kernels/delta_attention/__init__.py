"""Kimi Delta Attention (KDA): a reference, an XLA path and TPU kernels behind one signature."""
