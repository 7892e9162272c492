"""Attention to a cache of latents that lies in pages."""
