"""Keeps a run's compiled programs in its folder, so that a restart does not compile them again."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.files import is_remote
from k3jax.parallel.hosts import can_share_programs


@contextlib.contextmanager
def compiled_programs_in(run: RunFolder) -> Iterator[None]:
    """Turns on JAX's compilation cache, unless the user has given it a folder.

    Only process 0 writes to it and every process reads, and a pre-empted machine loses its own
    disk. So it lies in the run folder, which all of them share and which outlives them.

    The programs are machine code. Their folder is named for where the run lies, so that a run
    copied from someone else does not bring any into use.
    """
    if jax.config.jax_compilation_cache_dir or not can_share_programs():
        yield
        return
    place = str(run.path if is_remote(run.path) else run.path.resolve())
    folder = run.compiled / hashlib.sha256(os.fsencode(place)).hexdigest()[:16]
    settings = {
        "jax_compilation_cache_dir": str(folder),
        # XLA would write these itself, and cannot reach a bucket.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: getattr(jax.config, name) for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)


def _apply(settings: dict[str, str]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads its settings only once.
