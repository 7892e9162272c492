"""`k3jax train`."""

import argparse
import os
import shlex
import shutil
import sys
import traceback
from pathlib import Path

import jax

from k3jax.cli.generate import continue_text
from k3jax.errors import UserError
from k3jax.files import as_path
from k3jax.parallel.hosts import SharedError, failing_together, is_first_host
from k3jax.parallel.launch import connect_hosts
from k3jax.rl.curriculum import held_out_patterns
from k3jax.trainer import train
from k3jax.training.presets import freeze, preset_names, with_overrides


def _program() -> list[str]:
    """How to start this k3jax from the user's shell, in which its environment may not be active."""
    script = Path(sys.executable).with_name("k3jax")
    if not script.exists():
        return [sys.executable, "-m", "k3jax"]
    if shutil.which("k3jax") == str(script):
        return ["k3jax"]
    return [os.path.relpath(script) if script.is_relative_to(Path.cwd()) else str(script)]


def run(options: argparse.Namespace) -> None:
    connect_hosts(options.coordinator_address, options.num_processes, options.process_id)
    try:
        _train(options)
    except Exception as error:
        if not jax.distributed.is_initialized() or isinstance(error, SharedError):
            raise
        if isinstance(error, UserError | OSError):
            print(f"k3jax: {error}", file=sys.stderr)
        elif isinstance(error, jax.errors.JaxRuntimeError):
            print(
                f"{error}\nk3jax: The job has failed. If another process died first, its log has "
                "the cause. Started again, they all resume from the last checkpoint.",
                file=sys.stderr,
            )
        else:
            traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # An orderly exit would wait for the others, which are waiting for this one.


def _train(options: argparse.Namespace) -> None:
    with failing_together():
        config = with_overrides(options.config, options.overrides)
    is_run = options.config not in preset_names() and as_path(options.config).is_dir()
    workdir = options.workdir or (options.config if is_run else f"runs/{Path(options.config).stem}")
    try:
        result = train(config, workdir)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"The devices ran out of memory ({str(error).splitlines()[0]}); raise "
            "accumulation_steps or mesh.fsdp, or lower data.batch_size. `k3jax plan` says what "
            "fits."
        ) from error

    if result.eval_loss is not None and is_first_host():
        unit = "pair" if config.data.preferences else "token"
        print(f"\nHeld-out loss: {result.eval_loss:.4f} nats per {unit}", flush=True)
    if result.eval_success is not None and is_first_host():
        print(f"\nHeld-out success: {result.eval_success:.1%}", flush=True)
    if jax.process_count() > 1:  # A sample would keep a whole pod waiting.
        return
    if config.rl.tasks:
        flags = [f"--model={workdir}", f"--context={config.data.sequence_length}"]
        flags += ["--tasks", *(held_out_patterns(freeze(config)) or config.rl.tasks)]
        flags += ["--harness", *config.rl.harnesses]
        print(f"\nTo run it on tasks:\n  {shlex.join([*_program(), 'agent', *flags])}")
        return
    if result.tokenizer.turn_end_id in result.model.config.stop_ids:  # It has seen conversations.
        print(f"\nTo talk to it:\n  {shlex.join([*_program(), 'chat', workdir])}")
        return
    sample = continue_text(result.model, result.tokenizer, "\n", 256, 0.8, 0.95, config.seed)
    print(f"\nSample:\n{sample.strip()}\n")
    print(f"For more:\n  {shlex.join([*_program(), 'generate', workdir])} --prompt 'Your text'")
