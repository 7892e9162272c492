"""Where a model's commands run."""
