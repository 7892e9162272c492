"""`k3jax generate`."""

import argparse

from k3jax.checkpoints.loading import Checkpoint
from k3jax.cli.models import load_model
from k3jax.inference.generate import generate
from k3jax.inference.requests import check_sampling
from k3jax.model.model import Model
from k3jax.text.tokenizer import Tokenizer, load_tokenizer


def continue_text(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str,
    max_new_tokens: int,
    temperature: float,
    top_p: float,
    seed: int | None,
) -> str:
    """Returns the prompt with its continuation. An empty prompt starts a new document."""
    ids = tokenizer.encode(prompt) or [tokenizer.eos_id]
    [new] = generate(model, [ids], max_new_tokens, temperature, top_p=top_p, seed=seed)
    # A model's vocabulary may be padded beyond its tokenizer's.
    text = [i for i in new if i not in model.config.stop_ids and i < tokenizer.vocab_size]
    return prompt + tokenizer.decode(text)


def run(options: argparse.Namespace) -> None:
    Checkpoint(options.model)  # A wrong path is named as that, not as a missing tokenizer.
    tokenizer = load_tokenizer(options.model)
    settings = (options.max_new_tokens, options.temperature, options.top_p, options.seed)
    check_sampling(*settings)
    print(continue_text(load_model(options), tokenizer, options.prompt, *settings))
