"""The public interface is as interface.txt records it.

Once released, a line may gain an optional argument, and nothing may be taken away. After adding to
the interface, run `python -m tests.test_interface > tests/interface.txt`.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import k3jax
import k3jax.agents
import pallas_kernels
from k3jax.cli.flags import make_parser
from k3jax.inference.config import EngineConfig
from k3jax.model.probing import Probe
from k3jax.text.reply import ReplyParser
from k3jax.text.tokenizer import Tokenizer
from k3jax.training.result import TrainResult

HERE = Path(__file__).parent
# Those that the manual describes. Their classes' other members are internal.
METHODS = {
    k3jax.Model: "__call__",
    k3jax.Engine: "generate stream submit step cancel set_weights",
    Tokenizer: "encode decode encode_chat parse_reply reply_parser reply_grammar turn_ends",
    ReplyParser: "feed finish",
    k3jax.agents.Agent: "add_tool rewrite",
    k3jax.agents.Sandbox: "run read write pause resume fork snapshot close",
}
NEVER_CONSTRUCTED = ("Model", "Agent", "Sandbox", "FileError", "ToolError")


def signature(function):
    def plain(parameter):
        is_dtype = parameter.name == "dtype" and parameter.default is not parameter.empty
        default = parameter.default.__name__ if is_dtype else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(x) for x in parameters if x.name != "self"]))


def interface():
    for package in (k3jax, k3jax.agents, pallas_kernels):
        for name in package.__all__:
            # The config reference, which test_docs.py checks, has the fields of ModelConfig.
            is_bare = name in (*NEVER_CONSTRUCTED, "ModelConfig")
            yield f"{package.__name__}.{name}{'' if is_bare else signature(getattr(package, name))}"
    for kind, names in METHODS.items():
        yield from (f"{kind.__name__}.{x}{signature(getattr(kind, x))}" for x in names.split())
    for kind in (EngineConfig, Probe, TrainResult):
        yield f"{kind.__name__}: {' '.join(field.name for field in dataclasses.fields(kind))}"
    [commands] = (x for x in make_parser()._actions if isinstance(x, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        flags = (x.option_strings[0] if x.option_strings else x.dest for x in command._actions[1:])
        yield f"k3jax {name} {' '.join(flags)}"
    routes = (HERE.parent / "k3jax/server/app.py").read_text()
    for method, path in re.findall(r'@\w+\.(get|post)\("(.*)"\)', routes):
        yield f"{method.upper()} {path}"


def test_the_interface_is_the_recorded_one():
    assert list(interface()) == (HERE / "interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*interface(), sep="\n")
