"""`k3jax export`."""

import argparse
from contextlib import AbstractContextManager

import jax

from k3jax.checkpoints.export import check_tokenizer, save
from k3jax.checkpoints.loading import Checkpoint, load
from k3jax.checkpoints.peft_writing import save_adapter
from k3jax.cli.models import mesh_context
from k3jax.errors import require
from k3jax.files import check_unused
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.parallel.launch import connect_hosts
from k3jax.text.tokenizer import FAST_FILE, RANKS_FILE, load_tokenizer


def run(options: argparse.Namespace) -> None:
    connect_hosts(options.coordinator_address, options.num_processes, options.process_id)
    if options.adapter:
        _export_adapter(options)
    else:
        _export_model(options)


def _mesh(options: argparse.Namespace) -> AbstractContextManager[object]:
    return mesh_context(options.mesh or ("fsdp=-1" if jax.process_count() > 1 else None))


def _export_adapter(options: argparse.Namespace) -> None:
    with failing_together():
        require(options.format != "mxfp4", "An adapter has no experts; leave --format=mxfp4 out.")
        require(not options.tokenizer, "An adapter has its run's tokenizer; leave --tokenizer out.")
        check_unused(options.output)
        Checkpoint(options.model, options.step)  # Which names a wrong path or step as that.
    dtype = options.format or "float32"
    with _mesh(options):
        base = save_adapter(options.model, options.output, options.step, dtype)
    if is_first_host():
        print(f"{options.output} holds the adapter in {dtype}, for the base {base}.")


def _export_model(options: argparse.Namespace) -> None:
    dtype = "float32" if options.format == "float32" else "bfloat16"
    packed = options.format and options.format == "mxfp4"
    with failing_together():  # All that can fail early does, since a large model loads slowly.
        check_unused(options.output)
        config = Checkpoint(options.model, options.step).config.plain(bool(packed))
        tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
        if tokenizer:
            check_tokenizer(tokenizer, config)
    with _mesh(options):
        # In its own dtype or better, so that adapters are merged before anything is rounded.
        widest = "float32" if "float32" in (dtype, config.dtype) else dtype
        model = load(options.model, widest, step=options.step)
        save(model, options.output, tokenizer=tokenizer, dtype=dtype, packed=packed)
    if is_first_host():
        experts = " with MXFP4 experts" * (
            model.config.packed_experts if packed is None else packed
        )
        has_tokenizer = tokenizer or model.origin.files.keys() & {RANKS_FILE, FAST_FILE}
        lack = "" if has_tokenizer else " It has no tokenizer, since the source has none."
        print(f"{options.output} holds the model in {dtype}{experts}.{lack}")
