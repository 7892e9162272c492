"""Parses the command line, runs a command, and shows bad input as a sentence."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from k3jax.errors import UserError

OVERRIDE = "--config."


def _add_hosts(command: argparse.ArgumentParser) -> None:
    hosts = command.add_argument_group(
        "several processes", "Cloud TPU VMs, TPUs on GKE and Slurm need none of these."
    )
    hosts.add_argument("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--num_processes", type=int, help="how many there are")
    hosts.add_argument("--process_id", type=int, help="this one's number, from 0")


def _add_model(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a run or Hugging Face folder, local or gs://, or a hub id")
    command.add_argument(
        "--mesh", help="how to split it, as in expert=4,tensor=2 (default: use one device)"
    )


def _add_sampling(
    command: argparse.ArgumentParser, max_new_tokens: int, temperature: float
) -> None:
    _add_model(command)
    default = "(default: %(default)s)"
    command.add_argument("--max_new_tokens", type=int, default=max_new_tokens, help=default)
    command.add_argument(
        "--temperature", type=float, default=temperature, help=f"0 is greedy {default}"
    )
    command.add_argument("--top_p", type=float, default=0.95, help=default)
    command.add_argument("--seed", type=int, help="(default: a new one each time)")
    command.add_argument(
        "--dtype", choices=["bfloat16", "float32"], help="(default: a run's own, or else bfloat16)"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="k3jax", description="Kimi K3 in JAX.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )

    train = command(
        "train",
        "Train a model, or resume the run in a folder.",
        "Set any config key with --config.KEY=VALUE, as in --config.data.train='books/*.txt'.",
    )
    train.add_argument(
        "--config",
        default="tiny",
        help="a preset, a Python file, or a run folder to resume (default: tiny)",
    )
    train.add_argument(
        "--workdir", help="the run folder, local or gs:// (default: runs/ and the config's name)"
    )
    _add_hosts(train)

    plan = command(
        "plan",
        "Compile a training job for TPUs that are not here, and say whether it fits.",
        "Set any config key with --config.KEY=VALUE, as in --config.mesh.expert=64.",
    )
    plan.add_argument("--config", required=True, help="a preset, a Python file or a run folder")
    plan.add_argument(
        "--topology",
        required=True,
        help="one slice, as in v5p:8x8x16, or a chip alone to find its smallest slice that fits",
    )
    plan.add_argument("--slices", type=int, default=1, help="how many of them (default: 1)")
    plan.add_argument("--json", action="store_true", help="print the plan as JSON")

    generate = command("generate", "Continue a text.")
    generate.add_argument("--prompt", default="", help="the text (default: start a new document)")
    _add_sampling(generate, max_new_tokens=400, temperature=0.8)

    chat = command("chat", "Talk to a model in the terminal.")
    chat.add_argument("--system", help="a system message")
    chat.add_argument("--tools", help="a JSON file with a list of tools, whose results you type")
    chat.add_argument(
        "--thinking_effort",
        choices=["none", "low", "high", "max"],
        help="none is instruct mode (default: max, or none for a run with data.thinking=false)",
    )
    _add_sampling(chat, max_new_tokens=2048, temperature=0.6)

    export = command("export", "Write a model in the layout of Moonshot's releases.")
    _add_model(export)
    export.add_argument("output", help="a new folder, local or gs://")
    export.add_argument(
        "--format",
        choices=["bfloat16", "mxfp4", "float32"],
        help="mxfp4 is for the routed experts, with the rest in bfloat16 (default: mxfp4 if they "
        "were stored or trained so, or else bfloat16)",
    )
    export.add_argument("--tokenizer", help="where to find one (default: the model's own)")
    _add_hosts(export)

    prepare = command("prepare", "Tokenize texts or conversations into a token store.")
    prepare.add_argument("inputs", nargs="+", help="files, folders or globs")
    prepare.add_argument("--output", required=True, help="a new folder, local or gs://")
    prepare.add_argument(
        "--tokenizer",
        default="bytes",
        help="bytes (the default), bpe, a tiktoken file, or a store, run or model folder with one",
    )
    prepare.add_argument("--vocab_size", type=int, help="for bpe (default: 4096)")
    prepare.add_argument("--text_field", default="text", help="of each record (default: text)")
    prepare.add_argument(
        "--nothinking", action="store_true", help="render conversations in instruct mode"
    )
    return parser


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Takes out each `--config.key=value` or `--config.key value`."""
    rest, overrides = [], []
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith(OVERRIDE):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(OVERRIDE).partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
        overrides.append((key, value))
    return rest, overrides


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdin, io.TextIOWrapper) and arguments[:1] == ["chat"]:
        sys.stdin.reconfigure(errors="replace")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write any character, whatever the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        takes_config = arguments[:1] in (["train"], ["plan"])
        rest, overrides = _split_overrides(arguments) if takes_config else (arguments, [])
        options, unknown = _parser().parse_known_args(rest, argparse.Namespace(overrides=overrides))
        if unknown:
            mend = f"see k3jax {options.command} --help"
            if takes_config:
                mend = f"config keys are set as in {OVERRIDE}steps=100"
            raise UserError(f"{options.command} does not take {' '.join(unknown)}; {mend}.")
        # Imported only now, so that --help does not wait for JAX.
        importlib.import_module(f"k3jax.cli.{options.command}").run(options)
    except (UserError, OSError) as error:
        print(f"k3jax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
