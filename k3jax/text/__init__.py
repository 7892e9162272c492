"""Text to ids and back. Nothing here needs JAX."""
