"""Compiles a training job for TPUs that are not here, and says what it would need of them."""
