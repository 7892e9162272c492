"""`k3jax serve`."""

import argparse
import os
import time
from pathlib import Path

import jax

from k3jax.checkpoints.loading import Checkpoint, load
from k3jax.cli.models import (
    engine_options,
    keep_programs_on_disk,
    mesh_sizes,
    settings_in,
    thinks_by_default,
)
from k3jax.errors import require
from k3jax.files import is_remote
from k3jax.inference.config import describe_sizes
from k3jax.inference.engine import Engine
from k3jax.inference.placement import resident, serving_mesh
from k3jax.model.accounting import describe_kernels
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.parallel.launch import connect_hosts
from k3jax.parallel.mesh import describe_mesh, make_mesh
from k3jax.server.config import Served, ServerConfig, with_defaults
from k3jax.server.connections import bind
from k3jax.server.lifetime import serve
from k3jax.server.worker import Worker
from k3jax.text.tokenizer import find_tokenizer, load_tokenizer

RUNS = Path("runs")


def latest_run(runs: Path) -> str:
    """The one that saved a checkpoint last. A checkpoint's folder is named by its step."""
    saved = [x for x in runs.glob("*/checkpoints/*") if x.name.isdecimal()]
    require(saved, f"There is no trained run in {runs}/; run `make train`, or give --model.")
    return str(max(saved, key=lambda path: path.stat().st_mtime_ns).parent.parent)


def _names(source: str, name: str | None) -> tuple[str, ...]:
    is_folder = not is_remote(source) and Path(source).is_dir()
    return (name or (Path(os.path.abspath(source)).name if is_folder else source), source)


def _say(text: str) -> None:
    if is_first_host():
        print(text, flush=True)


def run(options: argparse.Namespace) -> None:
    if options.api_keys is None and (lines := os.environ.get("K3JAX_API_KEY")) is not None:
        options.api_keys = [x.strip() for x in lines.splitlines() if x.strip()] or [""]
    settings, engine_settings = (
        ServerConfig(**settings_in(options, ServerConfig)),
        engine_options(options),
    )
    connect_hosts(options.coordinator_address, options.num_processes, options.process_id)
    keep_programs_on_disk()
    with failing_together():
        source = options.model or latest_run(RUNS)
        config = Checkpoint(source).config
        tokenizer = load_tokenizer(source) if find_tokenizer(source) else None
        mesh = make_mesh(**mesh_sizes(options.mesh) or serving_mesh(config, jax.devices()))
        listener = bind(options.host, options.port, settings) if is_first_host() else None

    _say(
        f"Loading {source} onto {mesh.size} {jax.default_backend()} device(s), as "
        f"{describe_mesh(mesh.shape)}."
    )
    with jax.set_mesh(mesh):
        model = load(source, options.dtype, kernels=options.kernels)
        model = resident(model, with_mtp=engine_settings.get("speculate") == "mtp")
        _say(f"Kernels: {describe_kernels(model.config, serving=True)}")
        start = time.monotonic()
        engine = Engine(model, tokenizer, **engine_settings)
        engine.runner.images.compile_all()
        _say(describe_sizes(engine.sizes, model.config))
    if tokenizer and tokenizer.is_lossless:
        _ = engine.constraints  # Or the first request with a grammar would wait for them.
    worker = Worker(engine)
    _say(f"Compiled or found its programs in {time.monotonic() - start:.0f} s.")
    served = Served(
        names=_names(source, options.name),
        tokenizer=tokenizer,
        stop_ids=(*config.stop_ids, *(tokenizer.stop_ids if tokenizer else ())),
        thinks=thinks_by_default(source),
        context=engine.sizes.context,
        config=with_defaults(settings, engine.sizes, len(engine.replicas)),
        model=engine.config if engine.config.vision_layers else None,
    )
    if not tokenizer:
        _say("There is no tokenizer, so only /v1/completions works, with token ids.")
    address = ""
    if listener:
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    if not serve(worker, served, listener, lambda: _say(f"Serving {served.names[0]} at {address}")):
        raise SystemExit(1)
