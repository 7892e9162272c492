"""Seeded generators of tasks. Each has `generate(draws, held_out)`."""
