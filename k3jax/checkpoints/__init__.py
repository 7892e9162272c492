"""Weights on disk: run folders, and the Hugging Face layout."""
