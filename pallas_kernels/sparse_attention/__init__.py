"""Kimi K3.1's sparse attention: an indexer scores the earlier tokens, and MLA sees the best k."""
