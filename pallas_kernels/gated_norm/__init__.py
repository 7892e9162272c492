"""The gated norm of each head behind KDA."""
