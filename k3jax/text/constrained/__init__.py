"""Constrained decoding. It needs an extra, so others import it only once it is asked for."""

from k3jax.extras import import_extra

import_extra("llguidance", "serve")
