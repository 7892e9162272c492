"""Training: the step, the optimiser, and the loop around them."""
