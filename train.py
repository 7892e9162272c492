"""Trains a model, or resumes a run. The same as `k3jax train`; see --help."""

import sys

from k3jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
