"""Serves a model over HTTP. The same as `k3jax serve`; see --help."""

import sys

from k3jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
