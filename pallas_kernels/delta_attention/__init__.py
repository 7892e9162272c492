"""Kimi Delta Attention (KDA): a reference, an XLA path and kernels, behind one signature."""
