"""`k3jax check`: is everything right on this machine's accelerator, and how fast is it?"""
