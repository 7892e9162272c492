"""The commands and their flags."""

import argparse
from typing import Any

import k3jax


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


def _add_step(command: argparse.ArgumentParser) -> None:
    def step(text: str) -> int | str:
        return text if text == "best" else int(text)

    command.add_argument("--step", type=step, help="of a run: a number, or best (default: latest)")


def _add_evaluation(command: argparse.ArgumentParser) -> None:
    _add_model(command)
    _add_step(command)
    add = command.add_argument
    several: dict[str, Any] = {"action": "extend", "nargs": "+"}
    add("--data", **several, help="files, folders or globs, or a token store")
    add("--max_tokens", type=int, help="of --data, in rows spread evenly over it (default: all)")
    add("--text_field", help="of each record (default: text)")
    add("--encoding", help="of text files with no byte order mark (default: UTF-8)")
    add("--tasks", **several, help="of lm-evaluation-harness, as in hellaswag,arc_easy")
    add("--include_path", help="a folder with tasks of your own")
    add("--num_fewshot", type=int, help="examples before each question (default: the task's)")
    add("--limit", type=int, help="the most questions of each task")
    add("--context", type=int, help="(default: for --data a run's row length, and else 2048)")
    add("--json", action="store_true", help="print the figures as JSON")
    _add_execution(command)
    _add_hosts(command)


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
    _add_execution(command)


def _add_execution(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--dtype", choices=["bfloat16", "float32"], help="(default: a run's own, or else bfloat16)"
    )
    command.add_argument(
        "--kernels",
        choices=["auto", "triton", "xla"],
        default="auto",
        help="xla uses no Pallas kernel, and triton none for Hopper "
        "(default: auto, which picks by device)",
    )


def _add_engine(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("the engine", "docs/engine.md has the defaults.").add_argument
    add("--mesh", help="as in expert=4,tensor=2 (default: over all devices, to suit the model)")
    add("--slots", type=int, help="how many requests a replica runs at once")
    add("--context", type=int, help="the most tokens of a prompt and its reply")
    add("--prefill_chunk", type=int, help="the most prompt tokens in a step")
    add("--hash_block_size", type=int, help="prefixes are reused in multiples of this many tokens")
    add("--page_size", type=int, help="the tokens of a block of the pool")
    add("--cache_tokens", type=int, help="the size of a replica's pool")
    add("--host_cache_gib", type=float, help="host memory for evicted prefixes, for each device")
    add("--noprefix_cache", dest="prefix_cache", action="store_false", help="reuse nothing")
    add("--speculate", choices=["ngram", "mtp"], help="verify drafts; no output changes")
    add("--draft_tokens", type=int, help="the most drafts of a request in a step")


def _add_server(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--model", help="a run or Hugging Face folder, or a hub id (default: the latest in runs/)")
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes any free one (default: %(default)s)")
    add(
        "--api_key",
        dest="api_keys",
        metavar="KEY",
        action="extend",
        nargs="+",
        help="what a client must send. Each key has its own prefix cache (default: the lines of "
        "$K3JAX_API_KEY, which ps cannot see)",
    )
    add("--allow_no_key", action="store_true", help="listen beyond loopback even with no key")
    add("--name", help="the model's, in the API (default: its folder's name)")
    _add_execution(command)
    add("--strict_sampling", action="store_true", help="take only the values that Moonshot does")
    add("--default_max_tokens", type=int, help="for a chat request that sets no limit")
    add("--long_prompt", type=int, help="a request with more tokens than this is long")
    add("--short_budget", type=int, help="the most tokens of short requests in flight")
    add("--long_budget", type=int, help="the most tokens of long requests in flight")
    add("--drain_seconds", type=float, help="how long requests may go on after SIGTERM")


def _add_agent(command: argparse.ArgumentParser) -> None:
    policies = command.add_mutually_exclusive_group(required=True)
    policies.add_argument("--model", help="a run or Hugging Face folder, or a hub id, to run here")
    policies.add_argument("--url", help="an OpenAI-compatible API, like http://localhost:8000/v1")
    add, default = command.add_argument, "(default: %(default)s)"
    add("--name", help="the model's at --url (default: the only one there)")
    add("--api_key", help="for --url (default: $K3JAX_API_KEY, which ps cannot see)")
    several: dict[str, Any] = {"action": "extend", "nargs": "+"}
    add("--tasks", **several, required=True, help="folders, globs, or families like sample:repair")
    add("--count", type=int, help="tasks of each family (default: 20)")
    add("--harness", **several, help="as in minimal or tools=files (default: the four presets)")
    add("--samples", type=int, default=1, help=f"attempts at a task under each harness {default}")
    add("--output", help="a new folder for the trajectories (default: one in trajectories/)")
    add("--temperature", type=float, default=1.0, help=default)
    add(
        "--thinking_effort",
        choices=["none", "low", "medium", "high", "max"],
        help="(default: the model's)",
    )
    add("--seed", type=int, default=0, help=f"of the sampling and the harnesses {default}")
    add("--context", type=int, help="the most tokens of a conversation (default: the model's)")
    add("--parallel", type=int, default=16, help=f"episodes at once {default}")
    add("--mcp", help="a JSON file with mcpServers")
    add("--judge_url", help="an OpenAI-compatible API, to judge the tasks that have no verifier")
    add("--judge_model", help="its name there (default: the only one)")
    add("--sandbox_url", help="an E2B-compatible service (default: bubblewrap, on this machine)")
    add("--sandbox_template", default="base", help=default)
    add("--mesh", help="how to split --model, as in expert=4,tensor=2 (default: use one device)")
    _add_execution(command)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="k3jax", description="Kimi K3 in JAX.")
    parser.add_argument("--version", action="version", version=f"k3jax {k3jax.__version__}")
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

    serve = command("serve", "Serve a model over an OpenAI-compatible API.")
    _add_server(serve)
    _add_engine(serve)
    _add_hosts(serve)

    plan = command(
        "plan",
        "Compile a training job, or a server, for TPUs or GPUs that are not here, and say whether "
        "it fits and how long a step takes.",
        "Set any config key with --config.KEY=VALUE, as in --config.mesh.expert=64.",
    )
    planned = plan.add_mutually_exclusive_group(required=True)
    planned.add_argument("--config", help="a preset, a Python file or a run folder")
    planned.add_argument(
        "--model", help="plan to serve this folder or hub id, from its config alone"
    )
    plan.add_argument("--serve", action="store_true", help="plan to serve the model of --config")
    plan.add_argument(
        "--topology",
        required=True,
        help="a TPU slice, as in v5p:8x8x16, or GPUs, as in h100:16; or a chip alone, to find the "
        "fewest that fit",
    )
    plan.add_argument("--slices", type=int, default=1, help="how many of them (default: 1)")
    plan.add_argument(
        "--nocompile",
        action="store_true",
        help="use the trace alone: it takes seconds and no compiler, but only estimates the memory",
    )
    plan.add_argument(
        "--fastest",
        action="store_true",
        help="search the meshes, micro-batches and recomputation for the fastest that fits",
    )
    plan.add_argument("--json", action="store_true", help="print the plan as JSON")
    _add_engine(plan)

    check = command("check", "Check and time the kernels and the model on this TPU or GPU.")
    check.add_argument("--output", default="runs/check", help="a folder (default: %(default)s)")
    check.add_argument(
        "--minutes", type=float, default=7.8, help="the time limit (default: %(default)s)"
    )
    check.add_argument("--only", default="", help="a regular expression for the cases' names")

    _add_evaluation(command("eval", "Measure a model's loss on files, or its scores on tasks."))

    generate = command("generate", "Continue a text.")
    generate.add_argument("--prompt", default="", help="the text (default: start a new document)")
    _add_sampling(generate, max_new_tokens=400, temperature=0.8)

    chat = command("chat", "Talk to a model in the terminal.")
    chat.add_argument("--system", help="a system message")
    chat.add_argument("--tools", help="a JSON file with a list of tools, whose results you type")
    chat.add_argument(
        "--thinking_effort",
        choices=["none", "low", "medium", "high", "max"],
        help="none is instruct mode (default: max, or none for a model trained in that mode)",
    )
    _add_sampling(chat, max_new_tokens=2048, temperature=0.6)

    _add_agent(command("agent", "Run tasks under several harnesses, and report on each."))

    tasks = command("tasks", "Write generated tasks as folders, to read or to change.")
    tasks.add_argument("family", help="sample:edit, sample:table or sample:repair")
    tasks.add_argument("output", help="a new folder")
    tasks.add_argument("--count", type=int, default=20, help="(default: %(default)s)")

    export = command("export", "Write a model in the layout of Moonshot's releases.")
    _add_model(export)
    _add_step(export)
    export.add_argument("output", help="a new folder, local or gs://")
    export.add_argument(
        "--format",
        choices=["bfloat16", "mxfp4", "float32"],
        help="mxfp4 is for the routed experts, with the rest in bfloat16 (default: mxfp4 if they "
        "were stored or trained so, or else bfloat16)",
    )
    export.add_argument(
        "--adapter",
        action="store_true",
        help="write only a LoRA run's adapters, in PEFT's layout, and by default in float32",
    )
    export.add_argument("--tokenizer", help="where to find one (default: the model's own)")
    _add_hosts(export)

    prepare = command("prepare", "Tokenize texts or conversations into a token store.")
    prepare.add_argument(
        "inputs", nargs="+", help="files, folders or globs: local, in gs://, or in hf://datasets/"
    )
    prepare.add_argument("--output", required=True, help="a new folder, local or gs://")
    prepare.add_argument(
        "--tokenizer",
        default="bytes",
        help="bytes (the default), bpe, a tiktoken file or tokenizer.json, or a folder with one",
    )
    prepare.add_argument("--vocab_size", type=int, help="for bpe (default: 4096)")
    prepare.add_argument("--text_field", default="text", help="of each record (default: text)")
    prepare.add_argument(
        "--encoding", help="of text files with no byte order mark, as in cp1252 (default: UTF-8)"
    )
    prepare.add_argument(
        "--nothinking", action="store_true", help="render conversations in instruct mode"
    )
    prepare.add_argument(
        "--preferences", action="store_true", help="read chosen and rejected replies, for DPO"
    )
    prepare.add_argument(
        "--processes", type=int, help="that tokenize (default: one for each core it may use)"
    )
    prepare.add_argument(
        "--part",
        metavar="I/N",
        help="this is job I, counted from 0, of N that run the same command and share the files",
    )
    return parser
