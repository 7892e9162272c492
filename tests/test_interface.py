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
import k3jax.layers
import pallas_kernels
from k3jax.agents.sandboxes.protocol import Backend, Result
from k3jax.cli.flags import make_parser
from k3jax.inference.config import EngineConfig
from k3jax.inference.generation import Score
from k3jax.planning.plan import Plan
from k3jax.planning.serving import ServingPlan
from k3jax.text import xtml
from k3jax.text.reply import ReplyParser

HERE = Path(__file__).parent
# Those that the manual describes. Their classes' other members are internal.
MEMBERS = {
    k3jax.Model: "__call__ config forward embed logits cross_entropy run_layers read_out replace",
    k3jax.Batch: "tokens embeddings segment_ids targets weights",
    k3jax.Output: "hidden bank layers losses statistics logprobs metrics",
    k3jax.layers.BatchInfo: "segment_ids is_cached real positions",
    k3jax.layers.Sublayer: "__call__ splits losses states entry_width statistics metrics "
    "after_update mixing_multiplies idle_parameters",
    k3jax.Engine: "generate stream submit step cancel set_weights is_busy",
    k3jax.Generation: "ids scores prompt_scores cached_tokens finish_reason error drafted_tokens "
    "accepted_tokens",
    Score: "logprob top",
    k3jax.Probe: "residual_weights expert_load",
    k3jax.TrainResult: "model tokenizer eval_loss eval_success",
    k3jax.Tokenizer: "encode decode vocab_size eos_id special_ids stop_ids encode_chat "
    "encode_batch encode_padded pad decode_batch "
    "encode_chat_with_images parse_reply reply_parser reply_grammar turn_ends",
    ReplyParser: "feed finish message finish_reason",
    k3jax.agents.Agent: "add_tool rewrite instructions before_turn history fullness "
    "sandbox episode",
    k3jax.agents.Sandbox: "run read write pause resume fork snapshot close",
    Result: "exit_code output timed_out truncated",
    Backend: "create restore close",
}
# These names are for annotations and `except`. The config reference has ModelConfig's fields.
NOT_CALLED = (
    "Agent FileError Generation Model ModelConfig Probe Sandbox Tokenizer ToolError TrainResult "
    "Batch Output BatchInfo KDA MLA MLP MoE State Statistic Sublayer SublayerOutput"
)


def member(kind, name):
    if inspect.isfunction(found := getattr(kind, name, None)):
        return name + signature(found)
    source = "".join(inspect.getsource(x) for x in kind.__mro__ if x.__module__.startswith("k3jax"))
    return name if re.search(rf"(self\.|def |^    ){name}\b", source, re.M) else "gone"


def signature(function):
    def plain(parameter):
        is_dtype = parameter.name == "dtype" and parameter.default not in (parameter.empty, None)
        default = parameter.default.__name__ if is_dtype else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(x) for x in parameters if x.name != "self"]))


def interface():
    for package in (k3jax, k3jax.agents, k3jax.layers, pallas_kernels):
        for name in package.__all__:
            is_bare = name in NOT_CALLED.split()
            yield f"{package.__name__}.{name}{'' if is_bare else signature(getattr(package, name))}"
    for kind, names in MEMBERS.items():
        yield from (f"{kind.__name__}.{member(kind, name)}" for name in names.split())
    yield f"Chat options: {' '.join(list(inspect.signature(xtml.render).parameters)[2:-1])}"
    fields = {"Engine options": EngineConfig, "A plan": Plan, "A server's plan": ServingPlan}
    for name, kind in fields.items():
        yield f"{name}: {' '.join(field.name for field in dataclasses.fields(kind))}"
    yield f"k3jax {' '.join(flag for x in make_parser()._actions for flag in x.option_strings)}"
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
